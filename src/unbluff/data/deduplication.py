"""Question equality, and merging of rows with an equal question and context."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from unbluff.data.rows import Row, collapse_whitespace


def normalize_for_deduplication(text: str) -> str:
    """Return `text` without case, extra whitespace, articles or sentence punctuation.

    Symbols are kept, because a false merge gives a question another's answer: "C" and "C#", "2-2" and "22",
    and "hepatitis" and "hepatitis A" differ. Stored guards contain hashes of the result, so it must not change.
    """
    text = unicodedata.normalize("NFC", text.casefold()).replace("’", "'").rstrip("?？.。 ")
    text = re.sub(r"(?<=[^\W\d])!+$", "", text)  # 5! is a factorial
    text = re.sub(r"^a (?=\w)", "", text)
    words = [word.lstrip("\"'“‘«¿¡").rstrip("\"'”».,;:?") or word for word in text.split()]
    return " ".join(word for word in words if word not in ("an", "the")) or text


def merge_duplicates(rows: Iterable[Row], skipped: Counter[str], compare_options: bool = False) -> list[Row]:
    """Return one row per question and context, independently of the input order. Add counts to `skipped`.

    With `compare_options`, the answers and wrong answers must be equal too: many multiple-choice questions
    read "Which of these is true?".
    """
    groups: dict[tuple[str, str, frozenset[str]], list[Row]] = defaultdict(list)
    for row in rows:
        options = frozenset(row.answers + row.wrong if compare_options else ())
        groups[
            normalize_for_deduplication(row.question), collapse_whitespace(row.context or ""), options
        ].append(row)

    merged = []
    for group in groups.values():
        answers = _merge_ranked_lists([row.answers for row in group])
        wrong = _merge_ranked_lists([row.wrong for row in group])
        gold_keys = {normalize_for_deduplication(answer) for answer in answers} if wrong else set()
        distinct_wrong = tuple(
            entry for entry in wrong if normalize_for_deduplication(entry) not in gold_keys
        )
        counts = {
            "repeated question": len(group) - 1,
            "unanswerable mark on an answered question": sum(not row.answers for row in group if answers),
            "wrong answer equal to a right one": len(wrong) - len(distinct_wrong),
        }
        skipped.update({reason: count for reason, count in counts.items() if count})
        first_row = min(group, key=lambda row: (row.question, row.context or ""))
        merged.append(Row(first_row.question, answers, first_row.context, distinct_wrong))
    return merged


def _merge_ranked_lists(lists: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the distinct texts, sorted by their lowest index in any list and then by their count at that index."""
    votes = Counter(entry for texts in lists for entry in enumerate(texts))
    ranked = sorted(votes, key=lambda entry: (entry[0], -votes[entry], entry[1]))
    return tuple(dict.fromkeys(text for _, text in ranked))
