"""Fit and update the two-stage ranker on `Interactions`."""

from dataclasses import replace

import numpy as np

from palate.data.interactions import Interactions
from palate.data.merge import InteractionsChange
from palate.models.base import FitOptions
from palate.models.hybrid.histories import gather_histories
from palate.models.item_item.model import ItemItemModel
from palate.models.item_item.training import fit_item_item
from palate.models.reranker.config import LARGE_EVENT_COUNT
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_statistics import find_repeats
from palate.models.reranker.model import Reranker
from palate.models.reranker.signal_training import TrainingLog
from palate.models.reranker.training import fit_reranker, update_reranker
from palate.models.trending import find_current_timestamp
from palate.utils.arrays import MISSING_TIMESTAMP, Array, TimestampArray
from palate.utils.parallel import open_thread_pool

_MIN_REPEAT_SHARE = 0.01
_MIN_HEAD_SHARE = 0.6  # EASE is a signal only if its items have this share of the events.
_NETWORK_REFIT_SHARE = 0.2  # An update is a full fit once this share of the events is new.


def fit_two_stage(data: Interactions, item_item: ItemItemModel, options: FitOptions) -> Reranker | None:
    """Return None where a quick fit would double its time to improve on EASE by a few percent."""
    head_share = data.item_counts[item_item.ease.item_indices].sum() / len(data)
    uses_ease = not data.is_ordered and data.repeat_share == 0 and head_share >= _MIN_HEAD_SHARE
    if uses_ease and options.effort == "quick" and len(data) > LARGE_EVENT_COUNT:
        return None

    def fit_ease(histories: Histories) -> ItemItemModel:
        known = Interactions(
            users=data.users,
            items=data.items,
            user_indices=histories.rows,
            item_indices=histories.item_indices,
        )
        return fit_item_item(known, item_item.ease.max_item_count, options.threads)

    log = _build_log(data, data.repeat_share >= _MIN_REPEAT_SHARE, options.seed)
    with open_thread_pool(options.threads) as pool:
        return fit_reranker(
            log, item_item if uses_ease else None, fit_ease, options.effort, options.seed, pool
        )


def update_two_stage(
    reranker: Reranker,
    before: Interactions,
    change: InteractionsChange,
    item_item: ItemItemModel,
    options: FitOptions,
) -> Reranker | None:
    """`item_item` is already updated."""
    data = change.ratings
    extractor = reranker.extractor
    ease = None if extractor.signals.ease is None else item_item
    kept_items = change.previous_item_indices[: len(before.items)]
    is_extension = not change.removed_count and np.array_equal(kept_items, np.arange(len(before.items)))
    has_same_rows = is_extension and not change.added_count and not change.changed_count
    if has_same_rows and len(data.items) == len(before.items):
        signals = replace(extractor.signals, ease=ease)
        return replace(reranker, extractor=replace(extractor, signals=signals))

    log = _build_log(data, extractor.has_repeats, options.seed)
    histories = log.histories
    has_same_columns = (
        histories.is_ordered == extractor.weighting.is_ordered
        and (histories.timestamps is not None) == bool(reranker.trend_scales)
        and data.event_type_names[: len(before.event_type_names)] == before.event_type_names
    )
    growth = abs(len(data) - reranker.network_event_count)
    if not has_same_columns or growth > _NETWORK_REFIT_SHARE * len(data):
        return fit_two_stage(data, item_item, options)
    with open_thread_pool(options.threads) as pool:
        return update_reranker(
            reranker, log, before.item_counts, ease, is_extension, options.effort, options.seed, pool
        )


def _build_log(data: Interactions, has_repeats: bool, seed: int) -> TrainingLog:
    timestamps = _clean_timestamps(data.timestamps)
    rows = data.sequence_order
    if timestamps is None and data.positions is None:
        rows = rows[_shuffle_within_users(data.user_counts, seed)]
    histories = gather_histories(data, rows, data.user_counts, timestamps)
    is_repeat = find_repeats(histories, len(data.items)) if has_repeats else None
    is_target = None if data.is_target is None else data.is_target[rows]
    return TrainingLog(histories, data.item_counts, is_repeat, is_target)


def _clean_timestamps(timestamps: TimestampArray | None) -> TimestampArray | None:
    """Give missing times the earliest and outliers the current one. Return None if all are then equal."""
    if timestamps is None:
        return None
    current_timestamp = find_current_timestamp(timestamps)
    first_timestamp = timestamps.min(where=timestamps != MISSING_TIMESTAMP, initial=current_timestamp)
    return (
        timestamps.clip(first_timestamp, current_timestamp) if first_timestamp < current_timestamp else None
    )


def _shuffle_within_users(user_counts: Array, seed: int) -> Array:
    """Return a permutation of rows that are sorted by user. Sorting packed keys is faster than an argsort."""
    row_count = int(user_counts.sum())
    row_bits = row_count.bit_length()
    random_bits = 63 - row_bits - len(user_counts).bit_length()
    keys = np.repeat(np.arange(len(user_counts)) << random_bits, user_counts)
    keys |= np.random.default_rng(seed).integers(1 << random_bits, size=row_count)
    keys <<= row_bits
    keys |= np.arange(row_count)
    keys.sort()
    return keys & ((1 << row_bits) - 1)
