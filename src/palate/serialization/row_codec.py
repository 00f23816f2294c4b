"""Encode the rows of a log in `sequence_order`. A rating with its time takes about four bytes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from palate.data.id_map import BLOCK_ROW_COUNT
from palate.data.interactions import NANOSECONDS_PER_SECOND, Interactions
from palate.exceptions import ModelFileError
from palate.serialization.column_codecs import DeltaColumn, DictionaryColumn, PackedColumn, UnsignedColumn
from palate.utils.arrays import MISSING_TIMESTAMP, Array
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import compute_indptr
from palate.utils.tensor_file import CorruptFileError, get_validated_array

_MAX_UINT32 = 2**32 - 1
_MAX_ABSOLUTE_TIMESTAMP = 10**12 - 1  # Far beyond the years 1 to 9999 that the readers accept.
_POSITIVE_BOUNDS = (float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max))

# The optional columns, by their name in the file: the field of `Interactions`, the prefix of their tensor
# keys, and the encoder. Never change a name or a prefix.
_COLUMN_LAYOUTS: dict[str, tuple[str, str, Callable[[Array, Array], dict[str, Array]]]] = {
    "rating": ("values", "", DictionaryColumn.encode),
    "time": ("timestamps", "", DeltaColumn.encode),
    "nanoseconds": ("nanoseconds", "nanoseconds.", UnsignedColumn.encode),
    "position": ("positions", "position.", DeltaColumn.encode),
    "session": ("session_indices", "session.", DeltaColumn.encode),
    "event": ("event_types", "event.", UnsignedColumn.encode),
    "weight": ("weights", "weight.", DictionaryColumn.encode),
}


@dataclass(frozen=True, eq=False)
class PackedRows:
    """Validated rows in their stored form.

    Attributes:
        user_indptr: The offset of each user's rows, shape (user_count + 1,).
        item_indices: In the smallest sufficient unsigned type.
        columns: The optional columns that exist, by their field of `Interactions`.
    """

    user_indptr: Array
    item_indices: Array
    columns: dict[str, PackedColumn]

    @classmethod
    def from_tensors(
        cls,
        tensors: dict[str, Array],
        column_names: Sequence[str],
        user_count: int,
        item_count: int,
        event_type_count: int,
    ) -> Self:
        item_indices = get_validated_array(tensors, "item", np.unsignedinteger, (None,), (0, item_count - 1))
        user_indptr = compute_indptr(get_validated_array(tensors, "counts", np.uint32, (user_count,)))
        if len(item_indices) == 0 or len(item_indices) != user_indptr[-1]:
            raise CorruptFileError("the counts do not match the rows")
        columns = {}
        for name in column_names:
            field_name, prefix, _ = _COLUMN_LAYOUTS[name]
            section = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
            columns[field_name] = _read_column(name, section, len(item_indices), event_type_count)
        return cls(user_indptr, item_indices, columns)

    def iter_tensor_keys(self) -> Iterator[str]:
        yield from ("counts", "item")
        for field_name, prefix, _ in _COLUMN_LAYOUTS.values():
            if field_name in self.columns:
                yield from (prefix + key for key in self.columns[field_name].tensor_keys)

    def decode_column(self, field_name: str) -> Array | None:
        """Return one of ROW_COLUMNS, or None if the rows lack it."""
        if field_name == "user_indices":
            user_counts = np.diff(self.user_indptr)
            return np.repeat(np.arange(len(user_counts), dtype=np.int32), user_counts)
        if field_name == "item_indices":
            return self.item_indices.astype(np.int32)
        if field_name not in self.columns:
            return None
        column = self.columns[field_name].decode_all()
        if field_name == "timestamps":
            _check_timestamps(column)
        return column

    def decode_user(self, user_index: int, field_names: Sequence[str]) -> list[Array | None]:
        """Return one user's item indices, followed by each of `field_names`, or None where it is absent."""
        start, stop = self.user_indptr[user_index : user_index + 2].tolist()
        columns = map(self.columns.get, field_names)
        decoded = (None if column is None else column.decode_range(start, stop) for column in columns)
        return [self.item_indices[start:stop].astype(np.int32), *decoded]


