"""Convert user-item pairs from external ids to the indices of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.exceptions import InvalidParameterError
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, IndexArray, TimestampArray

COLD_START_STATUSES = ("none", "item", "user", "both")
_COLUMNS = ("user", "item", "time")


def encode_pairs(
    pairs: Any, known: Interactions, read_options: Mapping[str, Any]
) -> tuple[pl.DataFrame, IndexArray, IndexArray, TimestampArray | None]:
    """Return the id columns as provided, the user indices, the item indices and the timestamps."""
    if isinstance(pairs, Interactions):
        id_columns = pl.DataFrame(
            {"user": pairs.users.decode(pairs.user_indices), "item": pairs.items.decode(pairs.item_indices)}
        )
        return id_columns, *encode_ratings(pairs, known), pairs.timestamps
    if isinstance(pairs, list | tuple) and not (pairs and all(isinstance(row, Mapping) for row in pairs)):
        pairs = _convert_rows_to_columns(pairs)
    if not read_options and _is_plain_id_lists(pairs):
        frame = pl.DataFrame(pairs)
    else:
        from palate.ingest.reader import read_pairs  # Importing the reader is slow.

        frame = read_pairs(pairs, known, **read_options)
    timestamps = frame["time"].fill_null(MISSING_TIMESTAMP).to_numpy() if "time" in frame else None
    users = frame["user"]
    items = frame["item"]
    return pl.DataFrame([users, items]), known.users.encode(users), known.items.encode(items), timestamps


def encode_ratings(ratings: Interactions, known: Interactions) -> tuple[IndexArray, IndexArray]:
    """Return the user and item index in `known` of each row of `ratings`, or UNKNOWN_INDEX."""
    index_by_user = known.users.encode(ratings.users.external_ids)
    index_by_item = known.items.encode(ratings.items.external_ids)
    return index_by_user.take(ratings.user_indices), index_by_item.take(ratings.item_indices)


def compute_cold_start_status(
    known: Interactions, user_indices: IndexArray, item_indices: IndexArray
) -> Array:
    """Return each pair's index in COLD_START_STATUSES. An id with no training rating counts as unknown."""
    is_known_user = (user_indices != UNKNOWN_INDEX) & (known.user_counts.take(user_indices) > 0)
    is_known_item = (item_indices != UNKNOWN_INDEX) & (known.item_counts.take(item_indices) > 0)
    return np.asarray(2 * is_known_user.view(np.uint8) + is_known_item.view(np.uint8))


def _convert_rows_to_columns(rows: list[Any] | tuple[Any, ...]) -> dict[str, list[Any]]:
    if not all(isinstance(row, list | tuple) and len(row) in (2, 3) for row in rows):
        raise InvalidParameterError(
            "pairs", "Each pair must be (user, item) or (user, item, time), as in [(42, 1), (42, 2)]."
        )
    names = _COLUMNS[: max(map(len, rows), default=2)]
    return {
        name: [row[index] if index < len(row) else None for row in rows] for index, name in enumerate(names)
    }


def _is_plain_id_lists(pairs: Any) -> bool:
    """Return whether `pairs` are lists of plain ids, for which the reader costs more than the prediction."""
    return (
        isinstance(pairs, dict)
        and tuple(pairs) == _COLUMNS[:2]
        and all(isinstance(ids, list) and 0 < len(ids) == len(pairs["user"]) for ids in pairs.values())
        and all(
            all(type(external_id) is int and abs(external_id) < 2**63 for external_id in ids)
            or all(
                type(external_id) is str and external_id.isprintable() and external_id for external_id in ids
            )
            for ids in pairs.values()
        )
    )
