"""The saved component: each new item's most similar items with events. A *new* item has no events."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from palate.data.interactions import Interactions
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, build_csr_matrix, compute_indptr
from palate.utils.tensor_file import CorruptFileError, get_validated_array

SIMILARITY_EXPONENT = 3
MAX_SIMILARITY_CODE = 255  # The uint8 code of a cosine of 1.


@dataclass(frozen=True, eq=False)
class ContentNeighbors:
    """`matrix` has shape (item_count, item_count) and similarity codes. Only new items have entries."""

    matrix: CSRMatrix

    @cached_property
    def is_new(self) -> Array:
        """A mask of the items that have neighbors."""
        return np.diff(self.matrix.indptr) > 0

    @cached_property
    def entry_rows(self) -> IndexArray:
        return np.repeat(np.arange(len(self.is_new), dtype=np.int32), np.diff(self.matrix.indptr))

    @cached_property
    def similarities(self) -> FloatArray:
        """The cosine of each entry of `matrix`."""
        return np.divide(self.matrix.data, MAX_SIMILARITY_CODE, dtype=np.float32)

    @cached_property
    def weights(self) -> FloatArray:
        """The weight of each entry of `matrix`. The power favors the closest neighbors."""
        return self.similarities**SIMILARITY_EXPONENT

    @cached_property
    def transposed(self) -> CSRMatrix:
        """For each item with events, the new items that it is a neighbor of, and their cosines."""
        row_lengths = np.bincount(self.matrix.indices, minlength=len(self.is_new))
        return build_csr_matrix(self.matrix.indices, self.entry_rows, row_lengths, self.similarities)

    @cached_property
    def substitutes(self) -> IndexArray:
        """The nearest neighbor of each new item, which its row lists first. Other items map to themselves."""
        substitutes = np.arange(len(self.is_new), dtype=np.int32)
        substitutes[self.is_new] = self.matrix.indices[self.matrix.indptr[:-1][self.is_new]]
        return substitutes

    def to_tensors(self) -> dict[str, Array]:
        return {
            "counts": np.diff(self.matrix.indptr).astype(np.uint8),
            "items": self.matrix.indices,
            "similarities": self.matrix.data,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], data: Interactions) -> Self:
        item_count = len(data.items)
        indptr = compute_indptr(get_validated_array(tensors, "counts", np.uint8, (item_count,)))
        shape = (int(indptr[-1]),)
        items = get_validated_array(tensors, "items", np.int32, shape, (0, item_count - 1))
        codes = get_validated_array(tensors, "similarities", np.uint8, shape, (1, MAX_SIMILARITY_CODE))
        if len(items) == 0:
            raise CorruptFileError("its content section has no neighbors")
        return cls(CSRMatrix(indptr, items, codes))
