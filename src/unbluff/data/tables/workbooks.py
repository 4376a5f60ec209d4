"""Tables in Excel workbooks."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from contextlib import closing
from typing import Any

import openpyxl

from unbluff.data.tables.header_detection import (
    Table,
    build_table,
    check_byte_count,
    find_header,
    infer_choice_header,
)
from unbluff.data.tables.workbook_layout import SheetLayout, scan_workbook
from unbluff.errors import InputError

_MAX_NUMBER_FORMAT_LENGTH = 255  # Excel's own limit


def read_workbook(raw: bytes, names: Collection[str]) -> Table:
    """Read the visible sheet whose header contains the most `names`."""
    try:
        layouts = scan_workbook(zipfile.ZipFile(io.BytesIO(raw)))
        with (
            warnings.catch_warnings(action="ignore"),  # openpyxl warns about unsupported styles
            closing(openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)) as workbook,
        ):
            sheets = {
                sheet.title: _read_sheet(sheet, layouts[sheet._worksheet_path])
                for sheet in workbook.worksheets
                if sheet.sheet_state == "visible"
            }
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl propagates many exception types from its parsers
        raise InputError(
            "this is not an .xlsx workbook, or it is damaged.\nSave it as .xlsx or CSV."
        ) from error

    # Shared strings and merged ranges store a text once, regardless of how many cells contain it.
    cells = (cell for rows in sheets.values() for row in rows for cell in row)
    check_byte_count(sum(len(cell) for cell in cells if isinstance(cell, str)))
    first_row_numbers = dict.fromkeys(sheets, 1)
    for title, rows in sheets.items():
        if header := infer_choice_header(rows, names):
            rows.insert(0, header)
            first_row_numbers[title] = 0
    headers = {title: find_header(rows, names) for title, rows in sheets.items() if rows}
    if not headers:
        return Table([], [])
    max_match_count = max(match_count for _, match_count in headers.values())
    titles = [title for title, (_, match_count) in headers.items() if match_count == max_match_count]
    if max_match_count and len(titles) > 1:
        raise InputError(
            f"several sheets could hold the table: {', '.join(map(repr, titles))}.\n"
            "Hide the others, or put all the rows on one sheet."
        )
    return build_table(
        enumerate(sheets[titles[0]], first_row_numbers[titles[0]]), header_index=headers[titles[0]][0]
    )


def _read_sheet(sheet: Any, layout: SheetLayout) -> list[list[Any]]:
    if not layout.row_count:
        return []
    cell_rows = sheet.iter_rows(max_row=layout.row_count, max_col=layout.column_count)
    rows = [[_format_cell_value(cell) for cell in row] for row in cell_rows]
    # Copy a merged range's value to each of its rows, in its first column only.
    for first_column, first_row, last_column, last_row in layout.merged_ranges:
        range_rows = rows[first_row - 1 : last_row]
        for row in range_rows:
            row[first_column - 1] = range_rows[0][first_column - 1]
            row[first_column:last_column] = [None] * (last_column - first_column)
    return rows


def _format_cell_value(cell: Any) -> Any:
    """Apply the number format, since Excel stores 50% as 0.5, $5 as 5 and 007 as 7."""
    if cell.data_type == "e":  # an error value such as #REF!
        return None
    if cell.data_type != "n" or cell.value is None or len(cell.number_format) > _MAX_NUMBER_FORMAT_LENGTH:
        return cell.value
    pattern = re.sub(r'\[\$([^]-]*)[^]]*\]|\[[^]]*\]|[_*].|["\\]', r"\1", cell.number_format.split(";")[0])
    parts = re.fullmatch(r"([^#0]*)([#,]*)(0+)(?:\.(0+))?([^#0?]*)", pattern)
    if not parts:
        return cell.value
    prefix, grouping, integer_digits, decimals, suffix = parts.groups("")
    value = cell.value * 100 if "%" in suffix else cell.value
    width = len(integer_digits) + len(decimals) + bool(decimals)
    digits = f"{abs(value):0{width}{',' if ',' in grouping else ''}.{len(decimals)}f}"
    if abs(float(digits.replace(",", "")) - abs(value)) > 1e-9:  # a format that rounds must not lose digits
        digits = f"{abs(value):.15g}"
    return f"{'-' if value < 0 else ''}{prefix}{digits}{suffix}"
