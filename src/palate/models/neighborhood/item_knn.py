"""Each item's nearest neighbors by shrunk cosine similarity."""

import numpy as np
from scipy import sparse

from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.models.neighborhood.matrices import (
    Neighbors,
    TrainingMatrices,
    compress_neighbors,
    limit_neighbor_count,
    quantize_weights,
    stack_neighbors,
    transpose_neighbors,
)
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.sparse import CSRMatrix
from palate.utils.top_k import select_top_keys, unpack_keys

NEIGHBOR_COUNT = 100
SHRINKAGE = 30.0  # Added to the cosine's denominator, so that one shared user is weak evidence.
_TARGETS_PER_TASK = 512


def fit_item_knn(matrices: TrainingMatrices, pool: ThreadPool) -> CSRMatrix:
    """Return the fixed-point similarities, with one row per source item."""
    by_target = find_nearest_neighbors(matrices.by_user, matrices.targets, NEIGHBOR_COUNT, pool)
    # An item that is a neighbor of many others is weaker evidence for each.
    similarities = by_target.data * FIXED_POINT_SCALE
    source_scales = (1 + np.bincount(by_target.indices, similarities)) ** -0.5
    by_target.data = quantize_weights(similarities * source_scales.astype(np.float32)[by_target.indices])
    return transpose_neighbors(by_target, np.arange(by_target.shape[0], dtype=np.int32))


def find_nearest_neighbors(
    by_user: sparse.csr_array, targets: sparse.csc_array, neighbor_count: int, pool: ThreadPool
) -> sparse.csr_array:
    """Return, for each column of `targets`, its similarities to the nearest other columns of `by_user`."""
    item_count = by_user.shape[1]
    neighbor_count = limit_neighbor_count(neighbor_count, item_count)
    source_norms = np.sqrt(np.bincount(by_user.indices, minlength=item_count), dtype=np.float32)

    def find_batch(batch: slice) -> Neighbors:
        keys = np.empty((batch.stop - batch.start, neighbor_count), np.int64)
        _select_neighbors(
            batch.start,
            targets.indptr,
            targets.indices,
            by_user.indptr,
            by_user.indices,
            source_norms,
            np.float32(SHRINKAGE),
            np.zeros(item_count, np.int32),
            np.empty(item_count + 1, np.int32),
            np.empty(item_count, np.float32),
            keys,
        )
        return compress_neighbors(*unpack_keys(keys))

    return stack_neighbors(pool.map(find_batch, make_batch_slices(item_count, _TARGETS_PER_TASK)), item_count)


@kernel
def _select_neighbors(
    first_target: int,
    target_indptr: Array,
    target_users: IndexArray,
    user_indptr: Array,
    user_items: IndexArray,
    source_norms: FloatArray,
    shrinkage: np.float32,
    cooccurrences: Array,
    candidates: IndexArray,
    similarities: FloatArray,
    keys: Array,
) -> None:
    """Fill one row of `keys` per target. Unsigned indices skip Numba's check for negative ones."""
    for row in range(len(keys)):
        target = first_target + row
        candidate_count = int(np.int64(0))  # A literal would compile the callee twice.
        for user in target_users[target_indptr[target] : target_indptr[target + 1]]:
            for offset in range(np.uint64(user_indptr[user]), np.uint64(user_indptr[user + 1])):
                source = np.uint32(user_items[offset])
                candidates[np.uint64(candidate_count)] = source
                candidate_count += cooccurrences[source] == 0
                cooccurrences[source] += 1
        cooccurrences[target] = 0
        target_norm = np.sqrt(np.float32(target_indptr[target + 1] - target_indptr[target]))
        for entry in range(candidate_count):
            source = np.uint32(candidates[entry])
            denominator = target_norm * source_norms[source] + shrinkage
            similarities[entry] = np.float32(cooccurrences[source]) / denominator
            cooccurrences[source] = 0
        select_top_keys(candidates, similarities, candidate_count, keys[row])
