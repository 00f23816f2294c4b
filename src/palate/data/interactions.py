"""`Interactions`, the immutable event log in which every layer receives its data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import polars as pl

from palate.data.id_map import (
    BLOCK_ROW_COUNT,
    IdMap,
    find_unique_in_order,
    invert_permutation,
    remap_in_place,
)
from palate.data.pair_keys import compute_pair_keys, contains_pairs, count_indices, count_pairs, hash_keys
from palate.data.source import Source
from palate.parameters import Feedback
from palate.utils.arrays import (
    MISSING_TIMESTAMP,
    UNKNOWN_INDEX,
    Array,
    FloatArray,
    IndexArray,
    TimestampArray,
)
from palate.utils.formatting import format_count
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import CSRMatrix, compute_indptr

NANOSECONDS_PER_SECOND = 10**9
UNKNOWN_EVENT_TYPE = "unknown"  # The type of a row that has none, in a log with types.
# The saved fields that have one entry per row.
ROW_COLUMNS = (
    "user_indices",
    "item_indices",
    "values",
    "timestamps",
    "nanoseconds",
    "positions",
    "session_indices",
    "event_types",
    "weights",
)
SEEN_ONLY_SCHEMA = pl.Schema(
    {
        "user": pl.Int32(),
        "item": pl.Int32(),
        "time": pl.Int64(),
        "nanoseconds": pl.Int32(),
        "position": pl.Int64(),
        "weight": pl.Float32(),
    }
)


class CatalogBuilder(Protocol):
    def build_catalog(self, rows: Interactions) -> pl.DataFrame | None:
        """Return the catalogue that `rows` would have if no other row had been read."""


class UserEvents(NamedTuple):
    """One user's rows, oldest first. A column that the data lacks is None."""

    item_indices: IndexArray
    ratings: FloatArray | None
    timestamps: TimestampArray | None
    positions: Array | None
    event_types: IndexArray | None
    weights: FloatArray | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interactions:
    """Positive events in input order, as parallel arrays of shape (row_count,). Pairs may repeat.

    Indices follow first appearance in the rows. After them come the items and users that only have
    metadata or `seen_only` rows. A merge keeps these indices, and appends new ids.
    """

    users: IdMap
    items: IdMap
    user_indices: IndexArray
    item_indices: IndexArray
    # A default factory leaves no class attribute, so a subclass can decode these columns on first access.
    values: FloatArray | None = field(default_factory=lambda: None)  # Only `Ratings` have values.
    # Unix seconds; MISSING_TIMESTAMP where a row has none.
    timestamps: TimestampArray | None = field(default_factory=lambda: None)
    nanoseconds: IndexArray | None = None  # The fraction of the second; None if all times are whole.
    positions: Array | None = None  # int64. The order within one user; equal positions are one basket.
    session_indices: IndexArray | None = None  # Dense. A session belongs to one user.
    # The input's label of each session index. Labels may repeat across users, and may be null.
    session_ids: pl.Series | None = None
    event_types: IndexArray | None = None  # Indices into `event_type_names`.
    event_type_names: tuple[str, ...] = ()
    weights: FloatArray | None = None  # All positive.
    target_event: str | None = None  # The event type to predict; None for all.
    # Rows that are not positive, but show that the user knows the item. See SEEN_ONLY_SCHEMA: user and
    # item are indices, and the other columns are null where the input had no value.
    seen_only: pl.DataFrame | None = None
    # One row per item index: title, genres (a list), year, ids on other sites and attributes, where known.
    catalogue: pl.DataFrame | None = None
    # If the rows supply part of the catalogue: each row's record of item metadata, and the holder of those
    # records. Neither is saved.
    metadata_indices: IndexArray | None = None
    catalog_builder: CatalogBuilder | None = None
    # One row per user index: numeric columns are quantities, text columns are categories.
    user_features: pl.DataFrame | None = None
    # Rows of user and item (indices; the user may be UNKNOWN_INDEX), tag and time (Unix seconds or null).
    tags: pl.DataFrame | None = None
    source: Source = field(default_factory=Source)

    def __len__(self) -> int:
        return len(self.item_indices)

    def __repr__(self) -> str:
        return f"Interactions({self.source.name}: {self.describe()})"

    @property
    def feedback(self) -> Feedback:
        return "implicit"

    @property
    def row_noun(self) -> str:
        """What messages call one row."""
        return "event"

    @property
    def is_ordered(self) -> bool:
        return self.timestamps is not None or self.positions is not None

    @cached_property
    def is_target(self) -> Array | None:
        """A mask of the rows of `target_event`, or None if every row is a target."""
        if self.target_event is None or self.event_types is None:
            return None
        is_target_type = np.array([name == self.target_event for name in self.event_type_names], bool)
        return is_target_type.take(self.event_types)

    @cached_property
    def user_counts(self) -> Array:
        return count_indices(self.user_indices, len(self.users))

    @cached_property
    def item_counts(self) -> Array:
        return count_indices(self.item_indices, len(self.items))

    @cached_property
    def user_item_matrix(self) -> CSRMatrix:
        """The event count of each pair, shape (user_count, item_count). Items ascend within a row."""
        return self._count_pairs(self.user_indices, self.item_indices)

    @cached_property
    def seen_only_matrix(self) -> CSRMatrix:
        """The pairs of `seen_only` that have no positive row, shape (user_count, item_count)."""
        if self.seen_only is None:
            return self._count_pairs(np.empty(0, np.int32), np.empty(0, np.int32))
        user_indices = self.seen_only["user"].to_numpy()
        item_indices = self.seen_only["item"].to_numpy()
        is_positive = self.has_pairs(user_indices, item_indices)
        return self._count_pairs(user_indices[~is_positive], item_indices[~is_positive])

    @cached_property
    def repeat_share(self) -> float:
        """The share of the events whose pair occurred in an earlier event."""
        return 1 - len(self.user_item_matrix.indices) / len(self) if len(self) else 0.0

    @cached_property
    def sequence_order(self) -> IndexArray:
        """Row numbers by user, then time, then position. Ties keep input order; a missing time is first."""
        columns = [column for column in (self.compute_time_keys(), self.positions) if column is not None]
        rows = _argsort_stable([self.user_indices])
        if not columns:
            return rows
        # Whole users at a time, since a sort by several columns needs about 70 bytes per row.
        first_users = np.searchsorted(
            self._user_indptr, np.arange(BLOCK_ROW_COUNT, len(rows), BLOCK_ROW_COUNT)
        )
        blocks = np.split(rows, self._user_indptr[first_users])
        return np.concatenate([_sort_within_users(block, self.user_indices, columns) for block in blocks])

    @cached_property
    def _user_indptr(self) -> Array:
        return compute_indptr(self.user_counts)

    def compute_time_keys(self) -> TimestampArray | None:
        """Return one int64 per row that orders the times at full precision, or MISSING_TIMESTAMP."""
        if self.timestamps is None or self.nanoseconds is None:
            return self.timestamps
        # Ranks, since nanoseconds over the range of valid dates overflow an int64.
        keys = pl.Series(self.timestamps).rank("dense").to_numpy().astype(np.int64)
        keys *= NANOSECONDS_PER_SECOND
        keys += self.nanoseconds
        keys[self.timestamps == MISSING_TIMESTAMP] = MISSING_TIMESTAMP
        return keys

    def get_user_history(self, user_index: int) -> tuple[IndexArray, FloatArray]:
        """Return the distinct item indices of one user, with their ratings or event counts."""
        rows = self.user_item_matrix.get_row_slice(user_index)
        return self.user_item_matrix.indices[rows], self.user_item_matrix.data[rows]

    def get_user_events(self, user_index: int) -> UserEvents:
        rows = self.sequence_order[self._user_indptr[user_index] : self._user_indptr[user_index + 1]]
        return UserEvents(
            item_indices=self.item_indices[rows],
            ratings=None if self.values is None else self.values[rows],
            timestamps=None if self.timestamps is None else self.timestamps[rows],
            positions=None if self.positions is None else self.positions[rows],
            event_types=None if self.event_types is None else self.event_types[rows],
            weights=None if self.weights is None else self.weights[rows],
        )

    def describe(self) -> str:
        """Return the counts, in one line."""
        user_count = int(np.count_nonzero(self.user_counts))
        item_count = int(np.count_nonzero(self.item_counts))
        noun = "simulated event" if self.source.simulated else "event"
        return (
            f"{format_count(len(self), noun)} "
            f"by {format_count(user_count, 'user')} on {format_count(item_count, 'item')}"
        )

    def to_frame(self, rows: slice = slice(None)) -> pl.DataFrame:
        """Return user, item and whichever of rating, time, position, session, event and weight exist.

        `time` is in Unix seconds: integers, or exact decimals if any time has a fraction.
        """
        columns = {
            "user": self.users.decode(self.user_indices[rows]),
            "item": self.items.decode(self.item_indices[rows]),
        }
        if self.values is not None:
            columns["rating"] = pl.Series(self.values[rows])
        if self.timestamps is not None:
            seconds = pl.Series(self.timestamps[rows]).replace(MISSING_TIMESTAMP, None)
            nanoseconds = None if self.nanoseconds is None else pl.Series(self.nanoseconds[rows])
            columns["time"] = combine_time_columns(seconds, nanoseconds)
        if self.positions is not None:
            columns["position"] = pl.Series(self.positions[rows])
        if self.session_indices is not None:
            indices = pl.Series(self.session_indices[rows])
            columns["session"] = indices if self.session_ids is None else self.session_ids.gather(indices)
        if self.event_types is not None:
            columns["event"] = pl.Series(self.event_type_names, dtype=pl.String).gather(
                self.event_types[rows]
            )
        if self.weights is not None:
            columns["weight"] = pl.Series(self.weights[rows])
        return pl.DataFrame(columns)

    def to_pandas(self) -> Any:
        """Return `to_frame` as a pandas frame. Requires pandas and PyArrow."""
        return self.to_frame().to_pandas()

    def has_pairs(self, user_indices: IndexArray, item_indices: IndexArray) -> Array:
        """Return a mask of the pairs that have a row. Either index may be UNKNOWN_INDEX."""
        return contains_pairs(
            user_indices, item_indices, self.user_indices, self.item_indices, len(self.users), len(self.items)
        )

    def find_pair_rows(self, keys: Array) -> tuple[Array, Array]:
        """Return the rows whose pair key is in the sorted `keys`, and the position of each in `keys`."""
        rows = [np.empty(0, np.int32)]
        key_positions = [np.empty(0, np.int32)]
        hash_bits = min(len(keys).bit_length() + 4, 28)
        hash_filter = np.zeros(1 << hash_bits, bool)  # Excludes most rows before the binary search.
        hash_filter[hash_keys(keys, hash_bits)] = True
        for batch in make_batch_slices(len(self) if len(keys) else 0, BLOCK_ROW_COUNT):
            batch_keys = compute_pair_keys(
                self.user_indices[batch], self.item_indices[batch], len(self.users), len(self.items)
            )
            candidates = np.flatnonzero(hash_filter.take(hash_keys(batch_keys, hash_bits)))
            positions = np.searchsorted(keys, batch_keys[candidates])
            is_match = keys.take(positions, mode="clip") == batch_keys[candidates]
            rows.append((candidates[is_match] + batch.start).astype(np.int32))
            key_positions.append(positions[is_match].astype(np.int32))
        return np.concatenate(rows), np.concatenate(key_positions)

    def get_row_columns(self, rows: Array | slice) -> dict[str, Any]:
        """Return `rows` of each column that exists, by field name."""
        names = (*ROW_COLUMNS, "metadata_indices")
        return {name: column[rows] for name in names if (column := getattr(self, name)) is not None}

    def select_rows(self, rows: Array | Sequence[int], *, keep_seen_only: bool = False) -> Self:
        """Return `rows` (indices or a mask), reindexed as if they had been written to a file and read back.

        Tags and `seen_only` rows on the excluded pairs are dropped too, since they would leak those pairs,
        and so is the item metadata in the excluded rows.
        `keep_seen_only` is for a caller that has already cut `seen_only` by time.
        """
        rows = np.asarray(rows) if len(rows) else np.empty(0, np.intp)
        columns = self.get_row_columns(rows)
        catalogue = self.catalogue
        if self.catalog_builder is not None:
            catalogue = self.catalog_builder.build_catalog(replace(self, **columns))
        return replace(self, catalogue=catalogue)._reindex(
            columns,
            self._drop_excluded_pairs(self.tags, rows),
            self.seen_only if keep_seen_only else self._drop_excluded_pairs(self.seen_only, rows),
        )

    def freeze_catalog(self) -> Self:
        """Return the data with a catalogue that no longer follows a selection of rows."""
        if self.catalog_builder is None:
            return self
        return replace(self, metadata_indices=None, catalog_builder=None)

    def reindex_rows(self, rows: Array) -> Self:
        """Like `select_rows`, but keep the catalogue, and all tags and `seen_only` rows."""
        return self._reindex(self.get_row_columns(rows), self.tags, self.seen_only)

    def _reindex(
        self, columns: dict[str, Any], tags: pl.DataFrame | None, seen_only: pl.DataFrame | None
    ) -> Self:
        """Return a copy with `columns`, whose index arrays are renumbered in place."""
        seen_users = None if seen_only is None else seen_only["user"]
        seen_items = None if seen_only is None else seen_only["item"]
        user_order = _order_indices(columns["user_indices"], len(self.users), self.user_features, seen_users)
        item_order = _order_indices(columns["item_indices"], len(self.items), self.catalogue, seen_items)
        new_index_by_user = invert_permutation(user_order, len(self.users))
        new_index_by_item = invert_permutation(item_order, len(self.items))
        remap_in_place(columns["user_indices"], new_index_by_user)
        remap_in_place(columns["item_indices"], new_index_by_item)
        return replace(
            self,
            **renumber_sessions(columns, self.session_ids),
            users=IdMap(self.users.decode(user_order)),
            items=IdMap(self.items.decode(item_order)),
            catalogue=None if self.catalogue is None else self.catalogue[item_order],
            user_features=None if self.user_features is None else self.user_features[user_order],
            tags=remap_pair_table(tags, new_index_by_user, new_index_by_item),
            seen_only=remap_pair_table(seen_only, new_index_by_user, new_index_by_item),
        )

    def _drop_excluded_pairs(self, table: pl.DataFrame | None, rows: Array) -> pl.DataFrame | None:
        """Return the rows of `table` whose pair has no row outside `rows`."""
        if table is None:
            return None
        is_excluded = np.ones(len(self), bool)
        is_excluded[rows] = False
        pairs = table["user"].to_numpy(), table["item"].to_numpy()
        excluded_pairs = self.user_indices[is_excluded], self.item_indices[is_excluded]
        return table.filter(~contains_pairs(*pairs, *excluded_pairs, len(self.users), len(self.items)))

    def _count_pairs(self, user_indices: IndexArray, item_indices: IndexArray) -> CSRMatrix:
        return count_pairs(user_indices, item_indices, len(self.users), len(self.items))


