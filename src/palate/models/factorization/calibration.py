"""A nonlinear correction of the predicted mean, used at effort `best`.

Ratings saturate near the bounds of the scale and around each user's and item's mean, which a bilinear model
cannot express. The correction is a polynomial in the prediction, fitted on rows held out from a pilot fit.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from palate.data.ratings import Ratings
from palate.models.factorization.factor_table import MAX_MAGNITUDE
from palate.models.factorization.ridge import select_ridge_shrinkage
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.parallel import make_batch_slices
from palate.utils.tensor_file import get_validated_array

_WEIGHT_SHAPE = (9, 6)  # Basis functions by covariates.
_PRIOR_RATING_COUNT = 10  # Pseudo-count that shrinks a row's moments towards those of a standard normal.
_PENALTIES = np.geomspace(10, 1e8, 15)
_MAX_CORRECTION = 0.5  # Standard deviations.


@dataclass(frozen=True, eq=False)
class Calibration:
    """All values are in standardized ratings."""

    weights: FloatArray
    rating_bounds: FloatArray  # (2,)
    user_moments: FloatArray  # See `compute_rating_moments`.
    item_moments: FloatArray

    @classmethod
    def create_identity(cls, ratings: Ratings, rating_mean: float, rating_std: float) -> Self:
        bounds = (np.array([ratings.scale.low, ratings.scale.high]) - rating_mean) / rating_std
        bounds = np.clip(bounds, -MAX_MAGNITUDE, MAX_MAGNITUDE)  # A declared scale can be far wider.
        standardized = (ratings.values - rating_mean) / rating_std
        return cls(
            weights=np.zeros(_WEIGHT_SHAPE, np.float32),
            rating_bounds=bounds.astype(np.float32),
            user_moments=compute_rating_moments(ratings.user_indices, standardized, len(ratings.users)),
            item_moments=compute_rating_moments(ratings.item_indices, standardized, len(ratings.items)),
        )

    def fit_weights(
        self, user_indices: IndexArray, item_indices: IndexArray, mean: Array, std: Array, ratings: Array
    ) -> Self:
        """Return a copy fitted by ridge regression to held-out `ratings`, predicted as `mean` and `std`."""
        mean = np.clip(mean, *self.rating_bounds)
        basis, covariates = _compute_terms(
            mean, std, self.user_moments[user_indices], self.item_moments[item_indices]
        )
        features = np.einsum("bn,cn->bcn", basis, covariates, dtype=float).reshape(self.weights.size, -1)
        feature_rms = np.sqrt(np.vecdot(features, features) / len(mean)) + 1e-9
        features /= feature_rms[:, None]
        residuals = (ratings - mean).astype(float)
        eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T)
        projections = eigenvectors.T @ (features @ residuals)
        shrinkage = select_ridge_shrinkage(
            eigenvalues, projections**2, residuals @ residuals, len(mean), _PENALTIES
        )
        weights = np.clip(
            eigenvectors @ (shrinkage * projections) / feature_rms, -MAX_MAGNITUDE, MAX_MAGNITUDE
        )
        return replace(self, weights=weights.reshape(_WEIGHT_SHAPE).astype(np.float32))

    def recompute_moments(self, ratings: Ratings, rating_mean: float, rating_std: float) -> Self:
        """Return a copy with the same weights, and the moments and bounds of `ratings`."""
        return replace(self.create_identity(ratings, rating_mean, rating_std), weights=self.weights)

    def apply_calibration(
        self, mean: FloatArray, std: FloatArray, user_moments: FloatArray, item_indices: IndexArray
    ) -> FloatArray:
        """Return the corrected `mean`. `user_moments` has shape (3,) or (pair_count, 3)."""
        calibrated = np.clip(mean, *self.rating_bounds)
        user_moments = np.broadcast_to(user_moments, (len(item_indices), 3))
        for batch in make_batch_slices(len(item_indices), 1 << 14):
            users = user_moments[batch]
            items = self.item_moments[item_indices[batch]]
            basis, covariates = _compute_terms(calibrated[batch], std[batch], users, items)
            # Not a matrix product, whose rounding would depend on the number of pairs.
            coefficients = sum(self.weights[:, [index]] * values for index, values in enumerate(covariates))
            correction = np.clip(sum(basis * coefficients), -_MAX_CORRECTION, _MAX_CORRECTION)
            both_have_ratings = users[:, 1] * items[:, 1] > 0
            calibrated[batch] += correction * both_have_ratings
        return calibrated

    def to_tensors(self) -> dict[str, Array]:
        return {
            "weights": self.weights,
            "ends": self.rating_bounds,
            "users": self.user_moments,
            "items": self.item_moments,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], user_count: int, item_count: int) -> Self:
        bounds = (-1e9, 1e9)
        return cls(
            weights=get_validated_array(tensors, "weights", np.float32, _WEIGHT_SHAPE, bounds),
            rating_bounds=get_validated_array(tensors, "ends", np.float32, (2,), bounds),
            user_moments=get_validated_array(tensors, "users", np.float32, (user_count + 1, 3), bounds),
            item_moments=get_validated_array(tensors, "items", np.float32, (item_count + 1, 3), bounds),
        )


def compute_rating_moments(rows: IndexArray, ratings: Array, row_count: int) -> FloatArray:
    """Return each row's mean, standard deviation and skewness, shape (row_count + 1, 3).

    They are zero for a row without ratings, and for the last row, which is for UNKNOWN_INDEX.
    """
    size = row_count + 1
    counts = np.bincount(rows, minlength=size)
    mean = np.bincount(rows, ratings, size) / np.maximum(counts, 1)
    deviations = ratings - mean[rows]
    square_sums = np.bincount(rows, deviations * deviations, size)
    cube_sums = np.bincount(rows, deviations * deviations * deviations, size)
    variance = (square_sums + _PRIOR_RATING_COUNT) / (counts + _PRIOR_RATING_COUNT)
    skewness = cube_sums / (counts + 3 * _PRIOR_RATING_COUNT) / variance**1.5
    std = np.sqrt(variance) * (counts > 0)
    return np.column_stack([mean, std, np.clip(skewness, -2, 2)]).astype(np.float32)


def _compute_terms(
    mean: Array, std: Array, user_moments: FloatArray, item_moments: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return basis functions, shape (9, n), and covariates, shape (6, n). Their products are the features."""
    user_mean, user_std, user_skewness = user_moments.T
    item_mean, item_std, item_skewness = item_moments.T
    ones = np.ones_like(mean)
    clipped_mean = np.clip(mean, -3, 3)
    user_deviation = np.tanh((mean - user_mean) / (1.5 * np.maximum(user_std, 0.1)))
    item_deviation = np.clip(mean - item_mean, -3, 3)
    basis = [ones]
    for variable in (clipped_mean, user_deviation):
        basis += [variable, variable * variable, variable * variable * variable]
    basis += [item_deviation, item_deviation * item_deviation]
    covariates = [ones, std - 0.75, user_std - 0.9, user_skewness, item_std - 0.9, item_skewness]
    return np.array(basis, np.float32), np.array(covariates, np.float32)
