"""Paired differences in RMSE, with bootstrap intervals over users."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import polars as pl

from palate.data.ratings import Ratings
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT
from palate.utils.arrays import Array, FloatArray

_BOOTSTRAP_SAMPLE_COUNT = 2_000
_MAX_USER_GROUP_COUNT = 2_000


def sum_squared_errors_by_user(test: Ratings, predictions: Mapping[str, FloatArray]) -> pl.DataFrame:
    """Return `user`, the count of test `rows`, and a column of sums for each name in `predictions`."""
    test_users = np.flatnonzero(test.user_counts)
    columns = {"user": test.users.external_ids.gather(test_users), "rows": test.user_counts[test_users]}
    for name, predicted in predictions.items():
        squared_errors = np.subtract(predicted, test.values, dtype=np.float64) ** 2
        columns[name] = np.bincount(test.user_indices, squared_errors)[test_users]
    return pl.DataFrame(columns)


def compute_rmse_differences(squared_errors: pl.DataFrame, names: Sequence[str], seed: int) -> pl.DataFrame:
    """For each pair of `names`, return the earlier one's gain in RMSE, with a 95% interval.

    One user's errors are correlated, so resampling rows would give too narrow an interval.
    """
    rng = np.random.default_rng(seed)
    user_sums = np.column_stack([squared_errors[name] for name in ("rows", *names)]).astype(np.float64)
    # Random groups of users are as independent as users are, and bound the cost.
    group_count = min(len(user_sums), _MAX_USER_GROUP_COUNT)
    groups = rng.permutation(len(user_sums)) % group_count
    group_sums = np.column_stack([np.bincount(groups, column) for column in user_sums.T])
    sample_sums = [
        group_sums[rng.integers(group_count, size=group_count)].sum(0) for _ in range(_BOOTSTRAP_SAMPLE_COUNT)
    ]
    rmse = _compute_rmse(group_sums.sum(0))
    sample_rmse = _compute_rmse(np.array(sample_sums))
    rows = []
    for (i, name), (j, other_name) in combinations(enumerate(names), 2):
        low, high = np.quantile(sample_rmse[:, j] - sample_rmse[:, i], [0.025, 0.975])
        rows.append((name, other_name, rmse[j] - rmse[i], low, high))
    schema = {"model": str, "against": str, "gain": float, "low": float, "high": float}
    table = pl.DataFrame(rows, schema=schema, orient="row")
    return table.with_columns(pl.when(len(user_sums) >= MIN_INTERVAL_USER_COUNT).then(pl.col("low", "high")))


def _compute_rmse(sums: Array) -> Array:
    """The last axis of `sums` holds a row count, then each model's sum of squared errors."""
    return np.sqrt(sums[..., 1:] / sums[..., :1])
