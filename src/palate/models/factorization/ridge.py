"""The choice of a ridge penalty by generalized cross-validation (Golub, Heath and Wahba 1979)."""

import numpy as np

from palate.utils.arrays import Array


def select_ridge_shrinkage(
    eigenvalues: Array,
    squared_projections: Array,
    total_sum_of_squares: float,
    degrees_of_freedom: int,
    penalties: Array,
) -> Array:
    """Return 1 / (eigenvalues + penalty) for the one of `penalties` with the lowest GCV score.

    Args:
        eigenvalues: Of X.T @ X, shape (feature_count,).
        squared_projections: The squares of X.T @ y in the basis of its eigenvectors, shape (feature_count,).
        total_sum_of_squares: y @ y.
        degrees_of_freedom: The sample count, minus 1 if the data are centered.
    """
    shrinkage = 1 / (eigenvalues + penalties[:, None])
    explained_sums_of_squares = shrinkage * (2 - eigenvalues * shrinkage) @ squared_projections
    residual_degrees_of_freedom = np.maximum(degrees_of_freedom - shrinkage @ eigenvalues, 1e-3)
    scores = (total_sum_of_squares - explained_sums_of_squares) / residual_degrees_of_freedom**2
    return shrinkage[np.argmin(scores)]
