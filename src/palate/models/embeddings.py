"""User and item vectors whose dot product is a model's predicted rating or affinity."""

from typing import NamedTuple

import numpy as np

from palate.data.interactions import Interactions
from palate.utils.arrays import FloatArray


class Embeddings(NamedTuple):
    users: FloatArray  # Shape (user_count, dimension).
    items: FloatArray  # Shape (item_count, dimension).


def compute_affinity_embeddings(data: Interactions, item_vectors: FloatArray) -> Embeddings:
    """A user's vector is the mean of their items' vectors, weighted by log(1 + event count)."""
    from scipy.sparse import csr_array

    histories = data.user_item_matrix
    shape = (len(data.users), len(data.items))
    weights = csr_array((np.log1p(histories.data), histories.indices, histories.indptr), shape)
    weight_sums = np.maximum(weights.sum(axis=1), np.finfo(np.float32).tiny)
    return Embeddings(weights @ item_vectors / weight_sums[:, None], item_vectors)
