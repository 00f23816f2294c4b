"""A minimal compressed sparse row (CSR) matrix and top-k selection, without the import time of SciPy."""

from dataclasses import dataclass

import numpy as np

from palate.utils.arrays import Array, IndexArray


@dataclass(frozen=True, eq=False)
class CSRMatrix:
    """Row `r` has the column indices `indices[indptr[r] : indptr[r + 1]]`.

    `data` is parallel to `indices`, or empty for a binary matrix.
    """

    indptr: Array
    indices: IndexArray
    data: Array

    def get_row_slice(self, row: int) -> slice:
        return slice(self.indptr[row], self.indptr[row + 1])

    def get_row_indices(self, row: int) -> IndexArray:
        return self.indices[self.get_row_slice(row)]

    def gather_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the concatenated positions of the entries of `rows`, and the length of each row."""
        row_starts = self.indptr[rows]
        row_lengths = self.indptr[rows + 1] - row_starts
        output_starts = np.cumsum(row_lengths) - row_lengths
        positions = np.repeat(row_starts - output_starts, row_lengths) + np.arange(row_lengths.sum())
        return positions, row_lengths


def build_csr_matrix(
    row_indices: IndexArray, column_indices: IndexArray, row_lengths: Array, values: Array | None = None
) -> CSRMatrix:
    """Convert coordinate (COO) entries to CSR. Entries keep their order within a row."""
    is_sorted = not (row_indices[1:] < row_indices[:-1]).any()
    if not is_sorted:
        order = _argsort_indices(row_indices)
        column_indices = column_indices[order]
        if values is not None:
            values = values[order]
    return CSRMatrix(compute_indptr(row_lengths), column_indices, np.empty(0) if values is None else values)


def unpack_sorted_keys(
    keys: Array, row_count: int, column_count: int, values: Array | None = None
) -> CSRMatrix:
    """Convert the ascending keys `row * column_count + column` to CSR."""
    first_keys = np.arange(row_count + 1, dtype=keys.dtype) * column_count
    indptr = np.searchsorted(keys, first_keys)
    # The differences fit in int32, so it does not matter that their operands wrap.
    indices = keys.astype(np.int32)
    indices -= np.repeat(first_keys[:-1].astype(np.int32), np.diff(indptr))
    return CSRMatrix(indptr, indices, np.empty(0) if values is None else values)


def compute_indptr(row_lengths: Array) -> Array:
    """Return the int64 row offsets, shape (len(row_lengths) + 1,)."""
    return np.concatenate([[0], np.cumsum(row_lengths, dtype=np.int64)])


def argsort_descending(values: Array) -> IndexArray:
    """Return the indices of `values` from largest to smallest. The sort is stable."""
    return np.argsort(-values, kind="stable").astype(np.int32)


def select_top_k(values: Array, k: int) -> Array:
    """Return the indices of the `k` largest `values`, unsorted. Ties go to the lowest indices."""
    if k >= len(values):
        return np.arange(len(values))
    if k == 1:
        return values.argmax(keepdims=True)
    threshold = np.partition(values, -k)[-k]
    candidates = np.flatnonzero(values >= threshold)
    if len(candidates) == k:
        return candidates
    is_tied = values[candidates] == threshold
    return np.concatenate([candidates[~is_tied], candidates[is_tied]])[:k]


def _argsort_indices(indices: IndexArray) -> Array:
    """Return a stable argsort. Sorting packed (index, offset) keys is vectorized, and an argsort is not."""
    keys = np.left_shift(indices, 32, dtype=np.int64)
    keys |= np.arange(len(indices), dtype=np.uint32)
    keys.sort()
    keys &= 2**32 - 1
    return keys
