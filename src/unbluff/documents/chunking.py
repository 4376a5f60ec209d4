"""Grouping a document's elements into sections, and splitting sections into passages."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from unbluff.documents.parsers.elements import Element
from unbluff.documents.passages import Block, Passage

MAX_PASSAGE_LENGTH = 1200  # characters; it determines the cost of reading a passage
MAX_LINE_LENGTH = 4000  # of code or of a table row, which are not split
MAX_HEADING_LENGTH = 160
_MIN_PASSAGE_LENGTH = 160  # shorter passages are merged with a neighbour
_MAX_INTRODUCTION_LENGTH = 300
_SENTENCE_END = r"[.!?][\"'”’)\]]*\s|[。！？]"
_BOUNDARIES = (r"\n", _SENTENCE_END, r"\s")  # in order of preference


@dataclass
class Section:
    headings: tuple[str, ...]  # outermost first
    elements: list[Element] = field(default_factory=list)


def group_sections(elements: Iterable[Element]) -> list[Section]:
    """Return the nonempty runs of elements between headings."""
    sections, headings = [Section(())], dict[int, str]()
    for element in elements:
        if element.kind == "heading":
            headings = {level: text for level, text in headings.items() if level < element.level}
            headings[element.level] = element.text[: 3 * MAX_HEADING_LENGTH]
            sections.append(Section(tuple(filter(None, headings.values()))))
        elif element.text.strip():
            sections[-1].elements.append(element)
    return [section for section in sections if section.elements]


def create_passage(file: str, title: str, heading: str, elements: Sequence[Element]) -> Passage:
    blocks = tuple(Block(element.kind, element.text) for element in elements if element.kind != "heading")
    return Passage(
        file, heading, "\n\n".join(block.text for block in blocks), title, elements[0].page, blocks
    )


def split_section(file: str, title: str, section: Section) -> Iterator[Passage]:
    """Yield one passage per paragraph with the lists, tables and code that follow it. Short ones are merged."""
    heading = " > ".join(section.headings)
    while len(heading) > MAX_HEADING_LENGTH and " > " in heading:
        heading = heading.partition(" > ")[2]
    chunks: list[list[Element]] = []
    for chunk in _build_chunks(section.elements):
        lengths = (_measure_chunk(chunks[-1]) if chunks else MAX_PASSAGE_LENGTH, _measure_chunk(chunk))
        limit = MAX_PASSAGE_LENGTH if lengths[0] < _MIN_PASSAGE_LENGTH else MAX_PASSAGE_LENGTH / 2
        if (
            min(lengths) < _MIN_PASSAGE_LENGTH
            and sum(lengths) + 2 <= limit
            and chunks[-1][0].page == chunk[0].page
        ):
            chunks[-1] += chunk
        else:
            chunks.append(chunk)
    return (create_passage(file, title, heading[:MAX_HEADING_LENGTH], chunk) for chunk in chunks)


def _build_chunks(elements: Iterable[Element]) -> list[list[Element]]:
    """Attach each list, table or code block to the text before it. If it does not fit, repeat its introduction."""
    chunks: list[list[Element]] = []
    for element in elements:
        if element.kind == "paragraph":
            texts = _split_text(element.text, MAX_PASSAGE_LENGTH)
            chunks += ([Element("paragraph", text, page=element.page)] for text in texts)
            continue
        previous = chunks[-1] if chunks else []
        introduction = _get_introduction(previous[-1], element) if previous else []
        max_length = MAX_PASSAGE_LENGTH - _measure_chunk(introduction) - 2
        for text in _split_lines(element, max_length):
            part = Element(element.kind, text, page=element.page)
            fits = _measure_chunk([*previous, part]) <= MAX_PASSAGE_LENGTH or previous == introduction
            if previous and fits and previous[0].page == part.page:
                previous.append(part)
            else:
                chunks.append([*introduction, part])
            previous = []
    return chunks


def _get_introduction(previous: Element, element: Element) -> list[Element]:
    """Return the last sentence of a preceding paragraph, or the list item that precedes code."""
    if previous.kind == "paragraph":
        tail = previous.text[-2 * _MAX_INTRODUCTION_LENGTH :]
        starts = [match.end() for match in re.finditer(rf"(?:{_SENTENCE_END})(?=[^a-z])", tail)]
        text = tail[max(starts, default=0) :].strip()
    else:
        text = previous.text.rpartition("\n")[2].strip() if previous.kind == "list" != element.kind else ""
    if len(text) > _MAX_INTRODUCTION_LENGTH:
        text = text[-_MAX_INTRODUCTION_LENGTH:].split(" ", 1)[-1]
    return [Element(previous.kind, text, page=element.page)] if text else []


def _split_lines(element: Element, max_length: int) -> Iterator[str]:
    """Split a list, table or code block between lines. Each part repeats the table's header or the code's fence."""
    lines, prefix, suffix = element.text.split("\n"), "", ""
    if element.kind == "list":
        lines = [
            part
            for line in lines
            for part in (_split_text(line, max_length) if line[max_length:] else [line])
        ]
    elif element.kind == "code":
        lines = [line if len(line) <= MAX_LINE_LENGTH else "[line omitted: too long]" for line in lines]
        prefix, lines, suffix = f"{lines[0]}\n", lines[1:-1], f"\n{lines[-1]}"
    else:
        lines = [part for line in lines for part in _split_text(line, MAX_LINE_LENGTH)]
        prefix, lines = (f"{lines[0][:MAX_PASSAGE_LENGTH]}\n", lines[1:]) if lines[1:] else ("", lines)
    capacity = max(max_length - len(prefix + suffix), len(prefix))
    start = length = boundary = 0
    for index, line in enumerate(lines):
        if line[:1].strip():  # an unindented line starts a top-level item or statement
            boundary = index
        while length + len(line) > capacity and index > start:
            end = boundary if boundary > start else index
            yield prefix + "\n".join(lines[start:end]) + suffix
            start, length = end, sum(len(text) + 1 for text in lines[end:index])
        length += len(line) + 1
    yield prefix + "\n".join(lines[start:]) + suffix


def _split_text(text: str, max_length: int) -> Iterator[str]:
    """Yield parts of similar length, split at line or sentence boundaries if possible."""
    text, start = text.strip(), 0
    while (remaining := len(text) - start) > max_length:
        target_length = remaining // math.ceil(remaining / max_length)
        window = text[start : start + max_length]
        boundaries = (
            [match.end() for match in re.finditer(pattern, window) if match.end() > target_length / 2]
            for pattern in _BOUNDARIES
        )
        end = min(next(filter(None, boundaries), [target_length]), key=lambda end: abs(end - target_length))
        if part := window[:end].strip():
            yield part
        start += end
    if part := text[start:].strip():
        yield part


def _measure_chunk(elements: Sequence[Element]) -> int:
    return sum(len(element.text) + 2 for element in elements) - 2
