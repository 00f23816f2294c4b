"""Converts timestamps into the sampler's time bins and groups, and its samples into `TemporalEffects`."""

from dataclasses import dataclass

import numpy as np

from palate.data.ratings import Ratings
from palate.gibbs.config import ITEMS, USERS
from palate.gibbs.cpu.partition import RatingBlock
from palate.gibbs.cpu.time_bins import BinnedSide, TimeBins, assign_time_bins, link_binned_blocks
from palate.gibbs.cpu.time_effects import TimeDesign, compute_row_means
from palate.gibbs.sampler import GibbsSampler
from palate.models.factorization.temporal import (
    MINUTES_PER_DAY,
    PER_AGE,
    PER_ENTITY,
    PER_PERIOD,
    SECONDS_PER_MINUTE,
    EntityTimeEffects,
    TemporalEffects,
    TimeEffect,
    TimeGrouping,
    compute_log_account_age,
    convert_to_minutes,
)
from palate.utils.arrays import (
    MISSING_TIMESTAMP,
    UNKNOWN_INDEX,
    Array,
    FloatArray,
    IndexArray,
    TimestampArray,
)
from palate.utils.parallel import ThreadPool, make_batch_slices

_SECONDS_PER_DAY = MINUTES_PER_DAY * SECONDS_PER_MINUTE
_MINUTES_PER_MONTH = 30 * MINUTES_PER_DAY
_PERIODS_BY_SIDE = {  # Minutes. Each divides the next, so the groups are nested.
    USERS: (1, 5, 30, MINUTES_PER_DAY, _MINUTES_PER_MONTH, 12 * _MINUTES_PER_MONTH),
    ITEMS: (_MINUTES_PER_MONTH, 12 * _MINUTES_PER_MONTH),
}
_MIN_EFFECT_RMS = 0.002  # Standardized. A smaller time effect is not saved.
_BATCH_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class EntityTimeData:
    bin_width: int
    bin_count: int
    first_minutes: IndexArray  # (row_count + 1,)
    shared_groupings: list[TimeGrouping]
    shared_keys: list[Array]  # Of each shared grouping's groups, ascending.
    entity_groupings: list[TimeGrouping]

    @property
    def groupings(self) -> list[TimeGrouping]:
        """In the order of the sampler's effects."""
        return self.shared_groupings + self.entity_groupings


@dataclass(frozen=True, eq=False)
class TemporalData:
    """See `TemporalEffects` for the fields that it shares."""

    origin: int
    last_minute: int
    sides: list[EntityTimeData]
    drift_statistics: FloatArray
    drift_scale: float  # The sampler's drift covariates are divided by it, for a mean square of 1.


def spans_multiple_days(ratings: Ratings) -> bool:
    timestamps = ratings.timestamps
    if timestamps is None:
        return False
    # The first rows nearly always decide.
    return any(
        int(rows.max()) - _find_first_timestamp(rows) > _SECONDS_PER_DAY
        for rows in (timestamps[:_BATCH_SIZE], timestamps)
    )


