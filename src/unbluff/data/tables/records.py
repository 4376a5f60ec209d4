"""Parsing tables from JSON and from Python objects."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from unbluff.data.tables.cells import NESTING_MESSAGE, format_cell, is_nested
from unbluff.data.tables.header_detection import (
    MAX_ROWS,
    Table,
    build_table,
    check_cell_count,
    check_row_count,
)
from unbluff.errors import InputError

_WHITESPACE = re.compile(r"\s*")


def read_json(content: str) -> Table:
    """Parse one JSON value, or a sequence of values as in JSON Lines."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # 1.10 stays 1.10
    content = content.rstrip()
    values: list[Any] = []
    position = 0
    try:
        while whitespace := position < len(content) and _WHITESPACE.match(content, position):
            value, position = decoder.raw_decode(content, whitespace.end())
            values.append(value)
            check_row_count(len(values))
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).\n"
            "Correct it there, or save the file again."
        ) from error
    except RecursionError as error:
        raise InputError(NESTING_MESSAGE) from error
    return read_objects(values[0] if len(values) == 1 else values)


def read_objects(source: Any) -> Table:
    """Convert a DataFrame or an iterable of dicts, such as a list or a Hugging Face dataset."""
    if isinstance(source, Mapping):
        source = _extract_records(source)
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise InputError(
            f"a {type(source).__name__} is not a table.\nGive a file, a DataFrame or a list of dicts."
        )
    if isinstance(source, Sized):
        check_row_count(len(source))
    if hasattr(source, "itertuples"):
        frame: Any = source
        rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        return build_table(enumerate([list(frame.columns), *rows]))

    records = [{"question": item} if isinstance(item, str) else item for item in islice(source, MAX_ROWS + 1)]
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise InputError(
                f"record {number} has no field names: {format_cell(record)[:60]!r}.\n"
                'Write each as {"question": ..., "answer": ...}.'
            )
    if records and all(_is_article(record) for record in records):
        records = list(islice(_flatten_squad_articles(records), MAX_ROWS + 1))

    # Keys may differ between records in case and surrounding whitespace.
    header: dict[str, Any] = {}
    for record in records:
        for key in record:
            header.setdefault(_normalize_key(key), key)
    check_cell_count(len(header) * len(records))
    normalized_records = ({_normalize_key(key): value for key, value in record.items()} for record in records)
    cells = ([record.get(key) for key in header] for record in normalized_records)
    return build_table(enumerate([list(header.values()), *cells]), unit="record")


def _normalize_key(key: Any) -> str:
    return str(key).strip().casefold()


def _extract_records(source: Mapping[Any, Any]) -> Iterable[Any]:
    """Return the only list of records in `source`, or its transposed columns, or `[source]`."""
    values = list(source.values())
    tables = [
        key for key, value in source.items() if _contains_records(value) and _normalize_key(key) != "answers"
    ]
    if len(tables) > 1:
        raise InputError(f"there are several tables: {', '.join(map(repr, tables))}.\nGive one of them.")
    if tables:
        return source[tables[0]]
    if not values or not all(map(is_nested, values)):
        return [source]
    columns = [value if isinstance(value, Mapping) else dict(enumerate(value)) for value in values]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InputError("the columns differ in length.\nGive a list of objects, one for each row.")
    check_row_count(len(columns[0]))
    return [{name: column[index] for name, column in zip(source, columns)} for index in columns[0]]


def _contains_records(value: Any) -> bool:
    is_dataset = hasattr(value, "column_names")
    return is_dataset or (isinstance(value, list) and bool(value) and isinstance(value[0], Mapping))


def _is_article(record: Mapping[str, Any]) -> bool:
    return _contains_records(record.get("paragraphs")) and "qas" in record["paragraphs"][0]


def _flatten_squad_articles(articles: list[Any]) -> Iterator[dict[str, Any]]:
    for index, article in enumerate(articles):
        try:
            for paragraph in article["paragraphs"]:
                for item in paragraph["qas"]:
                    yield {**item, "context": paragraph["context"], "article": index}
        except (KeyError, TypeError) as error:
            raise InputError(
                f"article {index + 1} is not in SQuAD's layout.\nGive each paragraph 'context' and 'qas'."
            ) from error
