"""Encode a column of external ids as dense indices, a block at a time."""

import numpy as np
import polars as pl

from palate.data.id_map import IdMap, find_unique_in_order, remap_in_place, try_cast_ids_to_integer
from palate.io.array_buffer import ArrayBuffer
from palate.io.cell_parsing import align_ids, parse_text_ids, read_typed_ids
from palate.io.table import Table
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray

_CATEGORY_KEY_OFFSET = 2**22
_DTYPES_UNSUPPORTED_BY_NUMPY = (pl.Int128, pl.UInt128)


class IdEncoder:
    """Collects an int32 key per row, and converts the keys to indices in order of first appearance.

    An integer id below _CATEGORY_KEY_OFFSET is its own key. The key of any other id is that offset plus the
    id's category number in `dtype`.
    """

    def __init__(self, role: str, known_ids: IdMap | None = None) -> None:
        self._role = role
        self._known_ids = known_ids
        self._key_buffer = ArrayBuffer(np.int32)
        self.dtype = pl.Categorical(pl.Categories.random())
        self._category_owner = pl.Series(dtype=self.dtype)  # Polars frees unreferenced categories.
        self._input_dtypes: set[pl.DataType | None] = set()  # None for ids from a text file.

    def add_column(self, table: Table, column: str) -> IndexArray:
        """Append the ids in `column`, and return their keys."""
        ids = read_typed_ids(table, column) if table.is_typed else table.frame[column]
        if ids.null_count() < len(ids):
            self._input_dtypes.add(ids.dtype if table.is_typed else None)
        keys = _try_use_ids_as_keys(ids)
        if keys is None:
            categories = ids if ids.dtype == self.dtype else ids.cast(pl.String).cast(self.dtype)
            keys = _convert_to_keys(categories.to_physical().to_numpy() + _CATEGORY_KEY_OFFSET)
        self._key_buffer.append(keys)
        return keys

    def build_indices(self, source_name: str) -> tuple[IdMap, IndexArray]:
        """Return the distinct ids and each row's index, which is UNKNOWN_INDEX where the id is missing."""
        keys = self._key_buffer.get_array()
        key_count = int(keys.max(initial=0)) + 2  # The last entry is for UNKNOWN_INDEX.
        distinct_keys = find_unique_in_order(keys, key_count)
        distinct_keys = distinct_keys[distinct_keys != UNKNOWN_INDEX]
        ids = self._restore_dtype(self._decode_keys(distinct_keys), source_name)
        ids = align_ids(ids, self._known_ids)
        id_map = IdMap(ids.drop_nulls().unique(maintain_order=True))
        index_by_key = np.full(key_count, UNKNOWN_INDEX, np.int32)
        is_one_to_one = len(id_map) == len(distinct_keys)
        index_by_key[distinct_keys] = np.arange(len(id_map)) if is_one_to_one else id_map.encode(ids)
        return id_map, remap_in_place(keys, index_by_key)

    def restore_integer_ids(self, id_map: IdMap) -> IdMap:
        """Cast ids back to integers if only a skipped row, such as the footer `Total`, made them text."""
        if None not in self._input_dtypes:
            return id_map
        integer_ids = try_cast_ids_to_integer(id_map.external_ids)
        return id_map if integer_ids is None else IdMap(align_ids(integer_ids, self._known_ids))

    def _decode_keys(self, keys: IndexArray) -> pl.Series:
        ids = pl.Series(self._role, keys, pl.Int64)
        is_category = keys >= _CATEGORY_KEY_OFFSET
        if not is_category.any():
            return ids
        text_ids = self.dtype.categories.to_series().gather(keys[is_category] - _CATEGORY_KEY_OFFSET)
        return ids.cast(pl.String).scatter(np.flatnonzero(is_category), text_ids)

    def _restore_dtype(self, ids: pl.Series, source_name: str) -> pl.Series:
        typed_dtypes = [dtype for dtype in self._input_dtypes if dtype is not None]
        if not typed_dtypes or None in self._input_dtypes:
            return parse_text_ids(ids, source_name, self._known_ids)
        return ids.cast(typed_dtypes[0] if len(typed_dtypes) == 1 else pl.String)


def _try_use_ids_as_keys(ids: pl.Series) -> IndexArray | None:
    """Return `ids` as int32 if all are integers from 0 to below _CATEGORY_KEY_OFFSET."""
    if not ids.dtype.is_integer() or ids.dtype in _DTYPES_UNSUPPORTED_BY_NUMPY:
        return None
    numbers = ids.to_numpy()  # NaN for a missing id.
    if np.fmin.reduce(numbers, initial=0) < 0 or np.fmax.reduce(numbers, initial=0) >= _CATEGORY_KEY_OFFSET:
        return None
    return _convert_to_keys(numbers)


def _convert_to_keys(numbers: Array) -> IndexArray:
    """Polars gives floats, with NaN, for integers that have nulls."""
    return np.nan_to_num(numbers, copy=numbers.dtype.kind == "f", nan=UNKNOWN_INDEX).astype(np.int32)
