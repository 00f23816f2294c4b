"""Detection of a fork after Polars has started its threads. The child has none, and would wait forever."""

import os
import re
import sys
from contextlib import suppress

from palate.exceptions import PalateError

_POLARS_THREAD_NAME = re.compile(rb"polars-\d|async-executor")

_parent_has_polars_threads = False
_is_unsafe_child = False


def register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_record_parent_state, after_in_child=_mark_child)


def check_fork_safety() -> None:
    """Raise if a call into Polars could deadlock in this process."""
    if _is_unsafe_child:
        raise PalateError(
            "This process was forked after Polars had started its threads, so Palate would deadlock. "
            'Start processes with multiprocessing.get_context("spawn"), or use threads, which can share '
            "one model. In a pre-forking server, load the model in each worker, not before the fork."
        )


def _record_parent_state() -> None:
    global _parent_has_polars_threads
    _parent_has_polars_threads = "polars" in sys.modules and _has_polars_threads()


def _mark_child() -> None:
    global _is_unsafe_child
    _is_unsafe_child = _is_unsafe_child or _parent_has_polars_threads


def _has_polars_threads() -> bool:
    from pathlib import Path  # `import palate` does not otherwise need it

    task_directory = Path("/proc/self/task")
    if not task_directory.is_dir():
        return True  # Only Linux lists native threads by name.
    for name_file in task_directory.glob("*/comm"):
        with suppress(OSError):  # The thread has exited.
            if _POLARS_THREAD_NAME.match(name_file.read_bytes()):
                return True
    return False
