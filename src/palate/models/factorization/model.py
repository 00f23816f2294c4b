"""The fitted `bayes` and `mf` models: posterior means and variances of the biases and latent factors."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from palate.data.ratings import Ratings
from palate.models.base import Attribution, PredictiveDistribution, Query
from palate.models.factorization.calibration import Calibration, compute_rating_moments
from palate.models.factorization.factor_table import MIN_RATING_STD, FactorTable, compute_dot_products
from palate.models.factorization.fold_in import FoldInPosterior, UserPrior
from palate.models.factorization.residual_network import ResidualNetwork
from palate.models.factorization.staleness import Staleness
from palate.models.factorization.temporal import TemporalEffects
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray, TimestampArray
from palate.utils.parallel import make_batch_slices, open_thread_pool, single_threaded_blas
from palate.utils.tensor_file import add_prefix, get_section, get_validated_array

_PREDICTION_BATCH_SIZE = 1 << 16  # Pairs.
_MIN_PARALLEL_BATCH_COUNT = 4


@dataclass(frozen=True, eq=False)
class FactorizationModel:
    """Parameters are in standardized ratings: (rating - rating_mean) / rating_std."""

    rating_mean: float
    rating_std: float
    users: FactorTable
    items: FactorTable
    user_prior: UserPrior
    temporal_effects: TemporalEffects | None
    calibration: Calibration | None = None
    residual_network: ResidualNetwork | None = None  # `CorrectedPredictor` applies it.
    # Rows of (sweep, training RMSE, validation RMSE). Not saved.
    learning_curve: Array = field(default_factory=lambda: np.zeros((0, 3)))
    staleness: Staleness | None = None  # None until the first update after a fit.

    def predict(
        self, user: IndexArray, item: IndexArray, time: TimestampArray | None
    ) -> PredictiveDistribution:
        """Predict the rating of each (user index, item index) pair."""
        batches = make_batch_slices(len(user), _PREDICTION_BATCH_SIZE)
        if len(batches) < _MIN_PARALLEL_BATCH_COUNT:
            return self._predict_batch(user, item, time)

        def predict_rows(rows: slice) -> PredictiveDistribution:
            return self._predict_batch(user[rows], item[rows], None if time is None else time[rows])

        with open_thread_pool() as pool:
            pool.map(lambda table: table.factors, (self.users, self.items))  # Fills the caches once.
            means, stds = zip(*pool.map(predict_rows, batches), strict=True)
        return PredictiveDistribution(np.concatenate(means), np.concatenate(stds))

    def predict_for_query(self, query: Query, item: IndexArray) -> PredictiveDistribution:
        """Predict one user's ratings of the item indices `item`. A new user with ratings is folded in."""
        users = self.users
        items = self.items
        user = query.user_index
        if user != UNKNOWN_INDEX or not len(query.item_indices):
            bias = users.bias[user]
            factors = users.factors_float16[user]
            user_variance = users.posterior_variance[user]
        else:
            with single_threaded_blas:  # On a busy machine, threads slow these small solves tenfold.
                posterior = self._fold_in_user(query)
                vector = posterior.compute_mean(self.user_prior.compute_mean(query.item_indices))
                user_variance = posterior.compute_variance(items.make_design_matrix(item))
            bias = np.float32(vector[0])
            factors = vector[1:]
        mean = np.vecdot(factors.astype(np.float32), items.factors.take(item, 0)) + (bias + items.bias[item])
        noise_variance = users.noise_variance[user] * items.noise_variance[item]
        std = np.sqrt(
            noise_variance + user_variance + items.posterior_variance[item] + self._time_effect_variance
        )
        if self.calibration is not None:
            if user == UNKNOWN_INDEX:
                rows = np.zeros_like(query.item_indices)
                user_moments = compute_rating_moments(rows, self._standardize(query.ratings), 1)[0]
            else:
                user_moments = self.calibration.user_moments[user]
            mean = self.calibration.apply_calibration(mean, std, user_moments, item)
        return self._unstandardize(mean, std)

    def compute_contributions(self, query: Query, item: IndexArray) -> Attribution:
        """Decompose the fold-in prediction by rating. The remainder is due to sampling and calibration."""
        predictions = self.predict_for_query(query, item).mean
        zeros = np.zeros_like(predictions)
        if not len(query.item_indices):
            return Attribution(predictions, np.zeros((len(item), 0), np.float32), zeros, zeros)
        posterior = self._fold_in_user(query)
        query_design = self.items.make_design_matrix(item)
        base_mean = self.user_prior.compute_base_mean(len(query.item_indices))
        implicit_terms = self.user_prior.compute_implicit_terms(query.item_indices)
        with single_threaded_blas:
            jacobian = posterior.compute_jacobian(query_design)
            implicit_contributions = (query_design - jacobian @ posterior.design_matrix) @ implicit_terms.T
            explicit_contributions = jacobian * (posterior.targets - posterior.design_matrix @ base_mean)
        per_rating = (self.rating_std * (explicit_contributions + implicit_contributions)).astype(np.float32)
        standardized_baseline = query_design @ base_mean + self.items.bias[item]
        baseline = (self.rating_mean + self.rating_std * standardized_baseline).astype(np.float32)
        return Attribution(baseline, per_rating, zeros, predictions - baseline - per_rating.sum(1))

    def get_item_embeddings(self) -> FloatArray:
        return self.items.factors[:-1]

    def get_factor_matrices(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray] | None:
        """Return user and item matrices whose product is the mean, then two whose product is the variance.

        Returns None for a calibrated model, whose mean is not bilinear.
        """
        if self.calibration is not None:
            return None
        users = self.users
        items = self.items
        scale = np.float32(self.rating_std)
        user_ones = np.ones_like(users.bias)
        item_ones = np.ones_like(items.bias)
        user_mean = np.column_stack([users.bias, user_ones, users.factors_float16])
        item_mean = np.column_stack([item_ones, items.bias + self.rating_mean / scale, items.factors]) * scale
        additive_variance = users.posterior_variance + self._time_effect_variance
        user_variance = np.column_stack([users.noise_variance, additive_variance, user_ones])
        item_variance = (
            np.column_stack([items.noise_variance, item_ones, items.posterior_variance]) * scale**2
        )
        return user_mean[:-1], item_mean[:-1], user_variance[:-1], item_variance[:-1]

    def to_tensors(self) -> dict[str, Array]:
        tensors = {
            "centre": np.array(self.rating_mean),
            "unit": np.array(self.rating_std),
            **add_prefix("users", self.users.to_tensors()),
            **add_prefix("items", self.items.to_tensors()),
            **add_prefix("user_prior", self.user_prior.to_tensors()),
        }
        if self.temporal_effects is not None:
            tensors |= add_prefix("timing", self.temporal_effects.to_tensors())
        if self.calibration is not None:
            tensors |= add_prefix("bend", self.calibration.to_tensors())
        if self.residual_network is not None:
            tensors |= add_prefix("residual_network", self.residual_network.to_tensors())
        if self.staleness is not None:
            tensors |= add_prefix("staleness", self.staleness.to_tensors())
        return tensors

    @classmethod
    def from_tensors(cls, arrays: dict[str, Array], ratings: Ratings) -> Self:
        user_count = len(ratings.users)
        item_count = len(ratings.items)
        users = FactorTable.from_tensors(get_section("users", arrays), user_count, None)
        timing = get_section("timing", arrays)
        calibration = get_section("bend", arrays)
        staleness = get_section("staleness", arrays)
        network = get_section("residual_network", arrays)
        return cls(
            rating_mean=float(get_validated_array(arrays, "centre", np.float64, (), (-1e30, 1e30))),
            rating_std=float(get_validated_array(arrays, "unit", np.float64, (), (MIN_RATING_STD, 1e30))),
            users=users,
            items=FactorTable.from_tensors(get_section("items", arrays), item_count, users.factor_count),
            user_prior=UserPrior.from_tensors(
                get_section("user_prior", arrays), item_count, users.factor_count
            ),
            temporal_effects=TemporalEffects.from_tensors(timing, user_count, item_count) if timing else None,
            calibration=Calibration.from_tensors(calibration, user_count, item_count)
            if calibration
            else None,
            residual_network=ResidualNetwork.from_tensors(network) if network and timing else None,
            staleness=Staleness.from_tensors(staleness, user_count, item_count) if staleness else None,
        )

    @property
    def _time_effect_variance(self) -> float:
        """The variance added to a prediction without a timestamp."""
        return 0.0 if self.temporal_effects is None else self.temporal_effects.time_effect_variance

    def _predict_batch(
        self, user: IndexArray, item: IndexArray, time: TimestampArray | None
    ) -> PredictiveDistribution:
        users = self.users
        items = self.items
        mean = compute_dot_products(users.factors, items.factors, user, item)
        mean += users.bias[user] + items.bias[item]
        noise_variance = users.noise_variance[user] * items.noise_variance[item]
        variance = noise_variance + users.posterior_variance[user] + items.posterior_variance[item]
        if self.temporal_effects is None or time is None:
            variance += self._time_effect_variance
        else:
            time_mean, time_variance = self.temporal_effects.predict_effects(user, item, time)
            mean += time_mean
            variance += time_variance
        std = np.sqrt(variance)
        if self.calibration is not None:
            mean = self.calibration.apply_calibration(mean, std, self.calibration.user_moments[user], item)
        return self._unstandardize(mean, std)

    def _fold_in_user(self, query: Query) -> FoldInPosterior:
        noise_variance = self.users.noise_variance[query.user_index] + self._time_effect_variance
        ratings = self._standardize(query.ratings)
        return FoldInPosterior(
            self.items, query.item_indices, ratings, noise_variance, self.user_prior.covariance_sqrt
        )

    def _standardize(self, ratings: FloatArray) -> Array:
        return (ratings - self.rating_mean) / self.rating_std

    def _unstandardize(self, mean: Array, std: Array) -> PredictiveDistribution:
        mean = self.rating_mean + self.rating_std * mean
        std = self.rating_std * std
        return PredictiveDistribution(mean.astype(np.float32, copy=False), std.astype(np.float32, copy=False))
