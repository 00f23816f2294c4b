"""Factors for users and items without ratings, from a regression of fitted factors on side features.

The sampler's prior is unsuitable: it also uses the interaction embedding, so it would treat every new item
as an unpopular one.
"""

import math
from typing import NamedTuple

import numpy as np

from palate.models.factorization.factor_table import FactorTable
from palate.models.factorization.ridge import select_ridge_shrinkage
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray

_MAX_SAMPLE_SIZE = 16_384  # Rows.
_PENALTIES = np.geomspace(0.3, 1e5, 20)


class ColdStartRegression(NamedTuple):
    """[bias, latent factors] ~ Normal(intercept + features @ coefficients, residual_covariance)."""

    intercept: Array
    coefficients: Array
    residual_covariance: Array

    def predict_vectors(self, features: FloatArray) -> FloatArray:
        return features @ self.coefficients.astype(np.float32) + self.intercept.astype(np.float32)


def fit_cold_start_regression(
    table: FactorTable, rating_counts: Array, features: FloatArray, other_second_moment: Array
) -> ColdStartRegression:
    """Fit a weighted ridge regression. The other side's second moment weights the outputs in GCV."""
    rows = _subsample_rated_rows(rating_counts)
    # A rating of an unknown row more probably belongs to a row that will have many ratings.
    weights = np.sqrt(rating_counts[rows]) / np.sqrt(rating_counts[rows]).mean()
    inputs = features[rows]
    outputs = table.get_vectors(rows)
    input_mean = weights @ inputs / len(rows)
    output_mean = weights @ outputs / len(rows)
    sqrt_weights = np.sqrt(weights)[:, None]
    inputs = ((inputs - input_mean) * sqrt_weights).astype(np.float32)
    outputs = ((outputs - output_mean) * sqrt_weights).astype(np.float32)

    eigenvalues, eigenvectors = np.linalg.eigh((inputs.T @ inputs).astype(float))
    projections = eigenvectors.T @ (inputs.T @ outputs)
    total_scatter = (outputs.T @ outputs).astype(float)
    output_weights = other_second_moment.diagonal()
    shrinkage = select_ridge_shrinkage(
        eigenvalues,
        projections**2 @ output_weights,
        total_scatter.diagonal() @ output_weights,
        len(rows) - 1,
        _PENALTIES,
    )[:, None]
    coefficients = eigenvectors @ (shrinkage * projections)
    explained_scatter = projections.T @ (shrinkage * (2 - eigenvalues[:, None] * shrinkage) * projections)
    return ColdStartRegression(
        intercept=output_mean - input_mean @ coefficients,
        coefficients=coefficients,
        residual_covariance=(total_scatter - explained_scatter) / len(rows),
    )


def compute_second_moment(table: FactorTable, rating_counts: Array) -> Array:
    """Return the mean outer product of [1, latent factors] over ratings."""
    rows = _subsample_rated_rows(rating_counts)
    design_matrix = np.ones((len(rows), 1 + table.factor_count), np.float32)
    design_matrix[:, 1:] = table.factors_float16[rows]
    design_matrix *= np.sqrt(rating_counts[rows, None] / rating_counts[rows].sum(), dtype=np.float32)
    return (design_matrix.T @ design_matrix).astype(float)


def impute_unrated_rows(
    table: FactorTable, rating_counts: Array, features: FloatArray, other_second_moment: Array
) -> None:
    """Fill the rows of `table` that have no ratings, and the row for UNKNOWN_INDEX, which has no features."""
    rated_rows = _subsample_rated_rows(rating_counts)
    weights = np.sqrt(rating_counts[rated_rows])

    def impute_rows(rows: Array, inputs: FloatArray) -> None:
        regression = fit_cold_start_regression(table, rating_counts, inputs, other_second_moment)
        table.set_vectors(rows, regression.predict_vectors(inputs[rows]))
        table.noise_variance[rows] = np.average(table.noise_variance[rated_rows], weights=weights)
        mean_variance = np.average(table.posterior_variance[rated_rows], weights=weights)
        regression_variance = float(np.vdot(regression.residual_covariance, other_second_moment))
        table.posterior_variance[rows] = mean_variance + max(regression_variance, 0)

    unrated_rows = np.flatnonzero(rating_counts == 0)
    if len(unrated_rows):
        impute_rows(unrated_rows, features)
    impute_rows(np.array([UNKNOWN_INDEX]), features[:, :0])


def _subsample_rated_rows(rating_counts: Array) -> Array:
    rows = np.flatnonzero(rating_counts)
    return rows[:: math.ceil(len(rows) / _MAX_SAMPLE_SIZE)]
