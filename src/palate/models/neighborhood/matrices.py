"""The binary matrices that the item-to-item baselines are fitted to, and the layout of their weights."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from palate.data.interactions import Interactions
from palate.models.item_item.model import FIXED_POINT_SCALE
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, compute_indptr

_MAX_INT16 = 2**15 - 1
_MAX_WEIGHT_COUNT = 2**25  # Bounds the memory of a large catalogue.
_MIN_NEIGHBOR_COUNT = 16


class TrainingMatrices(NamedTuple):
    """Each has shape (user_count, item_count), and 1 for each distinct pair."""

    by_user: sparse.csr_array
    by_item: sparse.csc_array
    targets: sparse.csc_array  # The pairs with a target event. It is `by_item` if all events are targets.


class Neighbors(NamedTuple):
    """The nonzero weights into some target items, grouped by target."""

    counts: Array  # One per target.
    source_items: IndexArray
    weights: Array  # int16, in units of FIXED_POINT_SCALE.


def build_training_matrices(data: Interactions) -> TrainingMatrices:
    by_user = _build_binary_matrix(data, slice(None))
    by_item = by_user.tocsc()
    targets = by_item if data.is_target is None else _build_binary_matrix(data, data.is_target).tocsc()
    return TrainingMatrices(by_user, by_item, targets)


def limit_neighbor_count(neighbor_count: int, item_count: int) -> int:
    return min(neighbor_count, item_count, max(_MAX_WEIGHT_COUNT // item_count, _MIN_NEIGHBOR_COUNT))


def quantize_weights(weights: FloatArray) -> Array:
    return np.rint(weights / FIXED_POINT_SCALE).clip(-_MAX_INT16, _MAX_INT16).astype(np.int16)


def compress_neighbors(source_items: IndexArray, weights: FloatArray) -> Neighbors:
    """Quantize `weights` and drop the zeros. Both arguments have one row per target."""
    quantized_weights = quantize_weights(weights)
    is_nonzero = quantized_weights != 0
    return Neighbors(is_nonzero.sum(axis=1), source_items[is_nonzero], quantized_weights[is_nonzero])


def stack_neighbors(parts: list[Neighbors], item_count: int) -> sparse.csr_array:
    """Return a matrix with one row per target of `parts`, and one column per source item."""
    counts, source_items, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    indptr = compute_indptr(counts).astype(np.int32)
    return sparse.csr_array((weights, source_items, indptr), (len(counts), item_count))


def transpose_neighbors(by_target: sparse.csr_array, target_items: IndexArray) -> CSRMatrix:
    """Return one row per source item. `target_items` holds the item of each row of `by_target`."""
    by_source = by_target.tocsc()
    return CSRMatrix(by_source.indptr.astype(np.int64), target_items[by_source.indices], by_source.data)


def _build_binary_matrix(data: Interactions, rows: slice | Array) -> sparse.csr_array:
    pairs = data.user_indices[rows], data.item_indices[rows]
    matrix = sparse.csr_array((np.ones(len(pairs[0]), np.float32), pairs), (len(data.users), len(data.items)))
    matrix.data[:] = 1
    return matrix
