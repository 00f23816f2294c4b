"""Encode genres, years, tags and user features as centered numeric columns."""

import numpy as np
import polars as pl

from palate.data.ratings import Ratings
from palate.data.user_features import (
    BAND_COUNT,
    MAX_LABEL_COUNT,
    compute_column_budget,
    find_frequent_labels,
    minimize_user_features,
)
from palate.utils.arrays import FloatArray


def encode_user_features(ratings: Ratings) -> FloatArray:
    """Return shape (user_count, feature_count)."""
    table = minimize_user_features(ratings.user_features)
    columns = [] if table is None else table.get_columns()
    return _encode_columns(columns, len(ratings.users))


def encode_item_features(ratings: Ratings) -> FloatArray:
    """Return shape (item_count, feature_count)."""
    table = pl.DataFrame() if ratings.catalogue is None else ratings.catalogue
    columns = [table[name] for name in ("genres", "year") if name in table]
    if ratings.tags is not None:
        distinct_tags = ratings.tags.select("item", pl.col("tag").str.to_lowercase()).unique()
        tags_by_item = distinct_tags.group_by("item").all()
        all_items = pl.DataFrame({"item": np.arange(len(ratings.items), dtype=np.int32)})
        columns.append(all_items.join(tags_by_item, on="item", how="left", maintain_order="left")["tag"])
    return _encode_columns(columns, len(ratings.items))


def _encode_columns(columns: list[pl.Series], row_count: int) -> FloatArray:
    remaining_budget = compute_column_budget(row_count)
    blocks = [np.zeros((row_count, 0), np.float32)]
    for column in columns:
        if column.dtype.is_numeric():
            block = _encode_numeric_column(column)
        else:
            block = _encode_categorical_column(column, min(remaining_budget, MAX_LABEL_COUNT))
        blocks.append(block)
        remaining_budget -= block.shape[1]
        if remaining_budget <= 0:
            break
    features = np.hstack(blocks)
    features -= features.mean(0, dtype=float).astype(np.float32)
    return features


def _encode_numeric_column(column: pl.Series) -> FloatArray:
    """Expand each value's quantile in linear B-splines, which fit smooth curves and ignore outliers."""
    column = column.cast(pl.Float64).fill_nan(None)
    quantiles = ((column.rank() - 0.5) / max(column.count(), 1)).cast(pl.Float32).to_numpy()
    knots = np.arange(BAND_COUNT, dtype=np.float32)
    basis = 1 - np.abs(quantiles[:, None] * (BAND_COUNT - 1) - knots)
    return np.fmax(basis, 0)  # Also turns the NaN of a missing value into zero.


def _encode_categorical_column(column: pl.Series, max_label_count: int) -> FloatArray:
    """Multi-hot encode the most frequent labels, and scale each nonzero row to unit length."""
    row_labels = column.rename("label").to_frame().with_row_index("row")
    if column.dtype == pl.List:
        row_labels = row_labels.explode("label")
    row_labels = row_labels.drop_nulls()
    vocabulary = (
        find_frequent_labels(row_labels["label"], max_label_count).to_frame().with_row_index("column")
    )
    nonzeros = row_labels.join(vocabulary, on="label")
    features = np.zeros((len(column), vocabulary.height), np.float32)
    features[nonzeros["row"].to_numpy(), nonzeros["column"].to_numpy()] = 1
    features /= np.sqrt(np.maximum(features.sum(1, keepdims=True), 1))
    return features