def encode_rows(data: Interactions) -> tuple[list[str], dict[str, Array]]:
    """Return the names of the optional columns that `data` has, and all tensors of its rows."""
    order = _sort_in_batches(data) if _can_sort_in_batches(data) else data.sequence_order
    item_indices = np.empty(len(data), np.min_scalar_type(len(data.items) - 1))
    for batch in make_batch_slices(len(data), BLOCK_ROW_COUNT):
        item_indices[batch] = data.item_indices[order[batch]]
    tensors: dict[str, Array] = {"counts": data.user_counts.astype(np.uint32), "item": item_indices}
    column_names = []
    for name, (field_name, prefix, encode_column) in _COLUMN_LAYOUTS.items():
        values = getattr(data, field_name)
        if values is not None:
            column_names.append(name)
            tensors |= {prefix + key: tensor for key, tensor in encode_column(values, order).items()}
    return column_names, tensors


def _read_column(name: str, tensors: dict[str, Array], row_count: int, event_type_count: int) -> PackedColumn:
    match name:
        case "rating":
            return DictionaryColumn.from_tensors(tensors, row_count)
        case "weight":
            return DictionaryColumn.from_tensors(tensors, row_count, _POSITIVE_BOUNDS)
        case "nanoseconds":
            return UnsignedColumn.from_tensors(tensors, row_count, NANOSECONDS_PER_SECOND - 1)
        case "event":
            return UnsignedColumn.from_tensors(tensors, row_count, event_type_count - 1)
        case "session":
            return DeltaColumn.from_tensors(tensors, row_count, np.int32)
        case _:
            return DeltaColumn.from_tensors(tensors, row_count)


def _check_timestamps(timestamps: Array) -> None:
    """Loading decodes no column, so the range is checked on first use."""
    earliest = timestamps.min()
    if earliest == MISSING_TIMESTAMP:
        earliest = timestamps.min(where=timestamps != MISSING_TIMESTAMP, initial=0)
    if earliest < -_MAX_ABSOLUTE_TIMESTAMP or timestamps.max() > _MAX_ABSOLUTE_TIMESTAMP:
        raise ModelFileError("The model file is damaged: a time is out of range. Fit the model again.")


def _can_sort_in_batches(data: Interactions) -> bool:
    """Return whether `sequence_order` is yet to be computed, and depends on one 32-bit key at most."""
    if "sequence_order" in vars(data) or data.nanoseconds is not None or data.positions is not None:
        return False
    return data.timestamps is None or bool(0 <= data.timestamps.min() <= data.timestamps.max() <= _MAX_UINT32)


def _sort_in_batches(data: Interactions) -> Array:
    """Return `sequence_order` with less time and memory, by sorting batches of whole users on one key."""
    # A key holds the user index in its high 32 bits, and the row index in its low 32 bits.
    keys = np.arange(len(data), dtype=np.int64)
    for batch in make_batch_slices(len(data), BLOCK_ROW_COUNT):
        keys[batch] += np.left_shift(data.user_indices[batch], 32, dtype=np.int64)
    keys.sort()
    user_stops = np.cumsum(data.user_counts)
    batch_stops = user_stops[np.searchsorted(user_stops, np.arange(1, len(data), BLOCK_ROW_COUNT))]
    for start, stop in pairwise(np.union1d(batch_stops, [0, len(data)])):
        rows = keys[start:stop] & _MAX_UINT32
        if data.timestamps is not None:
            rows = rows[np.argsort(keys[start:stop] - rows + data.timestamps[rows], kind="stable")]
        keys[start:stop] = rows
    return keys
