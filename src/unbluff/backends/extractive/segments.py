"""Splits a passage into segments: sentences, list items, table rows and code blocks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unbluff.documents.passages import Block, Passage

_ABBREVIATIONS = (
    "[A-Z]",
    r"e\.g",
    r"i\.e",
    "al",
    "vs",
    "Dr",
    "Mr",
    "Mrs",
    "Ms",
    "St",
    "No",
    "Jr",
    "Mt",
    "Fig",
)
_SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{abbreviation})" for abbreviation in _ABBREVIATIONS)
    + r"""[.!?]["'”’)\]]*\s+(?=[^a-z\s,;)])|[。！？]|\n+"""
)
_LIST_ITEM_END = re.compile(r"\n(?=\S)")  # nested items belong to their parent


class Segment(NamedTuple):
    block_index: int
    start: int  # this and `end` are character offsets in the block's text
    end: int
    text: str  # as the models read it: a table row has its column names, and code has no fence


def split_segments(blocks: Sequence[Block]) -> list[Segment]:
    return [Segment(index, *segment) for index, block in enumerate(blocks) for segment in _split_block(block)]


def _split_block(block: Block) -> Iterator[tuple[int, int, str]]:
    text = block.text
    if block.kind == "code":
        yield 0, len(text), "\n".join(text.split("\n")[1:-1]).strip() or text
    elif block.kind == "table" and "\n" in text:
        header, *rows = _find_spans(text, re.compile("\n"))
        column_names = text[slice(*header)].split(" | ")
        for start, end in rows:
            cells = text[start:end].split(" | ")
            names = column_names if len(column_names) == len(cells) else [""] * len(cells)
            pairs = ((name.strip(), cell.strip()) for name, cell in zip(names, cells))
            yield (
                start,
                end,
                ", ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell) + ".",
            )
    else:
        for start, end in _find_spans(text, _LIST_ITEM_END if block.kind == "list" else _SENTENCE_END):
            yield start, end, text[start:end]


def _find_spans(text: str, boundary: re.Pattern[str]) -> Iterator[tuple[int, int]]:
    """Yield the nonblank spans that end at a match of `boundary`, without trailing whitespace."""
    start = 0
    for end in (*(match.end() for match in boundary.finditer(text)), len(text)):
        if length := len(text[start:end].rstrip()):
            yield start, start + length
        start = end


def render_context(passage: Passage, segments: Sequence[Segment]) -> tuple[str, list[int]]:
    """Return the text that the models read, and the offset of each of `segments` in it."""
    context, starts = passage.content.removesuffix(passage.text), []
    for previous, segment in zip([None, *segments], segments):
        if previous:
            block = passage.blocks[segment.block_index]
            is_same_paragraph = previous.block_index == segment.block_index and block.kind == "paragraph"
            context += block.text[previous.end : segment.start] if is_same_paragraph else "\n"
        starts.append(len(context))
        context += segment.text
    return context, starts
