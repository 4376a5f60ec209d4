"""Word documents, with tracked changes accepted and without hidden or struck-through text."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from xml.etree import ElementTree
from xml.etree.ElementTree import Element as XmlNode

from unbluff.data.rows import collapse_whitespace
from unbluff.documents.parsers.elements import (
    Element,
    ParsedDocument,
    format_code,
    format_list_number,
    format_subscript,
    format_superscript,
    format_table,
)
from unbluff.errors import InputError

MAX_XML_BYTES = 50_000_000
MAX_XML_TAGS = 2_000_000
MAX_MERGED_CHARACTERS = 10_000_000  # copied into merged table cells
_NUMBER_STYLES = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_RUN_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_SKIPPED_TAGS = {"del", "moveFrom", "Fallback", "pPr"}
_MONOSPACE_FONT = re.compile("courier|consolas|menlo|monaco|mono\\b", re.IGNORECASE)


def parse_docx(raw: bytes) -> ParsedDocument:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            if "word/document.xml" not in archive.namelist():
                raise zipfile.BadZipFile("word/document.xml is missing")
            paths = ("word/document.xml", "word/styles.xml", "word/numbering.xml", "docProps/core.xml")
            document, styles, numbering, properties = _parse_members(archive, paths)
        renderer = _Renderer(
            {style.get("styleId", ""): style for style in styles},
            {node.get("numId", ""): node for node in numbering.findall("num")},
            {node.get("abstractNumId", ""): node for node in numbering.findall("abstractNum")},
        )
        elements = list(renderer.render_blocks(document))
    except (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, ValueError, RuntimeError) as error:
        raise InputError(
            f"this is not a .docx file, or it is damaged or locked ({error}).\nSave it as .docx again."
        ) from error
    return ParsedDocument(elements, renderer.title or properties.findtext("title", "").strip())


def _parse_members(archive: zipfile.ZipFile, paths: tuple[str, ...]) -> Iterator[XmlNode]:
    """Yield the XML tree of each of `paths`, without namespaces. That of an absent member is empty."""
    remaining_bytes, remaining_tags = MAX_XML_BYTES, MAX_XML_TAGS
    for path in paths:
        xml = archive.open(path).read(remaining_bytes + 1) if path in archive.namelist() else b"<empty/>"
        remaining_bytes, remaining_tags = remaining_bytes - len(xml), remaining_tags - xml.count(b"<")
        if min(remaining_bytes, remaining_tags) < 0 or b"<!ENTITY" in xml.replace(b"\0", b""):
            raise InputError(
                f"its XML has more than {MAX_XML_BYTES // 10**6} MB or {MAX_XML_TAGS:,} tags, which are the limits, "
                "or declares entities.\nSplit the file."
            )
        root, local_names = ElementTree.fromstring(xml), dict[str, str]()
        for node in root.iter():
            node.tag = local_names.setdefault(node.tag, node.tag.rpartition("}")[2])
            if node.keys():
                node.attrib = {local_names.setdefault(k, k.rpartition("}")[2]): v for k, v in node.items()}
        yield root


@dataclass
class _Renderer:
    styles: dict[str, XmlNode]
    lists: dict[str, XmlNode]
    list_definitions: dict[str, XmlNode]
    title: str = ""
    counters: dict[str, dict[int, int]] = field(default_factory=dict)  # list -> level -> last number
    merged_characters: int = 0

    def render_blocks(self, parent: XmlNode) -> Iterator[Element]:
        """Yield the elements in `parent`. Word stores each list item and each line of code as a paragraph."""
        elements = (element for node in _find_blocks(parent) for element in self._render_block(node))
        for kind, group in groupby(elements, lambda element: element.kind):
            if kind in ("list", "code"):
                text = "\n".join(element.text for element in group)
                yield Element(kind, format_code(text) if kind == "code" else text)
            else:
                yield from group

    def _render_block(self, node: XmlNode) -> Iterator[Element]:
        if node.tag == "tbl":
            yield from self._render_table(node)
            return
        runs = [run for run in _find_descendants(node, {"r"}) if not self._is_hidden(run, node)]
        text = _render_runs(runs)
        line, style = collapse_whitespace(text), (self._get_property(node, "name") or "").lower()
        outline_level = int(self._get_property(node, "pPr/outlineLvl") or 9)
        if re.search("code|preformatted|macro", style) or (runs and all(map(_is_monospace, runs))):
            yield Element("code", text)
        elif style == "title" and not self.title:
            self.title = line
        elif line and not style.startswith("toc"):
            marker = self._get_next_marker(node)
            if (heading := re.fullmatch(r"heading (\d)", style)) or outline_level < 9:
                yield Element("heading", line, int(heading[1]) if heading else outline_level + 1)
            else:
                yield Element("list" if marker else "paragraph", marker + line)
        for run in runs:
            for text_box in _find_descendants(run, {"txbxContent"}):
                yield from self.render_blocks(text_box)

    def _render_table(self, table: XmlNode) -> Iterator[Element]:
        rows = [
            list(_find_descendants(row, {"tc"}))
            for row in _find_descendants(table, {"tr"})
            if row.find("trPr/del") is None
        ]
        if len(rows) < 2 or max(map(len, rows)) < 2:  # a frame around text
            yield from (element for row in rows for cell in row for element in self.render_blocks(cell))
            return
        text_rows: list[list[str]] = [[]]
        for row in rows:
            texts: list[str] = []
            for cell in row:
                is_continued = _get_value(cell, "tcPr/vMerge") in ("", "continue")
                text = " ".join(element.text for element in self.render_blocks(cell))
                text = "".join(text_rows[-1][len(texts) : len(texts) + 1]) if is_continued else text
                span = 1 if len(row) == 1 else max(int(_get_value(cell, "tcPr/gridSpan") or 1), 1)
                self.merged_characters += (span - 1 + is_continued) * (len(text) + 3)
                if self.merged_characters > MAX_MERGED_CHARACTERS:
                    raise InputError(
                        f"merged table cells expand to more than {MAX_MERGED_CHARACTERS:,} characters, which is "
                        "the limit.\nSplit the file."
                    )
                texts += [text] * span
            text_rows.append(texts)
        yield Element("table", format_table(text_rows))

    def _get_next_marker(self, paragraph: XmlNode) -> str:
        """Advance the list's counter, which continues across other paragraphs. Return "" outside a list."""
        list_id = self._get_property(paragraph, "pPr/numPr/numId") or ""
        if list_id not in self.lists:
            return ""
        level = min(int(self._get_property(paragraph, "pPr/numPr/ilvl") or 0), 8)
        instance, definition_id = self.lists[list_id], _get_value(self.lists[list_id], "abstractNumId") or ""
        definition = self.list_definitions.get(definition_id, instance)
        number_format = _get_value(definition, f"lvl[@ilvl='{level}']/numFmt") or "bullet"
        restart = _get_value(instance, f"lvlOverride[@ilvl='{level}']/startOverride")
        start = int(restart or _get_value(definition, f"lvl[@ilvl='{level}']/start") or 1)
        key = definition_id if instance.find("lvlOverride") is None else f"instance {list_id}"
        counters = {depth: number for depth, number in self.counters.get(key, {}).items() if depth <= level}
        self.counters[key] = counters | {level: (number := counters.get(level, start - 1) + 1)}
        label = format_list_number(number, _NUMBER_STYLES.get(number_format, "1"))
        return "   " * level + ("- " if number_format in ("bullet", "none") else f"{label}. ")

    def _is_hidden(self, run: XmlNode, paragraph: XmlNode) -> bool:
        for path in ("rPr/vanish", "rPr/strike", "rPr/dstrike"):
            values = (self._get_property(node, path) for node in (run, paragraph))
            if next((value for value in values if value is not None), "0") not in ("0", "false", "off"):
                return True
        return False

    def _get_property(self, node: XmlNode, path: str) -> str | None:
        """Return the value at `path` of a paragraph or run, or else the value that its style inherits."""
        style_id = _get_value(node, "pPr/pStyle") or _get_value(node, "rPr/rStyle")
        for _ in range(10):  # styles can form a cycle
            if (value := _get_value(node, path)) is not None or style_id not in self.styles:
                return value
            node = self.styles[style_id]
            style_id = _get_value(node, "basedOn")
        return None


