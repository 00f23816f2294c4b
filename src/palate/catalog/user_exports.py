"""Read one user's ratings from a site's export, a table file, a frame or a dict."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import polars as pl

from palate.catalog.export_formats import IMDB, detect_file_format, detect_format
from palate.catalog.export_tables import (
    HEADER_NAMES,
    Export,
    build_rows,
    check_row_count,
    detect_table_format,
    parse_export_table,
)
from palate.data.id_map import cast_ids_to_string
from palate.exceptions import DataFormatError, InvalidParameterError, PalateError
from palate.io.archives import InputFile, list_files, translate_read_errors
from palate.io.dataframes import convert_to_polars
from palate.io.readers import open_table_reader, read_table
from palate.io.table import CsvDialect, Table
from palate.io.timestamp_parsing import read_time_series

_MAX_ABSOLUTE_RATING = 1e38
_MAX_YEAR = 9999
_WATCHLIST_FILE_NAME = re.compile(r"watchlist|wishlist")
_BINARY_TABLE_SIGNATURES = ("PK\x03\x04", "\xd0\xcf\x11\xe0", "PAR1")


def read_export(source: Any, encoding: str | None = None) -> Export:
    """Read a path, a file's bytes, a frame, a dict from title or id to rating, or a list of dicts."""
    if isinstance(source, Mapping):
        return _parse_records([_make_record(key, rating) for key, rating in source.items()])
    if isinstance(source, list | tuple):
        return _parse_records([_make_record(*row) if _is_pair(row) else row for row in source])
    if not isinstance(source, str | bytes | os.PathLike):
        return parse_export_table(read_table(source))
    files = _list_top_level_files(source)
    site_files = [file for file in files if detect_file_format(file)]
    if len(site_files) > 1 and (export := _read_archive(site_files, encoding)):
        return export
    candidate_files = site_files or files
    if len(candidate_files) != 1:
        name = "The upload" if isinstance(source, bytes) else source
        raise DataFormatError(f"{name} is not in a supported export format. Give the ratings file itself.")
    return _read_export_file(candidate_files[0], encoding)


def is_export(source: Any) -> bool:
    """Return whether `source` is a frame, or the path of a file or directory, in a site's format."""
    if hasattr(source, "columns"):
        column_names = getattr(source, "column_names", None) or source.columns  # PyArrow has the former.
        return detect_format(map(str, column_names)) is not None
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        with translate_read_errors(str(source)):
            path = Path(source).expanduser()
        if not (path.is_file() or path.is_dir()):  # Detection would consume a pipe.
            return False
        files = _list_top_level_files(source)
        if len(files) == 1 and files[0].prefix.startswith(_BINARY_TABLE_SIGNATURES):
            reader = open_table_reader(files[0], HEADER_NAMES, CsvDialect(), 1)
            return detect_table_format(reader.preview) is not None
        return any(map(detect_file_format, files))
    except PalateError:
        return False


def _list_top_level_files(source: str | bytes | os.PathLike[str]) -> list[InputFile]:
    """An export's subdirectories hold deleted entries and lists, in files of the same names."""
    files = list_files(source)
    min_depth = min((file.directory.count("/") for file in files), default=0)
    return [file for file in files if file.directory.count("/") == min_depth]


