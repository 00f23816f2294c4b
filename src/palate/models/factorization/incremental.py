"""Incremental updates: refit the users and items whose ratings changed, each with the other side fixed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from palate.data.merge import InteractionsChange
from palate.data.ratings import Ratings
from palate.models.factorization.cold_start import compute_second_moment, fit_cold_start_regression
from palate.models.factorization.factor_table import FactorTable, compute_dot_products
from palate.models.factorization.fold_in import FoldInPosterior, compute_covariance_sqrt
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.staleness import Staleness, pop_stale_rows
from palate.models.feature_encoding import encode_item_features, encode_user_features
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.parallel import open_thread_pool

_FOLD_IN_FRACTION = 0.5  # A row with more changes per rating is folded in; the others take one Newton step.


class _RowPrior(NamedTuple):
    compute_mean: Callable[
        [int, IndexArray], Array
    ]  # Takes the row, and the other side's rows that it rated.
    covariance_sqrt: Array


@dataclass(frozen=True, eq=False)
class _SortedRatings:
    """Standardized ratings of one side, sorted by row and then by the other side's row."""

    rows: IndexArray
    other_rows: IndexArray
    values: FloatArray
    previous_values: Array  # NaN for a new rating.

    def __getitem__(self, key: Array | slice) -> _SortedRatings:
        return _SortedRatings(
            self.rows[key], self.other_rows[key], self.values[key], self.previous_values[key]
        )

    @property
    def row_starts(self) -> Array:
        return np.flatnonzero(np.diff(self.rows, prepend=UNKNOWN_INDEX))


class _RatingDiff:
    """The rating values before and after an update that appends rows and corrects values."""

    def __init__(self, before: Ratings, after: Ratings, rating_mean: float, rating_std: float) -> None:
        self._previous_values = before.values
        self._values = after.values
        self._rating_mean = rating_mean
        self._rating_std = rating_std
        corrected_positions = np.flatnonzero(after.values[: len(before)] != before.values)
        self.changed_positions = np.append(corrected_positions, np.arange(len(before), len(after)))

    def select_ratings(self, positions: Array, rows: IndexArray, other_rows: IndexArray) -> _SortedRatings:
        positions = positions[np.argsort(rows[positions].astype(np.int64) << 32 | other_rows[positions])]
        existed = positions < len(self._previous_values)
        previous = np.where(existed, self._previous_values.take(positions, mode="clip"), np.float32(np.nan))
        return _SortedRatings(
            rows=rows[positions],
            other_rows=other_rows[positions],
            values=(self._values[positions] - self._rating_mean) / self._rating_std,
            previous_values=(previous - self._rating_mean) / self._rating_std,
        )


