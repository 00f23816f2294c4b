"""A worker thread for fits that overlap with the caller's."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from importlib import import_module
from typing import Any, Self

# Their modules import each other, so two threads that import them at once may find one half initialized.
_PRELOADED_MODULES = ("numba", "scipy.linalg", "scipy.sparse")


class BackgroundWorker:
    """Runs jobs in order. Leaving the `with` block, as on Ctrl-C, stops any that are unfinished."""

    def __enter__(self) -> Self:
        for name in _PRELOADED_MODULES:
            import_module(name)
        self._futures: list[Future[Any]] = []
        self._executor = ThreadPoolExecutor(1)
        self._thread_id = self._executor.submit(threading.get_ident).result()
        return self

    def submit[Result](self, job: Callable[[], Result]) -> Future[Result]:
        # The context holds the reporter and the option formatter.
        future = self._executor.submit(copy_context().run, job)
        self._futures.append(future)
        return future

    def __exit__(self, *exception_info: object) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        if any(future.running() for future in self._futures):
            # Signals reach only the main thread. This raises in the worker as Ctrl-C would, even in the JIT.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread_id), ctypes.py_object(KeyboardInterrupt)
            )
        self._executor.shutdown()
