"""A `ShardExecutor` on Ray actors. Each owns one shard, and exchanges tables through the object store."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any

import numpy as np

from palate.gibbs.backend import SideSummary
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.cpu.block import BlockInput, format_state_prefix
from palate.gibbs.cpu.shard import Operation, Shard, TableName, get_table_slice
from palate.gibbs.cpu.summation import PartialSum
from palate.utils.arrays import Array
from palate.utils.parallel import count_usable_cores, open_thread_pool
from palate.utils.ray_connection import connect_to_ray
from palate.utils.ray_workers import WorkerGroup, WorkerLostError, open_worker_group

type TablePart = tuple[int, TableName, slice, Array]  # The side, the table, the part's rows and their values.


class ShardActor:
    def __init__(self, thread_count: int) -> None:
        self._resources = ExitStack()  # Open until the process ends.
        self._pool = self._resources.enter_context(open_thread_pool(thread_count))
        self._inputs: list[list[BlockInput]] = []
        self._shard: Shard | None = None

    def check_ready(self) -> None:
        """Returns once the actor runs."""

    def create_shard(
        self,
        references: list[list[Any]],
        first_blocks: list[int],
        summaries: list[SideSummary],
        config: SamplerConfig,
    ) -> None:
        import ray

        self._shard = None
        self._inputs = [ray.get(side_references) for side_references in references]
        self._shard = Shard(self._inputs, first_blocks, summaries, config, self._pool)

    def export_tables(self, side: int, names: list[TableName]) -> list[TablePart]:
        parts = []
        for name in names:
            rows = get_table_slice(self._inputs[side], name)
            parts.append(
                (side, name, rows, np.ascontiguousarray(self._get_shard().get_table(side, name)[rows]))
            )
        return parts

    def call_shard(self, method_name: str, arguments: tuple[Any, ...], *exports: list[TablePart]) -> Any:
        """Copy the other actors' `exports` into the shard's tables, and then call one of its methods."""
        shard = self._get_shard()
        for side, name, rows, values in chain.from_iterable(exports):
            shard.get_table(side, name)[rows] = values
        if method_name != "set_state":  # Its arrays are large, and reach no kernel.
            arguments = deepcopy(
                arguments
            )  # Ray's arrays are read-only, for which Numba would compile again.
        return getattr(shard, method_name)(*arguments)

    def _get_shard(self) -> Shard:
        if self._shard is None:
            raise WorkerLostError("The worker was restarted.")
        return self._shard


class RayExecutor:
    def __init__(self, ray: Any, group: WorkerGroup, inputs: list[list[BlockInput]]) -> None:
        self._ray = ray
        self._group = group
        # The object store keeps the inputs for restarts, and spills them to disk if it is full.
        self._input_references = [[ray.put(data) for data in blocks] for blocks in inputs]
        self._block_costs = [np.array([data.ratings.cost for data in blocks]) for blocks in inputs]
        self._first_rows = [[data.ratings.first_row for data in blocks] for blocks in inputs]
        self._block_slices: list[list[slice]] = []  # Per worker and side.
        self._export_references: list[list[Any]] = []  # Per pending exchange and worker.

    def create_shards(self, summaries: list[SideSummary], config: SamplerConfig) -> None:
        self._export_references = []
        self._group.ensure_ready()
        workers = self._group.workers
        thread_counts = [worker.thread_count for worker in workers]
        slices_by_side = [_split_blocks(costs, thread_counts) for costs in self._block_costs]
        self._block_slices = [list(slices) for slices in zip(*slices_by_side, strict=True)]
        results = []
        for worker, slices in zip(workers, self._block_slices, strict=True):
            references = [self._input_references[side][slices[side]] for side in (USERS, ITEMS)]
            first_blocks = [blocks.start for blocks in slices]
            results.append(worker.actor.create_shard.remote(references, first_blocks, summaries, config))
        self._group.get_results(results)

    def map_blocks(self, side: int, operations: list[Operation]) -> list[Any]:
        return list(chain.from_iterable(self._call_all_shards("map_blocks", side, operations)))

    def sum_blocks(self, side: int, operations: list[Operation]) -> list[PartialSum]:
        return list(chain.from_iterable(self._call_all_shards("sum_blocks", side, operations)))

    def set_state(self, tensors: dict[str, Array]) -> None:
        arguments = []
        for slices in self._block_slices:
            prefixes = tuple(
                format_state_prefix(side, first_row) + "."
                for side in (USERS, ITEMS)
                for first_row in self._first_rows[side][slices[side]]
            )
            arguments.append(({key: array for key, array in tensors.items() if key.startswith(prefixes)},))
        self._call_shards("set_state", arguments)

    def release_embedding_tables(self) -> None:
        self._call_all_shards("release_embedding_tables")

    def exchange_tables(self, side: int, names: list[TableName]) -> None:
        """The driver passes only references, with the next call, and never fetches the parts."""
        if len(self._group.workers) > 1:
            exports = [worker.actor.export_tables.remote(side, names) for worker in self._group.workers]
            self._export_references.append(exports)

    def _call_all_shards(self, method_name: str, *arguments: Any) -> list[Any]:
        return self._call_shards(method_name, [arguments] * len(self._group.workers))

    def _call_shards(self, method_name: str, arguments_by_worker: list[tuple[Any, ...]]) -> list[Any]:
        results = []
        for index, worker in enumerate(self._group.workers):
            exports = [
                reference
                for references in self._export_references
                for source, reference in enumerate(references)
                if source != index
            ]
            results.append(worker.actor.call_shard.remote(method_name, arguments_by_worker[index], *exports))
        self._export_references = []
        return self._group.get_results(results)


@contextmanager
def open_ray_executor(
    inputs: list[list[BlockInput]], address: str, max_cpu_count: int | None
) -> Iterator[RayExecutor]:
    """Use the cluster's free CPUs, up to `max_cpu_count`."""
    with (
        connect_to_ray(address, max_cpu_count or count_usable_cores()) as ray,
        open_worker_group(ray, ShardActor, max_cpu_count, max(map(len, inputs))) as group,
    ):
        executor = RayExecutor(ray, group, inputs)
        del inputs
        yield executor


def _split_blocks(costs: Array, thread_counts: list[int]) -> list[slice]:
    """Return runs of blocks whose costs are in proportion to `thread_counts`. Some may be empty."""
    targets = np.cumsum([0, *thread_counts]) / sum(thread_counts) * costs.sum()
    boundaries = np.searchsorted(np.cumsum(costs) - costs / 2, targets)
    return [slice(start, stop) for start, stop in pairwise(boundaries.tolist())]
