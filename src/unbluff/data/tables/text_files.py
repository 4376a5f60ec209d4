"""Parsing tables from delimited text, and from lines of questions and answers."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice

from unbluff.data.tables.header_detection import (
    HEADER_SEARCH_ROWS,
    MAX_BYTES,
    NumberedRow,
    Table,
    build_table,
    check_row_count,
    find_header,
    infer_choice_header,
)
from unbluff.errors import InputError

# Ties resolve to the tab, so that commas do not split the cells of a single-column table.
_SEPARATORS = "\t,;|"
_MAX_LINES = 1_000_000


def read_delimited(content: str, names: Collection[str]) -> Table:
    """Parse with the separator that yields the best header. Separator frequencies are unreliable in prose."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))

    first_rows = {}
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True)
        first_rows[separator] = list(islice(reader, HEADER_SEARCH_ROWS))
        if header := infer_choice_header(first_rows[separator], names):
            return build_table(chain([(0, header)], _parse_csv_rows(content, separator)), unit="line")

    ranks = {}
    for separator, rows in first_rows.items():
        header_index, match_count = find_header(rows, names)
        ranks[separator] = match_count, len(rows[header_index]) > 1, -header_index, len(rows[header_index])
    separator = max(ranks, key=ranks.__getitem__)
    header_index = -ranks[separator][2]
    try:
        return build_table(_parse_csv_rows(content, separator), header_index, "line")
    except InputError:
        # TSV is often written with no quoting at all. Then every line has the same number of tabs.
        if separator != "\t" or _count_lines(content) > _MAX_LINES:
            raise
        lines = [line.split("\t") for line in re.split(r"\r\n?|\n", content.rstrip("\r\n"))]
        if len({len(line) for line in lines[header_index:] if any(line)}) > 1:
            raise
        return build_table(enumerate(lines, 1), header_index, "line")


def _count_lines(content: str) -> int:
    return max(content.count("\n"), content.count("\r"))


def _parse_csv_rows(content: str, separator: str) -> Iterator[NumberedRow]:
    # Without `strict`, an unmatched quote would merge all following rows into one cell.
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number} has a cell that opens with a double quote and does not end with one.\n"
            'Quote the whole cell and double the quotes inside it: """Jaws"" is by whom?"'
        ) from error


def has_header(content: str, names: Collection[str]) -> bool:
    """Return whether `content` has a header row. A single match of `names` counts only in the first line."""
    lines = islice(io.StringIO(content.lstrip(), newline=None), HEADER_SEARCH_ROWS)
    rows = [re.split(f"[{_SEPARATORS}]", line) for line in lines]
    header_index, match_count = find_header(rows, names)
    return match_count > 1 or (
        match_count == 1 and header_index == 0 and not rows[0][-1].strip().endswith("?")
    )


def read_question_lines(content: str) -> Table:
    """Parse blocks of a question line, an answer line and an empty line, or else one question per line."""
    if _count_lines(content) > _MAX_LINES:
        raise InputError(f"more than {_MAX_LINES:,} lines, which is the limit.\nUse a sample of them.")
    lines = [(number, line.strip()) for number, line in enumerate(io.StringIO(content, newline=None), 1)]
    blocks = [list(block) for is_nonempty, block in groupby(lines, lambda line: bool(line[1])) if is_nonempty]
    check_row_count(len(blocks))
    # A line that ends in "?" is rarely an answer, and a single pair of lines may be two questions.
    pairs = [block for block in blocks if len(block) == 2 and not block[1][1].endswith("?")]
    if len(pairs) <= max(1, len(blocks) / 2):
        return build_table([(0, ["question"]), *((number, [line]) for number, line in lines)], unit="line")

    rows: list[NumberedRow] = [(0, ["question", "answer"])]
    for block in blocks:
        if len(block) != 2:
            raise InputError(
                f"the block at line {block[0][0]} has {len(block)} line(s), not two.\n"
                "Write a question on one line, its answer on the next, then an empty line."
            )
        (number, question), (_, answer) = block
        if label := re.match(r"(?i)q(uestion)?:", question):
            question, answer = question[label.end() :], re.sub(r"(?i)^a(nswer)?:", "", answer)
        rows.append((number, [question, answer]))
    return build_table(rows, unit="line")
