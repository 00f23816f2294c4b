"""Numba kernels that tokenize a block of delimited text and parse its cells.

`text` is the block as uint8. A cell is `text[starts[row] : ends[row]]`, and a delimiter follows it.
"""

from typing import Any

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray
from palate.utils.jit import kernel

EMPTY_CELL = MISSING_TIMESTAMP
_NEWLINE, _QUOTE, _SPACE, _PLUS, _MINUS, _PERIOD, _COLON, _ZERO = b'\n" +-.:0'
_LETTER_C, _LETTER_T, _LETTER_U, _LETTER_Z = b"CTUZ"
_MAX_INTEGER_DIGITS = 19
_MIN_YEAR = 1678  # The range of int64 nanoseconds.
_MAX_YEAR = 2261
_INVALID_NUMBER = 10_000  # Outside the range of every date component.
_FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15
_MONTH_STARTS = np.arange(f"{_MIN_YEAR}-01", f"{_MAX_YEAR + 1}-02", dtype="datetime64[M]")
FIRST_DAY_BY_MONTH = _MONTH_STARTS.astype("datetime64[D]").astype(np.int64)


@kernel
def find_delimiters(text: Array, separator: np.uint8, offsets: IndexArray) -> int:
    """Write the offset of each newline and unquoted separator to `offsets`, and return their count."""
    count = np.uint64(0)
    is_unquoted = True
    for word_start in range(0, len(text), 64):
        word = text[word_start : word_start + 64]
        candidates = np.uint64(0)  # One bit per byte. This loop vectorizes.
        for index in range(len(word)):
            is_candidate = (word[index] == separator) | (word[index] == _NEWLINE) | (word[index] == _QUOTE)
            candidates |= np.uint64(is_candidate) << np.uint64(index)
        while candidates:
            bit_index: int = trailing_zeros(candidates)  # type: ignore[call-arg]
            candidates &= candidates - np.uint64(1)
            is_unquoted ^= word[bit_index] == _QUOTE
            offsets[count] = word_start + np.int64(bit_index)  # Overwritten unless it is a delimiter.
            count += np.uint64((word[bit_index] == _NEWLINE) | (is_unquoted & (word[bit_index] == separator)))
    return int(count)


@kernel
def parse_integers(text: Array, starts: Array, ends: Array, values: Array) -> bool:
    """Fill `values`. Return False unless each cell is empty or an unsigned int64 with no leading zero."""
    for row in range(len(values)):
        start = starts[row]
        length = ends[row] - start
        if length > _MAX_INTEGER_DIGITS or (length > 1 and text[start] == _ZERO):
            return False
        value = 0
        for offset in range(start, ends[row]):
            digit = np.int64(text[np.uint64(offset)]) - _ZERO
            if not 0 <= digit <= 9:
                return False
            value = 10 * value + digit  # type: ignore[assignment]
        if value < 0:  # An overflow.
            return False
        values[row] = value if length else EMPTY_CELL
    return True


@kernel
def _parse_two_digits(text: Array, offset: int) -> int:
    tens = np.int64(text[np.uint64(offset)]) - _ZERO
    units = np.int64(text[np.uint64(offset + 1)]) - _ZERO
    return int(10 * tens + units) if 0 <= tens <= 9 and 0 <= units <= 9 else _INVALID_NUMBER


@kernel
def parse_iso_times(
    text: Array, starts: Array, ends: Array, first_day_by_month: Array, values: Array
) -> bool:
    """Fill `values` with Unix nanoseconds. Return False unless each cell is empty or in ISO 8601.

    The formats are `2020-04-03` and `2020-04-03T18:30:00`, the latter with an optional fraction and zone.
    """
    for row in range(len(values)):
        start = starts[row]
        end = ends[row]
        if start == end:
            values[row] = EMPTY_CELL
            continue
        if end - start < 10 or text[start + 4] != _MINUS or text[start + 7] != _MINUS:
            return False
        year = 100 * _parse_two_digits(text, start) + _parse_two_digits(text, start + 2)
        month = _parse_two_digits(text, start + 5)
        if not (_MIN_YEAR <= year <= _MAX_YEAR and 1 <= month <= 12):
            return False
        month_index = 12 * (year - _MIN_YEAR) + month - 1
        day = first_day_by_month[month_index] + _parse_two_digits(text, start + 8) - 1
        if not first_day_by_month[month_index] <= day < first_day_by_month[month_index + 1]:
            return False
        if end - start == 10:
            values[row] = day * 86_400 * 10**9
            continue

        if end - start < 19 or (text[start + 10] != _LETTER_T and text[start + 10] != _SPACE):
            return False
        hour = _parse_two_digits(text, start + 11)
        minute = _parse_two_digits(text, start + 14)
        second = _parse_two_digits(text, start + 17)
        if text[start + 13] != _COLON or text[start + 16] != _COLON or hour > 23 or max(minute, second) > 59:
            return False
        offset = start + 19
        nanoseconds = 0
        if offset + 1 < end and text[offset] == _PERIOD and _ZERO <= text[offset + 1] <= _ZERO + 9:
            offset += 1
            digit_value = 10**8
            while offset < end and _ZERO <= text[offset] <= _ZERO + 9:
                nanoseconds += digit_value * (text[offset] - _ZERO)
                digit_value //= 10
                offset += 1
        if offset < end:
            zone_minutes = _parse_zone(text, offset, end - offset)
            if zone_minutes == _INVALID_NUMBER:
                return False
            minute -= zone_minutes
        values[row] = (day * 86_400 + hour * 3600 + minute * 60 + second) * 10**9 + nanoseconds
    return True


