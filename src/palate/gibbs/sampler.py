"""The sweep schedule of Bayesian probabilistic matrix factorization (Salakhutdinov and Mnih 2008).

A sweep samples the user factors, the item factors, the noise precision and then the priors. Its random
numbers depend only on the seed and the sweep index. The schedule is the same on every back end.
"""

import numpy as np

from palate.gibbs.backend import (
    PRIOR_DEVIATION,
    SECOND_MOMENT,
    VARIATIONAL_VARIANCE,
    Conditionals,
    FactorStatistics,
    GibbsBackend,
    TimeConditionals,
)
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.interaction_embedding import compute_interaction_embedding
from palate.gibbs.posterior_mean import compute_balancing_transform
from palate.gibbs.priors import TemperedRNG, estimate_expected_scales
from palate.gibbs.state import SamplerState
from palate.utils.arrays import Array
from palate.utils.parallel import ThreadPool
from palate.utils.tensor_file import add_prefix, get_section

_SIDES = USERS, ITEMS


class GibbsSampler:
    def __init__(self, backend: GibbsBackend, config: SamplerConfig, seed: int, pool: ThreadPool) -> None:
        """Reset `backend`, and compute the rows' features."""
        self.backend = backend
        self._config = config
        self._seed = seed
        self._pool = pool
        self._rating_count = backend.sides[USERS].rating_count
        backend.reset()
        if config.embedding_size:
            key = TemperedRNG(np.random.default_rng([seed, 0, 1]), 1).generate_key()
            compute_interaction_embedding(backend, config.embedding_iterations, key)
        feature_grams = [backend.build_features(side) for side in _SIDES]
        self.state = SamplerState.create(backend.sides, feature_grams, config)

    def get_state(self) -> dict[str, Array]:
        """Return the arrays that determine the remaining sweeps, by checkpoint key."""
        return self.state.get_tensors() | add_prefix("backend", self.backend.get_state())

    def set_state(self, tensors: dict[str, Array]) -> None:
        """Load the result of `get_state`, before this sampler's first sweep."""
        for key, target in self.state.get_tensors().items():
            target[...] = tensors[key]
        self.backend.set_state(get_section("backend", tensors))

    def run_sweep(self) -> None:
        state = self.state
        config = self._config
        sweep_index = int(state.completed_sweeps)
        rng = TemperedRNG(np.random.default_rng([self._seed, sweep_index]), config.temperature)
        sample_number = sweep_index + 1 - config.burn_in_sweeps  # 1 for the first retained sample.
        is_retained = sample_number > 0
        is_last = sweep_index + 1 == config.sweeps
        update_time_effects = (sample_number - 1) % config.time_effect_interval == 0
        update_priors = not is_retained or sample_number % config.prior_update_interval == 0
        relevance_interval = config.relevance_interval if is_retained else min(config.relevance_interval, 2)
        update_relevance = sample_number % relevance_interval == 0
        update_scales = (
            sample_number % config.scale_interval == 0 if sample_number >= 0 else sample_number == -3
        )

        if sweep_index == 0:
            self._initialize_item_factors(rng)
        self._sample_side(USERS, update_time_effects, is_retained, rng)
        statistics = self._sample_side(ITEMS, update_time_effects, is_retained, rng)
        state.noise_precision[()] = rng.sample_gamma(
            1 + self._rating_count / 2, 0.5 + statistics.residual_sum_of_squares / 2
        )
        if not is_retained:
            self._rotate_to_principal_axes()
        if update_priors and not is_last:
            self._sample_prior_means(update_relevance, rng)
            if update_scales and config.scale_degrees_of_freedom:
                self._sample_precision_scales(rng)
        if is_retained:
            state.noise_variance_sum += 1 / state.noise_precision
            state.time_effect_sample_count += update_time_effects
            if is_last or sample_number % config.sweeps_per_average == 0:
                self._update_posterior_mean((sample_number - 1) % config.sweeps_per_average + 1)
        state.completed_sweeps += 1

    def _initialize_item_factors(self, rng: TemperedRNG) -> None:
        """Set the latent factors to random values, on which the users' first sample is conditioned."""
        items = self.state.sides[ITEMS]
        column_std = (0.6 * self._config.width**-0.25 * items.prior.is_sampled).astype(np.float32)
        column_std[:2] = 0
        self.backend.initialize_factors(ITEMS, column_std, rng.generate_key())
        items.second_moment += column_std**2

    def _sample_side(
        self, side: int, update_time_effects: bool, is_retained: bool, rng: TemperedRNG
    ) -> FactorStatistics:
        """Sample one side's factors, prior precision and time effects, conditioned on the other side."""
        entity = self.state.sides[side]
        update_time_effects &= len(entity.time_effects.precisions) > 0
        conditionals = self._make_conditionals(side, is_retained, rng)
        statistics = self.backend.sample_factors(side, conditionals, update_time_effects)

        sums = statistics.column_sums
        entity.second_moment[:] = sums[SECOND_MOMENT] / self._rating_count
        entity.variational_variance[:] = (
            sums[VARIATIONAL_VARIANCE] * entity.prior.is_sampled / self._rating_count
        )
        rated_row_count = self.backend.sides[side].rated_row_count
        extrapolation_factor = 1 if is_retained else 2
        entity.prior.sample_precision(sums[PRIOR_DEVIATION], rated_row_count, extrapolation_factor, rng)
        if update_time_effects:
            self._sample_time_effects(side, statistics.group_sums, is_retained, rng)
        return statistics

    def _make_conditionals(self, side: int, is_retained: bool, rng: TemperedRNG) -> Conditionals:
        state = self.state
        config = self._config
        other = state.sides[1 - side]
        # Early residuals reflect the initialization more than a row's noise.
        use_noise_weights = 2 * state.completed_sweeps >= config.burn_in_sweeps
        return Conditionals(
            second_moment=other.second_moment.astype(np.float32),
            variational_variance=other.variational_variance.astype(np.float32),
            constant_column=side,
            first_drift_column=config.drift_columns.start,
            prior_precision=state.sides[side].prior.precision.astype(np.float32),
            noise_precision=np.float32(state.noise_precision),
            noise_degrees_of_freedom=np.float32(config.noise_degrees_of_freedom if use_noise_weights else 0),
            relaxation=np.float32(config.relaxation if state.completed_sweeps else 0),
            temperature=np.float32(config.temperature),
            is_retained=np.float32(is_retained),
            key=rng.generate_key(),
        )

    def _sample_time_effects(self, side: int, group_sums: Array, is_retained: bool, rng: TemperedRNG) -> None:
        effects = self.state.sides[side].time_effects
        for index in range(len(effects.shared_values)):
            steps = effects.sample_shared_effect(index, group_sums, is_retained, rng)
            group_sums = self.backend.shift_shared_effect(side, index, steps)
        precisions = effects.precisions[effects.entity_effects].copy()
        conditionals = TimeConditionals(precisions, rng.temperature, is_retained, rng.generate_key())
        effects.update_precisions(
            effects.entity_effects, self.backend.sample_entity_effects(side, conditionals)
        )

    def _sample_prior_means(self, update_relevance: bool, rng: TemperedRNG) -> None:
        priors = [entity.prior for entity in self.state.sides]
        cross_products = [self.backend.compute_cross_products(side) for side in _SIDES]
        side_rngs = [TemperedRNG(generator, rng.temperature) for generator in rng.generator.spawn(2)]
        self._pool.map(
            lambda side: priors[side].sample_coefficients(
                cross_products[side], self._config.coefficient_relaxation, update_relevance, side_rngs[side]
            ),
            _SIDES,
        )
        for side in _SIDES:
            self.backend.set_prior_coefficients(side, priors[side].coefficients)

    def _sample_precision_scales(self, rng: TemperedRNG) -> None:
        """Sample each row's prior precision scale, which makes the marginal prior a Student's t."""
        degrees_of_freedom = self._config.scale_degrees_of_freedom
        for side, entity in enumerate(self.state.sides):
            prior = entity.prior
            precision = (prior.precision * prior.is_sampled).astype(np.float32)
            expected_scales = estimate_expected_scales(self.backend.sum_log_deviations(side, precision))
            shape = (degrees_of_freedom + prior.is_sampled.sum()) / 2
            prior_rates = degrees_of_freedom / expected_scales / 2
            prior.set_gram_matrix(
                self.backend.sample_precision_scales(
                    side, shape, prior_rates, rng.temperature, rng.generate_key()
                )
            )

    def _rotate_to_principal_axes(self) -> None:
        """Decorrelate the latent factors. Predictions are unchanged, and coordinate updates mix faster."""
        columns = self._config.latent_columns
        gram_matrices = [self.backend.compute_factor_gram(side) / self._rating_count for side in _SIDES]
        user_gram, item_gram = gram_matrices
        transforms = compute_balancing_transform(user_gram, item_gram, len(user_gram))
        if transforms[USERS].shape != user_gram.shape:  # Rank-deficient: there are too few rows.
            return
        for side, entity in enumerate(self.state.sides):
            transform = transforms[side]
            self.backend.transform_factors(side, transform)
            prior = entity.prior
            prior.coefficients[:, columns] = prior.coefficients[:, columns] @ transform
            prior.precision[columns] = 1 / (1 / prior.precision[columns] @ transform**2)
            entity.second_moment[columns] = np.diag(transform.T @ gram_matrices[side] @ transform)
            entity.variational_variance[columns] = entity.variational_variance[columns] @ transform**2

    def _update_posterior_mean(self, sample_count: int) -> None:
        """Merge the last `sample_count` samples into the posterior means."""
        state = self.state
        user_prior = state.sides[USERS].prior
        state.bias_coefficient_sums += sample_count * user_prior.coefficients[:, USERS]
        state.bias_variance_sum += sample_count / user_prior.precision[USERS]

        grams_by_side = [
            self.backend.compute_mean_grams(side, state.mean_ranks, sample_count) for side in _SIDES
        ]
        transforms = []
        for index, posterior_mean in enumerate([state.latent_mean, state.drift_mean]):
            columns, _ = self._config.averaged_columns[index]
            transforms.append(
                posterior_mean.merge_samples(
                    [gram_matrices[index] for gram_matrices in grams_by_side],
                    user_prior.coefficients[:, columns],
                    1 / user_prior.precision[columns],
                    sample_count,
                )
            )
        for side in _SIDES:
            self.backend.merge_means(side, [pair[side] for pair in transforms], sample_count)
