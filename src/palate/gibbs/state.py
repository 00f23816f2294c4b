"""The sampler's own state: the priors and the other values whose size does not depend on the row count."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.gibbs.backend import SideSummary
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.posterior_mean import LowRankPosteriorMean
from palate.gibbs.priors import HYPERPRIOR_RATE, HYPERPRIOR_SHAPE, FactorPrior
from palate.gibbs.time_effects import TimeEffectState
from palate.utils.arrays import Array
from palate.utils.tensor_file import add_prefix

_FIXED_COLUMN_PRECISION = 1e20  # A prior precision that holds a column at its prior mean.
_INITIAL_BIAS_PRECISION = 4
_INITIAL_NOISE_PRECISION = 1.5


@dataclass(eq=False)
class EntityState:
    """The state of one side.

    User columns are [bias, 1, latent factors] and item columns are [1, bias, latent factors], so their dot
    product includes both biases, and the bias column's index equals the side's.
    """

    prior: FactorPrior
    second_moment: Array  # (width,). See `Conditionals`.
    variational_variance: Array  # (width,)
    time_effects: TimeEffectState

    @classmethod
    def create(cls, side: int, summary: SideSummary, feature_gram: Array, config: SamplerConfig) -> Self:
        feature_count = len(feature_gram)
        bias_column = side
        constant_column = 1 - side

        is_sampled = np.zeros(config.width, bool)
        is_sampled[bias_column] = True
        is_sampled[config.latent_columns] = True
        is_sampled[config.drift_columns] = True
        prior = FactorPrior(
            is_sampled=is_sampled,
            precision=np.where(is_sampled, HYPERPRIOR_SHAPE / HYPERPRIOR_RATE, _FIXED_COLUMN_PRECISION),
            coefficients=np.zeros((feature_count, config.width)),
            column_regularization=np.ones(config.width),
            feature_regularization=np.ones(feature_count),
            gram_matrix=feature_gram,
        )
        prior.precision[bias_column] = _INITIAL_BIAS_PRECISION
        prior.coefficients[0, constant_column] = 1
        return cls(
            prior=prior,
            second_moment=prior.coefficients[0].copy(),
            variational_variance=np.zeros(config.width),
            time_effects=TimeEffectState.create(summary),
        )

    def get_tensors(self) -> dict[str, Array]:
        tensors = {
            "prior.precision": self.prior.precision,
            "prior.coefficients": self.prior.coefficients,
            "prior.column_regularization": self.prior.column_regularization,
            "prior.feature_regularization": self.prior.feature_regularization,
            "prior.gram_matrix": self.prior.gram_matrix,
            "second_moment": self.second_moment,
            "variational_variance": self.variational_variance,
            "time_effects.precisions": self.time_effects.precisions,
            "time_effects.posterior_variances": self.time_effects.posterior_variances,
        }
        for index, values in enumerate(self.time_effects.shared_values):
            tensors[f"time_effects.{index}.values"] = values
            tensors[f"time_effects.{index}.value_sums"] = self.time_effects.shared_value_sums[index]
        return tensors


@dataclass(eq=False)
class SamplerState:
    """Scalars are zero-dimensional arrays, so that a checkpoint restores them in place."""

    sides: list[EntityState]
    latent_mean: LowRankPosteriorMean
    drift_mean: LowRankPosteriorMean
    noise_precision: Array
    completed_sweeps: Array
    # Summed over the retained samples:
    noise_variance_sum: Array
    time_effect_sample_count: Array
    bias_coefficient_sums: Array  # Of the user bias's prior.
    bias_variance_sum: Array

    @classmethod
    def create(cls, summaries: list[SideSummary], feature_grams: list[Array], config: SamplerConfig) -> Self:
        feature_count = len(feature_grams[USERS])
        latent_mean, drift_mean = (
            LowRankPosteriorMean.create_empty(feature_count, max_rank)
            for _, max_rank in config.averaged_columns
        )
        return cls(
            sides=[
                EntityState.create(side, summaries[side], feature_grams[side], config)
                for side in (USERS, ITEMS)
            ],
            latent_mean=latent_mean,
            drift_mean=drift_mean,
            noise_precision=np.array(_INITIAL_NOISE_PRECISION),
            completed_sweeps=np.array(0),
            noise_variance_sum=np.zeros(()),
            time_effect_sample_count=np.array(0),
            bias_coefficient_sums=np.zeros(feature_count),
            bias_variance_sum=np.zeros(()),
        )

    @property
    def mean_ranks(self) -> list[int]:
        return [int(self.latent_mean.rank), int(self.drift_mean.rank)]

    def get_tensors(self) -> dict[str, Array]:
        """Return every mutable array by its checkpoint key, without copying."""
        tensors = {
            "noise_precision": self.noise_precision,
            "completed_sweeps": self.completed_sweeps,
            "noise_variance_sum": self.noise_variance_sum,
            "time_effect_sample_count": self.time_effect_sample_count,
            "bias_coefficient_sums": self.bias_coefficient_sums,
            "bias_variance_sum": self.bias_variance_sum,
            **add_prefix("users", self.sides[USERS].get_tensors()),
            **add_prefix("items", self.sides[ITEMS].get_tensors()),
        }
        for prefix, mean in ("latent_mean", self.latent_mean), ("drift_mean", self.drift_mean):
            tensors[f"{prefix}.rank"] = mean.rank
            tensors[f"{prefix}.sample_count"] = mean.sample_count
            tensors[f"{prefix}.prior_coefficients"] = mean.padded_coefficients
            tensors[f"{prefix}.prior_covariance"] = mean.padded_covariance
        return tensors
