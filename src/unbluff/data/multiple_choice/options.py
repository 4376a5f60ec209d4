"""Locating and parsing the options of a multiple-choice table."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from unbluff.data.columns import OPTION_LIST_NAMES, normalize_header
from unbluff.data.tables.cells import (
    STRING_LITERAL,
    check_nesting_depth,
    convert_numpy_value,
    format_cell,
    is_nested,
    split_cell,
)
from unbluff.errors import InputError

_OPTION_COLUMN = re.compile(
    r"(?P<prefix>option|opt|op|choice|alternative|ending|sol|answer|ans|)(?P<label>[a-z]|\d\d?)"
)
_LABEL_PREFIX = re.compile(r"\(?([A-Za-z])[.):]\s*(?=\S)")
# NumPy prints an array without commas, and pandas writes it to CSV that way.
_NUMPY_LIST = re.compile(rf"\[\s*(?:{STRING_LITERAL}\s*)+\]")
_NUMPY_WRAPPER = re.compile(rf"({STRING_LITERAL})|array\(|,\s+dtype=[\w<']+\)")
_MAX_LITERAL_LENGTH = 100_000


@dataclass(frozen=True)
class Option:
    text: str
    label: str = ""  # as the file states it; empty for an item of an unlabelled list


def find_option_columns(header: Sequence[str]) -> list[int]:
    """Return the indices of the one column that lists the options, or of one column per option in label order."""
    series: dict[tuple[str, bool], list[tuple[str, int]]] = {}
    for index, name in enumerate(header):
        if match := _OPTION_COLUMN.fullmatch(normalize_header(name)):
            label = match["label"]
            series.setdefault((match["prefix"], label.isdigit()), []).append((label.zfill(2), index))
    list_keys = set(map(normalize_header, OPTION_LIST_NAMES))
    candidates = [[index] for index, name in enumerate(header) if normalize_header(name) in list_keys]
    for members in series.values():
        labels = sorted(label for label, _ in members)
        if labels[:2] in (["0a", "0b"], ["00", "01"], ["01", "02"]):
            # Only consecutive labels count: the `q` of `q,A,B,C,D` is not an option.
            ordinals = [int(label) if label.isdigit() else ord(label[1]) for label in labels]
            indices = [index for _, index in sorted(members)]
            candidates.append([index for n, index in enumerate(indices) if ordinals[n] <= ordinals[0] + n])
        elif labels[:3] == ["0a", "0a", "0b"]:
            raise InputError("two columns are named for option A.\nName the column with the key 'answer'.")
    if len(candidates) > 1:
        names = " and ".join(repr(header[indices[0]]) for indices in candidates)
        raise InputError(
            f"the options could start at several columns: {names}.\nRemove or rename all but one set."
        )
    return candidates[0] if candidates else []


def parse_column_label(name: str) -> str:
    """Return the label in an option column's name, such as "b" for "Option B"."""
    match = _OPTION_COLUMN.fullmatch(normalize_header(name))
    return match["label"] if match else ""


def parse_options(cell: Any, separator: str | None) -> list[Option]:
    """Parse a list of texts, a mapping from labels to texts, or either of ARC's forms with `text` and `label`."""
    value = convert_numpy_value(cell) if is_nested(cell) else _parse_literal(format_cell(cell))
    if isinstance(value, Mapping):
        if "text" not in value:
            return [Option(format_cell(option), format_cell(label)) for label, option in value.items()]
        texts = split_cell(value["text"])
        labels = split_cell(value["label"]) if "label" in value else [""] * len(texts)
        if len(labels) != len(texts):
            raise InputError(
                f"there are {len(texts)} options but {len(labels)} labels.\nGive one label for each."
            )
        return list(map(Option, texts, labels))
    if not isinstance(value, list | tuple):
        value = split_cell(value, separator or "\n")
    if value and all(isinstance(item, Mapping) and "text" in item for item in value):
        return [Option(format_cell(item["text"]), format_cell(item.get("label"))) for item in value]
    if any(map(is_nested, value)):
        raise InputError(
            f"an option is a list or an object: {format_cell(value)[:60]}.\nGive a list of texts."
        )
    texts = list(map(format_cell, value))
    prefixes = [match for option in texts if (match := _LABEL_PREFIX.match(option))]
    if len(texts) > 1 and "".join(match[1].upper() for match in prefixes) == ascii_uppercase[: len(texts)]:
        return [Option(match.string[match.end() :], match[1]) for match in prefixes]
    return list(map(Option, texts))


def _parse_literal(cell: str) -> Any:
    """Return the list or dict that a CSV cell spells in JSON, Python or NumPy notation, or else `cell`."""
    if not cell.startswith(("[", "{")) or len(cell) > _MAX_LITERAL_LENGTH:
        return cell
    with suppress(ValueError, RecursionError):
        check_nesting_depth(value := json.loads(cell, parse_int=str, parse_float=str))
        return value
    if _NUMPY_LIST.fullmatch(cell):
        source = f"[{','.join(re.findall(STRING_LITERAL, cell))}]"
    else:
        source = _NUMPY_WRAPPER.sub(r"\1", cell) if cell.endswith(")}") else cell
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        check_nesting_depth(value := ast.literal_eval(source))
        return value
    return cell