class _SideUpdater:
    """Updates one side's `table` in place. Resets `correction_weights` for the stale rows."""

    def __init__(
        self,
        table: FactorTable,
        diff: _RatingDiff,
        rows: IndexArray,
        other_rows: IndexArray,
        previous_counts: Array,
        counts: Array,
        correction_weights: FloatArray,
    ) -> None:
        self.table = table
        self.previous_counts = previous_counts
        changed = diff.changed_positions
        change_counts = np.bincount(rows[changed], minlength=len(counts))
        self._is_stale = pop_stale_rows(correction_weights, counts) & (change_counts > 0)
        is_folded_in = self._is_stale | (change_counts > _FOLD_IN_FRACTION * previous_counts)
        self._fold_in_ratings = diff.select_ratings(np.flatnonzero(is_folded_in[rows]), rows, other_rows)
        self._newton_ratings = diff.select_ratings(changed[~is_folded_in[rows[changed]]], rows, other_rows)
        self._changed_rows = np.flatnonzero(change_counts)
        self._initial_vectors = table.get_vectors(self._changed_rows)
        self._new_variance = _rescale_posterior_variance(
            table.posterior_variance, self._changed_rows, previous_counts, counts
        )

    def initialize_new_rows(
        self, previous_indices: IndexArray, features: FloatArray, other_second_moment: Array
    ) -> _RowPrior:
        """Set the rows of new ids by cold-start regression, and return that regression as a prior."""
        regression = fit_cold_start_regression(
            self.table, self.previous_counts, features, other_second_moment
        )
        new_rows = np.flatnonzero(previous_indices == UNKNOWN_INDEX)
        self.table.set_vectors(new_rows, regression.predict_vectors(features[new_rows]))
        covariance = regression.residual_covariance.copy()
        # Fitted rows are shrunk, so on sparse data they understate the variance of the bias.
        covariance[0, 0] = max(covariance[0, 0], self.table.posterior_variance[UNKNOWN_INDEX] / 4)
        return _RowPrior(
            lambda row, _: regression.predict_vectors(features[row]), compute_covariance_sqrt(covariance)
        )

    def update_rows(self, other: _SideUpdater, prior: _RowPrior, other_second_moment: Array) -> None:
        """Start from the vectors before the update, so that a call can be repeated after `other` changes."""
        self.table.set_vectors(self._changed_rows, self._initial_vectors)
        vectors = self._initial_vectors.astype(float)

        def fold_in_row(row: int, other_rows: IndexArray, values: Array) -> Array:
            noise_variance = self.table.noise_variance[row]
            posterior = FoldInPosterior(
                other.table, other_rows, values, noise_variance, prior.covariance_sqrt
            )
            return posterior.compute_mean(prior.compute_mean(row, other_rows))

        for start, stop in pairwise([*self._fold_in_ratings.row_starts, len(self._fold_in_ratings.rows)]):
            ratings = self._fold_in_ratings[start:stop]
            row = int(ratings.rows[0])
            position = np.searchsorted(self._changed_rows, row)
            vector = fold_in_row(row, ratings.other_rows, ratings.values)
            # The offset keeps what sampling adds to a fold-in. In a stale row it is accumulated error.
            if self.previous_counts[row] and not self._is_stale[row]:
                previous = ratings[~np.isnan(ratings.previous_values)]
                vector += vectors[position] - fold_in_row(row, previous.other_rows, previous.previous_values)
            vectors[position] = vector
        if len(self._newton_ratings.rows):
            rows = self._newton_ratings.rows[self._newton_ratings.row_starts]
            steps = self._compute_newton_steps(other, prior.covariance_sqrt, other_second_moment)
            vectors[np.searchsorted(self._changed_rows, rows)] += steps
        self.table.set_vectors(self._changed_rows, vectors)
        self.table.posterior_variance[self._changed_rows] = self._new_variance

    def _compute_newton_steps(
        self, other: _SideUpdater, prior_sqrt: Array, other_second_moment: Array
    ) -> Array:
        """Return one step per row of `_newton_ratings`, shape (row_count, 1 + factor_count).

        The Hessian of a row's previous ratings is approximated by a multiple of `other_second_moment`, so
        one basis diagonalizes it for all rows.
        """
        from scipy.sparse import csr_array

        table = self.table
        ratings = self._newton_ratings
        row_starts = ratings.row_starts
        rows = ratings.rows[row_starts]
        eigenvalues, eigenvectors = np.linalg.eigh(prior_sqrt.T @ other_second_moment @ prior_sqrt)
        basis = (prior_sqrt @ eigenvectors).astype(np.float32)
        distinct_other_rows, design_indices = np.unique(ratings.other_rows, return_inverse=True)
        design_matrix = other.table.make_design_matrix(distinct_other_rows) @ basis

        noise_variance = table.noise_variance[ratings.rows] * other.table.noise_variance[ratings.other_rows]
        precision = 1 / (noise_variance + other.table.posterior_variance[ratings.other_rows])
        predictions = compute_dot_products(
            table.factors, other.table.factors, ratings.rows, ratings.other_rows
        )
        predictions += table.bias[ratings.rows] + other.table.bias[ratings.other_rows]
        weighted_residuals = precision * (ratings.values - predictions)
        indptr = [*row_starts, len(design_indices)]
        gradients = csr_array((weighted_residuals, design_indices, indptr)) @ design_matrix
        is_corrected = ~np.isnan(ratings.previous_values)
        if is_corrected.any():
            gradients -= self._sum_previous_gradients(other, rows, is_corrected, precision) @ basis

        typical_variance = table.noise_variance[rows] * other.table.noise_variance[UNKNOWN_INDEX]
        previous_precision = (self.previous_counts[rows] / typical_variance).astype(np.float32)
        directions = gradients / (1 + previous_precision[:, None] * eigenvalues.astype(np.float32))
        # An exact line search adds the curvature of the changed ratings.
        direction_indices = np.repeat(np.arange(len(rows)), np.diff(indptr))
        prediction_changes = compute_dot_products(
            directions, design_matrix, direction_indices, design_indices
        )
        slopes = np.vecdot(directions, gradients) + 1e-20
        step_sizes = slopes / (slopes + np.add.reduceat(precision * prediction_changes**2, row_starts))
        return directions * step_sizes[:, None] @ basis.T

    def _sum_previous_gradients(
        self, other: _SideUpdater, rows: Array, is_corrected: Array, precision: Array
    ) -> Array:
        """Sum the log-likelihood gradients of the replaced ratings for each of `rows`.

        They are evaluated at the other side's factors before the update, where they took effect.
        """
        from scipy.sparse import csr_array

        corrected = self._newton_ratings[is_corrected]
        design_indices = np.searchsorted(other._changed_rows, corrected.other_rows)
        other_factors = other._initial_vectors[:, 1:].copy()
        predictions = compute_dot_products(self.table.factors, other_factors, corrected.rows, design_indices)
        predictions += self.table.bias[corrected.rows] + other._initial_vectors[design_indices, 0]
        design_matrix = other._initial_vectors.copy()
        design_matrix[:, 0] = 1
        weighted_residuals = precision[is_corrected] * (corrected.previous_values - predictions)
        coordinates = np.searchsorted(rows, corrected.rows), design_indices
        return csr_array((weighted_residuals, coordinates), (len(rows), len(design_matrix))) @ design_matrix


