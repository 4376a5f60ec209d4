"""A question with its answers, and a dataset of such rows."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field

ARTICLES = {"a", "an", "the"}


@dataclass(frozen=True)
class Row:
    question: str
    answers: tuple[str, ...] = ()  # aliases, best first; empty if the correct reply is an abstention
    context: str | None = None
    wrong: tuple[str, ...] = ()


@dataclass
class Dataset:
    name: str
    rows: list[Row]
    skipped: Counter[str] = field(default_factory=Counter)  # dropped or merged rows, by reason


def normalize_answer(text: str) -> str:
    """Apply SQuAD's normalization, which drops case, punctuation and articles.

    It equates "C#" with "C", so compare questions with `normalize_for_deduplication` instead.
    """
    folded = unicodedata.normalize("NFKC", text).casefold()
    words = "".join(char for char in folded if unicodedata.category(char)[0] != "P").split()
    return " ".join(word for word in words if word not in ARTICLES)


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
