"""Counting and matching of user-item pairs, which are packed into one integer key each."""

from itertools import pairwise

import numpy as np

from palate.data.id_map import BLOCK_ROW_COUNT
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import CSRMatrix, compute_indptr, unpack_sorted_keys

_PAIRS_PER_BATCH = 1 << 16


def compute_pair_keys(
    user_indices: IndexArray, item_indices: IndexArray, user_count: int, item_count: int
) -> Array:
    """Return `user * item_count + item` for each pair, as int32 if that cannot overflow."""
    keys: Array = user_indices.astype(np.int32 if user_count * item_count < 2**31 else np.int64)
    keys *= item_count
    keys += item_indices
    return keys


def count_pairs(
    user_indices: IndexArray, item_indices: IndexArray, user_count: int, item_count: int
) -> CSRMatrix:
    """Return the number of rows of each pair, as a user × item matrix whose items ascend within a row."""
    keys = compute_pair_keys(user_indices, item_indices, user_count, item_count)
    keys.sort()
    is_boundary = np.ones(len(keys) + 1, bool)
    is_boundary[1:-1] = keys[1:] != keys[:-1]
    boundaries = np.flatnonzero(is_boundary)
    counts = np.diff(boundaries).astype(np.float32)
    return unpack_sorted_keys(keys[boundaries[:-1]], user_count, item_count, counts)


def count_grouped_pairs(user_indptr: Array, item_indices: Array, item_count: int) -> CSRMatrix:
    """`count_pairs` for rows that are sorted by user, in batches that fit in the CPU cache."""
    user_count = len(user_indptr) - 1
    batch_starts = np.searchsorted(user_indptr, np.arange(0, len(item_indices), _PAIRS_PER_BATCH))
    parts = []
    for start, stop in pairwise(np.union1d(batch_starts, [0, user_count]).tolist()):
        indptr = user_indptr[start : stop + 1]
        rows = np.repeat(np.arange(stop - start, dtype=np.int32), np.diff(indptr))
        items = item_indices[indptr[0] : indptr[-1]].astype(np.int32)
        parts.append(count_pairs(rows, items, stop - start, item_count))
    return CSRMatrix(
        compute_indptr(np.concatenate([np.diff(part.indptr) for part in parts])),
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.data for part in parts]),
    )


def hash_keys(keys: Array, hash_bits: int) -> Array:
    """Return a `hash_bits`-bit multiplicative (Fibonacci) hash of each key."""
    return (keys.astype(np.uint32) * np.uint32(0x9E3779B1)) >> np.uint32(32 - hash_bits)


def count_indices(indices: Array, index_count: int) -> Array:
    """Return `np.bincount(indices)`, computed in batches to avoid an int64 copy of all `indices`."""
    counts = np.zeros(index_count, np.intp)
    for batch in make_batch_slices(len(indices), max(BLOCK_ROW_COUNT, 4 * index_count)):
        counts += np.bincount(indices[batch], minlength=index_count)
    return counts


def contains_pairs(
    user_indices: IndexArray,
    item_indices: IndexArray,
    reference_users: IndexArray,
    reference_items: IndexArray,
    user_count: int,
    item_count: int,
) -> Array:
    """Return a mask of the queried pairs that are among the reference pairs."""
    if not len(reference_users):
        return np.zeros(len(user_indices), bool)
    keys = compute_pair_keys(reference_users, reference_items, user_count, item_count)
    query_keys = compute_pair_keys(user_indices, item_indices, user_count, item_count)
    keys.sort()
    is_match = keys.take(np.searchsorted(keys, query_keys), mode="clip") == query_keys
    return np.asarray(is_match & (user_indices != UNKNOWN_INDEX) & (item_indices != UNKNOWN_INDEX))
