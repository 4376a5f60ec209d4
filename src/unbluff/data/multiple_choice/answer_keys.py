"""Resolving the answer keys of a multiple-choice table. One interpretation must fit every row of the file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_lowercase

from unbluff.data.multiple_choice.options import Option
from unbluff.errors import InputError

_LABEL = re.compile(
    r"(?:(?:option|opt|choice|answer)[\s_:]*)?\(?([a-z]|-?\d{1,9})(?:\.0)?[.):]?", re.IGNORECASE
)
_LABEL_WITH_TEXT = re.compile(r"\(?([a-z])[.):]\s*(.+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class KeyedOptions:
    location: str  # such as "line 3"
    key: str
    options: Sequence[Option]


def parse_label(key: str) -> str | None:
    """Return the letter or integer in `key`, such as "b" for "(B)" or "Option B"."""
    match = _LABEL.fullmatch(key)
    return match[1].lower() if match else None


def match_text(key: str, options: Sequence[Option]) -> int | None:
    for normalize in (str, str.casefold):
        texts = [normalize(option.text) for option in options]
        if normalize(key) in texts:
            return texts.index(normalize(key))
    return None


def match_label(key: str, options: Sequence[Option]) -> int | None:
    """Match the labels that the file states. A letter also refers to an option that has a number or no label."""
    stated_labels = [option.label.lower() for option in options]
    labels = stated_labels if any(map(str.isalpha, stated_labels)) else list(ascii_lowercase[: len(options)])
    label = parse_label(key) or key.lower()
    for candidates in (stated_labels, labels):
        if label in candidates:
            return candidates.index(label)
    if (match := _LABEL_WITH_TEXT.fullmatch(key)) and match[1].lower() in labels:  # "B. Paris"
        index = labels.index(match[1].lower())
        return index if options[index].text == match[2] else None
    return None


def _match_index(first_index: int, key: str, options: Sequence[Option]) -> int | None:
    label = parse_label(key) or ""
    return int(label) - first_index if label.isdigit() else None


_LABELS = "option labels"
_POSITIONS = {f"indices from {first_index}": partial(_match_index, first_index) for first_index in (0, 1)}
_MATCHERS: dict[str, Callable[[str, Sequence[Option]], int | None]] = {
    _LABELS: match_label,
    **_POSITIONS,
    "option texts": match_text,
}


def resolve_keys(entries: Sequence[KeyedOptions]) -> list[int]:
    """Return the index of the option that each entry's key refers to."""
    results = {
        name: [_validate_index(match(entry.key, entry.options), entry.options) for entry in entries]
        for name, match in _MATCHERS.items()
    }
    complete = {
        name: indices
        for name, matches in results.items()
        if len(indices := _drop_none(matches)) == len(entries)
    }
    if _LABELS in complete:  # numeric labels say where the count starts
        complete = {name: indices for name, indices in complete.items() if name not in _POSITIONS}
    if not complete:
        name = min(results, key=lambda name: results[name].count(None))
        entry = entries[results[name].index(None)]
        others = f", whereas other answers are {name}" if _drop_none(results[name]) else ""
        raise InputError(
            f"{entry.location}: the answer {entry.key[:60]!r} refers to none of its "
            f"{sum(bool(option.text) for option in entry.options)} options{others}.\n"
            "Give the correct option's letter, index or text, in the same form in every row."
        )
    (name, indices), *alternatives = complete.items()
    for other_name, other_indices in alternatives:
        for entry, index, other_index in zip(entries, indices, other_indices):
            first, second = entry.options[index].text, entry.options[other_index].text
            if first != second:
                raise InputError(
                    f"the answers are ambiguous: they could be {name} or {other_name}, so in {entry.location} "
                    f"{entry.key[:60]!r} could mean {first[:60]!r} or {second[:60]!r}.\n"
                    "Give each answer as a letter in parentheses, such as (A) for the first option."
                )
    return indices


def _validate_index(index: int | None, options: Sequence[Option]) -> int | None:
    return index if index is not None and 0 <= index < len(options) and options[index].text else None


def _drop_none(indices: Sequence[int | None]) -> list[int]:
    return [index for index in indices if index is not None]
