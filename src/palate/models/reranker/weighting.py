"""Several weightings of a history, from uniform to the last event alone. Each signal is summed under each."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from palate.models.reranker.histories import Histories
from palate.utils.arrays import Array, FloatArray, IndexArray

# Columns of the weights. Those after UNIFORM exist only for ordered data.
UNIFORM, SLOW_DECAY, FAST_DECAY, LAST, SECOND_LAST = range(5)

_LAGS = np.arange(128)
_WEIGHTS_BY_LAG = np.array([_LAGS >= 0, 0.93**_LAGS, 0.7**_LAGS, _LAGS == 0, _LAGS == 1], np.float32).T.copy()
_WEIGHTS_BY_LAG[_WEIGHTS_BY_LAG < 0.005] = 0
_PRIOR_RATING_COUNT = 3  # Shrinks a user's mean rating toward the global mean.


class WeightedHistories(NamedTuple):
    """A batch of B histories under D weightings, and a window of H events from each.

    Attributes:
        event_weights: Shape (event_count, D), not normalized.
        window_items: Shape (B, H): the latest events, latest first, or without order the rarest items.
        window_weights: Shape (B, H, D), with an L1 norm of 1 over H. Padding has the weight 0.
        totals: Shape (B, D): the L1 norms before normalization.
    """

    histories: Histories
    event_weights: FloatArray
    window_items: IndexArray
    window_weights: FloatArray
    window_lengths: Array
    totals: FloatArray


@dataclass(frozen=True)
class Weighting:
    """Which weightings a model uses. A query may lack any column that the training data had.

    Attributes:
        window_length: The number of events whose neighbors are visited. It bounds the cost of a query.
        time_scales: The time constants, in seconds, of decay from a history's last event.
        rating_moments: The mean and standard deviation of the training ratings.
        event_types: The types that get a weighting of their own.
        mean_log_weight: The mean of log1p(weight) over the training events.
    """

    is_ordered: bool
    window_length: int
    time_scales: tuple[float, ...] = ()
    rating_moments: tuple[float, float] | None = None
    event_types: tuple[int, ...] = ()
    mean_log_weight: float | None = None

    @property
    def recency_count(self) -> int:
        return _WEIGHTS_BY_LAG.shape[1] if self.is_ordered else 1

    @cached_property
    def column_count(self) -> int:
        optional_count = (self.rating_moments is not None) + (self.mean_log_weight is not None)
        return self.recency_count + len(self.time_scales) + len(self.event_types) + optional_count

    def weight_histories(self, histories: Histories, item_counts: Array) -> WeightedHistories:
        """Weight `histories`, none of which is empty."""
        event_weights = self._compute_event_weights(histories)
        window_lengths = np.minimum(histories.lengths, self.window_length)
        lags = np.arange(window_lengths.max())
        is_event = lags < window_lengths[:, None]
        window_events = histories.indptr[1:, None] - 1 - lags * is_event
        if not self.is_ordered:
            # Rare items are the most informative. The item index breaks ties, so row order has no effect.
            items = histories.item_indices
            window_events = np.lexsort((items, -item_counts[items], histories.rows))[window_events]
        window_weights = event_weights[window_events]
        window_weights *= is_event[:, :, None]
        totals = np.ones(len(lags), np.float32) @ np.abs(window_weights)
        window_weights /= np.maximum(totals, 1e-6)[:, None, :]
        window_items = histories.item_indices[window_events]
        return WeightedHistories(
            histories, event_weights, window_items, window_weights, window_lengths, totals
        )

    def _compute_event_weights(self, histories: Histories) -> FloatArray:
        weights = np.ones((len(histories.item_indices), self.column_count), np.float32)
        column = self.recency_count
        if self.is_ordered:
            weights[:, :column] = _WEIGHTS_BY_LAG.take(histories.basket_lags, axis=0, mode="clip")
        if self.time_scales and histories.timestamps is not None:
            last_timestamps = histories.timestamps[histories.indptr[1:] - 1]
            ages = (last_timestamps[histories.rows] - histories.timestamps).astype(np.float32)
            for offset, time_scale in enumerate(self.time_scales):
                weights[:, column + offset] = np.exp(np.maximum(ages / -time_scale, -20))
        column += len(self.time_scales)
        for event_type in self.event_types:
            weights[:, column] = 0 if histories.event_types is None else histories.event_types == event_type
            column += 1
        if self.rating_moments is not None:
            weights[:, column] = _center_ratings(histories, *self.rating_moments)
            column += 1
        if self.mean_log_weight is not None and histories.weights is not None:
            weights[:, column] = np.log1p(histories.weights) / self.mean_log_weight
        return weights


def _center_ratings(histories: Histories, mean: float, std: float) -> Array:
    """Return z-scores relative to each user's own mean, with 0 for an event with no rating."""
    if histories.ratings is None:
        return np.zeros(len(histories.item_indices))
    is_rated = ~np.isnan(histories.ratings)
    z_scores = np.where(is_rated, (histories.ratings - mean) / std, 0)
    user_means = np.add.reduceat(z_scores, histories.indptr[:-1]) / (histories.lengths + _PRIOR_RATING_COUNT)
    return (z_scores - user_means[histories.rows]) * is_rated