def combine_time_columns(seconds: pl.Series, nanoseconds: pl.Series | None) -> pl.Series:
    """Return Unix seconds, as exact decimals if there are `nanoseconds`. A float64 would round them."""
    if nanoseconds is None:
        return seconds
    dtype = pl.Decimal(21, 9)
    return (seconds.cast(dtype) + nanoseconds.fill_null(0).cast(dtype) / NANOSECONDS_PER_SECOND).cast(dtype)


def renumber_sessions(columns: dict[str, Any], session_ids: pl.Series | None) -> dict[str, Any]:
    """Return the row `columns` with dense session indices, and with the `session_ids` that remain."""
    indices = columns.get("session_indices")
    if indices is None:
        return columns
    session_count = int(indices.max(initial=-1)) + 1
    order = find_unique_in_order(indices, session_count)
    return columns | {
        "session_indices": invert_permutation(order, session_count).take(indices),
        "session_ids": None if session_ids is None else session_ids.gather(order),
    }


def has_metadata(table: pl.DataFrame) -> Array:
    """Return a mask of the rows of a catalogue or a user feature table that have any non-null value."""
    return table.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()


def remap_pair_table(
    table: pl.DataFrame | None, new_index_by_user: IndexArray, new_index_by_item: IndexArray
) -> pl.DataFrame | None:
    """Return tags or `seen_only` rows with new indices, without those whose item is gone."""
    if table is None:
        return None
    table = table.with_columns(
        user=pl.Series(new_index_by_user[table["user"].to_numpy()]),
        item=pl.Series(new_index_by_item[table["item"].to_numpy()]),
    ).filter(pl.col("item") != UNKNOWN_INDEX)
    return None if table.is_empty() else table


