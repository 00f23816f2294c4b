"""The sampler's state for each user or item."""

from typing import NamedTuple

from palate.utils.arrays import Array, FloatArray


class RowState(NamedTuple):
    """Arrays of shape (row_count, width) or (row_count,)."""

    factors: FloatArray
    prior_mean: FloatArray
    prior_precision_scales: FloatArray  # Multiply the prior precision.
    noise_weights: FloatArray  # Multiply the noise precision.
    residual_sum_of_squares: FloatArray  # Weighted by the other side's noise weights.
    posterior_variance: FloatArray  # The variance that the row's uncertainty adds to a prediction.
    factor_sums: FloatArray  # Conditional means, summed over retained samples (Rao-Blackwellization).
    packed_factors: Array  # factors * sqrt(noise_weights), in bfloat16.