def build_temporal_data(
    ratings: Ratings, rating_mean: float, rating_std: float, pool: ThreadPool
) -> tuple[TemporalData, list[list[RatingBlock]], list[list[TimeDesign]]]:
    """Also returns each side's blocks, sorted by time bin, and their designs."""
    assert ratings.timestamps is not None
    origin, minutes = _convert_timestamps(ratings.timestamps, pool)
    last_minute = int(minutes.max())
    max_bin_count = max(1_500_000, len(ratings) // 16)  # More bins would cost more than the ratings do.
    (users, user_bin_indices), (items, item_bin_indices) = (
        assign_time_bins(rows, minutes, _PERIODS_BY_SIDE[side], max_bin_count, pool)
        for side, rows in enumerate([ratings.user_indices, ratings.item_indices])
    )
    link_binned_blocks(users, item_bin_indices, ratings.values, rating_mean, rating_std, pool)
    link_binned_blocks(items, user_bin_indices, ratings.values, rating_mean, rating_std, pool)
    del user_bin_indices, item_bin_indices

    calendar = [TimeGrouping(PER_PERIOD, _MINUTES_PER_MONTH), TimeGrouping(PER_PERIOD, MINUTES_PER_DAY)]
    user_data, user_designs = _build_designs(users, len(ratings.users), calendar, pool)
    item_data, item_designs = _build_designs(items, len(ratings.items), [], pool)
    drift_statistics, drift_scale = _fill_drift_covariates(users, user_data.first_minutes, user_designs, pool)
    data = TemporalData(origin, last_minute, [user_data, item_data], drift_statistics, drift_scale)
    return data, [users.blocks, items.blocks], [user_designs, item_designs]


def finalize_temporal_effects(
    data: TemporalData, sampler: GibbsSampler, drift_factors: list[FloatArray]
) -> TemporalEffects:
    user_drift = drift_factors[USERS] / np.float32(data.drift_scale)
    users, user_variance = _finalize_side(USERS, data.sides[USERS], sampler, user_drift)
    items, item_variance = _finalize_side(ITEMS, data.sides[ITEMS], sampler, drift_factors[ITEMS])
    return TemporalEffects(
        origin=data.origin,
        last_minute=data.last_minute,
        users=users,
        items=items,
        drift_statistics=data.drift_statistics,
        time_effect_variance=user_variance + item_variance,
    )


def _find_first_timestamp(timestamps: TimestampArray) -> int:
    """Return MISSING_TIMESTAMP if all are missing."""
    first_timestamp = int(timestamps.min())
    if first_timestamp != MISSING_TIMESTAMP:
        return first_timestamp
    return int(timestamps.min(where=timestamps != MISSING_TIMESTAMP, initial=timestamps.max()))


def _convert_timestamps(timestamps: TimestampArray, pool: ThreadPool) -> tuple[int, IndexArray]:
    """Return the start of the first day, and the minutes since then. Missing timestamps get the median."""
    batches = make_batch_slices(len(timestamps), _BATCH_SIZE)
    first_timestamps = pool.map(lambda batch: _find_first_timestamp(timestamps[batch]), batches)
    origin = _find_first_timestamp(np.array(first_timestamps)) // _SECONDS_PER_DAY * _SECONDS_PER_DAY
    minutes = np.empty(len(timestamps), np.int32)

    def convert_batch(batch: slice) -> bool:
        minutes[batch] = convert_to_minutes(timestamps[batch], origin)
        return timestamps[batch].min() == MISSING_TIMESTAMP

    if any(pool.map(convert_batch, batches)):
        is_missing = timestamps == MISSING_TIMESTAMP
        minutes[is_missing] = np.median(minutes[~is_missing])
    return origin, minutes


def _build_designs(
    side: BinnedSide, row_count: int, calendar_groupings: list[TimeGrouping], pool: ThreadPool
) -> tuple[EntityTimeData, list[TimeDesign]]:
    """The designs' drift covariates are zero."""
    first_minutes = np.full(row_count + 1, UNKNOWN_INDEX, np.int32)
    candidates = [*calendar_groupings, TimeGrouping(PER_AGE, side.bin_width)]

    def compute_shared_keys(index: int) -> tuple[list[Array], list[Array]]:
        """Return each bin's keys, and the distinct keys, which are small integers."""
        bins = side.bins[index]
        rows = bins.rows + side.blocks[index].first_row
        first_bins = np.flatnonzero(np.diff(rows, prepend=UNKNOWN_INDEX))
        first_minutes[rows[first_bins]] = bins.start_minutes[first_bins]
        bin_keys = [grouping.compute_keys(rows, bins.start_minutes, first_minutes) for grouping in candidates]
        return bin_keys, [np.flatnonzero(np.bincount(keys)) for keys in bin_keys]

    bin_keys, block_keys = zip(*pool.map(compute_shared_keys, range(len(side.blocks))), strict=True)
    distinct_keys = [
        np.flatnonzero(np.bincount(np.concatenate(keys))) for keys in zip(*block_keys, strict=True)
    ]
    shared_indices = [index for index, keys in enumerate(distinct_keys) if len(keys) > 1]
    groups_by_key = [np.cumsum(np.bincount(keys), dtype=np.int32) - 1 for keys in distinct_keys]
    entity_groupings = _select_entity_groupings(side, int(np.count_nonzero(first_minutes != UNKNOWN_INDEX)))

    def build_design(index: int) -> TimeDesign:
        bins = side.bins[index]
        shared_groups = np.empty((len(shared_indices), len(bins.rows)), np.int32)
        for groups, shared_index in zip(shared_groups, shared_indices, strict=True):
            groups[:] = groups_by_key[shared_index].take(bin_keys[index][shared_index])
        return TimeDesign(
            bins.first_bin,
            bins.indptr,
            bins.rows,
            np.zeros(len(bins.rows), np.float32),
            shared_groups,
            *_group_entity_bins(bins, side.blocks[index].first_row, entity_groupings, first_minutes),
        )

    data = EntityTimeData(
        side.bin_width,
        side.bin_counts_by_width[side.bin_width],
        first_minutes,
        [candidates[index] for index in shared_indices],
        [distinct_keys[index] for index in shared_indices],
        entity_groupings,
    )
    return data, pool.map(build_design, range(len(side.blocks)))


def _select_entity_groupings(side: BinnedSide, rated_row_count: int) -> list[TimeGrouping]:
    """Nested groupings with equal group counts are identical, and one group per row duplicates the bias."""
    groupings = []
    previous_group_count = rated_row_count
    for period, group_count in reversed(side.bin_counts_by_width.items()):
        if period >= side.bin_width and group_count > previous_group_count:
            groupings.append(TimeGrouping(PER_ENTITY, period))
            previous_group_count = group_count
    return groupings


def _group_entity_bins(
    bins: TimeBins, first_row: int, groupings: list[TimeGrouping], first_minutes: IndexArray
) -> tuple[IndexArray, Array, Array]:
    """Return the last three fields of `TimeDesign`."""
    rows = bins.rows + first_row
    bin_groups = np.empty((len(groupings), len(rows)), np.int32)
    group_keys = [np.zeros(0, np.int64)]
    is_first = np.ones(len(rows), bool)
    for groups, grouping in zip(bin_groups, groupings, strict=True):
        keys = grouping.compute_keys(rows, bins.start_minutes, first_minutes)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        np.cumsum(is_first, dtype=np.int32, out=groups)
        groups -= 1
        group_keys.append(keys.take(np.flatnonzero(is_first)))
    return bin_groups, np.cumsum([len(keys) for keys in group_keys]), np.concatenate(group_keys)


def _fill_drift_covariates(
    users: BinnedSide, first_minutes: IndexArray, designs: list[TimeDesign], pool: ThreadPool
) -> tuple[FloatArray, float]:
    """Set the covariates of `designs`, and return `drift_statistics` and `drift_scale`."""
    drift_statistics = np.zeros((len(first_minutes), 2), np.float32)

    def fill_block(index: int) -> float:
        bins = users.bins[index]
        rows = users.blocks[index].rows
        bin_sizes = np.diff(bins.indptr).astype(np.float32)
        ages = compute_log_account_age(bins.start_minutes, first_minutes[rows][bins.rows], users.bin_width)
        mean_ages = compute_row_means(bins.rows, bin_sizes, ages, rows.stop - rows.start)
        max_ages = np.zeros_like(mean_ages)
        np.maximum.at(max_ages, bins.rows, ages)
        drift_statistics[rows] = np.column_stack([mean_ages, max_ages])
        covariates = np.subtract(ages, mean_ages[bins.rows], out=designs[index].drift_covariates)
        return float(np.square(covariates) @ bin_sizes)

    sum_of_squares = sum(pool.map(fill_block, range(len(designs))))
    rating_count = sum(int(block.indptr[-1]) for block in users.blocks)
    drift_scale = max((sum_of_squares / rating_count) ** 0.5, 0.1)
    for design in designs:
        design.drift_covariates[:] /= drift_scale
    return drift_statistics, drift_scale


def _finalize_side(
    side: int, data: EntityTimeData, sampler: GibbsSampler, drift_factors: FloatArray
) -> tuple[EntityTimeEffects, float]:
    """Also returns the within-row variance of the total effect."""
    state = sampler.state.sides[side].time_effects
    sample_count = int(sampler.state.time_effect_sample_count)
    shared_values = [sums / np.float32(sample_count) for sums in state.shared_value_sums]
    posterior = sampler.backend.finalize_time_effects(side, shared_values, sample_count, _MIN_EFFECT_RMS)
    keys = data.shared_keys + sampler.backend.get_entity_effect_keys(side)
    values = shared_values + posterior.entity_effect_values
    variances = np.column_stack([1 / state.precisions, state.posterior_variances]).astype(np.float32)
    effects = [
        TimeEffect(data.groupings[index], keys[index], values[index], variances[index])
        for index in np.flatnonzero(posterior.is_significant)
    ]
    size = len(data.first_minutes)
    padded_drift = np.zeros((size, drift_factors.shape[1]), np.float16)
    padded_drift[: len(drift_factors)] = drift_factors
    mean_effects = np.pad(posterior.row_means, (0, size - len(posterior.row_means)))
    result = EntityTimeEffects(data.bin_width, data.first_minutes, mean_effects, padded_drift, effects)
    return result, posterior.within_row_variance
