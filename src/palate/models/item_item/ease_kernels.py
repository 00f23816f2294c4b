"""The EASE term of `ItemItemModel.compute_scores`, for many users at once.

One user's weight rows total a megabyte, and reading them from memory took most of a list's time.
So the weights are cut into column tiles, and each tile serves a group of users while it is in the cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from palate.models.item_item.model import MAX_ROWS_PER_INT16_SUM, ItemItemModel
from palate.utils.arrays import Array, IndexArray, allocate_aligned
from palate.utils.jit import kernel
from palate.utils.parallel import make_batch_slices
from palate.utils.simd import LANES, broadcast, prefetch

USER_GROUP_SIZE = 1400  # Each group reads all weights from memory once.
_TILE_WIDTH = 8 * LANES  # A tile's sums fill four registers, and its weights fit the L2 cache.
_WORDS_PER_CACHE_LINE = 32


class TiledEASEWeights:
    def __init__(self, item_item: ItemItemModel) -> None:
        self._ease = item_item.ease
        self._head_positions = item_item.head_positions
        weights = self._ease.weights
        column_slices = make_batch_slices(len(self._ease.item_indices), _TILE_WIDTH)
        self._tiles = allocate_aligned((len(column_slices), len(weights), _TILE_WIDTH // 2), np.int16)
        for tile, columns in zip(self._tiles, column_slices, strict=True):
            padded = np.zeros((len(weights), _TILE_WIDTH), np.int16)
            padded[:, : columns.stop - columns.start] = weights[:, columns]
            low, high = np.hsplit(padded, 2)
            tile[:] = 256 * high + (low + 128)  # Two weights per word. The low one is made unsigned.

    def compute_sums(self, item_indices: IndexArray, history_lengths: Array) -> Array:
        """Return the weight sums of concatenated histories, shape (user_count, padded_head_size)."""
        user_count = len(history_lengths)
        sums = allocate_aligned((user_count, len(self._tiles) * _TILE_WIDTH), np.int32)
        item_pairs = self._ease.item_pairs
        positions = self._head_positions.take(item_indices)
        weight_rows = np.empty(len(positions) + user_count * item_pairs.shape[1] + 1, np.int32)
        indptr = np.zeros(user_count + 1, np.int64)
        markers = np.zeros(len(self._ease.item_indices) + 1, np.int32)
        _find_weight_rows(positions, history_lengths, item_pairs.copy(), markers, indptr, weight_rows)
        _sum_weight_rows(self._tiles, indptr, weight_rows, self._ease.quantization_step, sums)
        return sums


@kernel
def _find_weight_rows(
    positions: IndexArray,
    history_lengths: Array,
    item_pairs: Array,
    markers: Array,
    indptr: Array,
    weight_rows: IndexArray,
) -> None:
    """List each user's head items, then their active item pairs. The last marker absorbs UNKNOWN_INDEX."""
    offset = count = 0
    for user in range(len(history_lengths)):
        for position in positions[offset : offset + history_lengths[user]]:
            markers[position] = user + 1
            weight_rows[np.uint64(count)] = position
            count += position >= 0
        offset += history_lengths[user]
        for pair in range(item_pairs.shape[1]):
            first = np.uint32(item_pairs[0, pair])
            second = np.uint32(item_pairs[1, pair])
            weight_rows[np.uint64(count)] = len(markers) - 1 + pair
            count += (markers[first] == user + 1) & (markers[second] == user + 1)
        indptr[user + 1] = count


@kernel
def _sum_weight_rows(
    tiles: Array, indptr: Array, weight_rows: IndexArray, quantization_step: int, sums: Array
) -> None:
    for tile in range(len(tiles)):
        # Sequential prefetching is much faster than loading rows on demand.
        for offset in range(0, tiles[tile].size, _WORDS_PER_CACHE_LINE):
            prefetch(tiles[tile], offset)
        for user in range(len(indptr) - 1):
            output = sums[user, tile * _TILE_WIDTH :]
            for column in range(_TILE_WIDTH):
                output[column] = 0
            for start in range(indptr[user], indptr[user + 1], MAX_ROWS_PER_INT16_SUM):
                rows = weight_rows[start : min(start + MAX_ROWS_PER_INT16_SUM, indptr[user + 1])]
                _accumulate_tile(tiles[tile], rows, quantization_step, output)  # type: ignore[call-arg]


@intrinsic
def _accumulate_tile(_: Any, tile: Any, rows: Any, quantization_step: Any, output: Any) -> Any:
    """output[:_TILE_WIDTH] += quantization_step * tile[rows].sum(0), summed in 16-bit registers.

    Widening bytes is slow. So whole words and their high bytes are summed; the difference is the low bytes.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int16_vector = ir.VectorType(ir.IntType(16), _TILE_WIDTH // 2)
        int32_vector = ir.VectorType(ir.IntType(32), _TILE_WIDTH // 2)
        tile_array, row_array, output_array = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 1, 3)
        )
        row_count = broadcast(
            builder, builder.trunc(row_array.nitems, int16_vector.element), int16_vector.count
        )
        steps = broadcast(builder, builder.trunc(arguments[2], int32_vector.element), int32_vector.count)
        word_sums = cgutils.alloca_once_value(builder, ir.Constant(int16_vector, None))
        high_sums = cgutils.alloca_once_value(builder, ir.Constant(int16_vector, None))
        tile_pointer = builder.bitcast(tile_array.data, int16_vector.as_pointer())
        byte_shift = ir.Constant(int16_vector, 8)
        with cgutils.for_range(builder, row_array.nitems) as loop:
            row = builder.load(builder.gep(row_array.data, [loop.index]))
            words = builder.load(builder.gep(tile_pointer, [row]), align=2)
            builder.store(builder.add(builder.load(word_sums), words), word_sums)
            builder.store(builder.add(builder.load(high_sums), builder.ashr(words, byte_shift)), high_sums)
        high = builder.load(high_sums)
        unsigned_offsets = builder.mul(row_count, ir.Constant(int16_vector, 128))
        unsigned_low = builder.sub(builder.load(word_sums), builder.shl(high, byte_shift))
        low = builder.sub(unsigned_low, unsigned_offsets)
        output_pointer = builder.bitcast(output_array.data, int32_vector.as_pointer())
        for half, half_sums in enumerate((low, high)):
            target = builder.gep(output_pointer, [int32_vector.element(half)])
            scaled_sums = builder.mul(builder.sext(half_sums, int32_vector), steps)
            builder.store(builder.add(builder.load(target, align=4), scaled_sums), target, align=4)

    return types.void(tile, rows, types.int64, output), generate_code