def _read_archive(files: list[InputFile], encoding: str | None) -> Export | None:
    """Take ratings from the files of highest priority, and only seen items from the others."""
    export_format = detect_file_format(files[0])
    assert export_format is not None
    groups = []
    for pattern in export_format.history_patterns:
        group = [_read_export_file(file, encoding) for file in files if re.fullmatch(pattern, file.base_name)]
        if group:
            groups.append(group)
    if not groups:
        return None
    rating_parts, *seen_groups = groups

    def format_location(row: int) -> str:
        for part in rating_parts[:-1]:
            if row < len(part.rows):
                return part.format_location(row)
            row -= len(part.rows)
        return rating_parts[-1].format_location(row)

    rated_rows = pl.concat(part.rows for part in rating_parts)
    no_rating = pl.lit(None, pl.Float64)
    seen_rows = [part.rows.with_columns(rating=no_rating) for group in seen_groups for part in group]
    is_new = (pl.int_range(pl.len()) < len(rated_rows)) | pl.struct("title", "year").is_first_distinct()
    rows = pl.concat([rated_rows, *seen_rows]).filter(is_new)
    watchlist_parts = [
        _read_export_file(file, encoding) for file in files if _WATCHLIST_FILE_NAME.search(file.base_name)
    ]
    watchlist = pl.concat(part.watchlist for part in (*rating_parts, *watchlist_parts))
    return replace(rating_parts[0], rows=rows, format_location=format_location, watchlist=watchlist)


def _read_export_file(file: InputFile, encoding: str | None) -> Export:
    try:
        return parse_export_table(read_table(file, names=HEADER_NAMES, encoding=encoding))
    except PalateError:
        # IMDb's layout of 2018 to 2023 was Latin-1 for some or all of that time.
        if encoding or detect_file_format(file) is not IMDB or "Original Title" in file.prefix:
            raise
        return parse_export_table(read_table(file, names=HEADER_NAMES, encoding="latin-1"))


def _is_pair(row: object) -> bool:
    return isinstance(row, list | tuple) and len(row) == 2


def _make_record(key: Any, rating: Any) -> dict[str, Any]:
    """Text may be an id or a title, and a number only an id."""
    return {"item": key, "title": key if isinstance(key, str) else None, "rating": rating}


def _format_record_location(row: int) -> str:
    return f"Entry {row + 1:,} of the ratings"


def _read_numeric_field(records: list[Any], name: str, max_magnitude: float) -> pl.Series:
    values = [record.get(name) for record in records]
    if Decimal in set(map(type, values)):
        values = [_convert_decimal(value) if isinstance(value, Decimal) else value for value in values]
    value_types = set(map(type, values)) - {bool}
    real_types = {value_type for value_type in value_types if issubclass(value_type, Real)}
    for row, value in enumerate(values):
        if value is not None and not (type(value) in real_types and abs(value) <= max_magnitude):
            raise InvalidParameterError(
                "ratings",
                f"{_format_record_location(row)} has the invalid {name} {value!r:.40}. Give a number.",
            )
    return pl.Series([None if value is None else float(value) for value in values], dtype=pl.Float64)


def _convert_decimal(value: Decimal) -> float:
    return math.nan if value.is_nan() else float(value)  # float() raises for a signaling NaN.


def _read_text_field(records: list[Any], name: str) -> pl.Series:
    values = [record.get(name) for record in records]
    # JSON can hold lone surrogates, which Polars rejects.
    values = [
        value.encode(errors="replace").decode() if isinstance(value, str) else value for value in values
    ]
    return cast_ids_to_string(convert_to_polars({name: values}).to_series())


def _parse_records(records: list[Any]) -> Export:
    check_row_count(len(records), "ratings", parameter="ratings")
    for row, record in enumerate(records):
        if not isinstance(record, (dict, Mapping)) or "rating" not in record:
            raise InvalidParameterError(
                "ratings", f"{_format_record_location(row)} must look like {{'title': 'Alien', 'rating': 5}}."
            )
    columns = {name: _read_text_field(records, name) for name in ("title", "item")}
    columns["rating"] = _read_numeric_field(records, "rating", _MAX_ABSOLUTE_RATING)
    columns["year"] = _read_numeric_field(records, "year", _MAX_YEAR)
    times = [record.get("time") for record in records]
    if times.count(None) < len(times):
        row_numbers = range(1, len(records) + 1)
        table = Table(
            "The ratings", convert_to_polars({"time": times}), row_numbers, is_typed=True, unit="entry"
        )
        columns["time"] = read_time_series(table, "time")
    return Export(build_rows(columns, len(records)), _format_record_location)
