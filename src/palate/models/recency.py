"""The order and age of events within each user's history, and their exponential decay."""

from collections.abc import Mapping

import numpy as np

from palate.data.interactions import Interactions
from palate.utils.arrays import Array
from palate.utils.sparse import CSRMatrix, compute_indptr
from palate.utils.tensor_file import CorruptFileError, get_validated_array

_MAX_HALVING_COUNT = 60  # Older events still count, so that they order the items that have no newer ones.


def index_rows_by_user(data: Interactions) -> CSRMatrix:
    """Return each user's row numbers, oldest first."""
    return CSRMatrix(compute_indptr(data.user_counts), data.sequence_order, np.empty(0))


def compute_basket_ages(user_indices: Array, *order_columns: Array | None) -> Array:
    """Return how many of its user's baskets follow each event. Events are sorted by user, oldest first.

    Adjacent events are one basket if they are equal in all `order_columns` that are not None.
    """
    is_user_end = np.ones(len(user_indices), bool)
    is_user_end[:-1] = user_indices[1:] != user_indices[:-1]
    is_basket_end = is_user_end.copy()
    for column in order_columns:
        if column is not None:
            is_basket_end[:-1] |= column[1:] != column[:-1]
    basket_indices = np.cumsum(is_basket_end) - is_basket_end
    user_ends = np.flatnonzero(is_user_end)
    return np.repeat(basket_indices[user_ends], np.diff(user_ends, prepend=-1)) - basket_indices


def compute_decay(ages: Array, half_life: float | None) -> Array:
    """Return one float64 weight per age, which is 1 at an age of 0 or less. None means no decay."""
    if half_life is None:
        return np.ones(len(ages))
    return np.exp2(-np.clip(ages / half_life, 0, _MAX_HALVING_COUNT))


def encode_half_life(half_life: float | None) -> Array:
    return np.array([] if half_life is None else [half_life], np.float64)


def decode_half_life(tensors: Mapping[str, Array]) -> float | None:
    values = get_validated_array(tensors, "half_life", np.float64, (None,), (1e-12, 1e20))
    if len(values) > 1:
        raise CorruptFileError("half_life has the wrong shape")
    return values.item() if len(values) else None
