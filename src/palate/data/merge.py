"""Add a batch to ratings or to a log, or delete users from them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from palate.data.event_merge import (
    append_events,
    compute_position_offsets,
    find_known_rows,
    get_nanoseconds,
    get_timestamps,
    infer_positions,
)
from palate.data.id_map import IdMap, cast_ids_to_string, invert_permutation
from palate.data.interactions import Interactions, remap_pair_table, renumber_sessions
from palate.data.pair_keys import compute_pair_keys
from palate.data.ratings import Ratings, Scale
from palate.data.side_tables import align_rows_to_indices, overlay_tables
from palate.data.source import Source
from palate.data.validation import check_row_limit, check_scale
from palate.exceptions import InvalidParameterError
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, IndexArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.progress import warn


@dataclass(frozen=True)
class InteractionsChange[D: Interactions = Interactions]:
    ratings: D  # The data after the change.
    previous_user_indices: IndexArray  # The old index of each new index, or UNKNOWN_INDEX.
    previous_item_indices: IndexArray
    added_count: int = 0  # The added rows are the last ones.
    changed_count: int = 0
    removed_count: int = 0


def merge_interactions[D: Interactions](old: D, batch: Interactions) -> InteractionsChange[D]:
    """Add `batch` to `old`. Existing rows and indices keep their positions, and new ones are appended.

    Merging the same batch again changes nothing. A batch with no rows can still change the catalogue.
    """
    check_scale(old, batch)
    old = old.freeze_catalog()
    batch = batch.freeze_catalog()
    users = old.users.extend(batch.users.external_ids)
    items = old.items.extend(batch.items.external_ids)
    index_by_batch_user = users.encode(batch.users.external_ids)
    index_by_batch_item = items.encode(batch.items.external_ids)
    unknown = np.int32(UNKNOWN_INDEX)  # As the last entry of a lookup table, it maps to itself.
    index_maps = np.append(index_by_batch_user, unknown), np.append(index_by_batch_item, unknown)
    extended = replace(
        old,
        users=users,
        items=items,
        catalogue=_merge_side_tables(old.catalogue, batch.catalogue, index_by_batch_item, len(items)),
        user_features=_merge_side_tables(
            old.user_features, batch.user_features, index_by_batch_user, len(users)
        ),
        tags=_merge_tags(old.tags, remap_pair_table(batch.tags, *index_maps)),
        seen_only=_merge_seen_only(old.seen_only, remap_pair_table(batch.seen_only, *index_maps)),
        source=replace(old.source, files=tuple(dict.fromkeys(old.source.files + batch.source.files))),
    )
    batch = replace(
        batch,
        users=users,
        items=items,
        user_indices=index_by_batch_user[batch.user_indices],
        item_indices=index_by_batch_item[batch.item_indices],
    )
    changed_count = 0
    if isinstance(extended, Ratings):
        assert isinstance(batch, Ratings)
        fields, changed_count = _upsert_ratings(extended, batch)
    else:
        fields = append_events(extended, batch) if len(batch) else {}
    merged = replace(extended, **fields)
    check_row_limit(len(merged), f"With {batch.source.name}, the model")
    return InteractionsChange(
        merged,
        _map_to_previous_indices(old.users, users),
        _map_to_previous_indices(old.items, items),
        len(merged) - len(old),
        changed_count,
    )


def _upsert_ratings(old: Ratings, batch: Ratings) -> tuple[dict[str, Any], int]:
    """Return the merged fields, and the number of changed ratings. Both arguments have the same id maps.

    The batch's rating of a pair replaces the old one, unless both have timestamps and the old one is later.
    """
    # `old_rows[n]` and `batch_rows[n]` hold the same pair.
    keys = compute_pair_keys(batch.user_indices, batch.item_indices, len(old.users), len(old.items))
    key_order = np.argsort(keys)
    old_rows, key_positions = old.find_pair_rows(keys[key_order])
    batch_rows = key_order[key_positions]
    is_new = np.ones(len(batch), bool)
    is_new[batch_rows] = False
    fields: dict[str, Any] = {
        "user_indices": np.concatenate([old.user_indices, batch.user_indices[is_new]]),
        "item_indices": np.concatenate([old.item_indices, batch.item_indices[is_new]]),
        "scale": _extend_scale(old.scale, batch),
        "superseded": None,
    }
    if old.positions is not None:
        new_users = batch.user_indices[is_new]
        positions = infer_positions(batch)[is_new]
        offsets = compute_position_offsets(old, new_users, positions)
        fields["positions"] = np.concatenate([old.positions, positions + offsets[new_users]])
    elif old.timestamps is not None or batch.timestamps is not None:
        batch_timestamps = get_timestamps(batch)
        timestamps = np.concatenate([get_timestamps(old), batch_timestamps[is_new]])
        update_timestamps = batch_timestamps[batch_rows]
        is_earlier = update_timestamps < timestamps[old_rows]
        if old.nanoseconds is not None or batch.nanoseconds is not None:
            nanoseconds = np.concatenate([get_nanoseconds(old), get_nanoseconds(batch)[is_new]])
            update_nanoseconds = get_nanoseconds(batch)[batch_rows]
            is_earlier |= (update_timestamps == timestamps[old_rows]) & (
                update_nanoseconds < nanoseconds[old_rows]
            )
            nanoseconds[old_rows[~is_earlier]] = update_nanoseconds[~is_earlier]
            fields["nanoseconds"] = nanoseconds
        is_stale = is_earlier & (update_timestamps != MISSING_TIMESTAMP)
        is_different = old.values[old_rows] != batch.values[batch_rows]
        if stale_count := int(np.count_nonzero(is_stale & is_different)):
            warn(f"Skipped {format_count(stale_count, 'rating')} of a pair that already has a later one.")
        timestamps[old_rows] = np.maximum(timestamps[old_rows], update_timestamps)
        fields["timestamps"] = timestamps
        old_rows = old_rows[~is_stale]
        batch_rows = batch_rows[~is_stale]
    values = np.concatenate([old.values, batch.values[is_new]])
    changed_count = int(np.count_nonzero(values[old_rows] != batch.values[batch_rows]))
    values[old_rows] = batch.values[batch_rows]
    return fields | {"values": values}, changed_count


def delete_users[D: Interactions](old: D, user_ids: pl.Series) -> InteractionsChange[D]:
    """Delete the ids, rows, sessions, features and tags of `user_ids`. Item indices do not change."""
    old = old.freeze_catalog()
    user_ids = user_ids.drop_nulls().unique(maintain_order=True)
    user_indices = old.users.encode(user_ids)
    is_known = user_indices != UNKNOWN_INDEX
    unknown_ids = user_ids.filter(~is_known)
    orphan_count = 0 if old.tags is None else int((old.tags["user"] == UNKNOWN_INDEX).sum())
    if len(unknown_ids) and not is_known.any():
        hint = " If they only wrote tags, remove those from the data and fit again." if orphan_count else ""
        raise InvalidParameterError(
            "forget",
            f"No id in {format_option('forget')} is a user of the model, so nothing was changed. "
            f"The first is {unknown_ids[0]!r}. Check the column and the spelling: 007 is not 7.{hint}",
        )
    if len(unknown_ids):
        count = format_count(len(unknown_ids), "user")
        warn(f"Not known, so not forgotten: {count}, such as {unknown_ids[0]}.")
    if orphan_count:
        count = format_count(orphan_count, "tag")
        warn(f"Also removed {count} with no known author, who may be among these users.")

    is_kept_user = np.ones(len(old.users) + 1, bool)
    # A tag with no recorded author may be a deleted user's, written before their first rating.
    is_kept_user[UNKNOWN_INDEX] = False
    is_kept_user[user_indices[is_known]] = False
    kept_users = np.flatnonzero(is_kept_user[:-1]).astype(np.int32)
    is_kept_row = is_kept_user[old.user_indices]
    new_index_by_user = invert_permutation(kept_users, len(old.users))
    all_items = np.arange(len(old.items), dtype=np.int32)
    tags = None if old.tags is None else old.tags.filter(is_kept_user[old.tags["user"].to_numpy()])
    seen_only = (
        None
        if old.seen_only is None
        else old.seen_only.filter(is_kept_user[old.seen_only["user"].to_numpy()])
    )
    fields = renumber_sessions(old.get_row_columns(is_kept_row), old.session_ids)
    fields["user_indices"] = new_index_by_user[fields["user_indices"]]
    if isinstance(old, Ratings):
        fields["superseded"] = None
    remaining = replace(
        old,
        **fields,
        users=IdMap(old.users.decode(kept_users)),
        user_features=_erase_features(old, kept_users, is_kept_user),
        source=_erase_from_source(old.source, user_ids.filter(is_known)),
        tags=remap_pair_table(tags, new_index_by_user, all_items),
        seen_only=remap_pair_table(seen_only, new_index_by_user, all_items),
    )
    return InteractionsChange(remaining, kept_users, all_items, removed_count=len(old) - len(remaining))


def _erase_features(old: Interactions, kept_users: IndexArray, is_kept: Array) -> pl.DataFrame | None:
    """Keep the rows of `kept_users`, without references to erased users or columns that only they filled."""
    if old.user_features is None:
        return None
    columns = []
    for column in old.user_features[kept_users]:
        if column.dtype == old.users.external_ids.dtype == pl.String:
            referenced = old.users.encode(column)
            is_reference = referenced != UNKNOWN_INDEX
            if 2 * is_reference.sum() > column.count():  # a column of user ids, such as `referred_by`
                column = column.set(pl.Series(is_reference & ~is_kept[referenced]), None)
        if column.count():
            columns.append(column)
    return pl.DataFrame(columns) if columns else None


def _erase_from_source(source: Source, user_ids: pl.Series) -> Source:
    """Drop the reader's notes, which quote cells of the input, and a file name that contains an erased id."""
    text_ids = [user_id for user_id in cast_ids_to_string(user_ids) if not user_id.isdigit()]
    name = Source().name if any(user_id in source.name for user_id in text_ids) else source.name
    return replace(source, name=name, notes=())


