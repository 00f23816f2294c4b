"""Top-k selection inside kernels, with a min-heap of packed keys.

A key holds the bits of a non-negative float32 above the complement of an index. So keys sort by score, ties
go to the lower index, and 0 is an empty entry.
"""

import numpy as np

from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.jit import kernel

INDEX_MASK = 2**31 - 1


@kernel
def replace_min_key(heap: Array, key: int) -> None:
    """Replace `heap[0]`, the smallest key, with the larger `key`."""
    size = len(heap)
    parent = 0
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        right = min(left + 1, size - 1)
        child = right if heap[np.uint64(right)] < heap[np.uint64(left)] else left
        if heap[np.uint64(child)] >= key:
            break
        heap[np.uint64(parent)] = heap[np.uint64(child)]
        parent = child
    heap[np.uint64(parent)] = key


@kernel
def select_top_keys(indices: IndexArray, scores: FloatArray, count: int, heap: Array) -> None:
    """Fill `heap` with the keys of the best of the first `count` entries. Scores of 0 are skipped."""
    score_bits = scores.view(np.int32)
    heap[:] = 0
    for entry in range(count):
        key = np.int64(score_bits[entry]) << 32 | (INDEX_MASK - indices[entry])
        if key > heap[0] and score_bits[entry] > 0:
            replace_min_key(heap, key)


def unpack_keys(keys: Array) -> tuple[IndexArray, FloatArray]:
    """Return the indices and scores of each row of `keys`, best first, padded with UNKNOWN_INDEX."""
    keys = np.sort(keys, axis=1)[:, ::-1]
    indices = np.where(keys > 0, INDEX_MASK - (keys & INDEX_MASK), UNKNOWN_INDEX).astype(np.int32)
    return indices, (keys >> 32).astype(np.int32).view(np.float32)
