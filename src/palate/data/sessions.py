"""Session indices, which identify a label within one user, and the baskets of a history."""

import numpy as np
import polars as pl

from palate.data.id_map import renumber_by_first_appearance
from palate.data.interactions import Interactions
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, IndexArray


def index_sessions(
    user_indices: IndexArray, label_indices: IndexArray, labels: pl.Series
) -> tuple[IndexArray, pl.Series]:
    """Return each row's session index, in order of first appearance, and the label of each session.

    Labels may restart for each user, so two users never share a session. A row whose label index is
    UNKNOWN_INDEX is a session of its own.
    """
    keys = user_indices.astype(np.int64) * len(labels) + label_indices
    unlabeled_rows = np.flatnonzero(label_indices == UNKNOWN_INDEX)
    keys[unlabeled_rows] = -1 - unlabeled_rows
    session_indices = (pl.Series(keys).rank("dense") - 1).cast(pl.Int32).to_numpy(writable=True)
    session_count = int(session_indices.max(initial=-1)) + 1
    renumber_by_first_appearance(session_indices, session_count)
    label_by_session = np.empty(session_count, np.int32)
    label_by_session[session_indices] = label_indices
    return session_indices, labels.gather(pl.Series(label_by_session).replace(UNKNOWN_INDEX, None))


def count_later_baskets(data: Interactions) -> IndexArray:
    """Return, for each row, the number of its user's later baskets that hold a target event.

    A basket is a run of one user's rows with the same session, or else with the same time and position.
    Equal times alone are no basket. Rows with no time in a log with times form the first basket.
    """
    order = data.sequence_order
    user_indices = data.user_indices[order]
    is_new_user = user_indices[1:] != user_indices[:-1]
    is_start = np.ones(len(order), bool)
    basket_columns: list[Array]
    if data.session_indices is not None:
        basket_columns = [data.session_indices]
    elif data.positions is not None:
        basket_columns = [column for column in (data.positions, data.timestamps) if column is not None]
    else:
        basket_columns = []
    if basket_columns:
        is_start[1:] = is_new_user
        for column in basket_columns:
            values = column[order]
            is_start[1:] |= values[1:] != values[:-1]
    if data.timestamps is not None and data.positions is None:
        is_start[1:] &= is_new_user | (data.timestamps != MISSING_TIMESTAMP)[order[1:]]
    if data.is_target is not None:
        start_rows = np.flatnonzero(is_start)
        is_start[start_rows] = np.logical_or.reduceat(data.is_target[order], start_rows)
    started_counts = np.cumsum(is_start, dtype=np.int32)
    user_totals = started_counts[np.maximum(np.cumsum(data.user_counts) - 1, 0)]
    later_counts = np.empty(len(order), np.int32)
    later_counts[order] = user_totals[user_indices] - started_counts
    return later_counts
