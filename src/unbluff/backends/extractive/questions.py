"""Lexical checks on an English question: its type, and the codes and names that a passage must mention."""

import re
from collections.abc import Container

from unbluff.documents.tokenization import tokenize_texts

_PROCEDURAL = re.compile(
    r"(?i)\bhow (?:to|(?:do|can|could|should|would) (?:i|we|you|one))\b|\b(?:way|steps) (?:to|for)\b"
    r"|\b(?:can|could) (?:i|we)\b|\bwhat (?:do|should) (?:i|we) do\b"
)
_YES_NO = re.compile(r"(?i)(?:is|are|do|does|can|could|will|should|may|must) ")
_FIRST_PERSON = re.compile(r"(?i)\b(?:do|should|must|will|can) (?:i|we)\b")
_CODE = re.compile(r"(?<![\w.])(?:([a-z]+)[-/]?(\d+(?:\.\d+)*)|(\d+(?:\.\d+){2,}))")
_SPACED_CODE = re.compile(r"\b([a-z]+) (\d+(?:\.\d+)*)")
_CAPITALIZED_WORD = re.compile(r"(?<=[a-z,] )[A-Z][A-Za-z]{2,}\b(?![-'’])")


def is_procedural(question: str) -> bool:
    return bool(_PROCEDURAL.search(question))


def is_unlike_reader_data(question: str) -> bool:
    """The reader was trained on third-person factual questions, and prefers "no answer" for most others."""
    return is_procedural(question) or bool(_YES_NO.match(question) or _FIRST_PERSON.search(question))


def has_conflicting_code(question: str, text: str) -> bool:
    """Return whether `text` lacks a code or version of `question` and has another of its series, as E101 has E102."""
    codes = _extract_codes(text)
    missing_codes = _extract_codes(question) - codes - set(_SPACED_CODE.findall(text.casefold()))
    return bool({prefix for prefix, _ in missing_codes} & {prefix for prefix, _ in codes})


def has_unknown_name(question: str, vocabulary: Container[str]) -> bool:
    """Return whether `question` has a capitalized word, inside a sentence, that is in no document."""
    return any(
        term not in vocabulary
        for terms in tokenize_texts(_CAPITALIZED_WORD.findall(question))
        for term in terms[-1:]
    )


def has_unmatched_rare_word(question: str, text: str, common_words: Container[str]) -> bool:
    """Return whether `text` lacks a word of `question` that is not in `common_words`, such as a product's name."""
    rare_words = [word for word in re.findall(r"[^\W_]+", question) if word.casefold() not in common_words]
    question_terms, text_terms = tokenize_texts([" ".join(rare_words), text])
    return not set(question_terms) <= set(text_terms)


def _extract_codes(text: str) -> set[tuple[str, str]]:
    """Return (prefix, number) pairs. The prefix of a version is empty."""
    return {
        ("" if prefix == "v" else prefix, number or version)
        for prefix, number, version in _CODE.findall(text.casefold())
    }
