"""A tree of the visible content of an HTML page. Building it takes linear time at any nesting depth."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from html.parser import HTMLParser

from unbluff.errors import InputError

MAX_OPEN_TAGS = 100_000
MAX_NODES = 1_000_000
_MAX_DEPTH = 100  # deeper elements are flattened, which bounds the recursion of the renderer
HEADING_TAGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
BLOCK_TAGS = HEADING_TAGS | {
    *("p", "pre", "blockquote", "ul", "ol", "li", "dl", "dt", "dd", "details", "summary", "hr", "address"),
    *("table", "caption", "tr", "td", "th", "figure", "figcaption", "fieldset", "legend", "center"),
    *("div", "section", "article", "aside", "header", "main"),
}
_NODE_TAGS = BLOCK_TAGS | {"br", "sup", "sub", "code", "samp", "tt"}
_VOID_TAGS = {
    *("area", "base", "br", "col", "embed", "hr", "img"),
    *("input", "link", "meta", "param", "source", "track", "wbr"),
}
# Start tag -> (the open tags that it closes, the open tags that shield their ancestors from it)
_IMPLIED_END_TAGS = {
    "li": (("li",), ("ul", "ol", "table")),
    **dict.fromkeys(("dt", "dd"), (("dt", "dd"), ("dl", "table"))),
    **dict.fromkeys(("td", "th"), (("td", "th"), ("table",))),
    "tr": (("td", "th", "tr", "caption"), ("table",)),
    **dict.fromkeys(("tbody", "tfoot"), (("td", "th", "tr", "caption", "thead", "tbody"), ("table",))),
    **dict.fromkeys(HEADING_TAGS, (tuple(HEADING_TAGS), ("table",))),
}
_HIDDEN_TAGS = {
    *("title", "script", "style", "template", "noscript", "svg", "iframe", "select", "textarea"),
    *("nav", "footer", "rt", "rp", "annotation", "del", "s", "strike"),
}
_HIDDEN_ROLES = {"navigation", "search", "banner", "contentinfo", "doc-noteref", "doc-backlink"}
# Utility classes, and the permalinks, line numbers and navigation of documentation generators.
_HIDDEN_CLASSES = {
    *(
        "hidden",
        "d-none",
        "is-hidden",
        "sr-only",
        "visually-hidden",
        "headerlink",
        "hash-link",
        "copiable-link",
    ),
    *("linenos", "lineno", "toc", "toctree-wrapper", "navheader", "navfooter", "nav-panel", "breadcrumb"),
    *("viewcode-link", "footnote-ref", "footnote-backref", "tabbed-labels"),
}
_HIDING_STYLE = re.compile(
    r"(?<![\w-])(display\s*:\s*none|visibility\s*:\s*hidden|text-decoration(-line)?\s*:\s*line-through)", re.I
)
_STYLE_ELEMENT = re.compile(r"<style\b([^<>]*+)>([^<]*+)", re.I)


class AnchorText(str):
    """The text of a link to a fragment of the same page."""


@dataclass(slots=True)
class Node:
    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Node | str"] = field(default_factory=list)
    depth: int = 0

    @property
    def classes(self) -> list[str]:
        return self.attributes.get("class", "").split()


@dataclass(frozen=True, slots=True)
class _OpenTag:
    """A tag with the state that it inherits, so that text needs no search of its ancestors."""

    name: str
    node: Node
    is_hidden: bool = False
    is_anchor: bool = False


def build_tree(html: str) -> tuple[Node, str]:
    """Return the page's main content and the text of its `title` element."""
    builder = _TreeBuilder(_find_hidden_selectors(html))
    builder.feed(html)
    builder.close()
    return Node("div", children=[*builder.main_nodes]) if builder.main_nodes else builder.root, builder.title


def _find_hidden_selectors(html: str) -> set[str]:
    """Return the selectors that the page's own style sheets hide unconditionally."""
    selectors: set[str] = set()
    for attributes, sheet in _STYLE_ELEMENT.findall(html):
        depth, prelude = 0, ""
        for text, brace in re.findall(r"([^{}]*+)([{}]|\Z)", re.sub(r"(?s)/\*.*?(\*/|\Z)", "", sheet)):
            if brace == "}" and depth == 1 and "print" not in attributes and _HIDING_STYLE.search(text):
                selectors.update(map(str.strip, prelude.rpartition(";")[2].split(",")))
            depth, prelude = (depth + 1, text) if brace == "{" else (depth - 1, "")
    return selectors


