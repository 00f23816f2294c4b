"""95% confidence intervals over users. One user's rows are correlated, so users are the sampling unit."""

from typing import NamedTuple

import numpy as np

from palate.utils.arrays import Array

MIN_INTERVAL_USER_COUNT = 20  # With fewer users, an interval is far too narrow.
_NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    value: float | None  # None without users.
    low: float | None  # None with fewer than MIN_INTERVAL_USER_COUNT users, like `high`.
    high: float | None


def estimate_mean(values: Array, weights: Array | None = None, minimum: float = 0.0) -> Estimate:
    """Return the weighted mean of one value per user, with a t interval clipped to `minimum` and 1."""
    if len(values) == 0:
        return Estimate(None, None, None)
    mean = float(np.average(values, weights=weights))
    shares = 1 / len(values) if weights is None else weights / weights.sum()
    return build_estimate(mean, (values - mean) * shares, minimum)


def build_estimate(value: float, influences: Array, minimum: float = 0.0) -> Estimate:
    """Return `value` with its jackknife interval. `influences` is each user's centered effect on it."""
    if len(influences) < MIN_INTERVAL_USER_COUNT:
        return Estimate(value, None, None)
    degrees_of_freedom = len(influences) - 1
    variance = float(np.square(influences).sum()) * len(influences) / degrees_of_freedom
    # The Cornish-Fisher expansion of Student's quantile: within 0.01 from 19 degrees of freedom.
    quantile = _NORMAL_QUANTILE + (_NORMAL_QUANTILE**3 + _NORMAL_QUANTILE) / (4 * degrees_of_freedom)
    margin = quantile * variance**0.5
    return Estimate(value, max(value - margin, minimum), min(value + margin, 1.0))
