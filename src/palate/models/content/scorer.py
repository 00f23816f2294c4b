"""The `Scorer` that adds new items to another scorer's lists."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from palate.models.base import Query, RatingPredictor
from palate.models.content.affinity import MAX_PRIOR, AffinityEntries, ContentAffinity
from palate.models.scorer import (
    BatchPlan,
    BatchRequest,
    ScoredItems,
    Scorer,
    TopNBlock,
    concatenate_scored_items,
)
from palate.models.selection import (
    compute_ranks,
    contains_pairs,
    gather_pairs,
    select_top_n,
    sort_and_truncate,
)
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, argsort_descending

_REFERENCE_RANK = 3
_MIN_REFERENCE_SCORE = np.float32(1e-12)
_MAX_EDGES_PER_BLOCK = 1 << 20
_NO_ITEMS = np.empty(0, np.int32)
_EMPTY_BLOCK = TopNBlock(_NO_ITEMS, _NO_ITEMS, ScoredItems(_NO_ITEMS, np.empty(0, np.float32)))


@dataclass(frozen=True, eq=False)
class NewItemScorer(Scorer):
    """A new item's score = its content affinity × the reference score. Other items keep that of `base`.

    The reference score is the third-best that `base` gives to an item that the user has not seen. It puts the
    affinity on the scale of any scorer, and does not depend on a request's filters. An unfiltered list
    holds it, or with repeats an upper bound of it, so most requests call `base` once.
    """

    base: Scorer
    affinity: ContentAffinity
    predictor: RatingPredictor | None  # Required if `base` returns predictions.

    @property
    def top_n_selector(self) -> Self:
        return self

    @property
    def batch_selector(self) -> Self:
        return self

    @property
    def explainer(self) -> Self | None:
        return None if self.base.explainer is None else self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        scored = self.base.score_items(query, item_indices)
        rows = np.flatnonzero(self._is_new[scored.item_indices])
        if len(rows) == 0:
            return scored
        affinities = self._get_affinities(self._compute_entries(query), scored.item_indices[rows])
        scores = scored.scores.copy()
        scores[rows] = affinities * self._compute_reference_score(query)
        return scored._replace(scores=scores)

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        known = self._select_from_base(query, n, eligible, excluded_items)
        upper_bound = _get_reference_score(known.scores)
        if self._is_new[known.item_indices].any():
            is_known = ~self._is_new if eligible is None else eligible & ~self._is_new
            known = self._select_from_base(query, n, is_known, excluded_items)
        if eligible is not None and not eligible[self.affinity.prior_order].any():
            return known

        min_score = known.scores[-1] if len(known.scores) == n else -np.inf
        entries = self._compute_entries(query)
        is_reference_list = eligible is None and np.array_equal(excluded_items, self._get_seen_items(query))
        is_repeat_list = eligible is None and np.array_equal(excluded_items, self._get_seen_only_items(query))
        best_affinity = entries.affinities.max(initial=MAX_PRIOR)
        if is_reference_list and n >= _REFERENCE_RANK:
            query.memoize(self, lambda: upper_bound)  # It is the reference score.
        if (is_reference_list or is_repeat_list) and best_affinity * upper_bound < min_score:
            return known
        reference_score = self._compute_reference_score(query)
        candidates = entries.item_indices[entries.affinities * reference_score > min_score]
        if MAX_PRIOR * reference_score >= min_score:
            by_prior = self.affinity.prior_order
            by_prior = by_prior if eligible is None else by_prior[eligible[by_prior]]
            candidates = np.union1d(candidates, by_prior[: n + len(excluded_items)])
        if eligible is not None:
            candidates = candidates[eligible[candidates]]
        if len(candidates) == 0:
            return known
        candidates = candidates[~np.isin(candidates, excluded_items)]
        scores = self._get_affinities(entries, candidates) * reference_score
        predictions = None if self.predictor is None else self.predictor.predict_for_query(query, candidates)
        scored = concatenate_scored_items([known, ScoredItems(candidates, scores, predictions)])
        return sort_and_truncate(scored, n, self.affinity.data.item_counts)

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        assert self.base.explainer is not None
        is_new = self._is_new[items.item_indices]
        if not is_new.any():
            return self.base.explainer.compute_contributions(query, items)
        contributions = np.zeros((len(is_new), len(query.item_indices)), np.float32)
        if not is_new.all():
            known = items.select_rows(~is_new)
            contributions[~is_new] = self.base.explainer.compute_contributions(query, known)
        shares = self.affinity.compute_shares(query.item_indices, query.ratings, items.item_indices[is_new])
        contributions[is_new] = shares * items.scores[is_new, None]
        return contributions

    def plan_batch(self, request: BatchRequest) -> BatchPlan | None:
        selector = self.base.batch_selector
        if selector is None or self._is_new[request.eligible_items].all():
            return None
        plan = selector.plan_batch(request)
        if plan is None or not self._is_new[request.eligible_items].any():
            return plan
        reference_request = self._build_reference_request(request)
        histories, other_exclusions = request.exclusions
        is_unfiltered = request.eligible.all() and _have_equal_entries(
            other_exclusions, reference_request.exclusions[1]
        )
        is_reference_request = is_unfiltered and len(histories.indices) > 0
        reference_plan = plan if is_reference_request else selector.plan_batch(reference_request)
        if reference_plan is None:
            return None

        def select_block(user_indices: IndexArray) -> TopNBlock:
            block = plan.select_block(user_indices)
            entries = self._compute_block_entries(user_indices)
            reference_scores = np.full(len(user_indices), np.inf, np.float32)
            if is_unfiltered:
                reference_scores = _get_reference_scores(block, user_indices, request.n)
            if not is_reference_request:
                best_affinities = np.full(len(user_indices), MAX_PRIOR, np.float32)
                np.maximum.at(best_affinities, entries.rows, entries.affinities)
                min_scores = _get_scores_at_rank(block, user_indices, request.n)
                rows = np.flatnonzero(best_affinities * reference_scores >= min_scores)
                if len(rows):
                    users = user_indices[rows]
                    reference_block = reference_plan.select_block(users)
                    reference_scores[rows] = _get_reference_scores(reference_block, users, _REFERENCE_RANK)
            return self._merge_new_items(request, user_indices, block, entries, reference_scores)

        max_block_size = int(_MAX_EDGES_PER_BLOCK / max(self.affinity.edges_per_user, 1)) + 1
        return BatchPlan(select_block, min(plan.block_size, max_block_size))

    @property
    def _is_new(self) -> Array:
        return self.affinity.neighbors.is_new

    @cached_property
    def _items_by_popularity(self) -> IndexArray:
        return argsort_descending(self.affinity.data.item_counts)

    def _compute_entries(self, query: Query) -> AffinityEntries:
        rows = np.zeros(len(query.item_indices), np.int64)
        return query.memoize(
            self.affinity, lambda: self.affinity.compute_affinities(rows, query.item_indices, query.ratings)
        )

    def _compute_block_entries(self, user_indices: IndexArray) -> AffinityEntries:
        histories = self.affinity.data.user_item_matrix
        offsets, lengths = histories.gather_rows(user_indices)
        rows = np.repeat(np.arange(len(user_indices)), lengths)
        return self.affinity.compute_affinities(rows, histories.indices[offsets], histories.data[offsets])

    def _get_affinities(self, entries: AffinityEntries, new_items: IndexArray) -> FloatArray:
        if len(entries.item_indices) == 0:
            return self.affinity.prior[new_items]
        offsets = np.searchsorted(entries.item_indices, new_items).clip(max=len(entries.item_indices) - 1)
        has_entry = entries.item_indices[offsets] == new_items
        return np.where(has_entry, entries.affinities[offsets], self.affinity.prior[new_items])

    def _compute_reference_score(self, query: Query) -> np.float32:
        def compute_score() -> np.float32:
            best = self._select_from_base(query, _REFERENCE_RANK, None, self._get_seen_items(query))
            return _get_reference_score(best.scores)

        return query.memoize(self, compute_score)

    def _get_seen_items(self, query: Query) -> IndexArray:
        return np.concatenate([query.item_indices, self._get_seen_only_items(query)])

    def _get_seen_only_items(self, query: Query) -> IndexArray:
        data = self.affinity.data
        if data.seen_only is None or query.user_index == UNKNOWN_INDEX:
            return _NO_ITEMS
        return data.seen_only_matrix.get_row_indices(query.user_index)

    def _build_reference_request(self, request: BatchRequest) -> BatchRequest:
        """Return the request for the reference scores. A user whom its fast path cannot settle gets none."""
        data = self.affinity.data
        return replace(
            request,
            n=_REFERENCE_RANK,
            eligible=np.ones(len(data.items), bool),
            eligible_items=self._items_by_popularity,
            exclusions=(data.user_item_matrix, data.seen_only_matrix),
            select_individually=lambda _: _EMPTY_BLOCK,
        )

    def _select_from_base(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        item_counts = self.affinity.data.item_counts
        return select_top_n(
            self.base, query, n, eligible, excluded_items, self._items_by_popularity, item_counts
        )

    def _merge_new_items(
        self,
        request: BatchRequest,
        user_indices: IndexArray,
        block: TopNBlock,
        entries: AffinityEntries,
        reference_scores: FloatArray,
    ) -> TopNBlock:
        """Return `block` with the new items that outscore the last item of each list."""
        min_scores = _get_scores_at_rank(block, user_indices, request.n)
        block_rows = np.searchsorted(user_indices, block.user_indices)
        # The comparison is false for NaN, which marks a list that is too short.
        is_settled = min_scores > MAX_PRIOR * reference_scores
        is_settled[block_rows[self._is_new[block.items.item_indices]]] = False

        rows, item_indices, affinities = entries
        scores = affinities * reference_scores[rows]
        kept = np.flatnonzero((scores > min_scores[rows]) & is_settled[rows] & request.eligible[item_indices])
        if len(kept) == 0 and is_settled.all():
            return block
        # The first exclusions are the histories, which have no new items.
        excluded_pairs = gather_pairs(request.exclusions[1:], user_indices)
        shape = len(user_indices), len(self._is_new)
        kept = kept[~contains_pairs(excluded_pairs, (rows[kept], item_indices[kept]), shape)]

        new_users = user_indices[rows[kept]]
        new_items = item_indices[kept]
        predictions = None if self.predictor is None else self.predictor.predict(new_users, new_items, None)
        is_kept = is_settled[block_rows]
        user_parts = [block.user_indices[is_kept], new_users]
        item_parts = [block.items.select_rows(is_kept), ScoredItems(new_items, scores[kept], predictions)]
        if not is_settled.all():
            individual_block = request.select_individually(user_indices[~is_settled])
            user_parts.append(individual_block.user_indices)
            item_parts.append(individual_block.items)
        users = np.concatenate(user_parts)
        items = concatenate_scored_items(item_parts)
        order = np.lexsort((-items.scores, users))  # Stable, and each part is already in the order of ties.
        users = users[order]
        ranks = compute_ranks(users)
        is_listed = ranks <= request.n
        return TopNBlock(users[is_listed], ranks[is_listed], items.select_rows(order[is_listed]))


def _get_reference_score(descending_scores: FloatArray) -> np.float32:
    if len(descending_scores) == 0:
        return _MIN_REFERENCE_SCORE
    return max(descending_scores[:_REFERENCE_RANK][-1], _MIN_REFERENCE_SCORE)


def _get_reference_scores(block: TopNBlock, user_indices: IndexArray, n: int) -> FloatArray:
    return np.maximum(_get_scores_at_rank(block, user_indices, min(_REFERENCE_RANK, n)), _MIN_REFERENCE_SCORE)


def _get_scores_at_rank(block: TopNBlock, user_indices: IndexArray, rank: int) -> FloatArray:
    """Return each user's score at `rank`, or NaN if their list is shorter."""
    scores = np.full(len(user_indices), np.nan, np.float32)
    has_rank = block.ranks == rank
    scores[np.searchsorted(user_indices, block.user_indices[has_rank])] = block.items.scores[has_rank]
    return scores


def _have_equal_entries(first: CSRMatrix, second: CSRMatrix) -> bool:
    return np.array_equal(first.indptr, second.indptr) and np.array_equal(first.indices, second.indices)
