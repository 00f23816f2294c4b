"""The project's Numba decorator. Importing this module imports Numba, so import its users lazily."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from numba import njit
from numba.extending import is_jitted, register_jitable

from palate.utils.jit_cache import add_cache_key, add_integrity_check

# Not fastmath=True: that would let the compiler drop checks for NaN and infinity.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first call, release the GIL, and cache on disk if a cache directory is writable.

    Allocate arrays in the caller: each kind of allocation in a kernel adds about 0.1 s of compilation.
    """
    add_cache_key(cast(FunctionType, function))
    try:
        dispatcher = njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No cache directory is writable.
        return cast(Function, njit(**_OPTIONS)(function))
    if is_jitted(dispatcher):  # False under NUMBA_DISABLE_JIT
        add_integrity_check(dispatcher)
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function that only kernels call. Without a Python entry point, it compiles sooner."""
    return cast(Function, register_jitable(**_OPTIONS)(function))
