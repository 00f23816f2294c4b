"""How test rows relate to the training data: which are training rows, and whether they come later."""

from dataclasses import replace

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys
from palate.ingest.pairs import encode_ratings
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array
from palate.utils.formatting import format_count
from palate.utils.progress import warn
from palate.utils.sparse import compute_indptr

_MAX_EARLY_ROW_SHARE = 0.05  # Of a leave-last-out split. A random split has about half, or more.


def get_order_column(train: Interactions, test: Interactions) -> str | None:
    """Return the name of the field that orders the rows of both, if there is one."""
    names = ("timestamps", "positions")
    return next(
        (name for name in names if getattr(train, name) is not None and getattr(test, name) is not None), None
    )


def find_training_rows(train: Interactions, test: Interactions) -> Array:
    """Return a mask of the test rows that are also training rows.

    A rating is identified by its pair. An event is identified by its pair, its time or position and its
    type, so no event of a log without order can be told from a repeat.
    """
    user_indices, item_indices = encode_ratings(test, train)
    if train.feedback == "explicit":
        return train.has_pairs(user_indices, item_indices)
    is_training_row = np.zeros(len(test), bool)
    if get_order_column(train, test) is None:
        return is_training_row
    test_rows = np.flatnonzero((user_indices != UNKNOWN_INDEX) & (item_indices != UNKNOWN_INDEX))
    sizes = len(train.users), len(train.items)
    test_keys = compute_pair_keys(user_indices[test_rows], item_indices[test_rows], *sizes)
    distinct_keys = np.unique(test_keys)
    train_rows, key_positions = train.find_pair_rows(distinct_keys)
    train_events = _describe_events(train, train_rows, distinct_keys[key_positions])
    test_events = _describe_events(test, test_rows, test_keys).with_columns(row=test_rows)
    shared_columns = [name for name in train_events.columns if name in test_events]
    is_training_row[test_events.join(train_events, shared_columns, "semi")["row"].to_numpy()] = True
    return is_training_row


def drop_training_rows(test: Interactions, is_training_row: Array) -> Interactions:
    if not is_training_row.any():
        return test
    warn(f"Left out {format_count(int(is_training_row.sum()), 'test row')} that the model was fitted on.")
    return test.select_rows(~is_training_row)


def is_random_split(train: Interactions, test: Interactions) -> bool:
    """Return whether most test rows are no later than the end of `train`, other than by leave-last-out."""
    return infer_split_method(train, test) == "random"


def infer_split_method(train: Interactions, test: Interactions) -> str:
    """Return `time`, `last` or `random` according to the order of the rows, or `holdout` with no order."""
    column = get_order_column(train, test)
    if column is None:
        return "holdout"
    train_order = getattr(train, column)
    test_order = getattr(test, column)
    if np.mean(test_order <= train_order.max()) <= 0.5:
        return "time"
    last_by_user = np.full(len(train.users) + 1, MISSING_TIMESTAMP, np.int64)  # Ends with unknown users.
    np.maximum.at(last_by_user, train.user_indices, train_order)
    user_indices = train.users.encode(test.users.external_ids).take(test.user_indices)
    early_row_share = np.mean(test_order < last_by_user[user_indices])
    return "random" if early_row_share > _MAX_EARLY_ROW_SHARE else "last"


def hide_times[D: Interactions](train: D, method: str) -> D:
    """Return the log `train` as a ranker may see it under the split `method`. Ratings are unchanged.

    Only a split by time has a common present, from which a ranker could measure recency. Under `last`,
    the order within each user still precedes the test events. Under a random split, not even that holds.
    """
    if train.feedback == "explicit" or method in ("time", "holdout") or not train.is_ordered:
        return train
    if method == "last" and train.timestamps is None:
        return train
    positions = None
    if method == "last":
        rows = train.sequence_order
        first_offsets = compute_indptr(train.user_counts)[train.user_indices[rows]]
        positions = np.empty(len(train), np.int64)
        positions[rows] = np.arange(len(train)) - first_offsets
    seen_only = train.seen_only
    if seen_only is not None:
        seen_only = seen_only.with_columns(
            pl.lit(None, seen_only.schema[name]).alias(name) for name in ("time", "nanoseconds", "position")
        )
    return replace(train, timestamps=None, nanoseconds=None, positions=positions, seen_only=seen_only)


def _describe_events(data: Interactions, rows: Array, pair_keys: Array) -> pl.DataFrame:
    columns = {"pair": pl.Series(pair_keys)}
    if data.timestamps is not None:
        nanoseconds = np.zeros(len(rows), np.int32) if data.nanoseconds is None else data.nanoseconds[rows]
        columns |= {"time": pl.Series(data.timestamps[rows]), "nanoseconds": pl.Series(nanoseconds)}
    if data.positions is not None:
        columns["position"] = pl.Series(data.positions[rows])
    if data.event_types is not None:
        columns["event"] = pl.Series(data.event_type_names, dtype=pl.String).gather(data.event_types[rows])
    return pl.DataFrame(columns)
