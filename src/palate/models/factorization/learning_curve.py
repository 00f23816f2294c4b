"""Records the training and validation error during a fit, for the report. It never affects the fit."""

import math

import numpy as np

from palate.data.ratings import Ratings
from palate.gibbs.backend import GibbsBackend, RowSample
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.sampler import GibbsSampler
from palate.gibbs.state import SamplerState
from palate.models.factorization.factor_table import compute_dot_products
from palate.models.factorization.temporal import compute_drift_covariates, convert_to_minutes, find_keys
from palate.models.factorization.temporal_training import TemporalData
from palate.models.factorization.training_data import TrainingData
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray

_MAX_POINT_COUNT = 100


def find_warm_pairs(ratings: Ratings, train: Ratings) -> tuple[IndexArray, IndexArray, Array]:
    """Select the rows of `ratings` whose user and item both have ratings in `train`.

    Returns their user and item indices in `train`, and the mask that selects them.
    """
    user_indices = train.users.encode(ratings.users.external_ids)[ratings.user_indices]
    item_indices = train.items.encode(ratings.items.external_ids)[ratings.item_indices]
    is_warm = np.append(train.user_counts, 0)[user_indices] > 0
    is_warm &= np.append(train.item_counts, 0)[item_indices] > 0
    return user_indices[is_warm], item_indices[is_warm], is_warm


class LearningCurveCallback:
    """Collects `points`: (sweep, training RMSE of the sample, validation RMSE of the running mean)."""

    def __init__(
        self, validation_data: Ratings, train: Ratings, data: TrainingData, config: SamplerConfig
    ) -> None:
        self.points: list[tuple[int, float, float]] = []
        self._config = config
        self._rating_std = data.rating_std
        self._user_counts = train.user_counts
        user_indices, item_indices, is_warm = find_warm_pairs(validation_data, train)
        self._indices = user_indices, item_indices
        self._targets = (validation_data.values[is_warm] - data.rating_mean) / data.rating_std
        self._bounds = [
            (bound - data.rating_mean) / data.rating_std for bound in (train.scale.low, train.scale.high)
        ]
        self._prediction_sums = np.zeros(len(user_indices))
        self._sample_count = 0
        # Per time effect: its side and index, each pair's group, and whether that group exists.
        self._effect_lookups: list[tuple[int, int, Array, Array]] = []
        self._drift_covariates = np.zeros(len(user_indices), np.float32)
        self._temporal = data.temporal
        self._timestamps = np.full(len(user_indices), MISSING_TIMESTAMP)
        if validation_data.timestamps is not None:
            self._timestamps = validation_data.timestamps[is_warm]

    def on_sweep(self, sampler: GibbsSampler) -> None:
        state = sampler.state
        config = self._config
        sweep = int(state.completed_sweeps)
        interval = math.ceil(config.sweeps / _MAX_POINT_COUNT)
        is_repeated = bool(self.points) and sweep <= self.points[-1][0]  # After a lost worker.
        if (config.sweeps - sweep) % interval or is_repeated:
            return
        if self._temporal is not None and not self.points:
            self._index_timestamps(self._temporal, sampler.backend)
        samples = [sampler.backend.get_sample(side) for side in (USERS, ITEMS)]
        predictions = self._predict_from_sample(samples, state)
        if sweep > config.burn_in_sweeps:
            self._prediction_sums += predictions
            self._sample_count += 1
            predictions = self._prediction_sums / self._sample_count
        errors = np.clip(predictions, self._bounds[0], self._bounds[1]) - self._targets
        validation_rmse = np.sqrt(np.mean(errors**2)) if len(errors) else np.nan
        user_weights = samples[USERS].noise_weights
        total_weight = user_weights @ self._user_counts[: len(user_weights)]
        training_rmse = np.sqrt(samples[ITEMS].residual_sum_of_squares.sum(dtype=float) / total_weight)
        self.points.append((sweep, self._rating_std * training_rmse, self._rating_std * validation_rmse))

    def _predict_from_sample(self, samples: list[RowSample], state: SamplerState) -> Array:
        user_factors, item_factors = (sample.factors for sample in samples)
        user_indices, item_indices = self._indices
        predictions = compute_dot_products(user_factors, item_factors, user_indices, item_indices)
        if self._config.drift_rank:
            columns = self._config.drift_columns
            drift = np.vecdot(user_factors[user_indices, columns], item_factors[item_indices, columns])
            predictions += (self._drift_covariates - 1) * drift  # The dot product included it once.
        for side, effect_index, groups, is_found in self._effect_lookups:
            values = state.sides[side].time_effects.shared_values + samples[side].entity_effect_values
            predictions += values[effect_index][groups] * is_found
        return predictions

    def _index_timestamps(self, temporal: TemporalData, backend: GibbsBackend) -> None:
        timestamps = self._timestamps
        self._effect_lookups = []
        minutes = convert_to_minutes(timestamps, temporal.origin)
        is_in_range = (timestamps >= temporal.origin) & (minutes <= temporal.last_minute)
        for side, entity in enumerate(temporal.sides):
            bin_starts = minutes // entity.bin_width * entity.bin_width
            group_keys = entity.shared_keys + backend.get_entity_effect_keys(side)
            for effect_index, grouping in enumerate(entity.groupings):
                keys = grouping.compute_keys(self._indices[side], bin_starts, entity.first_minutes)
                groups, is_found = find_keys(group_keys[effect_index], keys)
                self._effect_lookups.append((side, effect_index, groups, is_found & is_in_range))
        users = temporal.sides[USERS]
        user_indices = self._indices[USERS]
        covariates = compute_drift_covariates(
            minutes,
            users.first_minutes[user_indices],
            users.bin_width,
            temporal.drift_statistics[user_indices],
        )
        self._drift_covariates = covariates * is_in_range / temporal.drift_scale
