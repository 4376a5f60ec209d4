"""Rewriting the extensions of MkDocs, MDX, Docusaurus, MyST, Hugo and GitHub to what the parser supports."""

import html
import re
from collections.abc import Callable, Iterator

from unbluff.documents.parsers.rst import DIRECTIVE_LABELS

type _Rewrite = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

ESM_STATEMENT = re.compile(
    r"""^(?:import (?:[\w*, ]++|\{[^{}]*+\}){0,4}["']|export (?:const|let|var|default|function|\{)).*+(?:\n.++)*+""",
    re.MULTILINE,
)
_FENCE = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d++[.)]) ++)?(`{3,}+(?!.*`)|~{3,}+) *+(.*)")
_PROSE_FENCE = re.compile(
    r"\{(?:note|tip|hint|important|warning|caution|danger|attention|seealso"
    r"|admonition|dropdown|tab-\w+|version\w+|deprecated)\}"
)
_COMMENT_ENDS = {"<!-": "-->", "{/*": "*/"}
_CODE_SPAN = r"(?P<code>(?<!`)(?P<ticks>`{1,3}+)(?:[^`\n]|`(?<!``)(?=.)){1,300}?(?P=ticks))"
_BRACES = r"\{(?:[^{}]++|\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})*+\}"
_COMPONENT = rf"""</?(?P<name>[A-Z][\w.]*+)(?P<props>(?:[^<>"'{{]++|"[^"]*+"|'[^']*+'|{_BRACES}){{0,60}}+)>"""


def normalize_dialects(text: str, is_mdx: bool) -> str:
    """Rewrite `text` outside its code blocks and code spans."""
    closed_components = set(re.findall(r"</([A-Z][\w.]*)>", text))

    def replace_component(match: re.Match[str]) -> str:
        if match["name"] not in closed_components and not match["props"].endswith("/"):
            return match[0]  # a placeholder such as <HOST>
        if not is_mdx and match["name"].isupper():
            return match[0]  # HTML in upper case
        label = re.search(r"""\b(?:title|label|summary)=(["'])(.*?)\1""", match["props"])
        if match["indent"] is None:
            return f"{label[2]}: " if label else ""
        return _format_label(match["indent"], label[2] if label else "")

    rewrites = [*_REWRITES, _compile_rewrite(rf"(?P<indent>^[ \t]*+)?{_COMPONENT}", replace_component)]
    parts = []
    for is_code, part in _split_at_fences(text):
        for pattern, replacement in () if is_code else rewrites + _MDX_REWRITES * is_mdx:
            part = _apply_rewrite(pattern, replacement, part)
        parts.append("\n" + part if is_code and is_mdx else part)
    return "".join(parts)


def _split_at_fences(text: str) -> Iterator[tuple[bool, str]]:
    """Yield runs of lines, each with whether it is fenced code. MyST's admonition fences become `:::`."""
    lines: list[str] = []
    code_fence = comment_end = ""
    prose_fences: list[str] = []
    for line in re.findall(r".*\n|.+", text):
        fence, info = match.groups() if (match := _FENCE.match(line)) else ("", "")
        if code_fence:
            lines.append(line)
            if fence.startswith(code_fence) and not info:
                yield True, "".join(lines)
                lines, code_fence = [], ""
        elif comment_end := comment_end or _COMMENT_ENDS.get(
            line.lstrip()[:3], ""
        ):  # a fence in it is not code
            lines.append(line)
            comment_end = "" if comment_end in line else comment_end
        elif _PROSE_FENCE.match(info) or info == "mdx-code-block":
            prose_fences.append(fence)
            lines.append(line.replace(fence, ":::").replace("mdx-code-block", ""))
        elif prose_fences[-1:] == [fence] and not info:
            lines.append(line.replace(prose_fences.pop(), ":::"))
        elif fence:
            yield False, "".join(lines)
            lines, code_fence = [line], fence
        else:
            lines.append(line)
    yield bool(code_fence), "".join(lines)


