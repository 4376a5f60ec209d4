"""Tables in Parquet files.

Parquet's encodings store a repeated value once, so the decoded size is checked before values are materialized.
"""

from typing import Any

import pyarrow.compute
import pyarrow.parquet

from unbluff.data.tables.header_detection import (
    MAX_BYTES,
    Table,
    check_byte_count,
    check_cell_count,
    check_row_count,
)
from unbluff.data.tables.records import read_objects
from unbluff.errors import InputError

_MAX_COLUMN_PATH_LENGTH = 1000  # each record repeats the names of its fields


def read_parquet(raw: bytes) -> Table:
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw))
        _check_decoded_size(raw, file.metadata)
        return read_objects(file.read().to_pylist())
    except MemoryError:  # pyarrow's subclass is also an ArrowException
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            "the Parquet file is damaged, incomplete or nested too deeply.\nSave or copy it again."
        ) from error


def _check_decoded_size(raw: bytes, metadata: Any) -> None:
    check_row_count(metadata.num_rows)
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    if any(len(column.path) > _MAX_COLUMN_PATH_LENGTH for column in columns):
        raise InputError(
            f"a column's name has more than {_MAX_COLUMN_PATH_LENGTH:,} characters, which is the limit.\nRename it."
        )
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [
        (group_index, column_index, group.column(column_index))
        for group_index, group in enumerate(row_groups)
        for column_index in range(len(columns))
    ]
    # `num_values` includes nulls and the items of lists. Each enclosing list or struct is one more Python object.
    check_cell_count(
        sum(chunk.num_values * (1 + columns[index].path.count(".") // 2) for _, index, chunk in chunks)
    )
    check_byte_count(sum(chunk.total_uncompressed_size for *_, chunk in chunks))

    # Reading text as dictionary arrays gives the length of each value without expanding the repeats.
    dictionary_file, decoded_file = (
        pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw), metadata=metadata, read_dictionary=indices)
        for indices in (list(range(len(columns))), None)
    )
    decoded_bytes = 0
    for group_index, column_index, chunk in chunks:
        column = columns[column_index]
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            decoded_bytes += chunk.num_values * column.length
        elif chunk.physical_type == "BYTE_ARRAY":
            row_count = metadata.row_group(group_index).num_rows
            # pyarrow cannot read the delta encodings as dictionary arrays.
            is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
            batches = (decoded_file if is_delta else dictionary_file).reader.iter_batches(
                _compute_delta_batch_size(chunk, row_count) if is_delta else max(row_count, 1),
                row_groups=[group_index],
                column_indices=[column_index],
            )
            for batch in batches:
                decoded_bytes += _count_text_bytes(batch.column(0))
                check_byte_count(decoded_bytes)
        check_byte_count(decoded_bytes)


def _compute_delta_batch_size(chunk: Any, row_count: int) -> int:
    """Return a row count whose values fit in memory even if each is as long as the whole `chunk`."""
    if not any(name == "DELTA_BYTE_ARRAY" or "DICTIONARY" in name for name in chunk.encodings):
        return max(row_count, 1)  # DELTA_LENGTH_BYTE_ARRAY stores every value in full
    max_value_bytes = max(chunk.total_uncompressed_size, 1)
    if (
        chunk.num_values - row_count
    ) * max_value_bytes > 10 * MAX_BYTES:  # one row's list may hold all those values
        raise InputError(
            f"the delta-encoded list column {chunk.path_in_schema!r} could expand past the limit of "
            f"{MAX_BYTES // 10**6} MB.\nSave the file again with the default encoding."
        )
    return max(MAX_BYTES // max_value_bytes, 1)


def _count_text_bytes(array: Any) -> int:
    """Return the decoded size of the single text column that `array` holds, at any depth."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _count_text_bytes(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_count_text_bytes, array.flatten()))
    if pyarrow.types.is_nested(array.type):
        return _count_text_bytes(array.values)
    if not isinstance(array, pyarrow.DictionaryArray):
        return array.nbytes
    lengths = pyarrow.compute.binary_length(array.dictionary)
    return pyarrow.compute.sum(lengths.take(array.indices)).as_py() or 0
