"""Encode the training data for a model file: ids, side tables, source metadata and rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import SEEN_ONLY_SCHEMA, Interactions
from palate.data.ratings import Ratings, Scale
from palate.data.source import ReadDefaults, Source
from palate.data.user_features import minimize_user_features
from palate.serialization.frame_codec import decode_frame, encode_frame
from palate.serialization.lazy_ratings import LazyInteractions, LazyRatings
from palate.serialization.row_codec import PackedRows, encode_rows
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.tensor_file import CorruptFileError, add_prefix, get_section, get_validated_array

_CATALOG_DTYPES = {
    "title": pl.String,
    "genres": pl.List(pl.String),
    "year": pl.Int32,
    "imdb": pl.Int64,
    "tmdb": pl.Int64,
    "goodreads": pl.Int64,
    "isbn": pl.String,
    "author": pl.String,
}
_TABLE_NAMES = ("users", "items", "catalogue", "user_features", "tags", "sessions", "seen_only")
_OPTIONAL_ROLES = {"rating", "time", "position", "session", "event", "weight"}


def pack_interactions(
    data: Interactions, include_user_features: bool = True
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the JSON header and the tensors of `data`."""
    column_names, tensors = encode_rows(data)
    frames = {
        "users": data.users.external_ids.to_frame(),
        "items": data.items.external_ids.to_frame(),
        "catalogue": data.catalogue,
        "user_features": minimize_user_features(data.user_features) if include_user_features else None,
        "tags": data.tags,
        "sessions": None if data.session_ids is None else data.session_ids.to_frame("session"),
        "seen_only": None if data.seen_only is None else _drop_null_columns(data.seen_only),
    }
    schemas = {}
    for name, frame in frames.items():
        if frame is not None and frame.width:
            schemas[name], frame_tensors = encode_frame(frame)
            tensors |= add_prefix(name, frame_tensors)
    header: dict[str, Any] = {
        "columns": column_names,
        "schemas": schemas,
        "source": _encode_source(data.source),
    }
    if isinstance(data, Ratings):
        header["scale"] = [float(data.scale.low), float(data.scale.high)]
    else:
        header["event_types"] = list(data.event_type_names)
        header["target"] = data.target_event
        header["repeat_share"] = data.repeat_share  # Every list needs it, and computing it sorts all rows.
    if data.source.read_defaults is not None:
        header["read_defaults"] = _encode_read_defaults(data.source.read_defaults)
    return header, tensors


def unpack_interactions(
    header: dict[str, Any], tensors: dict[str, Array], is_in_sequence_order: bool
) -> LazyInteractions:
    """Validate and decode the output of `pack_interactions`."""
    if header["schemas"].keys() - _TABLE_NAMES:
        raise CorruptFileError("it lists an unknown table")
    frames = {
        name: decode_frame(schema, get_section(name, tensors)) for name, schema in header["schemas"].items()
    }
    users = _decode_id_map(frames["users"])
    items = _decode_id_map(frames["items"])
    read_defaults = _decode_read_defaults(header["read_defaults"]) if "read_defaults" in header else None
    has_ratings = "rating" in header["columns"]
    fields = {"scale": _decode_scale(*header["scale"])} if has_ratings else _decode_log_fields(header)
    event_type_count = 0 if has_ratings else len(header["event_types"])
    data = (LazyRatings if has_ratings else LazyInteractions).from_packed_rows(
        PackedRows.from_tensors(tensors, header["columns"], len(users), len(items), event_type_count),
        is_in_sequence_order,
        users=users,
        items=items,
        session_ids=frames["sessions"]["session"] if "sessions" in frames else None,
        seen_only=_decode_seen_only(frames["seen_only"]) if "seen_only" in frames else None,
        catalogue=frames.get("catalogue"),
        user_features=frames.get("user_features"),
        tags=frames.get("tags"),
        source=_decode_source(header["source"], read_defaults),
        **fields,
    )
    _validate_side_tables(data)
    _validate_sessions(data)
    return data


def iter_tensor_keys(
    header: dict[str, Any], tensors: dict[str, Array], data: LazyInteractions
) -> Iterator[str]:
    """Yield the keys that `unpack_interactions` read. Packing `data` again would decode every row."""
    assert data.packed_rows is not None
    yield from data.packed_rows.iter_tensor_keys()
    for table, schema in header["schemas"].items():
        for column in range(len(schema)):
            numbers_key = f"{table}.{column}.numbers"
            yield numbers_key if numbers_key in tensors else f"{table}.{column}.json"


def _decode_log_fields(header: dict[str, Any]) -> dict[str, Any]:
    names = header["event_types"]
    has_valid_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not has_valid_names or len(set(names)) < len(names) or not isinstance(header["target"], str | None):
        raise CorruptFileError("its event types are not distinct names")
    if not 0 <= header["repeat_share"] <= 1:
        raise CorruptFileError("repeat_share is not between 0 and 1")
    return {
        "event_type_names": tuple(names),
        "target_event": header["target"],
        "repeat_share": float(header["repeat_share"]),
    }


