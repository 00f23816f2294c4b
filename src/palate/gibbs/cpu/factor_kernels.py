"""Coordinate-wise Gibbs sampling of each row's factors, as in libFM (Freudenthaler et al. 2011).

Rows are sampled in batches, with one row per SIMD lane (the sliced ELLPACK format), so a short row costs no
horizontal sums and no scalar steps. A long row is a batch of its own, with its ratings spread over the lanes.

The other side's factors form a batch's design matrix, which is gathered transposed into `scratch`: one line
per word (two bfloat16 columns), so that every loop runs over dense vectors. The last line holds the
residuals. Packed factors are premultiplied by the square root of their row's noise weight, so the loops need
no weights. Unused slots point at the packed table's last row, which is zero.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32, uint32, uint64

from palate.gibbs.backend import PRIOR_DEVIATION, SECOND_MOMENT, VARIATIONAL_VARIANCE, Conditionals
from palate.gibbs.cpu.row_state import RowState
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel, subroutine
from palate.utils.simd import (
    LANES,
    LOOKAHEAD,
    gather_tile,
    load,
    pack,
    prefetch,
    reduce_sum,
    splat,
    sqrt,
    store,
    unpack_high,
    unpack_low,
)

# Longer rows are sampled alone: their fixed costs are small, and a batch of them would leave the L2 cache.
MAX_BATCHED_ROW_LENGTH = 5120 // LANES

# Planes of `workspace`. Each holds one vector per column, with one lane per row of the batch.
_FACTORS = 0
_PRIOR_MEAN = 1
_NOISE = 2
_CONDITIONAL_MEAN = 3
_CONDITIONAL_VARIANCE = 4
_ROW_MAJOR = 5  # Holds one row per lane instead.
_LANE_VALUES = 6  # Holds the vectors below instead.
_COLUMN_SUMS = 7  # The first of three.
WORKSPACE_PLANE_COUNT = 10

# Vectors of `lane_values`.
_RATING_COUNT = 0
_NOISE_PRECISION = LANES
_PRIOR_SCALE = 2 * LANES
_SUM_OF_SQUARES = 3 * LANES
_OWN_VARIANCE = 4 * LANES
_SQRT_NOISE_WEIGHT = 5 * LANES
_TOTAL_WEIGHT = 6 * LANES

_FLOATS_PER_CACHE_LINE = 16


class RowBatches(NamedTuple):
    """The rated rows of one block, from the longest to the shortest."""

    lane_rows: IndexArray  # LANES per batch, and then LOOKAHEAD for prefetching. Spare lanes repeat a row.
    row_counts: IndexArray  # Per batch. A single row is spread over the lanes.
    max_slot_count: int  # The length of the longest line of a design matrix.


def make_row_batches(row_lengths: Array) -> RowBatches:
    rows = np.argsort(-row_lengths, kind="stable")[: np.count_nonzero(row_lengths)]
    long_row_count = int(np.count_nonzero(row_lengths > MAX_BATCHED_ROW_LENGTH))
    full_batch_count, remainder = divmod(len(rows) - long_row_count, LANES)
    row_counts = np.repeat([1, LANES, remainder], [long_row_count, full_batch_count, remainder > 0])
    padding = np.repeat(rows[-1:], LANES + LOOKAHEAD)
    lane_rows = np.concatenate([np.repeat(rows[:long_row_count], LANES), rows[long_row_count:], padding])
    max_slot_count = max(int(row_lengths.max()) + LANES, LANES * MAX_BATCHED_ROW_LENGTH)
    return RowBatches(lane_rows.astype(np.int32), row_counts.astype(np.int32), max_slot_count)


@cache
def make_index_vectors(width: int) -> IndexArray:
    """Return the rows 0, 1, 2, ... and 0, 0, 0, ..., with which `gather_tile` transposes and broadcasts."""
    identity = np.arange(width + LANES + LOOKAHEAD, dtype=np.int32)
    return np.stack([identity, np.zeros_like(identity)])


def compute_scratch_size(batches: RowBatches, width: int) -> int:
    """Count the design matrix, the residuals, and the slots' indices, targets and drift covariates."""
    return (width // 2 + 4) * ((batches.max_slot_count + LOOKAHEAD) // 16 * 16 + 48)


@kernel
def sample_rows(
    first_row: int,
    batches: RowBatches,
    indptr: Array,
    indices: IndexArray,
    targets: FloatArray,
    drift_covariates: FloatArray,
    state: RowState,
    other_packed_factors: FloatArray,
    conditionals: Conditionals,
    scratch: FloatArray,
    workspace: FloatArray,
    residuals: FloatArray,
    weights: FloatArray,
    index_vectors: IndexArray,
    column_sums: Array,
) -> None:
    """Sample the rows of the CSR matrix (`indptr`, `indices`, `targets`) into `state`.

    Unless they are empty, `residuals` and `weights` receive each rating's weighted residual and the other
    side's noise weight. `drift_covariates` is empty without timestamps. `other_packed_factors` is viewed as
    32-bit words, and `workspace` has shape (WORKSPACE_PLANE_COUNT, (width + LANES) * LANES).

    `index_vectors` is from `make_index_vectors`. `column_sums` receives `FactorStatistics.column_sums`.
    """
    lane_rows, row_counts, _ = batches
    width = state.factors.shape[1]
    word_count = width // 2
    plane_size = workspace.shape[1]
    line_size = scratch.size // (word_count + 4)
    slot_indices = scratch[-3 * line_size : -2 * line_size].view(np.int32)
    slot_targets = scratch[-2 * line_size : -line_size]
    slot_covariates = scratch[-line_size:]
    lane_values = workspace[_LANE_VALUES]
    identity = index_vectors[0]
    zeros = index_vectors[1]
    row_noise = workspace[_ROW_MAJOR].reshape(LANES, width + LANES)
    workspace[_LANE_VALUES:] = 0
    for batch in range(row_counts.size):
        first_lane = batch * LANES
        row_count = row_counts[batch]
        slot_count = _fill_slots(
            lane_rows,
            first_lane,
            row_count,
            indptr,
            indices,
            targets,
            drift_covariates,
            other_packed_factors,
            slot_indices,
            slot_targets,
            slot_covariates,
        )
        for lane in range(LANES):
            row = lane_rows[first_lane + lane]
            lane_values[_RATING_COUNT + lane] = indptr[row + 1] - indptr[row]
            lane_values[_NOISE_PRECISION + lane] = conditionals.noise_precision * state.noise_weights[row]
            lane_values[_PRIOR_SCALE + lane] = state.prior_precision_scales[row]
            if lane < row_count:
                fill_normal(conditionals.key, first_row + row, row_noise[lane])
            else:
                row_noise[lane] = 0
        noise_rows = zeros if row_count == 1 else identity
        for k in range(0, width, LANES):
            offset = _FACTORS * plane_size + k * LANES
            gather_tile(state.factors, width, k, lane_rows, first_lane, workspace, offset, LANES)
            offset = _PRIOR_MEAN * plane_size + k * LANES
            gather_tile(state.prior_mean, width, k, lane_rows, first_lane, workspace, offset, LANES)
            offset = _NOISE * plane_size + k * LANES
            gather_tile(row_noise, width + LANES, k, noise_rows, 0, workspace, offset, LANES)

        # An odd number of cache lines, so that the lines of `scratch` do not compete for cache sets.
        stride = (slot_count + 15) // 16 * 16 | 16
        _gather_design_matrix(
            slot_indices,
            slot_targets,
            slot_covariates,
            slot_count,
            workspace,
            other_packed_factors,
            conditionals.constant_column,
            conditionals.first_drift_column,
            scratch,
            stride,
        )
        _sample_coordinates(conditionals, row_count == 1, slot_count, lane_values, workspace, scratch, stride)

        store(lane_values, _TOTAL_WEIGHT, splat(float32(0)))
        for lane in range(row_count):
            row = lane_rows[first_lane + lane]
            rating_count = lane_values[_RATING_COUNT + lane]
            sum_of_squares = lane_values[_SUM_OF_SQUARES + lane]
            state.residual_sum_of_squares[row] = sum_of_squares
            state.posterior_variance[row] = lane_values[_OWN_VARIANCE + lane]
            degrees_of_freedom = conditionals.noise_degrees_of_freedom
            if degrees_of_freedom:
                shape = (degrees_of_freedom + rating_count) / float32(2)
                rate = (degrees_of_freedom + conditionals.noise_precision * sum_of_squares) / float32(2)
                tempered_noise = row_noise[lane, width] * np.sqrt(conditionals.temperature)
                state.noise_weights[row] = _transform_normal_to_gamma(shape, tempered_noise) / rate
            lane_values[_SQRT_NOISE_WEIGHT + lane] = np.sqrt(state.noise_weights[row])
            lane_values[_TOTAL_WEIGHT + lane] = rating_count * state.noise_weights[row]
            if residuals.size:
                slot = uint64(lane)
                slot_step = uint64(1 if row_count == 1 else LANES)
                residual_offset = uint64(word_count * stride)
                shift = uint32(0 if conditionals.constant_column else 16)
                for index in range(indptr[row], indptr[row + 1]):
                    word = float32(scratch[slot]).view(uint32)
                    sqrt_weight = uint32((word << shift) & uint32(0xFFFF0000)).view(float32)
                    residuals[uint64(index)] = scratch[residual_offset + slot] * sqrt_weight
                    weights[uint64(index)] = sqrt_weight * sqrt_weight
                    slot += slot_step
        for lane in range(row_count, LANES):
            lane_values[_PRIOR_SCALE + lane] = 0
        _store_batch(lane_rows, first_lane, row_count, conditionals, lane_values, identity, workspace, state)

    for statistic in range(3):
        for k in range(width):
            column_sums[statistic, k] = reduce_sum(
                load(workspace, (_COLUMN_SUMS + statistic) * plane_size + k * LANES)
            )


@subroutine
def _fill_slots(
    lane_rows: IndexArray,
    first_lane: int,
    row_count: int,
    indptr: Array,
    indices: IndexArray,
    targets: FloatArray,
    drift_covariates: FloatArray,
    packed_factors: FloatArray,
    slot_indices: IndexArray,
    slot_targets: FloatArray,
    slot_covariates: FloatArray,
) -> int:
    """Copy one batch's ratings into lane order, and return the number of slots, a multiple of LANES."""
    longest_row = lane_rows[first_lane]
    max_length = indptr[longest_row + 1] - indptr[longest_row]
    slot_count = (max_length + LANES - 1) // LANES * LANES if row_count == 1 else max_length * LANES
    zero_row = len(packed_factors) - 1
    if row_count == 1:
        start = indptr[longest_row]
        for j in range(0, max_length, LANES):
            store(slot_indices, j, load(indices, start + j))
            store(slot_targets, j, load(targets, start + j))
            if drift_covariates.size:
                store(slot_covariates, j, load(drift_covariates, start + j))
        for j in range(max_length, slot_count):
            slot_indices[j] = zero_row
            slot_targets[j] = slot_covariates[j] = 0
    else:
        for lane in range(LANES):
            row = lane_rows[first_lane + lane]
            start = indptr[row]
            length = indptr[row + 1] - start if lane < row_count else 0
            for j in range(length):
                slot = uint64(j * LANES + lane)
                slot_indices[slot] = indices[uint64(start + j)]
                slot_targets[slot] = targets[uint64(start + j)]
                if drift_covariates.size:
                    slot_covariates[slot] = drift_covariates[uint64(start + j)]
            for j in range(length, max_length):
                slot = uint64(j * LANES + lane)
                slot_indices[slot] = zero_row
                slot_targets[slot] = slot_covariates[slot] = 0
    # Rows are not visited in storage order, so the hardware cannot predict the next batch's ratings.
    for lane in range(LANES):
        row = lane_rows[first_lane + LANES + lane]
        stop = min(indptr[row + 1], indptr[row] + MAX_BATCHED_ROW_LENGTH)
        for index in range(indptr[row], stop, _FLOATS_PER_CACHE_LINE):
            prefetch(indices, index)
            prefetch(targets, index)
            if drift_covariates.size:
                prefetch(drift_covariates, index)
    word_count = packed_factors.shape[1]
    for j in range(LOOKAHEAD):
        slot_indices[slot_count + j] = zero_row
        for word in range(0, word_count, _FLOATS_PER_CACHE_LINE):
            prefetch(packed_factors, slot_indices[j] * word_count + word)
    return slot_count


@subroutine
def _gather_design_matrix(
    slot_indices: IndexArray,
    slot_targets: FloatArray,
    slot_covariates: FloatArray,
    slot_count: int,
    workspace: FloatArray,
    packed_factors: FloatArray,
    constant_column: int,
    first_drift_column: int,
    scratch: FloatArray,
    stride: int,
) -> None:
    """Fill `scratch` for one batch. Residuals are recomputed from the factors, so none are stored."""
    word_count = packed_factors.shape[1]
    for j in range(0, slot_count, LANES):
        for word in range(0, word_count, LANES):
            gather_tile(packed_factors, word_count, word, slot_indices, j, scratch, word * stride + j, stride)
        for word in range(first_drift_column // 2, word_count):
            packed = load(scratch, word * stride + j)
            drift = load(slot_covariates, j)
            store(scratch, word * stride + j, pack(unpack_low(packed) * drift, unpack_high(packed) * drift))
        # Four accumulators hide the latency of the multiply-add.
        sum0 = sum1 = sum2 = sum3 = splat(float32(0))
        for word in range(0, word_count, 2):
            packed01 = load(scratch, word * stride + j)
            packed23 = load(scratch, (word + 1) * stride + j)
            offset = _FACTORS * workspace.shape[1] + 2 * word * LANES
            sum0 = sum0 + unpack_low(packed01) * load(workspace, offset)
            sum1 = sum1 + unpack_high(packed01) * load(workspace, offset + LANES)
            sum2 = sum2 + unpack_low(packed23) * load(workspace, offset + 2 * LANES)
            sum3 = sum3 + unpack_high(packed23) * load(workspace, offset + 3 * LANES)
        sqrt_weight = unpack_high(load(scratch, j)) if constant_column else unpack_low(load(scratch, j))
        residual = load(slot_targets, j) * sqrt_weight - (sum0 + sum1 + (sum2 + sum3))
        store(scratch, word_count * stride + j, residual)


@subroutine
def _sample_coordinates(
    conditionals: Conditionals,
    is_single_row: bool,
    slot_count: int,
    lane_values: FloatArray,
    workspace: FloatArray,
    scratch: FloatArray,
    stride: int,
) -> None:
    """Take one over-relaxed Gibbs step (Adler 1981) per column, and set the sums of squares and variances.

    One pass over the ratings serves two columns, x0 and x1.
    """
    prior_precision = conditionals.prior_precision
    variational_variance = conditionals.variational_variance
    relaxation = conditionals.relaxation
    word_count = prior_precision.size // 2
    plane_size = workspace.shape[1]
    residual_offset = word_count * stride
    previous_offset = 0
    zero = splat(float32(0))
    overrelaxation_factor = splat(float32(1) - relaxation)
    noise_scale = splat(np.sqrt(conditionals.temperature * (float32(1) - relaxation * relaxation)))
    rating_count = load(lane_values, _RATING_COUNT)
    noise_precision = load(lane_values, _NOISE_PRECISION)
    prior_scale = load(lane_values, _PRIOR_SCALE)
    # The variance of a prediction that is due to this row, and to the other side.
    own_variance = other_variance = zero
    step0 = step1 = zero
    for word in range(word_count):
        # This pass also subtracts the previous two columns' steps from the residuals.
        x0_dot_residual = x1_dot_residual = x0_dot_x0 = x1_dot_x1 = x0_dot_x1 = zero
        for j in range(0, slot_count, LANES):
            previous = load(scratch, previous_offset + j)
            current = load(scratch, word * stride + j)
            residual = load(scratch, residual_offset + j)
            residual = residual - step0 * unpack_low(previous) - step1 * unpack_high(previous)
            store(scratch, residual_offset + j, residual)
            x0 = unpack_low(current)
            x1 = unpack_high(current)
            x0_dot_residual = x0_dot_residual + x0 * residual
            x1_dot_residual = x1_dot_residual + x1 * residual
            x0_dot_x0 = x0_dot_x0 + x0 * x0
            x1_dot_x1 = x1_dot_x1 + x1 * x1
            x0_dot_x1 = x0_dot_x1 + x0 * x1
        if is_single_row:
            x0_dot_residual = splat(reduce_sum(x0_dot_residual))
            x1_dot_residual = splat(reduce_sum(x1_dot_residual))
            x0_dot_x0 = splat(reduce_sum(x0_dot_x0))
            x1_dot_x1 = splat(reduce_sum(x1_dot_x1))
            x0_dot_x1 = splat(reduce_sum(x0_dot_x1))
        for half in range(2):
            k = uint64(2 * word + half)
            offset = (2 * word + half) * LANES
            x_dot_x = x1_dot_x1 if half else x0_dot_x0
            x_dot_residual = x1_dot_residual - step1 * x0_dot_x1 if half else x0_dot_residual
            value = load(workspace, _FACTORS * plane_size + offset)
            row_prior_precision = splat(prior_precision[k]) * prior_scale
            # variational_variance is zero at temperature 1, which leaves the Gibbs conditional.
            variational_precision = noise_precision * rating_count * splat(variational_variance[k])
            prior_deviation = load(workspace, _PRIOR_MEAN * plane_size + offset) - value
            prior_gradient = row_prior_precision * prior_deviation - variational_precision * value
            precision = row_prior_precision + variational_precision + noise_precision * x_dot_x
            variance = splat(float32(1)) / precision
            shift = (noise_precision * x_dot_residual + prior_gradient) * variance
            noise = noise_scale * load(workspace, _NOISE * plane_size + offset)
            step0, step1 = step1, overrelaxation_factor * shift + sqrt(variance) * noise
            store(workspace, _CONDITIONAL_MEAN * plane_size + offset, value + shift)
            store(workspace, _CONDITIONAL_VARIANCE * plane_size + offset, variance)
            value = value + step1
            store(workspace, _FACTORS * plane_size + offset, value)
            own_variance = own_variance + variance * splat(conditionals.second_moment[k])
            other_variance = other_variance + value * value * splat(variational_variance[k])
        previous_offset = word * stride
    sum_of_squares = zero
    for j in range(0, slot_count, LANES):
        previous = load(scratch, previous_offset + j)
        residual = load(scratch, residual_offset + j)
        residual = residual - step0 * unpack_low(previous) - step1 * unpack_high(previous)
        store(scratch, residual_offset + j, residual)
        sum_of_squares = sum_of_squares + residual * residual
    if is_single_row:
        sum_of_squares = splat(reduce_sum(sum_of_squares))
    omitted_variance = splat(float32(1) - conditionals.temperature) * own_variance + other_variance
    store(lane_values, _SUM_OF_SQUARES, sum_of_squares + rating_count * omitted_variance)
    store(lane_values, _OWN_VARIANCE, own_variance)


@subroutine
def _store_batch(
    lane_rows: IndexArray,
    first_lane: int,
    row_count: int,
    conditionals: Conditionals,
    lane_values: FloatArray,
    identity: IndexArray,
    workspace: FloatArray,
    state: RowState,
) -> None:
    """Add the batch to the column sums, where spare lanes have no weight, and write its rows to `state`."""
    width = state.factors.shape[1]
    plane_size = workspace.shape[1]
    variational_weight = splat(float32(1) - conditionals.temperature)
    prior_scale = load(lane_values, _PRIOR_SCALE)
    total_weight = load(lane_values, _TOTAL_WEIGHT)
    for offset in range(0, width * LANES, LANES):
        value = load(workspace, _FACTORS * plane_size + offset)
        deviation = value - load(workspace, _PRIOR_MEAN * plane_size + offset)
        variance = variational_weight * load(workspace, _CONDITIONAL_VARIANCE * plane_size + offset)
        target = (_COLUMN_SUMS + PRIOR_DEVIATION) * plane_size + offset
        store(workspace, target, load(workspace, target) + prior_scale * (deviation * deviation + variance))
        target = (_COLUMN_SUMS + SECOND_MOMENT) * plane_size + offset
        store(workspace, target, load(workspace, target) + total_weight * value * value)
        target = (_COLUMN_SUMS + VARIATIONAL_VARIANCE) * plane_size + offset
        store(workspace, target, load(workspace, target) + total_weight * variance)

    row_major = _ROW_MAJOR * plane_size
    for k in range(0, width, LANES):
        gather_tile(workspace, LANES, _FACTORS * plane_size, identity, k, workspace, row_major + k, width)
    for lane in range(row_count):
        row = lane_rows[first_lane + lane]
        for k in range(0, width, LANES):
            store(state.factors, row * width + k, load(workspace, row_major + lane * width + k))
        pack_row(state.factors[row], lane_values[_SQRT_NOISE_WEIGHT + lane], state.packed_factors[row])
    if conditionals.is_retained:
        for k in range(0, width, LANES):
            gather_tile(
                workspace, LANES, _CONDITIONAL_MEAN * plane_size, identity, k, workspace, row_major + k, width
            )
        for lane in range(row_count):
            row_offset = lane_rows[first_lane + lane] * width
            upcoming_offset = lane_rows[first_lane + LANES + lane] * width
            for k in range(0, width, LANES):
                prefetch(state.factor_sums, upcoming_offset + k)
                mean = load(workspace, row_major + lane * width + k)
                store(state.factor_sums, row_offset + k, load(state.factor_sums, row_offset + k) + mean)


@kernel
def fill_normal(key: uint64, stream: int, out: FloatArray) -> None:
    """Fill `out` with counter-based noise: each value depends only on `key`, `stream` and its index.

    A value is the standardized sum of four hashed bytes. It has the mean and variance of a standard normal,
    the only moments that affect an average of linear updates.
    """
    seed = key + uint64(stream) * uint64(0x9E3779B97F4A7C15)  # SplitMix64's constants.
    seed = (seed ^ (seed >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    seed = (seed ^ (seed >> uint64(27))) * uint64(0x94D049BB133111EB)
    seed_high = uint32(seed >> uint64(32))
    seed_low = uint32(seed)
    for index in range(out.size):
        bits = uint32(seed_high + uint32(uint32(index) * uint32(0x9E3779B9)))
        bits = uint32(uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(0x7FEB352D)) ^ seed_low)
        bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(0x846CA68B))
        bits = uint32(bits ^ (bits >> uint32(16)))
        pair_sums = uint32((bits & uint32(0x00FF00FF)) + (uint32(bits >> uint32(8)) & uint32(0x00FF00FF)))
        byte_sum = np.int32((pair_sums & uint32(0xFFFF)) + (pair_sums >> uint32(16)))
        out[index] = (float32(byte_sum) - float32(510)) * float32(1 / 147.8)


@subroutine
def _transform_normal_to_gamma(shape: float32, normal: float32) -> float32:
    """Apply the Wilson-Hilferty transform, which is nearly exact for `shape` above 5."""
    variance = float32(1) / (float32(9) * shape)
    cube_root = float32(1) - variance + normal * np.sqrt(variance)
    return shape * cube_root * cube_root * cube_root


@kernel
def pack_row(values: FloatArray, scale: float32, out: Array) -> None:
    """Round `values * scale` to bfloat16, into the uint16 array `out`."""
    for k in range(values.size):
        out[k] = (float32(values[k] * scale).view(uint32) + uint32(0x8000)) >> uint32(16)


@kernel
def pack_rows(values: FloatArray, row_scales: FloatArray, out: Array) -> None:
    for row in range(len(values)):
        pack_row(values[row], row_scales[row], out[row])
