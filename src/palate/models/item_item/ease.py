"""Fit EASE (Steck 2019) on the head items, with item pairs as higher-order features (Steck and Liang 2021).

The design matrix X has a row for each user, and a binary feature for each head item and then each pair.
"""

import numpy as np

from palate.exceptions import PalateError
from palate.models.item_item.gram import DesignMatrix, compute_gram_rows
from palate.models.item_item.interaction_index import (
    InteractionIndex,
    compute_target_scales,
    counting_sort,
    expand_row_indices,
)
from palate.models.item_item.model import EASEModel
from palate.utils.arrays import Array, FloatArray
from palate.utils.linalg import invert_positive_definite
from palate.utils.options import format_option
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.progress import ProgressCallback
from palate.utils.sparse import compute_indptr, select_top_k

_HEAD_ITEMS_PER_PAIR = 4
_MIN_PAIR_USER_COUNT = 2000  # The weights of rarer pairs are mostly noise.
_PAIR_CANDIDATE_ITEM_COUNT = 1024  # Pairs are sampled from this many of the most rated items.
# A user's weight is their rating count to this power: a long history is weak evidence for a pair.
_USER_WEIGHT_EXPONENT = -0.7
_BATCH_ROW_COUNT = 64
_MAX_INT8 = 127
_MAX_INT16 = 2**15 - 1


