"""Inferring headings, paragraphs, lists, tables and code from the geometry of a PDF's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median_low

from unbluff.documents.parsers.elements import (
    LIST_MARKER,
    Element,
    format_code,
    format_list_item,
    format_table,
)
from unbluff.documents.parsers.pdf_lines import SENTENCE_END, Row, join_row, order_columns
from unbluff.documents.parsers.pdf_margins import remove_running_rows

_CONTENTS_LINE = re.compile(r"(?:\. ?){5}\s*\w+(?:, \d+)*$")
# A line break inside CJK text or inside a URL.
_UNSPACED_BREAK = re.compile(
    r"[\u3000-\u9fff\uff00-\uffef]\n[\u3000-\u9fff]|://\S*(?:www\.\n|[/_]\n\w+[-./_]\w)"
)
_HYPHENATED_PREFIXES = {"self", "non", "well", "cross", "half", "third", "high", "low", "long", "built"}
_MAX_JOINED_LENGTH = 2000  # joined text cites the page on which it starts
_FONT_LEVEL_OFFSET = 100  # headings that are detected by font rank below all bookmarks


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    bookmarks: list[tuple[int, str]]  # level and title


def infer_elements(pages: Sequence[Page]) -> list[Element]:
    sizes = Counter[float]()
    for span in (span for page in pages for row in page.rows for span in row if not span.is_monospace):
        sizes[span.size] += len(span.text)
    body_size = max(sizes, key=sizes.__getitem__, default=10.0)
    page_rows = remove_running_rows([page.rows for page in pages], body_size)
    steps = Counter(
        round(step)
        for rows in page_rows
        for first, second in pairwise(rows)
        if body_size <= (step := second[0].baseline - first[0].baseline) < 2.5 * body_size
        and second[0].text[0].islower()
    )
    words = Counter(
        re.findall(r"\w+(?:-\w+)*", " ".join(join_row(r) for rows in page_rows for r in rows).lower())
    )
    layout = _Layout(body_size, max(steps, key=steps.__getitem__, default=1.3 * body_size), words)
    elements: list[Element] = []
    is_contents = False
    for number, (page, rows) in enumerate(zip(pages, page_rows), 1):
        if is_contents := _is_contents_page(rows, is_contents):
            continue
        regions = [list(layout.parse_region(region)) for region in order_columns(rows) if region]
        for region in _apply_bookmarks(regions, page.bookmarks):
            region = [replace(element, page=number) for element in region]
            if region and elements:
                region[:1] = layout.join_continuation(elements.pop(), region[0])
            elements += region
    return elements


def _is_contents_page(rows: list[Row], follows_contents: bool) -> bool:
    has_title = any(re.fullmatch(r"(?i)(table of )?contents", join_row(row)) for row in rows[:3])
    return (has_title or follows_contents) and sum(row[-1].text[-1].isdigit() for row in rows) > 0.85 * len(
        rows
    )


def _apply_bookmarks(regions: list[list[Element]], bookmarks: list[tuple[int, str]]) -> list[list[Element]]:
    """Give each bookmark's level to the element with its title. On a page without headings, insert it at the top."""
    levels = {_extract_letters(title): level for level, title in reversed(bookmarks)}
    for region in regions:
        for index, element in enumerate(region):
            letters = _extract_letters(element.text[:500])
            # The printed heading can have a prefix, such as "Appendix A".
            suffixes = (letters[start:] for start in range(11 if element.kind == "heading" else 1))
            if element.kind != "code" and (key := next(filter(levels.get, suffixes), "")):
                region[index] = Element("heading", element.text, levels.pop(key))
    if any(element.kind == "heading" for region in regions for element in region):
        return regions
    return [[Element("heading", title, level) for level, title in bookmarks], *regions]


def _extract_letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.casefold()))


