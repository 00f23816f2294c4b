"""Decide whether a table holds ratings or events, and which of its columns are read as a result."""

from dataclasses import fields, replace
from typing import get_args

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.data.repeats import restore_superseded_rows
from palate.data.source import LossNote
from palate.exceptions import DataFormatError, InvalidParameterError
from palate.ingest.column_mapping import (
    LOG_ROLES,
    OPTIONAL_INTERACTION_ROLES,
    PAIR_ROLES,
    RATING_ROLES,
    find_possible_rating_columns,
    parse_numeric_column,
)
from palate.ingest.item_attributes import find_attribute_columns
from palate.ingest.table_options import TableOptions
from palate.io.table import Table
from palate.parameters import Feedback
from palate.utils.formatting import truncate_repr
from palate.utils.options import format_option

_MAX_LISTED_TYPES = 10


def resolve_feedback(
    feedback: Feedback | None, target: str | None, has_scale: bool, known: Interactions | None
) -> Feedback | None:
    """Return the feedback that the options or the model require, or None if the data decides."""
    if feedback not in (None, *get_args(Feedback)):
        raise InvalidParameterError(
            "feedback", f"{format_option('feedback')} must be implicit or explicit, not {feedback!r}."
        )
    if known is not None and feedback not in (None, known.feedback):
        raise InvalidParameterError(
            "feedback",
            f"The model was fitted on {known.row_noun}s, so its feedback is {known.feedback}. "
            f"Leave out {format_option('feedback')}.",
        )
    if known is not None:
        feedback = known.feedback
    if feedback is None and target is not None:
        feedback = "implicit"
    if has_scale and feedback == "implicit":
        raise InvalidParameterError(
            "scale", f"{format_option('scale')} describes ratings, and this is an event log. Leave it out."
        )
    return "explicit" if has_scale else feedback


def map_interaction_columns(
    preview: Table, options: TableOptions, feedback: Feedback | None
) -> dict[str, str]:
    """Return the column of each role that is read under `feedback`."""
    required_roles = RATING_ROLES if feedback == "explicit" else PAIR_ROLES
    column_mapping = options.map_columns(preview, required_roles, OPTIONAL_INTERACTION_ROLES)
    if feedback == "implicit":
        column_mapping.pop("rating", None)
    if "rating" not in column_mapping:
        return column_mapping
    ratings = parse_numeric_column(preview, column_mapping["rating"], min_numeric_fraction=0)
    if feedback is None and ratings is not None and ratings.n_unique() <= 1:
        return column_mapping  # The ratings may prove constant, which makes the table a log.
    unread_roles = {"session", "event", "weight"} | ({"position"} if "time" in column_mapping else set())
    return {role: column for role, column in column_mapping.items() if role not in unread_roles}


def check_unread_ratings(preview: Table, column_mapping: dict[str, str], options: TableOptions) -> list[str]:
    """Raise if a column that is not read may hold ratings. If the table is clearly a log, return a note."""
    spec = options.column_spec
    if "rating" in column_mapping or "rating" in spec.headers_by_role or spec.listed:
        return []
    used_columns = [*column_mapping.values(), *find_attribute_columns(preview, column_mapping)]
    candidates = find_possible_rating_columns(preview, used_columns)
    if not candidates:
        return []
    names = " or ".join(map(truncate_repr, candidates))
    rating_option = format_option("columns", f"rating={candidates[0]}")
    if set(column_mapping).isdisjoint(LOG_ROLES):
        raise DataFormatError(
            f"{preview.name} has no rating column by a usual name, but {names} may hold ratings. "
            f"Name the column, as in {rating_option}, or read the rows as events with "
            f"{format_option('feedback', 'implicit')}."
        )
    return [LossNote(f"Did not read {names} as ratings.", hint=f"To do so, give {rating_option}.")]


def convert_feedback(data: Interactions, feedback: Feedback | None) -> Interactions:
    """Return data that was already read, under `feedback`."""
    if feedback in (None, data.feedback):
        return data
    if not isinstance(data, Ratings):
        raise DataFormatError(f"{data.source.name} is an event log, and ratings are required here.")
    rows = restore_superseded_rows(data)
    columns = {field.name: getattr(rows, field.name) for field in fields(Interactions)}
    columns["values"] = None
    return Interactions(**columns)


def apply_target(data: Interactions, target: str | None, known: Interactions | None) -> Interactions:
    """Return `data` with `target`, spelled as its event type. The default is the target of `known`."""
    if target is None:
        return (
            data
            if known is None or known.target_event is None
            else replace(data, target_event=known.target_event)
        )
    names = tuple(dict.fromkeys((*(() if known is None else known.event_type_names), *data.event_type_names)))
    if not names:
        raise InvalidParameterError(
            "target",
            f"{format_option('target')} names an event type, and {data.source.name} has none. "
            f"Leave it out, or name the column of types with {format_option('columns', 'event=NAME')}.",
        )
    matches = [name for name in names if name.casefold() == str(target).strip().casefold()]
    if not matches:
        listed_names = ", ".join(map(truncate_repr, names[:_MAX_LISTED_TYPES]))
        raise InvalidParameterError(
            "target",
            f"{data.source.name} has no positive event of type {target!r}. Its types are {listed_names}.",
        )
    return replace(data, target_event=target if target in matches else matches[0])