class _TreeBuilder(HTMLParser):
    def __init__(self, hidden_selectors: set[str]) -> None:
        super().__init__()
        self.root, self.title = Node("div"), ""
        self.main_nodes: list[Node] = []
        self._hidden_selectors = hidden_selectors | {f".{name}" for name in _HIDDEN_CLASSES}
        self._stack = [_OpenTag("", self.root)]
        self._stack_indices: defaultdict[str, list[int]] = defaultdict(
            lambda: [0]
        )  # of the open tags, by name
        self._node_count = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _IMPLIED_END_TAGS:
            self._close_tags(*_IMPLIED_END_TAGS[tag])
        if tag in BLOCK_TAGS:
            self._close_tags(("p",), ("table", "button"))
        if len(self._stack) > MAX_OPEN_TAGS or self._node_count > MAX_NODES:
            raise InputError(
                f"more than {MAX_OPEN_TAGS:,} HTML tags are open at once, or there are more than "
                f"{MAX_NODES:,} elements, which are the limits.\nClose the tags, or split the file."
            )
        attributes, parent = {name: value or "" for name, value in attrs}, self._stack[-1]
        is_hidden, node = parent.is_hidden or self._is_hidden(tag, attributes), parent.node
        if not is_hidden and tag in _NODE_TAGS:
            node = self._append_node(parent.node, tag, attributes)
        if tag not in _VOID_TAGS:
            is_anchor = parent.is_anchor or attributes.get("href", "").startswith("#")
            self._stack_indices[tag].append(len(self._stack))
            self._stack.append(_OpenTag(tag, node, is_hidden, is_anchor))

    def handle_endtag(self, tag: str) -> None:
        self._close_tags(
            tuple(HEADING_TAGS) if tag in HEADING_TAGS else (tag,), () if tag == "table" else ("table",)
        )

    def handle_data(self, data: str) -> None:
        tag = self._stack[-1]
        if tag.name == "title" and not self._stack[-2].is_hidden:  # SVG also has a `title` element
            self.title = self.title or data
        elif not tag.is_hidden:
            tag.node.children.append(AnchorText(data) if tag.is_anchor else data)

    def unknown_decl(self, data: str) -> None:
        if data.startswith("CDATA["):
            self.handle_data(data.removeprefix("CDATA["))

    def _append_node(self, parent: Node, tag: str, attributes: dict[str, str]) -> Node:
        if parent.depth >= _MAX_DEPTH:
            parent.children.append(" ")
            return parent
        node = Node(tag, attributes, depth=parent.depth + 1)
        parent.children.append(node)
        self._node_count += 1
        is_main = tag == "main" or attributes.get("role") == "main"
        if is_main and not (self.main_nodes and node.depth > self.main_nodes[-1].depth):
            self.main_nodes.append(node)
        return node

    def _close_tags(self, names: tuple[str, ...], scope_names: tuple[str, ...]) -> None:
        """Close the innermost open tag of each of `names`, unless one of `scope_names` is open inside it."""
        scope_index = max((self._stack_indices[name][-1] for name in scope_names), default=0)
        for name in names:
            index = self._stack_indices[name][-1]
            while scope_index < index < len(self._stack):
                self._stack_indices[self._stack.pop().name].pop()

    def _is_hidden(self, tag: str, attributes: dict[str, str]) -> bool:
        if tag in _HIDDEN_TAGS or (tag == "dialog" and "open" not in attributes):
            return True
        if not attributes or attributes.get("role") == "tabpanel":  # an inactive tab is one click away
            return False
        classes = attributes.get("class", "")
        selectors = [f"#{attributes.get('id')}", *(f".{name}" for name in classes.split())]
        is_responsive = re.search(r"(:|\bd-(sm|md|lg|xl)-)(block|flex|inline|grid|table)", classes)
        return (
            attributes.get("hidden", "until-found") != "until-found"
            or attributes.get("aria-hidden") == "true"
            or attributes.get("role") in _HIDDEN_ROLES
            or bool(_HIDING_STYLE.search(attributes.get("style", "")))
            or not (
                is_responsive
                or self._hidden_selectors.isdisjoint([*selectors, *(tag + s for s in selectors)])
            )
        )
