"""The users with the highest scores for one item."""

import numpy as np

from palate.data.interactions import Interactions
from palate.models.family import Capabilities
from palate.models.scorer import Scorer
from palate.ranking.filters import ItemFilter
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, select_top_k

_MIN_CANDIDATE_COUNT = 480  # Below the batch size at which a scorer imports Numba.
_CANDIDATES_PER_USER = 4
_RECENT_EVENT_COUNT = 8
_RECENCY_DECAY = 0.7


def select_audience(
    ranker: TopNRanker, capabilities: Capabilities, item_index: int, n: int, exclude_history: bool
) -> tuple[IndexArray, FloatArray]:
    """Return the best `n` users and their scores. Many users are first narrowed by cheap estimates."""
    data = ranker.ratings
    user_indices = _find_eligible_users(data, item_index, exclude_history)
    if len(user_indices) > _MIN_CANDIDATE_COUNT:
        estimates = _estimate_scores(ranker, capabilities, item_index, user_indices)
        user_indices = _preselect_users(user_indices, estimates, n)
    return _select_top_users(ranker, capabilities.scorer, item_index, user_indices, n)


def _estimate_scores(
    ranker: TopNRanker, capabilities: Capabilities, item_index: int, user_indices: IndexArray
) -> list[Array]:
    data = ranker.ratings
    estimates: list[Array] = []
    if capabilities.predictor is not None:
        item_indices = np.full_like(user_indices, item_index)
        estimates.append(capabilities.predictor.predict(user_indices, item_indices, None).mean)
        if capabilities.interaction_scorer is None:  # The model ranks by predicted rating.
            return estimates
    similarity = ranker.cooccurrence_similarity
    if data.item_counts[item_index] == 0:
        similarity = capabilities.similarity or similarity
    return estimates + _compute_affinities(data, similarity.compute_similarities(item_index), user_indices)


def _find_eligible_users(data: Interactions, item_index: int, exclude_history: bool) -> IndexArray:
    """Return the users with a history to whom the item may be recommended."""
    is_eligible = data.user_counts > 0
    for matrix in ItemFilter(exclude_history=exclude_history).get_exclusion_matrices(data):
        is_eligible[_find_rows(matrix, item_index)] = False
    return np.flatnonzero(is_eligible).astype(np.int32)


def _compute_affinities(data: Interactions, similarities: Array, user_indices: IndexArray) -> list[Array]:
    """Return cheap estimates of the users' scores, from each item's similarity to the one in question."""
    similarities = similarities.astype(np.float32)
    histories = data.user_item_matrix
    active_users = np.flatnonzero(data.user_counts)
    sums = np.zeros(len(data.users))
    sums[active_users] = np.add.reduceat(similarities.take(histories.indices), histories.indptr[active_users])
    lengths = np.diff(histories.indptr)[user_indices]
    affinities = [sums[user_indices] / np.sqrt(lengths), sums[user_indices] / lengths]
    if not data.is_ordered:
        return affinities
    ends = np.cumsum(data.user_counts)[user_indices]
    counts = data.user_counts[user_indices]
    recent_sums = np.zeros(len(user_indices))
    for age in range(_RECENT_EVENT_COUNT):
        rows = data.sequence_order[ends - 1 - age % counts]
        recent_sums += _RECENCY_DECAY**age * similarities[data.item_indices[rows]]
    return [*affinities, recent_sums]


def _preselect_users(user_indices: IndexArray, estimates: list[Array], n: int) -> IndexArray:
    """Return the ascending candidates for an audience of `n`: those who rank best by any of `estimates`."""
    count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_USER * n)
    best_ranks = np.full(len(user_indices), count)
    for estimate in estimates:
        rows = select_top_k(estimate, count)
        rows = rows[np.argsort(-estimate[rows], kind="stable")]
        best_ranks[rows] = np.minimum(best_ranks[rows], np.arange(len(rows)))
    return user_indices[np.sort(select_top_k(-best_ranks, count))]


def _select_top_users(
    ranker: TopNRanker, scorer: Scorer, item_index: int, user_indices: IndexArray, n: int
) -> tuple[IndexArray, FloatArray]:
    """Return the best `n` of the ascending `user_indices`, with the item's score in their own lists."""
    if len(user_indices) == 0:
        return user_indices, np.empty(0, np.float32)
    item_filter = ItemFilter(np.arange(len(ranker.ratings.items)) == item_index, exclude_history=False)
    blocks = list(ranker.iter_top_n(scorer, user_indices, 1, item_filter, 1))
    scored_users = np.concatenate([block.user_indices for block in blocks])
    scores = np.concatenate([block.items.scores for block in blocks])
    order = np.argsort(-scores, kind="stable")[:n]
    return scored_users[order], scores[order]


def _find_rows(matrix: CSRMatrix, column: int) -> Array:
    return np.searchsorted(matrix.indptr, np.flatnonzero(matrix.indices == column), side="right") - 1
