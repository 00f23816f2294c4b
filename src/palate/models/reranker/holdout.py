"""Hold queries and their targets out of the training log, as the network's training set.

A query's signals are fitted on the events before `Fold.known_stops`, so they never contain its targets.
"""

from typing import NamedTuple

import numpy as np

from palate.models.reranker.histories import Histories
from palate.utils.arrays import Array

_MAX_HELD_OUT_BASKETS = 8  # Per user.
_RANDOM_SHARE = 0.15
_WINDOW_EVENT_COUNT = 30_000
_WINDOW_SHARE_RANGE = (0.005, 0.08)
_HELD_OUT_WINDOW_COUNT = 4
_TREND_WINDOW_COUNTS = (0.125, 0.5, 2, 8)  # Each trend's time constant spans this many of the latest windows.
_MAX_SAMPLE_SIZE = 1_000_000


class QueryRanges(NamedTuple):
    """Event offsets. A query's history is `starts:cuts`, and its targets are `cuts:stops`."""

    starts: Array
    cuts: Array
    stops: Array

    def select_rows(self, rows: Array | slice) -> QueryRanges:
        return QueryRanges(self.starts[rows], self.cuts[rows], self.stops[rows])


class Fold(NamedTuple):
    """Queries that share a cutoff. `known_stops[user]` is the offset of their first event after it."""

    known_stops: Array
    timestamp: int
    queries: QueryRanges
    session_queries: QueryRanges | None = None


def hold_out_random_events(log: Histories, query_count: int, generator: np.random.Generator) -> Fold:
    """Hold out a share of some users' events. `log` must be shuffled within each user."""
    held_out_counts = np.minimum(
        generator.binomial(log.lengths, _RANDOM_SHARE), np.maximum(log.lengths - 1, 0)
    )
    users = generator.permutation(np.flatnonzero(held_out_counts))[:query_count]
    known_stops = log.indptr[1:].copy()
    known_stops[users] -= held_out_counts[users]
    return Fold(known_stops, 0, QueryRanges(log.indptr[users], known_stops[users], log.indptr[users + 1]))


def hold_out_last_baskets(log: Histories, query_count: int, generator: np.random.Generator) -> Fold:
    """Hold out the last tenth of some users' baskets. Each is the target of the history before it."""
    basket_counts = np.bincount(log.rows[log.is_basket_start], minlength=len(log))
    held_out_counts = np.minimum(
        np.clip(basket_counts // 10, 1, _MAX_HELD_OUT_BASKETS), np.maximum(basket_counts - 1, 0)
    )
    users = generator.permutation(len(log))
    held_out_counts[users[np.cumsum(held_out_counts[users]) > query_count]] = 0
    is_held_out = log.basket_lags < held_out_counts[log.rows]
    known_stops = log.indptr[1:] - np.bincount(log.rows[is_held_out], minlength=len(log))
    return Fold(known_stops, 0, _build_basket_queries(log, np.flatnonzero(is_held_out & log.is_basket_start)))


def plan_time_windows(
    timestamps: Array, cutoff_count: int
) -> tuple[list[tuple[int, int]], tuple[float, ...]]:
    """Return overlapping (cutoff, end) windows at the end of the log, and the trends' time constants."""
    share = np.clip(_WINDOW_EVENT_COUNT / len(timestamps), *_WINDOW_SHARE_RANGE)
    sample = np.sort(timestamps[:: len(timestamps) // _MAX_SAMPLE_SIZE + 1])
    last_timestamp = int(timestamps.max())

    def find_timestamp(window_count: float) -> int:
        """Return the time that `window_count` windows of events follow."""
        return int(sample[int(max(1 - window_count * share, 0.1) * (len(sample) - 1))])

    offsets = np.linspace(_HELD_OUT_WINDOW_COUNT, 1, cutoff_count)
    windows = [(find_timestamp(offset), find_timestamp(offset - 1)) for offset in offsets]
    trend_scales = tuple(last_timestamp - find_timestamp(count) + 60.0 for count in _TREND_WINDOW_COUNTS)
    return windows, trend_scales


def hold_out_time_windows(
    log: Histories,
    windows: list[tuple[int, int]],
    query_count: int,
    session_query_count: int,
    generator: np.random.Generator,
) -> list[Fold]:
    """For each window of (cutoff, end) timestamps, the targets are the known users' events within it.

    A session query's target is the event that follows one within the window.
    """
    assert log.timestamps is not None
    late_events = np.flatnonzero(log.timestamps > windows[0][0])
    late_users = log.rows[late_events]
    late_timestamps = log.timestamps[late_events]

    def find_stops(timestamp: int) -> Array:
        return log.indptr[1:] - np.bincount(late_users[late_timestamps > timestamp], minlength=len(log))

    folds = []
    max_query_count = query_count // len(windows)
    for cutoff, end in windows:
        known_stops = find_stops(cutoff)
        stops = find_stops(end)
        users = np.flatnonzero((known_stops > log.indptr[:-1]) & (stops > known_stops))
        users = generator.permutation(users)[:max_query_count]
        queries = QueryRanges(log.indptr[users], known_stops[users], stops[users])

        has_previous_event = late_events > np.maximum(known_stops, log.indptr[:-1])[late_users]
        cuts = generator.permutation(late_events[has_previous_event & (late_timestamps <= end)])
        cuts = cuts[: session_query_count // len(windows)]
        session_queries = QueryRanges(log.indptr[log.rows[cuts]], cuts, cuts + 1)
        folds.append(Fold(known_stops, cutoff, queries, session_queries))
    return folds


def _build_basket_queries(log: Histories, cuts: Array) -> QueryRanges:
    basket_starts = np.append(np.flatnonzero(log.is_basket_start), len(log.item_indices))
    stops = basket_starts[np.searchsorted(basket_starts, cuts, side="right")]
    return QueryRanges(log.indptr[log.rows[cuts]], cuts, stops)
