"""Map the columns of a table to the roles user, item, rating and time, and to those of a log."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from palate.datasets.schemas import COLUMN_ALIASES, LOG_ALIASES, ORDER_ALIASES, TITLE_ALIASES
from palate.exceptions import DataFormatError, InvalidParameterError, PalateError
from palate.io.cell_escaping import is_missing
from palate.io.cell_parsing import parse_numbers
from palate.io.csv_sniffer import is_counter, normalize_header
from palate.io.table import Table
from palate.io.timestamp_parsing import DATE_ORDERS
from palate.parameters import ColumnsOption
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.options import format_option

PAIR_ROLES = ("user", "item")
RATING_ROLES = (*PAIR_ROLES, "rating")
_ALL_ROLES = (*RATING_ROLES, "time")
LOG_ROLES = tuple(LOG_ALIASES)
OPTIONAL_INTERACTION_ROLES = ("rating", "time", *LOG_ROLES)
_ALIASES_BY_ROLE = {role: COLUMN_ALIASES[role] for role in _ALL_ROLES} | LOG_ALIASES
_EVENT_TYPE_PATTERN = r"(?i)view|click|cart|purchase|buy|order|play|listen|watch|like"
_SKIP_MARKERS = ("", "_", "-", "skip", "ignore", "index")
_TIME_HEADER_PATTERN = r"(?i:[\W_](?:at|on)$|date|time)|[a-z](?:At|On)$"
_UNRELATED_DATE_HEADER_PATTERN = (
    r"(?i)releas|publi|premier|launch|birth|born|dob|sign.?up|join|regist|since|expir|export"
)
_TIME_VALUE_PATTERN = r"^[0-9]{9}|[0-9]+[-/.][0-9A-Za-z]+[-/.][0-9]|[A-Za-z]{3}.* [12][0-9]{3}"
# Names of numeric columns that have another role than the rating, matched against `normalize_header`.
_NON_RATING_HEADER_PATTERN = (
    r"weight|quantity|qty|count|amount|price|plays|clicks|views|purchases|units|duration|position|rank|order"
    r"|sequence|session|visit|basket|event|action|type|time|date|year|index|unnamed|id$"
    r"|cost|total|discount|^(?:n|pos|seq|step|day|week|month|age|\d+)$"
)
MAX_INFERRED_RATING = 100


@dataclass(frozen=True)
class ColumnSpec:
    """The parsed `columns` option."""

    listed: tuple[str, ...] = ()  # The role of each column, or the headers of user, item, rating and time.
    headers_by_role: dict[str, str] = field(default_factory=dict)
    date_order: str | None = None  # The order of day, month and year.
    is_matrix: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.listed, *self.headers_by_role.values()) if name not in _SKIP_MARKERS]


def parse_columns(columns: ColumnsOption | None) -> ColumnSpec:
    if isinstance(columns, Mapping):
        entries = [f"{role}={'' if name is None else name}" for role, name in columns.items()]
    elif isinstance(columns, str):
        entries = columns.split(",")
    elif isinstance(columns, Sequence | None):
        entries = [str(entry or "") for entry in columns or ()]
    else:
        raise InvalidParameterError(
            "columns", f"columns must be text such as 'item,user,rating' or a dict, not {columns!r}."
        )
    if [entry.strip().lower() for entry in entries] == ["matrix"]:
        return ColumnSpec(is_matrix=True)
    listed = []
    headers_by_role = {}
    date_order = None
    for entry in entries:
        role, equals, name = (part.strip() for part in entry.partition("="))
        if role.lower() in (f"time:{value}" for value in DATE_ORDERS):
            date_order = role[-3:].lower()
            role = "time"
            if not equals and (len(entries) == 1 or any("=" in other for other in entries)):
                continue
        if not equals:
            listed.append(role)
        elif (canonical_role := _find_role(role)) and canonical_role not in headers_by_role:
            headers_by_role[canonical_role] = name
        else:
            raise _make_syntax_error(columns)
    if listed and headers_by_role:
        raise _make_syntax_error(columns)
    return ColumnSpec(tuple(listed), headers_by_role, date_order)


def map_columns(
    preview: Table,
    column_spec: ColumnSpec,
    required_roles: tuple[str, ...],
    optional_roles: tuple[str, ...] = ("time",),
) -> dict[str, str]:
    """Return the column name of each required role, and of each optional role that has a column."""
    roles = tuple(dict.fromkeys((*required_roles, *optional_roles)))
    if column_spec.listed:
        column_mapping = _map_listed_columns(preview, column_spec.listed, required_roles, roles)
    else:
        column_mapping = _map_named_columns(preview, column_spec.headers_by_role, required_roles, roles)
    if missing_roles := [role for role in required_roles if role not in column_mapping]:
        raise _make_missing_column_error(preview, missing_roles, roles)
    if len(set(column_mapping.values())) < len(column_mapping):
        raise InvalidParameterError(
            "columns",
            f"{format_option('columns')} gives one column of {preview.name} two roles. Give each its own.",
        )
    return {role: column_mapping[role] for role in roles if role in column_mapping}


def _map_named_columns(
    preview: Table, headers_by_role: dict[str, str], required_roles: tuple[str, ...], roles: tuple[str, ...]
) -> dict[str, str]:
    """Resolve `headers_by_role`, and detect the other `roles`. An empty header disables its role."""
    column_mapping = {role: _resolve_column(preview, name) for role, name in headers_by_role.items() if name}

    def assign_columns(column_by_role: Mapping[str, str | None]) -> None:
        for role, column in column_by_role.items():
            if column and is_unassigned(role) and column not in column_mapping.values():
                column_mapping[role] = column

    def is_unassigned(role: str) -> bool:
        return role in roles and role not in headers_by_role and role not in column_mapping

    if not preview.has_header:
        if not column_mapping:
            assign_columns(_map_columns_by_position(preview, required_roles, roles))
        return column_mapping
    assign_columns(
        {role: preview.find_column(*COLUMN_ALIASES[role]) for role in _ALL_ROLES if is_unassigned(role)}
    )
    if is_unassigned("time"):
        assign_columns(_infer_time_column(preview, column_mapping.values()))
    if any(map(is_unassigned, LOG_ROLES)):
        assign_columns(_detect_log_columns(preview, has_times="time" in column_mapping))
    if is_unassigned("rating") and set(column_mapping) - {"time"} == set(PAIR_ROLES):
        assign_columns(_infer_rating_column(preview, column_mapping.values()))
    if is_unassigned("user") and "session" in column_mapping and "rating" not in column_mapping:
        column_mapping["user"] = column_mapping.pop("session")  # In an anonymous log, a session is a user.
    return column_mapping


def _detect_log_columns(preview: Table, has_times: bool) -> dict[str, str | None]:
    """Return the column of each of LOG_ROLES, by its name and by whether its cells suit the role."""
    column_by_name = {normalize_header(column): column for column in reversed(preview.frame.columns)}

    def find_columns(*aliases: str) -> list[str]:
        columns = [column_by_name[alias] for alias in aliases if alias in column_by_name]
        return [column for column in columns if not preview.frame[column].dtype.is_nested()]

    def is_numeric(column: str) -> bool:
        return parse_numeric_column(preview, column, min_numeric_fraction=0.5) is not None

    def has_event_types(column: str) -> bool:
        cells = preview.frame[column]
        return cells.dtype != pl.Object and bool(
            cells.cast(pl.String).str.contains(_EVENT_TYPE_PATTERN).any()
        )

    position_aliases = ("position",) if has_times else (*LOG_ALIASES["position"], *ORDER_ALIASES)
    candidates = {
        "position": filter(is_numeric, find_columns(*position_aliases)),
        "session": find_columns(*LOG_ALIASES["session"], *ORDER_ALIASES),
        "event": [*find_columns(*LOG_ALIASES["event"]), *filter(has_event_types, find_columns("type"))],
        "weight": filter(is_numeric, find_columns(*LOG_ALIASES["weight"])),
    }
    return {role: next(iter(columns), None) for role, columns in candidates.items()}


def find_possible_rating_columns(preview: Table, assigned_columns: Collection[str]) -> list[str]:
    """Return the unassigned columns whose name or small numbers suggest ratings."""

    def could_be_rating(column: str) -> bool:
        name = normalize_header(column)
        if re.search("rating|stars|score", name):
            return True
        is_row_index = column.isdigit() and column == preview.frame.columns[0]
        if is_row_index or re.search(_NON_RATING_HEADER_PATTERN, re.sub(r"^\d+$", "", name)):
            return False
        numbers = parse_numeric_column(preview, column, min_numeric_fraction=0.8)
        return numbers is not None and len(numbers) > 0 and bool((numbers.abs() <= MAX_INFERRED_RATING).all())

    return [name for name in preview.frame.columns if name not in assigned_columns and could_be_rating(name)]


def describe_column_mapping(
    preview: Table, column_mapping: Mapping[str, str], column_spec: ColumnSpec
) -> list[str]:
    """Return the summary line's `role = column` entries."""
    entries = {
        role: f"{role} = {name if preview.has_header else f'column {name}'}"
        for role, name in column_mapping.items()
    }
    is_specified = bool(column_spec.listed) or "rating" in column_spec.headers_by_role
    if (
        preview.has_header
        and not is_specified
        and "rating" in column_mapping
        and normalize_header(column_mapping["rating"]) not in COLUMN_ALIASES["rating"]
    ):
        entries["rating"] += " as the only other column"
    return list(entries.values())


