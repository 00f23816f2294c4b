"""The state of one block of rows, and the block's part of each `GibbsBackend` method."""

from typing import NamedTuple

import numpy as np

from palate.gibbs.backend import (
    COUNT_BUCKET_COUNT,
    LOG_COUNT_SCALE,
    Conditionals,
    RowPosterior,
    RowSample,
    SideSummary,
    TimeConditionals,
)
from palate.gibbs.config import SamplerConfig
from palate.gibbs.cpu.factor_kernels import fill_normal, make_row_batches, pack_rows
from palate.gibbs.cpu.interaction_product import multiply_interactions
from palate.gibbs.cpu.partition import RatingBlock
from palate.gibbs.cpu.row_sampling import sample_block
from palate.gibbs.cpu.row_state import RowState
from palate.gibbs.cpu.time_effects import BlockTimeEffects, TimeDesign
from palate.gibbs.priors import TemperedRNG
from palate.utils.arrays import Array, FloatArray, IndexArray, allocate_aligned
from palate.utils.tensor_file import add_prefix

_MEAN_WEIGHT_OFFSET = 20  # A row's weight in the posterior mean's SVD is sqrt(rating count + this).
_NO_GROUP_SUMS = np.zeros((0, 2), np.float32)


class BlockInput(NamedTuple):
    ratings: RatingBlock
    side_features: FloatArray
    time_design: TimeDesign | None = None


class SideTables(NamedTuple):
    """The arrays of one side that the other side's blocks read. Each block writes its own part."""

    packed_factors: Array  # Ends with a row of zeros.
    packed_embedding: Array
    bins: Array


