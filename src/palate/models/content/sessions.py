"""The `Scorer` that lets a session's new items lead to similar items."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from palate.models.base import Query, UserHistory
from palate.models.content.neighbors import ContentNeighbors
from palate.models.content.scorer import NewItemScorer
from palate.models.scorer import BatchSelector, ScoredItems, Scorer
from palate.utils.arrays import Array, IndexArray


@dataclass(frozen=True, eq=False)
class NewItemSessionScorer(Scorer):
    """Replaces each new item of a session by its nearest item with events, which `base` has signals for."""

    base: NewItemScorer
    neighbors: ContentNeighbors

    @property
    def top_n_selector(self) -> Self:
        return self

    @property
    def batch_selector(self) -> BatchSelector:
        return self.base  # A training history has no new item.

    @property
    def explainer(self) -> Self | None:
        return None if self.base.explainer is None else self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        return self.base.score_items(self._replace_new_items(query), item_indices)

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        return self.base.select_top_n(self._replace_new_items(query), n, eligible, excluded_items)

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        """History items that have the same substitute share its contribution."""
        replaced = self._replace_new_items(query)
        contributions = self.base.compute_contributions(replaced, items)
        if replaced is query:
            return contributions
        columns = np.searchsorted(replaced.item_indices, self.neighbors.substitutes[query.item_indices])
        return (contributions / np.bincount(columns).astype(np.float32))[:, columns]

    def _replace_new_items(self, query: Query) -> Query:
        if not query.is_session or not self.neighbors.is_new[query.item_indices].any():
            return query
        return query.memoize(self.neighbors, lambda: self._build_replaced_query(query))

    def _build_replaced_query(self, query: Query) -> Query:
        substitutes = self.neighbors.substitutes
        # A substitute that is itself in the history keeps its own rating or count.
        order = np.argsort(self.neighbors.is_new[query.item_indices], kind="stable")
        item_indices, first_offsets = np.unique(substitutes[query.item_indices[order]], return_index=True)

        def load_history() -> UserHistory:
            return query.history._replace(item_indices=substitutes[query.history.item_indices])

        ratings = query.ratings[order[first_offsets]]
        return replace(query, item_indices=item_indices, ratings=ratings, load_history=load_history)
