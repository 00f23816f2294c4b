"""Checks of rating values, and detection of duplicate pairs."""

from collections.abc import Callable

import numpy as np

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys
from palate.data.ratings import Ratings, Scale
from palate.exceptions import DataFormatError
from palate.utils.arrays import Array, FloatArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option

MAX_ROW_COUNT = 2**31 - 1  # Row indices are int32.
MAX_ABSOLUTE_RATING = 1e15  # Its square still fits in a float32.
_MAX_GAP_FACTOR = 4
_MIN_OUTLIER_GAP = 10
_MIN_TIMESTAMP_LIKE_VALUE = 1e8
_MIN_REPRESENTATIVE_ROW_COUNT = 100
# Ratings accumulate at the end of a bounded scale, but not at the maximum of counts.
_MIN_RATINGS_AT_BOUND = 5
_FIVE_STAR_WIDTH = 4
_HALF_STAR = 0.5

LocationFormatter = Callable[[int], str]


def check_row_limit(row_count: int, source_name: str) -> None:
    if row_count > MAX_ROW_COUNT:
        raise DataFormatError(f"{source_name} is over the limit of {MAX_ROW_COUNT:,} rows. Use a part of it.")


def check_within_scale(values: FloatArray, scale: Scale, format_location: LocationFormatter) -> None:
    is_outside = (values < np.float32(scale.low)) | (values > np.float32(scale.high))
    if is_outside.any():
        row_index = int(is_outside.argmax())
        raise DataFormatError(
            f"{format_location(row_index)}: the rating {values[row_index]:.7g} is outside the scale {scale} "
            f"({format_count(int(is_outside.sum()), 'rating')} in all). "
            f"Check {format_option('scale')} and {format_option('columns')}."
        )


