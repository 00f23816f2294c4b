"""The item-item model: how much rating one item raises the probability of interacting with another.

The most rated items, the *head*, have dense EASE weights, with some item pairs as additional features.
All other weights are sparse, and come from a random walk. Weights are integer multiples of
FIXED_POINT_SCALE, so a sum does not depend on the order of its terms.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from palate.data.id_map import invert_permutation
from palate.data.interactions import Interactions
from palate.models.relevance import RelevanceThreshold
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix, compute_indptr
from palate.utils.tensor_file import CorruptFileError, get_validated_array

FIXED_POINT_SCALE = np.float32(2**-14)
MAX_ROWS_PER_INT16_SUM = 256  # This many int8 weights cannot overflow an int16.


@dataclass(frozen=True, eq=False)
class EASEModel:
    """Quantized EASE weights. A head *position* is an index into `item_indices`."""

    item_indices: IndexArray  # Shape (head_size,), most rated first.
    item_pairs: Array  # Positions, shape (2, pair_count).
    weights: Array  # int8, shape (head_size + pair_count, head_size): from each feature to each item.
    quantization_step: int  # Fixed-point units in one unit of `weights`.
    overflow_weights: Array  # Rows of (row, column, fixed-point remainder) for weights beyond int8.
    max_item_count: int  # The largest head that the fit's effort allows.
    added_rating_count: int  # Ratings that updates have added since the fit.

    def find_active_pairs(self, positions: IndexArray) -> Array:
        """Return the indices of the pairs that have both items in `positions`."""
        is_rated = np.zeros(len(self.item_indices), bool)
        is_rated[positions] = True
        return np.flatnonzero(is_rated[self.item_pairs[0]] & is_rated[self.item_pairs[1]])

    def sum_weights(self, positions: IndexArray) -> Array:
        """Return the fixed-point scores of a user who rated `positions`, shape (head_size,)."""
        head_size = len(self.item_indices)
        features = np.concatenate([positions, self.find_active_pairs(positions) + head_size])
        sums = np.zeros(head_size, np.int32)
        for start in range(0, len(features), MAX_ROWS_PER_INT16_SUM):
            batch = features[start : start + MAX_ROWS_PER_INT16_SUM]
            sums += self.weights.take(batch, axis=0).sum(axis=0, dtype=np.int16)
        return sums * self.quantization_step

    def compute_contributions(self, sources: IndexArray, targets: IndexArray) -> FloatArray:
        """Return fixed-point contributions, shape (target_count, source_count). Both take positions.

        Each item of an active pair is credited with half of the pair's weight.
        """
        head_size = len(self.item_indices)
        contributions = self.weights[np.ix_(sources, targets)].astype(np.float32)
        active_pairs = self.find_active_pairs(sources)
        half_weights = self.weights[np.ix_(active_pairs + head_size, targets)] / np.float32(2)
        row_by_position = invert_permutation(sources, head_size)
        for rows in row_by_position[self.item_pairs[:, active_pairs]]:
            np.add.at(contributions, rows, half_weights)
        return contributions.T * self.quantization_step


@dataclass(frozen=True, eq=False)
class ItemItemModel:
    ease: EASEModel
    neighbor_weights: CSRMatrix  # int16 in fixed-point units, shape (item_count, item_count).
    popularity: FloatArray  # Shape (item_count,).
    relevance_threshold: RelevanceThreshold | None  # None for an event log.

    @cached_property
    def head_positions(self) -> IndexArray:
        """Each item's position in the head, or UNKNOWN_INDEX."""
        return invert_permutation(self.ease.item_indices, len(self.popularity))

    def compute_scores(self, rated: IndexArray) -> FloatArray:
        """Return approximate interaction probabilities given the `rated` items, shape (item_count,)."""
        if not len(rated):
            return self.popularity.copy()
        positions = self.head_positions[rated]
        weight_sums = np.zeros(len(self.popularity), np.int32)
        weight_sums[self.ease.item_indices] = self.ease.sum_weights(positions[positions != UNKNOWN_INDEX])
        neighbors = self.neighbor_weights
        offsets, _ = neighbors.gather_rows(rated)
        np.add.at(weight_sums, neighbors.indices[offsets], neighbors.data[offsets].astype(np.int32))
        return compute_interaction_scores(weight_sums, compute_popularity_weight(len(rated)), self.popularity)

    def compute_contributions(self, rated: IndexArray, items: IndexArray) -> FloatArray:
        """Return what each `rated` item adds to the scores of distinct `items`, shape (items, rated)."""
        contributions = np.zeros((len(items), len(rated)), np.float32)
        sources = self.head_positions[rated]
        targets = self.head_positions[items]
        is_head_source = sources != UNKNOWN_INDEX
        is_head_target = targets != UNKNOWN_INDEX
        head_contributions = self.ease.compute_contributions(sources[is_head_source], targets[is_head_target])
        contributions[np.ix_(is_head_target, is_head_source)] = head_contributions

        neighbors = self.neighbor_weights
        offsets, neighbor_counts = neighbors.gather_rows(rated)
        rows = invert_permutation(items, len(self.popularity))[neighbors.indices[offsets]]
        columns = np.repeat(np.arange(len(rated)), neighbor_counts)
        is_queried = rows != UNKNOWN_INDEX
        contributions[rows[is_queried], columns[is_queried]] += neighbors.data[offsets][is_queried]
        return contributions * FIXED_POINT_SCALE

    def to_tensors(self) -> dict[str, Array]:
        ease = self.ease
        threshold = self.relevance_threshold
        item_dtype = np.min_scalar_type(len(self.popularity) - 1)
        tensors = {
            "head": ease.item_indices,
            "couples": ease.item_pairs,
            "weights": ease.weights,
            "excess": ease.overflow_weights,
            "numbers": np.array(
                [ease.quantization_step, ease.max_item_count, ease.added_rating_count], np.int64
            ),
            "link_counts": np.diff(self.neighbor_weights.indptr).astype(np.uint16),
            "link_items": self.neighbor_weights.indices.astype(item_dtype),
            "link_weights": self.neighbor_weights.data,
        }
        if threshold is None:  # Counting the distinct pairs of a log would slow down loading.
            return tensors | {"popularity": self.popularity}
        return tensors | {"liking": np.array([threshold.min_relevant_rating, threshold.decision_boundary])}

    @classmethod
    def from_tensors(cls, arrays: dict[str, Array], ratings: Interactions) -> Self:
        ease = _decode_ease(arrays, len(ratings.items))
        neighbor_weights = _decode_neighbor_weights(arrays, len(ratings.items))
        if ratings.feedback == "implicit":
            popularity = get_validated_array(
                arrays, "popularity", np.float32, (len(ratings.items),), (1e-12, 1)
            )
            return cls(ease, neighbor_weights, popularity, None)
        thresholds = get_validated_array(arrays, "liking", np.float64, (2,), (-3e38, 3e38))
        min_relevant_rating, decision_boundary = thresholds.tolist()
        relevance_threshold = RelevanceThreshold(min_relevant_rating, decision_boundary)
        return cls(ease, neighbor_weights, compute_popularity(ratings), relevance_threshold)


