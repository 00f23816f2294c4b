"""Converts the sampler's accumulated samples into a `FactorizationModel`."""

import numpy as np

from palate.gibbs.backend import LOG_COUNT_SCALE, RowPosterior
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.sampler import GibbsSampler
from palate.gibbs.state import SamplerState
from palate.models.factorization.cold_start import compute_second_moment, impute_unrated_rows
from palate.models.factorization.factor_table import FactorTable
from palate.models.factorization.fold_in import UserPrior, compute_covariance_sqrt
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.temporal import TemporalEffects
from palate.models.factorization.temporal_training import finalize_temporal_effects
from palate.models.factorization.training_data import TrainingData
from palate.utils.arrays import Array

_MIN_NOISE_VARIANCE = 1e-4  # Standardized. Ratings that are fitted exactly would drive it to zero.
_DOMINANT_FRACTION = 0.9  # Above this fraction of one rating value, residuals are far from normal.


def finalize_posterior(
    sampler: GibbsSampler, data: TrainingData, config: SamplerConfig
) -> FactorizationModel:
    state = sampler.state
    posteriors = [sampler.backend.finalize_rows(side, state.mean_ranks) for side in (USERS, ITEMS)]
    sample_count = config.sweeps - config.burn_in_sweeps
    rating_counts = data.rating_counts
    user_counts, item_counts = rating_counts
    noise_variance = float(state.noise_variance_sum) / sample_count
    users, items = (
        _build_factor_table(posterior, counts, sample_count, noise_variance, data.median_fraction)
        for posterior, counts in zip(posteriors, rating_counts, strict=True)
    )
    # The users' entries carry the global noise variance, and the items' stay relative.
    users.noise_variance[:] = np.maximum(users.noise_variance * noise_variance, _MIN_NOISE_VARIANCE)
    temporal_effects = None
    if data.temporal is not None:
        drift_factors = [posterior.drift_factors for posterior in posteriors]
        temporal_effects = finalize_temporal_effects(data.temporal, sampler, drift_factors)
        users.bias[:] += temporal_effects.users.mean_effects
        items.bias[:] += temporal_effects.items.mean_effects
    impute_unrated_rows(
        users, user_counts, data.side_features[USERS], compute_second_moment(items, item_counts)
    )
    impute_unrated_rows(
        items, item_counts, data.side_features[ITEMS], compute_second_moment(users, user_counts)
    )
    user_prior = _build_user_prior(state, sample_count, rating_counts, posteriors, temporal_effects)
    return FactorizationModel(data.rating_mean, data.rating_std, users, items, user_prior, temporal_effects)


def _build_factor_table(
    posterior: RowPosterior,
    rating_counts: Array,
    sample_count: int,
    noise_variance: float,
    median_fraction: float,
) -> FactorTable:
    """Return a table whose noise variances are relative to `noise_variance`."""
    size = len(rating_counts) + 1
    factors = posterior.latent_factors
    table = FactorTable(
        bias=np.zeros(size, np.float32),
        factors_float16=np.zeros((size, factors.shape[1]), np.float16),
        noise_variance=np.ones(size, np.float32),
        posterior_variance=np.zeros(size, np.float32),
    )
    rows = slice(len(factors))  # The sampler omits the ids after the last rated one.
    table.bias[rows] = posterior.bias_sums / sample_count
    table.factors_float16[rows] = factors
    table.posterior_variance[rows] = posterior.posterior_variance_sums / sample_count
    sums_of_squares = posterior.squared_residual_sums / (sample_count * noise_variance)
    table.noise_variance[rows] = _estimate_noise_variances(
        sums_of_squares, rating_counts[rows], median_fraction
    )
    np.maximum(table.noise_variance, 1e-3, out=table.noise_variance)
    return table


def _estimate_noise_variances(sums_of_squares: Array, counts: Array, median_fraction: float) -> Array:
    """Return each row's mean squared residual, shrunk towards the pooled value by empirical Bayes.

    The sampler's noise weights are shrunk more, which is better for the mean but worse for the variance.
    """
    pooled_variance = (sums_of_squares.sum() + 1) / (counts.sum() + 1)
    is_rated = counts > 0
    deviations = (sums_of_squares / pooled_variance - counts)[is_rated]
    overdispersion = np.sum(deviations**2 / counts[is_rated] - 2) / counts.sum()
    # Half of the theoretical value, as sampling noise makes the rows look more alike.
    degrees_of_freedom = 1 / np.clip(overdispersion, 0.0025, 0.5)
    if median_fraction > _DOMINANT_FRACTION:
        # A row's variance can be estimated only once it is expected to hold about ten of the rare values.
        degrees_of_freedom = max(degrees_of_freedom, 10 / max(1 - median_fraction, 0.025))
    return (degrees_of_freedom * pooled_variance + sums_of_squares) / (degrees_of_freedom + counts)


def _build_user_prior(
    state: SamplerState,
    sample_count: int,
    rating_counts: list[Array],
    posteriors: list[RowPosterior],
    temporal_effects: TemporalEffects | None,
) -> UserPrior:
    rated_users = np.flatnonzero(rating_counts[USERS])
    user_counts = rating_counts[USERS][rated_users]
    bias_coefficients = state.bias_coefficient_sums / sample_count
    # One row per feature, in the order of `GibbsBackend.build_features`.
    coefficients = np.column_stack([bias_coefficients, state.latent_mean.prior_coefficients])
    size = coefficients.shape[1]
    intercept = coefficients[0]
    log_count_slope = np.zeros(size)
    item_terms = np.zeros((len(rating_counts[ITEMS]) + 1, size), np.float16)
    implicit_item_factors = posteriors[ITEMS].implicit_factors
    if implicit_item_factors.size:
        log_count_slope = LOG_COUNT_SCALE * coefficients[1]
        intercept = intercept - log_count_slope * np.log(user_counts).mean()
        item_count, embedding_size = implicit_item_factors.shape
        item_terms[:item_count] = implicit_item_factors @ coefficients[2 : 2 + embedding_size].astype(
            np.float32
        )

    covariance = np.zeros((size, size))
    covariance[0, 0] = state.bias_variance_sum / sample_count
    covariance[1:, 1:] = state.latent_mean.prior_covariance
    covariance *= np.mean(1 / posteriors[USERS].prior_precision_scales, dtype=float)
    if temporal_effects is not None:
        mean_effects = temporal_effects.users.mean_effects[rated_users]
        intercept[0] += mean_effects.mean()
        covariance[0, 0] += mean_effects.var()
    count_range = np.array([user_counts.min(), user_counts.max()], np.int64)
    return UserPrior(intercept, log_count_slope, count_range, item_terms, compute_covariance_sqrt(covariance))
