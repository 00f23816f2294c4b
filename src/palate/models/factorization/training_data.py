"""Converts `Ratings` into the sampler's inputs: blocks of ratings and of features, per side."""

from dataclasses import dataclass

import numpy as np

from palate.data.ratings import Ratings
from palate.gibbs.backend import SideSummary
from palate.gibbs.config import ITEMS, USERS
from palate.gibbs.cpu.block import BlockInput
from palate.gibbs.cpu.partition import build_rating_blocks
from palate.models.factorization.factor_table import MIN_RATING_STD
from palate.models.factorization.temporal_training import TemporalData, build_temporal_data
from palate.models.feature_encoding import encode_item_features, encode_user_features
from palate.utils.arrays import Array, FloatArray
from palate.utils.parallel import ThreadPool, make_batch_slices

_MAX_SAMPLE_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Everything but the ratings, which belong to the back end. Lists are indexed by side."""

    rating_mean: float
    rating_std: float
    summaries: list[SideSummary]
    rating_counts: list[Array]  # One count per id, with or without ratings.
    side_features: list[FloatArray]  # Likewise.
    temporal: TemporalData | None
    median_fraction: float  # The fraction of the ratings that equal their median.


def prepare_training_data(
    ratings: Ratings, use_side_features: bool, use_time_effects: bool, pool: ThreadPool
) -> tuple[TrainingData, list[list[BlockInput]]]:
    """Also returns each side's blocks, up to its last row with ratings."""
    mean, std = _compute_mean_and_std(ratings.values, pool)
    if use_side_features:
        side_features = [encode_user_features(ratings), encode_item_features(ratings)]
    else:
        side_features = [np.zeros((len(ids), 0), np.float32) for ids in (ratings.users, ratings.items)]
    temporal = None
    if use_time_effects:
        temporal, blocks, designs = build_temporal_data(ratings, mean, std, pool)
    else:
        indices = ratings.user_indices, ratings.item_indices
        blocks = [
            build_rating_blocks(indices[side], indices[1 - side], ratings.values, mean, std, pool)
            for side in (USERS, ITEMS)
        ]

    inputs = []
    summaries = []
    rating_counts = []
    for side, features in enumerate(side_features):
        inputs.append(
            [
                BlockInput(block, features[block.rows], designs[side][index] if temporal else None)
                for index, block in enumerate(blocks[side])
            ]
        )
        counts = np.concatenate([np.diff(block.indptr) for block in blocks[side]])
        rating_counts.append(np.pad(counts, (0, len(features) - len(counts))))
        log_counts = np.log(counts[counts > 0])
        summary = SideSummary(len(counts), len(log_counts), len(ratings), float(log_counts.mean()))
        if temporal:
            time_data = temporal.sides[side]
            summary = summary._replace(
                bin_count=time_data.bin_count,
                shared_group_counts=tuple(map(len, time_data.shared_keys)),
                entity_effect_count=len(time_data.entity_groupings),
            )
        summaries.append(summary)
    median_fraction = _estimate_median_fraction(ratings.values)
    return TrainingData(mean, std, summaries, rating_counts, side_features, temporal, median_fraction), inputs


def _estimate_median_fraction(values: FloatArray) -> float:
    sample = np.sort(values[:: len(values) // _MAX_SAMPLE_SIZE + 1])
    return float(np.mean(sample == sample[len(sample) // 2]))


def _compute_mean_and_std(values: FloatArray, pool: ThreadPool) -> tuple[float, float]:
    """The standard deviation of constant `values` is returned as 1."""
    shift = float(values[0])  # Avoids cancellation in the variance.

    def sum_powers(batch: slice) -> Array:
        shifted = np.subtract(values[batch], shift, dtype=float)
        return np.array([shifted.sum(), shifted @ shifted])

    batch_sums = pool.map(sum_powers, make_batch_slices(len(values), 1 << 16))
    shifted_mean, mean_square = np.sum(batch_sums, axis=0) / len(values)
    std = float(np.sqrt(max(mean_square - shifted_mean**2, 0)))
    return float(shift + shifted_mean), max(std, MIN_RATING_STD) if std else 1.0
