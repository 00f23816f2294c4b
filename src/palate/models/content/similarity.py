"""The `ItemSimilarity` that adds new items to another one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import ItemSimilarity
from palate.models.content.neighbors import ContentNeighbors
from palate.models.shrinkage import compute_similarity_shrinkage
from palate.utils.arrays import Array, FloatArray
from palate.utils.sparse import select_top_k

# A new item with this cosine ties with the item at this rank. With a cosine of 1, it ties with the first.
_REFERENCE_COSINE = 0.6
_REFERENCE_RANK = 10


@dataclass(frozen=True, eq=False)
class NewItemSimilarity:
    """A content cosine does not rest on counts, so it is divided by the shrinkage that `similar` applies."""

    base: ItemSimilarity
    neighbors: ContentNeighbors
    data: Interactions

    def compute_similarities(self, item_index: int) -> Array:
        if self.neighbors.is_new[item_index]:
            return self._compute_cosines(item_index) / self._shrinkage
        similarities = np.where(self.neighbors.is_new, 0, self.base.compute_similarities(item_index))
        transposed = self.neighbors.transposed
        entries = transposed.get_row_slice(item_index)
        new_items = transposed.indices[entries]
        if len(new_items) == 0:
            return similarities
        scores = similarities * self._shrinkage
        scores[item_index] = 0
        best_scores = scores[select_top_k(scores, _REFERENCE_RANK)]
        best_score = best_scores.max() if best_scores.max() > 0 else 1
        knots = [0, max(best_scores.min(), 0.1 * best_score), best_score]
        new_scores = np.interp(transposed.data[entries], [0, _REFERENCE_COSINE, 1], knots)
        similarities[new_items] = new_scores / self._shrinkage[new_items]
        return similarities

    @cached_property
    def _shrinkage(self) -> FloatArray:
        return compute_similarity_shrinkage(self.data.item_counts)

    def _compute_cosines(self, new_item: int) -> FloatArray:
        """For another new item, the estimate is the best product of cosines through a shared neighbor."""
        entries = self.neighbors.matrix.get_row_slice(new_item)
        neighbor_items = self.neighbors.matrix.indices[entries]
        neighbor_cosines = self.neighbors.similarities[entries]
        cosines = np.zeros(len(self.data.items), np.float32)
        cosines[neighbor_items] = neighbor_cosines
        transposed = self.neighbors.transposed
        offsets, counts = transposed.gather_rows(neighbor_items)
        products = transposed.data[offsets] * np.repeat(neighbor_cosines, counts)
        np.maximum.at(cosines, transposed.indices[offsets], products)
        return cosines
