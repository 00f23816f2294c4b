"""An ordered map over Ray workers that each build an expensive function, such as a model's, once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from palate.utils.parallel import count_usable_cores
from palate.utils.ray_connection import connect_to_ray
from palate.utils.ray_workers import WorkerGroup, WorkerLostError, open_worker_group

_PENDING_TASKS_PER_WORKER = 2


class MapActor:
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._function: Callable[[Any], Any] | None = None

    def check_ready(self) -> None:
        """Returns once the actor runs."""

    def run_task(self, factory_references: list[Any], task: Any) -> Any:
        """Ray does not fetch a reference inside a list, so only the first task after a start pays for it."""
        if self._function is None:
            import ray

            self._function = ray.get(factory_references[0])(self._thread_count)
        return self._function(task)


def map_on_cluster[Task, Result](
    create_function: Callable[[int], Callable[[Task], Result]],
    tasks: Sequence[Task],
    address: str,
    max_cpu_count: int | None,
) -> Iterator[Result]:
    """Yield the result of each task, in order. The tasks of a lost worker or node are run again.

    Args:
        create_function: Is pickled, and called once in each worker with that worker's thread count.
    """
    with (
        connect_to_ray(address, max_cpu_count or count_usable_cores()) as ray,
        open_worker_group(ray, MapActor, max_cpu_count, len(tasks)) as group,
    ):
        factory_reference = ray.put(create_function)
        completed_count = 0
        while completed_count < len(tasks):
            try:
                group.ensure_ready()
                for result in _iter_results(group, factory_reference, tasks[completed_count:]):
                    completed_count += 1
                    yield result
            except WorkerLostError:
                continue


def _iter_results(group: WorkerGroup, factory_reference: Any, tasks: Sequence[Any]) -> Iterator[Any]:
    pending: deque[Any] = deque()
    for index, task in enumerate(tasks):
        worker = group.workers[index % len(group.workers)]
        pending.append(worker.actor.run_task.remote([factory_reference], task))
        if len(pending) == _PENDING_TASKS_PER_WORKER * len(group.workers):
            yield from group.get_results([pending.popleft()])
    while pending:
        yield from group.get_results([pending.popleft()])
