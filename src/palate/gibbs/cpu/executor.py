"""The interface that runs operations on the blocks of all shards, and its implementation on threads."""

from typing import Any, Protocol

from palate.gibbs.backend import SideSummary
from palate.gibbs.config import SamplerConfig
from palate.gibbs.cpu.block import BlockInput
from palate.gibbs.cpu.shard import Operation, Shard, TableName
from palate.gibbs.cpu.summation import PartialSum
from palate.utils.arrays import Array
from palate.utils.parallel import ThreadPool


class ShardExecutor(Protocol):
    """Calls the `Shard` method of the same name on every shard, and concatenates the results."""

    def create_shards(self, summaries: list[SideSummary], config: SamplerConfig) -> None: ...

    def map_blocks(self, side: int, operations: list[Operation]) -> list[Any]: ...

    def sum_blocks(self, side: int, operations: list[Operation]) -> list[PartialSum]: ...

    def set_state(self, tensors: dict[str, Array]) -> None: ...

    def release_embedding_tables(self) -> None: ...

    def exchange_tables(self, side: int, names: list[TableName]) -> None:
        """Copy each shard's part of the tables to the other shards (an all-gather)."""


class ThreadExecutor:
    def __init__(self, inputs: list[list[BlockInput]], pool: ThreadPool) -> None:
        self._inputs = inputs
        self._pool = pool

    def create_shards(self, summaries: list[SideSummary], config: SamplerConfig) -> None:
        self._shard = Shard(self._inputs, [0, 0], summaries, config, self._pool)

    def map_blocks(self, side: int, operations: list[Operation]) -> list[Any]:
        return self._shard.map_blocks(side, operations)

    def sum_blocks(self, side: int, operations: list[Operation]) -> list[PartialSum]:
        return self._shard.sum_blocks(side, operations)

    def set_state(self, tensors: dict[str, Array]) -> None:
        self._shard.set_state(tensors)

    def release_embedding_tables(self) -> None:
        self._shard.release_embedding_tables()

    def exchange_tables(self, side: int, names: list[TableName]) -> None:
        """The only shard has all parts already."""
