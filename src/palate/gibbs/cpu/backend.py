"""The `GibbsBackend` for CPUs: each method is an operation on row blocks, which threads or Ray run."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from palate.gibbs.backend import (
    Conditionals,
    FactorStatistics,
    RowPosterior,
    RowSample,
    SideSummary,
    TimeConditionals,
    TimePosterior,
)
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.cpu.block import Block
from palate.gibbs.cpu.executor import ShardExecutor
from palate.gibbs.cpu.shard import Operation, TableName
from palate.gibbs.cpu.summation import compute_total
from palate.utils.arrays import Array, FloatArray


class CPUBackend:
    """An operation without a result is deferred, and runs in the same task as the side's next operation.

    That saves a round trip, and the block is still in the CPU cache.
    """

    def __init__(self, executor: ShardExecutor, sides: list[SideSummary], config: SamplerConfig) -> None:
        self.sides = sides
        self._executor = executor
        self._config = config
        self._deferred_operations: list[list[Operation]] = [[], []]
        self._modified_tables: list[set[TableName]] = [set(), set()]

    def reset(self) -> None:
        self._executor.create_shards(self.sides, self._config)
        self._deferred_operations = [[], []]
        self._modified_tables = [{"bins"} if summary.bin_count else set() for summary in self.sides]

    def initialize_embedding(self, side: int, key: np.uint64) -> None:
        self._defer_operation(side, Block.initialize_embedding, key)

    def multiply_embedding(self, side: int, input_exponent: float, output_exponent: float) -> None:
        self._map_blocks(1 - side, Block.pack_embedding, input_exponent)
        self._modified_tables[1 - side].add("packed_embedding")
        self._exchange_tables(1 - side)
        self._map_blocks(side, Block.multiply_embedding, output_exponent)

    def compute_embedding_gram(self, side: int) -> Array:
        return self._sum_blocks(side, Block.compute_embedding_gram)[0]

    def transform_embedding(self, side: int, transform: Array) -> None:
        self._defer_operation(side, Block.transform_embedding, transform.astype(np.float32))

    def store_implicit_factors(self, side: int, count_exponent: float, transform: Array) -> None:
        self._defer_operation(
            side, Block.store_implicit_factors, count_exponent, transform.astype(np.float32)
        )

    def build_features(self, side: int) -> Array:
        self._executor.release_embedding_tables()
        return self._sum_blocks(side, Block.build_features)[0]

    def initialize_factors(self, side: int, column_std: FloatArray, key: np.uint64) -> None:
        self._map_blocks(side, Block.initialize_factors, column_std, key)
        self._modified_tables[side].add("packed_factors")

    def sample_factors(
        self, side: int, conditionals: Conditionals, precedes_time_effects: bool
    ) -> FactorStatistics:
        if any(
            operation.method is Block.transform_factors for operation in self._deferred_operations[1 - side]
        ):
            self._executor.map_blocks(1 - side, self._take_deferred_operations(1 - side))
        self._exchange_tables(1 - side)
        self._modified_tables[side].add("packed_factors")
        return FactorStatistics(
            *self._sum_blocks(side, Block.sample_factors, conditionals, precedes_time_effects)
        )

    def shift_shared_effect(self, side: int, effect_index: int, steps: FloatArray) -> Array:
        if effect_index + 1 < len(self.sides[side].shared_group_counts):
            return self._sum_blocks(side, Block.shift_shared_effect, effect_index, steps)[0]
        self._defer_operation(side, Block.shift_shared_effect, effect_index, steps)
        return np.zeros((0, 2))

    def sample_entity_effects(self, side: int, conditionals: TimeConditionals) -> Array:
        self._modified_tables[side].add("total_effects")
        return self._sum_blocks(side, Block.sample_entity_effects, conditionals)[0]

    def compute_factor_gram(self, side: int) -> Array:
        return self._sum_blocks(side, Block.compute_factor_gram)[0]

    def transform_factors(self, side: int, transform: Array) -> None:
        self._modified_tables[side].add("packed_factors")
        self._defer_operation(side, Block.transform_factors, transform.astype(np.float32))

    def compute_cross_products(self, side: int) -> Array:
        return self._sum_blocks(side, Block.compute_cross_products)[0]

    def set_prior_coefficients(self, side: int, coefficients: Array) -> None:
        self._defer_operation(side, Block.set_prior_coefficients, coefficients.astype(np.float32))

    def sum_log_deviations(self, side: int, precision: FloatArray) -> Array:
        return self._sum_blocks(side, Block.sum_log_deviations, precision)[0]

    def sample_precision_scales(
        self, side: int, shape: float, prior_rates: Array, temperature: float, key: np.uint64
    ) -> Array:
        return self._sum_blocks(side, Block.sample_precision_scales, shape, prior_rates, temperature, key)[0]

    def compute_mean_grams(self, side: int, ranks: list[int], sample_count: int) -> tuple[Array, ...]:
        total_weight, *gram_matrices = self._sum_blocks(side, Block.compute_mean_grams, ranks, sample_count)
        return tuple(gram_matrix / total_weight for gram_matrix in gram_matrices)

    def merge_means(self, side: int, transforms: list[Array], sample_count: int) -> None:
        transforms = [transform.astype(np.float32) for transform in transforms]
        self._defer_operation(side, Block.merge_means, transforms, sample_count)

    def get_state(self) -> dict[str, Array]:
        tensors = {}
        for side in (USERS, ITEMS):
            for block_tensors in self._map_blocks(side, Block.get_state):
                tensors.update(block_tensors)
        return tensors

    def set_state(self, tensors: dict[str, Array]) -> None:
        self._executor.set_state(tensors)
        for names in self._modified_tables:
            names.update(("packed_factors", "total_effects"))

    def get_sample(self, side: int) -> RowSample:
        samples = self._map_blocks(side, Block.get_sample)
        factors, noise_weights, sums_of_squares = _concatenate_fields(sample[:3] for sample in samples)
        effect_values = _concatenate_fields(sample.entity_effect_values for sample in samples)
        return RowSample(factors, noise_weights, sums_of_squares, effect_values)

    def get_entity_effect_keys(self, side: int) -> list[Array]:
        return _concatenate_fields(self._map_blocks(side, Block.get_entity_effect_keys))

    def finalize_rows(self, side: int, ranks: list[int]) -> RowPosterior:
        return RowPosterior(*_concatenate_fields(self._map_blocks(side, Block.finalize_rows, ranks)))

    def finalize_time_effects(
        self, side: int, shared_values: list[FloatArray], sample_count: int, min_rms: float
    ) -> TimePosterior:
        rating_count = self.sides[side].rating_count
        (sums_of_squares,) = self._sum_blocks(side, Block.sum_squared_effects, shared_values, sample_count)
        is_significant = sums_of_squares / rating_count > min_rms**2
        results = self._map_blocks(
            side, Block.finalize_time_effects, shared_values, sample_count, is_significant
        )
        values, row_means, deviations = zip(*results, strict=True)
        return TimePosterior(
            is_significant,
            _concatenate_fields(values),
            np.concatenate(row_means),
            sum(deviations) / rating_count,
        )

    def _defer_operation(self, side: int, method: Callable[..., Any], *arguments: Any) -> None:
        self._deferred_operations[side].append(Operation(method, arguments))

    def _take_deferred_operations(self, side: int) -> list[Operation]:
        operations = self._deferred_operations[side]
        self._deferred_operations[side] = []
        return operations

    def _map_blocks(self, side: int, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        self._defer_operation(side, method, *arguments)
        return self._executor.map_blocks(side, self._take_deferred_operations(side))

    def _sum_blocks(self, side: int, method: Callable[..., Any], *arguments: Any) -> tuple[Array, ...]:
        self._defer_operation(side, method, *arguments)
        return compute_total(self._executor.sum_blocks(side, self._take_deferred_operations(side)))

    def _exchange_tables(self, side: int) -> None:
        if self._modified_tables[side]:
            self._executor.exchange_tables(side, sorted(self._modified_tables[side]))
            self._modified_tables[side].clear()


def _concatenate_fields(records: Iterable[Iterable[Array]]) -> list[Array]:
    return [np.concatenate(field) for field in zip(*records, strict=True)]
