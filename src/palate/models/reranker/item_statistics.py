"""Popularity, trends and other statistics of single items, from the events up to a cutoff."""

import numpy as np

from palate.models.reranker.histories import Histories
from palate.models.reranker.signals import ItemStatistics
from palate.models.reranker.weighting import Weighting
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray, TimestampArray, make_read_only
from palate.utils.jit import kernel

# Columns of the sums over an item's events. One column for each trend follows.
_COUNT, _LOG_HISTORY_LENGTH, _RECENCY, _RELATIVE_LAG, _RATING, _REPEAT_COUNT, _AGE, _FIRST_TREND = range(8)
_RECENCY_BY_LAG = (0.7 ** np.arange(32)).astype(np.float32)
_MAX_DECAY_EXPONENT = 12


def compute_item_statistics(
    log: Histories,
    stops: Array,
    is_repeat: Array | None,
    item_count: int,
    reference_item_count: int,
    weighting: Weighting,
    trend_scales: tuple[float, ...],
    timestamp: int,
) -> ItemStatistics:
    """Use each user's events before the offset `stops[user]`, and nothing of the later ones.

    Args:
        reference_item_count: The item count that scales the shares. It must not change under a network.
        trend_scales: The time constants of the trends, in seconds, ascending.
        timestamp: The cutoff that the trends decay from.
    """
    rating_mean, rating_std = weighting.rating_moments or (0.0, 1.0)
    counted_types = () if log.event_types is None else weighting.event_types
    sums = np.zeros((item_count, _FIRST_TREND + len(trend_scales) + len(weighting.event_types)))
    _sum_events(
        make_read_only(log.indptr),
        make_read_only(stops),
        make_read_only(log.item_indices),
        _prepare_column(log.timestamps, np.int64),
        _prepare_column(log.ratings, np.float32),
        _prepare_column(is_repeat, np.bool_),
        _prepare_column(log.event_types if counted_types else None, np.int32),
        np.array(counted_types, np.int32),
        np.array(trend_scales, float),
        timestamp,
        rating_mean,
        sums,
    )
    counts = sums[:, _COUNT]
    shares = (counts + 1) / (counts.sum() + reference_item_count)
    features = [np.log(shares * reference_item_count), sums[:, _LOG_HISTORY_LENGTH] / np.maximum(counts, 1)]
    if weighting.is_ordered:
        features += [sums[:, _RECENCY] / (counts + 2), (sums[:, _RELATIVE_LAG] + 1) / (counts + 2)]
    if weighting.rating_moments is not None:
        features.append(sums[:, _RATING] / (counts + 10) / rating_std)
    if is_repeat is not None:
        features.append(np.log((sums[:, _REPEAT_COUNT] + 0.5) / (counts + 5)))
    trends, type_counts = np.split(sums[:, _FIRST_TREND:].T, [len(trend_scales)])
    features += [np.log((type_count + 0.5) / (counts + 5)) for type_count in type_counts]
    prior = counts / max(counts.max(), 1)
    if trend_scales:
        totals = trends.sum(axis=1, keepdims=True) + 1e-9
        features += list(np.log(trends / totals * reference_item_count + 0.1))
        lifts = (trends + 0.3) / (totals * shares + 0.3)  # Over all-time popularity.
        features += list(np.log(lifts))
        features.append(np.log1p(sums[:, _AGE] / trend_scales[0]))
        prior = np.mean([trend / max(trend.max(), 1e-9) for trend in trends[:-1]], axis=0) + 1e-4 * prior
    return ItemStatistics(np.stack(features, axis=1, dtype=np.float32), prior.astype(np.float32), timestamp)


def infer_reference_item_count(statistics: ItemStatistics, event_counts: Array) -> int:
    """Solve the first feature for `reference_item_count`, which a model file does not store."""
    log_ratio = np.mean(statistics.features[:, 0] - np.log1p(event_counts))  # log(count / (events + count))
    count = event_counts.sum() / np.expm1(np.clip(-log_ratio, 1e-12, 50))
    return int(np.clip(np.rint(count), 1, len(event_counts)))


def find_repeats(log: Histories, item_count: int) -> Array:
    """Return whether each event's item occurs earlier in its history."""
    is_repeat = np.empty(len(log.item_indices), bool)
    last_users = np.full(item_count, UNKNOWN_INDEX, np.int32)
    _mark_repeats(make_read_only(log.indptr), make_read_only(log.item_indices), last_users, is_repeat)
    return is_repeat


def _prepare_column(column: Array | None, dtype: type) -> Array:
    return make_read_only(np.zeros(0, dtype) if column is None else column.astype(dtype, copy=False))


@kernel
def _mark_repeats(indptr: Array, items: IndexArray, last_users: IndexArray, is_repeat: Array) -> None:
    for user in range(len(indptr) - 1):
        for event in range(indptr[user], indptr[user + 1]):
            is_repeat[event] = last_users[items[event]] == user
            last_users[items[event]] = user


@kernel
def _sum_events(
    indptr: Array,
    stops: Array,
    items: IndexArray,
    timestamps: TimestampArray,
    ratings: FloatArray,
    is_repeat: Array,
    event_types: IndexArray,
    counted_types: IndexArray,
    trend_scales: Array,
    cutoff: int,
    rating_mean: float,
    sums: Array,
) -> None:
    for user in range(len(stops)):
        length = stops[user] - indptr[user]
        log_length = np.log(max(length, 1))
        for event in range(indptr[user], stops[user]):
            item = np.uint32(items[event])
            lag = stops[user] - 1 - event
            sums[item, _COUNT] += 1
            sums[item, _LOG_HISTORY_LENGTH] += log_length
            sums[item, _RECENCY] += _RECENCY_BY_LAG[min(lag, len(_RECENCY_BY_LAG) - 1)]
            sums[item, _RELATIVE_LAG] += lag / length
            if len(ratings) and not np.isnan(ratings[event]):
                sums[item, _RATING] += ratings[event] - rating_mean
            if len(is_repeat):
                sums[item, _REPEAT_COUNT] += is_repeat[event]
            for column in range(len(counted_types)):
                sums[item, _FIRST_TREND + len(trend_scales) + column] += (
                    event_types[event] == counted_types[column]
                )
            if len(trend_scales):
                age = float(cutoff - timestamps[event])
                sums[item, _AGE] = max(sums[item, _AGE], age)
                for column in range(len(trend_scales)):
                    if age < _MAX_DECAY_EXPONENT * trend_scales[column]:
                        sums[item, _FIRST_TREND + column] += np.exp(np.float32(-age / trend_scales[column]))
