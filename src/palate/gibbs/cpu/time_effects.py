"""The time effects of one block: a random intercept per group of time bins.

A per-entity effect's groups each belong to one row, so the block samples it. A shared effect's groups span
blocks, so the block only sums for it, and applies its steps.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from palate.gibbs.backend import TimeConditionals
from palate.gibbs.cpu.factor_kernels import fill_normal
from palate.gibbs.cpu.partition import TAIL_PADDING, RatingBlock
from palate.gibbs.time_effects import sample_group_values
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.simd import LANES, load, prefetch, splat, store, unpack_high, unpack_low

# Columns of a side's uint16 bin table: two bfloat16 values, and then the row as an int32. One memory access
# fetches all three, so a rating stores only the other side's bin. A wider table would leave the CPU cache.
_DRIFT_COVARIATE = 0
TOTAL_EFFECT = 1
BIN_TABLE_WIDTH = 4
# Columns of the same table, viewed as 32-bit words.
_PACKED_VALUES = 0
_ROW_INDEX = 1
_WORDS_PER_BIN = 2

_PREFETCH_DISTANCE = 48  # Ratings.


class TimeDesign(NamedTuple):
    """The constant inputs of one block's time effects. Indices are relative to the block."""

    first_bin: int  # Among the side's bins.
    bin_indptr: IndexArray  # Offsets into the block's ratings.
    bin_rows: IndexArray
    drift_covariates: FloatArray  # Per bin; 0 for items.
    shared_groups: IndexArray  # (shared_effect_count, bin_count)
    entity_groups: IndexArray  # (entity_effect_count, bin_count), relative to the effect's first group.
    entity_offsets: Array  # (entity_effect_count + 1,): of each effect's groups in `entity_keys`.
    entity_keys: Array


