"""Which ratings are relevant (liked) on any scale, and the weight of that probability in a score."""

from dataclasses import dataclass

import numpy as np

from palate.data.ratings import Scale
from palate.models.base import PredictiveDistribution
from palate.utils.arrays import Array, FloatArray

LOGISTIC_SLOPE = 1.702  # The logistic function with this slope is within 0.01 of the normal CDF.
RELEVANCE_EXPONENT = 0.6  # Below 1, since users already tend to choose items that they will like.
MIN_STD = 1e-30
DISLIKED_SCALE_FRACTION = 0.45  # Up to 2.5 of 0.5 to 5, 2 of 1 to 5, and 5 of 1 to 10.
MAX_Z_SCORE = 30  # Keeps the odds finite in float32.


@dataclass(frozen=True)
class RelevanceThreshold:
    min_relevant_rating: float
    decision_boundary: float  # Halfway between `min_relevant_rating` and the next lower rating.

    @classmethod
    def from_ratings(cls, ratings: FloatArray) -> RelevanceThreshold:
        """Use the median of `ratings`, or the second-lowest distinct value if the median is the minimum."""
        sorted_ratings = np.sort(ratings)
        threshold_index = np.searchsorted(sorted_ratings, sorted_ratings[len(ratings) // 2])
        if threshold_index == 0:
            threshold_index = np.searchsorted(sorted_ratings, sorted_ratings[0], side="right")
        if threshold_index == len(ratings):
            only_value = float(sorted_ratings[0])
            return cls(only_value, only_value - max(1.0, abs(only_value)))
        lower, upper = sorted_ratings[threshold_index - 1 : threshold_index + 1].tolist()
        return cls(upper, upper / 2 + lower / 2)

    def compute_weight(
        self, predictions: PredictiveDistribution, exponent: float = RELEVANCE_EXPONENT
    ) -> Array:
        """Return P(relevant) ** exponent, which is at most 1."""
        return (1 + self._compute_odds_against(predictions)) ** np.float32(-exponent)

    def compute_sensitivity(self, predictions: PredictiveDistribution) -> Array:
        """Return d log(weight) / d mean."""
        odds = self._compute_odds_against(predictions)
        return RELEVANCE_EXPONENT * LOGISTIC_SLOPE * odds / (1 + odds) / np.maximum(predictions.sd, MIN_STD)

    def _compute_odds_against(self, predictions: PredictiveDistribution) -> FloatArray:
        sd = np.maximum(predictions.sd, MIN_STD)
        with np.errstate(over="ignore"):  # With sd near 0 the exponent can be -inf, for odds of 0.
            margin = np.minimum(self.decision_boundary - predictions.mean, MAX_Z_SCORE * sd)
            return np.exp(LOGISTIC_SLOPE * margin / sd)


@dataclass(frozen=True)
class RatingOpinions:
    """What a rating on `scale` says about its item."""

    scale: Scale
    min_relevant_rating: float

    def is_disliked(self, ratings: FloatArray) -> Array:
        """Return a mask of the ratings that are low on the scale, and not relevant either."""
        max_disliked_rating = self.scale.low + DISLIKED_SCALE_FRACTION * (self.scale.high - self.scale.low)
        return (ratings <= max_disliked_rating) & (ratings < self.min_relevant_rating)
