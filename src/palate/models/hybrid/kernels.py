"""The compiled batch version of `RelevanceWeightedScorer.select_top_n`.

Its cost follows the length of a user's history, not the size of the catalog. The kernels address items by
*position*: the EASE head first, then the tail.
"""

import math
from typing import Any

import numpy as np

from palate.data.id_map import invert_permutation
from palate.data.interactions import Interactions
from palate.models.base import FactorMatrices
from palate.models.item_item.ease_kernels import USER_GROUP_SIZE, TiledEASEWeights
from palate.models.item_item.model import (
    FIXED_POINT_SCALE,
    ItemItemModel,
    compute_interaction_scores,
    compute_popularity_weight,
    order_head_first,
)
from palate.models.relevance import LOGISTIC_SLOPE, MAX_Z_SCORE, MIN_STD, RELEVANCE_EXPONENT
from palate.models.scorer import BatchRequest
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray, make_read_only
from palate.utils.jit import kernel
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import argsort_descending

_INITIAL_THRESHOLD_RATIO = 0.3  # Of the highest interaction score. Most lists lie entirely above it.
# The passes over the candidates. The best head items go first, since they raise the score threshold.
_BEST_HEAD_PASS, _REMAINING_HEAD_PASS, _NEIGHBOR_PASS, _POPULARITY_PASS = range(4)


class CandidateGenerator:
    """Reorders a model by position once, for any number of blocks and threads.

    Without `matrices`, candidates are selected by interaction score alone.
    """

    def __init__(
        self,
        ratings: Interactions,
        item_item: ItemItemModel,
        matrices: FactorMatrices | None,
        request: BatchRequest,
    ) -> None:
        item_count = len(ratings.items)
        head_size = len(item_item.ease.item_indices)
        item_order = order_head_first(item_item.ease.item_indices, item_count)
        positions = invert_permutation(item_order, item_count)
        if matrices is not None and item_item.relevance_threshold is not None:
            decision_boundary = item_item.relevance_threshold.decision_boundary
        else:
            no_user_factors = np.zeros((len(ratings.users), 0), np.float32)
            no_item_factors = np.zeros((item_count, 0), np.float32)
            matrices = FactorMatrices(no_user_factors, no_item_factors, no_user_factors, no_item_factors)
            decision_boundary = -1.0  # A mean of 0 with a variance of 0 then has a weight of 1.
        histories = ratings.user_item_matrix
        neighbors = item_item.neighbor_weights
        first_exclusions, second_exclusions = request.exclusions
        # With repeats, the order by row count differs from the order by user count.
        popularity_order = argsort_descending(item_item.popularity[request.eligible_items])
        eligible_positions = positions[request.eligible_items[popularity_order]]
        eligible_tail = eligible_positions[eligible_positions >= head_size]
        self._kernel_arguments = (
            _make_read_only(histories.indptr, histories.indices, positions),
            _make_read_only(
                first_exclusions.indptr,
                first_exclusions.indices,
                second_exclusions.indptr,
                second_exclusions.indices,
            ),
            _make_read_only(neighbors.indptr, positions[neighbors.indices], neighbors.data),
            _make_read_only(request.eligible[item_order], eligible_tail, item_item.popularity[item_order]),
            _make_read_only(
                matrices.user_factors,
                matrices.item_factors[item_order],
                matrices.user_variance_factors,
                matrices.item_variance_factors[item_order],
            ),
            decision_boundary,
        )
        self._item_by_position = np.append(item_order, np.int32(UNKNOWN_INDEX))
        self._user_counts = np.diff(histories.indptr)
        self._popularity = item_item.popularity
        self._ease_weights = TiledEASEWeights(item_item)
        self._histories = histories
        self._head_size = head_size

    def generate_candidates(self, user_indices: IndexArray, width: int) -> tuple[IndexArray, FloatArray]:
        """Return each user's best `width` items, padded with UNKNOWN_INDEX, and their interaction scores."""
        shape = (len(user_indices), width)
        popularity_weights = compute_popularity_weight(self._user_counts[user_indices])
        positions = np.full(shape, UNKNOWN_INDEX, np.int32)
        weight_sums = np.zeros(shape, np.int32)
        scores = np.zeros(shape, np.float32)
        integer_buffers = np.zeros((5, len(self._item_by_position)), np.int32)
        scratch_buffers = (*integer_buffers, np.zeros(self._head_size, np.float32))
        for rows in make_batch_slices(len(user_indices), USER_GROUP_SIZE):
            offsets, history_lengths = self._histories.gather_rows(user_indices[rows])
            head_sums = self._ease_weights.compute_sums(self._histories.indices[offsets], history_lengths)
            _select_candidates(
                user_indices[rows],
                popularity_weights[rows],
                head_sums,
                *self._kernel_arguments,
                scratch_buffers,
                positions[rows],
                weight_sums[rows],
                scores[rows],
            )
        item_indices = self._item_by_position[positions]
        popularity = self._popularity[item_indices]
        return item_indices, compute_interaction_scores(weight_sums, popularity_weights[:, None], popularity)


def _make_read_only(*arrays: Array) -> tuple[Array, ...]:
    return tuple(map(make_read_only, arrays))