class BlockTimeEffects:
    def __init__(
        self,
        design: TimeDesign,
        rows: slice,
        shared_group_counts: tuple[int, ...],
        bin_table: Array,
        other_bin_table: Array,
    ) -> None:
        self._design = design
        self._row_count = rows.stop - rows.start
        self._shared_group_counts = shared_group_counts
        self._other_table = other_bin_table.view(np.int32)
        bin_count = len(design.bin_rows)
        self._table = bin_table[design.first_bin :][:bin_count]
        self._table[:, _DRIFT_COVARIATE] = _round_to_bfloat16(design.drift_covariates)
        self._table.view(np.int32)[:, _ROW_INDEX] = design.bin_rows + rows.start
        self._totals = np.zeros(bin_count, np.float32)  # The sum of the effects on each bin.
        self._values = np.zeros(len(design.entity_keys), np.float32)
        self._value_sums = np.zeros_like(self._values)  # Conditional means, over the retained samples.
        self._bin_sums = np.zeros((bin_count, 2), np.float32)  # Of precision * residual, and of precision.

    def get_state(self) -> dict[str, Array]:
        return {
            "totals": self._totals,
            "packed_totals": self._table[:, TOTAL_EFFECT],
            "values": self._values,
            "value_sums": self._value_sums,
        }

    def get_keys(self) -> list[Array]:
        return self._split_by_effect(self._design.entity_keys)

    def get_values(self) -> list[FloatArray]:
        return self._split_by_effect(self._values)

    def find_other_rows(self, block: RatingBlock) -> IndexArray:
        """Return the other side's row for each entry of `block`."""
        rows, packed_values = (np.empty(len(block.indices), np.int32) for _ in range(2))
        _gather_bins(block.indices, self._other_table, rows, packed_values)
        return rows

    def subtract_effects(
        self,
        block: RatingBlock,
        other_rows: IndexArray,
        targets: FloatArray,
        drift_covariates: FloatArray,
        scratch: FloatArray,
    ) -> None:
        """Write each rating's other-side row, its value minus the time effects, and its drift covariate."""
        _gather_bins(block.indices, self._other_table, other_rows, scratch.view(np.int32))
        own_values = self._table.view(np.float32)
        _subtract_effects(
            block.values, self._design.bin_indptr, own_values, scratch, targets, drift_covariates
        )
        targets[-TAIL_PADDING:] = drift_covariates[-TAIL_PADDING:] = 0

    def sum_residuals(
        self, residuals: FloatArray, weights: FloatArray, row_weights: FloatArray, noise_precision: np.float32
    ) -> None:
        """`residuals` are multiplied by `weights`, which are the other side's noise weights."""
        design = self._design
        _sum_by_bin(
            design.bin_indptr,
            design.bin_rows,
            residuals,
            weights,
            row_weights,
            noise_precision,
            self._bin_sums,
        )

    def sum_shared_effect(self, effect_index: int) -> FloatArray:
        """Return shape (group_count, 2), which is empty after the last shared effect."""
        if effect_index == len(self._shared_group_counts):
            return np.zeros((0, 2), np.float32)
        group_sums = np.zeros((self._shared_group_counts[effect_index], 2), np.float32)
        _sum_by_group(self._design.shared_groups[effect_index], self._bin_sums, group_sums)
        return group_sums

    def shift_shared_effect(self, effect_index: int, steps: FloatArray) -> None:
        _apply_steps(self._design.shared_groups[effect_index], steps, self._bin_sums, self._totals)

    def sample_entity_effects(self, conditionals: TimeConditionals) -> Array:
        """Follows the shared effects' steps, and publishes the new totals in the bin table."""
        design = self._design
        steps = np.empty_like(self._values)
        fill_normal(conditionals.key, design.first_bin, steps)
        statistics = np.zeros((len(design.entity_groups), 3))
        _sample_entity_effects(
            design.entity_groups,
            design.entity_offsets,
            conditionals,
            self._bin_sums,
            self._totals,
            self._values,
            self._value_sums,
            steps,
            np.zeros((len(steps), 2), np.float32),
            statistics,
        )
        self._table[:, TOTAL_EFFECT] = _round_to_bfloat16(self._totals)
        return statistics

    def sum_squared_effects(self, shared_values: list[FloatArray], sample_count: int) -> Array:
        """Return each effect's sum of squared posterior means over the ratings, the shared effects first."""
        bin_sizes = np.diff(self._design.bin_indptr).astype(np.float32)
        effects = self._get_posterior_means(shared_values, sample_count)
        return np.array([np.square(values).take(groups) @ bin_sizes for groups, values in effects], float)

    def finalize_effects(
        self, shared_values: list[FloatArray], sample_count: int, is_significant: Array
    ) -> tuple[list[FloatArray], FloatArray, float]:
        """Return this block's part of the last three fields of `TimePosterior`; the last as a sum."""
        design = self._design
        bin_sizes = np.diff(design.bin_indptr).astype(np.float32)
        effects = self._get_posterior_means(shared_values, sample_count)
        bin_totals = np.zeros(len(bin_sizes), np.float32)
        for index in np.flatnonzero(is_significant):
            groups, values = effects[index]
            bin_totals += values.take(groups)
        row_means = compute_row_means(design.bin_rows, bin_sizes, bin_totals, self._row_count)
        sample = self._totals
        sample_means = compute_row_means(design.bin_rows, bin_sizes, sample, self._row_count)
        sum_of_squares = float(np.square(sample - sample_means.take(design.bin_rows)) @ bin_sizes)
        return [values for _, values in effects[len(shared_values) :]], row_means, sum_of_squares

    def _get_posterior_means(
        self, shared_values: list[FloatArray], sample_count: int
    ) -> list[tuple[IndexArray, FloatArray]]:
        """Return each effect's group per bin, and its value per group."""
        entity_values = self._split_by_effect(self._value_sums / np.float32(sample_count))
        groups = [*self._design.shared_groups, *self._design.entity_groups]
        return list(zip(groups, [*shared_values, *entity_values], strict=True))

    def _split_by_effect(self, values: Array) -> list[Array]:
        return [values[start:stop] for start, stop in pairwise(self._design.entity_offsets)]


def compute_row_means(
    bin_rows: IndexArray, bin_sizes: FloatArray, bin_values: Array, row_count: int
) -> FloatArray:
    """Average a per-bin value over each row's ratings."""
    sums = np.bincount(bin_rows, bin_values * bin_sizes, row_count)
    counts = np.bincount(bin_rows, bin_sizes, row_count)
    return (sums / np.maximum(counts, 1)).astype(np.float32)


