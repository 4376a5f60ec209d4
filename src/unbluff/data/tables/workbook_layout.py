"""A streaming pass over a workbook's XML that enforces the size limits before any cell is loaded."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat
from zipfile import ZipFile

from openpyxl.utils import column_index_from_string, range_boundaries

from unbluff.data.tables.header_detection import HEADER_SEARCH_ROWS, check_byte_count, check_row_count
from unbluff.errors import InputError

MAX_WORKBOOK_CELLS = 5_000_000


@dataclass
class SheetLayout:
    """The extent of a sheet, from its cells and merged ranges. Its declared dimension can be absent or wrong."""

    row_count: int = 0
    column_count: int = 0
    # 1-based (left, top, right, bottom)
    merged_ranges: list[tuple[int, int, int, int]] = field(default_factory=list)


def scan_workbook(archive: ZipFile) -> dict[str, SheetLayout]:
    """Return the layout of each archive member, by path. That of a member other than a sheet is empty."""
    check_byte_count(sum(member.file_size for member in archive.infolist()))
    layouts, remaining_cells = {}, MAX_WORKBOOK_CELLS
    for path in archive.namelist():
        with archive.open(path) as file:
            layouts[path] = layout = _SheetScanner(remaining_cells).scan_file(file)
        remaining_cells -= layout.row_count * layout.column_count
    return layouts


class _SheetScanner:
    def __init__(self, max_cells: int) -> None:
        self._max_cells, self._layout = max_cells, SheetLayout()
        self._row = self._column = self._last_nonempty_row = 0
        self._nonempty_row_count = self._stored_cell_count = self._merged_cell_count = 0

    def scan_file(self, file: IO[bytes]) -> SheetLayout:
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._handle_element
        # Images are not XML. openpyxl reports malformed XML in the members that it reads.
        with suppress(expat.ExpatError):
            while chunk := file.read(2**20):
                parser.Parse(chunk)
        return self._layout

    def _handle_element(self, name: str, attributes: dict[str, str]) -> None:
        match name.rpartition(":")[2]:
            case "c" if self._row:  # the calculation chain also has `c` elements, but no rows
                letters = attributes.get("r", "").rstrip("0123456789")
                self._column = column_index_from_string(letters) if letters else self._column + 1
                self._stored_cell_count += 1
                self._extend_layout(self._row, self._column)
            case "v" | "is" if self._row != self._last_nonempty_row:
                self._last_nonempty_row = self._row
                self._nonempty_row_count += 1
                check_row_count(self._nonempty_row_count - HEADER_SEARCH_ROWS)
            case "row":
                self._row, self._column = int(float(attributes.get("r", self._row + 1))), 0
            case "mergeCell":
                left, top, right, bottom = range_boundaries(attributes["ref"])
                self._layout.merged_ranges.append((left, top, right, bottom))
                self._merged_cell_count += abs((right - left + 1) * (bottom - top + 1))
                self._extend_layout(bottom, right)

    def _extend_layout(self, row: int, column: int) -> None:
        layout = self._layout
        layout.row_count, layout.column_count = max(layout.row_count, row), max(layout.column_count, column)
        span = layout.row_count * layout.column_count
        if max(span, self._stored_cell_count, self._merged_cell_count) > self._max_cells:
            raise InputError(
                f"the sheets span more than {MAX_WORKBOOK_CELLS:,} cells, which is the limit.\n"
                "Save the sheet that has the table as CSV."
            )
