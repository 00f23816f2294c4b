"""Append a batch of events to a log, without the events that the log already has.

Every function takes a log and a batch that share their id maps.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from palate.data.id_map import cast_ids_to_string
from palate.data.interactions import UNKNOWN_EVENT_TYPE, Interactions, renumber_sessions
from palate.data.pair_keys import compute_pair_keys
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray, TimestampArray
from palate.utils.formatting import format_count
from palate.utils.progress import log_info, warn

_NO_POSITION = np.iinfo(np.int64).min


def append_events(old: Interactions, batch: Interactions) -> dict[str, Any]:
    """Return the fields of `old` that change.

    Rows match on all their columns, and by count: if the batch has a row three times and the log has it
    once, two are added.
    """
    has_own_positions = batch.positions is not None
    old, batch = _align_columns(old, batch)
    keys = compute_pair_keys(batch.user_indices, batch.item_indices, len(old.users), len(old.items))
    old_rows, _ = old.find_pair_rows(np.unique(keys))
    old_table = _build_row_table(old, old_rows)
    batch_table = _build_row_table(batch, slice(None))
    is_new = ~find_known_rows(batch_table, old_table)
    if batch.positions is not None and old.timestamps is None:
        is_restarted = _find_restarted_users(old, batch, is_new) if has_own_positions else old.user_counts > 0
        is_restarted_row = is_restarted[batch.user_indices]
        repeated_users = _find_shifted_copies(batch_table.filter(is_restarted_row), old_table)
        is_new = np.where(is_restarted_row, ~np.isin(batch.user_indices, repeated_users), is_new)
        offsets = compute_position_offsets(old, batch.user_indices, batch.positions) * is_restarted
        batch = replace(batch, positions=batch.positions + offsets[batch.user_indices])
    if known_count := int(np.count_nonzero(~is_new)):
        log_info(f"Skipped {format_count(known_count, 'event')} that the model already has.")

    new_columns = batch.get_row_columns(is_new)
    fields: dict[str, Any] = {"event_type_names": old.event_type_names}
    if old.session_indices is not None:
        new_columns = renumber_sessions(new_columns, batch.session_ids)
        new_columns["session_indices"], fields["session_ids"] = _continue_sessions(old, new_columns)
    for name, column in old.get_row_columns(slice(None)).items():
        fields[name] = np.concatenate([column, new_columns[name]])
    return fields


def find_known_rows(new: pl.DataFrame, old: pl.DataFrame) -> Array:
    """Return a mask of the rows of `new` that `old` has. Each row of `old` matches at most one."""
    numbered = _number_equal_rows(new)
    matches = numbered.with_row_index("row").join(
        _number_equal_rows(old), on=numbered.columns, how="semi", nulls_equal=True
    )
    is_known = np.zeros(len(new), bool)
    is_known[matches["row"].to_numpy()] = True
    return is_known


def get_timestamps(data: Interactions) -> TimestampArray:
    return np.full(len(data), MISSING_TIMESTAMP) if data.timestamps is None else data.timestamps


def get_nanoseconds(data: Interactions) -> IndexArray:
    return np.zeros(len(data), np.int32) if data.nanoseconds is None else data.nanoseconds


def infer_positions(batch: Interactions) -> Array:
    """Return the positions of `batch`, or else each row's rank within its user, by time or input order."""
    if batch.positions is not None:
        return batch.positions
    order = batch.sequence_order
    first_ranks = np.cumsum(batch.user_counts) - batch.user_counts
    positions = np.empty(len(batch), np.int64)
    positions[order] = np.arange(len(batch)) - first_ranks[batch.user_indices[order]]
    return positions


def compute_position_offsets(old: Interactions, user_indices: IndexArray, positions: Array) -> Array:
    """Return, per user, the least offset that puts all `positions` after the user's history in `old`."""
    last_positions = _find_last_positions(old)
    has_history = last_positions[user_indices] != _NO_POSITION
    user_indices = user_indices[has_history]
    offsets = np.zeros(len(old.users), np.int64)
    np.maximum.at(offsets, user_indices, last_positions[user_indices] + 1 - positions[has_history])
    return offsets


def _find_last_positions(data: Interactions) -> Array:
    assert data.positions is not None
    last_positions = np.full(len(data.users), _NO_POSITION)
    np.maximum.at(last_positions, data.user_indices, data.positions)
    return last_positions


def _find_restarted_users(old: Interactions, batch: Interactions, is_new: Array) -> Array:
    """Return a mask of the users whose positions in `batch` start afresh, instead of continuing `old`."""
    assert batch.positions is not None
    has_overlap = np.zeros(len(old.users), bool)
    has_overlap[batch.user_indices[~is_new]] = True
    last_positions = _find_last_positions(old)[batch.user_indices]
    # An export that overlaps the log may add rows to its last basket.
    is_behind = np.where(
        has_overlap[batch.user_indices], batch.positions < last_positions, batch.positions <= last_positions
    )
    is_restarted = np.zeros(len(old.users), bool)
    is_restarted[batch.user_indices[is_new & is_behind]] = True
    return is_restarted


