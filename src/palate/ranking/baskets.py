"""Which items are bought together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys, count_pairs
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray
from palate.utils.sparse import CSRMatrix, unpack_sorted_keys

_MAX_ENTRY_COUNT = 150_000  # An item whose baskets have more entries is estimated from a sample of them.
_MIN_TIED_SHARE = 0.1  # Fewer equal times than this are coincidences, not baskets.


@dataclass(frozen=True, eq=False)
class BasketSimilarity:
    """The cosine between the baskets of two items. A basket's weight is its size to the power -1/2."""

    items_by_basket: CSRMatrix
    baskets_by_item: CSRMatrix
    sizes: Array
    norms: Array

    @classmethod
    def from_baskets(cls, baskets: CSRMatrix, item_count: int) -> Self:
        sizes = np.diff(baskets.indptr)
        rows = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        keys = compute_pair_keys(baskets.indices, rows, item_count, len(sizes))
        keys.sort()
        transposed = unpack_sorted_keys(keys, item_count, len(sizes))
        weights = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes)
        squared_norms = np.bincount(baskets.indices, weights, minlength=item_count)
        return cls(baskets, transposed, sizes, np.sqrt(np.where(squared_norms > 0, squared_norms, 1)))

    def compute_similarities(self, item_index: int) -> Array:
        baskets = self.baskets_by_item.get_row_indices(item_index)
        stride = int(self.sizes[baskets].sum()) // _MAX_ENTRY_COUNT + 1
        offsets, sizes = self.items_by_basket.gather_rows(baskets[::stride])
        weights = np.repeat(stride / np.sqrt(sizes), sizes)
        products = np.bincount(self.items_by_basket.indices[offsets], weights, minlength=len(self.norms))
        return products / (self.norms * self.norms[item_index])


def build_baskets(data: Interactions) -> CSRMatrix:
    """Return each basket's distinct items: by session, else by equal positions or times, else by user."""
    if data.session_indices is not None:
        baskets = _group_items(data.session_indices, data)
        if (np.diff(baskets.indptr) > 1).any():
            return baskets
    time_keys = data.compute_time_keys() if data.feedback == "implicit" else None
    for keys, min_share in (data.positions, 0.0), (time_keys, _MIN_TIED_SHARE):
        if keys is not None:
            baskets = _group_items(_label_equal_keys(data.user_indices, keys), data)
            sizes = np.diff(baskets.indptr)
            if sizes[sizes > 1].sum() > min_share * sizes.sum():
                return baskets
    return data.user_item_matrix


def _label_equal_keys(user_indices: IndexArray, keys: Array) -> Array:
    """Give the rows of one user and key the same label. A row with no time has its own."""
    order = np.lexsort((keys, user_indices))
    users, keys = user_indices[order], keys[order]
    is_first = (users[1:] != users[:-1]) | (keys[1:] != keys[:-1]) | (keys[1:] == MISSING_TIMESTAMP)
    labels = np.zeros(len(order), np.int64)
    labels[order[1:]] = np.cumsum(is_first)
    return labels


def _group_items(labels: Array, data: Interactions) -> CSRMatrix:
    return count_pairs(labels, data.item_indices, int(labels.max()) + 1, len(data.items))
