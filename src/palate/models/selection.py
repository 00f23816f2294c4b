"""Sorting and candidate tables, shared by the default top-N path and the scorers' fast paths."""

from collections.abc import Iterable

import numpy as np

from palate.data.pair_keys import compute_pair_keys
from palate.models.base import Query
from palate.models.scorer import BatchRequest, ScoredItems, Scorer, TopNBlock
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, select_top_k

_EXTRA_CANDIDATE_COUNT = 2  # Beyond n, in case rounding swaps the last ranks.


def argsort_by_score(item_indices: IndexArray, scores: FloatArray, item_counts: Array) -> Array:
    """Sort along the last axis by descending score, then descending rating count, then index."""
    return np.lexsort((item_indices, -item_counts[item_indices], -scores))


def sort_and_truncate(items: ScoredItems, n: int, item_counts: Array) -> ScoredItems:
    return items.select_rows(argsort_by_score(items.item_indices, items.scores, item_counts)[:n])


def select_top_n(
    scorer: Scorer,
    query: Query,
    n: int,
    eligible: Array | None,
    excluded_items: IndexArray,
    items_by_popularity: IndexArray,
    item_counts: Array,
) -> ScoredItems:
    """Call the `TopNSelector` of `scorer`. Without one, score all candidates."""
    if scorer.top_n_selector is not None:
        return scorer.top_n_selector.select_top_n(query, n, eligible, excluded_items)
    is_candidate = np.ones(len(item_counts), bool) if eligible is None else eligible.copy()
    is_candidate[excluded_items] = False
    # In popularity order, so that `select_top_k` breaks ties by rating count.
    scored = scorer.score_items(query, items_by_popularity[is_candidate[items_by_popularity]])
    return sort_and_truncate(scored.select_rows(select_top_k(scored.scores, n)), n, item_counts)


def compute_ranks(sorted_users: Array) -> Array:
    """Number the rows of each user from 1."""
    return np.arange(1, len(sorted_users) + 1) - np.searchsorted(sorted_users, sorted_users)


def gather_pairs(matrices: Iterable[CSRMatrix], user_indices: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the entries of `user_indices` in `matrices`, as offsets into `user_indices` and as items."""
    row_parts = []
    item_parts = []
    for matrix in matrices:
        offsets, counts = matrix.gather_rows(user_indices)
        row_parts.append(np.repeat(np.arange(len(user_indices), dtype=np.int32), counts))
        item_parts.append(matrix.indices[offsets])
    return np.concatenate(row_parts), np.concatenate(item_parts)


def contains_pairs(
    members: tuple[Array, IndexArray], pairs: tuple[Array, IndexArray], shape: tuple[int, int]
) -> Array:
    """Return whether each of `pairs` is among `members`. Both are rows and items of a matrix of `shape`."""
    member_keys = np.sort(compute_pair_keys(*members, *shape))
    keys = compute_pair_keys(*pairs, *shape)
    if len(member_keys) == 0:
        return np.zeros(len(keys), bool)
    return member_keys.take(np.searchsorted(member_keys, keys), mode="clip") == keys


def get_candidate_count(n: int, eligible_count: int) -> int:
    """Return the width of a candidate table for lists of length `n`."""
    return max(1, min(n + _EXTRA_CANDIDATE_COUNT, eligible_count))


def build_candidate_table(
    request: BatchRequest, row_count: int, rows: Array, item_indices: IndexArray
) -> IndexArray:
    """Return each row's first items, padded with UNKNOWN_INDEX. `rows` ascend."""
    width = get_candidate_count(request.n, len(request.eligible_items))
    table = np.full((row_count, width), UNKNOWN_INDEX, np.int32)
    columns = np.arange(len(rows)) - np.searchsorted(rows, np.arange(row_count))[rows]
    fits = columns < width
    table[rows[fits], columns[fits]] = item_indices[fits]
    return table


def select_from_shared_order(
    request: BatchRequest, user_indices: IndexArray, ordered_items: IndexArray
) -> IndexArray:
    """Return the candidate table of the first `ordered_items` that are not excluded for each user."""
    row_count = len(user_indices)
    excluded_rows, excluded_items = gather_pairs(request.exclusions, user_indices)
    width = get_candidate_count(request.n, len(request.eligible_items))
    prefix_lengths = np.minimum(width + np.bincount(excluded_rows, minlength=row_count), len(ordered_items))
    rows = np.repeat(np.arange(row_count), prefix_lengths)
    row_starts = np.repeat(np.cumsum(prefix_lengths) - prefix_lengths, prefix_lengths)
    item_indices = ordered_items[np.arange(len(rows)) - row_starts]
    shape = row_count, len(request.eligible)
    is_kept = ~contains_pairs((excluded_rows, excluded_items), (rows, item_indices), shape)
    return build_candidate_table(request, row_count, rows[is_kept], item_indices[is_kept])


def rank_candidates(
    user_indices: IndexArray, candidates: ScoredItems, n: int, item_counts: Array
) -> TopNBlock:
    """Keep each user's best `n` of `candidates`, a flattened table with one padded row per user."""
    table = candidates.item_indices.reshape(len(user_indices), -1)
    sort_keys = np.where(table == UNKNOWN_INDEX, -np.inf, candidates.scores.reshape(table.shape))
    columns = argsort_by_score(table, sort_keys, item_counts)[:, :n]
    offsets = columns + table.shape[1] * np.arange(len(user_indices))[:, None]
    is_item = candidates.item_indices[offsets] != UNKNOWN_INDEX
    rows, positions = np.nonzero(is_item)
    return TopNBlock(user_indices[rows], positions + 1, candidates.select_rows(offsets[is_item]))
