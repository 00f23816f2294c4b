"""Reduce repeated pairs to their latest rating, and restore the earlier ones for a split by time."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from palate.data.ratings import Ratings
from palate.utils.arrays import Array


def drop_superseded_rows(ratings: Ratings, row_indices: Array) -> Ratings:
    """Drop the rows at the sorted `row_indices`. If rows have an order, keep them in `superseded`."""
    mask = np.ones(len(ratings), bool)
    mask[row_indices] = False
    latest = ratings.reindex_rows(mask)
    if not ratings.is_ordered or not len(row_indices):
        return latest
    columns = ratings.get_row_columns(row_indices)
    columns["user"] = ratings.users.decode(columns.pop("user_indices"))
    columns["item"] = ratings.items.decode(columns.pop("item_indices"))
    columns["row"] = row_indices - np.arange(len(row_indices))
    return replace(latest, superseded=pl.DataFrame(columns))


def restore_superseded_rows(ratings: Ratings) -> Ratings:
    """Return every row that was read for the pairs of `ratings`. Pairs repeat in the result."""
    rows = ratings.superseded
    if rows is None or not ratings.is_ordered:
        return ratings
    rows = rows.with_columns(
        user_indices=ratings.users.encode(rows["user"]), item_indices=ratings.items.encode(rows["item"])
    )
    rows = rows.filter(ratings.has_pairs(rows["user_indices"].to_numpy(), rows["item_indices"].to_numpy()))
    offsets = np.minimum(rows["row"].to_numpy(), len(ratings))
    columns = ratings.get_row_columns(slice(None))
    restored: dict[str, Any] = {
        name: np.insert(column, offsets, rows[name].to_numpy()) for name, column in columns.items()
    }
    return replace(ratings, **restored, superseded=None)
