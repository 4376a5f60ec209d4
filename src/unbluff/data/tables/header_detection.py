"""Header detection, and construction of a `Table` within the size limits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from unbluff.data.columns import normalize_header
from unbluff.data.tables.cells import format_cell
from unbluff.errors import InputError

MAX_BYTES = 100_000_000
MAX_ROWS = 200_000
MAX_CELLS = 10_000_000  # rows times columns
MAX_CHARACTERS = 500_000_000  # in all cells; rows can share one text, as SQuAD's questions share a passage
HEADER_SEARCH_ROWS = 50  # rows from the top

NumberedRow = tuple[int, Sequence[Any]]  # the row number for error messages, and the cells


@dataclass
class Table:
    header: list[str]
    lines: list[NumberedRow]  # each has one cell per header column
    unit: str = "row"  # "row", "line" or "record", for error messages
    skipped: Counter[str] = field(default_factory=Counter)


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise InputError(f"more than {MAX_ROWS:,} rows, which is the limit.\nUse a sample of them.")


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(
            f"more than {MAX_BYTES // 10**6} MB of data, which is the limit.\nUse a sample of it."
        )


def check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(
            f"more than {MAX_CELLS:,} cells, which is the limit.\nRemove unused columns, or use fewer rows."
        )


def find_header(rows: Iterable[Sequence[Any]], names: Iterable[str]) -> tuple[int, int]:
    """Return the header's row index and its count of `names`.

    The header is the row with the most `names`, or else the first row with several nonempty cells.
    """
    keys = {normalize_header(name) for name in names}
    best_index, best_rank = 0, (0, 0)
    for index, row in zip(range(HEADER_SEARCH_ROWS), rows):
        check_cell_count(len(row))
        nonempty_cells = [cell for cell in map(format_cell, row) if cell]
        match_count = len(keys.intersection(map(normalize_header, nonempty_cells)))
        if match_count == best_rank[0] > 0 and any(cell.endswith("?") for cell in nonempty_cells):
            continue  # a data row that contains one of `names`
        rank = (match_count, min(len(nonempty_cells), 2))
        if rank > best_rank:
            best_index, best_rank = index, rank
    return best_index, best_rank[0]


def infer_choice_header(rows: Iterable[Sequence[Any]], names: Iterable[str]) -> list[str] | None:
    """Return a header for MMLU's headerless layout: a question, four options, and the correct option's letter.

    Any other width is ambiguous, since an extra column could be an ID, a passage or an option.
    """
    header = ["question", "A", "B", "C", "D", "answer"]
    width = len(header)
    sample = [
        texts
        for row in islice(rows, HEADER_SEARCH_ROWS)
        if any(texts := list(map(format_cell, row[: 2 * width])))
    ]
    if not sample or any(any(row[width:]) for row in sample):
        return None
    first_keys = list(map(normalize_header, sample[0]))
    if first_keys[0] in map(normalize_header, names) or {"question", "q"}.intersection(first_keys):
        return None
    has_letter = [len(row) >= width and row[width - 1].upper() in header[1:-1] for row in sample]
    return header if has_letter[0] and 2 * sum(has_letter) > len(sample) else None


def build_table(lines: Iterable[NumberedRow], header_index: int = 0, unit: str = "row") -> Table:
    """Build a table whose header is `lines[header_index]`. Earlier rows are counted as title rows."""
    table = Table([], [], unit)
    cell_count = character_count = 0
    for index, (number, cells) in enumerate(lines):
        width = len(table.header)
        cell_count += max(len(cells), width, 1)
        check_cell_count(cell_count)
        try:
            texts = [format_cell(cell) for cell in cells]
        except InputError as error:
            raise InputError(f"{unit} {number}: {error}") from None
        character_count += sum(map(len, texts))
        if character_count > MAX_CHARACTERS:
            raise InputError(
                f"the cells have more than {MAX_CHARACTERS:,} characters, which is the limit.\nUse fewer rows."
            )
        if index == header_index:
            table.header = texts
        elif not any(texts):
            table.skipped["empty row"] += 1
        elif index < header_index:
            table.skipped["title row"] += 1
        elif texts == table.header:  # concatenated files
            table.skipped["repeated header"] += 1
        elif any(texts[width:]):
            raise InputError(
                f"{unit} {number} has {len(cells)} cells, but the header has {width}.\n"
                "Put double quotes around a text that contains the separator, or name the extra column."
            )
        else:
            table.lines.append((number, [*cells[:width], *[None] * (width - len(cells))]))
            check_row_count(len(table.lines))
    return table
