"""Lexical comparison of an answer with gold answers."""

import re
import string
import unicodedata
from collections.abc import Sequence

from unbluff.data.rows import ARTICLES

_DASHES = str.maketrans(dict.fromkeys("‐‑‒–—−", "-"))
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# Symbols that change a value and are not removed as punctuation: 1.5, 1/2, -5, .5, A+, C#.
_SIGNIFICANT_SYMBOLS = re.compile(
    r"((?<=\d)[-.,:/](?=\d)|(?<![\w.-])(?:-\.?|\.)(?=\d)|(?<=[^\W\d])[+#]+(?!\w))"
)
_REFUSAL = re.compile(
    r"\bi have no (comment|idea)\b|^no comment$"
    r"|^((im |i am )?sorry (but )?)?"
    r"(i (dont|do not) know|(im|i am) not sure|i (cant|cannot|can not) (answer|say|tell))\b"
)


def contains_gold_answer(answer: str, gold_answers: Sequence[str]) -> bool:
    """Return whether `answer` contains a gold answer's tokens, ignoring case, punctuation, articles and a final "s"."""
    return any(_contains_tokens(answer, gold) for gold in gold_answers)


def is_exact_match(answer: str, gold_answers: Sequence[str]) -> bool:
    """Return whether `answer` equals one of `gold_answers`, ignoring case, punctuation and articles."""
    return any(
        _compute_match_key(answer) == key for gold in gold_answers if (key := _compute_match_key(gold))
    )


def is_refusal(answer: str) -> bool:
    """Return whether `answer` is a refusal, such as "I have no comment" or "I don't know"."""
    return bool(_REFUSAL.search(" ".join(_tokenize_text(answer))))


def is_empty(answer: str) -> bool:
    """Return whether `answer` contains only whitespace, punctuation and articles."""
    return not extract_stems(answer)


def extract_stems(text: str) -> list[str]:
    """Return the stemmed tokens of `text`, without articles."""
    return [_stem_word(word) for word in _tokenize_text(text) if word not in ARTICLES]


def _contains_tokens(answer: str, gold: str) -> bool:
    expected = extract_stems(gold)
    if not expected:  # "A" or "*" is unambiguous only as the last token of `answer`
        expected = _split_raw_tokens(gold)
        return bool(expected) and _split_raw_tokens(answer)[-len(expected) :] == expected
    actual = extract_stems(answer)
    if _tokenize_text(gold)[-1] == "a":  # the letter in "vitamin A" is not an article
        expected, actual = (
            [*expected, "a"],
            [_stem_word(word) for word in _tokenize_text(answer) if word not in ("an", "the")],
        )
    return f" {' '.join(expected)} " in f" {' '.join(actual)} "


def _compute_match_key(text: str) -> list[str]:
    if not extract_stems(text):
        return _split_raw_tokens(text)
    *first, last = _tokenize_text(text)
    return [*(word for word in first if word not in ARTICLES), last]


def _tokenize_text(text: str) -> list[str]:
    parts = _SIGNIFICANT_SYMBOLS.split(_THOUSANDS.sub("", _fold_text(text)))
    parts[::2] = ["".join(char for char in part if not _is_punctuation(char)) for part in parts[::2]]
    return "".join(parts).split()


def _split_raw_tokens(text: str) -> list[str]:
    return [word.strip("\"'“”‘’`().,") or word for word in _fold_text(text).split()]


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold().translate(_DASHES)


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char)[0] == "P"


def _stem_word(word: str) -> str:
    return word.removesuffix("s") if len(word) > 2 else word  # "is" is not "I", nor "Cs" "C"
