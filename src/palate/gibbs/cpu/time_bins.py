"""Time bins of each row's ratings. Time effects are sampled from per-bin sums, not from single ratings."""

from typing import NamedTuple

import numpy as np

from palate.gibbs.cpu.partition import TAIL_PADDING, RatingBlock, sort_into_blocks, standardize_values
from palate.utils.arrays import Array, FloatArray, IndexArray, make_read_only
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool
from palate.utils.simd import prefetch

_PREFETCH_DISTANCE = 32  # Ratings.
_RADIX_BITS = 8
_MAX_INSERTION_SORT_LENGTH = 32


class TimeBins(NamedTuple):
    """The distinct (row, period) pairs of one block, sorted by row and then by time."""

    first_bin: int  # Among the side's bins.
    indptr: IndexArray  # Offsets into the block's ratings.
    rows: IndexArray  # Relative to the block.
    start_minutes: IndexArray


class BinnedSide(NamedTuple):
    """`blocks` are incomplete until `link_binned_blocks`: their indices are positions in the input."""

    bin_width: int  # Minutes.
    bin_counts_by_width: dict[int, int]
    blocks: list[RatingBlock]
    bins: list[TimeBins]


def assign_time_bins(
    rows: IndexArray, minutes: IndexArray, bin_widths: tuple[int, ...], max_bin_count: int, pool: ThreadPool
) -> tuple[BinnedSide, IndexArray]:
    """Sort the ratings by row and time. Return their bins, and each rating's bin index.

    The width is the first of `bin_widths` that gives at most `max_bin_count` bins, or else the last.
    Each of `bin_widths` divides the next.
    """
    base_width = bin_widths[0]
    multiples = np.array(bin_widths) // base_width
    blocks = sort_into_blocks(rows, np.zeros(0, np.int32), minutes.view(np.float32), pool)

    def sort_block(block: RatingBlock) -> Array:
        periods = block.values[:-TAIL_PADDING].view(np.int32)
        periods //= base_width
        source, target = np.empty((2, np.diff(block.indptr).max()), np.uint64)
        cursors = np.empty(1 << _RADIX_BITS, np.uint32)
        _sort_rows_by_key(block.indptr, periods, block.indices, source, target, cursors)
        counts, period_ends = np.zeros((2, len(multiples)), np.int64)
        _count_bins(block.indptr, periods, multiples, period_ends, counts)
        return counts

    block_bin_counts = np.array(pool.map(sort_block, blocks))
    bin_counts = block_bin_counts.sum(0)
    width_index = min(int(np.count_nonzero(bin_counts > max_bin_count)), len(bin_widths) - 1)
    first_bins = np.cumsum(block_bin_counts[:, width_index]) - block_bin_counts[:, width_index]
    bin_indices = np.empty(len(rows), np.int32)

    def build_bins(index: int) -> TimeBins:
        block = blocks[index]
        bin_count = block_bin_counts[index, width_index]
        arrays = (np.empty(size, np.int32) for size in (bin_count + 1, bin_count, bin_count))
        bins = TimeBins(int(first_bins[index]), *arrays)
        periods = block.values[:-TAIL_PADDING].view(np.int32)
        periods //= int(multiples[width_index])
        _fill_bins(block.indptr, periods, block.indices, bin_widths[width_index], bins, bin_indices)
        return bins

    bins = pool.map(build_bins, range(len(blocks)))
    counts_by_width = dict(zip(bin_widths, bin_counts.tolist(), strict=True))
    return BinnedSide(bin_widths[width_index], counts_by_width, blocks, bins), bin_indices


def link_binned_blocks(
    side: BinnedSide,
    other_bin_indices: IndexArray,
    ratings: FloatArray,
    rating_mean: float,
    rating_std: float,
    pool: ThreadPool,
) -> None:
    """Set the indices of `side.blocks` to the other side's bins, and the values to standardized `ratings`."""
    ratings = make_read_only(ratings)

    def link_block(block: RatingBlock) -> None:
        values = block.values[:-TAIL_PADDING]
        _gather_entries(other_bin_indices, ratings, block.indices[:-TAIL_PADDING], values)
        standardize_values(values, rating_mean, rating_std)

    pool.map(link_block, side.blocks)


