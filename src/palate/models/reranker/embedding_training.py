"""Item embeddings: a randomized truncated SVD (Halko et al. 2011) of the symmetrized item graph.

They relate items that share no edge but have similar neighbors.
"""

import numpy as np
from scipy.sparse import csr_array

from palate.models.reranker.item_graph import BACKWARD, EDGE_WEIGHT_BY_CODE, FORWARD, RANDOM_WALK, ItemGraph
from palate.models.reranker.signals import ItemEmbeddings
from palate.utils.arrays import FloatArray
from palate.utils.linalg import compute_inner_product, make_row_slices, multiply_matrices
from palate.utils.parallel import ThreadPool

_MULTIPLICATION_COUNT = 4
_MAX_EDGE_COUNT = 1_500_000  # Weaker edges are dropped, which bounds the cost of a multiplication.


def fit_item_embeddings(
    graph: ItemGraph, item_counts: FloatArray, use_transitions: bool, rank: int, seed: int, pool: ThreadPool
) -> ItemEmbeddings:
    matrix = _build_symmetric_matrix(graph, item_counts, use_transitions)
    blocks = [matrix[rows] for rows in make_row_slices(len(item_counts))]

    def multiply(vectors: FloatArray) -> FloatArray:
        return np.concatenate(pool.map(lambda block: block @ vectors, blocks))

    basis = np.random.default_rng(seed).standard_normal((len(item_counts), rank), np.float32)
    for _ in range(_MULTIPLICATION_COUNT // 2):
        basis = multiply(multiply(basis))
        eigenvalues, eigenvectors = np.linalg.eigh(compute_inner_product(basis, basis, pool))
        is_resolved = eigenvalues > 1e-7 * eigenvalues[-1]
        basis = multiply_matrices(
            basis, eigenvectors * is_resolved / np.sqrt(np.abs(eigenvalues) + 1e-30), pool
        )
    projected = multiply(basis)
    squared_singular_values, rotation = np.linalg.eigh(compute_inner_product(projected, projected, pool))
    vectors = multiply_matrices(basis, (rotation * np.abs(squared_singular_values) ** 0.25)[:, ::-1], pool)
    norms = np.linalg.norm(vectors, axis=1)
    vectors *= (127 / np.maximum(norms, 1e-12))[:, None]
    return ItemEmbeddings(np.rint(vectors).astype(np.int8), norms)


def _build_symmetric_matrix(graph: ItemGraph, item_counts: FloatArray, use_transitions: bool) -> csr_array:
    """Return the counts over the geometric mean of their two items' counts."""
    sources = np.repeat(np.arange(len(item_counts), dtype=np.int32), np.diff(graph.indptr))
    ratios = item_counts[sources] / item_counts[graph.neighbors]
    if use_transitions:
        weights = EDGE_WEIGHT_BY_CODE[graph.codes[:, FORWARD]] + EDGE_WEIGHT_BY_CODE[graph.codes[:, BACKWARD]]
        weights *= ratios**0.2
    else:
        weights = EDGE_WEIGHT_BY_CODE[graph.codes[:, RANDOM_WALK]] * ratios**0.1
    max_edge_count = max(_MAX_EDGE_COUNT, 16 * len(item_counts))
    threshold = (
        np.partition(weights, -max_edge_count)[-max_edge_count] if len(weights) > max_edge_count else 0
    )
    kept = np.flatnonzero(weights > threshold)
    matrix = csr_array((weights[kept], (sources[kept], graph.neighbors[kept])), (len(item_counts),) * 2)
    return matrix + matrix.T
