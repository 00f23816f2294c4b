"""The affinity of histories for new items: from 0 to less than 1, by content alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys
from palate.data.ratings import Ratings
from palate.models.content.neighbors import SIMILARITY_EXPONENT, ContentNeighbors
from palate.models.relevance import DISLIKED_SCALE_FRACTION
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, argsort_descending

MAX_PRIOR = 1e-4  # The prior mostly orders the items that share no neighbor with a history.
_MAX_AFFINITY = 0.99
_DAMPING = 0.2  # A sum of weights well below this gives a low affinity, even to the only new item.


class AffinityEntries(NamedTuple):
    """The new items that have a neighbor in a history, sorted by history and item."""

    rows: Array
    item_indices: IndexArray
    affinities: FloatArray


@dataclass(frozen=True, eq=False)
class ContentAffinity:
    """One history's affinities have an L2 norm below 1, so few are high however many items are new."""

    neighbors: ContentNeighbors
    data: Interactions

    @cached_property
    def prior(self) -> FloatArray:
        """The affinity of an empty history: the neighbors' mean popularity, shape (item_count,)."""
        counts = self.data.item_counts[self.neighbors.matrix.indices]
        count_sums = self._sum_rows(counts * self.neighbors.weights)
        means = np.log1p(count_sums / self._weight_sums)
        return (MAX_PRIOR * means / max(means.max(), 1)).astype(np.float32)

    @cached_property
    def prior_order(self) -> IndexArray:
        """The new items, by descending prior."""
        new_items = np.flatnonzero(self.neighbors.is_new).astype(np.int32)
        return new_items[argsort_descending(self.prior[new_items])]

    @cached_property
    def edges_per_user(self) -> float:
        """An upper bound of the mean number of edges from a training history to new items."""
        return float(self.data.item_counts[self.neighbors.matrix.indices].sum() / len(self.data.users))

    def compute_affinities(self, rows: Array, item_indices: IndexArray, values: Array) -> AffinityEntries:
        """The arguments are parallel: the distinct items of each history, with ratings or event counts."""
        weights = self._weight_history(values)
        columns, new_items, products = self._gather_products(item_indices, weights)
        item_count = len(self.data.items)
        pair_keys = compute_pair_keys(rows[columns], new_items, int(rows.max(initial=0)) + 1, item_count)
        keys, slots = np.unique(pair_keys, return_inverse=True)
        sums = np.bincount(slots, products)
        entry_rows, entry_items = np.divmod(keys, item_count)
        squared_norms = np.bincount(entry_rows, sums**2)[entry_rows]
        squared_norms = squared_norms + _DAMPING**2 * np.bincount(rows, weights**2)[entry_rows]
        affinities = _MAX_AFFINITY * sums / np.sqrt(squared_norms) + self.prior[entry_items]
        return AffinityEntries(entry_rows, entry_items.astype(np.int32), affinities.astype(np.float32))

    def compute_shares(self, history_items: IndexArray, values: Array, new_items: IndexArray) -> Array:
        """Return each history item's share of each affinity, shape (new_item_count, history_length)."""
        columns, entry_items, products = self._gather_products(history_items, self._weight_history(values))
        rows, entries = np.nonzero(new_items[:, None] == entry_items)
        shares = np.zeros((len(new_items), len(history_items)))
        shares[rows, columns[entries]] = products[entries]
        return shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-30)

    @cached_property
    def _weight_sums(self) -> Array:
        return np.maximum(self._sum_rows(self.neighbors.weights), 1e-30)

    @cached_property
    def _edges(self) -> CSRMatrix:
        """The weight from each item with events to each new item. Many close neighbors share the weight."""
        transposed = self.neighbors.transposed
        weights = transposed.data**SIMILARITY_EXPONENT / np.sqrt(self._weight_sums[transposed.indices])
        return CSRMatrix(transposed.indptr, transposed.indices, weights)

    def _sum_rows(self, entries: Array) -> Array:
        return np.bincount(self.neighbors.entry_rows, entries, len(self.data.items))

    def _weight_history(self, values: Array) -> Array:
        """A disliked item has the weight 0."""
        if not isinstance(self.data, Ratings):
            return np.log1p(values, dtype=np.float64)
        scale = self.data.scale
        fractions = (values.astype(np.float64) - scale.low) / max(scale.high - scale.low, 1e-30)
        return np.maximum(fractions - DISLIKED_SCALE_FRACTION, 0)

    def _gather_products(self, item_indices: IndexArray, weights: Array) -> tuple[Array, IndexArray, Array]:
        """Return for each edge from a history: its offset in `item_indices`, its new item, and its weight."""
        positive_offsets = np.flatnonzero(weights > 0)
        edge_offsets, edge_counts = self._edges.gather_rows(item_indices[positive_offsets])
        columns = np.repeat(positive_offsets, edge_counts)
        return columns, self._edges.indices[edge_offsets], self._edges.data[edge_offsets] * weights[columns]
