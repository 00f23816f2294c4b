"""Pair counts in batches of users agree with SciPy."""

import numpy as np
from scipy.sparse import csr_array

from palate.data.pair_keys import count_grouped_pairs
from palate.utils.sparse import compute_indptr


def test_count_grouped_pairs_matches_scipy():
    user_counts = np.array([0, 3, 150_000, 0, *[40] * 2000, 0])  # One history spans several batches.
    user_indices = np.repeat(np.arange(len(user_counts)), user_counts)
    item_indices = np.random.default_rng(0).integers(200, size=len(user_indices), dtype=np.uint8)
    expected = csr_array((np.ones(len(user_indices)), (user_indices, item_indices)), (len(user_counts), 200))
    actual = count_grouped_pairs(compute_indptr(user_counts), item_indices, 200)
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_array_equal(actual.data, expected.data)
