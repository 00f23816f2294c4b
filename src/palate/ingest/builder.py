"""Parse blocks of rows into arrays, then validate them into a log, or deduplicate them into `Ratings`."""

import unicodedata
from bisect import bisect_right
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from palate.data.id_map import IdMap, cast_ids_to_string, find_unique_in_order
from palate.data.interactions import SEEN_ONLY_SCHEMA, UNKNOWN_EVENT_TYPE, Interactions
from palate.data.pair_keys import count_indices
from palate.data.ratings import Ratings, Scale
from palate.data.repeats import drop_superseded_rows
from palate.data.sessions import index_sessions
from palate.data.source import LossNote
from palate.data.validation import (
    check_outliers,
    check_row_limit,
    check_within_scale,
    find_duplicate_rows,
)
from palate.datasets.schemas import DatasetSchema
from palate.exceptions import DataFormatError
from palate.ingest.block_parsing import clear_footer_rows, parse_positions, parse_values
from palate.ingest.blocks import InteractionBlock
from palate.ingest.column_mapping import PAIR_ROLES
from palate.ingest.id_encoder import IdEncoder
from palate.ingest.row_metadata import RowMetadataCollector
from palate.io.array_buffer import ArrayBuffer
from palate.io.table import Table
from palate.io.timestamp_parsing import TimestampParser
from palate.parameters import Feedback
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, FloatArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.parallel import open_thread_pool
from palate.utils.sparse import argsort_descending

_NEGATIVE_EVENT_PATTERN = (
    r"(?i)^(?:(?:order|item|product)[\W_]?)?"
    r"(?:return(?:ed|s)?|refund(?:ed|s)?|cancel(?:l?ed|l?ation)?|disliked?|unliked?|thumbs?.?down"
    r"|removed?(?:.?from.?(?:cart|basket|wishlist))?)$"
)


