"""A shard: consecutive blocks of users and of items, in one process. A threaded fit has a single shard."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from palate.gibbs.backend import SideSummary
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.cpu.block import Block, BlockInput, SideTables
from palate.gibbs.cpu.summation import PartialSum, merge_partial_sums
from palate.gibbs.cpu.time_effects import BIN_TABLE_WIDTH, TOTAL_EFFECT
from palate.utils.arrays import Array, allocate_aligned, make_read_only
from palate.utils.parallel import ThreadPool

type TableName = Literal["packed_factors", "packed_embedding", "bins", "total_effects"]


class Operation(NamedTuple):
    """A method of `Block`, with its arguments."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]


class Shard:
    """`first_blocks` has, per side, the index of the first of `inputs` among all of that side's blocks."""

    def __init__(
        self,
        inputs: list[list[BlockInput]],
        first_blocks: list[int],
        summaries: list[SideSummary],
        config: SamplerConfig,
        pool: ThreadPool,
    ) -> None:
        self._first_blocks = first_blocks
        self._pool = pool
        self._tables = [
            SideTables(
                packed_factors=allocate_aligned((summary.row_count + 1, config.width), np.uint16),
                packed_embedding=allocate_aligned((summary.row_count, config.embedding_size), np.uint16),
                bins=np.zeros((summary.bin_count, BIN_TABLE_WIDTH), np.uint16),
            )
            for summary in summaries
        ]

        def create_blocks(side: int) -> list[Block]:
            return pool.map(
                lambda data: Block(side, freeze_arrays(data), summaries[side], config, self._tables),
                inputs[side],
            )

        self._blocks = [create_blocks(side) for side in (USERS, ITEMS)]
        # Longest rows first, so that a block with one very long row does not start last.
        self._task_orders = [
            np.argsort(
                [-data.ratings.indptr[-1] / len(data.ratings.indptr) for data in blocks], kind="stable"
            ).tolist()
            for blocks in inputs
        ]

    def map_blocks(self, side: int, operations: list[Operation]) -> list[Any]:
        """Apply `operations` to each block of `side`, and return the last one's results in block order."""
        blocks = self._blocks[side]
        results = [None] * len(blocks)

        def run_operations(index: int) -> None:
            for method, arguments in operations:
                results[index] = method(blocks[index], *arguments)

        self._pool.map(run_operations, self._task_orders[side])
        return results

    def sum_blocks(self, side: int, operations: list[Operation]) -> list[PartialSum]:
        """Like `map_blocks`, for results that are tuples of arrays."""
        results = enumerate(self.map_blocks(side, operations), self._first_blocks[side])
        return merge_partial_sums(PartialSum(index, 1, arrays) for index, arrays in results)

    def set_state(self, tensors: dict[str, Array]) -> None:
        for side in (USERS, ITEMS):
            self.map_blocks(side, [Operation(Block.set_state, (tensors,))])

    def release_embedding_tables(self) -> None:
        empty = np.zeros((0, 0), np.uint16)
        self._tables[:] = [tables._replace(packed_embedding=empty) for tables in self._tables]

    def get_table(self, side: int, name: TableName) -> Array:
        tables = self._tables[side]
        return tables.bins[:, TOTAL_EFFECT] if name == "total_effects" else getattr(tables, name)


def get_table_slice(inputs: list[BlockInput], name: TableName) -> slice:
    """Return the part of a table that the consecutive blocks `inputs` write."""
    if not inputs:
        return slice(0)
    first, last = inputs[0], inputs[-1]
    if name in ("packed_factors", "packed_embedding"):
        return slice(first.ratings.rows.start, last.ratings.rows.stop)
    if first.time_design is None or last.time_design is None:
        return slice(0)
    return slice(first.time_design.first_bin, last.time_design.first_bin + len(last.time_design.bin_rows))


def freeze_arrays(value: Any) -> Any:
    """Make the arrays in nested tuples read-only, as Ray does, so that Numba compiles one signature."""
    if isinstance(value, np.ndarray):
        return make_read_only(value)
    if isinstance(value, tuple):
        make_tuple = getattr(type(value), "_make", tuple)
        return make_tuple(map(freeze_arrays, value))
    return value
