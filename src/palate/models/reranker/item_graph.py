"""The pruned item-item graph. Each edge has several channels, stored as one logarithmic byte each."""

from typing import NamedTuple

import numpy as np

from palate.utils.arrays import Array, FloatArray, IndexArray

# Channels. Those after COSINE exist only for ordered data.
RETRIEVAL = 0  # The blend that selects candidates.
RANDOM_WALK = 1  # Co-occurrence with long histories discounted, as in RP3beta (Paudel et al. 2017).
COSINE = 2  # Plain co-occurrence over the geometric mean of the two counts.
FORWARD = 3  # The neighbor follows the item, with a decay in the distance.
BACKWARD = 4  # The neighbor precedes the item, likewise.
ADJACENT = 5  # The neighbor directly follows the item.

_CODES_PER_OCTAVE = 10  # Rounds a weight by at most 3.5%.
_CODE_OF_ONE = 200
EDGE_WEIGHT_BY_CODE = np.exp2((np.arange(256) - _CODE_OF_ONE) / _CODES_PER_OCTAVE).astype(np.float32)
EDGE_WEIGHT_BY_CODE[0] = 0


class ItemGraph(NamedTuple):
    """Item `i` has the edges `indptr[i] : indptr[i + 1]`. `codes` has one row per edge."""

    indptr: Array
    neighbors: IndexArray
    codes: Array


class EdgeFeatures(NamedTuple):
    """Feature `f` sums the channel `channels[f]` over a history under the weighting `weightings[f]`.

    Where `is_root[f]` is 1 it sums square roots, which favors many weak edges over one strong one.
    Two more features follow: the maximum of RANDOM_WALK and of COSINE.
    """

    channels: Array
    weightings: Array
    is_root: Array

    @property
    def feature_count(self) -> int:
        return len(self.channels) + 2


def encode_edge_weights(weights: FloatArray) -> Array:
    codes = np.log2(np.maximum(weights, 1e-30)) * _CODES_PER_OCTAVE + (_CODE_OF_ONE + 0.5)
    return codes.clip(0, 255).astype(np.uint8)
