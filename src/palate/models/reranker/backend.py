"""The sparse operations of a query. NumPy answers a single query; `kernels` has the same for a batch."""

from typing import NamedTuple, Protocol

import numpy as np

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.histories import Histories, expand_ranges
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
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import select_top_k

REPEAT_BONUS = 2.0  # The retrieval score that a user's most weighted own item gains.
MIN_RETRIEVAL_SCORE = 1e-9
NEIGHBOR_COUNT = 100
NEIGHBOR_RADIUS = 200  # A neighbor votes for this many events on each side of the matched event.
VOTE_COUNT = 5


class RetrievalRequest(NamedTuple):
    """The inputs of candidate retrieval for B queries.

    The retrieval score of an item is the sum of: its graph score and its head score, each over the query's
    best; `prior`; and for an item of the history, up to REPEAT_BONUS.

    Attributes:
        window_weights: Shape (B, H).
        repeat_weights: One weight for each event of `histories`.
        head_scores: Shape (B, head_size), for the items `head_items`.
        is_eligible: Shape (item_count,).
        prior_order: The eligible items by descending `prior`.
        excluded_indptr: With `excluded_items`, the items that each query must not retrieve.
    """

    history_indptr: Array
    history_items: IndexArray
    repeat_weights: FloatArray
    window_items: IndexArray
    window_weights: FloatArray
    window_lengths: Array
    head_items: IndexArray
    head_scores: FloatArray
    prior: FloatArray
    is_eligible: Array
    prior_order: IndexArray
    excluded_indptr: Array
    excluded_items: IndexArray


class Backend(Protocol):
    def sum_ease_weights(self, ease: ItemItemModel, histories: Histories) -> Array:
        """Return the fixed-point sums of the int8 weights, shape (B, head_size)."""

    def retrieve(
        self, graph: ItemGraph, request: RetrievalRequest, count: int
    ) -> tuple[IndexArray, FloatArray]:
        """Return the best items, shape (B, count), padded with UNKNOWN_INDEX, and their retrieval scores."""

    def aggregate_edges(
        self, graph: ItemGraph, features: EdgeFeatures, weighted: WeightedHistories, candidates: IndexArray
    ) -> FloatArray:
        """Return the `features` of the edges from each window to its candidates, shape (B, C, F)."""

    def count_neighbor_votes(
        self,
        index: UserIndex,
        items: IndexArray,
        weights: FloatArray,
        exponent: float,
        candidates: IndexArray,
    ) -> FloatArray:
        """Return the votes of the most similar training users, shape (B, C, VOTE_COUNT).

        A user's similarity s is the sum of `weights` over the shared `items`, times their history's length
        to the power `-exponent`. The votes are the sums of s, s² and s⁴, the maximum of s, and the sum of s²
        over the distance by which the candidate follows the matched event.
        """


class NumPyBackend:
    """Needs no compilation, and is the reference for the kernels."""

    def sum_ease_weights(self, ease: ItemItemModel, histories: Histories) -> Array:
        position_lists = np.split(ease.head_positions[histories.item_indices], histories.indptr[1:-1])
        return np.array([ease.ease.sum_weights(positions[positions >= 0]) for positions in position_lists])

    def retrieve(
        self, graph: ItemGraph, request: RetrievalRequest, count: int
    ) -> tuple[IndexArray, FloatArray]:
        candidates = np.full((len(request.window_items), count), UNKNOWN_INDEX, np.int32)
        candidate_scores = np.zeros(candidates.shape, np.float32)
        for query in range(len(candidates)):
            scores = compute_retrieval_scores(graph, request, query)
            scores *= request.is_eligible
            scores[request.excluded_items[slice(*request.excluded_indptr[query : query + 2])]] = 0
            best = select_top_k(scores, count)
            best = best[scores[best] > 0]
            best = best[np.lexsort((best, -scores[best]))]
            candidates[query, : len(best)] = best
            candidate_scores[query, : len(best)] = scores[best]
        return candidates, candidate_scores

    def aggregate_edges(
        self, graph: ItemGraph, features: EdgeFeatures, weighted: WeightedHistories, candidates: IndexArray
    ) -> FloatArray:
        result = np.empty((*candidates.shape, features.feature_count), np.float32)
        sum_count = len(features.channels)
        for query, query_candidates in enumerate(candidates):
            length = weighted.window_lengths[query]
            weights = weighted.window_weights[query, :length]
            edge_weights = gather_edge_weights(graph, weighted.window_items[query, :length], query_candidates)
            result[query, :, sum_count:] = edge_weights[RANDOM_WALK : COSINE + 1].max(axis=2).T
            sums = np.stack([edge_weights @ weights, np.sqrt(edge_weights, out=edge_weights) @ weights])
            result[query, :, :sum_count] = sums[features.is_root, features.channels, :, features.weightings].T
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
        for query, query_candidates in enumerate(candidates):
            is_weighted = weights[query] > 0
            users, similarities, matches = _find_neighbors(
                index, items[query, is_weighted], weights[query, is_weighted], exponent
            )
            starts = np.maximum(index.history_indptr[users], matches - NEIGHBOR_RADIUS)
            stops = np.minimum(index.history_indptr[users + 1], matches + NEIGHBOR_RADIUS)
            events = expand_ranges(starts, stops)
            slots = _map_items_to_slots(query_candidates, len(index.posting_indptr) - 1)[
                index.event_items[events]
            ]
            is_vote = slots != UNKNOWN_INDEX
            slots = slots[is_vote]
            voters = np.repeat(np.arange(len(users)), stops - starts)[is_vote]
            similarity = similarities[voters]
            distances = events[is_vote] - matches[voters]
            following = similarity**2 * (distances > 0) / np.maximum(distances, 1)
            for column, values in enumerate([similarity, similarity**2, similarity**4, following]):
                votes[query, :, column] = np.bincount(slots, values, len(query_candidates))
            np.maximum.at(votes[query, :, -1], slots, similarity)
        return votes


