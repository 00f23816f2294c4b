"""Measures how far incremental updates have moved the training data since the last full fit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.data.merge import InteractionsChange
from palate.data.ratings import Ratings
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray
from palate.utils.tensor_file import get_validated_array

_REFIT_FRACTION = 0.15  # Total weight per training rating above which a full fit is required.
_RESOLVE_FRACTION = 0.5  # Correction weight per rating above which a user or item is folded in again.
_OUTLIER_Z_SCORE = 2  # An added rating further from the mean weighs more than 1.
_MAX_WEIGHT = 1e12  # Exceeds any refit threshold, and keeps sums finite in float32.


@dataclass(frozen=True, eq=False)
class Staleness:
    """Accumulated weights of changes. An ordinary added, removed or corrected rating weighs 1.

    A large correction or an outlier weighs its squared size, as the error of a Newton step is second-order.
    """

    total: float
    by_user: FloatArray  # Corrections since each user was last folded in; last entry for UNKNOWN_INDEX.
    by_item: FloatArray

    @classmethod
    def create_empty(cls, ratings: Ratings) -> Self:
        by_user = np.zeros(len(ratings.users) + 1, np.float32)
        by_item = np.zeros(len(ratings.items) + 1, np.float32)
        return cls(0.0, by_user, by_item)

    def add_changes(
        self, before: Ratings, change: InteractionsChange[Ratings], rating_mean: float, rating_std: float
    ) -> Staleness:
        """Return a copy, indexed like `change.ratings`, that includes the changes since `before`."""
        after = change.ratings
        by_user = self.by_user[np.append(change.previous_user_indices, UNKNOWN_INDEX)]
        by_item = self.by_item[np.append(change.previous_item_indices, UNKNOWN_INDEX)]
        if len(after) < len(before):
            return Staleness(self.total + len(before) - len(after), by_user, by_item)
        corrected = np.flatnonzero(after.values[: len(before)] != before.values)
        corrections = after.values[corrected].astype(float) - before.values[corrected]
        correction_weights = _compute_weights(corrections / rating_std)
        np.add.at(by_user, after.user_indices[corrected], correction_weights)
        np.add.at(by_item, after.item_indices[corrected], correction_weights)
        deviations = after.values[len(before) :].astype(float) - rating_mean
        addition_weights = _compute_weights(deviations / (_OUTLIER_Z_SCORE * rating_std))
        total = self.total + correction_weights.sum() + addition_weights.sum()
        return Staleness(float(total), by_user, by_item)

    def requires_refit(self, ratings: Ratings) -> bool:
        return self.total > _REFIT_FRACTION * len(ratings)

    def to_tensors(self) -> dict[str, Array]:
        return {"total": np.array(self.total), "by_user": self.by_user, "by_item": self.by_item}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], user_count: int, item_count: int) -> Self:
        bounds = (0, _MAX_WEIGHT)
        return cls(
            float(get_validated_array(tensors, "total", np.float64, (), bounds)),
            get_validated_array(tensors, "by_user", np.float32, (user_count + 1,), bounds),
            get_validated_array(tensors, "by_item", np.float32, (item_count + 1,), bounds),
        )


def pop_stale_rows(correction_weights: FloatArray, rating_counts: Array) -> Array:
    """Return a mask of the users or items to fold in again, and reset their `correction_weights` in place."""
    is_stale = correction_weights[:-1] > _RESOLVE_FRACTION * rating_counts
    correction_weights[np.flatnonzero(is_stale)] = 0
    return is_stale


def _compute_weights(z_scores: Array) -> Array:
    return np.clip(np.square(z_scores), 1, _MAX_WEIGHT)
