"""The Gram matrix XᵀWX of a binary matrix X, which has a row for each user. W holds the user weights."""

from typing import NamedTuple

import numpy as np

from palate.utils.arrays import Array, FloatArray, IndexArray, allocate_aligned
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.simd import LANES, load, store

_GRAM_STRIP_ROW_COUNT = 2 * LANES


class DesignMatrix(NamedTuple):
    """X in CSR and CSC form, with sorted indices."""

    user_indptr: Array
    feature_indices: IndexArray
    feature_indptr: Array
    user_indices: IndexArray


def compute_gram_rows(
    design: DesignMatrix, user_weights: FloatArray, start_row: int, stop_row: int, pool: ThreadPool
) -> FloatArray:
    """Return those rows of the lower triangle, shape (stop_row - start_row, stop_row)."""
    gram_rows = np.zeros((stop_row - start_row, stop_row), np.float32)

    def fill_strip(strip: slice) -> None:
        output = gram_rows[strip]
        start = start_row + strip.start
        stop = start + len(output)
        sums = allocate_aligned((stop * _GRAM_STRIP_ROW_COUNT,))
        user_bitmasks = np.zeros(len(user_weights), np.uint32)
        lane_weights = np.empty(_GRAM_STRIP_ROW_COUNT, np.float32)
        _accumulate_gram_strip(start, stop, user_weights, *design, user_bitmasks, lane_weights, sums)
        strip_rows = sums.reshape(stop, _GRAM_STRIP_ROW_COUNT).T[: len(output)]
        output[:, :start] = strip_rows[:, :start]
        output[:, start:stop] = np.tril(strip_rows[:, start:])

    pool.map(fill_strip, make_batch_slices(len(gram_rows), _GRAM_STRIP_ROW_COUNT))
    return gram_rows


@kernel
def _accumulate_gram_strip(
    start: int,
    stop: int,
    user_weights: FloatArray,
    user_indptr: Array,
    feature_indices: IndexArray,
    feature_indptr: Array,
    user_indices: IndexArray,
    user_bitmasks: Array,
    lane_weights: FloatArray,
    sums: FloatArray,
) -> None:
    """Add Gram rows `start:stop` to `sums`, transposed, so that one pass over a history serves them all.

    One thread sums each row in a fixed order. Unsigned indices skip Numba's check for negative ones.
    """
    for feature in range(start, stop):
        for offset in range(feature_indptr[feature], feature_indptr[feature + 1]):
            user_bitmasks[np.uint32(user_indices[np.uint64(offset)])] |= 1 << (feature - start)
    for user in range(len(user_bitmasks)):
        if user_bitmasks[user]:
            for lane in range(_GRAM_STRIP_ROW_COUNT):
                lane_weights[lane] = user_weights[user] * np.float32(user_bitmasks[user] >> lane & 1)
            low_lanes = load(lane_weights, 0)
            high_lanes = load(lane_weights, LANES)
            for offset in range(user_indptr[user], user_indptr[user + 1]):
                column = feature_indices[np.uint64(offset)]
                if column >= stop:
                    break
                sum_offset = column * _GRAM_STRIP_ROW_COUNT
                store(sums, sum_offset, load(sums, sum_offset) + low_lanes)
                store(sums, sum_offset + LANES, load(sums, sum_offset + LANES) + high_lanes)
