"""The fitted parameters of the users, or of the items, in standardized ratings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.parallel import make_batch_slices
from palate.utils.tensor_file import get_validated_array

MAX_MAGNITUDE = 1e5  # A z-score among n ratings is below sqrt(n), and n is below 2**31.
MAX_VARIANCE = MAX_MAGNITUDE**2
MIN_RATING_STD = float(np.finfo(np.float32).tiny)  # Ratings are divided by it in float32.
_PAIR_BATCH_SIZE = 1024  # The gathered rows fit in the CPU cache.


@dataclass(frozen=True, eq=False)
class FactorTable:
    """One row per index, and a last row for UNKNOWN_INDEX. A row's vector is [bias, latent factors]."""

    bias: FloatArray
    factors_float16: Array  # (row_count + 1, factor_count)
    noise_variance: FloatArray  # A rating's noise variance is the product of its user's and its item's.
    posterior_variance: FloatArray  # The variance that the row's uncertainty adds to a prediction.

    @cached_property
    def factors(self) -> FloatArray:
        return self.factors_float16.astype(np.float32)

    @property
    def factor_count(self) -> int:
        return self.factors_float16.shape[1]

    def make_design_matrix(self, rows: Array) -> FloatArray:
        """Return [1, latent factors] for `rows`: the regressors of the other side's vectors."""
        design_matrix = np.ones((len(rows), 1 + self.factor_count), np.float32)
        design_matrix[:, 1:] = self.factors[rows]
        return design_matrix

    def get_vectors(self, rows: Array) -> FloatArray:
        return np.column_stack([self.bias[rows], self.factors_float16[rows]])

    def set_vectors(self, rows: Array, vectors: Array) -> None:
        """Modify the table in place. It must not belong to a model yet."""
        self.bias[rows] = vectors[:, 0]
        self.factors_float16[rows] = vectors[:, 1:]
        if "factors" in self.__dict__:  # Keep the cached copy current.
            self.factors[rows] = self.factors_float16[rows]

    def reindex(self, previous_indices: IndexArray) -> FactorTable:
        """Return a copy whose row i is row `previous_indices[i]` of this table."""
        rows = np.append(previous_indices, UNKNOWN_INDEX)
        return FactorTable(
            self.bias[rows],
            self.factors_float16[rows],
            self.noise_variance[rows],
            self.posterior_variance[rows],
        )

    def to_tensors(self) -> dict[str, Array]:
        return {
            "bias": self.bias,
            "taste": self.factors_float16,
            "noise": self.noise_variance,
            "doubt": self.posterior_variance,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], row_count: int, factor_count: int | None) -> Self:
        size = row_count + 1
        return cls(
            bias=get_validated_array(tensors, "bias", np.float32, (size,), (-MAX_MAGNITUDE, MAX_MAGNITUDE)),
            factors_float16=get_validated_array(tensors, "taste", np.float16, (size, factor_count)),
            noise_variance=get_validated_array(tensors, "noise", np.float32, (size,), (1e-6, MAX_VARIANCE)),
            posterior_variance=get_validated_array(tensors, "doubt", np.float32, (size,), (0, MAX_VARIANCE)),
        )


def compute_dot_products(
    left: FloatArray, right: FloatArray, left_rows: Array, right_rows: Array
) -> FloatArray:
    """Return `left[left_rows[i]] @ right[right_rows[i]]` for each i."""
    products = np.empty(len(left_rows), np.float32)
    for batch in make_batch_slices(len(products), _PAIR_BATCH_SIZE):
        np.vecdot(left.take(left_rows[batch], 0), right.take(right_rows[batch], 0), out=products[batch])
    return products
