"""EASE (Steck 2019): the ridge regression of each item on all other items.

A large catalogue is split into clusters of similar items. The items of one cluster are regressed on one
*block* of features, the cluster and its nearest neighbors, so they share a Cholesky factorization.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from palate.models.item_item.gram import DesignMatrix, compute_gram_rows
from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.models.neighborhood.item_knn import find_nearest_neighbors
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
from palate.utils.linalg import invert_positive_definite, solve_positive_definite
from palate.utils.parallel import ThreadPool, open_thread_pool
from palate.utils.progress import track_progress
from palate.utils.sparse import CSRMatrix, argsort_descending, select_top_k

MAX_DENSE_ITEM_COUNT = 4096
# For equal time, small clusters are more accurate than large blocks. See `_compute_sizes`.
CLUSTER_SIZE = 64
BLOCK_SIZE = 896
NEIGHBOR_COUNT = 256  # The weights that are kept for each target, by absolute value.
# Discounting frequent source items recovers part of the accuracy that the blocks lose on a validation cut.
_SOURCE_COUNT_EXPONENT = -0.1
_GRAPH_NEIGHBOR_COUNT = 100
_CLUSTER_GROWTH_STEP = 8
_MAX_SPARSE_USER_COUNT = 100  # Per item, on average.
_MAX_DENSITY_FACTOR = 8
_MAX_FULL_BLOCK_ITEM_COUNT = 100_000  # Blocks shrink beyond this, to bound the time of a fit.
_MIN_RELATIVE_PENALTY = 1e-4  # Of the largest Gram entry. It keeps the matrix positive definite in float32.


class _Sizes(NamedTuple):
    cluster_size: int
    block_size: int
    neighbor_count: int


class _Block(NamedTuple):
    feature_items: IndexArray  # The cluster comes first.
    target_count: int


def compute_penalty(matrices: TrainingMatrices) -> float:
    """The best penalty grows with the mean history length, and slowly with the mean item count."""
    pair_count = matrices.by_user.nnz
    item_counts = np.diff(matrices.by_item.indptr)
    mean_history_length = pair_count / np.count_nonzero(np.diff(matrices.by_user.indptr))
    mean_item_count = pair_count / np.count_nonzero(item_counts)
    penalty = (10 + mean_history_length) * mean_item_count**0.2
    return float(max(penalty, _MIN_RELATIVE_PENALTY * item_counts.max()))


def fit_dense_ease(matrices: TrainingMatrices, pool: ThreadPool) -> Array:
    """Return the exact fixed-point weights up to the last item with an event. Rows are sources."""
    item_count = int(matrices.by_user.indices.max()) + 1
    block = _Block(np.arange(item_count, dtype=np.int32), item_count)
    weights = _solve_block(matrices, block, compute_penalty(matrices), pool)
    return np.ascontiguousarray(quantize_weights(weights).T)


def fit_sparse_ease(matrices: TrainingMatrices, pool: ThreadPool) -> CSRMatrix:
    """Return the largest fixed-point weights of each block's regressions, with one row per source item."""
    item_count = matrices.by_user.shape[1]
    penalty = compute_penalty(matrices)
    sizes = _compute_sizes(matrices)
    blocks = _build_blocks(matrices, sizes, pool)

    def fit_block(block: _Block) -> Neighbors:
        weights = _solve_block(matrices, block, penalty, serial_pool)
        columns = np.array([select_top_k(row, sizes.neighbor_count) for row in np.abs(weights)])
        advance_progress(1)
        return compress_neighbors(block.feature_items[columns], np.take_along_axis(weights, columns, axis=1))

    with (
        open_thread_pool(1) as serial_pool,
        track_progress("Fitting EASE", len(blocks), "blocks") as advance_progress,
    ):
        by_target = stack_neighbors(pool.map(fit_block, blocks), item_count)
    target_items = np.concatenate([block.feature_items[: block.target_count] for block in blocks])
    by_source = transpose_neighbors(by_target, target_items)
    del by_target  # Lowers peak memory.
    return _correct_weights(by_source, matrices, penalty)


def _correct_weights(by_source: CSRMatrix, matrices: TrainingMatrices, penalty: float) -> CSRMatrix:
    """Average the two blocks' estimates of each pair, and discount frequent source items.

    The weights are a symmetric precision matrix over its diagonal, which is about 1 / (count + penalty).
    """
    item_counts = np.diff(matrices.by_item.indptr).astype(np.float32)
    arrays = by_source.data * FIXED_POINT_SCALE, by_source.indices, by_source.indptr.astype(np.int32)
    weights = sparse.csr_array(arrays, (len(item_counts), len(item_counts)))
    if matrices.targets is matrices.by_item:
        variances = item_counts + penalty
        weights.data /= variances[weights.indices]
        weights = weights + weights.T
        weights.data *= variances[weights.indices] / 2
    weights.data *= np.repeat((item_counts + 1) ** _SOURCE_COUNT_EXPONENT, np.diff(weights.indptr))
    weights.data = quantize_weights(weights.data)
    weights.eliminate_zeros()
    return CSRMatrix(weights.indptr.astype(np.int64), weights.indices.astype(np.int32), weights.data)


