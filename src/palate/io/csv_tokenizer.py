"""Typed parsing of regular blocks of delimited text with Numba. Import it only for a large file."""

from typing import Any

import numpy as np
import polars as pl

from palate.io.csv_kernels import (
    EMPTY_CELL,
    FIRST_DAY_BY_MONTH,
    find_delimiters,
    intern_cells,
    parse_integers,
    parse_iso_times,
)
from palate.io.table import ColumnTypes
from palate.utils.arrays import Array

_MAX_RETAINED_SLOT_COUNT = 2**22
_MIN_ARENA_WORD_COUNT = 2**22


class BlockTokenizer:
    """Parses the blocks of one file. Each distinct text cell is decoded and cast only once."""

    def __init__(self, separator: str, column_names: list[str], column_types: ColumnTypes) -> None:
        """`separator` is one of `csv_sniffer.SEPARATORS`."""
        self._separator = np.uint8(ord(separator[0]))
        self._stride = len(separator)  # `::` is split as two colons around an empty cell.
        self._cell_count = self._stride * (len(column_names) - 1) + 1
        self._columns = [
            (self._stride * column_names.index(name), _ColumnParser(name, dtype))
            for name, dtype in column_types.items()
        ]

    def parse_block(self, block: bytes, line_count: int) -> pl.DataFrame | None:
        """Return None unless each line has one cell per column. Any quotes must be well-formed."""
        padded_block = block + bytes(8)  # The last cell is read as a whole word.
        text = np.frombuffer(padded_block, np.uint8)
        offsets = np.empty(len(text) + 1, np.int32)
        offsets[0] = -1
        delimiter_count = find_delimiters(text, self._separator, offsets[1:])
        if delimiter_count != line_count * self._cell_count:
            return None
        previous_ends = offsets[:delimiter_count].reshape(line_count, -1)
        ends = offsets[1 : delimiter_count + 1].reshape(line_count, -1)
        if (text.take(ends[:, -1]) != ord("\n")).any():
            return None
        empty_cell_indices = range(1, self._cell_count, 2) if self._stride == 2 else ()
        if any((ends[:, index] - previous_ends[:, index] > 1).any() for index in empty_cell_indices):
            return None
        return pl.DataFrame(
            [
                parser.parse_cells(text, previous_ends[:, index] + 1, ends[:, index].copy())
                for index, parser in self._columns
            ]
        )


class _ColumnParser:
    """Parses one column. Its dictionary of text cells is a cache, which is cleared when it is full."""

    def __init__(self, name: str, dtype: Any) -> None:
        self._name = name
        self._dtype = dtype
        self._clear_dictionary(1, 0)

    def parse_cells(self, text: Array, starts: Array, ends: Array) -> pl.Series:
        """Return the cells as `ColumnTypes` describes."""
        if self._dtype not in (pl.String, pl.Float64):
            values = np.empty(len(starts), np.int64)
            if parse_integers(text, starts, ends, values):
                return self._build_integer_series(values)
            if self._dtype == pl.Datetime and parse_iso_times(text, starts, ends, FIRST_DAY_BY_MONTH, values):
                return self._build_integer_series(values).cast(pl.Datetime("ns"))
        indices = self._intern_cells(text, starts, ends)
        typed_cells = self._typed_entries[indices]
        return self._text_entries[indices] if typed_cells.has_nulls() else typed_cells

    def _build_integer_series(self, values: Array) -> pl.Series:
        series = pl.Series(self._name, values)
        return series.replace(EMPTY_CELL, None) if values.min() == EMPTY_CELL else series

    def _clear_dictionary(self, slot_count: int, word_count: int) -> None:
        self._slots = np.zeros((slot_count + 1, 2), np.uint32)
        self._arena = np.empty(word_count, np.uint64)
        self._used_count = 1
        self._text_entries = pl.Series(self._name, dtype=pl.String)
        self._typed_entries = self._cast_entries(self._text_entries.clone())

    def _reserve_capacity(self, row_count: int, byte_count: int) -> None:
        """Clear and enlarge the dictionary, unless it could hold a new entry for each row of a block."""
        slot_count = len(self._slots) - 1
        word_count = byte_count // 8 + row_count
        has_free_slots = 2 * (len(self._text_entries) + row_count) <= slot_count
        if not has_free_slots or self._used_count + word_count > len(self._arena):
            slot_count = max(min(4 * slot_count, _MAX_RETAINED_SLOT_COUNT), 2 << row_count.bit_length())
            self._clear_dictionary(slot_count, max(_MIN_ARENA_WORD_COUNT, 2 * word_count))

    def _intern_cells(self, text: Array, starts: Array, ends: Array) -> pl.Series:
        """Return the index of each cell in the dictionary."""
        self._reserve_capacity(len(starts), len(text))
        indices = np.empty(len(starts), np.uint32)
        old_count = self._used_count
        self._used_count = intern_cells(text, starts, ends, self._slots, self._arena, old_count, indices)
        if self._used_count > old_count:
            entries = _decode_entries(self._arena[old_count : self._used_count])
            self._text_entries.append(entries)
            self._typed_entries = self._typed_entries.append(self._cast_entries(entries)).rechunk()
        return pl.Series(indices)

    def _cast_entries(self, entries: pl.Series) -> pl.Series:
        """Return `entries` in the requested type, with null for a cell that the caller must see as text."""
        if self._dtype == pl.Float64:
            numbers = entries.cast(pl.Float64, strict=False)
            return numbers.set(~numbers.is_finite(), None)
        if isinstance(self._dtype, pl.Categorical):
            is_blank_or_header = entries.str.contains(rf"^(?:\s*|{pl.escape_regex(self._name)})$")
            plain_entries = entries.set(is_blank_or_header, None) if is_blank_or_header.any() else entries
            return plain_entries.cast(self._dtype)
        return entries


def _decode_entries(words: Array) -> pl.Series:
    """Return the cells in a part of the arena, without their quotes. An empty cell is null."""
    lines = words.tobytes().translate(None, b"\0").decode()
    cells = pl.Series(lines[:-1].split("\n"), dtype=pl.String)
    if "\n\n" in f"\n{lines}":
        cells = cells.replace("", None)
    if '"' not in lines:
        return cells
    return cells.str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"', literal=True)
