"""Tables with one row per user or item index: the catalogue and the user features."""

from itertools import chain

import numpy as np
import polars as pl

from palate.data.id_map import cast_ids_to_string
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray


def overlay_tables(
    base: pl.DataFrame | None, overlay: pl.DataFrame | None, height: int
) -> pl.DataFrame | None:
    """Merge two tables by index, padded to `height` rows. `base` fills the nulls in `overlay`."""
    columns: dict[str, pl.Series] = {}
    tables = [table for table in (base, overlay) if table is not None]
    for column in chain.from_iterable(tables):
        if len(column) < height:
            column = column.extend_constant(None, height - len(column))
        if (base_column := columns.get(column.name)) is not None:
            if not column.count() and base_column.count():  # The type of a blank column is arbitrary.
                continue
            if not base_column.count():
                base_column = column
            elif {base_column.dtype, column.dtype} == {pl.Int64, pl.Float64}:
                column = column.cast(pl.Float64)
                base_column = base_column.cast(pl.Float64)
            elif base_column.dtype != column.dtype:
                column = cast_ids_to_string(column)
                base_column = cast_ids_to_string(base_column)
            column = column.zip_with(column.is_not_null(), base_column)
        columns[column.name] = column.rechunk()
    return pl.DataFrame(columns) if columns else None


def align_rows_to_indices(frame: pl.DataFrame, indices: IndexArray, index_count: int) -> pl.DataFrame:
    """Return one row per index, where `indices` labels the rows of `frame`. The first duplicate is kept."""
    row_by_index = np.full(index_count + 1, UNKNOWN_INDEX)
    row_by_index[indices[::-1]] = np.arange(len(indices))[::-1]
    source_rows = pl.Series(row_by_index[:-1]).replace(UNKNOWN_INDEX, None)
    return pl.DataFrame([column.gather(source_rows) for column in frame])
