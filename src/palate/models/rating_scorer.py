"""Ranking by predicted rating."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from palate.data.id_map import invert_permutation
from palate.data.ratings import Ratings
from palate.models.base import FactorMatrices, Query, RatingPredictor
from palate.models.scorer import BatchPlan, BatchRequest, ScoredItems, Scorer, TopNBlock
from palate.models.selection import (
    argsort_by_score,
    build_candidate_table,
    gather_pairs,
    get_candidate_count,
    rank_candidates,
    select_from_shared_order,
)
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray

_MAX_SCORES_PER_BLOCK = 1 << 22  # Users × items.
_MIN_BLOCK_SIZE = 8


@dataclass(frozen=True, eq=False)
class RatingScorer(Scorer):
    """The score is the unclipped predicted rating, or its negative.

    Attributes:
        get_factor_matrices: Returns `predictor` as matrix products, or None if it has no such form.
        has_shared_order: Whether `predictor` orders the items identically for all users.
    """

    ratings: Ratings
    predictor: RatingPredictor
    get_factor_matrices: Callable[[], FactorMatrices | None] = lambda: None
    has_shared_order: bool = False
    is_negated: bool = False

    @property
    def batch_selector(self) -> Self:
        return self

    @property
    def explainer(self) -> Self:
        return self

    def negate_scores(self) -> Self:
        return replace(self, is_negated=not self.is_negated)

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        if item_indices is None:
            item_indices = np.arange(len(self.ratings.items), dtype=np.int32)
        predictions = self.predictor.predict_for_query(query, item_indices)
        return ScoredItems(item_indices, self._apply_sign(predictions.mean), predictions)

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        return self._apply_sign(self.predictor.compute_contributions(query, items.item_indices).per_rating)

    def plan_batch(self, request: BatchRequest) -> BatchPlan | None:
        if self.has_shared_order:
            return self._plan_shared_order(request)
        matrices = self.get_factor_matrices()
        return None if matrices is None else self._plan_matrix_product(request, matrices)

    def _plan_shared_order(self, request: BatchRequest) -> BatchPlan:
        items = request.eligible_items
        predictions = self.predictor.predict(np.full_like(items, UNKNOWN_INDEX), items, None)
        order = argsort_by_score(items, self._apply_sign(predictions.mean), self.ratings.item_counts)
        ordered_items = items[order]

        def select_block(user_indices: IndexArray) -> TopNBlock:
            candidates = select_from_shared_order(request, user_indices, ordered_items)
            return self._rescore_candidates(user_indices, candidates, request.n)

        return BatchPlan(select_block, request.block_size)

    def _plan_matrix_product(self, request: BatchRequest, matrices: FactorMatrices) -> BatchPlan:
        items = request.eligible_items
        item_factors = matrices.item_factors[items]
        column_by_item = invert_permutation(items, len(request.eligible))
        width = get_candidate_count(request.n, len(items))

        def select_block(user_indices: IndexArray) -> TopNBlock:
            scores = self._apply_sign(matrices.user_factors[user_indices]) @ item_factors.T
            rows, excluded_items = gather_pairs(request.exclusions, user_indices)
            columns = column_by_item[excluded_items]
            is_eligible = columns != UNKNOWN_INDEX
            scores[rows[is_eligible], columns[is_eligible]] = -np.inf
            thresholds = np.maximum(np.partition(scores, -width)[:, -width], np.finfo(np.float32).min)
            rows, columns = np.divmod(np.flatnonzero(scores >= thresholds[:, None]), scores.shape[1])
            # Ties can give a row too many candidates. The stable sort keeps the most rated of them.
            order = np.lexsort((-scores[rows, columns], rows))
            candidates = build_candidate_table(request, len(user_indices), rows, items[columns[order]])
            return self._rescore_candidates(user_indices, candidates, request.n)

        max_block_size = max(_MIN_BLOCK_SIZE, _MAX_SCORES_PER_BLOCK // len(items))
        return BatchPlan(select_block, min(request.block_size, max_block_size))

    def _rescore_candidates(self, user_indices: IndexArray, candidates: IndexArray, n: int) -> TopNBlock:
        """Rank a candidate table with the arithmetic of a single query."""
        item_indices = candidates.ravel()
        predictions = self.predictor.predict(np.repeat(user_indices, candidates.shape[1]), item_indices, None)
        scored = ScoredItems(item_indices, self._apply_sign(predictions.mean), predictions)
        return rank_candidates(user_indices, scored, n, self.ratings.item_counts)

    def _apply_sign(self, values: FloatArray) -> FloatArray:
        return -values if self.is_negated else values
