"""The error of rating predictions, and the calibration of their intervals."""

from typing import Any

import numpy as np
import polars as pl

from palate.models.predictive import PredictionInterval
from palate.utils.arrays import Array, FloatArray


def compute_rating_metrics(actual: FloatArray, predicted: FloatArray) -> dict[str, Any]:
    errors = np.subtract(predicted, actual, dtype=np.float64)
    mae = float(np.abs(errors, out=errors).mean())
    mse = float(np.square(errors, out=errors).mean())
    return {"rmse": mse**0.5, "mae": mae, "mse": mse, "n": len(errors)}


def is_within_interval(actual: FloatArray, intervals: PredictionInterval) -> Array:
    return (intervals.low <= actual) & (actual <= intervals.high)


def compute_calibration_table(
    actual: FloatArray, intervals: PredictionInterval, bins: int = 4
) -> pl.DataFrame:
    """Bin the rows by quantiles of `sd`, ascending. In each bin, `rmse` should be close to `sd`.

    Equal values of `sd` share a bin, so there may be fewer than `bins` rows.
    """
    bin_indices = np.zeros(len(actual), np.intp)
    for edge in np.quantile(intervals.sd, np.arange(1, bins) / bins):
        bin_indices += intervals.sd > edge
    counts = np.bincount(bin_indices)
    nonempty_bins = np.flatnonzero(counts)

    def compute_bin_means(values: Array) -> Array:
        return np.bincount(bin_indices, values)[nonempty_bins] / counts[nonempty_bins]

    return pl.DataFrame(
        {
            "bin": np.arange(1, len(nonempty_bins) + 1),
            "n": counts[nonempty_bins],
            "sd": np.sqrt(compute_bin_means(np.square(intervals.sd, dtype=np.float64))),
            "rmse": np.sqrt(compute_bin_means(np.square(intervals.mean - actual, dtype=np.float64))),
            "coverage": compute_bin_means(is_within_interval(actual, intervals)),
        }
    )
