"""The interface between the sampler and a back end.

A back end owns the layout of the ratings and all state that grows with the users or the items. During the
sweeps the sampler passes and receives only sums and matrices whose size depends on the settings.
"""

from typing import NamedTuple, Protocol

import numpy as np

from palate.utils.arrays import Array, FloatArray

# Rows of `FactorStatistics.column_sums`.
PRIOR_DEVIATION = 0  # Squared distance from the prior mean.
SECOND_MOMENT = 1
VARIATIONAL_VARIANCE = 2

LOG_COUNT_SCALE = 0.3  # Scales the feature log(rating count) to the magnitude of the others.
COUNT_BUCKET_COUNT = 32  # A row's bucket is the integer part of log2(1 + rating count).


class SideSummary(NamedTuple):
    """The sizes of one side. Rows after the last rated one are omitted."""

    row_count: int
    rated_row_count: int
    rating_count: int
    mean_log_count: float  # Over the rated rows.
    bin_count: int = 0  # 0 without timestamps.
    shared_group_counts: tuple[int, ...] = ()  # Per time effect whose groups span rows.
    entity_effect_count: int = 0  # Time effects whose groups each belong to one row.


class Conditionals(NamedTuple):
    """The values on which all rows are conditioned in one half-sweep, besides the other side's factors."""

    second_moment: FloatArray  # The mean square of each of the other side's columns, over ratings.
    variational_variance: FloatArray  # The part of each column's variance that tempered samples omit.
    constant_column: int  # The other side's column of ones.
    first_drift_column: int  # Columns from this index on are multiplied by the rating's drift covariate.
    prior_precision: FloatArray  # Per column.
    noise_precision: np.float32
    noise_degrees_of_freedom: np.float32  # 0 leaves the noise weights unchanged.
    relaxation: np.float32
    temperature: np.float32  # 1 samples the posterior; 0 is variational Bayes.
    is_retained: np.float32  # Nonzero adds this sample to the running sums.
    key: np.uint64  # Of the counter-based generator.


class TimeConditionals(NamedTuple):
    """The values on which the per-entity time effects are conditioned."""

    prior_precisions: Array  # Per effect.
    temperature: float
    is_retained: bool
    key: np.uint64


class FactorStatistics(NamedTuple):
    column_sums: Array  # (3, width). See PRIOR_DEVIATION.
    residual_sum_of_squares: Array  # Scalar, weighted by both sides' noise weights.
    group_sums: Array  # As from `shift_shared_effect`, for the first shared time effect.


class RowSample(NamedTuple):
    """The current sample of one side."""

    factors: FloatArray
    noise_weights: FloatArray
    residual_sum_of_squares: FloatArray
    entity_effect_values: list[FloatArray]  # Parallel to `get_entity_effect_keys`.


class RowPosterior(NamedTuple):
    """Per row of one side. Sums are over the retained samples."""

    latent_factors: Array  # float16.
    drift_factors: FloatArray
    bias_sums: FloatArray
    squared_residual_sums: FloatArray
    posterior_variance_sums: FloatArray
    prior_precision_scales: FloatArray
    # SVD++'s y: a user's embedding is the sum of these rows over the rated items, over sqrt(rating count).
    implicit_factors: FloatArray


class TimePosterior(NamedTuple):
    is_significant: Array  # Per time effect of one side, the shared ones first.
    entity_effect_values: list[FloatArray]  # Parallel to `get_entity_effect_keys`.
    row_means: FloatArray  # Of the significant effects' total, over each row's ratings.
    within_row_variance: float  # Of the last sample's total effect.


class GibbsBackend(Protocol):
    """Results must not depend on the number of threads or machines.

    After a WorkerLostError from any method, `reset` and `set_state` restore the back end.
    """

    sides: list[SideSummary]

    def reset(self) -> None:
        """Allocate a state whose biases, latent factors and time effects are zero."""

    def initialize_embedding(self, side: int, key: np.uint64) -> None:
        """Set the interaction embedding to random values."""

    def multiply_embedding(self, side: int, input_exponent: float, output_exponent: float) -> None:
        """Set each row's embedding to the sum of those of the other side's rows that it shares a rating with.

        Terms and sums are multiplied by their row's rating count to the power of the two exponents.
        """

    def compute_embedding_gram(self, side: int) -> Array: ...

    def transform_embedding(self, side: int, transform: Array) -> None: ...

    def store_implicit_factors(self, side: int, count_exponent: float, transform: Array) -> None:
        """Set `RowPosterior.implicit_factors` to the embedding, scaled and transformed."""

    def build_features(self, side: int) -> Array:
        """Return the Gram matrix of [1, log count, embedding, side features], or of [1, side features]."""

    def initialize_factors(self, side: int, column_std: FloatArray, key: np.uint64) -> None: ...

    def sample_factors(
        self, side: int, conditionals: Conditionals, precedes_time_effects: bool
    ) -> FactorStatistics: ...

    def shift_shared_effect(self, side: int, effect_index: int, steps: FloatArray) -> Array:
        """Add `steps` to a shared time effect's groups.

        Returns the next one's sums of precision * residual and of precision, shape (group_count, 2).
        """

    def sample_entity_effects(self, side: int, conditionals: TimeConditionals) -> Array:
        """Return each effect's effective parameter count, squared norm and total data precision."""

    def compute_factor_gram(self, side: int) -> Array:
        """Return the Gram matrix of the latent columns, with rows weighted by their rating counts."""

    def transform_factors(self, side: int, transform: Array) -> None:
        """Multiply the latent columns by `transform`."""

    def compute_cross_products(self, side: int) -> Array:
        """Return `features.T @ factors` over rated rows, weighted by their prior precision scales."""

    def set_prior_coefficients(self, side: int, coefficients: Array) -> None: ...

    def sum_log_deviations(self, side: int, precision: FloatArray) -> Array:
        """Return the row count and the sum of log squared distances from the prior mean, per count bucket."""

    def sample_precision_scales(
        self, side: int, shape: float, prior_rates: Array, temperature: float, key: np.uint64
    ) -> Array:
        """Follows `sum_log_deviations`. Returns the features' Gram matrix, weighted by the new scales."""

    def compute_mean_grams(self, side: int, ranks: list[int], sample_count: int) -> tuple[Array, ...]:
        """Return the Gram matrices of [posterior mean, mean of the last `sample_count` samples].

        `ranks` and the result have one entry for the latent columns, and one for the drift columns.
        """

    def merge_means(self, side: int, transforms: list[Array], sample_count: int) -> None:
        """Set each posterior mean to the matrix of `compute_mean_grams` times its transform."""

    def get_state(self) -> dict[str, Array]:
        """Return the arrays that change during the sweeps. Their shapes are constant."""

    def set_state(self, tensors: dict[str, Array]) -> None: ...

    def get_sample(self, side: int) -> RowSample: ...

    def get_entity_effect_keys(self, side: int) -> list[Array]:
        """Return the ascending group keys of each per-entity time effect."""

    def finalize_rows(self, side: int, ranks: list[int]) -> RowPosterior: ...

    def finalize_time_effects(
        self, side: int, shared_values: list[FloatArray], sample_count: int, min_rms: float
    ) -> TimePosterior:
        """An effect is significant if its root mean square over the ratings exceeds `min_rms`."""
