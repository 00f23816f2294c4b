"""Fold-in: the Gaussian posterior of one row's bias and latent factors, with the other side fixed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from palate.models.factorization.factor_table import MAX_MAGNITUDE, FactorTable
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.tensor_file import get_validated_array


@dataclass(frozen=True, eq=False)
class UserPrior:
    """The Gaussian prior of [bias, latent factors] for a user who rated n items.

    Its mean is `intercept + log_count_slope * log(n) + implicit_item_factors[items].sum(0) / sqrt(n)`.
    The last term is the implicit feedback of SVD++ (Koren 2008).
    """

    intercept: Array  # (1 + factor_count,)
    log_count_slope: Array
    count_range: Array  # The training users' minimum and maximum n. The slope is not extrapolated.
    implicit_item_factors: Array  # (item_count + 1, 1 + factor_count), float16.
    covariance_sqrt: Array

    def compute_base_mean(self, rating_count: int) -> Array:
        """Return the mean without the implicit feedback."""
        clipped_count = min(max(rating_count, self.count_range[0]), self.count_range[1])
        return self.intercept + self.log_count_slope * np.log(clipped_count)

    def compute_implicit_terms(self, item_indices: IndexArray) -> FloatArray:
        """Return each rated item's term of the mean, shape (n, 1 + factor_count)."""
        normalizer = np.float32(max(len(item_indices), 1) ** 0.5)
        return self.implicit_item_factors[item_indices].astype(np.float32) / normalizer

    def compute_mean(self, item_indices: IndexArray) -> Array:
        implicit_feedback = self.compute_implicit_terms(item_indices).sum(0, dtype=float)
        return self.compute_base_mean(len(item_indices)) + implicit_feedback

    def to_tensors(self) -> dict[str, Array]:
        return {
            "base": self.intercept,
            "by_count": self.log_count_slope,
            "count_range": self.count_range,
            "by_item": self.implicit_item_factors,
            "root": self.covariance_sqrt,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], item_count: int, factor_count: int) -> Self:
        size = 1 + factor_count
        bounds = (-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return cls(
            intercept=get_validated_array(tensors, "base", np.float64, (size,), bounds),
            log_count_slope=get_validated_array(tensors, "by_count", np.float64, (size,), bounds),
            count_range=get_validated_array(tensors, "count_range", np.int64, (2,), (1, 2**31)),
            implicit_item_factors=get_validated_array(tensors, "by_item", np.float16, (item_count + 1, size)),
            covariance_sqrt=get_validated_array(tensors, "root", np.float64, (size, size), bounds),
        )


class FoldInPosterior:
    """Bayesian linear regression of one row's standardized `ratings` on `other_rows` of `other_table`."""

    def __init__(
        self,
        other_table: FactorTable,
        other_rows: IndexArray,
        ratings: FloatArray,
        noise_variance: float,
        prior_covariance_sqrt: Array,
    ) -> None:
        self.design_matrix = other_table.make_design_matrix(other_rows).astype(float)
        self.targets = ratings - other_table.bias[other_rows]
        self._prior_sqrt = prior_covariance_sqrt
        rating_variance = noise_variance * other_table.noise_variance[other_rows].astype(float)
        self._observation_precision = 1 / (rating_variance + other_table.posterior_variance[other_rows])

    @cached_property
    def _whitened_precision(self) -> Array:
        """The posterior precision, in coordinates where the prior is standard normal."""
        weighted = self.design_matrix * np.sqrt(self._observation_precision[:, None]) @ self._prior_sqrt
        return weighted.T @ weighted + np.eye(len(self._prior_sqrt))

    def _apply_covariance(self, vectors: Array) -> Array:
        return self._prior_sqrt @ np.linalg.solve(self._whitened_precision, self._prior_sqrt.T @ vectors)

    def compute_mean(self, prior_mean: Array) -> Array:
        """Return the posterior mean of the bias and latent factors, shape (1 + factor_count,)."""
        weighted_residuals = self._observation_precision * (self.targets - self.design_matrix @ prior_mean)
        return prior_mean + self._apply_covariance(weighted_residuals @ self.design_matrix)

    def compute_variance(self, query_design: FloatArray) -> Array:
        """Return the posterior variance of each prediction, shape (query_count,)."""
        covariance_sqrt = np.linalg.solve(np.linalg.cholesky(self._whitened_precision), self._prior_sqrt.T).T
        return np.square(query_design @ covariance_sqrt.astype(np.float32)).sum(1)

    def compute_jacobian(self, query_design: FloatArray) -> Array:
        """Return d(prediction)/d(rating), shape (query_count, rating_count)."""
        return self._apply_covariance(query_design.T).T @ self.design_matrix.T * self._observation_precision


def compute_covariance_sqrt(covariance: Array) -> Array:
    """Return S with S @ S.T equal to `covariance`, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
