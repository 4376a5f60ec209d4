"""Converting cell values of any format or library to strings."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from unbluff.errors import InputError

MAX_NESTING_DEPTH = 100
NESTING_MESSAGE = (
    f"a value is nested more than {MAX_NESTING_DEPTH} levels deep, which is the limit.\n"
    "Give a list of objects, one for each row, whose values are texts or lists of texts."
)
STRING_LITERAL = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_LIST_OF_STRINGS = re.compile(rf"\[\s*(?:{STRING_LITERAL}\s*(?:,\s*{STRING_LITERAL}\s*)*)?\]")


def convert_numpy_value(cell: Any) -> Any:
    """Convert a NumPy array or scalar to its Python equivalent, and return other values unchanged."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def is_nested(cell: Any) -> bool:
    return isinstance(convert_numpy_value(cell), list | tuple | Mapping)


def check_nesting_depth(cell: Any, depth: int = 1) -> None:
    """Raise InputError if `cell` has more than MAX_NESTING_DEPTH levels of lists and objects."""
    cell = convert_numpy_value(cell)
    if isinstance(cell, list | tuple | Mapping):
        if depth > MAX_NESTING_DEPTH:
            raise InputError(NESTING_MESSAGE)
        for child in cell.values() if isinstance(cell, Mapping) else cell:
            if not isinstance(child, str | int | float):
                check_nesting_depth(child, depth + 1)


def format_cell(cell: Any) -> str:
    """Return `cell` as a normalized string. A missing value becomes "", and a nested value becomes JSON."""
    cell = convert_numpy_value(cell)
    if isinstance(cell, str):
        cell = re.sub(r"\r\n?", "\n", cell).replace("\xa0", " ").replace("\0", "")
        return unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b").strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a spreadsheet's precision, so 1969.0 is 1969 and 0.1 + 0.2 is 0.3
    if isinstance(cell, datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, bytes):
        return format_cell(cell.decode(errors="replace"))
    check_nesting_depth(cell)
    return json.dumps(cell, ensure_ascii=False, default=format_cell) if is_nested(cell) else str(cell)


def split_cell(cell: Any, separator: str | None = None) -> list[str]:
    """Return the strings of a multi-valued `cell`. An empty cell gives `[""]`, and an empty list `[]`."""
    cell = convert_numpy_value(cell)
    if isinstance(cell, Mapping):
        if "text" not in cell:  # the answer's key in SQuAD-style records
            raise InputError(f"{format_cell(cell)[:60]} is an object.\nGive a text or a list of texts there.")
        return split_cell(cell["text"])
    if isinstance(cell, list | tuple):
        return [
            item for part in cell for item in (split_cell(part) if is_nested(part) else [format_cell(part)])
        ]
    cell = format_cell(cell)
    # pandas writes a list to CSV as a Python literal. A list of numbers, such as [0, 1], stays one answer.
    if _LIST_OF_STRINGS.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return split_cell(parse(cell))
    return [part.strip() for part in cell.split(separator)] if separator else [cell]
