"""The compiled `Backend`. Its work follows the histories, not the size of the catalog.

Unsigned indices skip Numba's check for negative ones. A counter starts from `np.int64`, since a literal 0
would compile each callee a second time.
"""

import numpy as np

from palate.models.item_item.ease_kernels import TiledEASEWeights
from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.backend import (
    MIN_RETRIEVAL_SCORE,
    NEIGHBOR_COUNT,
    NEIGHBOR_RADIUS,
    REPEAT_BONUS,
    VOTE_COUNT,
    RetrievalRequest,
)
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_graph import (
    COSINE,
    EDGE_WEIGHT_BY_CODE,
    RANDOM_WALK,
    RETRIEVAL,
    EdgeFeatures,
    ItemGraph,
)
from palate.models.reranker.signals import UserIndex
from palate.models.reranker.weighting import WeightedHistories
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray, make_read_only
from palate.utils.jit import kernel, subroutine
from palate.utils.top_k import INDEX_MASK, select_top_keys, unpack_keys

_WEIGHTS_AND_ROOTS = np.stack([EDGE_WEIGHT_BY_CODE, np.sqrt(EDGE_WEIGHT_BY_CODE)])


class NumbaBackend:
    def __init__(self, ease: ItemItemModel | None) -> None:
        self._tiled_ease = None if ease is None else TiledEASEWeights(ease)

    def sum_ease_weights(self, ease: ItemItemModel, histories: Histories) -> Array:
        assert self._tiled_ease is not None
        sums = self._tiled_ease.compute_sums(histories.item_indices, histories.lengths)
        return sums[:, : len(ease.ease.item_indices)]

    def retrieve(
        self, graph: ItemGraph, request: RetrievalRequest, count: int
    ) -> tuple[IndexArray, FloatArray]:
        keys = np.empty((len(request.window_items), count), np.int64)
        scores, own_weights, touched_scores = np.zeros((3, len(request.prior) + 1), np.float32)
        touched = np.empty(len(scores), np.int32)
        _retrieve(
            _make_read_only(graph),
            _make_read_only(request),
            scores,
            own_weights,
            touched,
            touched_scores,
            keys,
        )
        return unpack_keys(keys)

    def aggregate_edges(
        self, graph: ItemGraph, features: EdgeFeatures, weighted: WeightedHistories, candidates: IndexArray
    ) -> FloatArray:
        result = np.zeros((*candidates.shape, features.feature_count), np.float32)
        _aggregate_edges(
            _make_read_only(graph),
            features.channels.astype(np.uint8),
            features.is_root.astype(np.uint8),
            weighted.window_items,
            np.ascontiguousarray(weighted.window_weights[:, :, features.weightings]),
            weighted.window_lengths,
            np.ascontiguousarray(candidates),
            np.full(len(graph.indptr), UNKNOWN_INDEX, np.int32),
            result,
        )
        return result

    def count_neighbor_votes(
        self,
        index: UserIndex,
        items: IndexArray,
        weights: FloatArray,
        exponent: float,
        candidates: IndexArray,
    ) -> FloatArray:
        votes = np.zeros((*candidates.shape, VOTE_COUNT), np.float32)
        length_discounts = np.maximum(np.diff(index.history_indptr), 1).astype(np.float32) ** -exponent
        overlaps, similarities = np.zeros((2, len(index.history_indptr)), np.float32)
        users, matches = np.zeros((2, len(index.history_indptr)), np.int32)
        slots = np.full(len(index.posting_indptr), UNKNOWN_INDEX, np.int32)
        scratch = overlaps, similarities, users, matches, slots, np.empty(NEIGHBOR_COUNT, np.int64)
        _count_neighbor_votes(
            _make_read_only(index),
            length_discounts,
            items,
            weights,
            np.ascontiguousarray(candidates),
            scratch,
            votes,
        )
        return votes


def _make_read_only[Arrays: (ItemGraph, RetrievalRequest, UserIndex)](arrays: Arrays) -> Arrays:
    return type(arrays)(*map(make_read_only, arrays))


