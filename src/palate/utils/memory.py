"""Rejection of an operation that cannot fit in memory, before the operating system kills the process."""

import sys
from contextlib import suppress

from palate.exceptions import PalateError
from palate.utils.cgroups import read_available_memory

_MAX_UNCHECKED_BYTES = 200e6


def require_memory(required_bytes: float, operation: str, hint: str) -> None:
    """Raise if `required_bytes` more cannot be allocated. The message is about `operation`, with `hint`."""
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    free_bytes = max(_get_available_memory(), 0)
    if required_bytes > free_bytes:
        raise PalateError(
            f"{operation} needs about {required_bytes / 1e9:,.1f} GB of memory, "
            f"and {free_bytes / 1e9:,.1f} GB is free. {hint}"
        )


def _get_available_memory() -> int:
    """Return the minimum of the bytes available on the machine, in its cgroups and under `ulimit`."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    free_swap = 0
    with suppress(OSError, RuntimeError):  # Windows raises if its performance counters are disabled.
        free_swap = psutil.swap_memory().free
    available_bytes = [psutil.virtual_memory().available + free_swap, *read_available_memory(usage.rss)]
    if sys.platform == "linux":
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                available_bytes.append(soft_limit - used_bytes)
    return min(available_bytes)
