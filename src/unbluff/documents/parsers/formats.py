"""The parser for each file suffix."""

from collections.abc import Callable

from unbluff.data.tables.files import decode_text
from unbluff.documents.parsers.docx import parse_docx
from unbluff.documents.parsers.elements import ParsedDocument
from unbluff.documents.parsers.html import parse_html
from unbluff.documents.parsers.markdown import parse_markdown
from unbluff.documents.parsers.pdf import parse_pdf
from unbluff.documents.parsers.rst import parse_rst
from unbluff.documents.parsers.text import parse_text

PARSERS: dict[str, Callable[[bytes], ParsedDocument]] = {
    **dict.fromkeys((".md", ".markdown"), lambda raw: parse_markdown(decode_text(raw))),
    **dict.fromkeys((".txt", ".text"), lambda raw: parse_text(decode_text(raw))),
    **dict.fromkeys((".html", ".htm"), lambda raw: parse_html(decode_text(raw))),
    ".mdx": lambda raw: parse_markdown(decode_text(raw), is_mdx=True),
    ".rst": lambda raw: parse_rst(decode_text(raw)),
    ".pdf": parse_pdf,
    ".docx": parse_docx,
}
