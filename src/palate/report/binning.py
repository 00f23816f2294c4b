"""Binning and smoothing, which reduce many points to a table small enough to plot."""

import math

import numpy as np
import polars as pl

from palate.utils.arrays import Array
from palate.utils.parallel import make_batch_slices

_BATCH_ROW_COUNT = 1 << 17  # The temporaries of one batch fit in the CPU cache.
_SCATTER_X_BIN_COUNT = 36
_SCATTER_Y_BIN_COUNT = 22
_SMOOTHING_BIN_COUNT = 60
_SMOOTHING_BANDWIDTH_BINS = 2.5
_MIN_WINDOW_WEIGHT = 5
_MAX_RANGE_COUNT = 9
# From the finest to the coarsest. The first that needs few enough ranges is used.
_COUNT_RANGE_STARTS = (
    (0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1_000),
    (0, 1, 2, 3, 10, 30, 100, 300, 1_000),
    (0, 1, 2, 10, 100, 1_000),
)


def compute_group_sums(group_indices: Array, values: Array, group_count: int) -> tuple[Array, Array, Array]:
    """Return the count, sum and sum of squares of `values` per group, each of shape (group_count,)."""
    counts, sums, squared_sums = np.zeros((3, group_count))
    for rows in make_batch_slices(len(group_indices), max(_BATCH_ROW_COUNT, 4 * group_count)):
        batch_groups = group_indices[rows].astype(np.intp)
        batch_values = values[rows].astype(np.float64)
        counts += np.bincount(batch_groups, minlength=group_count)
        sums += np.bincount(batch_groups, batch_values, group_count)
        squared_sums += np.bincount(batch_groups, batch_values * batch_values, group_count)
    return counts.astype(np.int64), sums, squared_sums


def make_linear_edges(low: float, high: float, bin_count: int) -> Array:
    """Return round-number edges of at most about `bin_count` equal bins that cover [low, high]."""
    min_width = (high - low) / bin_count or abs(high) / bin_count or 1.0
    power_of_ten = 10.0 ** math.floor(math.log10(min_width))
    candidate_widths = (power_of_ten * mantissa for mantissa in (1, 2, 2.5, 5, 10))
    width = next(candidate for candidate in candidate_widths if candidate >= min_width)
    first_multiple = math.floor(low / width)
    last_multiple = max(math.ceil(high / width), first_multiple + 1)
    edges = np.arange(first_multiple, last_multiple + 1) * width
    return edges.round(2 - math.floor(math.log10(width)))


def make_log_edges(counts: Array, bin_count: int) -> Array:
    """Return integer edges of at most `bin_count` bins of nearly equal width on a log scale."""
    edges = np.geomspace(counts.min(), counts.max() + 1, bin_count + 1)
    return np.unique(edges.round()).astype(np.int64)


def assign_count_ranges(counts: Array) -> tuple[Array, list[str]]:
    """Return the range index of each non-negative count, and the labels, such as `1`, `2`, `3–4` and `5+`.

    The labels run from the range of the minimum to the range of the maximum.
    """
    for candidate_starts in _COUNT_RANGE_STARTS:
        all_starts = np.array(candidate_starts)
        first_index, last_index = all_starts.searchsorted([counts.min(), counts.max()], "right") - 1
        if last_index - first_index < _MAX_RANGE_COUNT:
            break
    starts = all_starts[first_index : last_index + 1].tolist()
    ends = [start - 1 for start in starts[1:]]
    labels = [
        str(start) if start == end else f"{start}–{end}" for start, end in zip(starts, ends, strict=False)
    ]
    labels.append(str(starts[-1]) if starts[-1] == counts.max() else f"{starts[-1]}+")
    return np.searchsorted(starts, counts, "right") - 1, labels


def compute_histogram(values: Array, count_column: str, edges: Array | None = None) -> pl.DataFrame:
    """Return the columns `from`, `to` and `count_column`. Values beyond `edges` count in the outer bins."""
    if edges is None:
        bin_count = min(40, 8 + len(values) // 5)
        edges = make_linear_edges(float(values.min()), float(values.max()), bin_count)
    counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
    return pl.DataFrame({"from": edges[:-1], "to": edges[1:], count_column: counts})


def bin_points(
    points: pl.DataFrame, count_column: str, *, log_x: bool = False, log_y: bool = False
) -> pl.DataFrame:
    """Replace the (x, y) `points` in each bin of a 2-D grid by their centroid and their count."""
    x, y = (column.to_numpy().astype(np.float64) for column in points)
    x_bins = _assign_bins(x, _SCATTER_X_BIN_COUNT, log_x)
    y_bins = _assign_bins(y, _SCATTER_Y_BIN_COUNT, log_y)
    bin_indices = x_bins * _SCATTER_Y_BIN_COUNT + y_bins
    point_counts = np.bincount(bin_indices)
    is_occupied = point_counts > 0
    centroids = [
        np.bincount(bin_indices, values)[is_occupied] / point_counts[is_occupied] for values in (x, y)
    ]
    return pl.DataFrame([*centroids, point_counts[is_occupied]], schema=[*points.columns, count_column])


def smooth_points(points: pl.DataFrame, *, log_x: bool = False, weights: Array | None = None) -> pl.DataFrame:
    """Return a binned Nadaraya-Watson regression of y on x, with a Gaussian kernel.

    Bins whose window has a total weight below `_MIN_WINDOW_WEIGHT` are omitted.
    """
    x, y = (column.to_numpy().astype(np.float64) for column in points)
    if weights is None:
        weights = np.ones(len(x))
    bin_indices = _assign_bins(x, _SMOOTHING_BIN_COUNT, log_x)
    bin_weights = np.bincount(bin_indices, weights, _SMOOTHING_BIN_COUNT)
    x_sums = np.bincount(bin_indices, weights * x, _SMOOTHING_BIN_COUNT)
    y_sums = np.bincount(bin_indices, weights * y, _SMOOTHING_BIN_COUNT)

    positions = np.arange(_SMOOTHING_BIN_COUNT)
    kernel = np.exp(-0.5 * (np.subtract.outer(positions, positions) / _SMOOTHING_BANDWIDTH_BINS) ** 2)
    window_weights = kernel @ bin_weights
    is_supported = (bin_weights > 0) & (window_weights >= _MIN_WINDOW_WEIGHT)
    x_means = x_sums[is_supported] / bin_weights[is_supported]
    y_means = (kernel @ y_sums)[is_supported] / window_weights[is_supported]
    return pl.DataFrame([x_means, y_means], schema=points.columns)


def _assign_bins(values: Array, bin_count: int, use_log_scale: bool) -> Array:
    if use_log_scale:
        values = np.log(values)
    normalized = (values - values.min()) / (np.ptp(values) or 1)
    return (normalized * bin_count).astype(np.intp).clip(0, bin_count - 1)