@kernel
def _sort_rows_by_key(
    indptr: Array, keys: IndexArray, payload: IndexArray, source: Array, target: Array, cursors: Array
) -> None:
    """Sort each row stably by its nonnegative `keys`, with a radix sort over the row's range of keys.

    The last three arrays are scratch. A record has its key in the high half, and its payload in the low half.
    """
    digit_mask = np.uint64(cursors.size - 1)
    half = np.uint64(32)
    for row in range(indptr.size - 1):
        start = indptr[row]
        length = indptr[row + 1] - start
        if length < 2:
            continue
        min_key = max_key = keys[start]
        for j in range(length):
            min_key = min(min_key, keys[np.uint64(start + j)])
            max_key = max(max_key, keys[np.uint64(start + j)])
        for j in range(length):
            entry = np.uint64(start + j)
            source[j] = np.uint64(keys[entry] - min_key) << half | np.uint64(payload[entry])
        if length <= _MAX_INSERTION_SORT_LENGTH:  # The payload ascends, so it breaks ties stably.
            for j in range(1, length):
                record = source[j]
                position = j
                while position and source[position - 1] > record:
                    source[position] = source[position - 1]
                    position -= 1
                source[position] = record
        else:
            sorted_bits = 0
            while (max_key - min_key) >> sorted_bits:
                shift = np.uint64(32 + sorted_bits)
                cursors[:] = 0
                for j in range(length):
                    cursors[source[j] >> shift & digit_mask] += 1
                offset = 0
                for digit in range(cursors.size):
                    count = cursors[digit]
                    cursors[digit] = offset
                    offset += count
                for j in range(length):
                    record_digit = source[j] >> shift & digit_mask
                    target[cursors[record_digit]] = source[j]
                    cursors[record_digit] += 1
                source, target = target, source
                sorted_bits += _RADIX_BITS
        for j in range(length):
            keys[np.uint64(start + j)] = np.int32(source[j] >> half) + min_key
            payload[np.uint64(start + j)] = np.int32(source[j])


@kernel
def _count_bins(indptr: Array, periods: IndexArray, multiples: Array, ends: Array, counts: Array) -> None:
    """Add the number of distinct (row, period // multiple) pairs to `counts`, for the nested `multiples`."""
    for row in range(indptr.size - 1):
        ends[:] = 0
        for index in range(indptr[row], indptr[row + 1]):
            period = periods[np.uint64(index)]
            level = 0
            while level < multiples.size and period >= ends[level]:
                ends[level] = (np.uint32(period) // np.uint32(multiples[level]) + 1) * multiples[level]
                counts[level] += 1
                level += 1


@kernel
def _fill_bins(
    indptr: Array,
    periods: IndexArray,
    positions: IndexArray,
    bin_width: int,
    bins: TimeBins,
    bin_indices: IndexArray,
) -> None:
    first_bin, bin_indptr, bin_rows, start_minutes = bins
    bin_index = -1
    for row in range(indptr.size - 1):
        previous_period = -1
        for index in range(indptr[row], indptr[row + 1]):
            prefetch(bin_indices, positions[np.uint64(min(index + _PREFETCH_DISTANCE, periods.size - 1))])
            period = periods[np.uint64(index)]
            if period != previous_period:
                previous_period = period
                bin_index += 1
                bin_indptr[bin_index] = index
                bin_rows[bin_index] = row
                start_minutes[bin_index] = period * bin_width
            bin_indices[np.uint32(positions[np.uint64(index)])] = first_bin + bin_index
    bin_indptr[bin_index + 1] = periods.size


@kernel
def _gather_entries(
    other_bin_indices: IndexArray, ratings: FloatArray, positions: IndexArray, values: FloatArray
) -> None:
    """Replace `positions` by the other side's bins, and fill `values`."""
    for index in range(positions.size):
        upcoming = positions[np.uint64(min(index + _PREFETCH_DISTANCE, positions.size - 1))]
        prefetch(other_bin_indices, upcoming)
        prefetch(ratings, upcoming)
        position = np.uint32(positions[index])
        values[index] = ratings[position]
        positions[index] = other_bin_indices[position]