@kernel
def _select_candidates(
    user_indices: IndexArray,
    popularity_weights: FloatArray,
    head_sums: Array,
    histories: Any,
    exclusions: Any,
    neighbors: Any,
    item_data: Any,
    matrices: Any,
    decision_boundary: float,
    scratch_buffers: Any,
    top_positions: IndexArray,
    top_weight_sums: Array,
    top_scores: FloatArray,
) -> None:
    """Fill each user's row of `top_positions`, best first, with fixed-point sums and approximate scores.

    `scratch_buffers` start as zeros. Beyond the head, `weight_sums` is zero again after each user.
    """
    history_indptr, history_items, position_by_item = histories
    first_indptr, first_excluded_items, second_indptr, second_excluded_items = exclusions
    neighbor_indptr, neighbor_positions, neighbor_weights = neighbors
    eligible, tail_by_popularity, popularity = item_data
    user_factors, item_factors, user_variance_factors, item_variance_factors = matrices
    weight_sums, visited, queued, tail_queue, head_queue, head_scores = scratch_buffers
    head_size = len(head_scores)
    last_rank = top_positions.shape[1] - 1

    for row in range(len(user_indices)):
        user = user_indices[row]
        marker = user + 1  # Unique per user, so `visited` and `queued` need no clearing.
        popularity_weight = popularity_weights[row]
        for offset in range(first_indptr[user], first_indptr[user + 1]):
            visited[position_by_item[first_excluded_items[offset]]] = marker
        for offset in range(second_indptr[user], second_indptr[user + 1]):
            visited[position_by_item[second_excluded_items[offset]]] = marker
        for position in range(head_size):
            weight_sums[position] = head_sums[row, position]
        tail_count = 0
        for offset in range(history_indptr[user], history_indptr[user + 1]):
            item = history_items[offset]
            for entry in range(neighbor_indptr[item], neighbor_indptr[item + 1]):
                neighbor = np.uint32(neighbor_positions[np.uint64(entry)])
                weight_sums[neighbor] += neighbor_weights[np.uint64(entry)]
                tail_queue[np.uint64(tail_count)] = neighbor
                tail_count += (queued[neighbor] != marker) & (neighbor >= head_size)
                queued[neighbor] = marker

        max_head_score = _compute_head_scores(
            weight_sums, popularity, eligible, visited, marker, popularity_weight, head_scores
        )
        initial_threshold = max_head_score * _INITIAL_THRESHOLD_RATIO
        threshold = np.float32(0)
        for current_pass in range(_POPULARITY_PASS + 1):
            count = 0
            if current_pass == _BEST_HEAD_PASS:
                count = _find_scores_above(head_scores, np.float32(initial_threshold), head_queue)
            elif current_pass == _REMAINING_HEAD_PASS:
                if threshold < initial_threshold:
                    count = _find_scores_above(head_scores, threshold, head_queue)
            elif current_pass == _NEIGHBOR_PASS:
                count = tail_count
            else:
                count = len(tail_by_popularity)
            for index in range(count):
                if current_pass < _NEIGHBOR_PASS:
                    position = head_queue[index]
                elif current_pass == _NEIGHBOR_PASS:
                    position = tail_queue[index]
                else:
                    position = tail_by_popularity[index]
                upper_bound = (
                    np.float32(max(weight_sums[position], 0)) * FIXED_POINT_SCALE
                    + popularity_weight * popularity[position]
                )
                if upper_bound <= threshold and current_pass == _POPULARITY_PASS:
                    break
                if upper_bound <= threshold or visited[position] == marker or not eligible[position]:
                    continue
                visited[position] = marker
                mean = variance = np.float32(0)
                for k in range(user_factors.shape[1]):
                    mean += user_factors[np.uint32(user), k] * item_factors[np.uint32(position), k]
                for k in range(user_variance_factors.shape[1]):
                    variance += user_variance_factors[user, k] * item_variance_factors[position, k]
                sd = math.sqrt(variance) + MIN_STD
                z_score = min((decision_boundary - float(mean)) / sd, float(MAX_Z_SCORE))
                odds_against = math.exp(np.float32(LOGISTIC_SLOPE * z_score))
                score = upper_bound * (np.float32(1) + odds_against) ** np.float32(-RELEVANCE_EXPONENT)
                if score > threshold:
                    rank = last_rank
                    while rank and top_scores[row, rank - 1] < score:
                        top_scores[row, rank] = top_scores[row, rank - 1]
                        top_positions[row, rank] = top_positions[row, rank - 1]
                        rank -= 1
                    top_scores[row, rank] = score
                    top_positions[row, rank] = position
                    threshold = top_scores[row, last_rank]
        for rank in range(last_rank + 1):
            top_weight_sums[row, rank] = weight_sums[top_positions[row, rank]]
        for index in range(tail_count):
            weight_sums[tail_queue[index]] = 0


@kernel
def _compute_head_scores(
    weight_sums: Array,
    popularity: FloatArray,
    eligible: Array,
    visited: Array,
    marker: int,
    popularity_weight: float,
    head_scores: FloatArray,
) -> float:
    """Fill `head_scores` with interaction scores, 0 for excluded items. Return the approximate maximum."""
    max_sum = np.int32(0)
    for position in range(len(head_scores)):
        is_candidate = eligible[position] & (visited[position] != np.int32(marker))
        weight_sum = np.int32(max(weight_sums[position], np.int32(0)) * is_candidate)
        popularity_term = popularity_weight * popularity[position] * np.float32(is_candidate)
        head_scores[position] = np.float32(weight_sum) * FIXED_POINT_SCALE + popularity_term
        max_sum = max(max_sum, weight_sum)
    return float(max_sum * FIXED_POINT_SCALE)


@kernel
def _find_scores_above(scores: FloatArray, threshold: np.float32, positions: IndexArray) -> int:
    """Write the positions of the scores above `threshold` without branching, and return their count."""
    count = 0
    for position in range(len(scores)):
        positions[np.uint64(count)] = position
        count += scores[position] > threshold
    return count
