"""Loading a dataset from a file, a benchmark or an in-memory object."""

import os
import re
from collections import Counter
from typing import Any, Literal

from unbluff.data.benchmarks import BENCHMARKS, load_benchmark
from unbluff.data.columns import Columns, find_columns, list_header_names
from unbluff.data.deduplication import merge_duplicates
from unbluff.data.multiple_choice.conversion import convert_choice_table
from unbluff.data.rows import Dataset, Row
from unbluff.data.tables.cells import convert_numpy_value, format_cell, is_nested, split_cell
from unbluff.data.tables.files import Source, get_source_name, open_table, prefix_errors
from unbluff.data.tables.header_detection import Table
from unbluff.errors import InputError
from unbluff.jobs.progress import log_message

# A path, a benchmark's name, a DataFrame, a Hugging Face dataset, or a list of dicts or of Row.
type Data = Source

_UNANSWERABLE = ("unanswerable", "[unanswerable]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def load_data(
    data: Data,
    split: Literal["train", "test"] = "train",
    *,
    columns: Columns | None = None,
    questions_only: bool = False,
) -> Dataset:
    """Return the rows of `data`, with duplicates merged. `split` applies only to benchmarks.

    With `questions_only`, answers are not read, and the rows keep their order and their duplicates.
    """
    if isinstance(data, str) and data in BENCHMARKS:
        return load_benchmark(data, split)
    if isinstance(data, str) and not os.path.exists(os.path.expanduser(data)):
        raise InputError(f"{data}: no such file.\nGive a file's path, or one of {', '.join(BENCHMARKS)}.")
    if isinstance(data, list | tuple) and any(isinstance(item, Row) for item in data):
        data, columns = [vars(item) if isinstance(item, Row) else item for item in data], None

    columns = columns or Columns()
    with prefix_errors(data):
        table = open_table(data, list_header_names(columns))
        if choice_table := None if questions_only else convert_choice_table(table, columns):
            table, columns = choice_table, Columns()
        rows = _read_rows(table, columns, questions_only) if table.header else []
        if not rows:
            reasons = ", ".join(f"{reason}: {count}" for reason, count in table.skipped.items())
            raise InputError(
                f"no usable rows ({reasons or 'it is empty'}).\n"
                f"Add rows with a question{'' if questions_only else ' and its answer'}."
            )
    if not columns.separator and 5 * sum(";" in "".join(row.answers) for row in rows) > len(rows):
        log_message("Many answers contain a semicolon. If it separates alternatives, add --separator ';'.")
    return Dataset(
        get_source_name(data),
        rows if questions_only else merge_duplicates(rows, table.skipped, bool(choice_table)),
        table.skipped,
    )


def _read_rows(table: Table, columns: Columns, questions_only: bool) -> list[Row]:
    column_indices = {
        role: find_columns(table.header, columns, role, required=role in ("question", "answer"))
        for role in (
            ("question", "context") if questions_only else ("question", "answer", "context", "wrong")
        )
    }
    column_indices["impossible"] = [i for i, name in enumerate(table.header) if name == "is_impossible"]
    rows = []
    for number, cells in table.lines:
        cells_by_role = {role: [cells[i] for i in indices] for role, indices in column_indices.items()}
        with prefix_errors(f"{table.unit} {number}"):
            rows.append(_read_row(cells_by_role, columns, table.skipped))
    return [row for row in rows if row]


def _read_row(cells: dict[str, list[Any]], columns: Columns, skipped: Counter[str]) -> Row | None:
    if is_nested(cells["question"][0]):
        raise InputError("the question is a list or an object.\nGive one text there.")
    question = format_cell(cells["question"][0])
    if not question:
        skipped["empty question"] += 1
        return None

    answers: tuple[str, ...] | None = ()
    if "answer" in cells and not any(
        format_cell(cell).casefold() in ("true", "1") for cell in cells["impossible"]
    ):
        answers = _parse_answers(cells["answer"][0], columns.separator)
    if answers is None:
        skipped["empty answer"] += 1
        return None

    context = "\n\n".join(filter(None, split_cell(cells["context"])))
    wrong = tuple(
        entry for cell in cells.get("wrong", ()) for entry in split_cell(cell, columns.separator) if entry
    )
    if _SURROGATE.search("".join((question, context, *answers, *wrong))):  # tokenizers reject lone surrogates
        raise InputError("a cell contains a lone surrogate, such as a truncated emoji.\nRemove it.")
    return Row(question, answers, context or None, wrong)


def _parse_answers(cell: Any, separator: str | None) -> tuple[str, ...] | None:
    """Return () for an unanswerable question, and None for a missing answer, whose row is skipped."""
    if isinstance(convert_numpy_value(cell), bool):
        return ("yes", "true") if cell else ("no", "false")
    entries = split_cell(cell, separator)
    if entries and not any(entries):
        return None
    return tuple(entry for entry in entries if entry and entry.casefold() not in _UNANSWERABLE)
