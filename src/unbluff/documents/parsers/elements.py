"""The parsers' common output, and the text formats of lists, tables and code."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from unbluff.data.rows import collapse_whitespace

LIST_MARKER = re.compile(r"(?:[-*•◦▪■●○‣–\uf0b7\uf0a7]|(?P<number>\d{1,3}[.)]|\(?[a-z]\)|\(\d{1,3}\)))\s+")
_SUPERSCRIPTS = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


@dataclass(frozen=True, slots=True)
class Element:
    """A heading with empty `text` only closes the sections of its `level` and deeper."""

    kind: Literal["heading", "paragraph", "list", "table", "code"]
    text: str
    level: int = 0  # of a heading; 1 is the outermost
    page: int | None = None


@dataclass(frozen=True)
class ParsedDocument:
    elements: list[Element]
    title: str = ""  # from metadata


def format_code(code: str, language: str = "") -> str:
    """Return `code` in a fence that is longer than any run of backticks in it, or "" if it is blank."""
    code = "\n".join(line.rstrip() for line in textwrap.dedent(code).splitlines()).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}" if code else ""


def format_table(rows: Iterable[Sequence[str]], header_row_count: int = 1) -> str:
    """Return one line per nonempty row. The first `header_row_count` rows are merged into one header line."""
    table = [list(row) for row in rows if any(row)]
    if 1 < header_row_count < len(table):
        columns: dict[int, dict[str, None]] = {}
        for row in table[:header_row_count]:
            for index, cell in enumerate(row):
                columns.setdefault(index, {})[cell] = None
        table[:header_row_count] = [[" ".join(cells) for cells in columns.values()]]
    return "\n".join(
        " | ".join(collapse_whitespace(cell).replace("|", r"\|") for cell in row).strip() for row in table
    )


def format_list_number(number: int, style: str = "1") -> str:
    """Format `number` in one of HTML's list styles: 1, a, A, i or I."""
    if style in ("a", "A") and 1 <= number <= 26:
        return chr(ord(style) + number - 1)
    if style in ("i", "I") and 1 <= number < 40:
        numeral = "x" * (number // 10) + _ROMAN_UNITS[number % 10]
        return numeral.upper() if style == "I" else numeral
    return str(number)


def format_list_item(line: str) -> str:
    """Replace the bullet character that starts `line` by Markdown's. A number is kept."""
    marker = LIST_MARKER.match(line)
    return f"{marker['number'] or '-'} {line[marker.end() :]}" if marker else line


def format_superscript(text: str) -> str:
    """Keep an exponent distinct from its base: 10³, 2^n, e^(x+1). Ordinal suffixes and symbols stay inline."""
    text = text.strip()
    if re.fullmatch(r"[-+−]?[0-9]+", text):
        return text.translate(_SUPERSCRIPTS)
    if re.fullmatch(r"st|nd|rd|th|er|e|TM|\W*", text):
        return text
    return f"^{text}" if text.isalnum() else f"^({text})"


def format_subscript(text: str, preceding_text: str) -> str:
    """A subscript stays inline, as in CO2, unless it would extend a number."""
    return text.translate(_SUBSCRIPTS) if preceding_text[-1:].isdigit() else text
