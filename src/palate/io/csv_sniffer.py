"""Detection of the separator, the header and any preamble from the first rows of a table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from palate.io.cell_escaping import MISSING_VALUE_MARKERS

SEPARATORS = ("::", "\t", ";", ",", "|", " ")
# Replaces a multi-byte separator, which CSV parsers do not accept. Text with a NUL is rejected beforehand.
PLACEHOLDER_DELIMITER = "\0"
PREVIEW_ROW_COUNT = 200
_MAX_PREAMBLE_ROWS = 50
_MAX_TITLE_ROWS = 3
_MAJORITY_FRACTION = 0.8
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")
_CANONICAL_INTEGER = re.compile(r"0|[1-9][0-9]*")
_MARKUP_LINE = re.compile(r"# .*|```\w*|sep=.?")  # a comment, a code fence or Excel's separator line
_NETFLIX_BLOCK_HEADER = re.compile(r"\d+:")

Row = list[str]


@dataclass(frozen=True)
class TableLayout:
    header: Row | None
    first_data_row: int
    column_count: int
    known_name_count: int  # header cells that are recognized column names
    is_rectangular: bool  # whether most rows have `column_count` cells
    is_header_in_file: bool = True  # False if the header comes from a data set's schema

    @property
    def preamble_row_count(self) -> int:
        has_header_row = self.header is not None and self.is_header_in_file
        return self.first_data_row - 1 if has_header_row else self.first_data_row

    def apply_default_header(self, columns: tuple[str, ...]) -> TableLayout:
        """Return the layout with a schema's `columns`, unless the file has a recognized header."""
        if not columns or self.known_name_count >= 2:
            return self
        return TableLayout(
            header=list(columns),
            first_data_row=self.preamble_row_count,
            column_count=len(columns),
            known_name_count=0,
            is_rectangular=True,
            is_header_in_file=False,
        )


def normalize_header(name: str) -> str:
    """Return `userid` for each of `User ID`, `user_id:token` and `userId`."""
    return re.sub(r":(?:token|float)(?:.seq)?$|[\W_]+", "", name.strip().lower())


def make_csv_dialect(separator: str, escape: str | None = None) -> type[csv.Dialect]:
    """Return the `csv` dialect for lines that have passed through `normalize_line`."""

    class Dialect(csv.excel):
        delimiter = separator if len(separator.encode()) == 1 else PLACEHOLDER_DELIMITER
        quoting = csv.QUOTE_NONE if delimiter == PLACEHOLDER_DELIMITER else csv.QUOTE_MINIMAL
        escapechar = None if escape == separator else escape
        skipinitialspace = True

    return Dialect


def normalize_line(line: str, separator: str) -> str:
    """Return `line` with a single-byte delimiter. With a space separator, tabs count as spaces."""
    if separator == " ":
        return line.replace("\t", " ").strip(" \n") + "\n"
    return line if len(separator.encode()) == 1 else line.replace(separator, PLACEHOLDER_DELIMITER)


def parse_preview(text: str, separator: str, escape: str | None = None) -> tuple[list[Row], list[int]]:
    """Return the first rows of `text`, and the zero-based line offset of each row and of their end."""
    lines = (normalize_line(line, separator) for line in io.StringIO(text))
    reader = csv.reader(lines, make_csv_dialect(separator, escape))
    rows = []
    line_offsets = [0]
    with suppress(csv.Error):  # The full read reports it, with a line number.
        for row in islice(reader, PREVIEW_ROW_COUNT):
            rows.append([cell.strip() for cell in row])
            line_offsets.append(reader.line_num)
    return rows, line_offsets


def detect_separator(text: str, known_names: Collection[str], min_columns: int) -> str:
    """Return the first separator that yields `known_names`, or else equal rows of `min_columns` or more."""

    def score_separator(separator: str) -> tuple[int, bool, int]:
        rows, _ = parse_preview(text, separator)
        layout = detect_layout(rows, known_names)
        name_count = layout.known_name_count
        if layout.column_count == 1:
            return (name_count, min_columns == 1, 1) if separator == "," else (-1, False, 0)
        if separator == " ":
            if not layout.is_rectangular and normalize_header("".join(layout.header or [])) in known_names:
                return -1, False, 0  # One name, such as `Item ID`.
            if min_columns == 1 and name_count < 2:
                return -1, False, 0
            if not layout.is_rectangular and (name_count < 2 or layout.preamble_row_count):
                return 0, False, 2  # The known names are words of a title.
            if _is_false_header(layout.header or []):
                return 0, False, 2  # The known names are words of ids, as in `User A,Item B,4`.
        # Two names suffice: a space would find more in `User ID,Item ID` than the comma does.
        return min(name_count, 2), layout.is_rectangular, min(layout.column_count, min_columns)

    candidates = [separator for separator in SEPARATORS if separator in text or separator == ","]
    return max(candidates, key=score_separator)