def _round_to_bfloat16(values: FloatArray) -> Array:
    return (values.view(np.uint32) + 0x8000) >> 16


@kernel
def _gather_bins(bins: IndexArray, table: IndexArray, rows: IndexArray, packed_values: IndexArray) -> None:
    """This loop waits for memory, so it does nothing else."""
    for index in range(bins.size):
        upcoming_bin = bins[np.uint64(min(index + _PREFETCH_DISTANCE, bins.size - 1))]
        prefetch(table, _WORDS_PER_BIN * upcoming_bin)
        bin_index = np.uint32(bins[index])
        rows[index] = table[bin_index, _ROW_INDEX]
        packed_values[index] = table[bin_index, _PACKED_VALUES]


@kernel
def _subtract_effects(
    values: FloatArray,
    bin_indptr: IndexArray,
    table: FloatArray,
    other_packed_values: FloatArray,
    targets: FloatArray,
    drift_covariates: FloatArray,
) -> None:
    """A vector may run past the end of its bin. The next bin overwrites those entries."""
    for bin_index in range(bin_indptr.size - 1):
        own = splat(table[bin_index, _PACKED_VALUES])
        for index in range(bin_indptr[bin_index], bin_indptr[bin_index + 1], LANES):
            other = load(other_packed_values, index)
            store(targets, index, load(values, index) - unpack_high(own) - unpack_high(other))
            store(drift_covariates, index, unpack_low(own) + unpack_low(other))


@kernel
def _sum_by_bin(
    bin_indptr: IndexArray,
    bin_rows: IndexArray,
    residuals: FloatArray,
    weights: FloatArray,
    row_weights: FloatArray,
    noise_precision: np.float32,
    bin_sums: FloatArray,
) -> None:
    for bin_index in range(len(bin_sums)):
        residual_sum = weight_sum = np.float32(0)
        for index in range(bin_indptr[bin_index], bin_indptr[bin_index + 1]):
            residual_sum += residuals[np.uint64(index)]
            weight_sum += weights[np.uint64(index)]
        precision = noise_precision * row_weights[np.uint32(bin_rows[bin_index])]
        bin_sums[bin_index, 0] = precision * residual_sum
        bin_sums[bin_index, 1] = precision * weight_sum


@kernel
def _sum_by_group(bin_groups: IndexArray, bin_sums: FloatArray, group_sums: FloatArray) -> None:
    for bin_index in range(bin_groups.size):
        group = np.uint32(bin_groups[bin_index])
        group_sums[group, 0] += bin_sums[bin_index, 0]
        group_sums[group, 1] += bin_sums[bin_index, 1]


@kernel
def _apply_steps(bin_groups: IndexArray, steps: FloatArray, bin_sums: FloatArray, totals: FloatArray) -> None:
    for bin_index in range(bin_groups.size):
        step = steps[np.uint32(bin_groups[bin_index])]
        bin_sums[bin_index, 0] -= bin_sums[bin_index, 1] * step
        totals[bin_index] += step


@kernel
def _sample_entity_effects(
    entity_groups: IndexArray,
    offsets: Array,
    conditionals: TimeConditionals,
    bin_sums: FloatArray,
    totals: FloatArray,
    values: FloatArray,
    value_sums: FloatArray,
    steps: FloatArray,
    group_sums: FloatArray,
    statistics: Array,
) -> None:
    """Fill `statistics` for `GibbsBackend.sample_entity_effects`.

    On entry, `steps` is standard normal and `group_sums` is zero.
    """
    for effect in range(len(entity_groups)):
        groups = slice(offsets[effect], offsets[effect + 1])
        _sum_by_group(entity_groups[effect], bin_sums, group_sums[groups])
        sample_group_values(
            group_sums[groups],
            np.float32(conditionals.prior_precisions[effect]),
            np.float32(conditionals.temperature),
            np.float32(conditionals.is_retained),
            values[groups],
            value_sums[groups],
            steps[groups],
            statistics[effect],
        )
        _apply_steps(entity_groups[effect], steps[groups], bin_sums, totals)
