"""The `Scorer` of the learned two-stage ranker."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.models.base import PredictiveDistribution, Query
from palate.models.hybrid.histories import build_query_history, gather_user_histories
from palate.models.hybrid.relevance_weighted import RelevanceWeightedScorer, replace_lists
from palate.models.recency import index_rows_by_user
from palate.models.reranker.backend import Backend, NumPyBackend
from palate.models.reranker.features import QueryBatch
from palate.models.reranker.model import Reranker
from palate.models.scorer import BatchPlan, BatchRequest, ScoredItems, Scorer, TopNBlock
from palate.models.selection import gather_pairs, rank_candidates, sort_and_truncate
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, build_csr_matrix

_MIN_KERNEL_USER_COUNT = 500  # Fewer users are ranked in less time than importing Numba takes.
_MAX_BLOCK_SIZE = 256
_MAX_CANDIDATES_PER_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class TwoStageScorer(Scorer):
    """score = P(interaction), times P(rating is relevant) if `fallback` has a rating predictor.

    Attributes:
        fallback: Answers the queries that the network never saw: a history with no item that has events,
            and one with no order or no times where the training data had them.
    """

    reranker: Reranker
    fallback: RelevanceWeightedScorer

    @property
    def top_n_selector(self) -> Self:
        return self

    @property
    def batch_selector(self) -> Self:
        return self

    @property
    def explainer(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        if self._needs_fallback(query):
            return self.fallback.score_items(query, item_indices)
        if item_indices is None:
            item_indices = np.arange(len(self.fallback.ratings.items), dtype=np.int32)
        scores = self.reranker.score_items(self._prepare_query(query), item_indices, query.is_session)
        return self._weight_scores(query, item_indices, scores)

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        if self._needs_fallback(query):
            return self.fallback.select_top_n(query, n, eligible, excluded_items)
        excluded = CSRMatrix(np.array([0, len(excluded_items)]), excluded_items, np.zeros(0))
        candidates, scores = self.reranker.score_candidates(
            self._prepare_query(query), eligible, excluded, 2 * n, query.is_session, NumPyBackend()
        )
        is_item = candidates != UNKNOWN_INDEX
        scored = self._weight_scores(query, candidates[is_item], scores[is_item])
        return sort_and_truncate(scored, n, self.fallback.ratings.item_counts)

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        """Divide each score among the history's items, by their item-item weights and by a repeat."""
        if self._needs_fallback(query):
            return self.fallback.compute_contributions(query, items)
        item_item = self.fallback.item_item
        assert item_item is not None
        batch = self._prepare_query(query)
        window_items, edge_weights = self.reranker.compute_edge_contributions(batch, items.item_indices)
        shares = np.zeros((len(items.item_indices), len(query.item_indices)), np.float32)
        window_columns = np.searchsorted(query.item_indices, window_items)
        np.add.at(shares.T, window_columns, _compute_shares(edge_weights).T)
        shares += _compute_shares(item_item.compute_contributions(query.item_indices, items.item_indices))
        shares += 2 * (items.item_indices[:, None] == query.item_indices)
        return _compute_shares(shares) * items.scores[:, None]

    def plan_batch(self, request: BatchRequest) -> BatchPlan:
        data = self.fallback.ratings
        predictor = self.fallback.predictor
        rows_by_user = index_rows_by_user(data)
        eligible = None if request.eligible.all() else request.eligible
        backend: Backend = NumPyBackend()
        if request.user_count >= _MIN_KERNEL_USER_COUNT:
            from palate.models.reranker.kernels import NumbaBackend

            backend = NumbaBackend(self.reranker.extractor.signals.ease)

        needs_fallback = self._find_fallback_users()

        def select_block(user_indices: IndexArray) -> TopNBlock:
            is_fallback = needs_fallback[user_indices]
            if not is_fallback.any():
                return rank_users(user_indices)
            fallback_lists = request.select_individually(user_indices[is_fallback])
            if is_fallback.all():
                return fallback_lists
            return replace_lists(rank_users(user_indices[~is_fallback]), fallback_lists)

        def rank_users(user_indices: IndexArray) -> TopNBlock:
            histories = gather_user_histories(data, rows_by_user, user_indices, self.reranker)
            batch = self.reranker.prepare_queries(histories, backend)
            rows, items = gather_pairs(request.exclusions, user_indices)
            excluded = build_csr_matrix(rows, items, np.bincount(rows, minlength=len(user_indices)))
            candidates, scores = self.reranker.score_candidates(
                batch, eligible, excluded, 2 * request.n, False, backend
            )
            scored = ScoredItems(candidates.ravel(), scores.ravel())
            if predictor is not None:
                users = np.repeat(user_indices, candidates.shape[1])
                scored = self._attach_predictions(scored, predictor.predict(users, scored.item_indices, None))
            return rank_candidates(user_indices, scored, request.n, data.item_counts)

        max_candidate_count = min(2 * request.n, len(request.eligible_items))
        return BatchPlan(
            select_block, min(_MAX_CANDIDATES_PER_BLOCK // max_candidate_count + 1, _MAX_BLOCK_SIZE)
        )

    def _prepare_query(self, query: Query) -> QueryBatch:
        def build_batch() -> QueryBatch:
            return self.reranker.prepare_queries(build_query_history(query, self.reranker), NumPyBackend())

        return query.memoize(self, build_batch)

    def _needs_fallback(self, query: Query) -> bool:
        if not self.fallback.ratings.item_counts[query.item_indices].any():
            return True
        if not self.reranker.extractor.weighting.is_ordered or query.is_session:
            return False
        history = query.history
        if self.reranker.trend_scales:
            return history.timestamps is None or bool((history.timestamps == MISSING_TIMESTAMP).all())
        return not history.is_ordered

    def _find_fallback_users(self) -> Array:
        """Return `_needs_fallback` for every training user."""
        data = self.fallback.ratings
        if not self.reranker.trend_scales:
            return data.user_counts == 0
        if data.timestamps is None:
            return np.ones(len(data.users), bool)
        undated_users = data.user_indices[data.timestamps == MISSING_TIMESTAMP]
        return data.user_counts == np.bincount(undated_users, minlength=len(data.users))

    def _weight_scores(self, query: Query, item_indices: IndexArray, scores: FloatArray) -> ScoredItems:
        scored = ScoredItems(item_indices, scores)
        predictor = self.fallback.predictor
        if predictor is None:
            return scored
        return self._attach_predictions(scored, predictor.predict_for_query(query, item_indices))

    def _attach_predictions(self, scored: ScoredItems, predictions: PredictiveDistribution) -> ScoredItems:
        # The network gives P(interaction), so the product is P(interaction and like).
        weights = self.fallback.relevance_threshold.compute_weight(predictions, exponent=1)
        return ScoredItems(scored.item_indices, scored.scores * weights, predictions)


def _compute_shares(weights: Array) -> Array:
    """Return the positive part of each row, scaled to a sum of 1."""
    weights = np.maximum(weights, 0)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
