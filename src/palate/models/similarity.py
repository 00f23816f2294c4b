"""Cosine similarities between items."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import ItemSimilarity
from palate.utils.arrays import Array, FloatArray


@dataclass(frozen=True, eq=False)
class EmbeddingSimilarity:
    embeddings: FloatArray  # Shape (item_count, rank).

    def compute_similarities(self, item_index: int) -> Array:
        return np.einsum("ij,j->i", self._unit_vectors, self._unit_vectors[item_index])

    @cached_property
    def _unit_vectors(self) -> FloatArray:
        return normalize_rows(self.embeddings)


@dataclass(frozen=True, eq=False)
class CooccurrenceSimilarity:
    """The cosine between the sets of users who rated two items."""

    ratings: Interactions

    def compute_similarities(self, item_index: int) -> Array:
        ratings = self.ratings
        histories = ratings.user_item_matrix
        offsets, _ = histories.gather_rows(ratings.user_indices[ratings.item_indices == item_index])
        shared_counts = np.bincount(histories.indices[offsets], minlength=len(ratings.items))
        return shared_counts / np.sqrt(np.maximum(ratings.item_counts * ratings.item_counts[item_index], 1))


@dataclass(frozen=True, eq=False)
class WeightedCooccurrenceSimilarity:
    """The cosine between the users of two items in an event log, with repeats counted once.

    A user's weight is the inverse square root of their number of items. Otherwise wholesalers and crawlers,
    who touch much of the catalog, would decide every item's neighbors.
    """

    data: Interactions

    def compute_similarities(self, item_index: int) -> Array:
        histories = self.data.user_item_matrix
        entries = np.flatnonzero(histories.indices == item_index)
        user_indices = np.searchsorted(histories.indptr, entries, side="right") - 1
        offsets, row_lengths = histories.gather_rows(user_indices)
        weights = np.repeat(self._user_weights[user_indices], row_lengths)
        products = np.bincount(histories.indices[offsets], weights, minlength=len(self.data.items))
        return products / (self._norms * self._norms[item_index])

    @cached_property
    def _user_weights(self) -> Array:
        return 1 / np.sqrt(np.maximum(np.diff(self.data.user_item_matrix.indptr), 1))

    @cached_property
    def _norms(self) -> Array:
        histories = self.data.user_item_matrix
        weights = np.repeat(self._user_weights, np.diff(histories.indptr))
        squared_norms = np.bincount(histories.indices, weights, minlength=len(self.data.items))
        return np.sqrt(np.where(squared_norms > 0, squared_norms, 1))


def create_cooccurrence_similarity(data: Interactions) -> ItemSimilarity:
    if data.feedback == "explicit":
        return CooccurrenceSimilarity(data)
    return WeightedCooccurrenceSimilarity(data)


def normalize_rows(vectors: FloatArray) -> FloatArray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, np.maximum(norms, np.finfo(np.float32).tiny), dtype=np.float32)
