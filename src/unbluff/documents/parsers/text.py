"""Plain text, with underlined headings and with lists."""

import re
from collections.abc import Iterator

from unbluff.data.rows import collapse_whitespace
from unbluff.documents.parsers.elements import LIST_MARKER, Element, ParsedDocument, format_list_item


def parse_text(text: str) -> ParsedDocument:
    paragraphs = re.split(r"\n\s*\n", "\n".join(text.splitlines()))
    return ParsedDocument([element for paragraph in paragraphs for element in _parse_paragraph(paragraph)])


def _parse_paragraph(paragraph: str) -> Iterator[Element]:
    lines = [line for line in paragraph.split("\n") if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"={3,}|-{3,}", lines[1].strip()):
        yield Element("heading", lines[0].strip(), level=1 if "=" in lines[1] else 2)
        lines = lines[2:]
    starts = [index for index, line in enumerate(lines) if LIST_MARKER.match(line.lstrip())]
    if len(starts) == 1 and starts[0] > 0:  # a wrapped line can start with a dash or a number
        starts = []
    yield Element("paragraph", collapse_whitespace(" ".join(lines[: starts[0]] if starts else lines)))
    indents = [len(lines[start]) - len(lines[start].lstrip()) for start in starts]
    items = [
        "   " * (indent > indents[0]) + format_list_item(collapse_whitespace(" ".join(lines[start:end])))
        for start, end, indent in zip(starts, [*starts[1:], len(lines)], indents)
    ]
    yield Element("list", "\n".join(items))
