"""Passages or FAQ entries from the rows of a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from unbluff.data.columns import Columns, find_columns, list_header_names, normalize_header
from unbluff.data.load import load_data
from unbluff.data.tables.cells import format_cell
from unbluff.data.tables.files import Source, get_source_name, open_table, prefix_errors
from unbluff.documents.chunking import Section, split_section
from unbluff.documents.parsers.elements import Element
from unbluff.documents.parsers.formats import PARSERS
from unbluff.documents.passages import Passage
from unbluff.errors import InputError

_TEXT_COLUMNS = ("passage", "context", "paragraph", "text", "content", "body", "chunk")
_HEADING_COLUMNS = ("heading", "title", "section")


def read_table_passages(source: Source, columns: Columns) -> list[Passage]:
    name = Path(get_source_name(source)).name
    if isinstance(source, Iterator | list | tuple):
        source = [{"passage": item} if isinstance(item, str) else item for item in source]
    with prefix_errors(source):
        table = open_table(source, [*_TEXT_COLUMNS, *_HEADING_COLUMNS, *list_header_names(columns)])
        # `columns` describes the question file. It applies to this table only if the header has those names.
        named_columns = filter(None, (columns.question, columns.answer))
        if not all(_find_column_indices(table.header, [column]) for column in named_columns):
            columns = Columns()
        text_indices = _find_column_indices(table.header, _TEXT_COLUMNS)
        has_answers = all(find_columns(table.header, columns, role) for role in ("question", "answer"))
        if not has_answers and not text_indices:
            raise InputError(
                f"this is neither a document ({', '.join(PARSERS)}) nor a table of passages or of questions.\n"
                "A table needs a column named passage or text, or the columns question and answer."
            )
    if has_answers and not _find_column_indices(table.header, ["passage", "context"]):
        rows = load_data(source, columns=columns).rows
        return [Passage(name, row.question, "".join(row.answers[:1]), is_faq_entry=True) for row in rows]
    heading_indices = _find_column_indices(table.header, _HEADING_COLUMNS)[:1]
    passages: list[Passage] = []
    for _, cells in table.lines:
        headings = tuple(format_cell(cells[index]) for index in heading_indices)
        element = Element("paragraph", format_cell(cells[text_indices[0]]))
        passages += split_section(name, "", Section(headings, [element]))
    return passages


def _find_column_indices(header: list[str], names: Sequence[str]) -> list[int]:
    keys = list(map(normalize_header, header))
    return [index for name in names for index, key in enumerate(keys) if key == normalize_header(name)]