def compute_retrieval_scores(graph: ItemGraph, request: RetrievalRequest, query: int) -> FloatArray:
    """Return the positive retrieval score of every item for one query, eligible or not."""
    item_count = len(request.prior)
    history = slice(*request.history_indptr[query : query + 2])
    own_items, own_slots = np.unique(request.history_items[history], return_inverse=True)
    length = request.window_lengths[query]
    edges, edge_counts = _find_edges(graph, request.window_items[query, :length])
    edge_weights = EDGE_WEIGHT_BY_CODE.take(graph.codes[edges, RETRIEVAL])
    edge_weights *= np.repeat(request.window_weights[query, :length], edge_counts)
    scores = np.bincount(graph.neighbors[edges], edge_weights, item_count).astype(np.float32)
    _scale_by_best_new_item(scores, own_items)
    if len(request.head_items):
        head_scores = np.zeros(item_count, np.float32)
        head_scores[request.head_items] = np.maximum(request.head_scores[query], 0)
        _scale_by_best_new_item(head_scores, own_items)
        scores += head_scores
    scores += request.prior
    own_weights = np.bincount(own_slots, request.repeat_weights[history])
    scores[own_items] = np.minimum(scores[own_items], 1) + REPEAT_BONUS * own_weights / own_weights.max()
    return np.maximum(scores, np.float32(MIN_RETRIEVAL_SCORE), out=scores)


def gather_edge_weights(graph: ItemGraph, items: IndexArray, candidates: IndexArray) -> FloatArray:
    """Return the dense weights from `items` to distinct `candidates`, shape (channel, candidate, item)."""
    edges, edge_counts = _find_edges(graph, items)
    slots = _map_items_to_slots(candidates, len(graph.indptr) - 1).take(graph.neighbors[edges])
    hits = np.flatnonzero(slots != UNKNOWN_INDEX)
    cells = slots[hits] * len(items) + np.repeat(np.arange(len(items)), edge_counts)[hits]
    weights = np.zeros((graph.codes.shape[1], len(candidates) * len(items)), np.float32)
    weights[:, cells] = EDGE_WEIGHT_BY_CODE.take(graph.codes.take(edges[hits], axis=0)).T
    return weights.reshape(-1, len(candidates), len(items))


def _find_edges(graph: ItemGraph, items: IndexArray) -> tuple[Array, Array]:
    starts = graph.indptr[items]
    stops = graph.indptr[items + 1]
    return expand_ranges(starts, stops), stops - starts


def _map_items_to_slots(candidates: IndexArray, item_count: int) -> IndexArray:
    slots = np.full(item_count + 1, UNKNOWN_INDEX, np.int32)  # The last entry absorbs the padding.
    slots[candidates] = np.arange(len(candidates))
    return slots


def _scale_by_best_new_item(scores: FloatArray, own_items: IndexArray) -> None:
    own_scores = scores[own_items]
    scores[own_items] = 0
    best = max(float(scores.max()), MIN_RETRIEVAL_SCORE)
    scores[own_items] = own_scores
    scores /= best


def _find_neighbors(
    index: UserIndex, items: IndexArray, weights: FloatArray, exponent: float
) -> tuple[Array, FloatArray, Array]:
    """Return the nearest users, their similarities, and the offset of each one's first matched event."""
    starts = index.posting_indptr[items]
    stops = index.posting_indptr[items + 1]
    events = index.postings[expand_ranges(starts, stops)]
    users, first_matches, user_slots = np.unique(
        index.event_users[events], return_index=True, return_inverse=True
    )
    overlaps = np.bincount(user_slots, np.repeat(weights, stops - starts), len(users))
    lengths = index.history_indptr[users + 1] - index.history_indptr[users]
    similarities = (overlaps * lengths.astype(float) ** -exponent).astype(np.float32)
    best = select_top_k(similarities, NEIGHBOR_COUNT)
    return users[best], similarities[best], events[first_matches[best]]