def update_factorization(
    model: FactorizationModel, before: Ratings, change: InteractionsChange[Ratings]
) -> FactorizationModel | None:
    """Return `model` updated to `change.ratings`, or None if the change requires a full fit."""
    after = change.ratings
    previous_users = change.previous_user_indices
    previous_items = change.previous_item_indices
    staleness = model.staleness or Staleness.create_empty(before)
    staleness = staleness.add_changes(before, change, model.rating_mean, model.rating_std)
    if staleness.requires_refit(after):
        return None
    implicit_item_factors = model.user_prior.implicit_item_factors[np.append(previous_items, UNKNOWN_INDEX)]
    timing = (
        None
        if model.temporal_effects is None
        else model.temporal_effects.reindex(previous_users, previous_items)
    )
    calibration = model.calibration
    if calibration is not None:
        calibration = calibration.recompute_moments(after, model.rating_mean, model.rating_std)
    updated = FactorizationModel(
        rating_mean=model.rating_mean,
        rating_std=model.rating_std,
        users=model.users.reindex(previous_users),
        items=model.items.reindex(previous_items),
        user_prior=replace(model.user_prior, implicit_item_factors=implicit_item_factors),
        temporal_effects=timing,
        calibration=calibration,
        residual_network=model.residual_network,
        staleness=staleness if staleness.total else None,  # An empty update must not change the file.
    )
    if len(after) >= len(before):  # Deleting users leaves the other rows unchanged.
        with open_thread_pool(1):
            _update_tables(updated, before, change, staleness)
    return updated


def _update_tables(
    model: FactorizationModel, before: Ratings, change: InteractionsChange[Ratings], staleness: Staleness
) -> None:
    """Modify the tables of `model` and `staleness`, which are already indexed like `change.ratings`."""
    after = change.ratings
    diff = _RatingDiff(before, after, model.rating_mean, model.rating_std)
    users = _SideUpdater(
        model.users,
        diff,
        rows=after.user_indices,
        other_rows=after.item_indices,
        previous_counts=np.append(before.user_counts, 0)[change.previous_user_indices],
        counts=after.user_counts,
        correction_weights=staleness.by_user,
    )
    items = _SideUpdater(
        model.items,
        diff,
        rows=after.item_indices,
        other_rows=after.user_indices,
        previous_counts=np.append(before.item_counts, 0)[change.previous_item_indices],
        counts=after.item_counts,
        correction_weights=staleness.by_item,
    )
    user_moment = compute_second_moment(model.users, users.previous_counts)
    item_moment = compute_second_moment(model.items, items.previous_counts)
    if after.user_features is not None:
        users.initialize_new_rows(change.previous_user_indices, encode_user_features(after), item_moment)
    item_prior = items.initialize_new_rows(
        change.previous_item_indices, encode_item_features(after), user_moment
    )
    if not len(diff.changed_positions):
        return
    user_prior = _RowPrior(
        lambda _, item_indices: model.user_prior.compute_mean(item_indices), model.user_prior.covariance_sqrt
    )
    users.update_rows(items, user_prior, item_moment)
    items.update_rows(users, item_prior, user_moment)
    has_newly_rated_items = not items.previous_counts[after.item_indices[diff.changed_positions]].all()
    if has_newly_rated_items:
        users.update_rows(items, user_prior, item_moment)


def _rescale_posterior_variance(
    variance: FloatArray, rows: Array, previous_counts: Array, counts: Array
) -> Array:
    """Return the variance of `rows` at their new `counts`, from the curve of mean variance against count."""
    buckets = np.log2(1 + previous_counts).round().astype(np.intp)
    bucket_sizes = np.bincount(buckets)
    used_buckets = np.flatnonzero(bucket_sizes[1:]) + 1
    bucket_means = np.bincount(buckets, variance[:-1])[used_buckets] / bucket_sizes[used_buckets]
    curve = np.minimum.accumulate([variance[UNKNOWN_INDEX], *bucket_means])

    def interpolate_variance(rating_counts: Array) -> Array:
        return np.interp(np.log2(1 + rating_counts[rows]), [0, *used_buckets], curve) + 1e-9

    return variance[rows] * interpolate_variance(counts) / interpolate_variance(previous_counts)
