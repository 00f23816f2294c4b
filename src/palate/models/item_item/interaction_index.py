"""The binary user-item matrix in the layouts that the item-item kernels read."""

import numpy as np

from palate.data.id_map import invert_permutation
from palate.data.interactions import Interactions
from palate.models.item_item.model import FIXED_POINT_SCALE, order_head_first
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.sparse import compute_indptr

_POPULARITY_DISCOUNT_EXPONENT = -0.1  # Ridge regression favors popular target items.


class InteractionIndex:
    """The interactions in CSR and CSC form, with sorted indices.

    Items are numbered by *position*: the head items first, and then the tail items.

    Attributes:
        item_by_position: The item index at each position.
        user_indptr, item_positions: The CSR form, which lists each user's items.
        item_indptr, user_indices: The CSC form, which lists each position's users.
        tail_offsets: The offset in `item_positions` of each user's first tail item.
        relative_popularity: By position. See `compute_relative_popularity`.
    """

    def __init__(self, ratings: Interactions, head_items: IndexArray) -> None:
        item_count = len(ratings.items)
        self.head_size = len(head_items)
        self.item_by_position = order_head_first(head_items, item_count)
        self.user_counts = ratings.user_counts
        item_counts = ratings.item_counts[self.item_by_position]
        self.user_indptr = compute_indptr(self.user_counts)
        self.item_indptr = compute_indptr(item_counts)

        # Each stable transposition sorts the indices within the rows of its result.
        positions = invert_permutation(self.item_by_position, item_count)[ratings.item_indices]
        positions = counting_sort(ratings.user_indices.copy(), positions, self.user_indptr)
        self.user_indices = counting_sort(positions, expand_row_indices(self.user_counts), self.item_indptr)
        self.item_positions = counting_sort(
            self.user_indices, expand_row_indices(item_counts), self.user_indptr
        )

        tail_users = self.user_indices[self.item_indptr[self.head_size] :]
        tail_counts = np.bincount(tail_users, minlength=len(self.user_counts))
        self.tail_offsets = self.user_indptr[1:] - tail_counts
        self.relative_popularity = compute_relative_popularity(item_counts, item_counts[self.head_size - 1])

    def get_users(self, position: int) -> IndexArray:
        return self.user_indices[self.item_indptr[position] : self.item_indptr[position + 1]]

    def find_common_users(self, first_position: int, second_position: int) -> IndexArray:
        has_first_item = np.zeros(len(self.user_counts), bool)
        has_first_item[self.get_users(first_position)] = True
        second_users = self.get_users(second_position)
        return second_users[has_first_item.take(second_users)]


def counting_sort(keys: IndexArray, values: IndexArray, indptr: Array) -> IndexArray:
    """Return `values` stably sorted by `keys`. `indptr` holds the output offset of each key."""
    sorted_values = np.empty_like(values)
    _scatter_by_key(keys, values, indptr.copy(), sorted_values)
    return sorted_values


@kernel
def _scatter_by_key(keys: IndexArray, values: IndexArray, next_offsets: Array, output: IndexArray) -> None:
    for row in range(len(keys)):
        output[next_offsets[keys[row]]] = values[row]
        next_offsets[keys[row]] += 1


def expand_row_indices(row_lengths: Array) -> IndexArray:
    """Return the row index of each entry of a CSR matrix."""
    return np.repeat(np.arange(len(row_lengths), dtype=np.int32), row_lengths)


def compute_relative_popularity(item_counts: Array, min_head_count: int) -> Array:
    """Divide each item's rating count, raised to at least `min_head_count`, by the geometric mean count.

    The mean is taken over ratings, not over items.
    """
    geometric_mean = np.exp(np.average(np.log(item_counts + 1), weights=item_counts))
    return (np.maximum(item_counts, min_head_count) + 1) / geometric_mean


def compute_target_scales(relative_popularity: Array) -> FloatArray:
    """Return the factor that discounts a target item's weights by popularity and makes them fixed-point."""
    return (relative_popularity**_POPULARITY_DISCOUNT_EXPONENT / FIXED_POINT_SCALE).astype(np.float32)
