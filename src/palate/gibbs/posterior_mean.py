"""The posterior mean of `user_factors @ item_factors.T`, maintained as one low-rank product."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.utils.arrays import Array

_SINGULAR_VALUE_TOLERANCE = 1e-3  # Relative to the largest. Smaller components are rounding error.


@dataclass(eq=False)
class LowRankPosteriorMean:
    """The basis of the product, whose rows are in the back end. Only the first `rank` columns are in use.

    The user prior is transformed into each new basis with the factors, so that fold-in can use it.
    """

    rank: Array  # Scalar.
    sample_count: Array  # Scalar.
    padded_coefficients: Array  # (feature_count, max_rank)
    padded_covariance: Array  # (max_rank, max_rank)

    @classmethod
    def create_empty(cls, feature_count: int, max_rank: int) -> Self:
        return cls(
            np.array(0), np.array(0), np.zeros((feature_count, max_rank)), np.zeros((max_rank, max_rank))
        )

    @property
    def prior_coefficients(self) -> Array:
        return self.padded_coefficients[:, : self.rank]

    @property
    def prior_covariance(self) -> Array:
        return self.padded_covariance[: self.rank, : self.rank]

    def merge_samples(
        self, gram_matrices: list[Array], coefficients: Array, prior_variances: Array, sample_count: int
    ) -> tuple[Array, Array]:
        """Become the truncated SVD of the mean of the earlier samples and of `sample_count` new ones.

        Args:
            gram_matrices: Per side, of the columns [posterior mean, mean of the new samples].
            coefficients: Of the user prior, for the new samples' columns; likewise `prior_variances`.

        Returns:
            Per side, the transform from those columns to the new posterior mean.
        """
        old_rank = int(self.rank)
        column_counts = np.repeat([self.sample_count, sample_count], [old_rank, len(prior_variances)])
        self.sample_count += sample_count
        scales = np.sqrt(column_counts / self.sample_count)
        user_gram, item_gram = (gram_matrix * scales * scales[:, None] for gram_matrix in gram_matrices)
        max_rank = len(self.padded_covariance)
        user_transform, item_transform = compute_balancing_transform(user_gram, item_gram, max_rank)

        old_transform = user_transform[:old_rank]
        new_transform = user_transform[old_rank:]
        covariance = old_transform.T @ self.prior_covariance @ old_transform
        covariance += new_transform.T * prior_variances @ new_transform
        user_transform = user_transform * scales[:, None]
        item_transform = item_transform * scales[:, None]
        merged_coefficients = np.hstack([self.prior_coefficients, coefficients]) @ user_transform
        self.rank[()] = len(covariance)
        self.prior_covariance[:] = covariance
        self.prior_coefficients[:] = merged_coefficients
        return user_transform, item_transform


def compute_balancing_transform(user_gram: Array, item_gram: Array, max_rank: int) -> tuple[Array, Array]:
    """Return each side's transform to the leading `max_rank` singular directions of the product.

    The transformed factors have equal, diagonal Gram matrices.
    """
    item_eigenvalues, item_eigenvectors = np.linalg.eigh(item_gram)
    item_gram_sqrt = item_eigenvectors * np.sqrt(np.maximum(item_eigenvalues, 0))
    eigenvalues, eigenvectors = np.linalg.eigh(item_gram_sqrt.T @ user_gram @ item_gram_sqrt)
    threshold = _SINGULAR_VALUE_TOLERANCE**2 * eigenvalues.max(initial=1e-24)
    leading = np.flatnonzero(eigenvalues > threshold)[::-1][:max_rank]
    user_transform = item_gram_sqrt @ eigenvectors[:, leading] * eigenvalues[leading] ** -0.25
    item_transform = user_gram @ user_transform * eigenvalues[leading] ** -0.5
    return user_transform, item_transform