def _infer_rating_column(preview: Table, assigned_columns: Collection[str]) -> dict[str, str]:
    """Take the only unassigned column as the rating, if it is numeric and its name implies no other role."""
    candidates = [
        name
        for name in preview.frame.columns
        if name not in assigned_columns and not name.isdigit()  # An unnamed column is called by its number.
    ]
    if len(candidates) != 1 or re.search(_NON_RATING_HEADER_PATTERN, normalize_header(candidates[0])):
        return {}
    numbers = parse_numeric_column(preview, candidates[0], min_numeric_fraction=0.8)
    return {"rating": candidates[0]} if numbers is not None and len(numbers) else {}


def parse_numeric_column(preview: Table, column: str, min_numeric_fraction: float) -> pl.Series | None:
    """Return the numbers in `column`, or None if too few of its non-missing cells are numbers."""
    dtype = preview.frame[column].dtype
    if not (dtype.is_numeric() or dtype in (pl.String, pl.Null)):
        return None
    cells = preview.frame[column].cast(pl.String).str.strip_chars()
    cells = cells.filter(~is_missing(cells))
    numbers = parse_numbers(cells).drop_nulls()
    return numbers if len(numbers) >= min_numeric_fraction * len(cells) else None


def _infer_time_column(preview: Table, assigned_columns: Collection[str]) -> dict[str, str]:
    """Return the time column if exactly one unassigned column, such as `reviewed_at`, holds timestamps."""

    def has_timestamps(column: pl.Series) -> bool:
        if column.dtype in (pl.Date, pl.Datetime):
            return True
        is_parsable = column.dtype.is_numeric() or column.dtype == pl.String
        if not is_parsable or not re.search(_TIME_HEADER_PATTERN, column.name.strip()):
            return False
        return _has_mostly_matching_cells(
            column.cast(pl.String).replace("", None).drop_nulls(), _TIME_VALUE_PATTERN
        )

    candidates = [
        column
        for column in preview.frame
        if column.name not in assigned_columns and not re.search(_UNRELATED_DATE_HEADER_PATTERN, column.name)
    ]
    matches = [column.name for column in candidates if has_timestamps(column)]
    return {"time": matches[0]} if len(matches) == 1 else {}


