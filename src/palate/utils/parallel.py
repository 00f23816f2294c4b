"""A thread pool for kernels and NumPy calls, which release the GIL."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, lru_cache

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from palate.utils.cgroups import read_cpu_quotas
from palate.utils.forking import check_fork_safety


class ThreadPool:
    def __init__(self, executor: ThreadPoolExecutor, thread_count: int) -> None:
        self._executor = executor
        self.thread_count = thread_count

    def map[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
        """Return results in the order of `tasks`, so that their sum does not depend on the thread count.

        The calling thread runs tasks too, so a task may call `map`. The first failed task's error is raised.
        """
        tasks = list(tasks)
        if self.thread_count == 1 or len(tasks) <= 1:
            return [function(task) for task in tasks]
        pending_tasks = deque(enumerate(tasks))
        results: dict[int, Result] = {}
        errors: dict[int, BaseException] = {}

        def run_pending_tasks() -> None:
            while True:
                try:
                    index, task = pending_tasks.popleft()
                except IndexError:
                    return
                try:
                    results[index] = function(task)
                except BaseException as error:
                    errors[index] = error
                    pending_tasks.clear()

        # One future per thread, as one per task would cost as much as a short task does.
        # The context holds the reporter and the option formatter.
        helper_count = min(self.thread_count, len(tasks)) - 1
        futures = [self._executor.submit(copy_context().run, run_pending_tasks) for _ in range(helper_count)]
        try:
            run_pending_tasks()
        finally:
            pending_tasks.clear()
            wait([future for future in futures if not future.cancel()])
        if errors:
            raise errors[min(errors)]
        return [results.pop(index) for index in range(len(tasks))]


def count_usable_cores() -> int:
    return min([os.process_cpu_count() or 1, *_get_cpu_quotas()])


_get_cpu_quotas = cache(read_cpu_quotas)


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> list[LibController]:
    """The scan takes milliseconds, so it is repeated only after an import, which may load SciPy's BLAS."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_thread_count(library: LibController, thread_count: int) -> None:
    """threadpoolctl ignores all threads but the one that controls OpenBLAS, so control is not kept."""
    if library.num_threads == thread_count:
        return
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()


class _BlasThreadLimit:
    """A reference-counted limit of one BLAS thread. The setting is process-wide, and blocks may overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_thread_counts: dict[str, tuple[LibController, int]] = {}

    def __enter__(self) -> None:
        with self._lock:
            for library in _find_blas_libraries(len(sys.modules)):
                if library.filepath not in self._original_thread_counts:
                    self._original_thread_counts[library.filepath] = (library, library.num_threads)
                _set_thread_count(library, 1)
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                for library, thread_count in self._original_thread_counts.values():
                    _set_thread_count(library, thread_count)
                self._original_thread_counts.clear()


single_threaded_blas = _BlasThreadLimit()


@contextmanager
def open_thread_pool(thread_count: int | None = None) -> Iterator[ThreadPool]:
    """Yield a pool, and limit BLAS to one thread: its threading would change the rounding of products."""
    check_fork_safety()
    thread_count = thread_count or count_usable_cores()
    executor = ThreadPoolExecutor(thread_count)
    try:
        with single_threaded_blas:
            yield ThreadPool(executor, thread_count)
    finally:
        executor.shutdown(cancel_futures=True)


def make_batch_slices(length: int, batch_size: int) -> list[slice]:
    """Split `range(length)` into slices of at most `batch_size` elements."""
    return [slice(start, min(start + batch_size, length)) for start in range(0, length, batch_size)]
