"""One side's ratings in CSR format, partitioned into row blocks of similar cost."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from palate.utils.arrays import Array, FloatArray, IndexArray, make_read_only
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.simd import LANES, LOOKAHEAD

TAIL_PADDING = LANES + LOOKAHEAD  # Entries past a row's end that a gather may read.
ROW_COST = 48  # The fixed cost of sampling a row, in ratings.
# Standardized ratings are quantized, so that rescaling the input changes none of their bits.
_STEPS_PER_STD = 4096
_BLOCK_COUNT = 32  # Unless the blocks' costs would be outside _BLOCK_COST_RANGE.
_BLOCK_COST_RANGE = (80_000, 1_000_000)
_MIN_SORT_BATCH_COUNT = 4
_MIN_SORT_BATCH_SIZE = 1 << 16


class RatingBlock(NamedTuple):
    """Consecutive rows of a CSR matrix. `indices` and `values` extend TAIL_PADDING past the last row."""

    first_row: int
    indptr: Array
    indices: IndexArray  # The other side's row or, with timestamps, its time bin.
    values: FloatArray  # Standardized ratings.

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.indptr) - 1)

    @property
    def cost(self) -> int:
        return int(self.indptr[-1]) + ROW_COST * (len(self.indptr) - 1)


def build_rating_blocks(
    rows: IndexArray,
    columns: IndexArray,
    ratings: FloatArray,
    rating_mean: float,
    rating_std: float,
    pool: ThreadPool,
) -> list[RatingBlock]:
    """Standardize `ratings` and sort them stably by row."""
    blocks = sort_into_blocks(rows, columns, ratings, pool)
    pool.map(lambda block: standardize_values(block.values[:-TAIL_PADDING], rating_mean, rating_std), blocks)
    return blocks


def sort_into_blocks(
    rows: IndexArray, columns: IndexArray, values: FloatArray, pool: ThreadPool
) -> list[RatingBlock]:
    """Run a parallel counting sort by row. Empty `columns` stand for each entry's position in `rows`."""
    rows, columns, values = map(make_read_only, (rows, columns, values))
    row_count = int(rows.max()) + 1
    # The sort is stable, so its result does not depend on the batches. Each has a histogram of the rows.
    batch_size = max(
        len(rows) // max(pool.thread_count, _MIN_SORT_BATCH_COUNT) + 1, 4 * row_count, _MIN_SORT_BATCH_SIZE
    )
    batches = make_batch_slices(len(rows), batch_size)
    cursors = np.zeros((len(batches), row_count), np.uint32)
    pool.map(lambda index: _count_rows(rows[batches[index]], cursors[index]), range(len(batches)))
    indptr = np.zeros(row_count + 1, np.int64)
    _convert_counts_to_offsets(cursors, indptr)
    sorted_columns = np.zeros(len(rows) + TAIL_PADDING, np.int32)
    sorted_values = np.zeros(len(rows) + TAIL_PADDING, np.float32)

    def scatter_batch(index: int) -> None:
        start, stop = batches[index].start, batches[index].stop
        _scatter_entries(rows, columns, values, start, stop, cursors[index], sorted_columns, sorted_values)

    pool.map(scatter_batch, range(len(batches)))
    blocks = []
    for start_row, stop_row in pairwise(_choose_block_boundaries(indptr)):
        entries = slice(indptr[start_row], indptr[stop_row] + TAIL_PADDING)
        block_indptr = indptr[start_row : stop_row + 1] - entries.start
        blocks.append(RatingBlock(start_row, block_indptr, sorted_columns[entries], sorted_values[entries]))
    return blocks


def _choose_block_boundaries(indptr: Array) -> list[int]:
    """They depend only on the data, so that sums over blocks are the same at any thread count."""
    cumulative_cost = indptr + ROW_COST * np.arange(len(indptr))
    total_cost = cumulative_cost[-1]
    target_cost = np.clip(total_cost / _BLOCK_COUNT, *_BLOCK_COST_RANGE)
    block_count = 1 if total_cost <= target_cost else 2 * int(np.ceil(total_cost / target_cost / 2))
    return np.unique(np.searchsorted(cumulative_cost, np.linspace(0, total_cost, block_count + 1))).tolist()


@kernel
def standardize_values(values: FloatArray, rating_mean: float, rating_std: float) -> None:
    steps_per_unit = _STEPS_PER_STD / rating_std
    for index in range(values.size):
        values[index] = np.rint((values[index] - rating_mean) * steps_per_unit) / _STEPS_PER_STD


@kernel
def _count_rows(rows: IndexArray, counts: Array) -> None:
    for row in rows:
        counts[np.uint32(row)] += 1


@kernel
def _convert_counts_to_offsets(counts: Array, indptr: Array) -> None:
    """Replace each (batch, row) count by the offset of its first entry, and fill the rows' `indptr`."""
    batch_count, row_count = counts.shape
    offset = 0
    for row in range(row_count):
        for batch in range(batch_count):
            count = counts[batch, row]
            counts[batch, row] = offset
            offset += count
        indptr[row + 1] = offset


@kernel
def _scatter_entries(
    rows: IndexArray,
    columns: IndexArray,
    values: FloatArray,
    start: int,
    stop: int,
    cursors: Array,
    sorted_columns: IndexArray,
    sorted_values: FloatArray,
) -> None:
    for index in range(start, stop):
        source = np.uint64(index)
        row = np.uint32(rows[source])
        destination = cursors[row]
        cursors[row] = destination + 1
        sorted_columns[destination] = columns[source] if columns.size else index
        sorted_values[destination] = values[source]
