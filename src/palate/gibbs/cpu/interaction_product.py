"""The product of a block of the binary interaction matrix with a dense bfloat16 matrix."""

import numpy as np

from palate.utils.arrays import Array, FloatArray, IndexArray, make_read_only
from palate.utils.jit import kernel
from palate.utils.simd import LANES, load, prefetch, store, unpack_high, unpack_low

_PREFETCH_DISTANCE = 16  # Ratings.


def multiply_interactions(
    indptr: Array, indices: IndexArray, packed_matrix: Array, row_scales: FloatArray
) -> FloatArray:
    """For each CSR row, sum the rows `indices` of `packed_matrix`, whose width is a multiple of 32."""
    product = np.empty((len(row_scales), packed_matrix.shape[1]), np.float32)
    sums = np.empty(packed_matrix.shape[1], np.float32)  # The even columns, and then the odd ones.
    _sum_packed_rows(
        indptr, make_read_only(indices), packed_matrix.view(np.float32), row_scales, sums, product
    )
    return product


@kernel
def _sum_packed_rows(
    indptr: Array,
    indices: IndexArray,
    packed_matrix: FloatArray,
    row_scales: FloatArray,
    sums: FloatArray,
    product: FloatArray,
) -> None:
    word_count = packed_matrix.shape[1]
    for row in range(indptr.size - 1):
        sums[:] = 0
        # Small batches, so that the next batch is prefetched during this one.
        for start in range(indptr[row], indptr[row + 1], _PREFETCH_DISTANCE):
            stop = min(start + _PREFETCH_DISTANCE, indptr[row + 1])
            for word in range(0, word_count, LANES):
                low_sums = load(sums, word)
                high_sums = load(sums, word_count + word)
                for position in range(start, stop):
                    upcoming_row = indices[np.uint64(position + _PREFETCH_DISTANCE)]
                    prefetch(packed_matrix, upcoming_row * word_count + word)
                    packed = load(packed_matrix, indices[np.uint64(position)] * word_count + word)
                    low_sums = low_sums + unpack_low(packed)
                    high_sums = high_sums + unpack_high(packed)
                store(sums, word, low_sums)
                store(sums, word_count + word, high_sums)
        for word in range(word_count):
            product[row, 2 * word] = row_scales[row] * sums[word]
            product[row, 2 * word + 1] = row_scales[row] * sums[word_count + word]