def _find_role(name: str) -> str | None:
    return next(
        (role for role, aliases in _ALIASES_BY_ROLE.items() if normalize_header(name) in aliases), None
    )


def _make_syntax_error(columns: object) -> PalateError:
    return InvalidParameterError(
        "columns",
        f"Cannot follow {format_option('columns', columns)}. "
        "List the columns in order, as in item,user,rating,time "
        "(with _ for one to skip), or name them, as in user=NAME,item=NAME,rating=NAME.",
    )


def _resolve_column(preview: Table, name: str) -> str:
    columns = preview.frame.columns
    if name in columns:
        return name
    match = preview.find_column(name) if normalize_header(name) else None
    if match is None and name.isascii() and name.isdigit() and 0 < int(name) <= len(columns):
        return columns[int(name) - 1]
    if match is None:
        raise InvalidParameterError(
            "columns",
            f"{preview.name} has no column {name!r}. {_describe_columns(preview)} "
            f"Fix {format_option('columns')}.",
        )
    return match


def _map_listed_columns(
    preview: Table, listed: tuple[str, ...], required_roles: tuple[str, ...], roles: tuple[str, ...]
) -> dict[str, str]:
    listed_roles = [None if name.lower() in _SKIP_MARKERS else _find_role(name) for name in listed]
    lists_header_names = preview.has_header and all(
        normalize_header(name) and preview.find_column(name) for name in listed
    )
    if lists_header_names and all(listed_roles) and len(set(listed_roles)) == len(listed_roles):
        return {
            role: _resolve_column(preview, name)
            for role, name in zip(listed_roles, listed, strict=True)
            if role
        }
    if lists_header_names and len(listed) <= len(_ALL_ROLES):
        order: tuple[str, ...]
        order = _ALL_ROLES if len(listed) == len(_ALL_ROLES) or "rating" in roles else (*PAIR_ROLES, "time")
        if "rating" not in required_roles and len(listed) > 2 and listed_roles[2] in ("time", *LOG_ROLES):
            order = (*PAIR_ROLES, *(role or "time" for role in listed_roles[2:]))
        return {role: _resolve_column(preview, name) for role, name in zip(order, listed, strict=False)}
    index_by_role = {role: index for index, role in enumerate(listed_roles) if role}
    has_unknown_role = any(
        role is None and name.lower() not in _SKIP_MARKERS
        for role, name in zip(listed_roles, listed, strict=True)
    )
    if has_unknown_role and "rating" not in index_by_role and required_roles == PAIR_ROLES:
        raise _make_syntax_error(",".join(listed))  # A misspelled `rating` must not make a log.
    if len(index_by_role) < sum(map(bool, listed_roles)) or not set(required_roles) <= set(index_by_role):
        raise _make_syntax_error(",".join(listed))
    if max(index_by_role.values()) >= preview.frame.width:
        raise InvalidParameterError(
            "columns",
            f"{format_option('columns')} lists {len(listed)} columns, and "
            f"{preview.name} has {preview.frame.width}. "
            f"Fix it, or give {format_option('separator')}.",
        )
    return {role: preview.frame.columns[index] for role, index in index_by_role.items()}


