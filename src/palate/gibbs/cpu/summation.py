"""Pairwise summation over a fixed binary tree of block indices.

Any run of consecutive blocks reduces to a few subtree sums, and the total has the same bits however the
blocks are divided among workers.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from palate.utils.arrays import Array


class PartialSum(NamedTuple):
    first_block: int
    block_count: int  # A power of two that divides `first_block`.
    arrays: tuple[Array, ...]


def merge_partial_sums(partial_sums: Iterable[PartialSum]) -> list[PartialSum]:
    """Add sibling subtrees until none are left. `partial_sums` cover consecutive blocks, in order."""
    stack: list[PartialSum] = []
    for right in partial_sums:
        while stack and _are_siblings(stack[-1], right):
            left = stack.pop()
            right = PartialSum(left.first_block, 2 * left.block_count, _add_arrays(left.arrays, right.arrays))
        stack.append(right)
    return stack


def compute_total(partial_sums: Iterable[PartialSum]) -> tuple[Array, ...]:
    """Return the sum over all blocks, in float64."""
    total = reduce(_add_arrays, (subtree.arrays for subtree in merge_partial_sums(partial_sums)))
    return tuple(np.array(array, float) for array in total)


def _are_siblings(left: PartialSum, right: PartialSum) -> bool:
    return left.block_count == right.block_count and left.first_block % (2 * left.block_count) == 0


def _add_arrays(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
    """Keeps the dtype: the rounding error of a pairwise sum grows only with the logarithm of its length."""
    return tuple(map(np.add, left, right, strict=True))
