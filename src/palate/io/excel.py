"""The sheets of an Excel or OpenDocument workbook, as text."""

import io
import re
import zipfile
from dataclasses import dataclass, field

import polars as pl

from palate.exceptions import DataFormatError
from palate.io.archives import InputFile, check_decompressed_size, translate_read_errors
from palate.utils.memory import require_memory

MAX_CELLS = 10**8
_MAX_TRUSTED_DIMENSION_CELLS = 10**7
_BYTES_PER_CELL = 48
_DIMENSION_TAG = re.compile(rb'<dimension ref="[A-Z0-9]*:?\b([A-Z]+)([0-9]+)"')
_NONEMPTY_CELL_TAG = re.compile(rb'<c r="([A-Z]+)([0-9]+)"[^<>/]*>')


@dataclass
class Workbook:
    titles: list[str]
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    hidden_titles: set[str] = field(default_factory=set)
    errors: dict[str, Exception] = field(default_factory=dict)  # by the title of each unreadable sheet

    def check_sheets_before(self, title: str) -> None:
        """Raise the error of the first unreadable sheet that precedes `title`."""
        for earlier_title in self.titles[: self.titles.index(title)]:
            if earlier_title in self.errors:
                raise self.errors[earlier_title]


def read_workbook(file: InputFile) -> Workbook:
    """Read every sheet as strings, starting at its first row."""
    content = file.read_bytes()
    if content.startswith(b"PK"):
        with translate_read_errors(file.name), zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_decompressed_size(
                file.name, sum(entry.file_size for entry in archive.infolist()), len(content)
            )
            for entry in archive.infolist():
                if (
                    entry.filename.startswith("xl/worksheets/")
                    and entry.compress_type <= zipfile.ZIP_DEFLATED
                ):
                    _check_cell_count(file, archive.open(entry).read(entry.file_size))
    try:
        return _load_sheets(content)
    except BaseException as error:
        # fastexcel does not export the class of its Rust panics, which is not an Exception.
        if type(error).__name__ == "PanicException":
            raise ValueError(str(error)) from error
        raise


def _load_sheets(content: bytes) -> Workbook:
    import fastexcel

    reader = fastexcel.read_excel(content)
    workbook = Workbook(reader.sheet_names)
    for title in workbook.titles:
        try:
            sheet = reader.load_sheet(title, header_row=None, skip_rows=0, dtypes="string")
            workbook.frames[title] = pl.DataFrame(sheet)
        except fastexcel.FastExcelError as error:  # For example, a newer error value such as #SPILL!.
            workbook.errors[title] = error
        else:
            if sheet.visible != "visible":
                workbook.hidden_titles.add(title)
    if workbook.errors and all(frame.is_empty() for frame in workbook.frames.values()):
        raise next(iter(workbook.errors.values()))
    return workbook


def _check_cell_count(file: InputFile, sheet_xml: bytes) -> None:
    """Raise if a sheet is too large. It is loaded densely, so one distant cell could exhaust memory."""
    hint = "Delete any stray cell far from the table, or save it as CSV."
    cell_count = _count_bounding_cells(_DIMENSION_TAG.findall(sheet_xml, 0, 4096))
    if not 0 < cell_count <= _MAX_TRUSTED_DIMENSION_CELLS:  # The tag includes empty formatted cells.
        cell_count = _count_bounding_cells(_NONEMPTY_CELL_TAG.findall(sheet_xml))
    if cell_count > MAX_CELLS:
        raise DataFormatError(f"A sheet of {file.name} spans over the limit of {MAX_CELLS:,} cells. {hint}")
    require_memory(
        _BYTES_PER_CELL * cell_count, f"A sheet of {file.name}, with its {cell_count:,} cells,", hint
    )


def _count_bounding_cells(cells: list[tuple[bytes, bytes]]) -> int:
    """Return the size of the range from A1 that covers `cells`, given as (column letters, row number)."""
    last_column = max((column for column, _ in cells), key=lambda column: (len(column), column), default=b"")
    column_count = sum(
        (letter - ord("A") + 1) * 26**position for position, letter in enumerate(reversed(last_column[:4]))
    )
    return column_count * max((int(row) for _, row in cells), default=0)
