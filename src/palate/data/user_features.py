"""Reduce user features to the values that a model uses, so that no rare value reaches a model file."""

import numpy as np
import polars as pl

MAX_LABEL_COUNT = 64
MIN_LABEL_FREQUENCY = 3  # A rarer label says nothing about other rows.
BAND_COUNT = 8  # Encoded columns per numeric feature.
_MAX_COLUMN_COUNT = 256
_MAX_MATRIX_SIZE = 100_000_000  # Per feature matrix, so that huge tables get fewer labels.
_MAX_DISTINCT_FRACTION = 0.8


def compute_column_budget(row_count: int) -> int:
    """Return the maximum number of columns in a feature matrix of `row_count` rows."""
    return min(_MAX_COLUMN_COUNT, _MAX_MATRIX_SIZE // max(row_count, 1))


def is_near_unique(column: pl.Series) -> bool:
    """Return whether `column` identifies users, as a name or a phone number does, or is empty."""
    values = column.drop_nulls()
    return values.is_empty() or values.n_unique() > _MAX_DISTINCT_FRACTION * len(values)


def find_frequent_labels(labels: pl.Series, max_count: int) -> pl.Series:
    """Return up to `max_count` values that occur at least MIN_LABEL_FREQUENCY times, most frequent first."""
    counts = labels.drop_nulls().rename("label").value_counts(name="frequency")
    counts = counts.filter(pl.col("frequency") >= MIN_LABEL_FREQUENCY)
    return counts.sort("frequency", "label", descending=True)["label"].head(max_count)


def minimize_user_features(table: pl.DataFrame | None) -> pl.DataFrame | None:
    """Return `table` with only values that MIN_LABEL_FREQUENCY users share. The function is idempotent."""
    if table is None:
        return None
    budget = compute_column_budget(table.height)
    columns = []
    for column in table:
        if budget <= 0:
            break
        if column.dtype.is_numeric():
            reduced = _quantize_column(column)
            encoded_width = BAND_COUNT
        else:
            labels = find_frequent_labels(column, min(budget, MAX_LABEL_COUNT))
            reduced = column.set(~column.is_in(labels.implode()).fill_null(False), None)
            encoded_width = len(labels)
        if reduced.count():
            columns.append(reduced)
            budget -= encoded_width
    return pl.DataFrame(columns) if columns else None


def _quantize_column(column: pl.Series) -> pl.Series:
    """Round to at most MAX_LABEL_COUNT frequent values. These keep their unit, as updates add raw values."""
    column = column.cast(pl.Float64).fill_nan(None)
    levels = find_frequent_labels(column, len(column)).sort().to_numpy()
    if len(levels) < min(2, column.drop_nulls().n_unique()) or not len(levels):
        return column.clear(len(column))
    if len(levels) > MAX_LABEL_COUNT:
        frequent_values = column.filter(column.is_in(pl.Series(levels).implode())).to_numpy()
        levels = np.unique(np.quantile(frequent_values, np.linspace(0, 1, MAX_LABEL_COUNT), method="nearest"))
    midpoints = levels[:-1] / 2 + levels[1:] / 2
    rounded = pl.Series(column.name, levels[np.searchsorted(midpoints, column.to_numpy())])
    return rounded.set(column.is_null(), None)
