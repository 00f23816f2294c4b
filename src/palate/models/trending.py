"""Item counts with an exponential decay, whose half-life best predicts the latest training events.

With timestamps, an event's age is in seconds. With positions alone, it is the number of later baskets of the
same user, so the ends of the histories count most. Without an order, there is no decay.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys
from palate.models.popularity import count_target_events
from palate.models.recency import compute_basket_ages, compute_decay, decode_half_life, encode_half_life
from palate.models.refitting import decode_fitted_row_count, is_refit_due
from palate.utils.arrays import MISSING_TIMESTAMP, Array, FloatArray, IndexArray
from palate.utils.sparse import argsort_descending, select_top_k
from palate.utils.tensor_file import get_validated_array

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_FOLD_COUNT = 3
_FOLD_SHARE = 0.1  # With timestamps, each fold predicts this share of the events from the earlier ones.
_VALIDATION_LIST_LENGTH = 50
_HALF_LIFE_FACTORS = 2.0 ** np.arange(3, -9, -1)  # Multiples of the median age.
_MAX_SELECTION_EVENT_COUNT = 1_000_000
_MAX_OUTLIER_COUNT = 9  # This many timestamps far in the future do not age all other events.


@dataclass(frozen=True, eq=False)
class Trend:
    """A component that any family can hold. `PopularityScorer(data, trend.scores)` ranks by it."""

    scores: FloatArray  # Shape (item_count,). A target event of age 0 adds 1.
    half_life: float | None  # In the unit of the ages. None means no decay.
    fitted_row_count: int  # When the half-life was selected.

    def to_tensors(self) -> dict[str, Array]:
        return {
            "scores": self.scores,
            "half_life": encode_half_life(self.half_life),
            "fitted_row_count": np.array([self.fitted_row_count], np.int64),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], data: Interactions) -> Self:
        scores = get_validated_array(tensors, "scores", np.float32, (len(data.items),), (0, 2**32))
        return cls(scores, decode_half_life(tensors), decode_fitted_row_count(tensors))


class _AgedEvents(NamedTuple):
    user_indices: IndexArray
    item_indices: IndexArray
    ages: Array  # float64. Infinite where the timestamp is missing.

    def select_rows(self, rows: Array | slice) -> _AgedEvents:
        return _AgedEvents(self.user_indices[rows], self.item_indices[rows], self.ages[rows])

    def sum_decayed_counts(self, half_life: float | None, item_count: int) -> FloatArray:
        weights = compute_decay(self.ages, half_life)
        return np.bincount(self.item_indices, weights, item_count).astype(np.float32)


def fit_trend(data: Interactions) -> Trend:
    if not data.is_ordered:
        return Trend(count_target_events(data), None, len(data))
    events = _collect_target_events(data)
    half_life = _select_half_life(events, len(data.items), has_timestamps=data.timestamps is not None)
    return Trend(events.sum_decayed_counts(half_life, len(data.items)), half_life, len(data))


def update_trend(trend: Trend, change: InteractionsChange) -> Trend:
    """The scores always include all events. The half-life is kept until a refit is due."""
    data = change.ratings
    if not data.is_ordered or is_refit_due(trend.fitted_row_count, change):
        return fit_trend(data)
    scores = _collect_target_events(data).sum_decayed_counts(trend.half_life, len(data.items))
    return replace(trend, scores=scores)


def _collect_target_events(data: Interactions) -> _AgedEvents:
    if data.timestamps is None:
        assert data.positions is not None
        rows = data.sequence_order
        ages = np.empty(len(data))
        ages[rows] = compute_basket_ages(data.user_indices[rows], data.positions[rows])
    else:
        ages = _compute_time_ages(data.timestamps)
    events = _AgedEvents(data.user_indices, data.item_indices, ages)
    return events if data.is_target is None else events.select_rows(data.is_target)


def find_current_timestamp(timestamps: Array) -> int:
    """Return the time of the latest event, but for a few outliers."""
    outlier_count = min(_MAX_OUTLIER_COUNT, int(np.count_nonzero(timestamps != MISSING_TIMESTAMP)) // 100)
    return int(np.partition(timestamps, -1 - outlier_count)[-1 - outlier_count])


def _compute_time_ages(timestamps: Array) -> Array:
    ages = float(find_current_timestamp(timestamps)) - timestamps
    return np.where(timestamps == MISSING_TIMESTAMP, np.inf, ages)


def _select_half_life(events: _AgedEvents, item_count: int, *, has_timestamps: bool) -> float | None:
    """Return the half-life with the best summed DCG over the folds. Ties go to the slowest decay."""
    events = events.select_rows(slice(None, None, len(events.ages) // _MAX_SELECTION_EVENT_COUNT + 1))
    finite_ages = events.ages[np.isfinite(events.ages)]
    if not (finite_ages > 0).any():
        return None
    half_lives = [None, *(np.median(finite_ages[finite_ages > 0]) * _HALF_LIFE_FACTORS).tolist()]
    if has_timestamps:
        cutoffs = np.unique(np.quantile(finite_ages, _FOLD_SHARE * np.arange(1, _FOLD_COUNT + 1)))
    else:
        cutoffs = np.arange(_FOLD_COUNT)

    gains = np.zeros(len(half_lives))
    previous_cutoff = -np.inf
    for cutoff in cutoffs:
        is_training = events.ages > cutoff
        validation = events.select_rows(~is_training & (events.ages > previous_cutoff))
        training = events.select_rows(is_training)
        training = training._replace(ages=training.ages - cutoff)
        user_counts = _count_distinct_users(validation, item_count)
        for index, half_life in enumerate(half_lives):
            gains[index] += _compute_dcg(training.sum_decayed_counts(half_life, item_count), user_counts)
        previous_cutoff = cutoff
    return half_lives[int(gains.argmax())]


def _count_distinct_users(events: _AgedEvents, item_count: int) -> Array:
    user_count = int(events.user_indices.max(initial=0)) + 1
    pair_keys = np.unique(compute_pair_keys(events.user_indices, events.item_indices, user_count, item_count))
    return np.bincount(pair_keys % item_count, minlength=item_count)


def _compute_dcg(scores: FloatArray, item_gains: Array) -> float:
    top_items = np.sort(select_top_k(scores, _VALIDATION_LIST_LENGTH))
    top_items = top_items[argsort_descending(scores[top_items])]
    return float((item_gains[top_items] / np.log2(np.arange(len(top_items)) + 2)).sum())
