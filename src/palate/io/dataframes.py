"""Conversion of pandas, Arrow and NumPy data, and of Python rows or columns, to Polars frames."""

import datetime
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError


def convert_to_polars(data: Any) -> pl.DataFrame:
    pandas = sys.modules.get("pandas")
    try:
        if isinstance(data, pl.DataFrame | pl.LazyFrame):
            return data if isinstance(data, pl.DataFrame) else data.collect()
        if pandas and isinstance(data, pandas.DataFrame):
            index_names = [name for name in data.index.names if name is not None and name not in data.columns]
            if index_names:
                data = data.reset_index(index_names)
            return pl.DataFrame(
                [_convert_pandas_series(column).alias(str(name)) for name, column in data.items()]
            )
        if hasattr(data, "__arrow_c_stream__"):
            return pl.DataFrame(data)
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        elif isinstance(data, np.ndarray) and data.ndim == 2:
            data = dict(enumerate(data.T))
        elif isinstance(data, list | tuple):
            data = _transpose_rows(data)
        if isinstance(data, Mapping):
            return pl.DataFrame([_build_series(values).alias(str(name)) for name, values in data.items()])
    except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError) as error:
        raise DataFormatError(f"Cannot read this {type(data).__name__} as a table: {error}") from error
    raise DataFormatError(
        f"Cannot read a value of type {type(data).__name__}. Give a path, or a Polars, pandas or Arrow frame."
    )


def _transpose_rows(rows: Any) -> dict[Any, Any]:
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: [row.get(key) for row in rows] for key in keys}
    if any(isinstance(row, str | bytes) for row in rows):
        raise TypeError("each row must be a tuple or a dict")
    names = getattr(rows[0], "_fields", None) or range(max(map(len, rows)))
    return dict(zip(names, zip_longest(*rows), strict=True))


def _convert_pandas_series(column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    if column.dtype == "category":
        categories = _convert_pandas_series(column.cat.categories.to_series())
        category_indices = pl.Series(column.cat.codes.to_numpy()).replace(-1, None)
        return categories.gather(category_indices)
    if column.dtype.kind == "M":
        return pl.Series(column.to_numpy("datetime64[us]"))
    if column.dtype != object and "pyarrow" in sys.modules:
        return pl.Series(pl.from_pandas(column))
    return _build_series(column.astype(object).where(column.notna(), None).tolist())


def _build_series(values: Iterable[Any]) -> pl.Series:
    """Return `values` as a series. Mixed types become strings, so that no value is lost or rounded."""
    if isinstance(values, pl.Series) or (isinstance(values, np.ndarray) and values.dtype != object):
        return pl.Series(values)
    if isinstance(values, str | bytes):
        raise TypeError("each column must be a list")
    values = list(values)
    value_types = set(map(type, values)) - {type(None)}
    if value_types in ({str}, {float}, {bool}, {bytes}, {datetime.date}):
        return pl.Series(values)
    if value_types and all(issubclass(value_type, datetime.datetime) for value_type in value_types):
        utc_times = [time.astimezone(datetime.UTC) if time and time.tzinfo else time for time in values]
        naive_times = [None if time is None else time.replace(tzinfo=None) for time in utc_times]
        return pl.Series(naive_times, dtype=pl.Datetime("us"))
    if value_types and all(issubclass(value_type, list | tuple | np.ndarray) for value_type in value_types):
        return pl.Series(
            [None if cell is None else list(map(str, cell)) for cell in values], dtype=pl.List(str)
        )
    if value_types == {int}:
        integers = pl.Series(values, dtype=pl.Int64, strict=False)
        if not integers.has_nulls():
            return integers
    text = pl.Series([_format_value(value) for value in values], dtype=pl.String)
    if value_types and all(issubclass(value_type, Integral | Decimal | float) for value_type in value_types):
        integers = text.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == text.null_count() else text
    return text


def _format_value(value: Any) -> str | None:
    if value is None or (isinstance(value, Real | Decimal) and value != value):
        return None
    if isinstance(value, float | Decimal) and abs(float(value)) < 2**53 and value == int(value):
        return str(int(value))
    return str(value)