class InteractionsBuilder:
    """Call `add_block` for each block, then `build` once.

    Attributes:
        id_dtypes: By role, the Categorical type in which a block's ids need no further hashing.
        notes: What was skipped or dropped.
        metadata_blocks: Per block, the inline metadata in the first row of each item.
    """

    def __init__(
        self, source_name: str, date_order: str | None, feedback: Feedback | None, known: Interactions | None
    ) -> None:
        """`known` is the training data of the model that the rows are for, if there is one."""
        self._source_name = source_name
        self._feedback = feedback
        self._known = known
        self._encoders = {
            "user": IdEncoder("user", None if known is None else known.users),
            "item": IdEncoder("item", None if known is None else known.items),
            "session": IdEncoder("session"),
            "event": IdEncoder("event"),
        }
        self.id_dtypes = {role: encoder.dtype for role, encoder in self._encoders.items()}
        self._timestamp_parser = TimestampParser(date_order)
        self._buffers: dict[str, ArrayBuffer] = {}
        self._metadata_collector = RowMetadataCollector()
        self._roles: set[str] | None = None
        self._block_locations: list[Table] = []  # Names and line numbers, without the cells.
        self._block_offsets = [0]
        self._repeated_header_count = 0
        self.notes: list[str] = []
        self.metadata_blocks: list[pl.DataFrame] = []

    def add_block(self, block: InteractionBlock) -> None:
        columns = block.column_mapping
        self._check_same_roles(set(columns))
        table = self._drop_repeated_headers(block.table, columns)
        table = clear_footer_rows(table, columns)
        numbers: dict[str, Array] = {
            role: parse_values(table, columns[role], role) for role in ("rating", "weight") if role in columns
        }
        if "position" in columns:
            numbers["position"] = parse_positions(table, columns)
        for role, values in numbers.items():
            self._buffers.setdefault(role, ArrayBuffer(values.dtype)).append(values)
        self._encoders["user"].add_column(table, columns["user"])
        item_keys = self._encoders["item"].add_column(table, columns["item"])
        for role in ("session", "event"):
            if role in columns:
                self._encoders[role].add_column(table, columns[role])
        if "time" in columns:
            self._timestamp_parser.add(table, columns["time"])
        if block.metadata_columns:
            first_rows = table.frame.filter(pl.Series(item_keys).is_first_distinct())
            first_rows = first_rows.cast({pl.selectors.categorical(): pl.String})
            metadata = {role: first_rows[column] for role, column in block.metadata_columns.items()}
            self.metadata_blocks.append(pl.DataFrame(metadata))
        self._metadata_collector.add_block(table, block.metadata_columns, block.attribute_columns)
        self._block_locations.append(replace(table, frame=pl.DataFrame()))
        self._block_offsets.append(self._block_offsets[-1] + len(item_keys))
        check_row_limit(self._block_offsets[-1], self._source_name)

    def build(self, scale: Scale | None, schema: DatasetSchema) -> tuple[Interactions, pl.DataFrame | None]:
        """Return the log or the ratings, and the attributes of each item. `scale` is the caller's."""
        known = self._known
        if known is not None and not self._block_offsets[-1]:
            return create_empty_batch(known, scale), None
        rows = self._build_rows()
        metadata_indices, row_metadata = self._metadata_collector.build(rows.item_indices)
        rows = replace(rows, metadata_indices=metadata_indices, catalog_builder=row_metadata)
        expected_scale = scale or (known.scale if isinstance(known, Ratings) else None)
        is_valid, seen_only = self._find_valid_rows(rows, schema, expected_scale)
        has_skipped_rows = not is_valid.all()
        if has_skipped_rows:
            columns = rows.get_row_columns(slice(None))
            kept: dict[str, Any] = {
                name: _filter_array_in_place(column, is_valid) for name, column in columns.items()
            }
            rows = replace(rows, **kept, seen_only=seen_only)
        if not len(rows) and (known is None or seen_only is None):
            noun = (
                "ratings"
                if "rating" in self._buffers or self._feedback == "explicit"
                else "ratings or events"
            )
            raise DataFormatError(
                " ".join([f"{self._source_name} holds no {noun}.", *self.notes, "Check the file."])
            )
        attributes = None if row_metadata is None else row_metadata.select_attributes(rows)
        rows = replace(rows, catalogue=attributes)  # As the catalogue, it follows every reindexing.
        if rows.values is not None and self._has_ratings(rows.values):
            self._check_values(rows.values, scale, is_valid)
            del is_valid  # Deduplication sets the peak memory.
            data: Interactions = self._build_ratings(rows, scale, has_skipped_rows)
        else:
            data = self._build_log(rows, has_skipped_rows)
        if has_skipped_rows:
            users = self._encoders["user"].restore_integer_ids(data.users)
            items = self._encoders["item"].restore_integer_ids(data.items)
            data = replace(data, users=users, items=items)
        return replace(self._handle_missing_timestamps(data), catalogue=None), data.catalogue

    def _check_same_roles(self, roles: set[str]) -> None:
        if self._roles is not None and roles != self._roles:
            role = min(roles ^ self._roles)
            option = format_option("columns", f"{role}=")
            raise DataFormatError(
                f"Only some files of {self._source_name} have {role}s. Leave them out: {option}."
            )
        self._roles = roles

    def _build_rows(self) -> Interactions:
        """Return every row that was added. Any field may be missing, and sessions are only labels."""
        roles = [role for role in self._encoders if role in (self._roles or PAIR_ROLES)]
        with open_thread_pool() as pool:
            results = pool.map(lambda role: self._encoders[role].build_indices(self._source_name), roles)
        encoded = dict(zip(roles, results, strict=True))
        timestamps = self._timestamp_parser.get_timestamps()
        if self._repeated_header_count:
            self.notes.append(f"Skipped {format_count(self._repeated_header_count, 'repeat')} of the header.")

        numbers = {role: buffer.get_array() for role, buffer in self._buffers.items()}
        rows = Interactions(
            users=encoded["user"][0],
            items=encoded["item"][0],
            user_indices=encoded["user"][1],
            item_indices=encoded["item"][1],
            values=numbers.get("rating"),
            timestamps=timestamps if len(timestamps) else None,
            nanoseconds=self._timestamp_parser.get_nanoseconds(),
            positions=numbers.get("position"),
            weights=numbers.get("weight"),
        )
        if "session" in encoded:
            labels, indices = encoded["session"]
            rows = replace(rows, session_indices=indices, session_ids=labels.external_ids)
        if "event" in encoded:
            names, indices = encoded["event"]
            rows = replace(
                rows, event_types=indices, event_type_names=tuple(cast_ids_to_string(names.external_ids))
            )
        return rows

    def _format_location(self, row_index: int) -> str:
        block_index = bisect_right(self._block_offsets, row_index) - 1
        return self._block_locations[block_index].format_location(
            row_index - self._block_offsets[block_index]
        )

    def _drop_repeated_headers(self, table: Table, columns: dict[str, str]) -> Table:
        """Drop the header rows inside concatenated files, in which columns hold their own names."""
        names = [columns["rating"]] if "rating" in columns else [columns["user"], columns["item"]]
        if (
            table.is_typed
            or not table.has_header
            or any(table.frame[name].dtype != pl.String for name in names)
        ):
            return table
        is_header = table.frame[names[0]].eq_missing(names[0])
        for name in names[1:]:
            is_header &= table.frame[name].eq_missing(name)
        self._repeated_header_count += int(is_header.sum())
        return table.filter_rows(~is_header)

    def _has_ratings(self, values: FloatArray) -> bool:
        """Return whether `values` count as ratings. Two or more that are all equal do not."""
        if self._feedback is not None:
            return self._feedback == "explicit"
        if len(values) < 2 or values.min() < values.max():
            return True
        self.notes.append(
            f"Every rating is {values[0]:g}, so the rows are read as events. "
            f"To keep the ratings, give {format_option('feedback', 'explicit')}."
        )
        return False

    def _find_valid_rows(
        self, rows: Interactions, schema: DatasetSchema, scale: Scale | None
    ) -> tuple[Array, pl.DataFrame | None]:
        """Return a mask of the positive rows, and the `seen_only` table. Add a note for each other kind."""
        is_valid = np.ones(len(rows), bool)

        def exclude_rows(is_excluded: Array, reason: str, suffix: str = "") -> None:
            is_excluded &= is_valid
            if count := int(np.count_nonzero(is_excluded)):
                location = self._format_location(int(is_excluded.argmax()))
                self.notes.append(
                    LossNote(f"Skipped {format_count(count, 'row')} {reason} (first: {location}).{suffix}")
                )
                is_valid[is_excluded] = False

        lacks_id = (rows.user_indices == UNKNOWN_INDEX) | (rows.item_indices == UNKNOWN_INDEX)
        exclude_rows(lacks_id, "with no user or no item", _describe_anonymous_rows(rows))
        mask_by_reason = {}
        if rows.values is not None:
            sentinel = _select_missing_sentinel(schema, scale, rows.values)
            if self._feedback != "implicit":
                mask_by_reason["with no rating"] = np.isnan(rows.values)
            if sentinel is not None and (self._feedback != "implicit" or schema.layout == "jester"):
                mask_by_reason[f"marked {sentinel:g}, which means not rated"] = rows.values == sentinel
        if schema.layout == "jester":  # Every cell has a row, so a mark does not mean that it was seen.
            for reason, mask in mask_by_reason.items():
                exclude_rows(mask, reason)
            return is_valid, None
        if rows.values is None or _is_constant(rows.values):
            mask_by_reason |= _find_negative_events(rows)
        for reason, mask in mask_by_reason.items():
            exclude_rows(mask, reason, " Such items count as seen.")
        return is_valid, _build_seen_only_table(rows, np.flatnonzero(~(is_valid | lacks_id)))

    def _check_values(self, values: FloatArray, scale: Scale | None, is_valid: Array) -> None:
        """Validate `values`, which are the ratings of the input rows in the mask `is_valid`."""

        def format_location(row_index: int) -> str:
            return self._format_location(int(np.flatnonzero(is_valid)[row_index]))

        if scale is not None:
            check_within_scale(values, scale, format_location)
        elif self._known is None:  # Otherwise the caller checks the ratings against the model's scale.
            check_outliers(values, format_location)

    def _build_ratings(self, rows: Interactions, scale: Scale | None, force_reindex: bool) -> Ratings:
        """Keep the latest rating of each pair. Reindexing removes the ids that have no row left."""
        assert rows.values is not None
        ratings = Ratings(
            users=rows.users,
            items=rows.items,
            user_indices=rows.user_indices,
            item_indices=rows.item_indices,
            values=rows.values,
            timestamps=rows.timestamps,
            nanoseconds=rows.nanoseconds,
            positions=rows.positions if rows.timestamps is None else None,
            seen_only=rows.seen_only,
            catalogue=rows.catalogue,
            metadata_indices=rows.metadata_indices,
            catalog_builder=rows.catalog_builder,
            scale=scale or Scale(0, 0),
        )
        duplicate_rows = find_duplicate_rows(ratings)
        if len(duplicate_rows):
            rule = "latest" if ratings.is_ordered else "last in the file"
            count = format_count(len(duplicate_rows), "repeat")
            self.notes.append(LossNote(f"Dropped {count} of a pair, keeping the {rule}."))
        if len(duplicate_rows) or force_reindex:
            ratings = drop_superseded_rows(ratings, duplicate_rows)
        return (
            replace(ratings, scale=Scale.from_ratings(ratings.values))
            if scale is None and len(ratings)
            else ratings
        )

    def _build_log(self, rows: Interactions, force_reindex: bool) -> Interactions:
        log = replace(rows, values=None)
        if log.weights is not None and (is_missing := np.isnan(log.weights)).any():
            log.weights[is_missing] = 1
            self.notes.append(
                f"Gave weight 1 to {format_count(int(is_missing.sum()), 'event')} with no weight."
            )
        if log.session_indices is not None and log.session_ids is not None:
            indices, labels = index_sessions(log.user_indices, log.session_indices, log.session_ids)
            log = replace(log, session_indices=indices, session_ids=labels)
        if log.event_types is not None:
            log = self._index_event_types(log, log.event_types)
        return log.reindex_rows(np.ones(len(log), bool)) if force_reindex else log

    def _index_event_types(self, log: Interactions, event_types: Array) -> Interactions:
        """Name the missing type, unify spellings, and drop the types that only skipped rows had."""
        names = [*log.event_type_names, UNKNOWN_EVENT_TYPE]
        is_missing = event_types == UNKNOWN_INDEX
        if is_missing.any():
            event_types[is_missing] = len(names) - 1
            self.notes.append(f"Kept {format_count(int(is_missing.sum()), 'event')} with no type.")
        # The model's spelling wins, and then the commonest.
        spellings = [names[index] for index in argsort_descending(count_indices(event_types, len(names)))]
        spellings = [*(() if self._known is None else self._known.event_type_names), *spellings]
        name_by_key = {_normalize_event_type(name): name for name in reversed(spellings)}
        index_by_name: dict[str, int] = {}
        new_index_by_type = np.zeros(len(names), np.int32)
        for index in find_unique_in_order(event_types, len(names)):
            name = name_by_key[_normalize_event_type(names[index])]
            new_index_by_type[index] = index_by_name.setdefault(name, len(index_by_name))
        return replace(
            log, event_types=new_index_by_type.take(event_types), event_type_names=tuple(index_by_name)
        )

    def _handle_missing_timestamps(self, data: Interactions) -> Interactions:
        """Note how many timestamps are missing, and drop the column if all are."""
        if data.timestamps is None:
            return data
        missing_count = int(np.count_nonzero(data.timestamps == MISSING_TIMESTAMP))
        if missing_count:
            self.notes.append(f"Kept {format_count(missing_count, data.row_noun)} with no time.")
        return replace(data, timestamps=None, nanoseconds=None) if missing_count == len(data) else data


