"""Formats text tables as Markdown or LaTeX. No character of a cell is interpreted as markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from unbluff.jobs.ownership import GENERATOR_COMMENT

# Also the characters that make an autolink, an emoji or a mention.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_<>|&~$#@!]|:(?! )|(?<=www)\.|(?<=\])[(\[]|\[(?![-+\d])", re.IGNORECASE)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
)
_NUMERIC_CELL = re.compile(r"(?!\[)(?:[-+]?\d[\d.]*|[ ,\[\]])+")
_LATEX_VALUE_COLUMNS = 3  # more columns with intervals do not fit on a page


@dataclass(frozen=True)
class TextTable:
    caption: str
    rows: list[list[str]]  # the header first; the first column labels each row


def format_markdown(tables: Sequence[TextTable]) -> str:
    lines = [f"<!-- {GENERATOR_COMMENT} -->"]
    for table in tables:
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in table.rows)
        alignments = [":--", *["--:"] * (len(header) - 1)]
        lines += ["", f"### {_escape_markdown(table.caption)}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
    return "\n".join([*lines, ""])


def format_latex(tables: Sequence[TextTable]) -> str:
    """Return one `table` environment for each table, for `\\input`. It needs no package."""
    lines = [f"% {GENERATOR_COMMENT}"]
    for table in tables:
        lines += ["", r"\begin{table}[htbp]", rf"\caption{{{_escape_latex(table.caption)}}}"]
        lines.append(r"\centering\footnotesize\setlength{\tabcolsep}{3pt}")
        for columns in batched(range(1, len(table.rows[0])), _LATEX_VALUE_COLUMNS):
            header, *rows = (
                rf"\raggedright {' & '.join(_format_latex_cell(row[index]) for index in (0, *columns))} \\"
                for row in table.rows
            )
            lines += [
                r"\par\medskip",
                rf"\begin{{tabular}}{{@{{}}p{{0.25\linewidth}}{'r' * len(columns)}@{{}}}}",
            ]
            lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        lines.append(r"\end{table}")
    return "\n".join([*lines, ""])


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _remove_control_characters(text))


def _format_latex_cell(text: str) -> str:
    return text.replace("-", "$-$") if _NUMERIC_CELL.fullmatch(text) else _escape_latex(text)


def _escape_latex(text: str) -> str:
    escaped_text = _remove_control_characters(text).translate(_LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped_text)  # prevents ligatures, such as a dash for "--"


def _remove_control_characters(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