def detect_layout(rows: list[Row], known_names: Collection[str]) -> TableLayout:
    """Locate the header and the data in `rows`. `known_names` are normalized column names."""
    nonblank_rows = [(index, row) for index, row in enumerate(rows) if any(row)]
    if not nonblank_rows:
        return TableLayout(None, len(rows), column_count=1, known_name_count=0, is_rectangular=False)
    last_half = [row for _, row in nonblank_rows[len(nonblank_rows) // 2 :]]  # after any preamble
    modal_width = _find_modal_width(last_half)
    full_cell_count = max(map(_count_nonblank_cells, last_half))
    start = _find_table_start(nonblank_rows, known_names, full_cell_count)
    first_row = rows[start]
    later_rows = [row for index, row in nonblank_rows if index > start]
    modal_row_count = sum(len(row) == modal_width for row in later_rows)
    is_rectangular = modal_row_count >= _MAJORITY_FRACTION * len(later_rows)
    name_count = _count_known_names(first_row, known_names, full_cell_count)
    if (
        name_count > 0
        or (min(modal_width, len(first_row)) > 1 and _is_text_header(first_row, later_rows))
        or _is_numbered_header(first_row, later_rows)
    ):
        is_rectangular = is_rectangular and len(first_row) <= modal_width
        return TableLayout(first_row, start + 1, len(first_row), name_count, is_rectangular)
    return TableLayout(None, start, _find_modal_width([first_row, *later_rows]), 0, is_rectangular)


def has_unnamed_index(layout: TableLayout, rows: list[Row], text: str, separator: str) -> bool:
    """Return whether the data rows begin with an index that has no header cell.

    R's `write.table` writes none for its quoted row names, and a space separator hides pandas' empty one.
    """
    data_rows = [row for row in rows[layout.first_data_row :] if row]
    has_extra_column = all(len(row) == layout.column_count + 1 and row[-1] for row in data_rows)
    first_cells = [row[0] for row in data_rows]
    is_quoted = len(re.findall(r'^"\d+"', text, re.MULTILINE)) >= len(data_rows) > 0
    is_r_index = is_quoted and len(set(first_cells)) == len(data_rows)
    is_pandas_index = separator == " " and is_counter(first_cells)
    return bool(layout.header) and has_extra_column and (is_r_index or is_pandas_index)


def is_counter(cells: list[str]) -> bool:
    """Return whether `cells` are three or more consecutive integers from 0 or 1."""
    sequences = ([str(start + index) for index in range(len(cells))] for start in (0, 1))
    return len(cells) > 2 and cells in sequences


def _find_table_start(
    nonblank_rows: list[tuple[int, Row]], known_names: Collection[str], full_cell_count: int
) -> int:
    """Return the index of the header row, or of the first data row if there is no header."""
    name_counts = {
        index: _count_known_names(row, known_names, full_cell_count)
        for index, row in nonblank_rows[:_MAX_PREAMBLE_ROWS]
    }
    best_index = max(name_counts, key=lambda index: name_counts[index])
    table_rows = ((index, row) for index, row in nonblank_rows if not _is_preamble(row, full_cell_count))
    first_index, first_row = next(table_rows, nonblank_rows[0])
    has_two_header_rows = not all(first_row) and not any(map(_is_number, first_row))
    last_header_index = first_index + 1 if has_two_header_rows else first_index
    follows_title = full_cell_count == 1 and best_index > sum(index < best_index for index in name_counts)
    if follows_title and best_index <= first_index + _MAX_TITLE_ROWS:  # A blank row separates them.
        last_header_index = best_index
    if name_counts[best_index] > 1 or (name_counts[best_index] == 1 and best_index <= last_header_index):
        return best_index
    return first_index


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _find_modal_width(rows: list[Row]) -> int:
    width_counts = Counter(map(len, rows))
    return max(width_counts, key=lambda width: (width_counts[width], width))


def _count_nonblank_cells(row: Row) -> int:
    return sum(map(bool, row))


def _count_known_names(row: Row, known_names: Collection[str], full_cell_count: int) -> int:
    """Return 0 for a title such as `Ratings`, a comment, or a data row such as `user,item,4`."""
    cell_count = _count_nonblank_cells(row)
    if cell_count < min(full_cell_count, 2) or (row[0].startswith("#") and cell_count < full_cell_count):
        return 0
    name_count = sum(normalize_header(cell) in known_names for cell in row if cell)
    return name_count if name_count > 2 or not any(map(_is_number, row)) else 0


def _is_preamble(row: Row, full_cell_count: int) -> bool:
    cell_count = _count_nonblank_cells(row)
    if cell_count == 1 and _MARKUP_LINE.fullmatch(row[0]):
        return True
    if cell_count >= full_cell_count or _NETFLIX_BLOCK_HEADER.fullmatch(row[0]):
        return False
    if row[0].startswith("#"):
        return True
    return not any(map(_is_number, row)) and cell_count <= max(1, full_cell_count - 2)


def _is_false_header(header: Row) -> bool:
    """Return whether a row that was split at spaces contains a number or another separator."""
    has_separator = any(separator in cell for cell in header for separator in SEPARATORS if separator != " ")
    return has_separator or any(map(_is_number, header))


def _is_numbered_header(row: Row, later_rows: list[Row]) -> bool:
    """Return whether `row` is pandas' default header. Exactly `0,1,2` is data if `later_rows` are similar."""
    names = row if row[0] else row[1:]
    if len(names) < 3 or names != list(map(str, range(len(names)))) or not later_rows:
        return False
    columns = zip(*later_rows, strict=False)
    return len(row) > 3 or any(not any(map(_CANONICAL_INTEGER.fullmatch, column)) for column in columns)


def _is_text_header(row: Row, later_rows: list[Row]) -> bool:
    """Return whether `row` is a header of unknown names: text above a numeric column."""
    if any(_is_number(cell) or (cell and cell.lower() in MISSING_VALUE_MARKERS) for cell in row):
        return False
    for index, name in enumerate(row):
        values = [later_row[index] for later_row in later_rows if index < len(later_row) and later_row[index]]
        if name and values and sum(map(_is_number, values)) >= _MAJORITY_FRACTION * len(values):
            return True
    return False
