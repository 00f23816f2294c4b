"""The discount of similarities that rest on few ratings or events."""

import numpy as np

from palate.utils.arrays import Array, FloatArray

_SHRINKAGE_COUNT = 30  # The rating count at which an item's similarities are halved.


def compute_similarity_shrinkage(item_counts: Array) -> FloatArray:
    """Return the factor by which `similar` multiplies the similarities of each item."""
    counts = item_counts + 1
    return (counts / (counts + _SHRINKAGE_COUNT)).astype(np.float32)
