"""Training data and queries as the `Histories` that the two-stage ranker takes."""

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import Query
from palate.models.reranker.histories import Histories
from palate.models.reranker.model import Reranker
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray, TimestampArray
from palate.utils.sparse import CSRMatrix, compute_indptr


def gather_histories(
    data: Interactions, rows: Array, lengths: Array, timestamps: TimestampArray | None
) -> Histories:
    """Return one history for each of `lengths`. `rows` must be sorted by user."""

    def gather(column: Array | None) -> Array | None:
        return None if column is None else column[rows]

    return Histories(
        indptr=compute_indptr(lengths),
        item_indices=data.item_indices[rows],
        is_ordered=timestamps is not None or data.positions is not None,
        timestamps=gather(timestamps),
        positions=gather(data.positions),
        ratings=gather(data.values),
        event_types=gather(data.event_types),
        weights=gather(data.weights),
    )


def gather_user_histories(
    data: Interactions, rows_by_user: CSRMatrix, user_indices: IndexArray, reranker: Reranker
) -> Histories:
    """Return for each of `user_indices` what `build_query_history` returns for one user."""
    offsets, lengths = rows_by_user.gather_rows(user_indices)
    timestamps = data.timestamps if reranker.trend_scales else None
    histories = gather_histories(data, rows_by_user.indices[offsets], lengths, timestamps)
    if histories.timestamps is not None:
        np.maximum(histories.timestamps, reranker.first_timestamp, out=histories.timestamps)
    return histories


def build_query_history(query: Query, reranker: Reranker) -> Histories:
    history = query.history
    event_count = len(history.item_indices)
    timestamps = None
    if reranker.trend_scales:
        timestamps = (
            np.full(event_count, MISSING_TIMESTAMP) if history.timestamps is None else history.timestamps
        )
        if query.is_session:  # The events after the last dated one are happening now.
            is_current = np.logical_and.accumulate(timestamps[::-1] == MISSING_TIMESTAMP)[::-1]
            now = max(reranker.extractor.statistics.timestamp, timestamps.max())
            timestamps = np.where(is_current, now, timestamps)
        timestamps = np.maximum.accumulate(np.maximum(timestamps, reranker.first_timestamp))
    return Histories(
        indptr=np.array([0, event_count]),
        item_indices=history.item_indices,
        is_ordered=history.is_ordered,
        timestamps=timestamps,
        positions=history.positions,
        ratings=history.ratings,
        event_types=history.event_types,
        weights=history.weights,
    )