def _extend_scale(scale: Scale, batch: Ratings) -> Scale:
    if batch.source.is_scale_provided:
        return Scale(min(scale.low, batch.scale.low), max(scale.high, batch.scale.high))
    if not len(batch):
        return scale
    return Scale(min(scale.low, float(batch.values.min())), max(scale.high, float(batch.values.max())))


def _merge_seen_only(old: pl.DataFrame | None, new: pl.DataFrame | None) -> pl.DataFrame | None:
    if old is None or new is None:
        return new if old is None else old
    return pl.concat([old, new.filter(~find_known_rows(new, old))])


def _merge_side_tables(
    old: pl.DataFrame | None, new: pl.DataFrame | None, indices: IndexArray, index_count: int
) -> pl.DataFrame | None:
    return overlay_tables(
        old, None if new is None else align_rows_to_indices(new, indices, index_count), index_count
    )


def _merge_tags(old: pl.DataFrame | None, new: pl.DataFrame | None) -> pl.DataFrame | None:
    if old is None or new is None:
        return new if old is None else old
    return pl.concat(
        [old, new.join(old, on=old.columns, how="anti", nulls_equal=True, maintain_order="left")]
    )


def _map_to_previous_indices(old: IdMap, new: IdMap) -> Array:
    indices = np.arange(len(new), dtype=np.int32)
    indices[len(old) :] = UNKNOWN_INDEX
    return indices
