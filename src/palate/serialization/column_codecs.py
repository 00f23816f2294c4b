"""Compact encodings of one row column. Each can decode one user's rows without decoding the others.

An encoder takes the column and the row `order`, and works in batches, since saving would otherwise need more
memory than fitting.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from palate.data.id_map import BLOCK_ROW_COUNT
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import compute_indptr
from palate.utils.tensor_file import get_validated_array

_LONG_DELTA_MARKER = 255
_CHECKPOINT_INTERVAL = 256  # Rows. The sum of this many bytes fits in uint16.
_BYTE_VALUE_COUNT = 256
_NIBBLE_VALUE_COUNT = 16
_UNITS = (10**6, 10**3)  # Nanoseconds are usually whole milliseconds or microseconds.


class PackedColumn(Protocol):
    @property
    def tensor_keys(self) -> tuple[str, ...]: ...

    def decode_all(self) -> Array: ...

    def decode_range(self, start: int, stop: int) -> Array:
        """Return the rows `start:stop`."""


@dataclass(frozen=True, eq=False)
class DictionaryColumn:
    """Floats, as bytes that index a dictionary if they have at most 256 distinct values.

    Attributes:
        data: The float32 values, or bytes that index `dictionary`.
        dictionary: One value for each byte value, or shape (256, 2) if a byte holds two rows.
    """

    data: Array
    dictionary: FloatArray | None
    row_count: int

    @staticmethod
    def encode(values: FloatArray, order: Array) -> dict[str, Array]:
        dictionary = _build_dictionary(values)
        if dictionary is None:
            return {"values": values[order]}
        indices = np.empty(len(order), np.uint8)
        for batch in make_batch_slices(len(order), BLOCK_ROW_COUNT):
            indices[batch] = np.searchsorted(dictionary, values[order[batch]])
        if len(dictionary) <= _NIBBLE_VALUE_COUNT:
            padded = np.append(indices, np.uint8(0))
            indices = padded[:-1:2] * np.uint8(_NIBBLE_VALUE_COUNT) + padded[1::2]
        return {"levels": dictionary, "places": indices}

    @classmethod
    def from_tensors(
        cls, tensors: dict[str, Array], row_count: int, bounds: tuple[float, float] | None = None
    ) -> Self:
        if "values" in tensors:
            return cls(
                get_validated_array(tensors, "values", np.float32, (row_count,), bounds), None, row_count
            )
        dictionary = get_validated_array(tensors, "levels", np.float32, (None,), bounds)
        if len(dictionary) > _NIBBLE_VALUE_COUNT:
            indices = get_validated_array(tensors, "places", np.uint8, (row_count,), (0, len(dictionary) - 1))
            return cls(indices, dictionary, row_count)
        nibbles = np.stack(np.divmod(np.arange(_BYTE_VALUE_COUNT), _NIBBLE_VALUE_COUNT), axis=1)
        index_pairs = get_validated_array(tensors, "places", np.uint8, ((row_count + 1) // 2,))
        return cls(index_pairs, dictionary.take(nibbles, mode="wrap"), row_count)

    @property
    def tensor_keys(self) -> tuple[str, ...]:
        return ("values",) if self.dictionary is None else ("levels", "places")

    def decode_all(self) -> FloatArray:
        return self.decode_range(0, self.row_count)

    def decode_range(self, start: int, stop: int) -> FloatArray:
        if self.dictionary is None:
            return self.data[start:stop]
        if self.dictionary.ndim == 1:
            return self.dictionary[self.data[start:stop]]
        # One uint64 lookup fetches both float32 values of a byte.
        pair_dictionary = self.dictionary.view(np.uint64)[:, 0]
        values = pair_dictionary[self.data[start // 2 : (stop + 1) // 2]].view(np.float32)
        return values[start % 2 :][: stop - start]


@dataclass(frozen=True, eq=False)
class DeltaColumn:
    """Integers, as one byte for the difference from the previous row, and the differences beyond a byte.

    A difference to or from MISSING_TIMESTAMP may overflow, which the decoder's cumulative sum reverses.
    """

    short_deltas: Array
    long_deltas: Array
    dtype: type

    @staticmethod
    def encode(values: Array, order: Array) -> dict[str, Array]:
        short_deltas = np.empty(len(order), np.uint8)
        long_delta_batches = []
        previous_value = 0
        for batch in make_batch_slices(len(order), BLOCK_ROW_COUNT):
            batch_values = values[order[batch]].astype(np.int64, copy=False)
            deltas = np.diff(batch_values, prepend=previous_value)
            is_long = deltas.view(np.uint64) >= _LONG_DELTA_MARKER  # Includes the negative deltas.
            short_deltas[batch] = np.where(is_long, _LONG_DELTA_MARKER, deltas)
            long_deltas = deltas[is_long]
            int32_deltas = long_deltas.astype(np.int32)
            long_delta_batches.append(
                int32_deltas if np.array_equal(int32_deltas, long_deltas) else long_deltas
            )
            previous_value = batch_values[-1]
        return {"gaps": short_deltas, "long_gaps": np.concatenate(long_delta_batches)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], row_count: int, dtype: type = np.int64) -> Self:
        short_deltas = get_validated_array(tensors, "gaps", np.uint8, (row_count,))
        long_delta_count = int(np.count_nonzero(short_deltas == _LONG_DELTA_MARKER))
        long_deltas = get_validated_array(tensors, "long_gaps", np.signedinteger, (long_delta_count,))
        return cls(short_deltas, long_deltas, dtype)

    @property
    def tensor_keys(self) -> tuple[str, ...]:
        return ("gaps", "long_gaps")

    def decode_all(self) -> Array:
        return self._accumulate(self.short_deltas, self.long_deltas, 0)

    def decode_range(self, start: int, stop: int) -> Array:
        block_index, skipped_count = divmod(start, _CHECKPOINT_INTERVAL)
        long_offsets, previous_values = self._checkpoints
        short_deltas = self.short_deltas[start - skipped_count : stop]
        long_count = np.count_nonzero(short_deltas == _LONG_DELTA_MARKER)
        long_deltas = self.long_deltas[long_offsets[block_index] :][:long_count]
        return self._accumulate(short_deltas, long_deltas, previous_values[block_index])[skipped_count:]

    def _accumulate(self, short_deltas: Array, long_deltas: Array, previous_value: int) -> Array:
        deltas: Array = short_deltas.astype(self.dtype)
        deltas[short_deltas == _LONG_DELTA_MARKER] = long_deltas
        deltas[:1] += previous_value
        return deltas.cumsum(dtype=self.dtype, out=deltas)

    @cached_property
    def _checkpoints(self) -> tuple[Array, Array]:
        """Return the offset of each block's long deltas, and the value of the row before each block."""
        block_count = len(self.short_deltas) // _CHECKPOINT_INTERVAL
        blocks = self.short_deltas[: block_count * _CHECKPOINT_INTERVAL].reshape(-1, _CHECKPOINT_INTERVAL)
        long_offsets = compute_indptr((blocks == _LONG_DELTA_MARKER).sum(axis=1, dtype=np.uint16))
        long_sums = _sum_prefixes(self.long_deltas[: long_offsets[-1]], long_offsets)
        short_sums = compute_indptr(blocks.sum(axis=1, dtype=np.uint16)) - _LONG_DELTA_MARKER * long_offsets
        return long_offsets, long_sums + short_sums