@kernel
def _retrieve(
    graph: ItemGraph,
    request: RetrievalRequest,
    scores: FloatArray,
    own_weights: FloatArray,
    touched: IndexArray,
    touched_scores: FloatArray,
    keys: Array,
) -> None:
    """`scores` and `own_weights` are zero between queries. A touched item's score is never exactly zero."""
    indptr, neighbors, codes = graph
    history_items, head_items, prior = request.history_items, request.head_items, request.prior
    tiny = np.float32(1e-30)
    for query in range(len(keys)):
        count = int(np.int64(0))
        for slot in range(request.window_lengths[query]):
            item = request.window_items[query, slot]
            weight = request.window_weights[query, slot]
            for edge in range(np.uint64(indptr[item]), np.uint64(indptr[item + 1])):
                neighbor = np.uint32(neighbors[edge])
                touched[np.uint64(count)] = neighbor
                count += scores[neighbor] == 0
                scores[neighbor] += max(weight * EDGE_WEIGHT_BY_CODE[codes[edge, RETRIEVAL]], tiny)

        best_own_weight = tiny
        for event in range(request.history_indptr[query], request.history_indptr[query + 1]):
            item = history_items[event]
            count = _touch(item, scores, touched, count)
            own_weights[item] += request.repeat_weights[event]
            best_own_weight = max(best_own_weight, own_weights[item])

        best_score = np.float32(MIN_RETRIEVAL_SCORE)
        for entry in range(count):
            item = np.uint32(touched[entry])
            best_score = max(best_score, scores[item] * (own_weights[item] == 0))

        best_head_score = np.float32(MIN_RETRIEVAL_SCORE)
        head_scores = request.head_scores[query]
        for position in range(len(head_items)):
            if head_scores[position] > best_head_score and own_weights[head_items[position]] == 0:
                best_head_score = head_scores[position]
        for position in range(len(head_items)):
            item = np.uint32(head_items[position])
            touched[np.uint64(count)] = item
            count += scores[item] == 0
            scores[item] += max(head_scores[position] * (best_score / best_head_score), tiny)

        # An item that nothing touched has only its prior, so only the first few of those can be retrieved.
        excluded = request.excluded_items[request.excluded_indptr[query] : request.excluded_indptr[query + 1]]
        for item in request.prior_order[: keys.shape[1] + len(excluded)]:
            count = _touch(item, scores, touched, count)
        for item in excluded:
            if scores[item] != 0:
                scores[item] = -1

        for entry in range(count):
            item = np.uint32(touched[entry])
            score = scores[item] / best_score + prior[item]
            if own_weights[item] > 0:
                score = (
                    min(score, np.float32(1)) + np.float32(REPEAT_BONUS) * own_weights[item] / best_own_weight
                )
            is_eligible = request.is_eligible[item] & (scores[item] > 0)
            touched_scores[entry] = max(score, np.float32(MIN_RETRIEVAL_SCORE)) if is_eligible else 0
            scores[item] = 0
            own_weights[item] = 0
        select_top_keys(touched, touched_scores, count, keys[query])


@subroutine
def _touch(item: int, scores: FloatArray, touched: IndexArray, count: int) -> int:
    if scores[item] != 0:
        return count
    scores[item] = 1e-30
    touched[count] = item
    return count + 1


@kernel
def _aggregate_edges(
    graph: ItemGraph,
    channels: Array,
    is_root: Array,
    window_items: IndexArray,
    feature_weights: FloatArray,
    window_lengths: Array,
    candidates: IndexArray,
    slots: IndexArray,
    result: FloatArray,
) -> None:
    """`feature_weights` has the shape (B, H, summed_feature_count)."""
    indptr, neighbors, codes = graph
    sum_count = len(channels)
    for query in range(len(candidates)):
        for slot in range(candidates.shape[1]):
            slots[candidates[query, slot]] = slot
        for event in range(window_lengths[query]):
            item = window_items[query, event]
            weights = feature_weights[query, event]
            for edge in range(np.uint64(indptr[item]), np.uint64(indptr[item + 1])):
                if slots[np.uint32(neighbors[edge])] < 0:
                    continue
                row = np.uint32(slots[np.uint32(neighbors[edge])])
                for feature in range(sum_count):
                    edge_weight = _WEIGHTS_AND_ROOTS[is_root[feature], codes[edge, channels[feature]]]
                    result[query, row, feature] += weights[feature] * edge_weight
                for offset, channel in enumerate((RANDOM_WALK, COSINE)):
                    column = np.uint32(sum_count + offset)
                    edge_weight = EDGE_WEIGHT_BY_CODE[codes[edge, channel]]
                    result[query, row, column] = max(result[query, row, column], edge_weight)
        for item in candidates[query]:
            slots[item] = UNKNOWN_INDEX


@kernel
def _count_neighbor_votes(
    index: UserIndex,
    length_discounts: FloatArray,
    items: IndexArray,
    weights: FloatArray,
    candidates: IndexArray,
    scratch: tuple[FloatArray, FloatArray, IndexArray, IndexArray, IndexArray, Array],
    votes: FloatArray,
) -> None:
    history_indptr, event_items, event_users, posting_indptr, postings = index
    overlaps, similarities, users, matches, slots, heap = scratch
    for query in range(len(candidates)):
        count = int(np.int64(0))
        for slot in range(items.shape[1]):
            item = items[query, slot]
            if weights[query, slot] <= 0:
                continue
            for event in postings[posting_indptr[item] : posting_indptr[item + 1]]:
                user = np.uint32(event_users[np.uint32(event)])
                if overlaps[user] == 0:
                    users[count] = user
                    matches[user] = event
                    count += 1
                overlaps[user] += weights[query, slot]
        for entry in range(count):
            similarities[entry] = overlaps[users[entry]] * length_discounts[users[entry]]
        select_top_keys(users, similarities, count, heap)

        for slot in range(candidates.shape[1]):
            slots[candidates[query, slot]] = slot
        for key in heap:
            if key == 0:
                continue
            user = INDEX_MASK - (key & INDEX_MASK)
            similarity = overlaps[user] * length_discounts[user]
            squared = similarity * similarity
            start = max(history_indptr[user], matches[user] - NEIGHBOR_RADIUS)
            for event in range(start, min(history_indptr[user + 1], matches[user] + NEIGHBOR_RADIUS)):
                slot = slots[np.uint32(event_items[np.uint64(event)])]
                if slot >= 0:
                    votes[query, slot, 0] += similarity
                    votes[query, slot, 1] += squared
                    votes[query, slot, 2] += squared * squared
                    if event > matches[user]:
                        votes[query, slot, 3] += squared / (event - matches[user])
                    votes[query, slot, 4] = max(votes[query, slot, 4], similarity)
        for item in candidates[query]:
            slots[item] = UNKNOWN_INDEX
        for entry in range(count):
            overlaps[users[entry]] = 0