def fit_ease(
    index: InteractionIndex, max_item_count: int, pool: ThreadPool, advance_progress: ProgressCallback
) -> EASEModel:
    """Fit the head of `index`. Progress advances by two steps: the Gram matrix and the solution."""
    gram_matrix, item_pairs = _compute_gram_matrix(index, max_item_count // _HEAD_ITEMS_PER_PAIR, pool)
    advance_progress(1)
    gram_matrix[np.diag_indices_from(gram_matrix)] += _compute_regularization(index, len(gram_matrix))
    try:
        precision_matrix = invert_positive_definite(gram_matrix, pool)
    except np.linalg.LinAlgError as error:
        raise PalateError(
            "The item-item model cannot be fitted: its Gram matrix is not invertible in float32 "
            f"({error}). Fit a new model with {format_option('lists', False)}."
        ) from error
    weights = _solve_weights_in_place(precision_matrix, item_pairs)
    weights *= compute_target_scales(index.relative_popularity[: index.head_size])
    quantized_weights, quantization_step, overflow_weights = _quantize_weights(weights, pool)
    advance_progress(1)
    return EASEModel(
        item_indices=index.item_by_position[: index.head_size],
        item_pairs=item_pairs,
        weights=quantized_weights,
        quantization_step=quantization_step,
        overflow_weights=overflow_weights,
        max_item_count=max_item_count,
        added_rating_count=0,
    )


def _compute_gram_matrix(
    index: InteractionIndex, max_pair_count: int, pool: ThreadPool
) -> tuple[FloatArray, Array]:
    """Return the lower triangle of XᵀWX, where W holds the user weights, and the sampled item pairs."""
    head_size = index.head_size
    raw_weights = np.maximum(index.user_counts, 1) ** _USER_WEIGHT_EXPONENT
    user_weights = (raw_weights / np.average(raw_weights, weights=index.user_counts)).astype(np.float32)

    design = DesignMatrix(index.user_indptr, index.item_positions, index.item_indptr, index.user_indices)
    item_gram_matrix = compute_gram_rows(design, user_weights, 0, head_size, pool)
    item_pairs = _sample_item_pairs(item_gram_matrix, max_pair_count)
    if not item_pairs.size:
        return item_gram_matrix, item_pairs

    design = _build_design_with_pairs(index, item_pairs)
    feature_count = head_size + item_pairs.shape[1]
    gram_matrix = np.zeros((feature_count, feature_count), np.float32)
    gram_matrix[:head_size, :head_size] = item_gram_matrix
    del item_gram_matrix  # Lowers peak memory.
    gram_matrix[head_size:] = compute_gram_rows(design, user_weights, head_size, feature_count, pool)
    return gram_matrix, item_pairs


def _sample_item_pairs(item_gram_matrix: FloatArray, max_pair_count: int) -> Array:
    """Sample head positions, shape (2, pair_count), in proportion to their squared co-occurrence.

    The most frequent pairs score no better, and are active in too many histories.
    """
    cooccurrences = item_gram_matrix[:_PAIR_CANDIDATE_ITEM_COUNT, :_PAIR_CANDIDATE_ITEM_COUNT]
    rows, columns = np.nonzero(np.tril(cooccurrences >= _MIN_PAIR_USER_COUNT, -1))
    # The smallest exponential keys are a weighted sample without replacement.
    keys = np.random.default_rng(0).exponential(size=len(rows)) / cooccurrences[rows, columns] ** 2
    selected = np.sort(select_top_k(-keys, max_pair_count)) if max_pair_count else slice(0)
    return np.stack([rows[selected], columns[selected]]).astype(np.int32)


def _build_design_with_pairs(index: InteractionIndex, item_pairs: Array) -> DesignMatrix:
    head_indptr = index.item_indptr[: index.head_size + 1]
    users_by_pair = [index.find_common_users(first, second) for first, second in item_pairs.T]
    user_indices = np.concatenate([index.user_indices[: head_indptr[-1]], *users_by_pair])
    feature_counts = np.append(np.diff(head_indptr), [len(users) for users in users_by_pair])
    user_indptr = compute_indptr(np.bincount(user_indices, minlength=len(index.user_counts)))
    feature_indices = counting_sort(user_indices, expand_row_indices(feature_counts), user_indptr)
    return DesignMatrix(user_indptr, feature_indices, compute_indptr(feature_counts), user_indices)


def _compute_regularization(index: InteractionIndex, feature_count: int) -> Array:
    """The best ridge regularization grows with the history length, and slowly with the rating count."""
    rating_count = len(index.item_positions)
    user_count = np.count_nonzero(index.user_counts)
    feature_scales = np.full(feature_count, 2.0)
    feature_scales[: index.head_size] = index.relative_popularity[: index.head_size] ** 0.25
    return 4 * np.sqrt(rating_count / user_count) * rating_count**0.2 * feature_scales


def _solve_weights_in_place(precision_matrix: FloatArray, item_pairs: Array) -> FloatArray:
    """Regress each item on the features that do not contain it. Return shape (feature_count, head_size)."""
    head_size = len(precision_matrix) - item_pairs.shape[1]
    paired_items = np.unique(item_pairs)
    paired_columns = []
    for item in paired_items:
        containing_pairs = np.flatnonzero((item_pairs == item).any(axis=0))
        excluded_features = np.append(item, head_size + containing_pairs)
        excluded_rows = precision_matrix[excluded_features]
        paired_columns.append(-np.linalg.inv(excluded_rows[:, excluded_features])[0] @ excluded_rows)
    weights = precision_matrix[:, :head_size]
    weights /= -precision_matrix.diagonal()[:head_size].copy()
    if paired_columns:
        weights[:, paired_items] = np.transpose(paired_columns)
    weights[np.diag_indices(head_size)] = 0
    return weights


def _quantize_weights(weights: FloatArray, pool: ThreadPool) -> tuple[Array, int, Array]:
    """Return int8 weights, their quantization step, and the overflow of about the largest 0.1%."""
    head_size = weights.shape[1]
    large_weight = np.quantile(np.abs(weights[:head_size:16]), 0.999)
    quantization_step = int(np.clip(large_weight / _MAX_INT8, 0, 63)) + 1
    quantized_weights = np.empty(weights.shape, np.int8)

    def quantize_batch(batch: slice) -> Array:
        scaled_weights = weights[batch] / quantization_step
        quantized_weights[batch] = np.rint(scaled_weights).clip(-_MAX_INT8, _MAX_INT8)
        rows, columns = np.divmod(np.flatnonzero(np.abs(scaled_weights) > _MAX_INT8 + 1), head_size)
        remainders = scaled_weights[rows, columns] - quantized_weights[batch][rows, columns]
        overflows = np.rint(remainders * quantization_step).clip(-_MAX_INT16, _MAX_INT16)
        return np.stack([rows + batch.start, columns, overflows], axis=1).astype(np.int16)

    batches = make_batch_slices(len(weights), _BATCH_ROW_COUNT)
    overflow_weights = np.concatenate(pool.map(quantize_batch, batches))
    is_item_row = overflow_weights[:, 0] < head_size  # The weights of pairs are clipped instead.
    return quantized_weights, quantization_step, overflow_weights[is_item_row]
