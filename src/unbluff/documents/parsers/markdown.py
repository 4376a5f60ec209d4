"""Markdown and MDX, converted to HTML."""

import html
import re
from dataclasses import replace
from typing import Any

from unbluff.documents.extra import import_extra
from unbluff.documents.parsers.elements import ParsedDocument
from unbluff.documents.parsers.html import parse_html
from unbluff.documents.parsers.markdown_dialects import ESM_STATEMENT, normalize_dialects
from unbluff.documents.parsers.rst import MAX_RST_CHARACTERS, OMITTED_DIRECTIVES, convert_rst_to_html
from unbluff.errors import InputError

MAX_CHARACTERS = 10_000_000
MAX_BLOCKS = 250_000  # paragraphs, list items and table cells
_TOKENS_PER_BLOCK = 3  # opening, inline content and closing
_FRONT_MATTER = re.compile(
    r"\A(---|\+\+\+) *\n(?=\s*+(?:#[^\n]*+\n)*+\w[^\n:=]*+[:=])(.*?\n)\1 *(?:\n|\Z)", re.DOTALL
)
_TITLE = re.compile(r"^title *[:=] *(?:[>|]-?\n)?(.*)", re.MULTILINE)
_ATTRIBUTELESS_TAG = re.compile(r"<([A-Za-z][\w-]*+)[\w -]*+>")
_OPTIONALLY_CLOSED_TAGS = {"br", "hr", "wbr", "p", "li", "dt", "dd", "tr", "td", "th", "div", "b", "i"}


def parse_markdown(text: str, is_mdx: bool = False) -> ParsedDocument:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"more than {MAX_CHARACTERS:,} characters of Markdown, which is the limit.\nSplit the file."
        )
    text, title = re.sub(r"\r\n?", "\n", text), None
    if front_matter := _FRONT_MATTER.match(text):
        text, title = text[front_matter.end() :], _TITLE.search(front_matter[2])
    is_mdx = is_mdx or bool(ESM_STATEMENT.match(text.lstrip()))  # Docusaurus compiles .md files as MDX
    parser, environment = _create_parser(is_mdx), dict[str, Any]()
    tokens = parser.parse(normalize_dialects(text, is_mdx), environment)
    _convert_directive_fences(tokens)
    _escape_placeholders([child for token in tokens for child in token.children or [token]])
    document = parse_html(parser.renderer.render(tokens, parser.options, environment))
    return replace(document, title=title[1].strip().strip("\"'")) if title else document


def _create_parser(is_mdx: bool) -> Any:
    parser = import_extra("markdown_it").MarkdownIt("commonmark", {"maxNesting": 60})
    parser.enable(["table", "strikethrough"]).disable(["code", "html_block"] if is_mdx else [])
    parser.use(import_extra("mdit_py_plugins.admon").admon_plugin)
    parser.use(import_extra("mdit_py_plugins.deflist").deflist_plugin)
    parser.use(import_extra("mdit_py_plugins.footnote").footnote_plugin, inline=False, move_to_end=False)
    parser.block.ruler.before("table", "check_block_count", _check_block_count)
    # Rendering attributes would copy a reference's URL into each link that uses it.
    parser.add_render_rule("link_open", _render_link_start)
    for name in ("image", "footnote_ref", "footnote_reference_open", "footnote_reference_close"):
        parser.add_render_rule(name, lambda *_: "")
    return parser


def _render_link_start(renderer: Any, tokens: list[Any], index: int, *_: object) -> str:
    return '<a href="#">' if tokens[index].attrs["href"].startswith("#") else "<a>"


def _convert_directive_fences(tokens: list[Any]) -> None:
    """Convert MyST's directives, which have the syntax of fenced code, such as `{toctree}`."""
    remaining_characters = MAX_RST_CHARACTERS
    for token in tokens:
        if token.type == "fence" and (directive := re.match(r"\{([\w:-]+)\} *(.*)", token.info)):
            token.info, token.content = directive[2], re.sub(r"\A(?::[\w-]+:.*\n)++", "", token.content)
            if directive[1] in OMITTED_DIRECTIVES:
                token.content = ""
            elif directive[1] == "eval-rst" and remaining_characters > 0:
                remaining_characters -= len(token.content) + 2000  # the cost of starting docutils
                token.type, token.content = "html_block", convert_rst_to_html(token.content)


def _escape_placeholders(tokens: list[Any]) -> None:
    """Keep `<host>` as text: a tag that has no attribute value and is never closed is a placeholder."""
    html_tokens = [token for token in tokens if token.type in ("html_inline", "html_block")]
    closed_tags = _OPTIONALLY_CLOSED_TAGS.union(
        *(re.findall(r"</([\w-]+)", token.content.lower()) for token in html_tokens)
    )
    for token in html_tokens:
        token.content = _ATTRIBUTELESS_TAG.sub(
            lambda tag: tag[0] if tag[1].lower() in closed_tags else html.escape(tag[0]), token.content
        )


def _check_block_count(state: Any, *_: object) -> bool:
    """A block rule that matches nothing. Short table rows are padded, so a small file can have many cells."""
    if len(state.tokens) > MAX_BLOCKS * _TOKENS_PER_BLOCK:
        raise InputError(
            f"more than {MAX_BLOCKS:,} paragraphs and table cells, which is the limit.\nSplit the file."
        )
    return False