@dataclass(frozen=True, eq=False)
class UnsignedColumn:
    """Non-negative int32 values, as multiples of `unit` in the smallest sufficient type."""

    multiples: Array
    unit: int

    @staticmethod
    def encode(values: IndexArray, order: Array) -> dict[str, Array]:
        unit = next((unit for unit in _UNITS if not (values % unit).any()), 1)
        multiples = (values // unit).astype(np.min_scalar_type(int(values.max()) // unit))
        return {"multiples": multiples[order], "unit": np.array(unit, np.int32)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], row_count: int, max_value: int) -> Self:
        unit = int(get_validated_array(tensors, "unit", np.int32, (), (1, max(_UNITS))))
        bounds = (0, max_value // unit)
        return cls(get_validated_array(tensors, "multiples", np.unsignedinteger, (row_count,), bounds), unit)

    @property
    def tensor_keys(self) -> tuple[str, ...]:
        return ("multiples", "unit")

    def decode_all(self) -> IndexArray:
        return self.multiples.astype(np.int32) * self.unit

    def decode_range(self, start: int, stop: int) -> IndexArray:
        return self.multiples[start:stop].astype(np.int32) * self.unit


def _build_dictionary(values: FloatArray) -> FloatArray | None:
    """Return the sorted distinct values, or None if a byte cannot index them."""
    dictionary = np.empty(0, np.float32)
    for batch in make_batch_slices(len(values), BLOCK_ROW_COUNT):
        dictionary = np.union1d(dictionary, values[batch])
        if len(dictionary) > _BYTE_VALUE_COUNT:
            return None
    return dictionary


def _sum_prefixes(values: Array, stops: Array) -> Array:
    """Return the int64 sum of `values[:stop]` for each of `stops`, which ascend from 0 to `len(values)`."""
    is_nonempty = stops[1:] > stops[:-1]
    sums = np.zeros(len(stops), np.int64)
    sums[1:][is_nonempty] = np.add.reduceat(values, stops[:-1][is_nonempty], dtype=np.int64)
    return sums.cumsum()