@kernel
def _parse_zone(text: Array, start: int, length: int) -> int:
    """Return the minutes east of UTC for `Z`, ` UTC`, `+02`, `+0200` or `+02:00`, or _INVALID_NUMBER."""
    first_byte = text[start]
    if length == 1 and first_byte == _LETTER_Z:
        return 0
    if length == 4 and first_byte == _SPACE:
        is_utc = (
            text[start + 1] == _LETTER_U and text[start + 2] == _LETTER_T and text[start + 3] == _LETTER_C
        )
        return 0 if is_utc else _INVALID_NUMBER
    has_offset_length = length == 3 or length == 5 or (length == 6 and text[start + 3] == _COLON)
    if not has_offset_length or (first_byte != _PLUS and first_byte != _MINUS):
        return _INVALID_NUMBER
    hours = _parse_two_digits(text, start + 1)
    minutes = 0 if length == 3 else _parse_two_digits(text, start + length - 2)
    if hours > 19 or minutes > 59:
        return _INVALID_NUMBER
    return 60 * hours + minutes if first_byte == _PLUS else -60 * hours - minutes


def _define_word_load(typing_context: Any, text: Any, offset: Any) -> Any:
    """Define a load of the 8 bytes of `text` at the unaligned `offset`, as a little-endian uint64."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        word_type = context.get_value_type(types.uint64)
        return builder.load(builder.bitcast(address, word_type.as_pointer()), align=1)

    return types.uint64(text, types.intp), generate_code


_load_word: Any = intrinsic(_define_word_load)


@kernel
def intern_cells(
    text: Array, starts: Array, ends: Array, slots: Array, arena: Array, used_count: int, indices: Array
) -> int:
    """Fill `indices` with each cell's index in a dictionary, and return the new `used_count` of `arena`.

    Args:
        text: Padded, so that a word can be read at any cell.
        slots: A hash table with linear probing, shape (2**n + 1, 2). A slot holds an entry's offset in
            `arena`, or 0 if it is free, and the entry's index. The last slot holds the entry count.
        arena: From offset 1, the words of each distinct cell, in order of index. A cell's last word is
            padded with NUL and ends with a newline, neither of which occurs in a cell.
    """
    slot_mask = np.uint64(len(slots) - 2)
    for row in range(len(indices)):
        start = starts[row]
        full_count = (ends[row] - start) >> 3
        tail_mask = (np.uint64(1) << np.uint64(8 * ((ends[row] - start) & 7))) - np.uint64(1)
        last_word = _load_word(text, start + 8 * full_count) & tail_mask | np.uint64(_NEWLINE << 56)
        digest = last_word * np.uint64(_FIBONACCI_MULTIPLIER)
        for index in range(full_count):
            digest ^= _load_word(text, start + 8 * index) + (digest >> np.uint64(32))
            digest *= np.uint64(_FIBONACCI_MULTIPLIER)
        digest = (digest ^ digest >> np.uint64(32)) * np.uint64(_FIBONACCI_MULTIPLIER)
        slot = digest >> np.uint64(32) & slot_mask
        while slots[slot, 0]:
            entry_start = slots[slot, 0]
            is_equal = arena[entry_start + full_count] == last_word
            for index in range(full_count):
                is_equal &= arena[entry_start + index] == _load_word(text, start + 8 * index)
            if is_equal:
                break
            slot = (slot + np.uint64(1)) & slot_mask
        if not slots[slot, 0]:
            slots[slot, 0] = used_count
            slots[slot, 1] = slots[-1, 1]
            slots[-1, 1] += 1
            for index in range(full_count):
                arena[used_count + index] = _load_word(text, start + 8 * index)
            arena[used_count + full_count] = last_word
            used_count += full_count + 1
        indices[row] = slots[slot, 1]
    return used_count