def order_head_first(head_items: IndexArray, item_count: int) -> IndexArray:
    """Return all item indices: `head_items`, and then the tail in ascending order."""
    is_tail = invert_permutation(head_items, item_count)[:-1] == UNKNOWN_INDEX
    return np.concatenate([head_items, np.flatnonzero(is_tail).astype(np.int32)])


def compute_popularity_weight(rating_count: Any) -> Any:
    """Return the popularity prior's weight, for one count or an array. It orders items with no weights.

    A slower decay scores no better, and fills a cold-start user's top-N with the most popular items.
    """
    return np.float32(1 / (1 + np.square(rating_count, dtype=float)))


def compute_interaction_scores(
    weight_sums: Array, popularity_weight: Any, popularity: FloatArray
) -> FloatArray:
    """Convert fixed-point `weight_sums`, clipped at zero in place, and add the popularity prior."""
    scores = np.maximum(weight_sums, 0, out=weight_sums).astype(np.float32)
    scores *= FIXED_POINT_SCALE
    scores += popularity_weight * popularity
    return scores


def compute_popularity(ratings: Interactions) -> FloatArray:
    """Return the fraction of users who rated each item, smoothed to be positive. Pairs must be distinct."""
    return ((ratings.item_counts + 0.5) / (np.count_nonzero(ratings.user_counts) + 1)).astype(np.float32)


def _decode_ease(tensors: dict[str, Array], item_count: int) -> EASEModel:
    item_indices = get_validated_array(tensors, "head", np.int32, (None,), (0, item_count - 1))
    head_size = len(item_indices)
    position_bounds = (0, head_size - 1)
    scalars = get_validated_array(tensors, "numbers", np.int64, (3,), (0, 2**31 - 1))
    quantization_step, max_item_count, added_rating_count = scalars.tolist()
    overflow_weights = get_validated_array(tensors, "excess", np.int16, (None, 3))
    get_validated_array({"excess": overflow_weights[:, :2]}, "excess", np.int16, (None, 2), position_bounds)
    has_duplicates = len(np.unique(item_indices)) < head_size
    if has_duplicates or not 0 < quantization_step < 2**8 or not head_size <= max_item_count < 2**15:
        raise CorruptFileError("the item-item model's EASE parameters are invalid")
    item_pairs = get_validated_array(tensors, "couples", np.int32, (2, None), position_bounds)
    weights = get_validated_array(tensors, "weights", np.int8, (head_size + item_pairs.shape[1], head_size))
    return EASEModel(
        item_indices,
        item_pairs,
        weights,
        quantization_step,
        overflow_weights,
        max_item_count,
        added_rating_count,
    )


def _decode_neighbor_weights(tensors: dict[str, Array], item_count: int) -> CSRMatrix:
    indptr = compute_indptr(get_validated_array(tensors, "link_counts", np.uint16, (item_count,)))
    indices = get_validated_array(
        tensors, "link_items", np.unsignedinteger, (indptr[-1],), (0, item_count - 1)
    )
    weights = get_validated_array(tensors, "link_weights", np.int16, indices.shape)
    return CSRMatrix(indptr, indices.astype(np.int32), weights)