@dataclass(frozen=True)
class _Layout:
    body_size: float
    line_height: float
    word_counts: Counter[str]

    def parse_region(self, rows: list[Row]) -> Iterator[Element]:
        right_edge = max(row[-1].right for row in rows)
        rows = [row for row in rows if not _CONTENTS_LINE.search(join_row(row)[-200:])]
        rows = self._merge_terms(rows)
        for kind, group in groupby(zip(self._classify_rows(rows), rows), lambda pair: pair[0]):
            run = [row for _, row in group]
            if kind == "table":
                yield Element("table", format_table(self._build_table(run)))
            elif kind == "code":
                yield Element("code", format_code(_indent_code(run)))
            else:
                yield from self._parse_text(run, right_edge)

    def join_continuation(self, previous: Element, element: Element) -> list[Element]:
        """Return the elements before and after a column or page break, joined if the second continues the first."""
        if previous.kind == element.kind == "table":
            header, first_line = (table.text.partition("\n")[0] for table in (previous, element))
            if header != first_line and header.count(" | ") == first_line.count(" | "):
                element = replace(element, text=f"{header}\n{element.text}")
        elif len(previous.text) < _MAX_JOINED_LENGTH:
            if previous.kind == element.kind == "list":
                return [replace(previous, text=f"{previous.text}\n{element.text}")]
            is_open = previous.kind in ("paragraph", "list") and not SENTENCE_END.search(previous.text[-2:])
            if is_open and element.kind == "paragraph" and element.text[0].islower():
                return [replace(previous, text=self._join_lines([previous.text, element.text]))]
        return [previous, element]

    def _merge_terms(self, rows: list[Row]) -> list[Row]:
        """Prefix a monospace term, such as an option, to the indented description below it."""
        merged = rows[:2]
        for index in range(2, len(rows)):
            before, term, row = (rows[index + offset] for offset in (-2, -1, 0))
            is_term = _is_code(term) and not _is_code(before) and not _is_code(row)
            if (
                is_term
                and row[0].left > term[0].left + 5
                and row[0].baseline - term[0].baseline < 2.2 * self.line_height
            ):
                row = [replace(row[0], text=f"{join_row(merged.pop())}: {row[0].text}"), *row[1:]]
            merged.append(row)
        return merged

    def _classify_rows(self, rows: list[Row]) -> list[str]:
        """A table is two or more rows whose later cells are aligned, with the wrapped lines of their cells."""
        kinds = ["code" if _is_code(row) else "text" for row in rows]
        index = 0
        while index < len(rows):
            header, end = rows[index], index + 1
            while len(header) > 1 and kinds[index] == "text" and end < len(rows):
                if not self._continues_table(header, rows[end - 1], rows[end]):
                    break
                end += 1
            if sum(len(row) > 1 for row in rows[index:end]) > 1:
                kinds[index:end], index = ["table"] * (end - index), end - 1
            index += 1
        for index in range(1, len(rows)):  # a line of inline code at the end of a paragraph
            is_adjacent = rows[index][0].baseline - rows[index - 1][0].baseline < 1.1 * self.line_height
            last = rows[index - 1][-1]
            is_mid_sentence = not SENTENCE_END.search(last.text[-2:]) or last.text.endswith("www.")
            if (kinds[index - 1], kinds[index]) == ("text", "code") and is_adjacent and is_mid_sentence:
                kinds[index] = "text"
        return kinds

    def _continues_table(self, header: Row, previous: Row, row: Row) -> bool:
        step = row[0].baseline - previous[0].baseline
        overlap_counts = [
            sum(s.left < cell.right and cell.left < s.right for cell in header[:50]) for s in row
        ]
        if step > 3 * self.line_height or max(overlap_counts) > 1:
            return False
        return len(row) > 1 or (step < 1.15 * self.line_height and not LIST_MARKER.match(row[0].text))

    def _build_table(self, rows: list[Row]) -> Iterator[list[str]]:
        columns = max(rows, key=len)[:50]
        steps = [second[0].baseline - first[0].baseline for first, second in pairwise(rows)]
        has_wrapped_cells = min(steps) < 1.15 * self.line_height and max(steps) > 1.2 * min(steps)
        table: list[list[list[str]]] = []
        for row, step in zip(rows, [0.0, *steps]):
            is_wrapped = len(row) < len(columns) or all(span.text[0].islower() for span in row)
            if not table or not (
                len(row) == 1 or (has_wrapped_cells and is_wrapped and step < 1.1 * min(steps))
            ):
                table.append([[] for _ in columns])
            for span in row:
                overlaps = [min(span.right, cell.right) - max(span.left, cell.left) for cell in columns]
                table[-1][overlaps.index(max(overlaps))].append(span.text)
        return ([self._join_lines(cell) for cell in cells] for cells in table)

    def _parse_text(self, rows: list[Row], right_edge: float) -> Iterator[Element]:
        blocks = [rows[:1]]
        for row in rows[1:]:
            if self._starts_block(blocks[-1], row, right_edge):
                blocks.append([])
            blocks[-1].append(row)
        list_items: list[str] = []
        list_edge = 0.0
        for block in blocks:
            text, first = self._join_lines(list(map(join_row, block))), block[0][0]
            is_bold = all(span.is_bold for row in block for span in row) and not text.endswith((".", ":"))
            is_large = first.size > 1.15 * self.body_size and not text.endswith(".")
            is_heading = len(text) < 200 and (is_large or is_bold) and any(map(str.isalpha, text))
            if not is_heading and LIST_MARKER.match(text):
                list_edge = min(list_edge, first.left) if list_items else first.left
                list_items.append("   " * (first.left > list_edge + self.body_size) + format_list_item(text))
                continue
            if list_items:
                yield Element("list", "\n".join(list_items))
                list_items = []
            level = _FONT_LEVEL_OFFSET + max(100 - round(first.size), 0)
            yield Element("heading", text, level) if is_heading else Element("paragraph", text)
        if list_items:
            yield Element("list", "\n".join(list_items))

    def _starts_block(self, block: list[Row], row: Row, right_edge: float) -> bool:
        previous, first = block[-1][0], row[0]
        line_height = self.line_height * max(first.size / self.body_size, 1)
        is_sentence_end = bool(SENTENCE_END.search(block[-1][-1].text[-2:]))
        is_short = block[-1][-1].right < right_edge - 6 * first.size
        is_list_item = bool(LIST_MARKER.match(block[0][0].text))
        max_step = (1.6 if first.text[0].islower() and not is_sentence_end else 1.2) * line_height
        if first.baseline - previous.baseline > max_step or abs(first.size - previous.size) > 1.1:
            return True
        if LIST_MARKER.match(join_row(row)) and (is_list_item or is_sentence_end or is_short):
            return True
        if (
            first.is_bold != previous.is_bold
            and (is_short or is_sentence_end)
            and not first.text[0].islower()
        ):
            return True
        if (
            first.text[0].isupper()
            and 2 * block[-1][-1].right < previous.left + right_edge
            and not is_list_item
        ):
            return previous.size < 1.15 * self.body_size  # a forced line break, except in a heading
        if is_list_item:
            return is_sentence_end and first.left < block[0][0].left + 2
        return is_sentence_end and first.left > previous.left + 0.7 * first.size

    def _join_lines(self, lines: Sequence[str]) -> str:
        """Join wrapped lines. A line-final hyphen is removed, unless the word is a compound."""
        parts = list(lines[:1])
        for line in lines[1:]:
            head, tail = re.search(r"[\w-]*\w(?=-$)", parts[-1][-50:]), re.match(r"\w+", line)
            if head and tail:
                prefix, suffix = head[0].lower(), tail[0].lower()
                joined_count, compound_count = (self.word_counts[prefix + h + suffix] for h in ("", "-"))
                has_compound_prefix = "-" in prefix or prefix in _HYPHENATED_PREFIXES
                is_compound = compound_count > joined_count or (has_compound_prefix and not joined_count)
                if prefix[-1].isalpha() and (tail[0][0].islower() or joined_count) and not is_compound:
                    parts[-1] = parts[-1][:-1]
            elif not _UNSPACED_BREAK.search(f"{parts[-1][-200:]}\n{line[:50]}"):
                parts.append(" ")
            parts.append(line)
        return "".join(parts)


def _is_code(row: Row) -> bool:
    return all(span.is_monospace for span in row)


def _indent_code(rows: list[Row]) -> str:
    width = max(median_low((row[0].right - row[0].left) / len(row[0].text) for row in rows), 1)
    left_edge = min(row[0].left for row in rows)
    return "\n".join(" " * min(round((row[0].left - left_edge) / width), 80) + join_row(row) for row in rows)
