"""Inspecting how documents are parsed."""

from unbluff.data.tables.files import Source
from unbluff.documents import Passage, read_documents


def list_passages(docs: Source) -> list[Passage]:
    """Return the passages that `fit` would index for `docs`: a path, a list of paths, or an in-memory table."""
    return read_documents(docs).passages
