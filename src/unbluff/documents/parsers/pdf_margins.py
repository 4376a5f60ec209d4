"""Removing the running headers and footers of a PDF."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import median

from unbluff.documents.parsers.pdf_lines import Row, join_row

_MAX_MARGIN_ROWS = 3
_PAGE_NUMBER = re.compile(
    r"^\W*(\d{1,5})(?![\w.])|(?<![\w.])(\d{1,5})(?: ?(?:of|/) ?\d+)?\W*$|[Pp]age (\d{1,5})"
)


def remove_running_rows(pages: list[list[Row]], body_size: float) -> list[list[Row]]:
    """Remove the margin rows that repeat their text, or count the pages, at the same height on several pages.

    At a height that body text does not reach, the other rows are removed too, since headers name the section.
    """
    matches: dict[tuple[int, object], set[int]] = defaultdict(
        set
    )  # height, and text or number offset -> pages
    margin_counts, body_counts = Counter[int](), Counter[int]()
    for page_index, rows in enumerate(pages):
        margin_indices = _find_margin_indices(rows)
        for index, row in enumerate(rows):
            (margin_counts if index in margin_indices else body_counts)[_get_height(row)] += 1
            if index in margin_indices:
                numbers = _PAGE_NUMBER.findall(join_row(row)) if _is_label(row, body_size) else []
                offsets = [int("".join(number)) - page_index for number in numbers]
                for key in (row[0].text, *offsets):
                    matches[_get_height(row), key].add(page_index)
    running: dict[int, set[int]] = defaultdict(set)  # height -> pages
    for (height, _), page_indices in matches.items():
        if len(page_indices) >= (2 if len(pages) <= 4 else 3):
            running[height] |= page_indices

    def is_running(page_index: int, row: Row) -> bool:
        height = _get_height(row)
        page_indices = running.get(height, set())
        is_margin = len(pages) > 4 and margin_counts[height] >= max(0.5 * len(pages), 5 * body_counts[height])
        if is_margin and len(page_indices) >= 0.1 * len(pages) and _is_label(row, body_size):
            return True
        return page_index in page_indices and len(page_indices) >= 0.3 * len(pages)

    return [[row for row in rows if not is_running(index, row)] for index, rows in enumerate(pages)]


def _find_margin_indices(rows: list[Row]) -> set[int]:
    """Return the indices of the rows at the top and at the bottom that a large gap separates from the body."""
    steps = [second[0].baseline - first[0].baseline for first, second in pairwise(rows)]
    min_step = 1.3 * median(steps) if len(steps) > 6 else 0  # the rows of a table are evenly spaced
    gaps = [index for index, step in enumerate(steps, 1) if step > max(1.8 * rows[index][0].size, min_step)]
    top = next((index for index in gaps if index <= _MAX_MARGIN_ROWS), 0)
    bottom = next((index for index in reversed(gaps) if index >= len(rows) - _MAX_MARGIN_ROWS), len(rows))
    return {*range(top), *range(bottom, len(rows))}


def _is_label(row: Row, body_size: float) -> bool:
    """Return whether `row` is neither a heading nor the end of a sentence."""
    return row[0].size < 1.15 * body_size and not row[-1].text.endswith((".", "。"))


def _get_height(row: Row) -> int:
    return round(row[0].baseline / 4)