def check_outliers(values: FloatArray, format_location: LocationFormatter) -> None:
    """Raise if `values` look like timestamps, or if a wide gap separates some from the rest."""
    observed = Scale.from_ratings(values)
    if observed.low >= _MIN_TIMESTAMP_LIKE_VALUE:
        raise DataFormatError(
            f"{format_location(0)}: the rating {values[0]:.0f} looks like a time. "
            f"Say which column is which with "
            f"{format_option('columns')}, or give the {format_option('scale')}."
        )
    if observed.high - observed.low <= _MIN_OUTLIER_GAP:
        return
    sorted_values = np.sort(values)
    median = float(sorted_values[(len(sorted_values) - 1) // 2])
    # Zero has no magnitude, so the next value is an inlier if it could be a percentage.
    min_positive = float(
        sorted_values.take(np.searchsorted(sorted_values, np.float32(0), "right"), mode="clip")
    )
    inlier_range = _expand_inlier_range(
        sorted_values, Scale(median, min_positive if median == 0 and min_positive <= 100 else median)
    )
    outlier_rows = np.flatnonzero((values < inlier_range.low) | (values > inlier_range.high))
    if len(outlier_rows):
        other_outliers = [
            f"{value:.7g}" for value in np.unique(values[outlier_rows]) if value != values[outlier_rows[0]]
        ][:3]
        verb = "are" if len(other_outliers) > 1 else "is"
        others_text = f" So {verb} {', '.join(other_outliers)}." if other_outliers else ""
        raise DataFormatError(
            f"{format_location(int(outlier_rows[0]))}: the rating {values[outlier_rows[0]]:.7g} "
            f"is far from the rest, which run from "
            f"{inlier_range}.{others_text} Fix or remove {format_count(len(outlier_rows), 'row')}, "
            "or admit such values with "
            f"{_format_scale_option(observed.low, observed.high)}."
        )


def check_scale(known: Interactions, other: Interactions) -> None:
    """Reject a batch, test set or holdout that is off the scale of `known`, or off its own stated scale.

    Ratings in another unit, or from a wrong column, would spoil a model or its measured error.
    """
    if not (isinstance(known, Ratings) and isinstance(other, Ratings) and len(other)):
        return
    scale = other.scale if other.source.is_scale_provided else known.scale
    observed = Scale.from_ratings(other.values)
    if np.float32(scale.low) <= observed.low and observed.high <= np.float32(scale.high):
        return
    is_stated = other.source.is_scale_provided or known.source.is_scale_provided
    accepted = scale if is_stated else _infer_accepted_range(known)
    is_outside = (other.values < np.float32(accepted.low)) | (other.values > np.float32(accepted.high))
    if not is_outside.any():
        return
    row_index = int(is_outside.argmax())
    user, item, *_ = other.to_frame(slice(row_index, row_index + 1)).row(0)
    option = _format_scale_option(min(scale.low, observed.low), max(scale.high, observed.high))
    raise DataFormatError(
        f"{other.source.name}, user {user} and item {item}: "
        f"the rating {other.values[row_index]:.7g} is outside "
        f"the scale {scale} ({format_count(int(is_outside.sum()), 'rating')} in all). "
        f"Check the column and the unit, or admit such values with {option}."
    )


def _infer_accepted_range(known: Ratings) -> Scale:
    """Extend the observed range of `known` at each end that its ratings do not show to be a bound."""
    low = known.scale.low
    high = known.scale.high
    width = high - low
    is_representative = width > 0 and len(known) >= _MIN_REPRESENTATIVE_ROW_COUNT
    margin = (
        width
        if is_representative
        else max(_MAX_GAP_FACTOR * max(width, abs(low), abs(high)), _MIN_OUTLIER_GAP)
    )

    def is_bound(value: float) -> bool:
        count = np.count_nonzero(known.values == np.float32(value))
        return bool(count >= _MIN_RATINGS_AT_BOUND) and (is_representative or width >= _FIVE_STAR_WIDTH)

    has_upper_bound = is_bound(high)
    if is_bound(low) or (has_upper_bound and low >= _HALF_STAR):
        # The lowest stars are rare, and half stars may come later. Zero and -1 often mean "not rated".
        minimum = min(low, _HALF_STAR)
    elif is_representative and low >= 0:
        minimum = max(low - margin, 0)
    else:
        minimum = low - margin
    return Scale(minimum, high if has_upper_bound else high + margin)


def _format_scale_option(low: float, high: float) -> str:
    return format_option(
        "scale", ",".join(np.format_float_positional(bound, trim="-") for bound in (low, high))
    )


def _expand_inlier_range(sorted_values: FloatArray, inlier_range: Scale) -> Scale:
    """Expand `inlier_range` until no other value is within _MAX_GAP_FACTOR times its magnitude."""
    while True:
        max_gap = max(
            _MAX_GAP_FACTOR
            * max(inlier_range.high - inlier_range.low, abs(inlier_range.low), abs(inlier_range.high)),
            _MIN_OUTLIER_GAP,
        )
        start = np.searchsorted(sorted_values, np.float32(inlier_range.low - max_gap))
        neighbors = sorted_values[
            start : np.searchsorted(sorted_values, np.float32(inlier_range.high + max_gap), "right")
        ]
        if not len(neighbors) or (neighbors[0] >= inlier_range.low and neighbors[-1] <= inlier_range.high):
            return inlier_range
        inlier_range = Scale(
            min(inlier_range.low, float(neighbors[0])), max(inlier_range.high, float(neighbors[-1]))
        )


def find_duplicate_rows(ratings: Ratings) -> Array:
    """Return the sorted rows whose pair is rated again later: by time or position, then by row order."""
    sizes = len(ratings.users), len(ratings.items)
    keys = compute_pair_keys(ratings.user_indices, ratings.item_indices, *sizes)
    keys.sort()
    repeated_keys = np.unique(keys[1:][keys[1:] == keys[:-1]])
    del keys
    rows, pair_indices = ratings.find_pair_rows(repeated_keys)
    is_latest = np.ones(len(rows), bool)
    for column in (ratings.timestamps, ratings.nanoseconds, ratings.positions):
        if column is not None:
            maxima = np.full(len(repeated_keys), np.iinfo(column.dtype).min, column.dtype)
            np.maximum.at(maxima, pair_indices[is_latest], column[rows[is_latest]])
            is_latest &= column[rows] == maxima[pair_indices]
    last_row = np.full(len(repeated_keys), -1, rows.dtype)
    np.maximum.at(last_row, pair_indices[is_latest], rows[is_latest])
    return np.asarray(rows[rows != last_row[pair_indices]])