def _find_shifted_copies(new: pl.DataFrame, old: pl.DataFrame) -> Array:
    """Return the users whose rows in `new` are all in `old`, with one offset added to their positions."""
    new = _number_equal_rows(new)
    old = _number_equal_rows(old)
    other_columns = [name for name in new.columns if name != "positions"]
    offsets = (
        new.unique("user_indices", keep="first")
        .join(old, on=other_columns, nulls_equal=True)
        .select("user_indices", offset=pl.col("positions_right") - pl.col("positions"))
    )
    shifted = new.with_columns(row_count=pl.len().over("user_indices")).join(offsets, on="user_indices")
    shifted = shifted.with_columns(pl.col("positions") + pl.col("offset"))
    matches = shifted.join(old, on=new.columns, how="semi", nulls_equal=True)
    return matches.filter(pl.len().over("user_indices", "offset") == pl.col("row_count"))[
        "user_indices"
    ].to_numpy()


def _number_equal_rows(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(occurrence=pl.int_range(pl.len()).over(table.columns))


def _build_row_table(data: Interactions, rows: Array | slice) -> pl.DataFrame:
    """Return `rows` with every column. Sessions are given by label, which both sides spell alike."""
    table = pl.DataFrame(data.get_row_columns(rows))
    if data.session_ids is None:
        return table
    return table.with_columns(session_indices=data.session_ids.gather(table["session_indices"]))


def _align_columns(old: Interactions, batch: Interactions) -> tuple[Interactions, Interactions]:
    """Return both with the same columns. The log gains only times and new event types from the batch."""
    old_fields: dict[str, Any] = {}
    fields: dict[str, Any] = dict.fromkeys(("values", "timestamps", "nanoseconds", "positions", "weights"))
    if old.positions is not None:
        fields["positions"] = infer_positions(batch)
    if old.timestamps is not None or (batch.timestamps is not None and old.positions is None):
        if batch.timestamps is None:
            warn(f"{batch.source.name} has no times, so its events count as older than those that have one.")
        old_fields["timestamps"] = get_timestamps(old)
        fields["timestamps"] = get_timestamps(batch)
        if old.nanoseconds is not None or batch.nanoseconds is not None:
            old_fields["nanoseconds"] = get_nanoseconds(old)
            fields["nanoseconds"] = get_nanoseconds(batch)
    if old.weights is not None:
        fields["weights"] = np.ones(len(batch), np.float32) if batch.weights is None else batch.weights
    fields["event_types"] = None
    if old.event_types is not None:
        batch_names = (UNKNOWN_EVENT_TYPE,) if batch.event_types is None else batch.event_type_names
        names = tuple(dict.fromkeys(old.event_type_names + batch_names))
        batch_types = np.zeros(len(batch), np.int32) if batch.event_types is None else batch.event_types
        fields["event_types"] = np.array([names.index(name) for name in batch_names], np.int32)[batch_types]
        old_fields["event_type_names"] = names
    fields["session_indices"] = fields["session_ids"] = None
    if old.session_indices is not None:
        old_labels = _get_session_labels(old)
        labels = _get_session_labels(batch)
        if batch.session_indices is None:
            labels = old_labels.clear(len(batch))
        elif labels.dtype != old_labels.dtype:
            old_labels = cast_ids_to_string(old_labels)
            labels = cast_ids_to_string(labels)
        old_fields["session_ids"] = old_labels
        fields["session_ids"] = labels
        own_sessions = np.arange(len(batch), dtype=np.int32)
        fields["session_indices"] = own_sessions if batch.session_indices is None else batch.session_indices
    name_by_field = {
        "positions": "positions",
        "session_indices": "sessions",
        "event_types": "event types",
        "weights": "weights",
    }
    for field, name in name_by_field.items():
        if getattr(batch, field) is not None and fields[field] is None:
            warn(f"Ignored the {name} in {batch.source.name}, since the model was fitted without any.")
    return replace(old, **old_fields), replace(batch, **fields)


def _get_session_labels(data: Interactions) -> pl.Series:
    """Return `session_ids`, or else the indices, which `to_frame` also writes in their place."""
    if data.session_ids is not None:
        return data.session_ids
    session_count = 0 if data.session_indices is None else int(data.session_indices.max(initial=-1)) + 1
    return pl.int_range(session_count, eager=True)


def _continue_sessions(old: Interactions, new_columns: dict[str, Any]) -> tuple[IndexArray, pl.Series]:
    """Return the session index of each new row, and all labels. A known user and label keep their index."""
    assert old.session_indices is not None
    assert old.session_ids is not None

    def build_session_table(
        user_indices: IndexArray, session_indices: IndexArray, labels: pl.Series
    ) -> pl.DataFrame:
        session_users = np.empty(len(labels), np.int32)
        session_users[session_indices] = user_indices
        return pl.DataFrame({"user": session_users, "label": labels})

    known = build_session_table(old.user_indices, old.session_indices, old.session_ids).with_row_index()
    sessions = build_session_table(
        new_columns["user_indices"], new_columns["session_indices"], new_columns["session_ids"]
    )
    sessions = sessions.join(known, on=["user", "label"], how="left", maintain_order="left")
    is_new = sessions["index"].is_null()
    indices = sessions["index"].fill_null(is_new.cum_sum() + len(known) - 1).cast(pl.Int32).to_numpy()
    labels = pl.concat([old.session_ids, sessions["label"].filter(is_new)], rechunk=True)
    return indices[new_columns["session_indices"]], labels
