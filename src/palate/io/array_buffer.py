"""A growable array, for columns that are read a block at a time."""

import numpy as np
from numpy.typing import DTypeLike

from palate.utils.arrays import Array


class ArrayBuffer:
    """Unused capacity is never touched, so it takes no memory. Unlike a bytearray, it gets huge pages."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._array = np.empty(0, dtype)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, values: Array) -> None:
        new_length = self._length + len(values)
        if new_length > len(self._array):
            larger_array = np.empty(max(new_length, 2 * len(self._array)), self._array.dtype)
            larger_array[: self._length] = self.get_array()
            self._array = larger_array
        self._array[self._length : new_length] = values
        self._length = new_length

    def get_array(self) -> Array:
        """Return a writable view of the appended values."""
        return self._array[: self._length]
