"""Top-N lists for many users from item-to-item weights, at a cost that follows the nonzero weights."""

import numpy as np

from palate.data.id_map import invert_permutation
from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.models.scorer import BatchPlan, BatchRequest, ScoredItems, TopNBlock
from palate.utils.arrays import Array, IndexArray, make_read_only
from palate.utils.jit import kernel
from palate.utils.sparse import CSRMatrix
from palate.utils.top_k import INDEX_MASK, replace_min_key

_SUM_OFFSET = 2**30  # Makes every key positive.

type _Rows = tuple[Array, IndexArray]  # The `indptr` and `indices` of a CSR matrix.


def plan_batch(dense: Array, sparse: CSRMatrix, histories: CSRMatrix, request: BatchRequest) -> BatchPlan:
    item_count = len(request.eligible)
    eligible_items = make_read_only(request.eligible_items)
    tie_ranks = invert_permutation(eligible_items, item_count)
    weights = make_read_only(dense), _get_rows(sparse), make_read_only(sparse.data)
    history_rows = _get_rows(histories)
    exclusions = tuple(_get_rows(matrix) for matrix in request.exclusions)

    def select_block(user_indices: IndexArray) -> TopNBlock:
        keys = np.zeros((len(user_indices), min(request.n, len(eligible_items))), np.int64)
        scratch = (
            np.zeros(item_count, np.int32),
            np.zeros(item_count, bool),
            np.empty(item_count + 1, np.int32),
        )
        users = make_read_only(user_indices)
        _select_top_items(
            users, history_rows, exclusions, *weights, eligible_items, tie_ranks, *scratch, keys
        )
        keys = np.sort(keys, axis=1)[:, ::-1]
        rows, columns = np.nonzero(keys)
        keys = keys[rows, columns]
        item_indices = eligible_items[INDEX_MASK - (keys & INDEX_MASK)]
        scores = ((keys >> 32) - _SUM_OFFSET).astype(np.float32) * FIXED_POINT_SCALE
        return TopNBlock(user_indices[rows], columns + 1, ScoredItems(item_indices, scores))

    return BatchPlan(select_block, request.block_size)


def _get_rows(matrix: CSRMatrix) -> _Rows:
    return make_read_only(matrix.indptr), make_read_only(matrix.indices)


@kernel
def _select_top_items(
    users: IndexArray,
    histories: _Rows,
    exclusions: tuple[_Rows, ...],
    dense_weights: Array,
    sparse_rows: _Rows,
    sparse_weights: Array,
    eligible_items: IndexArray,
    tie_ranks: IndexArray,
    sums: Array,
    is_visited: Array,
    visited_items: IndexArray,
    keys: Array,
) -> None:
    """Fill one heap of `keys` per user. A key holds the sum above the complement of the item's tie rank.

    `tie_ranks` holds each item's index in `eligible_items`, or a negative value.
    """
    history_indptr, history_items = histories
    weight_indptr, target_items = sparse_rows
    dense_size = len(dense_weights)
    for row, user in enumerate(users):
        # The excluded items are visited first, so the candidates are the rest of `visited_items`.
        visited_count = int(np.int64(0))  # A literal would compile the callee twice.
        for indptr, indices in exclusions:
            for item in indices[indptr[user] : indptr[user + 1]]:
                visited_count = _visit_item(item, is_visited, visited_items, visited_count)
        excluded_count = visited_count
        for item in range(dense_size):
            visited_count = _visit_item(item, is_visited, visited_items, visited_count)
        for source in history_items[history_indptr[user] : history_indptr[user + 1]]:
            if source < dense_size:
                for item in range(dense_size):
                    sums[item] += dense_weights[source, item]
            for offset in range(np.uint64(weight_indptr[source]), np.uint64(weight_indptr[source + 1])):
                target = np.uint32(target_items[offset])
                sums[target] += sparse_weights[offset]
                visited_count = _visit_item(target, is_visited, visited_items, visited_count)

        # All other items score 0, so only the first of them can be listed.
        heap = keys[row]
        max_visited_count = visited_count + len(heap)
        for item in eligible_items:
            if visited_count == max_visited_count:
                break
            visited_count = _visit_item(item, is_visited, visited_items, visited_count)

        for entry in range(visited_count):
            candidate = np.uint32(visited_items[entry])
            rounded_sum = np.int64(np.float32(sums[candidate]))  # As in a single list.
            key = (rounded_sum + _SUM_OFFSET) << 32 | (INDEX_MASK - tie_ranks[candidate])
            if key > heap[0] and entry >= excluded_count and tie_ranks[candidate] >= 0:
                replace_min_key(heap, key)
            sums[candidate] = 0
            is_visited[candidate] = False


@kernel
def _visit_item(
    item: int | np.integer, is_visited: Array, visited_items: IndexArray, visited_count: int
) -> int:
    """Append `item` unless it is visited, without a branch. Return the new `visited_count`."""
    visited_items[np.uint64(visited_count)] = item
    visited_count += not is_visited[np.uint64(item)]
    is_visited[np.uint64(item)] = True
    return visited_count
