"""Ranking by interaction score, weighted by the probability that the user likes the item."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import FactorMatrices, Query, RatingPredictor
from palate.models.item_item.model import ItemItemModel, compute_popularity
from palate.models.relevance import RelevanceThreshold
from palate.models.scorer import (
    BatchPlan,
    BatchRequest,
    ScoredItems,
    Scorer,
    TopNBlock,
    concatenate_scored_items,
)
from palate.models.selection import get_candidate_count, rank_candidates, sort_and_truncate
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import select_top_k

_INITIAL_CANDIDATE_COUNT = 128
_EXTRA_UNWEIGHTED_CANDIDATE_COUNT = 90  # Without factor matrices, this settles 19 in 20 top-10 lists.
_MAX_KERNEL_LIST_LENGTH = 500  # The kernel keeps its list by insertion sort.
_MIN_KERNEL_USER_COUNT = 1500  # Fewer users are ranked in less time than importing Numba takes.


@dataclass(frozen=True, eq=False)
class RelevanceWeightedScorer(Scorer):
    """score = interaction score × P(rating is relevant) ** RELEVANCE_EXPONENT.

    The weight is at most 1, so the interaction score is an upper bound that prunes most items.
    Without `item_item`, the interaction score is the item's popularity. Without `predictor`, the weight is 1.
    """

    ratings: Interactions
    predictor: RatingPredictor | None
    item_item: ItemItemModel | None = None
    get_factor_matrices: Callable[[], FactorMatrices | None] = lambda: None
    cold_start_scores: FloatArray | None = None  # The interaction scores for an empty history.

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
        candidates = np.arange(len(self.ratings.items)) if item_indices is None else item_indices
        return self._score_candidates(query, self._compute_interaction_scores(query), candidates)

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        upper_bounds = self._compute_interaction_scores(query)
        if eligible is not None:
            upper_bounds *= eligible
        upper_bounds[excluded_items] = 0
        candidates = select_top_k(upper_bounds, _INITIAL_CANDIDATE_COUNT + 2 * n)
        scored = self._score_candidates(query, upper_bounds, candidates[upper_bounds[candidates] > 0])
        if len(scored.item_indices) > n:
            upper_bounds[candidates] = 0
            nth_best_score = np.partition(scored.scores, -n)[-n]
            remaining_candidates = np.flatnonzero(upper_bounds > nth_best_score)
            if len(remaining_candidates):
                remaining = self._score_candidates(query, upper_bounds, remaining_candidates)
                scored = concatenate_scored_items([scored, remaining])
        return sort_and_truncate(scored, n, self.ratings.item_counts)

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        """Sum the contributions to both factors of the score, to first order in its logarithm."""
        if self.predictor is None:
            assert self.item_item is not None
            return self.item_item.compute_contributions(query.item_indices, items.item_indices)
        contributions = self.predictor.compute_contributions(query, items.item_indices).per_rating
        if self.item_item is None:
            return contributions
        assert items.predictions is not None
        contributions = (
            contributions * self.relevance_threshold.compute_sensitivity(items.predictions)[:, None]
        )
        interaction_scores = self._compute_interaction_scores(query)[items.item_indices, None]
        contributions += (
            self.item_item.compute_contributions(query.item_indices, items.item_indices) / interaction_scores
        )
        return contributions

    def plan_batch(self, request: BatchRequest) -> BatchPlan | None:
        n = request.n
        if (
            self.item_item is None
            or n > _MAX_KERNEL_LIST_LENGTH
            or request.user_count < _MIN_KERNEL_USER_COUNT
        ):
            return None
        from palate.models.hybrid.kernels import CandidateGenerator

        matrices = self.get_factor_matrices()
        generator = CandidateGenerator(self.ratings, self.item_item, matrices, request)

        def select_weighted(user_indices: IndexArray) -> TopNBlock:
            width = get_candidate_count(n, len(request.eligible_items))
            candidates, interaction_scores = generator.generate_candidates(user_indices, width)
            return self._rescore_candidates(user_indices, candidates, interaction_scores, n)

        def select_unweighted(user_indices: IndexArray) -> TopNBlock:
            width = 2 * n + _EXTRA_UNWEIGHTED_CANDIDATE_COUNT
            candidates, interaction_scores = generator.generate_candidates(user_indices, width)
            block = self._rescore_candidates(user_indices, candidates, interaction_scores, n)
            # A list is exact if its last score exceeds the upper bound of every item that was cut off.
            is_truncated = candidates[:, -1] != UNKNOWN_INDEX
            truncated_users = user_indices[is_truncated]
            last_scores = block.items.scores[
                (block.ranks == n) & np.isin(block.user_indices, truncated_users)
            ]
            inexact_users = truncated_users[last_scores <= interaction_scores[is_truncated, -1]]
            if len(inexact_users) == 0:
                return block
            return _replace_lists(block, request.select_individually(inexact_users))

        return BatchPlan(select_unweighted if matrices is None else select_weighted, request.block_size)

    @cached_property
    def relevance_threshold(self) -> RelevanceThreshold:
        if self.item_item is not None and self.item_item.relevance_threshold is not None:
            return self.item_item.relevance_threshold
        assert self.ratings.values is not None
        return RelevanceThreshold.from_ratings(self.ratings.values)

    def _compute_interaction_scores(self, query: Query) -> FloatArray:
        """Return a new array of positive scores, shape (item_count,)."""
        if query.is_empty and self.cold_start_scores is not None:
            return np.maximum(self.cold_start_scores, np.float32(1e-12))
        if self.item_item is None:
            return compute_popularity(self.ratings)
        return self.item_item.compute_scores(query.item_indices)

    def _score_candidates(
        self, query: Query, interaction_scores: FloatArray, candidates: Array
    ) -> ScoredItems:
        item_indices = candidates.astype(np.int32)
        if self.predictor is None:
            return ScoredItems(item_indices, interaction_scores[item_indices])
        predictions = self.predictor.predict_for_query(query, item_indices)
        scores = interaction_scores[item_indices] * self.relevance_threshold.compute_weight(predictions)
        return ScoredItems(item_indices, scores, predictions)

    def _rescore_candidates(
        self, user_indices: IndexArray, candidates: IndexArray, interaction_scores: FloatArray, n: int
    ) -> TopNBlock:
        """Rank a candidate table with the arithmetic of a single query."""
        item_indices = candidates.ravel()
        scored = ScoredItems(item_indices, interaction_scores.ravel())
        if self.predictor is not None:
            predictions = self.predictor.predict(
                np.repeat(user_indices, candidates.shape[1]), item_indices, None
            )
            scores = scored.scores * self.relevance_threshold.compute_weight(predictions)
            scored = ScoredItems(item_indices, scores, predictions)
        return rank_candidates(user_indices, scored, n, self.ratings.item_counts)


def _replace_lists(block: TopNBlock, replacements: TopNBlock) -> TopNBlock:
    is_kept = ~np.isin(block.user_indices, replacements.user_indices)
    user_indices = np.append(block.user_indices[is_kept], replacements.user_indices)
    ranks = np.append(block.ranks[is_kept], replacements.ranks)
    items = concatenate_scored_items([block.items.select_rows(is_kept), replacements.items])
    order = np.argsort(user_indices, kind="stable")
    return TopNBlock(user_indices[order], ranks[order], items.select_rows(order))
