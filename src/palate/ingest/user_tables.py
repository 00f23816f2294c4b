"""Read a table of user features."""

import re
from dataclasses import replace

import polars as pl

from palate.data.interactions import Interactions
from palate.data.source import LossNote
from palate.data.user_features import MIN_LABEL_FREQUENCY, is_near_unique, minimize_user_features
from palate.datasets.schemas import USER_ALIASES
from palate.exceptions import DataFormatError
from palate.ingest.side_table_parsing import align_side_table, append_notes, read_normalized_text
from palate.io.cell_escaping import is_missing
from palate.io.cell_parsing import parse_numbers, read_ids
from palate.io.csv_sniffer import normalize_header
from palate.io.table import Table, TableReader

# Numeric, but not quantities.
_CATEGORICAL_HEADERS = ("zip", "zipcode", "postcode", "postalcode", "occupation")


def add_user_table(
    ratings: Interactions,
    reader: TableReader,
    known: Interactions | None = None,
    *,
    is_requested: bool = True,
) -> Interactions:
    """Add user features. Dropped columns cause a warning only if the caller named the table."""
    user_column = None
    if reader.preview.has_header:
        user_column = reader.preview.find_column(*USER_ALIASES[:-4], "id", *USER_ALIASES)
    if user_column is None:
        raise DataFormatError(
            f"{reader.preview.name} has no user column. Give it a header such as user,age,country."
        )
    table = reader.read_all()
    feature_columns = [
        name for name in table.frame.columns if name != user_column and not _is_row_index(table, name)
    ]
    features = {
        name: _parse_feature(table, name)
        for name in feature_columns
        if not table.frame[name].dtype.is_nested()
    }
    # In a small batch every column is near-unique, including those that the model uses.
    model_columns = [] if known is None or known.user_features is None else known.user_features.columns
    features = {
        name: feature
        for name, feature in features.items()
        if (feature.name in model_columns and feature.count()) or not is_near_unique(feature)
    }
    if unused_columns := [name for name in feature_columns if name not in features]:
        message = (
            f"Left out of {table.name}, "
            f"as empty or different for nearly everybody: {', '.join(unused_columns)}."
        )
        ratings = append_notes(ratings, LossNote(message) if is_requested else message)
    if not features:
        return ratings
    known_users = None if known is None else known.users
    external_ids = read_ids(table, user_column, known_users)
    frame = pl.DataFrame(list(features.values()))
    users, frame, notes = align_side_table(
        ratings.users, external_ids, frame, table.name, "user", known_users
    )
    used_features = minimize_user_features(frame) if known is None else frame
    if used_features is None:
        notes.append(
            f"No user feature of {table.name} is used: too few values occur {MIN_LABEL_FREQUENCY} times."
        )
    else:
        notes.append(f"User features from {table.name}: {', '.join(used_features.columns)}.")
    return append_notes(replace(ratings, users=users, user_features=frame), *table.notes, *notes)


def _is_row_index(table: Table, column: str) -> bool:
    return column == table.frame.columns[0] and column in ("1", "index", "Unnamed: 0")


def _parse_feature(table: Table, column: str) -> pl.Series:
    """Return `column` as numbers if every cell is a quantity, and otherwise as categorical text."""
    # RecBole appends the type to each header.
    untyped_name = re.sub(r"^(\w+):(?:token|float)(?:_seq)?$", r"\1", column)
    colliding_columns = [other for other in table.frame.columns if other.partition(":")[0] == untyped_name]
    name = untyped_name if len(colliding_columns) == 1 else column
    text = read_normalized_text(table, column)
    text = text.set(is_missing(text), None).alias(name)
    numbers = parse_numbers(text)
    is_categorical = (
        normalize_header(name) in _CATEGORICAL_HEADERS
        or column.endswith(":token")
        or text.str.contains("^0[0-9]").any()
    )
    if is_categorical or numbers.null_count() > text.null_count() or not numbers.is_finite().all():
        return text
    return numbers
