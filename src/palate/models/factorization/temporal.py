"""Fitted time effects and user factor drift, after timeSVD++ (Koren 2009). Times are in whole minutes.

A row's mean effect over its own ratings is included in its bias, so a prediction without a timestamp
needs only `time_effect_variance`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from palate.models.factorization.factor_table import MAX_MAGNITUDE, MAX_VARIANCE, compute_dot_products
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray, TimestampArray
from palate.utils.tensor_file import CorruptFileError, add_prefix, get_section, get_validated_array

SECONDS_PER_MINUTE = 60
MINUTES_PER_DAY = 1440
_MAX_MINUTE = 2**30
_EFFECT_BOUNDS = (-MAX_MAGNITUDE, MAX_MAGNITUDE)

# Values of `TimeGrouping.code`. Model files store these numbers.
PER_ENTITY = 0  # One group per row and period.
PER_PERIOD = 1  # One group per period, shared by all rows.
PER_AGE = 2  # One group per logarithmic interval of time since the row's first rating.


class TimeGrouping(NamedTuple):
    """Assigns ratings to the groups of one time effect."""

    code: int
    period_minutes: int

    def compute_keys(self, rows: IndexArray, minutes: IndexArray, first_minutes: IndexArray) -> Array:
        """Return each rating's int64 group key. `first_minutes` is indexed by row."""
        periods = (minutes // self.period_minutes).astype(np.int64)
        if self.code == PER_ENTITY:
            return rows.astype(np.int64) << 32 | periods
        if self.code == PER_AGE:
            ages = np.maximum(periods - first_minutes[rows] // self.period_minutes, 0)
            return (3 * np.log2(1 + ages)).astype(np.int64)
        return periods


class TimeEffect(NamedTuple):
    """One additive term per group."""

    grouping: TimeGrouping
    keys: Array  # Ascending.
    values: FloatArray
    variances: FloatArray  # (2,): the prior variance, for an unseen group, and the posterior variance.

    def look_up_keys(self, keys: Array) -> tuple[FloatArray, FloatArray]:
        """Return the mean and variance of the effect for each of `keys`."""
        positions, is_found = find_keys(self.keys, keys)
        return self.values[positions] * is_found, self.variances[is_found.view(np.uint8)]

    def reindex(self, new_indices: Array) -> TimeEffect:
        """Map each row to `new_indices[row]`, and drop the rows that map to UNKNOWN_INDEX."""
        if self.grouping.code != PER_ENTITY:
            return self
        keys = new_indices[self.keys >> 32] << 32 | self.keys & 0xFFFFFFFF
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        return self._replace(keys=keys[order], values=self.values[order])

    def to_tensors(self) -> dict[str, Array]:
        return {"keys": self.keys, "values": self.values, "doubts": self.variances}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], grouping: TimeGrouping, row_count: int) -> TimeEffect:
        keys = get_validated_array(tensors, "keys", np.int64, (None,), (0, (row_count << 32) - 1))
        if not len(keys) or not grouping.period_minutes:
            raise CorruptFileError("a time effect has no groups or a period of 0")
        values = get_validated_array(tensors, "values", np.float32, keys.shape, _EFFECT_BOUNDS)
        variances = get_validated_array(tensors, "doubts", np.float32, (2,), (0, MAX_VARIANCE))
        return cls(grouping, keys, values, variances)


@dataclass(frozen=True, eq=False)
class EntityTimeEffects:
    """The time effects of one side. Arrays have one row per index, and a last row for UNKNOWN_INDEX."""

    bin_width: int
    first_minutes: IndexArray  # Of each row's first rating, or UNKNOWN_INDEX.
    mean_effects: FloatArray  # Over each row's ratings.
    drift_factors_float16: Array
    effects: list[TimeEffect]

    @cached_property
    def drift_factors(self) -> FloatArray:
        return self.drift_factors_float16.astype(np.float32)

    def predict_effects(self, rows: IndexArray, minutes: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return the total effect, relative to the row's mean effect, and its variance."""
        bin_starts = minutes // self.bin_width * self.bin_width
        mean = -self.mean_effects[rows]
        variance = np.zeros(len(rows), np.float32)
        for effect in self.effects:
            keys = effect.grouping.compute_keys(rows, bin_starts, self.first_minutes)
            effect_mean, effect_variance = effect.look_up_keys(keys)
            mean += effect_mean
            variance += effect_variance
        return mean * (self.first_minutes[rows] != UNKNOWN_INDEX), variance

    def reindex(self, previous_indices: IndexArray) -> EntityTimeEffects:
        existed = previous_indices != UNKNOWN_INDEX
        new_indices = np.full(len(self.first_minutes), UNKNOWN_INDEX, np.int64)
        new_indices[previous_indices[existed]] = np.flatnonzero(existed)
        effects = [effect.reindex(new_indices) for effect in self.effects]
        rows = np.append(previous_indices, UNKNOWN_INDEX)
        return EntityTimeEffects(
            bin_width=self.bin_width,
            first_minutes=self.first_minutes[rows],
            mean_effects=self.mean_effects[rows],
            drift_factors_float16=self.drift_factors_float16[rows],
            effects=[effect for effect in effects if len(effect.keys)],
        )

    def to_tensors(self) -> dict[str, Array]:
        groupings = [(effect.grouping.code, effect.grouping.period_minutes) for effect in self.effects]
        tensors: dict[str, Array] = {
            "grain": np.array(self.bin_width, np.int64),
            "first": self.first_minutes,
            "offset": self.mean_effects,
            "drift": self.drift_factors_float16,
            "kinds": np.array(groupings, np.int64).reshape(-1, 2),
        }
        for index, effect in enumerate(self.effects):
            tensors |= add_prefix(str(index), effect.to_tensors())
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], row_count: int, drift_rank: int | None) -> Self:
        size = row_count + 1
        groupings = get_validated_array(tensors, "kinds", np.int64, (None, 2), (0, _MAX_MINUTE)).tolist()
        return cls(
            bin_width=int(get_validated_array(tensors, "grain", np.int64, (), (1, _MAX_MINUTE))),
            first_minutes=get_validated_array(
                tensors, "first", np.int32, (size,), (UNKNOWN_INDEX, _MAX_MINUTE)
            ),
            mean_effects=get_validated_array(tensors, "offset", np.float32, (size,), _EFFECT_BOUNDS),
            drift_factors_float16=get_validated_array(tensors, "drift", np.float16, (size, drift_rank)),
            effects=[
                TimeEffect.from_tensors(
                    get_section(str(index), tensors), TimeGrouping(code, period), row_count
                )
                for index, (code, period) in enumerate(groupings)
            ],
        )


