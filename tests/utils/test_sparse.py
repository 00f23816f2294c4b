"""Conversions to CSR agree with SciPy."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from palate.utils.sparse import build_csr_matrix, unpack_sorted_keys


def test_build_csr_matrix_keeps_entry_order_within_rows():
    rows = np.random.default_rng(0).integers(50, size=2000, dtype=np.int32)
    columns = np.arange(len(rows), dtype=np.int32)[::-1]
    matrix = build_csr_matrix(rows, columns, np.bincount(rows, minlength=52), 2.0 * columns)
    for row in range(52):
        np.testing.assert_array_equal(matrix.get_row_indices(row), columns[rows == row])
    np.testing.assert_array_equal(matrix.data, 2.0 * matrix.indices)


@pytest.mark.parametrize(("column_count", "dtype"), [(70, np.int32), (2**31 - 1, np.int64)])
def test_unpack_sorted_keys_matches_scipy(column_count, dtype):
    row_count = 300
    keys = np.unique(np.random.default_rng(0).integers(row_count * column_count, size=500, dtype=dtype))
    expected = csr_array((np.ones(len(keys)), np.divmod(keys, column_count)), (row_count, column_count))
    actual = unpack_sorted_keys(keys, row_count, column_count)
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
