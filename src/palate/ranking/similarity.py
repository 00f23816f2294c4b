"""Nearest neighbors of an item, and diverse popular items for onboarding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from palate.models.base import ItemSimilarity
from palate.models.scorer import ScoredItems
from palate.models.selection import sort_and_truncate
from palate.models.similarity import normalize_rows
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import select_top_k

_SHRINKAGE_COUNT = 30  # The rating count at which an item's similarities are halved.
_CANDIDATES_PER_ONBOARDING_ITEM = 12


@dataclass(frozen=True, eq=False)
class NeighborFinder:
    ranker: TopNRanker
    similarity: ItemSimilarity

    def find_neighbors(self, item_indices: list[int], n: int, eligible: Array | None) -> ScoredItems:
        """Return the other items with the highest mean similarity to `item_indices`."""
        similarities = sum(map(self.similarity.compute_similarities, item_indices)) / len(item_indices)
        scores = (similarities * self._shrinkage).astype(np.float32)
        is_candidate = np.ones(len(scores), bool) if eligible is None else eligible.copy()
        is_candidate[item_indices] = False
        items_by_popularity = self.ranker.items_by_popularity
        candidates = items_by_popularity[is_candidate[items_by_popularity]]
        neighbors = candidates[select_top_k(scores[candidates], n)]
        return sort_and_truncate(
            ScoredItems(neighbors, scores[neighbors]), n, self.ranker.ratings.item_counts
        )

    @cached_property
    def _shrinkage(self) -> FloatArray:
        counts = self.ranker.ratings.item_counts + 1
        return (counts / (counts + _SHRINKAGE_COUNT)).astype(np.float32)


def select_onboarding_items(ranker: TopNRanker, embeddings: FloatArray | None, n: int) -> IndexArray:
    """Greedily select popular items that are dissimilar to those already selected."""
    candidates = ranker.items_by_popularity[: n * _CANDIDATES_PER_ONBOARDING_ITEM]
    if embeddings is None:
        return candidates[:n]
    unit_vectors = normalize_rows(embeddings[candidates])
    popularity = np.sqrt(ranker.ratings.item_counts[candidates] + 1)
    max_similarities = np.zeros(len(candidates))
    selected = []
    for _ in range(min(n, len(candidates))):
        best = int(np.argmax(popularity * (1 - max_similarities)))
        selected.append(best)
        max_similarities = np.maximum(
            max_similarities, np.einsum("ij,j->i", unit_vectors, unit_vectors[best])
        )
        max_similarities[best] = 2  # Above any cosine, so it is not selected again.
    return candidates[selected]