def _compile_rewrite(pattern: str, replacement: str | Callable[[re.Match[str]], str]) -> _Rewrite:
    return re.compile(f"{pattern}|{_CODE_SPAN}", re.MULTILINE), replacement


def _apply_rewrite(
    pattern: re.Pattern[str], replacement: str | Callable[[re.Match[str]], str], text: str
) -> str:
    def replace_match(match: re.Match[str]) -> str:
        return match["code"] or (replacement(match) if callable(replacement) else match.expand(replacement))

    return pattern.sub(replace_match, text)


def _format_label(indent: str, label: str) -> str:
    """Return a paragraph break, with `label` as a prefix for the next block."""
    caption = f'{indent}<p class="admonition-title">{html.escape(label)}</p>\n\n' if label else ""
    return f"\n\n{caption}{indent}"


def _replace_container_marker(match: re.Match[str]) -> str:
    title = re.sub(r"^title=|\{[^{}]*\}", "", match["title"].strip(" |[]{}")).strip('" ')
    kind = match["kind"] or ""
    is_identifier = "." in kind or "_" in kind  # mkdocstrings: `::: package.module`
    label = f"{DIRECTIVE_LABELS.get(kind, '')} {title}".strip() or kind.capitalize()
    return _format_label(match["indent"], "" if is_identifier else label)


_REWRITES = [
    _compile_rewrite(pattern, replacement)  # type: ignore[arg-type]
    for pattern, replacement in [
        (r"<!--(?s:.*?)(?:-->|\Z)", lambda match: "" if match[0].endswith("-->") else match[0]),
        (r'^([ \t]*+)===[!+]{0,2} +(".*")', r"\1!!! tab \2"),
        (
            r"^(?P<indent>[ \t]*+)(?::{3,}+|/{3,}+(?![^ \n])) *+\{?(?P<kind>[\w.-]++)?\}?(?P<title>.*)",
            _replace_container_marker,
        ),
        (r"^( *> *)\[!([A-Za-z]+)\]", lambda match: f"{match[1]}{match[2].capitalize()}:"),
        (r"^([ \t]*+<\w++[^<>\n]* markdown\b[^<>\n]*+>)$", r"\1\n"),
        (r"^[ \t]*+(?:-+8<-+.*|\[TOC\]|\{![^{}\n]*!\}|\*\[[^]\n]++\]:.*|\([\w-]++\)=)$", ""),
        (r"\{(?:: *+| *+(?=[#.][A-Za-z]))[^{}\n]*+\}(?=[ \t]*+$)|(?<=[)\]])\{[^{}\n]*[#.=:][^{}\n]*+\}", ""),
        (r"\{\{[<%][^{}]*[>%]\}\}|^\{%[^{}]*%\}$", ""),
        (r":(?:material|octicons|fontawesome|simple)-[\w-]++:(?:\{[^{}\n]*+\})?", ""),
        (r"(?<![\w+])\+\+(\w++(?:[+-]\w++)*+)\+\+", lambda match: match[1].title()),
        (r"(?<![\w=])==(\w[^=\n]*+)(?<! )==(?![\w=])", r"\1"),
        (
            r"\{(?:ref|doc|term|py:\w+|func|class|meth|attr|mod|exc|data)\}`~?([^`<\n]+?) ?(?:<[^`\n]*>)?`",
            r"\1",
        ),
    ]
]
_MDX_REWRITES = [
    # MDX ignores indentation, but the parser lets an indented block start only after a blank line.
    _compile_rewrite(r"^( {4,}+(?:[-*+]|\d+[.)]|#+) )", r"\n\1"),
    _compile_rewrite(ESM_STATEMENT.pattern, ""),
    _compile_rewrite(r"\{ */\*(?s:.*?)(?:\*/ *\}|\Z)", ""),
    _compile_rewrite(r"""\{(["'])([^{}\n]*)\1\}""", r"\2"),
    _compile_rewrite(
        r"style=\{\{([^{}]*+)\}\}", lambda match: 'style="{}"'.format(re.sub("[\"']", "", match[1]))
    ),
    _compile_rewrite(rf"(?<=\w=){_BRACES}", '""'),
]
