"""Item-to-item weights, and the scorer that sums them over a history.

Weights are integer multiples of FIXED_POINT_SCALE, so a sum does not depend on the order of its terms.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.data.id_map import invert_permutation
from palate.data.interactions import Interactions
from palate.models.base import Query
from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.models.refitting import decode_fitted_row_count
from palate.models.scorer import BatchPlan, BatchRequest, ScoredItems, Scorer
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, compute_indptr
from palate.utils.tensor_file import CorruptFileError, get_validated_array


@dataclass(frozen=True, eq=False)
class ItemWeights:
    """The sum of a dense and a sparse int16 matrix, from source items (rows) to target items (columns)."""

    dense: Array  # Square, for the first items. It may be empty.
    sparse: CSRMatrix  # One row per item.
    fitted_row_count: int

    @property
    def item_count(self) -> int:
        return len(self.sparse.indptr) - 1

    def sum_rows(self, source_items: IndexArray) -> FloatArray:
        """Return the scores of all items, shape (item_count,)."""
        sums = np.zeros(self.item_count, np.int32)
        dense_size = len(self.dense)
        sums[:dense_size] = self.dense[source_items[source_items < dense_size]].sum(axis=0, dtype=np.int32)
        offsets, _ = self.sparse.gather_rows(source_items)
        np.add.at(sums, self.sparse.indices[offsets], self.sparse.data[offsets].astype(np.int32))
        return sums.astype(np.float32) * FIXED_POINT_SCALE

    def get_submatrix(self, source_items: IndexArray, target_items: IndexArray) -> FloatArray:
        """Return the weights into the distinct `target_items`, shape (source_count, target_count)."""
        weights = np.zeros((len(source_items), len(target_items)), np.float32)
        is_dense_source = source_items < len(self.dense)
        is_dense_target = target_items < len(self.dense)
        dense_weights = self.dense[np.ix_(source_items[is_dense_source], target_items[is_dense_target])]
        weights[np.ix_(is_dense_source, is_dense_target)] = dense_weights

        offsets, row_lengths = self.sparse.gather_rows(source_items)
        rows = np.repeat(np.arange(len(source_items)), row_lengths)
        columns = invert_permutation(target_items, self.item_count)[self.sparse.indices[offsets]]
        is_queried = columns != UNKNOWN_INDEX
        weights[rows[is_queried], columns[is_queried]] += self.sparse.data[offsets[is_queried]]
        return weights * FIXED_POINT_SCALE

    def extend_items(self, item_count: int) -> ItemWeights:
        """Append items that have no weights."""
        indptr = np.pad(self.sparse.indptr, (0, item_count - self.item_count), mode="edge")
        sparse = CSRMatrix(indptr, self.sparse.indices, self.sparse.data)
        return ItemWeights(self.dense, sparse, self.fitted_row_count)

    def to_tensors(self) -> dict[str, Array]:
        return {
            "dense_weights": self.dense,
            "row_lengths": np.diff(self.sparse.indptr).astype(np.int32),
            "target_items": self.sparse.indices.astype(np.min_scalar_type(self.item_count - 1)),
            "sparse_weights": self.sparse.data,
            "fitted_row_count": np.array([self.fitted_row_count], np.int64),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], data: Interactions) -> Self:
        item_count = len(data.items)
        dense = get_validated_array(tensors, "dense_weights", np.int16, (None, None))
        if not dense.shape[0] == dense.shape[1] <= item_count:
            raise CorruptFileError("dense_weights has the wrong shape")
        row_lengths = get_validated_array(tensors, "row_lengths", np.int32, (item_count,), (0, item_count))
        indptr = compute_indptr(row_lengths)
        target_items = get_validated_array(
            tensors, "target_items", np.unsignedinteger, (indptr[-1],), (0, item_count - 1)
        )
        weights = get_validated_array(tensors, "sparse_weights", np.int16, target_items.shape)
        sparse = CSRMatrix(indptr, target_items.astype(np.int32), weights)
        return cls(dense, sparse, decode_fitted_row_count(tensors))


@dataclass(frozen=True, eq=False)
class ItemWeightScorer(Scorer):
    data: Interactions
    weights: ItemWeights

    @property
    def batch_selector(self) -> Self:
        return self

    @property
    def explainer(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        if item_indices is None:
            item_indices = np.arange(self.weights.item_count, dtype=np.int32)
        return ScoredItems(item_indices, self.weights.sum_rows(query.item_indices)[item_indices])

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        return self.weights.get_submatrix(query.item_indices, items.item_indices).T

    def plan_batch(self, request: BatchRequest) -> BatchPlan:
        from palate.models.neighborhood.batch import plan_batch  # It imports Numba.

        return plan_batch(self.weights.dense, self.weights.sparse, self.data.user_item_matrix, request)
