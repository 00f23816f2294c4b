"""Ranking by one score per item, the same for every user: counts, or decayed counts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import Query
from palate.models.scorer import BatchPlan, BatchRequest, ScoredItems, Scorer, TopNBlock
from palate.models.selection import select_from_shared_order
from palate.utils.arrays import UNKNOWN_INDEX, FloatArray, IndexArray
from palate.utils.sparse import argsort_descending


def count_target_events(data: Interactions) -> FloatArray:
    """Return the number of target events of each item, shape (item_count,)."""
    if data.is_target is None:
        return data.item_counts.astype(np.float32)
    return np.bincount(data.item_indices[data.is_target], minlength=len(data.items)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class PopularityScorer(Scorer):
    data: Interactions
    item_scores: FloatArray | None = None  # None selects `count_target_events`.

    @property
    def batch_selector(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        if item_indices is None:
            item_indices = np.arange(len(self.data.items), dtype=np.int32)
        return self._attach_scores(item_indices)

    def plan_batch(self, request: BatchRequest) -> BatchPlan:
        eligible_items = request.eligible_items
        ordered_items = eligible_items[argsort_descending(self._scores[eligible_items])]

        def select_block(user_indices: IndexArray) -> TopNBlock:
            table = select_from_shared_order(request, user_indices, ordered_items)[:, : request.n]
            rows, columns = np.nonzero(table != UNKNOWN_INDEX)
            return TopNBlock(user_indices[rows], columns + 1, self._attach_scores(table[rows, columns]))

        return BatchPlan(select_block, request.block_size)

    @cached_property
    def _scores(self) -> FloatArray:
        return count_target_events(self.data) if self.item_scores is None else self.item_scores

    def _attach_scores(self, item_indices: IndexArray) -> ScoredItems:
        return ScoredItems(item_indices, self._scores[item_indices])
