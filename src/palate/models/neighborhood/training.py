"""Fit the weights of `item-knn` or `ease`."""

import numpy as np

from palate.data.interactions import Interactions
from palate.models.neighborhood import ease
from palate.models.neighborhood.item_knn import fit_item_knn
from palate.models.neighborhood.matrices import build_training_matrices
from palate.models.neighborhood.weights import ItemWeights
from palate.utils.parallel import open_thread_pool
from palate.utils.sparse import CSRMatrix


def fit_item_weights(name: str, data: Interactions, threads: int | None) -> ItemWeights:
    matrices = build_training_matrices(data)
    dense = np.empty((0, 0), np.int16)
    sparse = CSRMatrix(np.zeros(len(data.items) + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.int16))
    with open_thread_pool(threads) as pool:
        if name == "item-knn":
            sparse = fit_item_knn(matrices, pool)
        elif data.item_indices.max() < ease.MAX_DENSE_ITEM_COUNT:
            dense = ease.fit_dense_ease(matrices, pool)
        else:
            sparse = ease.fit_sparse_ease(matrices, pool)
    return ItemWeights(dense, sparse, len(data))