def _find_blocks(parent: XmlNode) -> Iterator[XmlNode]:
    return _find_descendants(parent, {"p", "tbl"})


def _find_descendants(parent: XmlNode, tags: set[str]) -> Iterator[XmlNode]:
    """Yield the outermost descendants that have one of `tags`, except for deleted content."""
    for child in parent:
        if child.tag in tags:
            yield child
        elif child.tag not in _SKIPPED_TAGS:
            yield from _find_descendants(child, tags)


def _render_runs(runs: list[XmlNode]) -> str:
    parts = [""]
    for alignment, group in groupby(runs, lambda run: _get_value(run, "rPr/vertAlign")):
        nodes = (node for run in group for node in run)
        text = "".join(
            (node.text or "") if node.tag == "t" else _RUN_CHARACTERS.get(node.tag, "") for node in nodes
        )
        if alignment == "subscript":
            text = format_subscript(text, parts[-1])
        parts.append(format_superscript(text) if alignment == "superscript" else text)
    return "".join(parts)


def _is_monospace(run: XmlNode) -> bool:
    return any(_MONOSPACE_FONT.search(fonts.get("ascii", "")) for fonts in run.findall("rPr/rFonts"))


def _get_value(node: XmlNode, path: str) -> str | None:
    """Return the `val` attribute of the element at `path`: "" if it has none, and None if it is absent."""
    child = node.find(path)
    return None if child is None else child.get("val", "")
