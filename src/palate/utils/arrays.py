"""Array type aliases, sentinel values and allocation helpers."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
IndexArray = NDArray[np.int32]
FloatArray = NDArray[np.float32]
TimestampArray = NDArray[np.int64]

UNKNOWN_INDEX = -1  # the index of an id that is not in an id map
MISSING_TIMESTAMP = int(np.iinfo(np.int64).min)  # the timestamp of a row that has none

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Return zeros aligned to a cache line, so that no vector load spans two lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def make_read_only(array: Array) -> Array:
    """Return a contiguous read-only view. Numba recompiles for each mix of writable and read-only inputs."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