def _map_columns_by_position(
    preview: Table, required_roles: tuple[str, ...], roles: tuple[str, ...]
) -> dict[str, str | None]:
    """Assume the order user, item, rating, time for a table with no header. Raise if that is ambiguous."""
    scalar_columns = preview.frame.select(pl.selectors.all() - pl.selectors.nested() - pl.selectors.object())
    cells = [column.cast(pl.String, strict=False).replace("", None).drop_nulls() for column in scalar_columns]
    cells = [column for index, column in enumerate(cells) if len(column) or index < len(required_roles)]
    is_timed_log = len(cells) == 3 and _has_mostly_matching_cells(cells[2], _TIME_VALUE_PATTERN)
    if "rating" in roles and len(cells) > 2 and not is_timed_log:
        required_roles = RATING_ROLES
    if len(cells) > len(required_roles) and is_counter(cells[0].to_list()) and _could_be_ratings(cells[3:4]):
        example = "_,user,item,rating,time" if len(cells) > 4 else "_,user,item,rating"
        raise _make_ambiguity_error(preview, "its first column may number the rows", example)
    if len(cells) == 4 and set(cells[3]) == {"0", "5"}:
        raise _make_ambiguity_error(
            preview, "its last column may be the decimals of its ratings", "user,item,rating,time"
        )
    if required_roles == RATING_ROLES and _could_be_matrix(cells):
        raise _make_ambiguity_error(
            preview, "all its columns could be ratings", ",".join(_ALL_ROLES[: len(cells)])
        )
    if len(cells) > len(_ALL_ROLES):
        raise _make_ambiguity_error(preview, f"it has {len(cells)} columns", "user,item,rating,time")
    _check_amazon_column_order(preview, cells, required_roles)
    # Pairs may be a file of ratings, whose ratings go unused.
    has_rating_column = required_roles == RATING_ROLES or len(cells) == 4 or _could_be_ratings(cells[2:3])
    return dict(
        zip(
            _ALL_ROLES if has_rating_column else (*PAIR_ROLES, "time"),
            (column.name for column in cells),
            strict=False,
        )
    )


