"""Display formats of numbers, column names and table cells."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import polars as pl

from palate.data.source import Source
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT
from palate.models.registry import RANKING_MODEL_NAMES
from palate.utils.formatting import format_count

NO_INTERVALS_NOTE = (
    f"No intervals on differences: they need two models and {MIN_INTERVAL_USER_COUNT} test users."
)
QUARTILE_COLUMNS = ("min", "lower_quartile", "median", "upper_quartile", "max")
_ACRONYMS = {"rmse": "RMSE", "mae": "MAE", "mse": "MSE", "sd": "SD", "ndcg": "nDCG", "mrr": "MRR"}
_FRACTION_COLUMNS = {"coverage", "disliked", "recall", "precision", "hit_rate"}
_COUNT_COLUMNS = {"ratings", "items", "users", "combinations", "events", "sessions", "pairs", "targets"}
_LABEL_COLUMNS = {"user", "item", "id", "year", "rank", "fold", "months", "sweep", "seed", "position"}
_MISSING_CELL = "–"
_MAX_DECIMALS = 14


def is_fraction_column(column_name: str) -> bool:
    """Return whether the column holds values in [0, 1], which are displayed as percentages."""
    return column_name in _FRACTION_COLUMNS or "share" in column_name.split("_")


def is_count_column(column_name: str) -> bool:
    return column_name in _COUNT_COLUMNS


def is_label_column(column_name: str, dtype: pl.DataType | None = None) -> bool:
    """Return whether the column's integers are identifiers or ordinals, which take no thousands separator.

    A float column is not, whatever its name: the errors of the model `item` are in a column `item`.
    """
    return column_name in _LABEL_COLUMNS and not (dtype is not None and dtype.is_float())


def is_quantity_column(column_name: str, dtype: pl.DataType) -> bool:
    # Summary statistics are stored as strings, since some of them are dates.
    if column_name in (*QUARTILE_COLUMNS, "mean"):
        return True
    return dtype.is_numeric() and not is_label_column(column_name, dtype)


def format_heading(column_name: str) -> str:
    """Return `Train RMSE` for `train_rmse`."""
    if column_name in RANKING_MODEL_NAMES:
        return column_name
    heading = " ".join(_ACRONYMS.get(word, word) for word in column_name.split("_"))
    if column_name.startswith("ndcg"):
        return heading
    return heading[0].upper() + heading[1:]


def format_number(value: float, significant_digits: int = 3) -> str:
    """Round to `significant_digits`, or to the nearest integer if that keeps more digits."""
    return _format_fixed_point(value, _count_decimals(abs(value), significant_digits))


def format_percent(fraction: float) -> str:
    """Format with enough decimals that only exactly 0 and 1 appear as 0% and 100%."""
    distance_to_bound = min(abs(fraction), abs(1 - fraction)) * 100
    if distance_to_bound < 1e-9:
        decimals = 0
    elif distance_to_bound < 1:
        decimals = _count_decimals(distance_to_bound, 2)
    else:
        decimals = 1
    return _format_fixed_point(fraction * 100, decimals) + "%"


def format_range(low: float, high: float, significant_digits: int = 3, separator: str = "to") -> str:
    """Format `low` and `high` with the same number of decimals."""
    decimals = _count_decimals(max(abs(low), abs(high)), significant_digits)
    return f"{_format_fixed_point(low, decimals)} {separator} {_format_fixed_point(high, decimals)}"


def format_gain(difference: Mapping[str, Any]) -> str:
    """Format the `gain` of a row of `differences`, with its interval from `low` to `high` if it has one."""
    gain = format_number(difference["gain"], 2)
    if difference["low"] is None:
        return gain
    caveat = ", so this may be chance" if difference["low"] <= 0 else ""
    return f"{gain} (95% interval {format_range(difference['low'], difference['high'], 2)}{caveat})"


def format_list(names: Sequence[str]) -> str:
    """Return `a, b and c`."""
    if len(names) <= 1:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def format_tie(values: pl.Series) -> str:
    """Return `, tied with 2 others` if the maximum of `values` is not unique, and otherwise nothing."""
    other_count = int((values == values.max()).sum()) - 1
    return f", tied with {format_count(other_count, 'other')}" if other_count else ""


def format_source_name(source: Source) -> str:
    """Return the name without its directory, which is meaningless to a recipient of the page."""
    return PurePath(source.name).name or source.name


def format_source_notes(source: Source) -> list[str]:
    return [note.replace(source.name, format_source_name(source)) for note in source.notes]


def format_column(column: pl.Series, significant_digits: int) -> list[str]:
    """Format each cell. Numbers share one decimal count, so that their decimal points align."""
    values = column.to_list()
    if not column.dtype.is_numeric() or is_label_column(column.name, column.dtype):
        return [_MISSING_CELL if value is None else str(value) for value in values]
    if is_fraction_column(column.name):
        return [_MISSING_CELL if value is None else format_percent(value) for value in values]
    decimals = _choose_column_decimals(column, significant_digits)
    return [_MISSING_CELL if value is None else _format_fixed_point(value, decimals) for value in values]


def _choose_column_decimals(column: pl.Series, significant_digits: int) -> int:
    """Return the fewest decimals that are exact, up to `significant_digits` of the largest magnitude."""
    values = column.drop_nulls().to_list()
    max_magnitude = max(map(abs, values), default=0)
    max_decimals = (
        2 if column.name == "seconds" else max(1, _count_decimals(max_magnitude, significant_digits))
    )
    for decimals in range(max_decimals):
        if all(round(value, decimals) == value for value in values):
            return decimals
    return max_decimals


def _count_decimals(magnitude: float, significant_digits: int) -> int:
    if magnitude > 0:
        decimals = significant_digits - 1 - math.floor(math.log10(magnitude))
        return min(_MAX_DECIMALS, max(0, decimals))
    return 0


def _format_fixed_point(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}".replace("-", "−")