def _drop_null_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column for column in frame if column.count()])


def _decode_seen_only(frame: pl.DataFrame) -> pl.DataFrame:
    """Restore the columns that `_drop_null_columns` removed."""
    if any(SEEN_ONLY_SCHEMA.get(name) != dtype for name, dtype in frame.schema.items()):
        raise CorruptFileError("seen_only has an invalid column")
    return pl.concat([SEEN_ONLY_SCHEMA.to_frame(), frame], how="diagonal")


def _decode_id_map(frame: pl.DataFrame) -> IdMap:
    (external_ids,) = frame
    if not (external_ids.dtype.is_integer() or external_ids.dtype == pl.String):
        raise CorruptFileError("its ids are neither integers nor strings")
    if external_ids.has_nulls() or external_ids.n_unique() < len(external_ids):
        raise CorruptFileError("an id is missing or duplicated")
    return IdMap(external_ids)


def _decode_scale(low: float, high: float) -> Scale:
    max_float32 = float(np.finfo(np.float32).max)
    if not -max_float32 <= low <= high <= max_float32:
        raise CorruptFileError("the scale is not a range")
    return Scale(float(low), float(high))


def _encode_source(source: Source) -> dict[str, Any]:
    return {
        "name": source.name,
        "citation": source.citation,
        "simulated": source.simulated,
        "notes": list(source.notes),
        "scale_given": source.is_scale_provided,
    }


def _decode_source(fields: dict[str, Any], read_defaults: ReadDefaults | None) -> Source:
    source = Source(
        name=str(fields["name"]),
        citation=None if fields["citation"] is None else str(fields["citation"]),
        simulated=bool(fields["simulated"]),
        notes=tuple(map(str, fields["notes"])),
        is_scale_provided=bool(fields["scale_given"]),
        read_defaults=read_defaults,
    )
    if fields.keys() != _encode_source(source).keys():
        raise CorruptFileError("source has an unknown key")
    return source


def _encode_read_defaults(defaults: ReadDefaults) -> dict[str, Any]:
    return {
        "is_file": defaults.is_file,
        "separator": defaults.separator,
        "encoding": defaults.encoding,
        "date_order": defaults.date_order,
        "ignores_time": defaults.ignores_time,
        "column_count": defaults.column_count,
        "column_indices": defaults.column_indices,
        "column_names": defaults.column_names,
    }


def _decode_read_defaults(fields: dict[str, Any]) -> ReadDefaults:
    defaults = ReadDefaults(
        is_file=fields["is_file"],
        separator=fields["separator"],
        encoding=fields["encoding"],
        date_order=fields["date_order"],
        ignores_time=fields["ignores_time"],
        column_count=fields["column_count"],
        column_indices=fields["column_indices"],
        column_names=fields["column_names"],
    )
    is_valid = (
        fields.keys() == _encode_read_defaults(defaults).keys()
        and isinstance(defaults.separator, str | None)
        and isinstance(defaults.encoding, str | None)
        and defaults.date_order in (None, "dmy", "mdy")
        and isinstance(defaults.column_count, int)
        and _is_column_mapping(defaults.column_indices, int)
        and _is_column_mapping(defaults.column_names, str)
        and all(0 <= index < defaults.column_count for index in defaults.column_indices.values())
    )
    if not is_valid:
        raise CorruptFileError("read_defaults holds an invalid value")
    return defaults


def _is_column_mapping(mapping: object, value_type: type) -> bool:
    """Return whether `mapping` has both of the required roles or neither, with values of `value_type`."""
    return (
        isinstance(mapping, dict)
        and set(mapping) - _OPTIONAL_ROLES in (set(), {"user", "item"})
        and all(isinstance(value, value_type) for value in mapping.values())
    )


def _validate_side_tables(data: Interactions) -> None:
    for frame, id_map in ((data.catalogue, data.items), (data.user_features, data.users)):
        if frame is not None and frame.height != len(id_map):
            raise CorruptFileError("a table's row count differs from its id count")
    if data.catalogue is not None:
        for name, dtype in data.catalogue.schema.items():
            if _CATALOG_DTYPES.get(name, dtype) != dtype:
                raise CorruptFileError(f"the catalogue's {name} has the wrong type")
    for table, min_user_index in ((data.tags, UNKNOWN_INDEX), (data.seen_only, 0)):
        if table is not None:
            indices = {name: table[name].to_numpy() for name in ("user", "item")}
            get_validated_array(indices, "user", np.integer, (None,), (min_user_index, len(data.users) - 1))
            get_validated_array(indices, "item", np.integer, (None,), (0, len(data.items) - 1))


def _validate_sessions(data: Interactions) -> None:
    if data.session_indices is not None:
        session_count = len(data) if data.session_ids is None else len(data.session_ids)
        indices = {"session": data.session_indices}
        get_validated_array(indices, "session", np.int32, (None,), (0, session_count - 1))