def _check_amazon_column_order(
    preview: Table, columns: list[pl.Series], required_roles: tuple[str, ...]
) -> None:
    """Raise if the first two `columns` hold Amazon ids, whose order differs between releases."""
    if len(columns) < 2:
        return
    ids_by_order = {"user,item": (columns[0], columns[1]), "item,user": (columns[1], columns[0])}
    for order, (user_ids, item_ids) in ids_by_order.items():
        if _has_mostly_matching_cells(user_ids, r"^A[0-9A-Z]{5,}$") and _has_mostly_matching_cells(
            item_ids, r"^(?:B[0-9A-Z]{9}|[0-9]{9}[0-9X])$"
        ):
            remaining_roles = _ALL_ROLES[2:] if len(columns) == 4 else required_roles[2:]
            reason = "Amazon's files put the user first in some years, second in others"
            raise _make_ambiguity_error(preview, reason, ",".join([order, *remaining_roles]))


def _could_be_matrix(columns: list[pl.Series]) -> bool:
    """Whether three or four columns without a header share one rating scale."""
    if len(columns) not in (3, 4) or max(map(len, columns)) < 5:
        return False
    numbers = [parse_numbers(cells.filter(~is_missing(cells))).abs() for cells in columns]
    if any(column.is_empty() or column.has_nulls() for column in numbers):
        return False
    maxima = [column.to_numpy().max() for column in numbers]
    if max(maxima) > min(MAX_INFERRED_RATING, 2 * min(maxima)):
        return False
    if len(columns) == 4:
        return True
    # A small table of user, item and rating also has small numbers, but few repeated pairs.
    pairs = list(zip(columns[0], columns[1], strict=False))
    return len(pairs) >= 10 and len(set(pairs)) < 0.75 * len(pairs)


def _format_matrix_hint(preview: Table) -> str:
    columns = preview.frame.columns[1:]
    parsed_columns = (parse_numeric_column(preview, name, min_numeric_fraction=0.8) for name in columns)
    if len(columns) < 2 or not all(
        numbers is not None and (numbers.abs() <= MAX_INFERRED_RATING).all() for numbers in parsed_columns
    ):
        return ""
    return f" If each row is a user and each column an item, give {format_option('columns', 'matrix')}."


def _has_mostly_matching_cells(cells: pl.Series, pattern: str) -> bool:
    return len(cells) > 0 and cells.str.contains(pattern).sum() >= 0.9 * len(cells)


def _could_be_ratings(columns: list[pl.Series]) -> bool:
    return any((parse_numbers(cells).abs() <= 100).fill_null(False).all() for cells in columns)


def _make_ambiguity_error(preview: Table, reason: str, example: str) -> PalateError:
    return DataFormatError(
        f"{preview.name} has no header, and {reason}. Say which column is which, "
        f"as in {format_option('columns', example)}.{_format_matrix_hint(preview)}"
    )


def _describe_columns(preview: Table) -> str:
    if not preview.has_header:
        return f"It has {format_count(preview.frame.width, 'column')} and no header."
    names = [truncate_repr(name) for name in preview.frame.columns[:12]]
    if preview.frame.width > len(names):
        names.append("…")
    return f"Its columns are {', '.join(names)}."


def _make_missing_column_error(
    preview: Table, missing_roles: list[str], roles: tuple[str, ...]
) -> PalateError:
    if (
        "user" in missing_roles
        and preview.has_header
        and preview.find_column(*TITLE_ALIASES)
        and preview.find_column(*COLUMN_ALIASES["rating"], "yourated")
    ):
        return DataFormatError(
            f"{preview.name} has no user column, so it looks like one person's ratings. To get a list from "
            f"them, fit a model on many people's, then use recommend with "
            f"{format_option('ratings', 'FILE')}. "
            f"If it does have users, name their column with {format_option('columns', 'user=NAME')}."
        )
    listed_roles = RATING_ROLES if "rating" in roles else PAIR_ROLES
    example = ",".join([f"{role}=NAME" for role in missing_roles] if preview.has_header else listed_roles)
    if preview.frame.width == 1:
        hint = f"Give {format_option('separator')}."
    else:
        hint = f"Say which is which with {format_option('columns', example)}."
    if "rating" in roles:
        hint += _format_matrix_hint(preview)
    return DataFormatError(
        f"{preview.name} has no {' or '.join(missing_roles)} column. {_describe_columns(preview)} {hint}",
        parameter="columns",
    )
