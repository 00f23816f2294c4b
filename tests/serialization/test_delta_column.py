"""Any range of a delta-encoded column decodes to the original values."""

import numpy as np
import pytest

from palate.serialization.column_codecs import DeltaColumn
from palate.utils.arrays import MISSING_TIMESTAMP


@pytest.mark.parametrize("row_count", [1, 256, 1024, 1100])
@pytest.mark.parametrize("long_share", [0, 0.3, 1])
def test_decode_range_returns_original_values(row_count, long_share):
    rng = np.random.default_rng(0)
    is_long = rng.random(row_count) < long_share
    values = np.where(is_long, rng.integers(-(10**9), 10**9, row_count), 254).cumsum()
    values[is_long & (rng.random(row_count) < 0.1)] = MISSING_TIMESTAMP
    column = DeltaColumn.from_tensors(DeltaColumn.encode(values, np.arange(row_count)), row_count)
    np.testing.assert_array_equal(column.decode_all(), values)
    for start in range(row_count + 1):
        for stop in start, min(start + 300, row_count):
            assert np.array_equal(column.decode_range(start, stop), values[start:stop])
