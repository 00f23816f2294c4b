"""The split of the HarvardX capstone: R's generator and caret's partition.

The generator is that of `set.seed(1, sample.kind = "Rounding")`, the default before R 3.6.
"""

import math

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.ratings import Ratings
from palate.utils.arrays import Array, FloatArray

_TRAIN_ROW_COUNT = 9_000_055
_TEST_ROW_COUNT = 999_999
_TEST_FINGERPRINT = 2817892361932409124
_R_HASH_THRESHOLD = 10**7  # Above this population, `sample.int` defaults to `useHash = TRUE`.


def assign_quartile_groups(values: FloatArray) -> Array:
    """Return the index of each rating's interval between the distinct quartiles, closed on the right."""
    sorted_values = np.sort(values)
    positions = np.linspace(0, len(sorted_values) - 1, 5)
    lower_values = sorted_values[np.floor(positions).astype(int)]
    upper_values = sorted_values[np.ceil(positions).astype(int)]
    breaks = np.unique(lower_values + (positions % 1) * (upper_values - lower_values))
    groups = np.zeros(len(values), np.int8)
    for upper in breaks[1:-1]:
        groups += values > upper
    return groups


def draw_capstone_test_mask(values: FloatArray, test_fraction: float) -> Array:
    """Return a mask of the rows that caret's `createDataPartition(values, p=test_fraction)` draws."""
    generator = create_r_generator(seed=1)
    groups = assign_quartile_groups(values)
    is_drawn = np.zeros(len(values), bool)
    for group_index in range(groups.max() + 1):
        row_indices = np.flatnonzero(groups == group_index)
        sample_size = math.ceil(len(row_indices) * test_fraction)
        if len(row_indices) > _R_HASH_THRESHOLD and sample_size <= len(row_indices) / 2:
            in_sample = _sample_by_rejection(len(row_indices), sample_size, generator)
        else:
            in_sample = _sample_by_swapping(len(row_indices), generator.random_raw(sample_size) / 2**32)
        is_drawn[row_indices[in_sample]] = True
    return is_drawn


def create_r_generator(seed: int) -> np.random.MT19937:
    """Return a Mersenne Twister in the state that R's `set.seed(seed)` gives it."""
    scrambled = []
    for _ in range(675):
        seed = (69069 * seed + 1) % 2**32
        scrambled.append(seed)
    generator = np.random.MT19937()
    key = np.array(scrambled[-624:], np.uint32)
    generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    return generator


def _sample_by_rejection(population_size: int, sample_size: int, generator: np.random.MT19937) -> Array:
    """Return a mask of what R's `sample.int(useHash = TRUE)` draws: it redraws each duplicate."""
    is_drawn = np.zeros(population_size, bool)
    # A draw adds at most one row, so no batch consumes more random numbers than R does.
    while remaining_count := sample_size - int(np.count_nonzero(is_drawn)):
        uniform = generator.random_raw(remaining_count) / 2**32
        is_drawn[(population_size * uniform).astype(np.intp)] = True
    return is_drawn


def _sample_by_swapping(population_size: int, uniform: Array) -> Array:
    """Return a mask of what R's `sample` draws, by a vectorized partial Fisher-Yates shuffle.

    At each step R takes the entry at a random position and replaces it with the last entry. So an entry is
    drawn if its position is sampled while it is there, and only the entries in the tail ever move.
    """
    steps = np.arange(len(uniform), dtype=np.int32)
    sampled_positions = ((population_size - steps) * uniform).astype(np.intp)
    last_sampled_step = np.full(population_size, -1, np.int32)
    np.maximum.at(last_sampled_step, sampled_positions, steps)
    is_drawn = last_sampled_step >= 0
    tail_start = population_size - len(uniform)
    entries = tail_start + np.flatnonzero(~is_drawn[tail_start:])
    positions = entries
    while len(entries):
        move_steps = population_size - 1 - positions
        positions = sampled_positions[move_steps]
        is_taken = last_sampled_step[positions] > move_steps
        is_drawn[entries[is_taken]] = True
        moves_again = ~is_taken & (positions >= tail_start)
        entries = entries[moves_again]
        positions = positions[moves_again]
    return is_drawn


def matches_capstone_split(train: Ratings, test: Ratings) -> bool:
    """Return whether this is the course's split of MovieLens 10M, in any row order and with any id type."""
    sizes = len(train), len(test)
    return sizes == (_TRAIN_ROW_COUNT, _TEST_ROW_COUNT) and _compute_fingerprint(test) == _TEST_FINGERPRINT


def _compute_fingerprint(ratings: Ratings) -> int:
    def get_numeric_ids(id_map: IdMap) -> Array:
        return id_map.external_ids.cast(pl.UInt64, strict=False).fill_null(0).to_numpy()

    half_stars = (2 * ratings.values).astype(np.int64).view(np.uint64)
    row_hashes = (
        get_numeric_ids(ratings.users)[ratings.user_indices] << 32
        | get_numeric_ids(ratings.items)[ratings.item_indices] << 8
        | half_stars
    )
    row_hashes *= np.uint64(0x9E3779B97F4A7C15)
    return int((row_hashes ^ row_hashes >> 29).sum())
