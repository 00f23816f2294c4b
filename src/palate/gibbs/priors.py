"""The hierarchical prior of one side's factors, whose mean is a linear regression on row features.

It is the prior of BPMF (Salakhutdinov and Mnih 2008) with a diagonal precision, as in libFM (Rendle 2012),
and with side information entering as in Macau (Simm et al. 2015).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from palate.utils.arrays import Array

HYPERPRIOR_SHAPE = 3  # Of the Gamma hyperprior on each column's precision.
HYPERPRIOR_RATE = 0.15
_COEFFICIENT_PRIOR_VARIANCE = 0.05  # Relative to the variance of the coefficient's column.
_EXTRAPOLATION_ROW_COUNT = 2000  # Extrapolation fades out below this many rows.


class TemperedRNG(NamedTuple):
    """Random variates whose variance is multiplied by `temperature`."""

    generator: Generator
    temperature: float

    def sample_gamma(self, shape: float, rate: Array) -> Array:
        deviation = self.generator.standard_gamma(shape, np.shape(rate)) - shape
        return (shape + np.sqrt(self.temperature) * deviation) / rate

    def sample_normal(self, shape: tuple[int, ...]) -> Array:
        return np.sqrt(self.temperature) * self.generator.standard_normal(shape)

    def generate_key(self) -> np.uint64:
        """Return a key for the counter-based generator of the kernels."""
        return self.generator.integers(2**63, dtype=np.uint64)


@dataclass(eq=False)
class FactorPrior:
    """factors[row, k] ~ Normal(features[row] @ coefficients[:, k], 1 / (precision[k] * scale[row])).

    Coefficient (j, k) has precision `precision[k] * column_regularization[k] * feature_regularization[j]`.
    The last two are learned, which prunes uninformative features (automatic relevance determination).
    """

    is_sampled: Array  # (width,). False for the constant column and for padding.
    precision: Array  # (width,)
    coefficients: Array  # (feature_count, width)
    column_regularization: Array  # (width,)
    feature_regularization: Array  # (feature_count,)
    gram_matrix: Array  # Of the features, with rows weighted by their prior precision scales.
    # Cached until `gram_matrix` or `feature_regularization` changes.
    _decomposition: tuple[Array, Array] | None = field(default=None, init=False)

    def sample_precision(
        self, prior_deviation: Array, row_count: int, extrapolation_factor: float, rng: TemperedRNG
    ) -> None:
        """Sample `precision`, given each column's sum of squared deviations from the prior mean.

        With many rows a Gibbs step is small and nearly deterministic, so it is extrapolated to
        `1 + extrapolation_factor` times its length.
        """
        columns = self.is_sampled
        shape = HYPERPRIOR_SHAPE + row_count / 2
        sample = rng.sample_gamma(shape, HYPERPRIOR_RATE + prior_deviation[columns] / 2)
        ratio = np.clip(sample / self.precision[columns], 0.8, 1.25)
        exponent = extrapolation_factor * (row_count / (row_count + _EXTRAPOLATION_ROW_COUNT)) ** 2
        self.precision[columns] = sample * ratio**exponent

    def set_gram_matrix(self, gram_matrix: Array) -> None:
        self.gram_matrix[:] = gram_matrix
        self._decomposition = None

    def sample_coefficients(
        self, cross_products: Array, relaxation: float, update_relevance: bool, rng: TemperedRNG
    ) -> None:
        """Sample `coefficients`, given `features.T @ factors` with the weights of `gram_matrix`.

        `update_relevance` also updates `feature_regularization`, which costs an eigendecomposition.
        """
        columns = self.is_sampled
        precision = self.precision[columns]
        feature_scales = self.feature_regularization[:, None] ** -0.5
        if self._decomposition is None:
            self._decomposition = np.linalg.eigh(self.gram_matrix * feature_scales * feature_scales.T)
        eigenvalues, eigenvectors = self._decomposition
        eigenvalues = np.maximum(eigenvalues, 0)[:, None]
        basis = eigenvectors * feature_scales
        variance = 1 / (eigenvalues + self.column_regularization[columns])
        cross_products = cross_products[:, columns]
        mean = basis @ (basis.T @ cross_products * variance)
        noise = basis @ (rng.sample_normal(mean.shape) * np.sqrt(variance / precision))
        previous = self.coefficients[:, columns]
        relaxation = relaxation if previous.any() else 0
        relaxed_mean = mean + relaxation * (previous - mean)
        self.coefficients[:, columns] = relaxed_mean + np.sqrt(1 - relaxation**2) * noise

        # MacKay's (1992) fixed-point update converges much faster than a Gibbs step would.
        effective_parameter_counts = eigenvectors**2 @ (eigenvalues * variance)
        scaled_squares = mean**2 * precision
        column_norms = self.feature_regularization @ scaled_squares + 0.5
        self.column_regularization[columns] = (effective_parameter_counts.sum(0) + 0.5) / column_norms
        if update_relevance:
            feature_norms = scaled_squares @ self.column_regularization[columns]
            feature_norms += 0.5 * _COEFFICIENT_PRIOR_VARIANCE
            self.feature_regularization[:] = (effective_parameter_counts.sum(1) + 0.5) / feature_norms
            self._decomposition = None


def estimate_expected_scales(bucket_sums: Array) -> Array:
    """Return the expected prior precision scale per count bucket. See `GibbsBackend.sum_log_deviations`."""
    row_counts, log_deviation_sums = bucket_sums
    mean_log_deviation = log_deviation_sums.sum() / row_counts.sum()
    return np.exp((row_counts * mean_log_deviation - log_deviation_sums) / (row_counts + 20))
