"""A group of Ray actors that is repaired when an actor or its node is lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any, NamedTuple

from palate.exceptions import PalateError
from palate.utils.progress import log_info

# Each worker receives its own copy of the shared tables, so a large node runs few workers with many threads.
_MAX_WORKERS_PER_NODE = 2
_MAX_RESTARTS = 10
_START_TIMEOUT_SECONDS = 45
_FREE_CPU_TIMEOUT_SECONDS = 3  # Ray reports the CPUs of a killed actor as free after a delay.


class ClusterError(PalateError):
    """The cluster cannot run the work."""


class WorkerLostError(PalateError):
    """A worker's state was lost. The work can be repeated after `WorkerGroup.ensure_ready`."""


class Worker(NamedTuple):
    actor: Any
    thread_count: int


class WorkerGroup:
    """Runs actors of `actor_class`, which takes a thread count and has a method `check_ready`."""

    def __init__(self, ray: Any, actor_class: type, max_cpu_count: int | None, max_worker_count: int) -> None:
        self._ray = ray
        self._actor_class = ray.remote(max_restarts=_MAX_RESTARTS)(actor_class)
        self._max_cpu_count = max_cpu_count
        self._max_worker_count = max_worker_count
        self._loss_count = 0
        self.workers: list[Worker] = []

    def ensure_ready(self) -> None:
        """Wait for Ray to restart any killed actor. If a node is lost, start new actors on the others."""
        if self.workers:
            try:
                self._wait_until_ready()
                return
            except WorkerLostError:
                self.stop_workers()
        self._start_workers()
        self._wait_until_ready()

    def get_results(self, references: list[Any], timeout: float | None = None) -> list[Any]:
        """Raises WorkerLostError if an actor or a node is lost. Ray's health checks detect a silent node."""
        errors = self._ray.exceptions
        lost_errors = (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
            WorkerLostError,
        )
        try:
            return self._ray.get(references, timeout=timeout)
        except lost_errors as error:
            self._loss_count += 1
            if self._loss_count > _MAX_RESTARTS:
                message = f"Ray workers were lost {self._loss_count} times. Check the nodes' free memory."
                raise ClusterError(message) from error
            raise WorkerLostError("A Ray worker or its node was lost.") from error
        except errors.GetTimeoutError as error:
            message = f"A Ray worker did not start within {timeout} s. Check the nodes with `ray status`."
            raise ClusterError(message) from error
        except errors.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            message = f"The cluster failed: {cause} Every node needs the same Python, Ray and Palate."
            raise ClusterError(message) from error

    def stop_workers(self) -> None:
        for worker in self.workers:
            self._ray.kill(worker.actor)
        self.workers = []

    def _wait_until_ready(self) -> None:
        references = [
            worker.actor.check_ready.options(max_task_retries=-1).remote() for worker in self.workers
        ]
        self.get_results(references, _START_TIMEOUT_SECONDS)

    def _start_workers(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node_id, thread_count in self._plan_workers():
            # An actor that could move would wait forever for a free CPU after the loss of its node.
            strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
            options = self._actor_class.options(num_cpus=thread_count, scheduling_strategy=strategy)
            self.workers.append(Worker(options.remote(thread_count), thread_count))
        log_info(f"Ray workers: {len(self.workers)}.")

    def _plan_workers(self) -> list[tuple[str, int]]:
        """Return each worker's node id and thread count. CPUs are taken from the nodes in turn."""
        free_cpu_counts = self._wait_for_free_cpus()
        slots = sorted(
            (index, node_id) for node_id, count in free_cpu_counts.items() for index in range(count)
        )
        thread_counts: dict[tuple[str, int], int] = {}
        for index, node_id in slots[: self._max_cpu_count]:
            worker = node_id, index % _MAX_WORKERS_PER_NODE
            thread_counts[worker] = thread_counts.get(worker, 0) + 1
        return [(node_id, count) for (node_id, _), count in thread_counts.items()][: self._max_worker_count]

    def _wait_for_free_cpus(self) -> dict[str, int]:
        """Return the number of unreserved CPUs by node id."""
        from ray._private.state import available_resources_per_node  # A DeveloperAPI.

        deadline = monotonic() + _FREE_CPU_TIMEOUT_SECONDS
        while True:
            resources = available_resources_per_node()
            nodes = [node for node in self._ray.nodes() if node["Alive"]]
            counts = {node["NodeID"]: int(resources.get(node["NodeID"], {}).get("CPU", 0)) for node in nodes}
            is_idle = sum(counts.values()) >= sum(int(node["Resources"].get("CPU", 0)) for node in nodes)
            if is_idle or monotonic() > deadline:
                break
            sleep(0.2)
        if not any(counts.values()):
            raise ClusterError(
                "The cluster has no free CPU. Add a node, or wait for its jobs.", parameter="cluster"
            )
        return counts


@contextmanager
def open_worker_group(
    ray: Any, actor_class: type, max_cpu_count: int | None, max_worker_count: int
) -> Iterator[WorkerGroup]:
    """The actors start with the first call of `ensure_ready`."""
    group = WorkerGroup(ray, actor_class, max_cpu_count, max_worker_count)
    try:
        yield group
    finally:
        group.stop_workers()
