"""Intervals and tail probabilities of a normal predictive distribution."""

from typing import NamedTuple

import numpy as np

from palate.data.ratings import Scale
from palate.models.base import PredictiveDistribution
from palate.utils.arrays import FloatArray

_Z_90 = 1.6448536


class PredictionInterval(NamedTuple):
    mean: FloatArray
    sd: FloatArray
    low: FloatArray
    high: FloatArray


def compute_prediction_interval(
    predictions: PredictiveDistribution, scale: Scale | None
) -> PredictionInterval:
    """Return the central 90% interval, clipped to `scale` unless that is None."""
    mean, sd = predictions
    low = mean - _Z_90 * sd
    high = mean + _Z_90 * sd
    if scale is not None:
        mean, low, high = (np.clip(values, scale.low, scale.high) for values in (mean, low, high))
    return PredictionInterval(mean, sd, low, high)


def compute_probability_at_least(
    predictions: PredictiveDistribution, threshold: float, rating_values: FloatArray
) -> FloatArray:
    """Return P(rating >= `threshold`), where ratings round to the nearest of the sorted `rating_values`."""
    from scipy.special import ndtr

    lower_count = int(np.searchsorted(rating_values, np.float32(threshold)))
    if lower_count in (0, len(rating_values)):
        return np.full_like(predictions.mean, lower_count == 0)
    boundary = (rating_values[lower_count - 1] + rating_values[lower_count]) / 2
    return ndtr((predictions.mean - boundary) / np.maximum(predictions.sd, np.finfo(np.float32).tiny))