class Block:
    def __init__(
        self,
        side: int,
        data: BlockInput,
        summary: SideSummary,
        config: SamplerConfig,
        tables: list[SideTables],
    ) -> None:
        self.side = side
        self.data = data
        self._summary = summary
        self._config = config
        self._tables = tables
        self._row_slice = data.ratings.rows
        counts = np.diff(data.ratings.indptr)
        row_count = len(counts)
        self._batches = make_row_batches(counts)
        self._counts = counts.astype(np.float32)
        self._is_rated = counts > 0
        self._count_buckets = np.log2(1 + counts).astype(np.uint8)
        shape = row_count, config.width
        self._rows = RowState(
            factors=allocate_aligned(shape),
            prior_mean=allocate_aligned(shape),
            prior_precision_scales=np.ones(row_count, np.float32),
            noise_weights=np.ones(row_count, np.float32),
            residual_sum_of_squares=np.zeros(row_count, np.float32),
            posterior_variance=np.zeros(row_count, np.float32),
            factor_sums=allocate_aligned(shape),
            packed_factors=tables[side].packed_factors[self._row_slice],
        )
        constant_column = 1 - side
        self._rows.factors[:, constant_column] = 1
        self._rows.prior_mean[:, constant_column] = 1
        self._embedding = self._implicit_factors = self._features = np.zeros((row_count, 0), np.float32)
        self._other_rows: IndexArray | None = None  # Per rating, until the embedding is complete.
        self._deviations = np.zeros(row_count, np.float32)
        self._means = [np.zeros((row_count, max_rank), np.float32) for _, max_rank in config.averaged_columns]
        self._bias_sums = np.zeros(row_count, np.float32)
        self._squared_residual_sums = np.zeros(row_count, np.float32)
        self._posterior_variance_sums = np.zeros(row_count, np.float32)
        self._time_effects = None
        if data.time_design is not None:
            self._time_effects = BlockTimeEffects(
                data.time_design,
                self._row_slice,
                summary.shared_group_counts,
                tables[side].bins,
                tables[1 - side].bins,
            )

    def initialize_embedding(self, key: np.uint64) -> None:
        self._embedding = np.empty((len(self._counts), self._config.embedding_size), np.float32)
        fill_normal(key, self._row_slice.start, self._embedding.reshape(-1))

    def pack_embedding(self, count_exponent: float) -> None:
        packed = self._tables[self.side].packed_embedding[self._row_slice]
        pack_rows(self._embedding, self._compute_count_powers(count_exponent), packed)

    def multiply_embedding(self, count_exponent: float) -> None:
        ratings = self.data.ratings
        if self._other_rows is None:
            time_effects = self._time_effects
            self._other_rows = time_effects.find_other_rows(ratings) if time_effects else ratings.indices
        packed = self._tables[1 - self.side].packed_embedding
        scales = self._compute_count_powers(count_exponent)
        self._embedding = multiply_interactions(ratings.indptr, self._other_rows, packed, scales)

    def compute_embedding_gram(self) -> tuple[Array]:
        return (self._embedding.T @ self._embedding,)

    def transform_embedding(self, transform: FloatArray) -> None:
        self._embedding = self._embedding @ transform

    def store_implicit_factors(self, count_exponent: float, transform: FloatArray) -> None:
        self._implicit_factors = self._embedding @ transform
        self._implicit_factors *= self._compute_count_powers(count_exponent)[:, None]

    def build_features(self) -> tuple[Array]:
        columns: list[Array] = [np.ones_like(self._counts)]
        if self._config.embedding_size:
            log_counts = np.log(np.maximum(self._counts, 1)) - self._summary.mean_log_count
            columns += [LOG_COUNT_SCALE * log_counts, self._embedding]
        self._features = np.column_stack([*columns, self.data.side_features])
        self._embedding = np.zeros((0, 0), np.float32)
        self._other_rows = None
        return (_compute_gram_matrix(self._features, self._get_prior_weights()),)

    def initialize_factors(self, column_std: FloatArray, key: np.uint64) -> None:
        factors = self._rows.factors
        fill_normal(key, self._row_slice.start, factors.reshape(-1))
        factors *= column_std
        factors += self._rows.prior_mean
        self.pack_factors()

    def pack_factors(self) -> None:
        pack_rows(self._rows.factors, np.sqrt(self._rows.noise_weights), self._rows.packed_factors)

    def sample_factors(self, conditionals: Conditionals, precedes_time_effects: bool) -> tuple[Array, ...]:
        rows = self._rows
        column_sums = sample_block(
            self.data.ratings,
            self._batches,
            rows,
            self._tables[1 - self.side].packed_factors,
            conditionals,
            self._time_effects,
            precedes_time_effects,
        )
        if conditionals.is_retained:
            self._squared_residual_sums += rows.residual_sum_of_squares
            self._posterior_variance_sums += rows.posterior_variance
        group_sums = (
            self._get_time_effects().sum_shared_effect(0) if precedes_time_effects else _NO_GROUP_SUMS
        )
        return column_sums, rows.noise_weights @ rows.residual_sum_of_squares, group_sums

    def shift_shared_effect(self, effect_index: int, steps: FloatArray) -> tuple[Array]:
        time_effects = self._get_time_effects()
        time_effects.shift_shared_effect(effect_index, steps)
        return (time_effects.sum_shared_effect(effect_index + 1),)

    def sample_entity_effects(self, conditionals: TimeConditionals) -> tuple[Array]:
        return (self._get_time_effects().sample_entity_effects(conditionals),)

    def compute_factor_gram(self) -> tuple[Array]:
        return (_compute_gram_matrix(self._rows.factors[:, self._config.latent_columns], self._counts),)

    def transform_factors(self, transform: FloatArray) -> None:
        factors = self._rows.factors[:, self._config.latent_columns]
        factors[:] = factors @ transform
        self.pack_factors()

    def compute_cross_products(self) -> tuple[Array]:
        return (self._features.T @ (self._rows.factors * self._get_prior_weights()[:, None]),)

    def set_prior_coefficients(self, coefficients: FloatArray) -> None:
        np.matmul(self._features, coefficients, out=self._rows.prior_mean)

    def sum_log_deviations(self, precision: FloatArray) -> tuple[Array]:
        differences = self._rows.factors - self._rows.prior_mean
        self._deviations = np.square(differences, out=differences) @ precision
        row_counts = np.bincount(self._count_buckets, minlength=COUNT_BUCKET_COUNT)
        log_sums = np.bincount(self._count_buckets, np.log(self._deviations + 1e-6), COUNT_BUCKET_COUNT)
        return (np.array([row_counts, log_sums]),)

    def sample_precision_scales(
        self, shape: float, prior_rates: Array, temperature: float, key: np.uint64
    ) -> tuple[Array]:
        rng = TemperedRNG(np.random.default_rng([int(key), self._row_slice.start]), temperature)
        rates = prior_rates[self._count_buckets] + self._deviations / 2
        self._rows.prior_precision_scales[:] = rng.sample_gamma(shape, rates)
        return (_compute_gram_matrix(self._features, self._get_prior_weights()),)

    def compute_mean_grams(self, ranks: list[int], sample_count: int) -> tuple[Array, ...]:
        """Return the total weight, and then the Gram matrices."""
        weights = np.sqrt(self._counts + _MEAN_WEIGHT_OFFSET)
        matrices = [self._stack_means(index, rank, sample_count) for index, rank in enumerate(ranks)]
        return weights.sum(dtype=float), *(_compute_gram_matrix(matrix, weights) for matrix in matrices)

    def merge_means(self, transforms: list[FloatArray], sample_count: int) -> None:
        for index, transform in enumerate(transforms):
            columns, _ = self._config.averaged_columns[index]
            stacked_rank, new_rank = transform.shape
            old_rank = stacked_rank - (columns.stop - columns.start)
            self._means[index][:, :new_rank] = self._stack_means(index, old_rank, sample_count) @ transform
        self._bias_sums += self._rows.factor_sums[:, self.side]
        self._rows.factor_sums[:] = 0

    def get_state(self) -> dict[str, Array]:
        """Return the arrays without copying. Their keys start with the side and the block's first row."""
        tensors: dict[str, Array] = {
            "factors": self._rows.factors,
            "prior_mean": self._rows.prior_mean,
            "prior_precision_scales": self._rows.prior_precision_scales,
            "noise_weights": self._rows.noise_weights,
            "factor_sums": self._rows.factor_sums,
            "packed_factors": self._rows.packed_factors,
            "latent_mean": self._means[0],
            "drift_mean": self._means[1],
            "bias_sums": self._bias_sums,
            "squared_residual_sums": self._squared_residual_sums,
            "posterior_variance_sums": self._posterior_variance_sums,
        }
        if self._time_effects:
            tensors |= add_prefix("time_effects", self._time_effects.get_state())
        return add_prefix(format_state_prefix(self.side, self._row_slice.start), tensors)

    def set_state(self, tensors: dict[str, Array]) -> None:
        for key, target in self.get_state().items():
            target[...] = tensors[key]

    def get_sample(self) -> RowSample:
        rows = self._rows
        effect_values = self._time_effects.get_values() if self._time_effects else []
        return RowSample(rows.factors, rows.noise_weights, rows.residual_sum_of_squares, effect_values)

    def get_entity_effect_keys(self) -> list[Array]:
        return self._get_time_effects().get_keys()

    def finalize_rows(self, ranks: list[int]) -> RowPosterior:
        latent_factors, drift_factors = (
            mean[:, :rank] for mean, rank in zip(self._means, ranks, strict=True)
        )
        return RowPosterior(
            latent_factors.astype(np.float16),
            drift_factors,
            self._bias_sums,
            self._squared_residual_sums,
            self._posterior_variance_sums,
            self._rows.prior_precision_scales,
            self._implicit_factors,
        )

    def sum_squared_effects(self, shared_values: list[FloatArray], sample_count: int) -> tuple[Array]:
        return (self._get_time_effects().sum_squared_effects(shared_values, sample_count),)

    def finalize_time_effects(
        self, shared_values: list[FloatArray], sample_count: int, is_significant: Array
    ) -> tuple[list[FloatArray], FloatArray, float]:
        return self._get_time_effects().finalize_effects(shared_values, sample_count, is_significant)

    def _get_time_effects(self) -> BlockTimeEffects:
        assert self._time_effects is not None
        return self._time_effects

    def _compute_count_powers(self, exponent: float) -> FloatArray:
        return np.maximum(self._counts, 1) ** np.float32(exponent)

    def _get_prior_weights(self) -> FloatArray:
        return self._rows.prior_precision_scales * self._is_rated

    def _stack_means(self, index: int, rank: int, sample_count: int) -> FloatArray:
        columns, _ = self._config.averaged_columns[index]
        return np.hstack([self._means[index][:, :rank], self._rows.factor_sums[:, columns] / sample_count])


def format_state_prefix(side: int, first_row: int) -> str:
    return f"{side}.{first_row}"


def _compute_gram_matrix(matrix: FloatArray, weights: FloatArray) -> FloatArray:
    scaled = matrix * np.sqrt(weights)[:, None]
    return scaled.T @ scaled  # NumPy halves the work when both operands are the same array.
