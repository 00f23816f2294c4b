"""Applies new rows and user deletions to a model's training data and components."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from palate.data.interactions import ROW_COLUMNS, Interactions
from palate.data.ratings import Ratings
from palate.exceptions import InvalidParameterError
from palate.models.fit_options import decode_fit_options
from palate.models.fitted import FittedModel
from palate.parameters import DataSource, IdSource, ReadOptions
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.progress import log_info

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_SIDE_TABLE_NAMES = ("catalogue", "user_features", "tags", "seen_only")


def update_model[M: FittedModel](
    model: M, data: DataSource | None, forget: IdSource | None, read_options: ReadOptions
) -> M:
    """`data` and `forget` are read here, since their ids are spelled as in the model that is updated."""
    # Deferred: loading a model imports no table reader.
    from palate.data.merge import delete_users, merge_interactions
    from palate.ingest.reader import read_batch

    _check_read_options(model.ratings, read_options)
    noun = model.ratings.row_noun
    original_data = model.ratings
    has_batch = data is not None or (forget is None and read_options.get("items") is not None)
    messages = []
    if has_batch:
        batch = read_batch(data, model.ratings, **read_options)
        if len(batch) or any(getattr(batch, name) is not None for name in _SIDE_TABLE_NAMES):
            change = merge_interactions(model.ratings, batch)
            messages.append(_describe_change(change, model.ratings, has_rows=data is not None))
            if _has_effect(change, model.ratings):
                model = _apply_change(model, change)
        else:
            messages.append(f"{batch.source.name} has no {noun}s, so there is nothing to add.")
    if forget is not None:
        user_ids = _read_users_to_delete(forget, model.ratings, read_options, has_batch=has_batch)
        if user_ids.is_empty():
            messages.append(f"{format_option('forget')} lists no users, so there is nobody to forget.")
        else:
            change = delete_users(model.ratings, user_ids)
            users = format_count(len(model.ratings.users) - len(change.ratings.users), "user")
            model = _apply_change(model, change)
            messages.append(f"Forgot {users} and their {format_count(change.removed_count, noun)}.")
    for message in messages:  # Logged last, since an error in `forget` discards the batch too.
        log_info(message)
    return replace(model, update_count=model.update_count + (model.ratings is not original_data))


def _check_read_options(data: Interactions, read_options: ReadOptions) -> None:
    """The kind of feedback and the target belong to the fit, so an update may only repeat them."""
    for name, fitted_value in (("feedback", data.feedback), ("target", data.target_event)):
        if read_options.get(name) not in (None, fitted_value):
            fitted_option = (
                f"no {format_option(name)}" if fitted_value is None else format_option(name, fitted_value)
            )
            raise InvalidParameterError(
                name,
                f"The model was fitted with {fitted_option}, which an update cannot change. "
                f"Leave {format_option(name)} out, or fit a new model.",
            )


def _describe_change(change: InteractionsChange, before: Interactions, *, has_rows: bool) -> str:
    after = change.ratings
    new_users = format_count(len(after.users) - len(before.users), "user")
    new_items = format_count(len(after.items) - len(before.items), "item")
    changed_item_count = _count_changed_items(before, after)
    if not has_rows:
        return f"Added {new_items} to the catalogue and changed {changed_item_count:,}."
    message = (
        f"Added {format_count(change.added_count, after.row_noun)} and changed {change.changed_count:,}."
    )
    if len(after.users) > len(before.users) or len(after.items) > len(before.items):
        message += f" New: {new_users} and {new_items}."
    if changed_item_count:
        message += f" Changed {format_count(changed_item_count, 'item')} in the catalogue."
    return message


def _count_changed_items(before: Interactions, after: Interactions) -> int:
    """Count the items of `before` whose catalogue entry is different in `after`."""
    if after.catalogue is None:
        return 0
    is_changed = np.zeros(len(before.items), bool)
    for column in after.catalogue.head(len(before.items)):
        if before.catalogue is None or column.name not in before.catalogue:
            is_changed |= column.is_not_null().to_numpy()
        else:
            previous = before.catalogue[column.name].cast(column.dtype, strict=False)
            is_changed |= column.ne_missing(previous).to_numpy()
    return int(is_changed.sum())


def _has_effect(change: InteractionsChange, before: Interactions) -> bool:
    """A batch that was already applied has none, so it leaves the model file as it is."""
    after = change.ratings
    if change.added_count or change.changed_count:
        return True
    if isinstance(before, Ratings) and isinstance(after, Ratings) and before.scale != after.scale:
        return True
    if any(not np.array_equal(getattr(before, name), getattr(after, name)) for name in ROW_COLUMNS):
        return True
    table_pairs = ((getattr(before, name), getattr(after, name)) for name in _SIDE_TABLE_NAMES)
    return any(new is not None and (old is None or not old.equals(new)) for old, new in table_pairs)


def _apply_change[M: FittedModel](model: M, change: InteractionsChange) -> M:
    if len(change.ratings) == 0:
        raise InvalidParameterError(
            "forget", f"That would forget every {model.ratings.row_noun}. Delete the model instead."
        )
    options = decode_fit_options(model.fit_metadata)
    family = model.spec.import_family()
    components = family.update_components(model.name, model.components, model.ratings, change, options)
    return replace(model, ratings=change.ratings, components=components)


def _read_users_to_delete(
    source: IdSource, known: Interactions, read_options: ReadOptions, *, has_batch: bool
) -> pl.Series:
    """With a batch, `columns` and `separator` describe the batch, and only its user header carries over."""
    from palate.ingest.column_mapping import parse_columns
    from palate.ingest.id_lists import read_id_list

    columns = read_options.get("columns")
    encoding = read_options.get("encoding")
    if has_batch:
        user_header = parse_columns(columns).headers_by_role.get("user")
        ids = read_id_list(source, known, "forget", "user", encoding=encoding, user_header=user_header)
        return ids["user"]
    for name in ("items", "scale", "users"):
        if read_options.get(name) is not None:
            raise InvalidParameterError(
                name, f"{format_option(name)} describes new ratings. Give some, or leave it out."
            )
    separator = read_options.get("separator")
    return read_id_list(
        source, known, "forget", "user", columns=columns, separator=separator, encoding=encoding
    )["user"]
