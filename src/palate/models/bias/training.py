"""Fit the bias baselines term by term, reusing the terms that consecutive models share."""

from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import numpy as np

from palate.data.ratings import Ratings
from palate.models.bias.model import (
    BATCH_ROW_COUNT,
    BiasGrouping,
    BiasModel,
    BiasTerm,
    compute_damped_mean,
    get_supported_terms,
)
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.parallel import make_batch_slices

_REGULARIZATION_GRID = np.arange(0, 10.25, 0.25)
_VALIDATION_ROW_COUNT = 300_000  # The approximate sample size for leave-one-out errors.


@dataclass(frozen=True, eq=False)
class _ResidualState:
    """The result of fitting a prefix of the bias terms."""

    regularization: float
    terms: dict[str, BiasTerm]
    residuals: Array  # Of every training row. Fitting the next term overwrites them.
    leave_one_out_errors: Array  # Of the validation rows.
    bias_variances: Array  # The posterior variance that `terms` add to each validation row.
    seconds: float  # Cumulative fit time.


class BiasTrainer:
    """Fits baselines to one set of ratings. In order of increasing size, they fit each term only once.

    Attributes:
        seconds: The fit time of the latest model, including that of its reused terms.
    """

    def __init__(self, ratings: Ratings) -> None:
        self._ratings = ratings
        self._grouping = BiasGrouping(ratings)
        self._state: _ResidualState | None = None
        self.seconds = 0.0

    def fit(self, name: str, penalty: float | None, seed: int) -> BiasModel:
        """Only `regularised` uses `penalty`. If it is None, leave-one-out RMSE selects it."""
        start_time = perf_counter()
        validation_curve = np.zeros((0, 2))
        if name != "regularised":
            regularization = 0.0
        elif penalty is None:
            validation_curve = self._compute_validation_curve(seed)
            regularization = validation_curve[validation_curve[:, 1].argmin(), 0]
        else:
            regularization = penalty
        selection_seconds = perf_counter() - start_time
        state = self._fit_terms(get_supported_terms(name, self._ratings), regularization)
        self.seconds = selection_seconds + state.seconds
        return BiasModel(
            name,
            self._grouping,
            mean=self._global_mean,
            noise_variance=self._estimate_noise_variance(state),
            terms=state.terms,
            regularization=float(regularization),
            validation_curve=validation_curve,
            seed=seed,
        )

    @cached_property
    def _global_mean(self) -> float:
        return float(self._ratings.values.mean(dtype=np.float64))

    @cached_property
    def _validation_rows(self) -> slice:
        return slice(None, None, len(self._ratings) // _VALIDATION_ROW_COUNT + 1)

    def _fit_terms(self, term_names: list[str], regularization: float) -> _ResidualState:
        state = self._state
        if state is None or state.regularization != regularization or len(state.terms) > len(term_names):
            state = self._state = None  # Frees the old residuals before new ones are allocated.
            state = self._create_initial_state(regularization)
        for term_name in term_names[len(state.terms) :]:
            state = self._fit_term(state, term_name)
        self._state = state
        return state

    def _create_initial_state(self, regularization: float) -> _ResidualState:
        start_time = perf_counter()
        residuals = np.subtract(self._ratings.values, self._global_mean, dtype=np.float64)
        errors = residuals[self._validation_rows].copy()
        variances = np.zeros_like(errors)
        return _ResidualState(regularization, {}, residuals, errors, variances, perf_counter() - start_time)

    def _fit_term(self, state: _ResidualState, term_name: str) -> _ResidualState:
        """Fit one term to `state.residuals`, and subtract it from them in place."""
        start_time = perf_counter()
        ratings = self._ratings
        residuals = state.residuals
        regularization = state.regularization
        groups = self._grouping.assign_groups(
            term_name, ratings.user_indices, ratings.item_indices, ratings.timestamps
        )
        counts = self._count_group_rows(term_name, groups)
        sums = _sum_by_group(groups, residuals, len(counts))
        within_variance, between_variance = _estimate_variance_components(sums, counts, residuals)
        biases = compute_damped_mean(sums, counts, regularization)
        term = BiasTerm(biases, counts, within_variance, between_variance)

        validation_groups = groups[self._validation_rows]
        other_counts = np.where(validation_groups == UNKNOWN_INDEX, 0, counts[validation_groups] - 1)
        other_sums = sums[validation_groups] - residuals[self._validation_rows]
        errors = state.leave_one_out_errors - compute_damped_mean(other_sums, other_counts, regularization)
        variances = state.bias_variances + term.compute_posterior_variance(other_counts, regularization)

        padded_biases = np.append(biases, 0)  # UNKNOWN_INDEX selects the zero.
        for batch in make_batch_slices(len(residuals), BATCH_ROW_COUNT):
            residuals[batch] -= padded_biases.take(groups[batch])
        terms = state.terms | {term_name: term}
        seconds = state.seconds + perf_counter() - start_time
        return _ResidualState(regularization, terms, residuals, errors, variances, seconds)

    def _count_group_rows(self, term_name: str, groups: Array) -> Array:
        if term_name == "user":
            return self._ratings.user_counts
        if term_name == "item":
            return self._ratings.item_counts
        return np.bincount(groups + 1, minlength=2)[1:]  # The first bin counts UNKNOWN_INDEX.

    def _estimate_noise_variance(self, state: _ResidualState) -> float:
        """Return the leave-one-out mean squared error, less the mean posterior variance of the biases.

        One pseudo-observation, an error of a quarter of the scale, keeps it positive on tiny data.
        """
        scale = self._ratings.scale
        errors = state.leave_one_out_errors
        prior_error = (scale.high - scale.low) / 4
        mean_squared_error = (np.square(errors).sum() + prior_error**2) / (len(errors) + 1)
        return float(max(mean_squared_error - state.bias_variances.mean(), mean_squared_error / 4))

    def _compute_validation_curve(self, seed: int) -> Array:
        """Return rows of (regularization, leave-one-out RMSE of item and user biases) on sampled users."""
        ratings = self._ratings
        sample_fraction = _VALIDATION_ROW_COUNT / len(ratings)
        is_sampled = np.random.default_rng(seed).random(len(ratings.users)) < sample_fraction
        is_sampled[ratings.user_indices[0]] = True  # The sample must not be empty.
        rows = np.flatnonzero(is_sampled.take(ratings.user_indices))
        _, user_indices = np.unique(ratings.user_indices[rows], return_inverse=True)
        item_indices = ratings.item_indices[rows]
        centered_ratings = ratings.values[rows].astype(np.float64) - self._global_mean

        sum_by_item = _sum_by_group(ratings.item_indices, ratings.values, len(ratings.items))
        sum_by_item -= self._global_mean * ratings.item_counts
        item_sums = sum_by_item[item_indices]
        item_counts = ratings.item_counts[item_indices].astype(np.float64)
        # The "other" statistics of a row exclude that row.
        other_item_sums = item_sums - centered_ratings
        other_item_counts = item_counts - 1
        other_user_counts = np.bincount(user_indices)[user_indices] - 1.0

        def compute_rmse(regularization: float) -> float:
            residuals = centered_ratings - item_sums / (item_counts + regularization)
            other_user_sums = np.bincount(user_indices, residuals)[user_indices] - residuals
            errors = centered_ratings - compute_damped_mean(
                other_item_sums, other_item_counts, regularization
            )
            errors -= compute_damped_mean(other_user_sums, other_user_counts, regularization)
            return np.sqrt(np.square(errors).mean())

        return np.array([(value, compute_rmse(value)) for value in _REGULARIZATION_GRID])


def update_bias_model(model: BiasModel, ratings: Ratings) -> BiasModel:
    """Refit `model`, which is cheap. A regularization that was not provided is selected again."""
    regularization = None if len(model.validation_curve) else model.regularization
    return BiasTrainer(ratings).fit(model.name, regularization, model.seed)


def _sum_by_group(groups: Array, values: Array, group_count: int) -> Array:
    sums = np.zeros(group_count + 1)  # The final entry collects UNKNOWN_INDEX.
    for batch in make_batch_slices(len(groups), BATCH_ROW_COUNT):
        np.add.at(sums, groups[batch].astype(np.intp), values[batch].astype(np.float64, copy=False))
    return sums[:-1]


def _estimate_variance_components(sums: Array, counts: Array, residuals: Array) -> tuple[float, float]:
    """Return the variances within and between groups, by one-way analysis of variance."""
    row_count = len(residuals)
    group_count = int(np.count_nonzero(counts))
    total_sum_of_squares = float(np.einsum("i,i", residuals, residuals))
    explained_sum_of_squares = float(compute_damped_mean(sums**2, counts, 0).sum())
    if row_count > group_count:
        within_variance = max(total_sum_of_squares - explained_sum_of_squares, 0) / (row_count - group_count)
    else:
        within_variance = total_sum_of_squares / row_count
    between_variance = max(explained_sum_of_squares - group_count * within_variance, 0) / row_count
    return within_variance, float(between_variance)
