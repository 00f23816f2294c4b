"""The Netflix Prize and Jester file formats, which do not have one complete rating per row."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError
from palate.io.archives import InputFile
from palate.io.cell_escaping import is_missing
from palate.io.cell_parsing import get_text_column, parse_numbers, read_numbers
from palate.io.table import Table, TableReader

_NETFLIX_FILES_PER_BATCH = 100
_JESTER_MIN_ITEM_COUNT = 4
_JESTER_MAX_ABSOLUTE_RATING = 10
_JESTER_MISSING_SENTINEL = 99


def iter_netflix_blocks(reader: TableReader) -> Iterator[Table]:
    """Yield blocks with an `item` column. A line such as `42:` gives the item of the rows below it."""
    columns = reader.preview.frame.columns
    if columns != ["user", "rating", "time"]:
        raise DataFormatError(f"{reader.preview.name} has a header, which Netflix's files do not. Remove it.")
    current_item = None
    for table in reader.iter_blocks(dict.fromkeys(columns, pl.String)):
        first_cells = table.frame["user"].str.strip_chars()
        lacks_rating = table.frame["rating"].replace("", None).is_null()
        is_item_line = (first_cells.str.ends_with(":") & lacks_rating).fill_null(False)
        item_ids = first_cells.set(~is_item_line, None).str.strip_suffix(":")
        item_ids = item_ids.forward_fill().fill_null(pl.lit(current_item, pl.String))
        if len(item_ids):
            current_item = item_ids[-1]
        yield replace(table, frame=table.frame.with_columns(item=item_ids)).filter_rows(~is_item_line)


def concatenate_netflix_files(files: list[InputFile]) -> Iterator[InputFile]:
    """Concatenate thousands of single-item files in batches, as opening each table takes milliseconds."""
    if len(files) <= _NETFLIX_FILES_PER_BATCH:
        yield from files
        return
    for start in range(0, len(files), _NETFLIX_FILES_PER_BATCH):
        batch = files[start : start + _NETFLIX_FILES_PER_BATCH]
        content = b"".join(file.read_bytes().removeprefix(BOM_UTF8).rstrip() + b"\n" for file in batch)
        yield InputFile(f"{batch[0].name} to {batch[-1].base_name}, joined", partial(io.BytesIO, content))


def is_jester_matrix(preview: Table) -> bool:
    """Return whether each row is a count and then that many ratings from -10 to 10, with 99 for missing."""
    if preview.has_header or preview.frame.is_empty():
        return False
    columns = _get_data_columns(preview)
    if len(columns) <= _JESTER_MIN_ITEM_COUNT:
        return False
    cells = np.column_stack(
        [parse_numbers(get_text_column(preview, column)).to_numpy() for column in columns]
    )
    is_rating = np.abs(cells[:, 1:]) <= _JESTER_MAX_ABSOLUTE_RATING
    has_valid_cells = (is_rating | (cells[:, 1:] == _JESTER_MISSING_SENTINEL)).all(axis=1)
    has_matching_count = is_rating.sum(axis=1) == cells[:, 0]
    return bool((has_valid_cells & has_matching_count).mean() >= 0.8)


def iter_jester_blocks(readers: list[TableReader]) -> Iterator[Table]:
    """Yield a row per cell. User ids are row numbers across all files, and item ids are column numbers."""
    user_count = 0
    for reader in readers:
        if not is_jester_matrix(reader.preview):
            raise DataFormatError(
                f"{reader.preview.name} has a different layout from the files before it. "
                "Move it to another directory."
            )
        columns = _get_data_columns(reader.preview)[1:]
        for table in reader.iter_blocks(dict.fromkeys(columns, pl.String)):
            cells = np.column_stack([read_numbers(table, column) for column in columns])
            row_indices, column_indices = np.divmod(np.arange(cells.size), len(columns))
            user_ids = user_count + row_indices + 1
            frame = pl.DataFrame({"user": user_ids, "item": column_indices + 1, "rating": cells.ravel()})
            user_count += len(cells)
            line_numbers = np.asarray(table.line_numbers, np.int32)[row_indices]
            yield replace(table, frame=frame, line_numbers=line_numbers, is_typed=True)


def _get_data_columns(preview: Table) -> list[str]:
    """Return the column names, without a trailing empty column."""
    columns = preview.frame.columns
    return columns[:-1] if columns and is_missing(get_text_column(preview, columns[-1])).all() else columns