def _sort_within_users(rows: IndexArray, user_indices: IndexArray, columns: list[Array]) -> IndexArray:
    """Sort `rows`, which are in user order, stably by `columns`."""
    users = user_indices[rows]
    keys = [column[rows] for column in columns]
    if len(keys) == 1:  # Most logs are already in order within each user.
        is_descent = (keys[0][1:] < keys[0][:-1]) & (users[1:] == users[:-1])
        if not is_descent.any():
            return rows
    return rows[_argsort_stable([users, *keys])]


def _argsort_stable(columns: list[Array]) -> IndexArray:
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    order = frame.select(pl.arg_sort_by(frame.columns, maintain_order=True).cast(pl.Int32))
    return order.to_series().to_numpy()


def _order_indices(
    indices: IndexArray, index_count: int, table: pl.DataFrame | None, seen_indices: pl.Series | None
) -> IndexArray:
    """Return `indices` by first appearance, then the others that are in `table` or in `seen_indices`."""
    active_indices = find_unique_in_order(indices, index_count)
    is_extra = np.zeros(index_count, bool) if table is None else has_metadata(table).copy()
    if seen_indices is not None:
        is_extra[seen_indices.to_numpy()] = True
    is_extra[active_indices] = False
    return np.concatenate([active_indices, np.flatnonzero(is_extra).astype(np.int32)])