@dataclass(frozen=True, eq=False)
class TemporalEffects:
    origin: int  # The Unix time of minute 0, in seconds.
    last_minute: int  # Of the last training rating.
    users: EntityTimeEffects
    items: EntityTimeEffects
    drift_statistics: FloatArray  # (user_count + 1, 2): each user's mean and maximum log account age.
    time_effect_variance: float  # Of the total effect around a row's mean effect.

    def predict_effects(
        self, user_indices: IndexArray, item_indices: IndexArray, timestamps: TimestampArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the terms to add to the predicted mean and variance.

        Trends rarely persist, so a timestamp outside the training period is treated as missing.
        """
        mean = np.zeros(len(user_indices), np.float32)
        variance = np.full(len(user_indices), self.time_effect_variance, np.float32)
        minutes = convert_to_minutes(timestamps, self.origin)
        in_range = np.flatnonzero((timestamps >= self.origin) & (minutes <= self.last_minute))
        users = user_indices[in_range]
        items = item_indices[in_range]
        minutes = minutes[in_range]
        user_mean, user_variance = self.users.predict_effects(users, minutes)
        item_mean, item_variance = self.items.predict_effects(items, minutes)
        drift = compute_drift_covariates(
            minutes, self.users.first_minutes[users], self.users.bin_width, self.drift_statistics[users]
        )
        drift *= compute_dot_products(self.users.drift_factors, self.items.drift_factors, users, items)
        mean[in_range] = user_mean + item_mean + drift
        variance[in_range] = user_variance + item_variance
        return mean, variance

    def reindex(self, previous_user_indices: IndexArray, previous_item_indices: IndexArray) -> Self:
        return replace(
            self,
            users=self.users.reindex(previous_user_indices),
            items=self.items.reindex(previous_item_indices),
            drift_statistics=self.drift_statistics[np.append(previous_user_indices, UNKNOWN_INDEX)],
        )

    def to_tensors(self) -> dict[str, Array]:
        return {
            "origin": np.array(self.origin),
            "last": np.array(self.last_minute),
            "spread": np.array(self.time_effect_variance),
            "journey": self.drift_statistics,
            **add_prefix("users", self.users.to_tensors()),
            **add_prefix("items", self.items.to_tensors()),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], user_count: int, item_count: int) -> Self:
        users = EntityTimeEffects.from_tensors(get_section("users", tensors), user_count, None)
        drift_rank = users.drift_factors_float16.shape[1]
        return cls(
            origin=int(get_validated_array(tensors, "origin", np.int64, (), (-(2**60), 2**60))),
            last_minute=int(get_validated_array(tensors, "last", np.int64, (), (0, _MAX_MINUTE))),
            users=users,
            items=EntityTimeEffects.from_tensors(get_section("items", tensors), item_count, drift_rank),
            drift_statistics=get_validated_array(
                tensors, "journey", np.float32, (user_count + 1, 2), (0, MAX_MAGNITUDE)
            ),
            time_effect_variance=float(
                get_validated_array(tensors, "spread", np.float64, (), (0, MAX_VARIANCE))
            ),
        )


def convert_to_minutes(timestamps: TimestampArray, origin: int) -> IndexArray:
    """Return the minutes since `origin`, clipped to [0, _MAX_MINUTE]."""
    clipped = np.clip(timestamps, origin, origin + _MAX_MINUTE * SECONDS_PER_MINUTE)
    return ((clipped - origin) // SECONDS_PER_MINUTE).astype(np.int32)


def compute_log_account_age(minutes: IndexArray, first_minutes: IndexArray, bin_width: int) -> FloatArray:
    """Return log(1 + bins since the user's first rating). Preferences drift fastest at the start."""
    return np.log1p(np.maximum(minutes // bin_width - first_minutes // bin_width, 0), dtype=np.float32)


def compute_drift_covariates(
    minutes: IndexArray, first_minutes: IndexArray, bin_width: int, drift_statistics: FloatArray
) -> FloatArray:
    """Return the log account age, capped at the user's last rating and centered on the user's mean."""
    mean_age, max_age = drift_statistics.T
    return np.minimum(compute_log_account_age(minutes, first_minutes, bin_width), max_age) - mean_age


def find_keys(sorted_keys: Array, query_keys: Array) -> tuple[Array, Array]:
    """Return a valid position in `sorted_keys` for each of `query_keys`, and whether the key is there."""
    positions = np.minimum(np.searchsorted(sorted_keys, query_keys), len(sorted_keys) - 1)
    return positions, sorted_keys[positions] == query_keys
