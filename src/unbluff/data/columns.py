"""Mapping a table's header to the roles question, answer, context and wrong."""

import re
import unicodedata
from dataclasses import dataclass

from unbluff.errors import InputError

_SYNONYMS = {
    "question": "q, query, prompt, instruction, input, question text, user question, faq, frage, pregunta, "
    "question stem",
    "answer": "a, response, reply, output, target, gold, reference, ground truth, answer text, gold answer, "
    "golden answer, right answer, correct answer, best answer, expected answer, reference answer, "
    "expected output, antwort, réponse, respuesta",
    "context": "passage, paragraph, knowledge, support",
    "wrong": "wrong answer, false answer, incorrect, incorrect answer, hallucinated answer, distractor",
}
# In multiple-choice tables: a column that lists the options, and one that identifies the correct option, by priority.
OPTION_LIST_NAMES = ("choices", "options", "answer choices", "answer options", "alternatives", "endings")
ANSWER_KEY_NAMES = (
    *("answer key", "answer index", "answer idx", "answer letter", "correct option", "correct choice"),
    *("correct index", "correct letter", "gold index", "cop", "correct", "label", "key", "solution"),
)


@dataclass(frozen=True)
class Columns:
    """Explicit column names, for a header whose names are not recognized."""

    question: str | None = None
    answer: str | None = None
    context: str | None = None
    wrong: str | None = None
    separator: str | None = None  # splits answer and wrong cells; None disables splitting


def normalize_header(name: str) -> str:
    """Remove case, spacing, punctuation and a plural "s": `Correct_Answers:` becomes `correctanswer`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s") or name


def list_header_names(columns: Columns) -> list[str]:
    """Return all column names that identify a row as the header."""
    names = [
        name for role in _SYNONYMS for name in (getattr(columns, role), *_get_default_names(role)) if name
    ]
    return [*names, "choices", "answer key"]


def find_columns(header: list[str], columns: Columns, role: str, *, required: bool = False) -> list[int]:
    """Return the indices of the columns for `role`. Only the role `wrong` can have several."""
    requested_name = getattr(columns, role)
    if requested_name:
        indices = [i for i, name in enumerate(header) if name == requested_name] or _find_matching_indices(
            header, [requested_name]
        )
    else:
        reserved_indices = set(
            _find_matching_indices(header, [getattr(columns, other) or "" for other in _SYNONYMS])
        )
        available_names = ["" if i in reserved_indices else name for i, name in enumerate(header)]
        if role == "wrong":
            return _find_matching_indices(
                [re.sub(r"(?<!\d)\d++$", "", name) for name in available_names], _get_default_names(role)
            )
        indices = _find_matching_indices(available_names, [role]) or _find_matching_indices(
            available_names, _get_default_names(role)
        )

    option = f"--{role}-column"
    if not indices and (requested_name or required):
        raise InputError(
            f"no column is named {requested_name or role!r}; the header has {_format_names(header)}.\n"
            f"Put a header row with that name above the data, or name the column with {option}."
        )
    if len(indices) > 1:
        raise InputError(
            f"several columns could hold the {role}: {_format_names([header[i] for i in indices])}.\n"
            f"Rename or remove all but one, or choose one with {option}."
        )
    return indices


def _get_default_names(role: str) -> list[str]:
    return [role, *_SYNONYMS[role].split(", ")]


def _find_matching_indices(header: list[str], names: list[str]) -> list[int]:
    keys = {normalize_header(name) for name in names}
    return [i for i, name in enumerate(header) if name and normalize_header(name) in keys]


def _format_names(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12] if name) + (", ..." if len(names) > 12 else "")