def create_empty_batch(known: Interactions, scale: Scale | None) -> Interactions:
    """Return a batch of the same kind as `known`, with no ids and no rows."""
    columns: dict[str, Any] = {
        "users": IdMap(known.users.external_ids.clear()),
        "items": IdMap(known.items.external_ids.clear()),
        "user_indices": np.empty(0, np.int32),
        "item_indices": np.empty(0, np.int32),
    }
    if isinstance(known, Ratings):
        return Ratings(**columns, values=np.empty(0, np.float32), scale=scale or known.scale)
    return Interactions(**columns)


def _is_constant(values: FloatArray) -> bool:
    """Return whether the non-missing `values` are all one number, which is not negative."""
    return bool(np.fmin.reduce(values, initial=np.inf) == np.fmax.reduce(values, initial=0))


def _normalize_event_type(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _describe_anonymous_rows(rows: Interactions) -> str:
    """Return a sentence on the rows that lack only a user and have a session, as guests' orders do."""
    if rows.session_indices is None:
        return ""
    is_anonymous = (rows.user_indices == UNKNOWN_INDEX) & (rows.item_indices != UNKNOWN_INDEX)
    count = np.count_nonzero(is_anonymous & (rows.session_indices != UNKNOWN_INDEX))
    if not count:
        return ""
    return f" To use the {count:,} with an item and a session, copy the session to the user column."


def _find_negative_events(rows: Interactions) -> dict[str, Array]:
    """Return masks of the rows that undo or reject an item, by the reason that a note gives."""
    mask_by_reason = {}
    if rows.weights is not None:
        mask_by_reason["with a weight of zero or less, as for a return or a cancellation"] = rows.weights <= 0
    if rows.event_types is not None:
        names = pl.Series(rows.event_type_names, dtype=pl.String)
        for index in names.str.strip_chars(" .").str.contains(_NEGATIVE_EVENT_PATTERN).arg_true():
            mask_by_reason[f"of type {names[index]!r}, which is not positive"] = rows.event_types == index
    return mask_by_reason


def _build_seen_only_table(rows: Interactions, row_indices: Array) -> pl.DataFrame | None:
    if not len(row_indices):
        return None
    columns = rows.get_row_columns(row_indices)
    field_names = ("user_indices", "item_indices", "timestamps", "nanoseconds", "positions", "weights")
    table = pl.DataFrame(
        [
            pl.Series(name, columns[field], dtype)
            if field in columns
            else pl.repeat(None, len(row_indices), dtype=dtype, eager=True).alias(name)
            for (name, dtype), field in zip(SEEN_ONLY_SCHEMA.items(), field_names, strict=True)
        ]
    )
    return table.with_columns(
        pl.col("time").replace(MISSING_TIMESTAMP, None),
        pl.col("nanoseconds").replace(0, None),
        pl.col("weight").fill_nan(None).clip(upper_bound=0),
    )


def _select_missing_sentinel(schema: DatasetSchema, scale: Scale | None, values: FloatArray) -> float | None:
    """Return the value that means "not rated", unless `scale` or `values` show that it is a rating."""
    sentinel = schema.missing_sentinel
    if sentinel is None or (scale is not None and scale.low <= sentinel <= scale.high):
        return None
    if schema.sentinel_requires_one_based_scale:
        has_value_below_one = ((values < 1) & (values != sentinel)).any()
        if has_value_below_one or not (values > 1).any():
            return None
    return sentinel


def _filter_array_in_place(array: Array, mask: Array) -> Array:
    """Return `array[mask]`, stored at the start of `array`."""
    selected = array[mask]
    array[: len(selected)] = selected
    return array[: len(selected)]
