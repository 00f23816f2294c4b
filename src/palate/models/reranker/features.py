"""Build the retrieval request for a batch of histories, and compute the network's features of candidates.

A feature depends only on the query and the item. So a filter or a longer list never changes an item's score.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from palate.data.pair_keys import compute_pair_keys
from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.models.reranker.backend import Backend, RetrievalRequest
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_graph import ADJACENT, BACKWARD, COSINE, FORWARD, RANDOM_WALK, EdgeFeatures
from palate.models.reranker.signals import CollaborativeSignals, DenseWeights, ItemStatistics
from palate.models.reranker.weighting import (
    FAST_DECAY,
    LAST,
    SECOND_LAST,
    SLOW_DECAY,
    UNIFORM,
    WeightedHistories,
    Weighting,
)
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, build_csr_matrix

_ORDERED_EDGE_FEATURES = [  # Rows of `EdgeFeatures`.
    *((FORWARD, weighting, 0) for weighting in (UNIFORM, SLOW_DECAY, FAST_DECAY, LAST, SECOND_LAST)),
    *((BACKWARD, weighting, 0) for weighting in (SLOW_DECAY, FAST_DECAY, LAST)),
    *((ADJACENT, weighting, 0) for weighting in (FAST_DECAY, LAST, SECOND_LAST)),
    *((channel, weighting, 1) for channel in (FORWARD, COSINE) for weighting in (SLOW_DECAY, FAST_DECAY)),
]
_POPULARITY_WEIGHT = 0.03  # Of the prior in a retrieval score. A trend has the weight 1.


class QueryBatch(NamedTuple):
    """B weighted histories, and their EASE scores, shape (B, head_size)."""

    weighted: WeightedHistories
    head_scores: FloatArray

    def select_rows(self, rows: Array, extractor: FeatureExtractor) -> QueryBatch:
        weighted = extractor.weighting.weight_histories(
            self.weighted.histories.select_rows(rows), extractor.signals.item_counts
        )
        return QueryBatch(weighted, self.head_scores[rows])


class Features(NamedTuple):
    of_candidates: FloatArray  # Shape (B, C, candidate_feature_count).
    of_queries: FloatArray  # Shape (B, query_feature_count).


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    weighting: Weighting
    signals: CollaborativeSignals
    statistics: ItemStatistics
    has_repeats: bool

    def prepare_queries(self, histories: Histories, backend: Backend) -> QueryBatch:
        """None of `histories` may be empty."""
        weighted = self.weighting.weight_histories(histories, self.signals.item_counts)
        ease = self.signals.ease
        if ease is None:
            return QueryBatch(weighted, np.zeros((len(histories), 0), np.float32))
        sums = backend.sum_ease_weights(ease, histories)
        overflow = self._ease_overflow
        offsets, counts = overflow.gather_rows(histories.item_indices)
        np.add.at(
            sums, (np.repeat(histories.rows, counts), overflow.indices[offsets]), overflow.data[offsets]
        )
        return QueryBatch(weighted, np.multiply(sums, FIXED_POINT_SCALE, dtype=np.float32))

    def build_request(
        self, batch: QueryBatch, is_eligible: Array | None, excluded: CSRMatrix
    ) -> RetrievalRequest:
        weighted = batch.weighted
        prior_order = self.statistics.prior_order
        ease = self.signals.ease
        return RetrievalRequest(
            history_indptr=weighted.histories.indptr,
            history_items=weighted.histories.item_indices,
            repeat_weights=weighted.event_weights @ self.retrieval_blend,
            window_items=weighted.window_items,
            window_weights=weighted.window_weights @ self.retrieval_blend,
            window_lengths=weighted.window_lengths,
            head_items=np.zeros(0, np.int32) if ease is None else ease.ease.item_indices,
            head_scores=batch.head_scores,
            prior=self._weighted_prior,
            is_eligible=self._all_items if is_eligible is None else is_eligible,
            prior_order=prior_order if is_eligible is None else prior_order[is_eligible[prior_order]],
            excluded_indptr=excluded.indptr,
            excluded_items=excluded.indices,
        )

    def extract(self, batch: QueryBatch, candidates: IndexArray, backend: Backend) -> Features:
        """`candidates` has the shape (B, C), with distinct items in a row. Padding gets any value."""
        weighted = batch.weighted
        signals = self.signals
        scores = [backend.aggregate_edges(signals.graph, self._edge_features, weighted, candidates)]
        scores.append(self._compute_embedding_scores(weighted, candidates))
        if self.has_repeats:
            scores.append(_sum_repeat_weights(weighted, candidates, len(signals.item_counts)))
        if signals.next_item_weights is not None:
            scores.append(_sum_dense_weights(signals.next_item_weights, weighted, candidates))
        if signals.ease is not None:
            ease = signals.ease.ease
            head_positions = signals.ease.head_positions[candidates]
            head_scores = np.take_along_axis(batch.head_scores, head_positions, axis=1)
            head_scores *= head_positions >= 0
            scores.append(head_scores[:, :, None])
            if self.weighting.column_count > 1:
                step = float(ease.quantization_step * FIXED_POINT_SCALE)
                dense_weights = DenseWeights(signals.ease.head_positions, ease.weights, step)
                scores.append(_sum_dense_weights(dense_weights, weighted, candidates))
        if signals.user_index is not None:
            scores.append(self._count_neighbor_votes(weighted, candidates, backend))

        # The signed square root compresses the heavy tails of the scores.
        stacked_scores = np.concatenate(scores, axis=2)
        roots = np.copysign(np.sqrt(np.abs(stacked_scores)), stacked_scores)
        of_candidates = np.concatenate([roots, self._item_features.take(candidates, axis=0)], axis=2)
        return Features(of_candidates, self._compute_query_features(weighted))

    @cached_property
    def retrieval_blend(self) -> FloatArray:
        """The share of each weighting in the retrieval score."""
        blend = np.zeros(self.weighting.column_count, np.float32)
        blend[UNIFORM] = 1
        if self.weighting.time_scales:
            blend[[SLOW_DECAY, FAST_DECAY]] = 0.5, 0.25
        elif self.weighting.is_ordered:
            blend[[SLOW_DECAY, FAST_DECAY, LAST]] = 1
        return blend

    def _compute_embedding_scores(self, weighted: WeightedHistories, candidates: IndexArray) -> FloatArray:
        """Return the mean cosines and the dot products between the window and the candidates."""
        directions, norms = self.signals.embeddings
        item_counts = self.signals.item_counts
        items = weighted.window_items
        weights = weighted.window_weights
        scaled_weights = weights * (norms[items] / np.sqrt(item_counts[items]))[:, :, None]
        both_weights = np.concatenate([weights, scaled_weights], axis=2) / 127**2
        user_vectors = directions.take(items, axis=0).astype(np.float32).mT @ both_weights
        products = directions.take(candidates, axis=0).astype(np.float32) @ user_vectors
        candidate_scales = norms[candidates] * item_counts[candidates] ** 0.25
        products[:, :, weights.shape[2] :] *= candidate_scales[:, :, None]
        return products

    def _count_neighbor_votes(
        self, weighted: WeightedHistories, candidates: IndexArray, backend: Backend
    ) -> FloatArray:
        assert self.signals.user_index is not None
        column, exponent = (FAST_DECAY, 0.25) if self.weighting.is_ordered else (UNIFORM, 0.5)
        weights = (
            weighted.window_weights[:, :, column] * self.signals.item_counts[weighted.window_items] ** -0.25
        )
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        return backend.count_neighbor_votes(
            self.signals.user_index, weighted.window_items, weights, exponent, candidates
        )

    def _compute_query_features(self, weighted: WeightedHistories) -> FloatArray:
        histories = weighted.histories
        window_features = self._item_features.take(weighted.window_items, axis=0)
        column = SLOW_DECAY if self.weighting.is_ordered else UNIFORM
        mean_item_features = (weighted.window_weights[:, None, :, column] @ window_features)[:, 0]
        columns = [np.log(histories.lengths), np.log1p(weighted.totals), mean_item_features]
        if self.weighting.time_scales:
            assert histories.timestamps is not None
            last_timestamps = histories.timestamps[histories.indptr[1:] - 1]
            idle_seconds = np.maximum(self.statistics.timestamp - last_timestamps, 0)
            active_seconds = last_timestamps - histories.timestamps[histories.indptr[:-1]]
            time_unit = self.weighting.time_scales[0] / 40
            columns += [np.log1p(idle_seconds / time_unit), np.log1p(active_seconds / time_unit)]
        return np.column_stack(columns).astype(np.float32)

    @cached_property
    def _edge_features(self) -> EdgeFeatures:
        features = [(RANDOM_WALK, column, 0) for column in range(self.weighting.column_count)]
        features += [(COSINE, UNIFORM, 0), (RANDOM_WALK, UNIFORM, 1), (COSINE, UNIFORM, 1)]
        if self.weighting.is_ordered:
            features += _ORDERED_EDGE_FEATURES
        return EdgeFeatures(*np.array(features).T)

    @cached_property
    def _item_features(self) -> FloatArray:
        signals = self.signals
        log_norms = np.log(signals.embeddings.norms / np.sqrt(signals.item_counts) + 1e-5)
        return np.column_stack([self.statistics.features, log_norms])

    @cached_property
    def _weighted_prior(self) -> FloatArray:
        return self.statistics.prior * np.float32(1 if self.weighting.time_scales else _POPULARITY_WEIGHT)

    @cached_property
    def _ease_overflow(self) -> CSRMatrix:
        """The parts of the EASE weights that int8 cannot hold, from each item to head positions."""
        assert self.signals.ease is not None
        ease = self.signals.ease.ease
        rows, columns, weights = ease.overflow_weights.astype(np.int32).T
        items = ease.item_indices[rows]
        return build_csr_matrix(
            items, columns, np.bincount(items, minlength=len(self.statistics.prior)), weights
        )

    @cached_property
    def _all_items(self) -> Array:
        return np.ones(len(self.statistics.prior), bool)


def _sum_dense_weights(
    dense: DenseWeights, weighted: WeightedHistories, candidates: IndexArray
) -> FloatArray:
    rows = dense.head_positions[weighted.window_items]
    columns = dense.head_positions[candidates]
    offsets = (np.maximum(rows, 0) * dense.weights.shape[1])[:, :, None] + np.maximum(columns, 0)[:, None, :]
    weights = weighted.window_weights * (rows >= 0)[:, :, None]
    sums = dense.weights.take(offsets).astype(np.float32).mT @ weights
    sums *= ((columns >= 0) * np.float32(dense.step))[:, :, None]
    return sums


def _find_candidate_slots(candidates: IndexArray, rows: Array, items: IndexArray, item_count: int) -> Array:
    """Return the flat offset in `candidates` of each pair of `rows` and `items`, or UNKNOWN_INDEX."""
    shape = len(candidates), item_count + 1  # The extra column gives padding a key that no item has.
    candidate_rows = np.repeat(np.arange(len(candidates), dtype=np.int32), candidates.shape[1])
    candidate_keys = compute_pair_keys(candidate_rows, candidates.ravel(), *shape)
    keys = compute_pair_keys(rows, items, *shape)
    order = np.argsort(candidate_keys)
    slots = order.take(np.searchsorted(candidate_keys[order], keys), mode="clip")
    return np.where(candidate_keys[slots] == keys, slots, UNKNOWN_INDEX)


def _sum_repeat_weights(weighted: WeightedHistories, candidates: IndexArray, item_count: int) -> FloatArray:
    """Return the weighted number of times that each candidate occurs in its whole history."""
    histories = weighted.histories
    slots = _find_candidate_slots(candidates, histories.rows, histories.item_indices, item_count)
    is_repeat = slots != UNKNOWN_INDEX
    slots = slots[is_repeat]
    sums = [np.bincount(slots, weights, candidates.size) for weights in weighted.event_weights[is_repeat].T]
    return np.stack(sums, axis=1, dtype=np.float32).reshape(*candidates.shape, -1)
