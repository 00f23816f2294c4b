"""Sparse neighbor weights: the largest transition probabilities of an item-user-item random walk (P3)."""

import numpy as np
from scipy.sparse import coo_array, csr_array

from palate.data.interactions import Interactions
from palate.models.item_item.interaction_index import (
    InteractionIndex,
    compute_relative_popularity,
    compute_target_scales,
    counting_sort,
    expand_row_indices,
)
from palate.models.item_item.model import EASEModel
from palate.models.selection import compute_ranks
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.sparse import CSRMatrix, build_csr_matrix, compute_indptr

_MAX_NEIGHBOR_COUNT = 32
_MIN_NEIGHBOR_WEIGHT = 8  # In fixed-point units.
_JOB_COUNT = 64  # Each job allocates vectors of length item_count.
_MAX_HISTORY_LENGTH = 2000  # Longer histories are subsampled, since the cost is quadratic in the length.
_PRIOR_USER_COUNT = 5.0  # Pseudo-users of each item, who rated nothing else.
_STALE_GROWTH_FACTOR = 1.2  # An item's neighbors are stale once its rating count grows by this factor.
_MAX_PATCH_PAIR_COUNT = 1 << 22


def fit_neighbor_weights(index: InteractionIndex, ease: EASEModel, pool: ThreadPool) -> CSRMatrix:
    """Return int16 weights, shape (item_count, item_count). Within the head, they are EASE's overflow."""
    item_count = len(index.item_by_position)
    target_scales = compute_target_scales(index.relative_popularity)

    def compute_batch(batch: slice) -> tuple[Array, ...]:
        neighbors, probabilities = _find_top_neighbors(index, batch, _MAX_NEIGHBOR_COUNT)
        weights = _quantize_probabilities(probabilities, target_scales[neighbors])
        is_retained = weights >= _MIN_NEIGHBOR_WEIGHT
        sources = np.nonzero(is_retained)[0].astype(np.int32) + batch.start
        return sources, neighbors[is_retained], weights[is_retained]

    batches = make_batch_slices(item_count, item_count // _JOB_COUNT + 1)
    triplets = [*pool.map(compute_batch, batches), tuple(ease.overflow_weights.T)]
    source_positions, target_positions, weights = map(np.concatenate, zip(*triplets, strict=True))
    sources = index.item_by_position[source_positions]
    targets = index.item_by_position[target_positions]
    return build_csr_matrix(sources, targets, np.bincount(sources, minlength=item_count), weights)


def patch_neighbor_weights(
    neighbor_weights: CSRMatrix, ease: EASEModel, previous_item_counts: Array, ratings: Interactions
) -> CSRMatrix | None:
    """Recompute only the weights from and to new or stale items. Return None if there are too many."""
    item_counts = ratings.item_counts
    item_count = len(ratings.items)
    is_stale = item_counts > _STALE_GROWTH_FACTOR * previous_item_counts
    stale_rows = np.flatnonzero(is_stale[ratings.item_indices])
    path_count = ratings.user_counts[ratings.user_indices[stale_rows]].sum()
    if min(int(np.count_nonzero(is_stale)) * item_count, path_count) > _MAX_PATCH_PAIR_COUNT:
        return None

    path_sums = _sum_paths(ratings, stale_rows)
    needs_reverse = ~is_stale[path_sums.col]  # The sums are symmetric.
    sources = np.append(path_sums.row, path_sums.col[needs_reverse])
    targets = np.append(path_sums.col, path_sums.row[needs_reverse])
    sums = np.append(path_sums.data, path_sums.data[needs_reverse])
    probabilities = sums / (item_counts[sources] + _PRIOR_USER_COUNT)
    relative_popularity = compute_relative_popularity(item_counts, item_counts[ease.item_indices[-1]])
    weights = _quantize_probabilities(probabilities, compute_target_scales(relative_popularity)[targets])

    is_head = np.zeros(item_count, bool)
    is_head[ease.item_indices] = True
    is_within_head = is_head[sources] & is_head[targets]
    is_added = (weights >= _MIN_NEIGHBOR_WEIGHT) & (sources != targets) & ~is_within_head
    previous_sources = expand_row_indices(np.diff(neighbor_weights.indptr))
    previous_targets = neighbor_weights.indices
    is_overflow = is_head[previous_sources] & is_head[previous_targets]
    is_retained = is_overflow | ~(is_stale[previous_sources] | is_stale[previous_targets])
    return _prune_neighbors(
        np.append(previous_sources[is_retained], sources[is_added]),
        np.append(previous_targets[is_retained], targets[is_added]),
        np.append(neighbor_weights.data[is_retained], weights[is_added]),
        is_head,
    )


def _find_top_neighbors(
    index: InteractionIndex, positions: slice, neighbor_count: int
) -> tuple[IndexArray, FloatArray]:
    """Return positions and descending probabilities, shape (position_count, neighbor_count), zero-padded."""
    item_count = len(index.item_by_position)
    neighbors = np.zeros((positions.stop - positions.start, neighbor_count), np.int32)
    probabilities = np.zeros(neighbors.shape, np.float32)
    path_sums = np.zeros(item_count, np.float32)
    visited_items = np.empty(item_count + 1, np.int32)
    _run_random_walks(
        positions.start,
        index.user_indptr,
        index.tail_offsets,
        index.item_positions,
        index.item_indptr,
        index.user_indices,
        index.head_size,
        path_sums,
        visited_items,
        neighbors,
        probabilities,
    )
    return neighbors, probabilities


@kernel
def _run_random_walks(
    start_position: int,
    user_indptr: Array,
    tail_offsets: Array,
    item_positions: IndexArray,
    item_indptr: Array,
    user_indices: IndexArray,
    head_size: int,
    path_sums: FloatArray,
    visited_items: IndexArray,
    neighbors: IndexArray,
    probabilities: FloatArray,
) -> None:
    """Fill `neighbors` and `probabilities`, skipping the pairs within the head, which EASE covers.

    One thread sums each row in a fixed order. Unsigned indices skip Numba's check for negative ones.
    """
    for row in range(len(neighbors)):
        source = start_position + row
        visited_count = 0
        for user_offset in range(item_indptr[source], item_indptr[source + 1]):
            user = user_indices[user_offset]
            offset = tail_offsets[user] if source < head_size else user_indptr[user]
            stop = user_indptr[user + 1]
            step_probability = np.float32(1) / np.float32(stop - user_indptr[user])
            stride = 1
            if stop - offset > _MAX_HISTORY_LENGTH:
                stride += (stop - offset) // _MAX_HISTORY_LENGTH
                offset += source % stride
            while offset < stop:
                target = np.uint32(item_positions[np.uint64(offset)])
                # A branchless append, which only a first visit commits.
                visited_items[np.uint64(visited_count)] = target
                visited_count += path_sums[target] == 0
                path_sums[target] += step_probability
                offset += stride
        path_sums[source] = 0
        scale = np.float32(1 / (item_indptr[source + 1] - item_indptr[source] + _PRIOR_USER_COUNT))
        # An insertion sort into the top k, which also resets `path_sums`.
        for visit in range(visited_count):
            probability = path_sums[visited_items[visit]] * scale
            path_sums[visited_items[visit]] = 0
            rank = neighbors.shape[1] - 1
            if probability > probabilities[row, rank]:
                while rank and probabilities[row, rank - 1] < probability:
                    probabilities[row, rank] = probabilities[row, rank - 1]
                    neighbors[row, rank] = neighbors[row, rank - 1]
                    rank -= 1
                probabilities[row, rank] = probability
                neighbors[row, rank] = visited_items[visit]


def _sum_paths(ratings: Interactions, source_rows: Array) -> coo_array:
    """Sum 1 / history length over the item-user-item paths that start with the ratings `source_rows`."""
    user_count = len(ratings.user_counts)
    item_count = len(ratings.items)
    user_indptr = compute_indptr(ratings.user_counts)
    items_by_user = counting_sort(ratings.user_indices.copy(), ratings.item_indices.copy(), user_indptr)
    ones = np.ones(len(ratings), np.float32)
    user_item_matrix = csr_array(
        (ones, items_by_user, user_indptr.astype(np.int32)), (user_count, item_count)
    )
    users = ratings.user_indices[source_rows]
    items = ratings.item_indices[source_rows]
    step_probabilities = (1 / ratings.user_counts[users]).astype(np.float32)
    item_user_matrix = csr_array((step_probabilities, (items, users)), (item_count, user_count))
    return (item_user_matrix @ user_item_matrix).tocoo()


def _prune_neighbors(sources: Array, targets: Array, weights: Array, is_head: Array) -> CSRMatrix:
    """Keep each item's largest weights, and all weights within the head, which are EASE's overflow."""
    is_overflow = is_head[sources] & is_head[targets]
    order = np.lexsort((-weights, is_overflow, sources))
    sources = sources[order]
    is_retained = (compute_ranks(sources) <= _MAX_NEIGHBOR_COUNT) | is_overflow[order]
    sources = sources[is_retained]
    order = order[is_retained]
    row_lengths = np.bincount(sources, minlength=len(is_head))
    return build_csr_matrix(sources, targets[order].astype(np.int32), row_lengths, weights[order])


def _quantize_probabilities(probabilities: Array, target_scales: Array) -> Array:
    return np.rint(probabilities * target_scales).clip(max=np.iinfo(np.int16).max).astype(np.int16)
