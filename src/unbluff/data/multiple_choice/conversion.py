"""Converting multiple-choice tables to the columns question, answer, context and wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from unbluff.data.columns import ANSWER_KEY_NAMES, Columns, find_columns, normalize_header
from unbluff.data.multiple_choice.answer_keys import (
    KeyedOptions,
    match_label,
    match_text,
    parse_label,
    resolve_keys,
)
from unbluff.data.multiple_choice.options import (
    Option,
    find_option_columns,
    parse_column_label,
    parse_options,
)
from unbluff.data.tables.cells import convert_numpy_value, format_cell, split_cell
from unbluff.data.tables.files import prefix_errors
from unbluff.data.tables.header_detection import Table
from unbluff.errors import InputError

_MAX_OPTIONS = 1000


def convert_choice_table(table: Table, columns: Columns) -> Table | None:
    """Return `table` with the standard columns, or None if it is not multiple choice."""
    table = _flatten_question_stems(table)
    named_keys = {
        normalize_header(name) for name in (columns.question, columns.answer, columns.context) if name
    }
    option_indices = find_option_columns(
        ["" if normalize_header(name) in named_keys else name for name in table.header]
    )
    if not option_indices:
        return None
    header = ["" if index in option_indices else name for index, name in enumerate(table.header)]
    first_option_name = table.header[option_indices[0]]
    key_index = _find_key_column(header, columns)
    if key_index is None:
        raise InputError(
            f"the options start at column {first_option_name!r}, but no column says which is correct.\n"
            "Add a column named answer, or name it with --answer-column."
        )

    row_keys, row_options, entries = [], [], []
    labels = [parse_column_label(table.header[index]) for index in option_indices]
    for number, cells in table.lines:
        location = f"{table.unit} {number}"
        with prefix_errors(location):
            keys = [key for key in split_cell(cells[key_index], columns.separator) if key]
            if len(option_indices) == 1:
                options = parse_options(cells[option_indices[0]], columns.separator)
            else:
                options = [
                    Option(format_cell(cells[index]), label) for index, label in zip(option_indices, labels)
                ]
        if len(options) > _MAX_OPTIONS or len(keys) > _MAX_OPTIONS:
            raise InputError(
                f"{location}: more than {_MAX_OPTIONS:,} options, which is the limit.\nRemove some."
            )
        is_open = not any(option.text for option in options) and not any(map(parse_label, keys))
        if is_open or [key.casefold().strip("[]") for key in keys] == ["unanswerable"]:
            keys = []  # the cell is read as in any other table
        entries += [KeyedOptions(location, key, options) for key in keys]
        row_keys.append(keys)
        row_options.append(options)
    if not _refer_to_options(entries, first_option_name, columns):
        return None
    if entries and not any(len(options) > 1 for options in row_options):
        raise InputError(
            f"{entries[0].location}: column {first_option_name!r} does not hold a list of options.\n"
            'Write it as ["first", "second"], or name the text between the options with --separator.'
        )

    (question_index,) = find_columns(header, columns, "question", required=True)
    context_indices = find_columns(header, columns, "context")
    correct_indices, lines = iter(resolve_keys(entries)), []
    for (number, cells), keys, options in zip(table.lines, row_keys, row_options):
        answers = [options[next(correct_indices)].text for _ in keys]
        wrong = [option.text for option in options if option.text not in answers]
        context = [cells[index] for index in context_indices]
        lines.append((number, [cells[question_index], answers or cells[key_index], context, wrong]))
    return replace(table, header=["question", "answer", "context", "wrong"], lines=[*lines])


def _flatten_question_stems(table: Table) -> Table:
    """ARC's original files nest `stem` and `choices` in the question."""
    if "question" not in table.header or not table.lines:
        return table
    index = table.header.index("question")
    questions = [convert_numpy_value(cells[index]) for _, cells in table.lines]
    if not all(
        isinstance(question, Mapping) and {"stem", "choices"} <= question.keys() for question in questions
    ):
        return table
    lines: list[tuple[int, Sequence[Any]]] = [
        (number, [*cells[:index], question["stem"], *cells[index + 1 :], question["choices"]])
        for (number, cells), question in zip(table.lines, questions)
    ]
    return replace(table, header=[*table.header, "choices"], lines=lines)


def _find_key_column(header: list[str], columns: Columns) -> int | None:
    header_keys = list(map(normalize_header, header))
    if columns.answer or "answer" in header_keys:
        return find_columns(header, columns, "answer")[0]
    key_indices = [
        header_keys.index(key) for key in map(normalize_header, ANSWER_KEY_NAMES) if key in header_keys
    ]
    return next(iter(find_columns(header, columns, "answer") + key_indices), None)


def _refer_to_options(entries: Sequence[KeyedOptions], option_name: str, columns: Columns) -> bool:
    """Distinguish answer keys from free-text answers in a table whose other columns have option-like names."""
    has_label = any(
        parse_label(entry.key) or match_label(entry.key, entry.options) is not None for entry in entries
    )
    text_matches = [match_text(entry.key, entry.options) is not None for entry in entries]
    if normalize_header(option_name) in ("answer0", "answer1"):  # `answer, answer1, answer2` can be aliases
        return has_label and not all(text_matches)
    if columns.wrong and normalize_header(columns.wrong) == normalize_header(
        option_name
    ):  # may hold only wrong answers
        return any(text_matches) or all(parse_label(entry.key) for entry in entries)
    return has_label or any(text_matches) or not entries
