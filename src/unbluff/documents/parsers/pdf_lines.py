"""Extracting positioned text from a PDF page with PDFium, and ordering it by rows and columns."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise
from statistics import median
from typing import Any

from unbluff.documents.extra import import_extra
from unbluff.documents.parsers.elements import LIST_MARKER, format_subscript, format_superscript

_MONOSPACE_FONT = re.compile(
    rb"courier|consol|menlo|mono(?!type)|mon[lo]|typewriter|(cm|sf|tx)(sl|i)?tt", re.I
)
_BOLD_FONT = re.compile(rb"bold|black|heavy|demi|medi(?!um)|(cm|sf)bx|cmb\d", re.I)
_WORD = re.compile(r"[^\s\x02\ufffe]*[\x02\ufffe]|\S+")  # PDFium encodes a line-final hyphen as U+0002
_CHARACTER_FIXES = {
    **dict.fromkeys([*range(32), *range(0xD800, 0xE000)]),
    **dict.fromkeys((2, 0xAD, 0x2010, 0xFFFE), "-"),
    **dict(zip(range(0xFB00, 0xFB05), ("ff", "fi", "fl", "ffi", "ffl"))),
}
_MAX_COLUMN_COUNT = 4
SENTENCE_END = re.compile(r"[.!?:。！？：][\"'”’)]?$")


@dataclass(slots=True)
class Span:
    """Text on one baseline, without a gap wider than a few spaces. Coordinates are in points."""

    text: str
    left: float
    right: float
    baseline: float  # increases downwards
    size: float
    is_monospace: bool
    is_bold: bool
    stream_index: int  # the order in which the page draws it


type Row = list[Span]


def extract_spans(page: Any) -> list[Span]:
    """Return the spans in the page's main text direction. Rotated text is usually a watermark or a stamp."""
    words = list(_extract_words(page.get_textpage()))
    main_angle = Counter(angle for angle, _ in words).most_common(1)
    spans: list[Span] = []
    for angle, word in words:
        if angle == main_angle[0][0] and not (spans and _extend_span(spans[-1], word)):
            spans.append(word)
    return spans


def _extract_words(text_page: Any) -> Iterator[tuple[int, Span]]:
    """Yield each run of non-space characters on one baseline, with its angle in degrees."""
    api, handle = import_extra("pypdfium2.raw"), text_page.raw
    codes = (api.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars()))
    text = "".join(chr(min(code, 0x10FFFF)) for code in codes)
    matrix, box, font_name = api.FS_MATRIX(), api.FS_RECTF(), ctypes.create_string_buffer(256)
    x, y, font_flags = ctypes.c_double(), ctypes.c_double(), ctypes.c_int()

    def get_origin(index: int) -> tuple[float, float]:
        api.FPDFText_GetCharOrigin(handle, index, x, y)
        return x.value * cosine + y.value * sine, x.value * sine - y.value * cosine

    for word in _WORD.finditer(text):
        api.FPDFText_GetMatrix(handle, word.start(), matrix)
        angle = math.atan2(matrix.b, matrix.a)
        cosine, sine = math.cos(angle), math.sin(angle)
        runs = [range(*word.span())]
        if not word[0].isalpha() or get_origin(runs[0][0])[1] != get_origin(runs[0][-1])[1]:
            groups = groupby(runs[0], lambda index: round(get_origin(index)[1]))
            runs = [range(indices[0], indices[-1] + 1) for indices in (list(group) for _, group in groups)]
        for run in runs:
            left, baseline = get_origin(run[0])
            api.FPDFText_GetLooseCharBox(handle, run[-1], box)
            right = max(box.left * cosine, box.right * cosine) + max(box.top * sine, box.bottom * sine)
            size = abs(api.FPDFText_GetFontSize(handle, run[0])) * math.hypot(matrix.c, matrix.d)
            api.FPDFText_GetFontInfo(handle, run[0], font_name, len(font_name), font_flags)
            font = (bool(_MONOSPACE_FONT.search(font_name.value)), bool(_BOLD_FONT.search(font_name.value)))
            content = text[run.start : run.stop].encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
            if (content := content.translate(_CHARACTER_FIXES)) and math.isfinite(
                left + right + baseline + size
            ):
                span = Span(content, left, right, baseline, max(round(size, 1), 1), *font, run[0])
                yield round(math.degrees(angle) / 10) * 10 % 360, span


