"""Encode Polars frames as tensors: integer columns without nulls directly, and all others as JSON.

Arrow and Parquet readers trust the sizes that a file declares, and a model file is untrusted input.
"""

from typing import Any

import numpy as np
import polars as pl

from palate.utils.arrays import Array
from palate.utils.tensor_file import CorruptFileError, get_validated_array

# Model files store these type names. Never change one.
_TENSOR_DTYPES: dict[str, Any] = {
    "Int8": pl.Int8,
    "Int16": pl.Int16,
    "Int32": pl.Int32,
    "Int64": pl.Int64,
    "UInt8": pl.UInt8,
    "UInt16": pl.UInt16,
    "UInt32": pl.UInt32,
    "UInt64": pl.UInt64,
}
_JSON_DTYPES: dict[str, Any] = _TENSOR_DTYPES | {
    "Boolean": pl.Boolean,
    "String": pl.String,
    "List(String)": pl.List(pl.String),
}
# The remaining types are stored as JSON strings.
_DTYPES: dict[str, Any] = _JSON_DTYPES | {"Int128": pl.Int128, "Float32": pl.Float32, "Float64": pl.Float64}

type FrameSchema = list[tuple[str, str]]  # (column name, type name)


def encode_frame(frame: pl.DataFrame) -> tuple[FrameSchema, dict[str, Array]]:
    """A column of an unsupported type is stored as Float64 if it is numeric, and otherwise as text."""
    schema = []
    tensors: dict[str, Array] = {}
    for column_index, column in enumerate(frame):
        column = _cast_to_supported_dtype(column)
        type_name = _find_type_name(column.dtype)
        assert type_name is not None
        schema.append((column.name, type_name))
        tensors |= _encode_column(column, column_index, type_name)
    return schema, tensors


def decode_frame(schema: FrameSchema, tensors: dict[str, Array]) -> pl.DataFrame:
    try:
        columns = [
            _decode_column(tensors, column_index, type_name).alias(name)
            for column_index, (name, type_name) in enumerate(schema)
        ]
        return pl.DataFrame(columns)
    except (pl.exceptions.PolarsError, UnicodeError, OverflowError) as error:
        raise CorruptFileError("a table in it cannot be decoded") from error


def _find_type_name(dtype: pl.DataType) -> str | None:
    return next((name for name, supported_dtype in _DTYPES.items() if dtype == supported_dtype), None)


def _cast_to_supported_dtype(column: pl.Series) -> pl.Series:
    if _find_type_name(column.dtype) is not None:
        return column
    if column.dtype.is_numeric():
        return column.cast(pl.Float64)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration, pl.Binary):
        texts = [None if value is None else str(value) for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    return column.cast(pl.String)


def _encode_column(column: pl.Series, column_index: int, type_name: str) -> dict[str, Array]:
    if type_name in _TENSOR_DTYPES and not column.has_nulls():
        return {f"{column_index}.numbers": column.to_numpy()}
    if type_name not in _JSON_DTYPES:
        column = column.cast(pl.String)
    json_text = column.alias("values").implode().to_frame().write_ndjson()
    return {f"{column_index}.json": np.frombuffer(json_text.encode(), np.uint8)}


def _decode_column(tensors: dict[str, Array], column_index: int, type_name: str) -> pl.Series:
    dtype = _DTYPES[type_name]
    tensor_key = f"{column_index}.numbers"
    if tensor_key in tensors and type_name in _TENSOR_DTYPES:
        return pl.Series(get_validated_array(tensors, tensor_key, np.integer, (None,))).cast(dtype)
    json_text = get_validated_array(tensors, f"{column_index}.json", np.uint8, (None,)).tobytes().decode()
    json_dtype = pl.Struct({"values": pl.List(_JSON_DTYPES.get(type_name, pl.String))})
    column = pl.Series([json_text]).str.json_decode(json_dtype).struct.field("values").item()
    if column is None:
        raise CorruptFileError("a table in it lacks a column")
    return column.cast(dtype)
