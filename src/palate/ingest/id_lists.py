"""The reader of the files, frames and lists of ids that `forget`, `only`, `exclude` and `seen` take."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from palate.data.id_map import IdMap, cast_ids_to_string
from palate.data.interactions import Interactions
from palate.datasets.schemas import COLUMN_ALIASES, ITEM_ALIASES, USER_ALIASES
from palate.exceptions import InvalidParameterError, PalateError
from palate.ingest.column_mapping import PAIR_ROLES, ColumnSpec, map_columns, parse_columns
from palate.io.cell_escaping import FORMATTED_INTEGER_PATTERN, unescape_formula
from palate.io.cell_parsing import parse_text_ids, read_typed_ids
from palate.io.csv_sniffer import normalize_header
from palate.io.dataframes import convert_to_polars
from palate.io.readers import open_table_reader, resolve_table_source
from palate.io.table import CsvDialect, Table
from palate.parameters import ColumnsOption, IdSource
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.options import format_option
from palate.utils.progress import warn

# Header names by precedence. A bare `id` often numbers the rows, so it yields to any specific name.
_GENERIC_HEADERS = ("id", "ids")
_SECONDARY_ITEM_HEADERS = (
    "imdbid",
    "tconst",
    *(name for name in COLUMN_ALIASES["item"] if name not in ITEM_ALIASES),
)
_HEADER_GROUPS = {
    "user": (USER_ALIASES, _GENERIC_HEADERS),
    "item": (
        tuple(name for name in ITEM_ALIASES if name not in _SECONDARY_ITEM_HEADERS),
        _GENERIC_HEADERS,
        _SECONDARY_ITEM_HEADERS,
    ),
}
_ALL_HEADERS = frozenset((*USER_ALIASES, *COLUMN_ALIASES["item"], *_GENERIC_HEADERS))


def is_table(source: Any) -> bool:
    """Return whether `source` is a path, a frame or `Interactions`, and not ids themselves."""
    return isinstance(source, str | os.PathLike | Interactions) or hasattr(source, "columns")


def read_id_list(
    source: IdSource,
    known: Interactions,
    option: str,
    role: str,
    *,
    allow_pairs: bool = False,
    columns: ColumnsOption | None = None,
    user_header: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> pl.DataFrame:
    """Return a text column named `role`, with ids spelled as in `known`. Unknown ids are kept.

    Args:
        option: The parameter that received `source`, for messages.
        role: `user` or `item`.
        allow_pairs: Also return a `user` column, if `source` has one beside its items.
        user_header: The header of the user column, used only if `source` has such a column.
    """
    id_maps = {"user": known.users, "item": known.items}
    if is_table(source):
        column_spec = parse_columns(columns)
        headers = {*_ALL_HEADERS, *column_spec.names, *filter(None, [user_header])}
        table = read_id_table(source, headers, separator, encoding)
        if user_header and table.has_header and table.find_column(user_header):
            column_spec = ColumnSpec(headers_by_role={"user": user_header})
        if column_spec.listed or role in column_spec.headers_by_role:
            selected = {role: map_columns(table, column_spec, (role,))[role]}
        else:
            selected = _select_columns(table, id_maps, option, role, allow_pairs)
        for message in table.notes:
            warn(message)
    else:
        table = _convert_list(source, option, role, allow_pairs)
        selected = {name: name for name in table.frame.columns}
    ids = {name: normalize_ids(table, column, id_maps[name]) for name, column in selected.items()}
    frame = pl.DataFrame(ids)
    if not any(column.has_nulls() for column in frame):
        return frame
    complete_rows = frame.drop_nulls()
    if frame.width > 1:
        count = format_count(len(frame) - len(complete_rows), "row")
        warn(f"Skipped {count} with no user or no item in {table.name}.")
    return complete_rows


def read_id_table(source: Any, headers: set[str], separator: str | None, encoding: str | None) -> Table:
    source = source.to_frame() if isinstance(source, Interactions) else resolve_table_source(source)
    try:
        return open_table_reader(source, headers, CsvDialect(separator), 1).read_all()
    except PalateError:
        # One `encoding` serves every input of a command, and this one may be UTF-8 while another is not.
        if encoding is None:
            raise
        return open_table_reader(source, headers, CsvDialect(separator, encoding), 1).read_all()


def _convert_list(source: Any, option: str, role: str, allow_pairs: bool) -> Table:
    rows = list(source) if isinstance(source, Iterable) and not isinstance(source, bytes) else [source]
    if allow_pairs and rows and all(isinstance(row, list | tuple) and len(row) >= 2 for row in rows):
        values = {"user": [row[0] for row in rows], "item": [row[1] for row in rows]}
    elif any(isinstance(row, list | tuple | dict) for row in rows):
        raise InvalidParameterError(
            option, f"{format_option(option)} takes a flat list of {role} ids, a file or a frame."
        )
    else:
        values = {role: rows}
    return Table(
        format_option(option), convert_to_polars(values), range(1, len(rows) + 1), is_typed=True, unit="row"
    )


def _select_columns(
    table: Table, id_maps: dict[str, IdMap], option: str, role: str, allow_pairs: bool
) -> dict[str, str]:
    """Return the column of each role, or raise if `table` can be read in more than one way."""
    if not table.has_header and not any(column.count() for column in table.frame[:, 1:]):
        return {role: table.frame.columns[0]}  # Each line may end with a separator.
    if table.frame.width == 1:
        _check_single_header(table, id_maps[role], option, role)
        return {role: table.frame.columns[0]}
    if not table.has_header:
        if not allow_pairs:
            raise _make_column_error(table, option, role, f"It has {table.frame.width} columns and no header")
        column_mapping = map_columns(table, ColumnSpec(), PAIR_ROLES)
        return {name: column_mapping[name] for name in PAIR_ROLES}

    selected = {}
    groups = _HEADER_GROUPS[role]
    if allow_pairs and table.find_column(*USER_ALIASES):
        selected["user"] = _select_column(table, (USER_ALIASES,), id_maps["user"], option, "user")
        groups = tuple(group for group in groups if group != _GENERIC_HEADERS)
    selected[role] = _select_column(table, groups, id_maps[role], option, role)
    return selected


def _check_single_header(table: Table, known: IdMap, option: str, role: str) -> None:
    header = table.frame.columns[0]
    if not table.is_typed and known.get_index(header) != UNKNOWN_INDEX:
        raise InvalidParameterError(
            option,
            f"{table.name}: the first line, {truncate_repr(header)}, "
            f"may be a header or one of the model's {role}s. "
            f"Start the file with the header `{role}_id`.",
        )
    if normalize_header(header) in _ALL_HEADERS and not table.find_column(
        *COLUMN_ALIASES[role], *_GENERIC_HEADERS
    ):
        raise _make_column_error(table, option, role, f"Its only column is {truncate_repr(header)}")


def _select_column(
    table: Table, groups: tuple[tuple[str, ...], ...], known: IdMap, option: str, role: str
) -> str:
    for headers in groups:
        column = table.find_column(*headers)
        if column is None:
            continue
        # Erasure cannot be undone, so a bare `id` is trusted only if no other column could hold the users.
        check_all = role == "user" and headers == _GENERIC_HEADERS
        for other in table.frame.columns:
            is_candidate = other != column and (check_all or normalize_header(other) in headers)
            if is_candidate and _has_conflicting_ids(table, column, other, known):
                raise _make_column_error(
                    table, option, role, f"It may be {truncate_repr(column)} or {truncate_repr(other)}"
                )
        return column
    raise _make_column_error(table, option, role, f"No header names the {role}")


def _has_conflicting_ids(table: Table, column: str, other: str, known: IdMap) -> bool:
    """Return whether `other` has a known id in a row where `column` has a different value."""
    if table.frame[other].dtype.is_nested():
        return False
    indices = known.encode(normalize_ids(table, column, known))
    other_indices = known.encode(normalize_ids(table, other, known))
    return bool(((other_indices != UNKNOWN_INDEX) & (other_indices != indices)).any())


def _make_column_error(table: Table, option: str, role: str, cause: str) -> PalateError:
    return InvalidParameterError(
        option,
        f"{table.name}: which column holds the {role}s of {format_option(option)}? {cause}. "
        f"Give that column the header `{role}`, and remove other columns of {role} ids.",
    )


def normalize_ids(table: Table, column: str, known: IdMap) -> pl.Series:
    """Return the ids as text. `3.0` means `3`, unless `known` itself has ids that are spelled like floats."""
    if table.is_typed:
        cells = ids = cast_ids_to_string(read_typed_ids(table, column))
    else:
        cells = table.frame[column].str.strip_chars().replace("", None)
        ids = unescape_formula(cells, is_id=True)
    unknown_rows = np.flatnonzero(known.encode(ids) == UNKNOWN_INDEX)
    if not len(unknown_rows):
        return ids
    pattern = f"^{FORMATTED_INTEGER_PATTERN}$"
    float_rows = unknown_rows[cells.gather(unknown_rows).str.contains(pattern).fill_null(False).to_numpy()]
    if not len(float_rows) or cast_ids_to_string(known.external_ids).str.contains(pattern).any():
        return ids
    # `parse_text_ids` converts `3e3` only beside an integer. No float converts to `00`, so it cannot collide.
    converted = parse_text_ids(pl.concat([cells.gather(float_rows), pl.Series(["00"])]), table.name)
    return ids.clone().scatter(float_rows, cast_ids_to_string(converted).head(-1))