def _extend_span(span: Span, word: Span) -> bool:
    """Append `word` to `span` and return True if it continues the same line."""
    size, gap, offset = max(span.size, word.size), word.left - span.right, word.baseline - span.baseline
    is_code = span.is_monospace and word.is_monospace
    is_marker = bool(LIST_MARKER.fullmatch(span.text + " ")) or (
        span.is_bold and not span.text.strip("0123456789.")
    )
    if abs(offset) > 0.6 * size or not -size < gap < (8 if is_code else 3 if is_marker else 1.2) * size:
        return False
    text = word.text
    if word.size < 0.9 * span.size and abs(offset) > 0.1 * size:
        text = format_superscript(text) if offset < 0 else format_subscript(text, span.text)
    elif word.size > span.size and len(span.text) < 4:  # after a bullet or a footnote number
        span.size, span.baseline = word.size, word.baseline
    space_count = round(gap * len(text) / max(word.right - word.left, 1)) if is_code else 0
    span.text += " " * max(space_count, gap > 0.1 * size) + text
    span.right, span.is_monospace = word.right, is_code
    span.is_bold = span.is_bold and word.is_bold
    return True


def join_row(row: Row) -> str:
    return " ".join(span.text for span in row)


def group_rows(spans: Sequence[Span]) -> list[Row]:
    """Group `spans` by baseline, from top to bottom and from left to right."""
    rows: list[Row] = []
    for span in sorted(spans, key=lambda span: span.baseline):
        if rows and span.baseline - rows[-1][0].baseline < 0.4 * min(span.size, rows[-1][0].size):
            rows[-1].append(span)
        else:
            rows.append([span])
    return [sorted(row, key=lambda span: span.left) for row in rows]


def order_columns(rows: list[Row], depth: int = 1) -> list[list[Row]]:
    """Split `rows` into regions in reading order. A region is one column, or full-width text between columns."""
    edges = Counter(round(span.left) for row in rows for span in row)
    gutters = [edge - 2 for edge, count in edges.most_common(8) if count > 1]
    gutters.sort(key=lambda gutter: sum(_crosses_gutter(gutter, row) for row in rows))
    for gutter in gutters if depth < _MAX_COLUMN_COUNT else ():
        regions: list[list[Row]] = [[]]
        for is_crossed, group in groupby(rows, partial(_crosses_gutter, gutter)):
            run = list(group)
            parts = [run] if is_crossed or _split_columns(run, gutter, 2) else _split_by_drawing_order(run)
            for part in parts:
                if not is_crossed and (sides := _split_columns(part, gutter, 2 if part is run else 5)):
                    columns = (order_columns(group_rows(side), depth + 1) for side in sides)
                    regions += [*(region for column in columns for region in column), []]
                else:
                    regions[-1] += part
        if len(regions) > 1:
            return [region for region in regions if region]
    return [rows]


def _crosses_gutter(gutter: float, row: Row) -> bool:
    return any(span.left < gutter < span.right for span in row)


def _split_by_drawing_order(rows: list[Row]) -> Iterator[list[Row]]:
    """Split wherever all rows above are drawn before all rows below, which never happens within columns."""
    start = 0
    last_indices = accumulate((max(span.stream_index for span in row) for row in rows), max)
    first_indices = list(accumulate((min(span.stream_index for span in row) for row in reversed(rows)), min))
    for end, last_index in enumerate(last_indices, 1):
        if end == len(rows) or last_index < first_indices[-end - 1]:
            yield rows[start:end]
            start = end


def _split_columns(
    rows: list[Row], gutter: float, min_line_count: int
) -> tuple[list[Span], list[Span]] | None:
    """Return the spans on either side of `gutter`, if they are text columns.

    The columns of a table differ in that they are drawn cell by cell, and rarely wrap in the middle of a sentence.
    """
    left = [span for row in rows for span in row if span.left < gutter]
    right = [span for row in rows for span in row if span.left >= gutter]
    if min(len(left), len(right)) < min_line_count or min(map(_count_typical_words, (left, right))) < 3:
        return None
    sides = sorted((span.stream_index, side) for side, spans in enumerate((left, right)) for span in spans)
    switch_count = sum(first[1] != second[1] for first, second in pairwise(sides))
    is_drawn_by_column = switch_count <= 2 + len(sides) // 30
    is_drawn_by_line = switch_count >= 1.5 * min(len(left), len(right))
    is_text = is_drawn_by_column or (
        is_drawn_by_line and _is_wrapped_prose(left) and _is_wrapped_prose(right)
    )
    return (left, right) if is_text else None


def _count_typical_words(spans: list[Span]) -> float:
    """Return the median word count of the longer half of `spans`. Two CJK characters count as a word."""
    counts = sorted(len(re.findall(r"[\u3040-\u9fff]{2}|\S+", span.text)) for span in spans)
    return median(counts[len(counts) // 2 :])


def _is_wrapped_prose(spans: list[Span]) -> bool:
    wrapped_count = sum(a.text[-1] not in ".!?" and b.text[0].islower() for a, b in pairwise(spans))
    return wrapped_count >= 0.3 * (len(spans) - 1) and any(span.text[-1] in ".!?" for span in spans)
