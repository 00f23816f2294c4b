"""The mapping between external ids and dense int32 indices."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray
from palate.utils.parallel import make_batch_slices

BLOCK_ROW_COUNT = 1 << 18  # The temporaries of this many rows fit in the CPU cache.
# A dict has the lowest latency for a few ids, but is slow to build for a large map.
_MAX_DICT_QUERY_COUNT = 4096
_MAX_DICT_SIZE = 1 << 18


@dataclass(frozen=True, eq=False)
class IdMap:
    """Distinct external ids, in their original dtype. The index of an id is its position."""

    external_ids: pl.Series

    def __len__(self) -> int:
        return len(self.external_ids)

    @cached_property
    def _text_ids(self) -> pl.Series:
        return cast_ids_to_string(self.external_ids)

    @cached_property
    def _index_by_text_id(self) -> dict[str, int]:
        return dict(zip(self._text_ids.to_list(), range(len(self)), strict=True))

    def encode(self, ids: pl.Series) -> IndexArray:
        """Return each id's index or UNKNOWN_INDEX. Ids match as text: `1` is `"1"`, and `007` is not `7`."""
        known_ids = self.external_ids
        ids = normalize_ids(ids)
        if len(ids) <= _MAX_DICT_QUERY_COUNT and len(self) <= _MAX_DICT_SIZE:
            texts = (None if external_id is None else str(external_id) for external_id in ids.to_list())
            return np.array(
                [
                    UNKNOWN_INDEX if text is None else self._index_by_text_id.get(text, UNKNOWN_INDEX)
                    for text in texts
                ],
                np.int32,
            )
        if ids.dtype != known_ids.dtype:
            integer_ids = try_cast_ids_to_integer(ids) if known_ids.dtype.is_integer() else None
            known_integer_ids = None if integer_ids is None else try_cast_ids_to_integer(known_ids)
            if integer_ids is None or known_integer_ids is None:
                ids = cast_ids_to_string(ids)
                known_ids = self._text_ids
            else:
                ids = integer_ids
                known_ids = known_integer_ids
        if len(ids) == 1:  # A scan is faster than building a hash table.
            found_index = None if ids.has_nulls() else (known_ids == ids).arg_true().first()
            return np.array([UNKNOWN_INDEX if found_index is None else found_index], np.int32)
        indices = pl.Series(np.arange(len(known_ids), dtype=np.int32))
        encoded = ids.replace_strict(known_ids, indices, default=UNKNOWN_INDEX, return_dtype=pl.Int32)
        return encoded.to_numpy(writable=True)

    def get_index(self, external_id: object) -> int:
        if type(external_id) in (int, str) and len(self) <= _MAX_DICT_SIZE:
            return self._index_by_text_id.get(str(external_id), UNKNOWN_INDEX)
        return int(
            self.encode(pl.Series([str(external_id) if isinstance(external_id, int) else external_id]))[0]
        )

    def decode(self, indices: IndexArray) -> pl.Series:
        return self.external_ids.gather(indices)

    def extend(self, ids: pl.Series) -> IdMap:
        """Return this map with the unknown `ids` appended. If the dtypes conflict, all ids become text."""
        ids = normalize_ids(ids).drop_nulls()
        new_ids = ids.filter(self.encode(ids) == UNKNOWN_INDEX).unique(maintain_order=True)
        if new_ids.is_empty():
            return self
        cast_ids = (
            new_ids.cast(self.external_ids.dtype, strict=False)
            if self.external_ids.dtype.is_integer()
            else new_ids
        )
        if cast_ids.dtype == self.external_ids.dtype and cast_ids_to_string(cast_ids).equals(
            cast_ids_to_string(new_ids)
        ):
            return IdMap(pl.concat([self.external_ids, cast_ids.alias(self.external_ids.name)], rechunk=True))
        return IdMap(
            pl.concat(
                [self._text_ids, cast_ids_to_string(new_ids).alias(self.external_ids.name)], rechunk=True
            )
        )


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Keep integers and text. Cast whole floats and decimals to integers, and other types to text."""
    dtype = ids.dtype
    if dtype.is_integer() or dtype == pl.String:
        return ids
    if dtype.is_nested():
        raise DataFormatError(f"The column {ids.name!r} holds lists. An id must be one number or one text.")
    if dtype == pl.Object:
        return pl.Series(
            ids.name, [None if external_id is None else str(external_id) for external_id in ids], pl.String
        )
    if dtype == pl.Binary:
        uuid_pattern = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"
        return ids.bin.encode("hex").str.replace(uuid_pattern, "$1-$2-$3-$4-$5")
    if dtype.is_float():
        ids = ids.fill_nan(None)
    if dtype.is_numeric():
        integer_ids = ids.cast(pl.Int64, strict=False)
        if integer_ids.cast(dtype).equals(ids):
            return integer_ids
    return ids.cast(pl.String)


def cast_ids_to_string(ids: pl.Series) -> pl.Series:
    return normalize_ids(ids).cast(pl.String)


def try_cast_ids_to_integer(ids: pl.Series) -> pl.Series | None:
    """Return `ids` as Int64, or None if that would change the text of any id."""
    integer_ids = ids.cast(pl.Int64, strict=False)
    if ids.dtype.is_integer():
        return integer_ids if integer_ids.null_count() == ids.null_count() else None
    return integer_ids if integer_ids.cast(pl.String).equals(ids) else None


def find_unique_in_order(indices: IndexArray, index_count: int) -> IndexArray:
    """Return the distinct `indices`, in order of first appearance."""
    is_unseen = np.ones(index_count, bool)
    batches = [np.empty(0, np.int32)]
    for batch in make_batch_slices(len(indices), BLOCK_ROW_COUNT):
        unseen_indices = indices[batch][is_unseen.take(indices[batch])]
        batches.append(pl.Series(unseen_indices).unique(maintain_order=True).to_numpy())
        is_unseen[batches[-1]] = False
    return np.concatenate(batches)


def renumber_by_first_appearance(indices: IndexArray, index_count: int) -> IndexArray:
    """Renumber `indices` in place, and return the old index of each new one. Unused indices come last."""
    used_indices = find_unique_in_order(indices, index_count)
    is_unused = np.ones(index_count, bool)
    is_unused[used_indices] = False
    order = np.concatenate([used_indices, np.flatnonzero(is_unused).astype(np.int32)])
    remap_in_place(indices, invert_permutation(order, index_count))
    return order


def gather_columns(columns: Iterable[pl.Series], indices: IndexArray) -> list[pl.Series]:
    """Return the rows at `indices` of each column. `gather` or frame indexing would wake Polars' threads."""
    rows = pl.Series(indices.astype(np.uint32))
    return [column[rows] for column in columns]


def invert_permutation(order: IndexArray, index_count: int) -> IndexArray:
    """Return the position of each index in `order`, or UNKNOWN_INDEX, with shape (index_count + 1,).

    The extra last entry maps UNKNOWN_INDEX to itself.
    """
    positions = np.full(index_count + 1, UNKNOWN_INDEX, np.int32)
    positions[order] = np.arange(len(order), dtype=np.int32)
    return positions


def remap_in_place(indices: IndexArray, new_index_by_old: IndexArray) -> IndexArray:
    """Overwrite `indices` with `new_index_by_old[indices]`, and return it."""
    for batch in make_batch_slices(len(indices), BLOCK_ROW_COUNT):
        indices[batch] = new_index_by_old.take(indices[batch])
    return indices
