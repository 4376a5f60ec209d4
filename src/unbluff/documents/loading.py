"""Loading passages from directories, files and tables."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unbluff.data.columns import Columns
from unbluff.data.tables.files import Source, get_source_name, prefix_errors, read_file_bytes
from unbluff.documents.chunking import (
    MAX_HEADING_LENGTH,
    MAX_PASSAGE_LENGTH,
    Section,
    group_sections,
    split_section,
)
from unbluff.documents.faq_pages import QUESTION_END, extract_faq_entries, qualify_ambiguous_questions
from unbluff.documents.parsers.elements import Element
from unbluff.documents.parsers.formats import PARSERS
from unbluff.documents.passages import Documents, Passage
from unbluff.documents.tables import read_table_passages
from unbluff.errors import InputError, UnbluffError
from unbluff.jobs.ownership import is_unbluff_output
from unbluff.jobs.progress import log_message, track_progress

_GENERATED_DIRECTORIES = {
    "_sources",
    "_modules",
    "node_modules",
}  # the first two are copies that Sphinx makes


def read_documents(source: Source, columns: Columns | None = None, questions: Source = "") -> Documents:
    """Parse a path, a list of paths, or an in-memory table or list of texts.

    `questions` is the guard's question file, which is excluded from directories.
    """
    if paths := get_paths(source):
        excluded_path = Path(get_source_name(questions)).expanduser().resolve()
        passages = list(_read_paths(paths, columns or Columns(), excluded_path))
    else:
        passages = read_table_passages(source, columns or Columns())
    if not any(passage.text for passage in passages):
        raise InputError(
            f"{', '.join(map(str, paths)) or 'data'}: there is no text in it.\n"
            f"Give documents ({', '.join(PARSERS)}), a table of passages, or a table of questions and answers."
        )
    passages = qualify_ambiguous_questions(passages)
    is_faq = all(passage.is_faq_entry for passage in passages)
    distinct: dict[
        tuple[str, str], Passage
    ] = {}  # duplicates would occupy several of the top retrieval ranks
    for passage in passages if is_faq else _demote_faq_entries(passages):
        distinct.setdefault((passage.file, passage.content), passage)
    return Documents(list(distinct.values()), is_faq)


def get_paths(source: Source) -> list[Path]:
    """Return the paths that `source` names, or an empty list for in-memory data.

    A list of strings is a list of paths if one exists or has a known suffix, and no other contains a space.
    """
    if isinstance(source, str | os.PathLike):
        return [Path(source).expanduser()]
    if not isinstance(source, list | tuple) or not all(
        isinstance(item, str | os.PathLike) for item in source
    ):
        return []
    names = [os.path.expanduser(item) for item in source]
    suffixes = (*PARSERS, ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")
    missing_names = [name for name in names if not os.path.exists(name)]
    has_path = len(missing_names) < len(names) or any(name.lower().endswith(suffixes) for name in names)
    is_paths = has_path and all(len(name.split()) == 1 for name in missing_names)
    return list(map(Path, names)) if is_paths or any(isinstance(item, os.PathLike) for item in source) else []


def _read_paths(paths: Sequence[Path], columns: Columns, excluded_path: Path) -> Iterator[Passage]:
    """An unreadable document is reported and skipped, unless it is the only one."""
    names: dict[str, str] = {}  # by absolute path, so that a file that is given twice is read once
    for path in paths:
        if not path.exists():
            raise InputError(
                f"{path}: no such file or directory.\nGive the path of a document or a directory."
            )
        if path.is_file() and is_unbluff_output(path):
            raise InputError(f"{path} was written by unbluff, and cannot be used as a document.")
        root, files = (path, _list_files(path, excluded_path)) if path.is_dir() else (path.parent, [path])
        for file in files:
            names.setdefault(os.path.abspath(file), file.relative_to(root).as_posix())
    if len(set(names.values())) < len(names):
        common_directory = os.path.commonpath(names)
        names = {name: Path(name).relative_to(common_directory).as_posix() for name in names}
    for absolute_path, name in track_progress(names.items(), "Reading", len(names)):
        file = Path(absolute_path)
        if file.suffix.lower() not in PARSERS:
            yield from (replace(passage, file=name) for passage in read_table_passages(file, columns))
            continue
        try:
            yield from _read_file(file, name)
        except InputError as error:
            if len(names) == 1:
                raise
            log_message(f"Skipped {' '.join(str(error).splitlines())}")


def _list_files(directory: Path, excluded_path: Path) -> list[Path]:
    """List the documents. Symbolic links are skipped, since their targets may not be meant for the guard."""
    files, skipped_names = list[Path](), list[str]()
    for parent, directory_names, file_names in directory.walk(on_error=_report_unreadable_directory):
        generated_names = _GENERATED_DIRECTORIES.intersection(directory_names)
        skipped_names += ((parent / name).relative_to(directory).as_posix() for name in generated_names)
        directory_names[:] = [
            name for name in directory_names if name[0] != "." and name not in generated_names
        ]
        for path in (parent / name for name in file_names if not name.startswith(".")):
            if not path.is_symlink() and is_unbluff_output(path):  # a report quotes the held-out answers
                continue
            is_document = path.suffix.lower() in PARSERS and path.is_file() and not path.is_symlink()
            if is_document and path.resolve() != excluded_path:
                files.append(path)
            else:
                skipped_names.append(path.relative_to(directory).as_posix())
    if skipped_names:
        preview = ", ".join(sorted(skipped_names)[:5]) + (", ..." if skipped_names[5:] else "")
        log_message(f"Not indexed: {len(skipped_names)} links, tables or other files ({preview})")
    return sorted(files)


def _report_unreadable_directory(error: OSError) -> None:
    log_message(f"Skipped {error.filename}: {error.strerror}.")


def _read_file(path: Path, name: str) -> list[Passage]:
    with prefix_errors(name):
        raw = read_file_bytes(path)
        try:
            document = PARSERS[path.suffix.lower()](raw) if raw.strip() else None
        except (UnbluffError, MemoryError):
            raise
        except RecursionError as error:
            raise InputError("its content is nested too deeply.\nSimplify it, or remove the file.") from error
        except Exception as error:  # pypdf and docutils raise built-in exceptions on some malformed files
            raise InputError(
                f"it cannot be parsed ({error!r:.200}).\nExport it again, or remove it."
            ) from error
    if not document or not (sections := group_sections(document.elements)):
        log_message(
            f"{name} has no text." + " A scanned PDF needs OCR first." * name.lower().endswith(".pdf")
        )
        return []
    title = (document.title or _find_sole_top_heading(document.elements) or path.stem)[:MAX_HEADING_LENGTH]
    entries = [] if path.suffix.lower() == ".pdf" else extract_faq_entries(name, title, sections)
    return entries or [passage for section in sections for passage in split_section(name, title, section)]


def _find_sole_top_heading(elements: list[Element]) -> str:
    """Return the document's first element if it is a heading that contains all others."""
    first, *headings = [elements[0], *(element for element in elements[1:] if element.kind == "heading")]
    return first.text if first.kind == "heading" and all(h.level > first.level for h in headings) else ""


def _demote_faq_entries(passages: list[Passage]) -> Iterator[Passage]:
    """Among ordinary documents, a FAQ's long answers and a page's other sections become ordinary passages."""
    for passage in passages:
        is_other_section = passage.title and not QUESTION_END.search(passage.heading)
        if passage.is_faq_entry and (is_other_section or len(passage.text) > MAX_PASSAGE_LENGTH):
            elements = [Element(block.kind, block.text) for block in passage.blocks]
            yield from split_section(passage.file, passage.title, Section((passage.heading,), elements))
        else:
            yield passage
