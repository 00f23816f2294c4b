"""The `history` keyword: a session's events, from a list of ids or a table of `item[,time,event]`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from palate.arguments.limits import check_length, collect_values
from palate.data.interactions import Interactions
from palate.datasets.schemas import COLUMN_ALIASES, EVENT_ALIASES, KNOWN_HEADERS, WEIGHT_ALIASES
from palate.exceptions import DataFormatError, InvalidParameterError
from palate.ingest.id_lists import is_table, normalize_ids, read_id_table
from palate.io.cell_parsing import get_text_column, read_numbers
from palate.io.dataframes import convert_to_polars
from palate.io.table import Table
from palate.io.timestamp_parsing import read_timestamps
from palate.models.base import UserHistory
from palate.parameters import MAX_HISTORY_LENGTH
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, IndexArray, TimestampArray
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.options import format_option
from palate.utils.progress import warn

_POSITIONAL_ROLES = ("item", "time", "event")
_HEADERS_BY_ROLE = {
    "item": (*COLUMN_ALIASES["item"], "id"),
    "user": COLUMN_ALIASES["user"],
    "time": COLUMN_ALIASES["time"],
    "event": EVENT_ALIASES,
    "weight": WEIGHT_ALIASES,
}
# The value of a column in the rows that lack it, when two histories are joined.
_FILL_VALUES = {
    "timestamps": np.int64(MISSING_TIMESTAMP),
    "event_types": np.int32(UNKNOWN_INDEX),
    "weights": np.float32(1),
}


def read_history(source: Any, data: Interactions, encoding: str | None) -> tuple[UserHistory, IndexArray]:
    """Return the events of known items, oldest first, and the items whose weight is not positive."""
    table = (
        read_id_table(source, set(KNOWN_HEADERS), None, encoding)
        if is_table(source)
        else _convert_rows(source)
    )
    check_length("history", table.frame, MAX_HISTORY_LENGTH)
    for message in table.notes:
        warn(message)
    columns = _find_columns(table, data)
    item_indices = _encode_items(normalize_ids(table, columns["item"], data.items), data)
    is_known = item_indices != UNKNOWN_INDEX
    history = UserHistory(item_indices, is_ordered=True)
    if "time" in columns:
        history = history._replace(timestamps=_read_times(table, columns["time"], data))
    if "event" in columns and data.event_type_names:
        history = history._replace(event_types=_encode_event_types(table, columns["event"], data))
    is_positive = np.ones(len(item_indices), bool)
    if "weight" in columns:
        weights = np.nan_to_num(read_numbers(table, columns["weight"], "weight"), nan=1).astype(np.float32)
        history = history._replace(weights=weights)
        is_positive = weights > 0
    history = _sort_by_time(_select_events(history, is_known & is_positive))
    if history.timestamps is None:
        history = history._replace(positions=np.arange(len(history.item_indices)))
    return history, np.setdiff1d(item_indices[is_known & ~is_positive], history.item_indices)


def extend_history(earlier: UserHistory, later: UserHistory) -> UserHistory:
    """Append `later`, or merge it by time if every event has one. An unordered `earlier` is one basket."""
    if len(earlier.item_indices) == 0 or len(later.item_indices) == 0:
        return earlier if len(earlier.item_indices) else later
    columns: dict[str, Any] = {"item_indices": np.append(earlier.item_indices, later.item_indices)}
    for name, fill_value in _FILL_VALUES.items():
        if getattr(earlier, name) is not None or getattr(later, name) is not None:
            columns[name] = np.concatenate(
                [_fill_column(part, name, fill_value) for part in (earlier, later)]
            )
    if earlier.ratings is not None and later.ratings is not None:
        columns["ratings"] = np.append(earlier.ratings, later.ratings)
    if earlier.timestamps is not None and later.timestamps is not None and earlier.positions is None:
        return _sort_by_time(UserHistory(**columns, is_ordered=True))
    earlier_positions = _compute_positions(earlier)
    later_positions = _compute_positions(later) + earlier_positions.max() + 1
    return UserHistory(**columns, positions=np.append(earlier_positions, later_positions), is_ordered=True)


def _compute_positions(history: UserHistory) -> Array:
    if history.positions is not None:
        return history.positions
    if history.timestamps is None:
        return np.zeros(len(history.item_indices), np.int64)
    return np.cumsum(np.append(False, history.timestamps[1:] != history.timestamps[:-1]))


def _fill_column(history: UserHistory, name: str, fill_value: Any) -> Array:
    column = getattr(history, name)
    return np.full(len(history.item_indices), fill_value) if column is None else column


def _select_events(history: UserHistory, rows: Array) -> UserHistory:
    *columns, is_ordered = history
    return UserHistory._make([*(None if column is None else column[rows] for column in columns), is_ordered])


def _sort_by_time(history: UserHistory) -> UserHistory:
    """Keep the order of the rows if any lacks a time."""
    if history.timestamps is None or (history.timestamps == MISSING_TIMESTAMP).any():
        return history
    return _select_events(history, np.argsort(history.timestamps, kind="stable"))


def _convert_rows(source: Any) -> Table:
    """Convert ids, tuples of `item[,time,event]` or dicts with those keys. No element is opened as a path."""
    if isinstance(source, Mapping):
        raise _make_row_error(source)
    rows = collect_values("history", source, MAX_HISTORY_LENGTH)
    records = [_convert_row(row) for row in rows]
    columns = {role: [record.get(role) for record in records] for role in _POSITIONAL_ROLES}
    columns = {
        role: values for role, values in columns.items() if role == "item" or values.count(None) < len(values)
    }
    row_numbers = range(1, len(rows) + 1)
    return Table(format_option("history"), convert_to_polars(columns), row_numbers, is_typed=True, unit="row")


def _convert_row(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        if "item" not in row or row.keys() - _POSITIONAL_ROLES:
            raise _make_row_error(row)
        return row
    cells = row if isinstance(row, list | tuple) else [row]
    if not 1 <= len(cells) <= len(_POSITIONAL_ROLES):
        raise _make_row_error(row)
    return dict(zip(_POSITIONAL_ROLES, cells, strict=False))


def _make_row_error(row: Any) -> InvalidParameterError:
    return InvalidParameterError(
        "history",
        f"{format_option('history')} takes a list of item ids, or of (item, time, event), "
        f"not {truncate_repr(row)}.",
    )


def _find_columns(table: Table, data: Interactions) -> dict[str, str]:
    names = table.frame.columns
    if not names:
        raise DataFormatError(f"{table.name} has no columns. Give it the header item,time,event.")
    if not table.has_header:
        if len(names) > len(_POSITIONAL_ROLES):
            raise DataFormatError(f"{table.name} has {len(names)} columns. Add the header item,time,event.")
        if len(names) == 2 and get_text_column(table, names[1]).is_in(data.event_type_names).any():
            return {"item": names[0], "event": names[1]}
        return dict(zip(_POSITIONAL_ROLES, names, strict=False))
    # A history that was cut from the training file has its headers.
    training_headers = {} if data.source.read_defaults is None else data.source.read_defaults.column_names
    columns = {}
    for role, headers in _HEADERS_BY_ROLE.items():
        if column := table.find_column(training_headers.get(role, role), *headers):
            columns[role] = column
    if "item" not in columns:
        raise DataFormatError(
            f"{table.name} has no item column. Its columns are {', '.join(names[:12])}. "
            "Give it the header item,time,event."
        )
    if "user" in columns and table.frame[columns["user"]].drop_nulls().n_unique() > 1:
        raise DataFormatError(
            f"{table.name} holds the events of several users, in the column {columns['user']!r}. "
            "Give one user's events."
        )
    return columns


def _encode_items(item_ids: pl.Series, data: Interactions) -> IndexArray:
    item_indices = data.items.encode(item_ids)
    unknown_ids = item_ids.filter(item_indices == UNKNOWN_INDEX).drop_nulls().unique(maintain_order=True)
    if len(unknown_ids):
        warn(
            f"{format_option('history')}: the model does not know {format_count(len(unknown_ids), 'id')}, "
            f"such as {truncate_repr(unknown_ids[0])}."
        )
    return item_indices


def _read_times(table: Table, column: str, data: Interactions) -> TimestampArray | None:
    """Return None if every cell is empty."""
    date_order = None if data.source.read_defaults is None else data.source.read_defaults.date_order
    try:
        timestamps = read_timestamps(table, column, date_order)
    except DataFormatError as error:
        # The hint of the parser names `columns`, which does not apply to a history.
        cause = str(error).partition(". ")[0]
        raise DataFormatError(
            f"{cause}. Write times like 2020-04-03 10:30, or remove that column."
        ) from error
    return None if (timestamps == MISSING_TIMESTAMP).all() else timestamps


def _encode_event_types(table: Table, column: str, data: Interactions) -> IndexArray:
    index_by_name = {name.casefold(): index for index, name in enumerate(data.event_type_names)}
    index_by_name |= {name: index for index, name in enumerate(data.event_type_names)}
    names = get_text_column(table, column).fill_null("").to_list()
    indices = [index_by_name.get(name, index_by_name.get(name.casefold(), UNKNOWN_INDEX)) for name in names]
    unknown_names = [
        name for name, index in zip(names, indices, strict=True) if name and index == UNKNOWN_INDEX
    ]
    if unknown_names:
        warn(
            f"{format_option('history')}: the model has no event type {truncate_repr(unknown_names[0])}, "
            f"so those events have no type. Its types are {', '.join(data.event_type_names[:12])}."
        )
    return np.array(indices, np.int32)
