"""Format-independent tables, read in blocks of rows with their source line numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError
from palate.io.csv_sniffer import normalize_header
from palate.utils.arrays import Array

LineNumbers = range | Array
RowBlock = tuple[pl.DataFrame, LineNumbers]
# The requested Polars type by column name. A block of a text file gets it only where that is lossless, and
# otherwise has strings. Categorical (for ids) and Datetime columns are Int64 where they hold integers.
ColumnTypes = Mapping[str, Any]
TOTAL_ROW_PATTERN = r"(?i)^(?:(?:grand )?totals?|sum):?$"


@dataclass(frozen=True)
class CsvDialect:
    """The known properties of a delimited text file. The separator is detected if it is None."""

    separator: str | None = None
    encoding: str | None = None
    columns: tuple[str, ...] = ()  # of a file that has no header
    escape: str | None = None
    unquoted_last_column: bool = False  # whether the last column holds the separator without quotes


@dataclass(frozen=True)
class Table:
    name: str
    frame: pl.DataFrame
    line_numbers: LineNumbers
    has_header: bool = True  # otherwise the columns are called 1, 2, ...
    is_typed: bool = False  # True for a frame, Parquet, Feather or JSON; False for text cells
    unit: str = "line"  # what `line_numbers` count in messages: "line" or "row"
    notes: tuple[str, ...] = ()

    def find_column(self, *names: str) -> str | None:
        """Return the column that matches the earliest of `names`, ignoring case, spaces and punctuation."""
        for name in map(normalize_header, names):
            matches = [
                column
                for column in self.frame.columns
                if normalize_header(_strip_duplicate_suffix(column)) == name
            ]
            if len(matches) > 1:
                raise DataFormatError(
                    f"{self.name} has two columns called {matches[0]!r}. Rename or remove one."
                )
            if matches:
                return matches[0]
        return None

    def format_location(self, row: int) -> str:
        """Return `ratings.csv, line 7` for the zero-based `row`."""
        if row >= len(self.line_numbers):
            return self.name
        return f"{self.name}, {self.unit} {self.line_numbers[row]:,}"

    def filter_rows(self, mask: pl.Series) -> Table:
        if mask.all():
            return self
        line_numbers = np.asarray(self.line_numbers)[mask.to_numpy()]
        return replace(self, frame=self.frame.filter(mask), line_numbers=line_numbers)


@dataclass(frozen=True)
class TableReader:
    """An open table, of which only the `preview` rows have been read."""

    preview: Table
    iter_row_blocks: Callable[[ColumnTypes], Iterable[RowBlock]]

    def iter_blocks(self, column_types: ColumnTypes) -> Iterator[Table]:
        """Yield the requested columns without blank rows. Text gets the requested type if lossless."""
        for frame, line_numbers in self.iter_row_blocks(column_types):
            block = replace(self.preview, frame=frame, line_numbers=line_numbers)
            yield block if self.preview.is_typed else drop_blank_rows(block)

    def read_all(self, columns: Iterable[str] | None = None) -> Table:
        column_types = dict.fromkeys(self.preview.frame.columns if columns is None else columns, pl.String)
        blocks = list(self.iter_blocks(column_types))
        if not blocks:
            blocks = [replace(self.preview, frame=self.preview.frame[:0, list(column_types)])]
        frame = pl.concat([block.frame for block in blocks], rechunk=True)
        line_numbers = np.concatenate([np.asarray(block.line_numbers) for block in blocks])
        return replace(self.preview, frame=frame, line_numbers=line_numbers[: len(frame)])


def find_first_true(mask: pl.Series) -> int | None:
    """Return the index of the first true element of `mask`, or None."""
    indices = mask.arg_true()
    return indices[0] if len(indices) else None


def _strip_duplicate_suffix(column: str) -> str:
    return re.sub(r" \(column \d+\)$", "", column)


def drop_blank_rows(table: Table) -> Table:
    def find_blank_cells(column: pl.Series) -> pl.Series:
        if column.dtype != pl.String:
            return column.is_null()
        return (column.str.strip_chars() == "").fill_null(True)

    if any(column.dtype != pl.String and not column.has_nulls() for column in table.frame):
        return table
    is_blank_row = pl.repeat(True, len(table.frame), eager=True)
    for column in table.frame:
        is_blank_row = is_blank_row & find_blank_cells(column)
        if not is_blank_row.any():
            return table
    return table.filter_rows(~is_blank_row)