def _compute_sizes(matrices: TrainingMatrices) -> _Sizes:
    """Dense data gets fewer and larger blocks, since their Gram matrices cost more than their solutions."""
    item_count = int(np.count_nonzero(np.diff(matrices.by_item.indptr)))
    density_factor = np.clip(
        matrices.by_item.nnz / item_count / _MAX_SPARSE_USER_COUNT, 1, _MAX_DENSITY_FACTOR
    )
    catalogue_factor = min(1, _MAX_FULL_BLOCK_ITEM_COUNT / item_count) ** (1 / 3)
    return _Sizes(
        cluster_size=int(CLUSTER_SIZE * density_factor),
        block_size=int(BLOCK_SIZE * density_factor**0.5 * catalogue_factor),
        neighbor_count=limit_neighbor_count(int(NEIGHBOR_COUNT * density_factor**0.5), item_count),
    )


def _build_blocks(matrices: TrainingMatrices, sizes: _Sizes, pool: ThreadPool) -> list[_Block]:
    """Put each item that has a target event into one cluster, starting from the most frequent items."""
    similarities = find_nearest_neighbors(matrices.by_user, matrices.targets, _GRAPH_NEIGHBOR_COUNT, pool)
    graph = CSRMatrix(similarities.indptr, similarities.indices, similarities.data)
    target_counts = np.diff(matrices.targets.indptr)
    is_pending = target_counts > 0
    if not is_pending.any():
        return [_Block(np.zeros(1, np.int32), 1)]
    pending_count = int(np.count_nonzero(is_pending))
    seeds = (item for item in argsort_descending(target_counts).tolist() if is_pending[item])
    affinities = np.zeros(len(target_counts))  # Each item's summed similarity to the current cluster.
    blocks = []
    while pending_count:
        cluster: list[int] = []
        candidates = np.empty(0, np.int32)  # The items with a nonzero affinity.
        while len(cluster) < min(sizes.cluster_size, pending_count):
            frontier = candidates[is_pending[candidates]]
            step = min(_CLUSTER_GROWTH_STEP, sizes.cluster_size - len(cluster))
            members = frontier[select_top_k(affinities[frontier], step)]
            if len(members) == 0:
                members = np.array([next(seeds)])
            is_pending[members] = False
            cluster += members.tolist()
            offsets, _ = graph.gather_rows(members)
            neighbors = graph.indices[offsets]
            candidates = np.append(candidates, np.unique(neighbors[affinities[neighbors] == 0]))
            np.add.at(affinities, neighbors, graph.data[offsets].astype(float))
        context = np.setdiff1d(candidates, cluster)
        context = context[select_top_k(affinities[context], max(sizes.block_size - len(cluster), 1))]
        blocks.append(_Block(np.append(cluster, context).astype(np.int32), len(cluster)))
        affinities[candidates] = 0
        pending_count -= len(cluster)
    return blocks


def _solve_block(matrices: TrainingMatrices, block: _Block, penalty: float, pool: ThreadPool) -> FloatArray:
    """Regress each target on the block's other features. Return shape (target_count, feature_count)."""
    feature_items, target_count = block
    features = matrices.by_item[:, feature_items]
    gram_matrix = _compute_gram_matrix(features, pool)
    gram_matrix[np.diag_indices_from(gram_matrix)] += penalty

    has_other_events = matrices.targets is not matrices.by_item
    if target_count == len(feature_items) and not has_other_events:
        solutions = invert_positive_definite(gram_matrix, pool)
    else:
        right_hand_sides = np.eye(target_count, len(feature_items), dtype=np.float32)
        if has_other_events:
            cooccurrences = matrices.targets[:, feature_items[:target_count]].T @ features
            right_hand_sides = np.concatenate([right_hand_sides, cooccurrences.toarray()])
        solutions = solve_positive_definite(gram_matrix, right_hand_sides)

    # A multiple of the precision matrix's row cancels each target's weight on itself.
    precision_rows = solutions[:target_count]
    weights = precision_rows / -precision_rows.diagonal()[:, None]
    if has_other_events:
        unconstrained_weights = solutions[target_count:]
        weights *= unconstrained_weights.diagonal()[:, None]
        weights += unconstrained_weights
    np.fill_diagonal(weights, 0)
    return weights


def _compute_gram_matrix(features: sparse.csc_array, pool: ThreadPool) -> FloatArray:
    """Return the lower triangle. Users without a feature are dropped, since the kernel scans all users."""
    has_feature = np.zeros(features.shape[0], bool)
    has_feature[features.indices] = True
    users = np.flatnonzero(has_feature)
    row_by_user = np.empty(len(has_feature), np.int32)
    row_by_user[users] = np.arange(len(users))
    user_rows = row_by_user[features.indices]
    feature_count = features.shape[1]
    by_feature = sparse.csc_array((features.data, user_rows, features.indptr), (len(users), feature_count))
    by_user = by_feature.tocsr()
    design = DesignMatrix(
        by_user.indptr.astype(np.int64),
        by_user.indices.astype(np.int32),
        by_feature.indptr.astype(np.int64),
        by_feature.indices.astype(np.int32),
    )
    return compute_gram_rows(design, np.ones(len(users), np.float32), 0, feature_count, pool)
