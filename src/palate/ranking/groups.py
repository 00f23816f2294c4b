"""One ranking for several users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from palate.models.base import PredictiveDistribution, Query, RatingPredictor
from palate.models.relevance import RatingOpinions
from palate.models.scorer import ScoredItems, Scorer, concatenate_scored_items
from palate.models.selection import sort_and_truncate
from palate.ranking.filters import ItemFilter
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import Array, IndexArray

_MIN_CANDIDATES_PER_MEMBER = 60
_MAX_EXHAUSTIVE_ITEM_COUNT = 300  # Scoring this many items costs less than selecting candidates.
_MIN_SCORE = 1e-12  # Keeps the logarithm finite.


class Member(NamedTuple):
    scorer: Scorer
    query: Query

    def score_items(self, item_indices: IndexArray | None) -> ScoredItems:
        return self.scorer.score_items(self.query, item_indices)


class DislikePredictor(NamedTuple):
    predictor: RatingPredictor
    opinions: RatingOpinions

    def predict_dislikes(self, query: Query, item_indices: IndexArray) -> Array:
        return self.opinions.is_disliked(self.predictor.predict_for_query(query, item_indices).mean)


@dataclass(frozen=True, eq=False)
class GroupScorer(Scorer):
    """Combines the scores of `members`, and ignores the query. A prediction is the members' lowest.

    Attributes:
        is_rating: Whether the scores are predicted ratings, of which the minimum counts (least misery).
            Other scores are combined by their geometric mean, which no member's scale dominates.
        dislikes: If set, a list has no item that any member is predicted to dislike.
    """

    ranker: TopNRanker
    members: Sequence[Member]
    is_rating: bool
    dislikes: DislikePredictor | None

    @property
    def top_n_selector(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        return self._combine_scores([member.score_items(item_indices) for member in self.members])

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        is_candidate = ItemFilter(eligible, excluded_items).build_shared_mask(len(self.ranker.ratings.items))
        items = self._score_candidates(n, is_candidate, eligible is None)
        if self.dislikes is not None and items.predictions is not None:
            is_complete = len(items.scores) == np.count_nonzero(is_candidate)
            items = items.select_rows(~self.dislikes.opinions.is_disliked(items.predictions.mean))
            if len(items.scores) < n and not is_complete:  # Rare, so all items are predicted only now.
                for member in self.members:
                    item_indices = np.flatnonzero(is_candidate).astype(np.int32)
                    is_candidate[item_indices] = ~self.dislikes.predict_dislikes(member.query, item_indices)
                items = self._score_candidates(n, is_candidate, False)
        return sort_and_truncate(items, n, self.ranker.ratings.item_counts)

    def _score_candidates(self, n: int, is_candidate: Array, is_unfiltered: bool) -> ScoredItems:
        """Score the union of the members' own lists, or all candidates if that is as cheap."""
        candidate_count = np.count_nonzero(is_candidate)
        if candidate_count == 0:
            return self.ranker.select_top_n(*self.members[0], n, ItemFilter(is_candidate))
        if self.is_rating or candidate_count <= _MAX_EXHAUSTIVE_ITEM_COUNT:
            candidates = np.flatnonzero(is_candidate).astype(np.int32)
            return self._combine_scores([member.score_items(candidates) for member in self.members])
        lists = [self._select_member_list(member, n, is_candidate, is_unfiltered) for member in self.members]
        candidates = np.unique(np.concatenate([items.item_indices for items in lists]))
        parts = []
        for member, items in zip(self.members, lists, strict=True):
            unscored = np.delete(candidates, np.searchsorted(candidates, items.item_indices))
            if len(unscored):
                items = concatenate_scored_items([items, member.score_items(unscored)])
            parts.append(items.select_rows(np.argsort(items.item_indices)))
        return self._combine_scores(parts)

    def _select_member_list(
        self, member: Member, n: int, is_candidate: Array, is_unfiltered: bool
    ) -> ScoredItems:
        count = max(_MIN_CANDIDATES_PER_MEMBER, 2 * n)
        if is_unfiltered and not is_candidate[member.query.item_indices].any():
            # With new items in the catalog, a filtered list takes twice as long as the member's own list.
            items = self.ranker.select_top_n(*member, count, ItemFilter())
            items = items.select_rows(is_candidate[items.item_indices])
            if 2 * len(items.scores) >= count:
                return items
        return self.ranker.select_top_n(*member, count, ItemFilter(is_candidate, exclude_history=False))

    def _combine_scores(self, parts: list[ScoredItems]) -> ScoredItems:
        """Each of `parts` has one member's scores of the same items."""
        scores = np.array([part.scores for part in parts])
        if self.is_rating:
            combined = scores.min(axis=0)
        else:
            combined = np.exp(np.log(np.maximum(scores, _MIN_SCORE)).mean(axis=0))
        predictions = [part.predictions for part in parts if part.predictions is not None]
        return ScoredItems(parts[0].item_indices, combined, _select_lowest(predictions))


def _select_lowest(predictions: list[PredictiveDistribution]) -> PredictiveDistribution | None:
    if not predictions:
        return None
    means, sds = np.array(predictions).swapaxes(0, 1)
    cells = means.argmin(axis=0), np.arange(means.shape[1])
    return PredictiveDistribution(means[cells], sds[cells])
