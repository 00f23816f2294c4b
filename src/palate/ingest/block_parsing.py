"""Parse the ratings, weights and positions in one block of rows."""

from dataclasses import replace

import numpy as np
import polars as pl

from palate.data.validation import MAX_ABSOLUTE_RATING
from palate.exceptions import DataFormatError
from palate.io.cell_parsing import read_numbers, remove_digit_grouping
from palate.io.table import Table
from palate.utils.arrays import Array, FloatArray
from palate.utils.formatting import truncate_repr
from palate.utils.options import format_option

_UNSPLIT_ROW_PATTERN = r"^[^#].*(?:[,;|\t]|::).+(?:[,;|\t]|::)\s*[-0-9]"


def parse_values(table: Table, column: str, role: str) -> FloatArray:
    """Return a column of ratings or weights as float32, with NaN for a missing value."""
    cells = table.frame[column]
    if cells.dtype in (pl.Float32, pl.Float64):
        floats = cells.to_numpy()
        if floats.min(initial=0) >= -MAX_ABSOLUTE_RATING and floats.max(initial=0) <= MAX_ABSOLUTE_RATING:
            return floats.astype(np.float32, copy=False)  # A fast path. NaN fails both comparisons.
    if role == "weight" and cells.dtype == pl.String and not _has_plain_decimals(cells):
        # Accounting exports write -1 as (1) or 1-.
        signed_cells = cells.str.strip_chars().str.replace(
            r"^(?:\(([0-9.,\s]+)\)|([0-9.,\s]+)-)$", "-${1}${2}"
        )
        table = replace(table, frame=remove_digit_grouping(signed_cells, is_quantity=True).to_frame())
    values = read_numbers(table, column, role, is_mapped=True)
    if np.fmax.reduce(np.abs(values), initial=0) > MAX_ABSOLUTE_RATING:
        row_index = int((np.abs(values) > MAX_ABSOLUTE_RATING).argmax())
        raise DataFormatError(
            f"{table.format_location(row_index)}: the {role} {values[row_index]:g} "
            f"is past the limit of {MAX_ABSOLUTE_RATING:g}."
        )
    return values.astype(np.float32)


def _has_plain_decimals(cells: pl.Series) -> bool:
    """Return whether all `cells` are numbers, and none may have a thousands separator. A fast path."""
    is_numeric = cells.cast(pl.Float64, strict=False).null_count() == cells.null_count()
    return is_numeric and not cells.str.contains(r"\.[0-9]{2}0$").any()


def parse_positions(table: Table, columns: dict[str, str]) -> Array:
    """Return int64 positions. Only a row with no user or no item, which is skipped, may lack one."""
    cells = table.frame[columns["position"]]
    integers = (
        cells.cast(pl.Int64, strict=False) if cells.dtype.is_integer() or cells.dtype == pl.String else None
    )
    if integers is not None and not integers.has_nulls():
        return integers.to_numpy()
    numbers = read_numbers(table, columns["position"], "position", is_mapped=True)
    has_ids = (
        table.frame[columns["user"]].is_not_null() & table.frame[columns["item"]].is_not_null()
    ).to_numpy()
    is_invalid = has_ids & ((numbers != np.rint(numbers)) | (np.abs(numbers) > 2**53))
    if is_invalid.any():
        raise DataFormatError(
            f"{table.format_location(int(is_invalid.argmax()))}: the position is missing or is not a whole "
            f"number. Fix it, or leave all positions out with {format_option('columns', 'position=')}."
        )
    return np.where(has_ids, numbers, 0).astype(np.int64)


def clear_footer_rows(table: Table, column_mapping: dict[str, str]) -> Table:
    """Null the text of rows with no item, which are skipped. Raise for a row with another separator."""
    if table.is_typed or not table.frame[column_mapping["item"]].has_nulls():
        return table
    lacks_item = table.frame[column_mapping["item"]].is_null()
    text_columns = [
        column.cast(pl.String)
        for column in table.frame
        if column.dtype.base_type() in (pl.String, pl.Categorical)
    ]
    for column in text_columns:
        unsplit_rows = (lacks_item & column.str.contains(_UNSPLIT_ROW_PATTERN)).arg_true()
        if len(unsplit_rows):
            row_index = unsplit_rows[0]
            raise DataFormatError(
                f"{table.format_location(row_index)}: {truncate_repr(column[row_index])} "
                "is all in one column. "
                "Give it the same separator as the other rows."
            )
    cleared = [
        column.set(lacks_item, None) for column in text_columns if column.name != column_mapping["user"]
    ]
    return replace(table, frame=table.frame.with_columns(cleared))
