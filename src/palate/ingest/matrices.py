"""Rating matrices: a row for each user and a column for each item, or the transpose."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from palate.datasets.schemas import (
    COLUMN_ALIASES,
    ITEM_ALIASES,
    LOG_ALIASES,
    RATING_ALIASES,
    TIME_ALIASES,
    USER_ALIASES,
)
from palate.exceptions import DataFormatError
from palate.ingest.column_mapping import MAX_INFERRED_RATING, ColumnSpec, parse_numeric_column
from palate.io.cell_parsing import get_text_column, read_numbers
from palate.io.csv_sniffer import normalize_header
from palate.io.table import Table, TableReader
from palate.utils.options import format_option

_USER_LABELS = (*USER_ALIASES, "name", "respondent", "participant", "student", "email", "emailaddress")
_ITEM_LABELS = COLUMN_ALIASES["item"]
_MIN_RATING_COLUMNS = 3
_MAX_LONG_TABLE_WIDTH = 5  # index, user, item, rating, time


@dataclass(frozen=True)
class _MatrixSchema:
    id_by_column: dict[str, str]  # the rating columns, with the id that heads each
    label_column: str | None  # None if the rows are identified by their number
    label_name: str  # the normalized heading of `label_column`
    time_column: str | None
    has_header_in_first_row: bool  # a header with numeric ids is parsed as a row of data


def is_rating_matrix(preview: Table, column_spec: ColumnSpec) -> bool:
    """Return whether `column_spec` requests a matrix, or `preview` has labeled rows and only ratings."""
    if column_spec.is_matrix or column_spec.listed or column_spec.headers_by_role:
        return column_spec.is_matrix
    if preview.frame.is_empty() or any(
        dtype.is_nested() or dtype == pl.Object for dtype in preview.frame.dtypes
    ):
        return False
    names = set(map(normalize_header, preview.frame.columns[1:]))
    role_count = sum(
        not names.isdisjoint(role_names) for role_names in (USER_ALIASES, ITEM_ALIASES, RATING_ALIASES)
    )
    is_narrow = preview.frame.width <= _MAX_LONG_TABLE_WIDTH
    has_log_column = not names.isdisjoint(LOG_ALIASES) and not names.isdisjoint(USER_ALIASES)
    if (
        role_count >= 2
        or has_log_column
        or (is_narrow and not names.isdisjoint((*ITEM_ALIASES, *RATING_ALIASES)))
    ):
        return False
    schema = _infer_schema(preview)
    if schema.label_column is None or len(schema.id_by_column) < _MIN_RATING_COLUMNS:
        return False
    if not preview.has_header and not schema.has_header_in_first_row:
        return False
    body = replace(preview, frame=preview.frame[int(schema.has_header_in_first_row) :])
    labels = body.frame[schema.label_column]
    if labels.is_empty() or labels.n_unique() < 0.8 * len(labels):
        return False
    has_id_heading = schema.label_name in (*_USER_LABELS, *_ITEM_LABELS)
    has_text_index = not schema.label_name and not _is_numeric(body, schema.label_column)
    # Otherwise the first column may be the row index or the user of a long table with unknown names.
    if is_narrow and not (has_id_heading or has_text_index):
        return False
    for column in schema.id_by_column:
        numbers = parse_numeric_column(body, column, min_numeric_fraction=0.5)
        if numbers is None or (numbers.abs() > MAX_INFERRED_RATING).any():
            return False
    return True


def unpivot_matrices(readers: Iterable[TableReader]) -> Iterator[tuple[Table, dict[str, str]]]:
    """Yield blocks with a row for each non-missing cell, and the column of each role."""
    row_count = 0
    for reader in readers:
        schema = _infer_schema(reader.preview)
        if not schema.id_by_column:
            raise DataFormatError(
                f"{reader.preview.name} has no rating columns. Check {format_option('columns')}."
            )
        row_role, column_role = ("item", "user") if schema.label_name in _ITEM_LABELS else ("user", "item")
        column_ids = pl.Series(list(schema.id_by_column.values()))
        skip_first_row = schema.has_header_in_first_row
        for table in reader.iter_blocks(dict.fromkeys(reader.preview.frame.columns, pl.String)):
            if skip_first_row and len(table.frame):
                table = replace(table, frame=table.frame[1:], line_numbers=table.line_numbers[1:])
                skip_first_row = False
            ratings = np.column_stack([read_numbers(table, column) for column in schema.id_by_column])
            row_indices, column_indices = np.nonzero(~np.isnan(ratings))
            if schema.label_column is None:
                row_ids = pl.Series(row_count + row_indices + 1)
            else:
                row_ids = get_text_column(table, schema.label_column).gather(row_indices)
            columns = {
                row_role: row_ids,
                column_role: column_ids.gather(column_indices),
                "rating": pl.Series(ratings[row_indices, column_indices]),
            }
            if schema.time_column is not None:
                columns["time"] = table.frame[schema.time_column].gather(row_indices)
            row_count += len(ratings)
            line_numbers = np.asarray(table.line_numbers)[row_indices]
            block = replace(table, frame=pl.DataFrame(columns), line_numbers=line_numbers, is_typed=False)
            yield block, {role: role for role in columns}


def _infer_schema(preview: Table) -> _MatrixSchema:
    headings = {column: column for column in preview.frame.columns}
    first_column = preview.frame.columns[0]
    has_header_in_first_row = False
    if preview.has_header:
        if first_column == "1" and not preview.is_typed:  # An unnamed column is called by its number.
            headings[first_column] = ""
    elif not preview.is_typed and len(preview.frame) > 1:
        first_row = [cell or "" for cell in preview.frame.row(0)]
        has_corner_label = normalize_header(first_row[0]) in ("", *_USER_LABELS, *_ITEM_LABELS)
        has_header_in_first_row = has_corner_label and len(set(first_row)) == len(first_row)
        if has_header_in_first_row:
            headings = dict(zip(preview.frame.columns, first_row, strict=True))
    # Survey tools write the time of the response before the respondent.
    time_column = None
    if len(headings) > 1 and normalize_header(headings[first_column]) in TIME_ALIASES:
        time_column = first_column
        del headings[time_column]
    first_column = next(iter(headings))
    label_name = normalize_header(headings[first_column])
    has_labels = label_name in ("", "id", *_USER_LABELS, *_ITEM_LABELS) or not _is_numeric(
        preview, first_column
    )
    if has_labels:
        del headings[first_column]
    label_column = first_column if has_labels else None
    return _MatrixSchema(headings, label_column, label_name, time_column, has_header_in_first_row)


def _is_numeric(preview: Table, column: str) -> bool:
    return parse_numeric_column(preview, column, min_numeric_fraction=0.5) is not None
