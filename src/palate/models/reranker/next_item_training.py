"""A ridge regression of each head item on the exponentially decayed history before it.

Unlike transition counts, it discounts what the other recent items already explain.
"""

import numpy as np

from palate.data.id_map import invert_permutation
from palate.models.reranker.graph_training import TRANSITION_DECAY, TRANSITION_WEIGHTS
from palate.models.reranker.histories import Histories
from palate.models.reranker.signals import DenseWeights
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.linalg import invert_positive_definite
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.sparse import argsort_descending

_PENALTY = 30  # Times the square root of the item's count.
_BATCH_ROW_COUNT = 256


def fit_next_item_weights(
    log: Histories, item_counts: FloatArray, head_size: int, pool: ThreadPool
) -> DenseWeights:
    head_items = argsort_descending(item_counts)[:head_size]
    head_positions = invert_permutation(head_items, len(item_counts))
    transitions = np.zeros((len(head_items), len(head_items)), np.float32)
    _count_transitions(log.indptr.copy(), head_positions[log.item_indices], transitions)

    # Decayed histories are a first-order autoregression, so their Gram matrix follows from the transitions.
    gram = transitions + transitions.T
    gram *= TRANSITION_DECAY
    counts = item_counts[head_items]
    gram[np.diag_indices_from(gram)] += counts + _PENALTY * (1 - TRANSITION_DECAY**2) * np.sqrt(counts)
    precision = invert_positive_definite(gram, pool)

    def solve_rows(rows: slice) -> None:
        precision[rows] = precision[rows] @ transitions

    pool.map(solve_rows, make_batch_slices(len(head_items), _BATCH_ROW_COUNT))
    weights = precision
    np.fill_diagonal(weights, 0)
    step = float(np.quantile(np.abs(weights[::16]), 0.9998)) / 127 + 1e-12
    weights /= step
    return DenseWeights(head_positions, np.rint(weights, out=weights).clip(-127, 127).astype(np.int8), step)


@kernel
def _count_transitions(indptr: Array, positions: IndexArray, transitions: FloatArray) -> None:
    for user in range(len(indptr) - 1):
        for event in range(indptr[user], indptr[user + 1]):
            if positions[event] < 0:
                continue
            for gap in range(min(len(TRANSITION_WEIGHTS), indptr[user + 1] - event - 1)):
                if positions[event + 1 + gap] >= 0:
                    transitions[positions[event], positions[event + 1 + gap]] += TRANSITION_WEIGHTS[gap]
