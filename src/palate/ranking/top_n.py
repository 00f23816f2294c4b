"""Top-N selection for any scorer: one default path, which a scorer's own selectors can replace."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import ItemSimilarity, Query, UserHistory
from palate.models.scorer import (
    BatchPlan,
    BatchRequest,
    ScoredItems,
    Scorer,
    TopNBlock,
    concatenate_scored_items,
)
from palate.models.selection import get_candidate_count, select_top_n
from palate.models.similarity import create_cooccurrence_similarity
from palate.ranking.filters import NO_ITEMS, ItemFilter
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.parallel import count_usable_cores, make_batch_slices, open_thread_pool
from palate.utils.progress import track_progress
from palate.utils.sparse import argsort_descending

MAX_LIST_LENGTH = 10**9
_OUTPUT_ROWS_PER_BLOCK = 1 << 14
_BLOCKS_PER_THREAD = 4


@dataclass(frozen=True, eq=False)
class TopNRanker:
    ratings: Interactions

    @cached_property
    def items_by_popularity(self) -> IndexArray:
        return argsort_descending(self.ratings.item_counts)

    @cached_property
    def cooccurrence_similarity(self) -> ItemSimilarity:
        return create_cooccurrence_similarity(self.ratings)

    def build_query(self, user_index: int) -> Query:
        """Return the query of a training user, or an empty query for UNKNOWN_INDEX."""
        if user_index == UNKNOWN_INDEX:
            return Query(user_index, NO_ITEMS, np.empty(0, np.float32))
        item_indices, values = self.ratings.get_user_history(user_index)
        order = np.argsort(item_indices)
        return Query(user_index, item_indices[order], values[order], partial(self._load_history, user_index))

    def select_top_n(self, scorer: Scorer, query: Query, n: int, item_filter: ItemFilter) -> ScoredItems:
        excluded_items = item_filter.get_excluded_items(query, self.ratings)
        item_counts = self.ratings.item_counts
        return select_top_n(
            scorer, query, n, item_filter.eligible, excluded_items, self.items_by_popularity, item_counts
        )

    def iter_top_n(
        self, scorer: Scorer, user_indices: IndexArray, n: int, item_filter: ItemFilter, threads: int | None
    ) -> Iterator[TopNBlock]:
        """Yield the results of `select_top_n` for the ascending `user_indices`, in blocks."""
        request = self._build_request(scorer, len(user_indices), n, item_filter)
        plan = _plan_batch(scorer, request)
        pool_size = threads
        if plan is None:
            plan = BatchPlan(request.select_individually, request.block_size)
            pool_size = 1  # This path holds the GIL.
        blocks = [user_indices[rows] for rows in make_batch_slices(len(user_indices), plan.block_size)]
        group_size = _BLOCKS_PER_THREAD * (threads or count_usable_cores())
        with track_progress("Listing", len(user_indices), "users") as advance:
            for group in make_batch_slices(len(blocks), group_size):
                # The pool limits BLAS threads for the whole process, so it is closed before yielding.
                with open_thread_pool(pool_size) as pool:
                    results = pool.map(plan.select_block, blocks[group])
                advance(sum(map(len, blocks[group])))
                yield from results

    def plan_inner_batch(self, scorer: Scorer, request: BatchRequest, n: int) -> BatchPlan | None:
        """Return the fast path of a wrapped `scorer`, for `request` with another list length."""
        item_filter = build_request_filter(request, request.eligible)
        inner_request = self._build_request(scorer, request.user_count, n, item_filter)
        return _plan_batch(scorer, replace(inner_request, exclusions=request.exclusions))

    def _build_request(
        self, scorer: Scorer, user_count: int, n: int, item_filter: ItemFilter
    ) -> BatchRequest:
        eligible = item_filter.build_shared_mask(len(self.ratings.items))
        eligible_items = self.items_by_popularity[eligible[self.items_by_popularity]]
        return BatchRequest(
            n=n,
            user_count=user_count,
            eligible=eligible,
            eligible_items=eligible_items,
            exclusions=item_filter.get_exclusion_matrices(self.ratings),
            block_size=max(1, _OUTPUT_ROWS_PER_BLOCK // get_candidate_count(n, len(eligible_items))),
            select_individually=partial(self._select_individually, scorer, n, item_filter),
        )

    def _select_individually(
        self, scorer: Scorer, n: int, item_filter: ItemFilter, user_indices: IndexArray
    ) -> TopNBlock:
        lists = [
            self.select_top_n(scorer, self.build_query(user), n, item_filter)
            for user in user_indices.tolist()
        ]
        return concatenate_lists(user_indices, lists)

    def _load_history(self, user_index: int) -> UserHistory:
        return UserHistory(*self.ratings.get_user_events(user_index), is_ordered=self.ratings.is_ordered)


def build_request_filter(request: BatchRequest, eligible: Array | None) -> ItemFilter:
    """Return the filter that excludes the pairs of `request`, and the items outside `eligible`."""
    histories, other_pairs = request.exclusions
    return ItemFilter(eligible, excluded_by_user=other_pairs, exclude_history=len(histories.indices) > 0)


def concatenate_lists(user_indices: IndexArray, lists: list[ScoredItems]) -> TopNBlock:
    lengths = [len(items.item_indices) for items in lists]
    ranks = np.concatenate([np.arange(1, length + 1) for length in lengths])
    return TopNBlock(np.repeat(user_indices, lengths), ranks, concatenate_scored_items(lists))


def _plan_batch(scorer: Scorer, request: BatchRequest) -> BatchPlan | None:
    if scorer.batch_selector is None or len(request.eligible_items) == 0:
        return None
    return scorer.batch_selector.plan_batch(request)
