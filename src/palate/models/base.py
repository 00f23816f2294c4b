"""The types that all models share. They use internal indices, and unclipped ratings in the data's unit."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from palate.parameters import Effort
from palate.utils.arrays import Array, FloatArray, IndexArray, TimestampArray


@dataclass(frozen=True)
class FitOptions:
    """The validated keywords of `palate.fit`. A value of None is derived from the size of the data."""

    effort: Effort = "default"
    seed: int = 0
    threads: int | None = None
    rank: int | None = None
    sweeps: int | None = None
    penalty: float | None = None
    cluster: str | None = None
    checkpoint: Path | None = None  # Where a long fit saves its state.
    resume: bool = False
    clip: bool = True
    lists: bool = True


class UserHistory(NamedTuple):
    """One user's interactions with their repeats, oldest first: the fields of `UserEvents`, and `is_ordered`.

    A column is None if the data lacks it. If `is_ordered` is False, the order of the rows means nothing.
    """

    item_indices: IndexArray
    ratings: FloatArray | None = None
    timestamps: TimestampArray | None = None  # Unix seconds; MISSING_TIMESTAMP where a row has none.
    positions: Array | None = None  # Equal positions are one basket.
    event_types: IndexArray | None = None  # Indices into `event_type_names`, or UNKNOWN_INDEX.
    weights: FloatArray | None = None
    is_ordered: bool = False


@dataclass(frozen=True, eq=False)
class Query:
    """The user to score items for.

    Attributes:
        user_index: UNKNOWN_INDEX for a cold-start user.
        item_indices: The history's distinct items, ascending, so that sums do not depend on the row order.
        ratings: Aligned with `item_indices`: ratings, or event counts for an event log.
        load_history: Supplies `history` on first use, so only scorers that read it decode timestamps.
        is_session: Whether `history=` supplied or extended the history, so it is not the training data's.
    """

    user_index: int
    item_indices: IndexArray
    ratings: FloatArray
    load_history: Callable[[], UserHistory] | None = None
    is_session: bool = False
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def history(self) -> UserHistory:
        if self.load_history is None:
            return UserHistory(self.item_indices, self.ratings)
        return self.load_history()

    @property
    def is_empty(self) -> bool:
        return len(self.item_indices) == 0

    def memoize[Value](self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        """Compute a scorer's value once. A boosted or a group's list scores one query several times."""
        if key not in self._cache:
            self._cache[key] = compute_value()
        return cast("Value", self._cache[key])


class PredictiveDistribution(NamedTuple):
    mean: FloatArray
    sd: FloatArray  # Of the observed rating, so it includes the noise.


class Attribution(NamedTuple):
    """Terms that sum to the predicted mean of each queried item."""

    baseline: FloatArray
    per_rating: FloatArray  # Shape (item_count, history_length).
    time: FloatArray
    remainder: FloatArray


class FactorMatrices(NamedTuple):
    """A predictor as two matrix products: one gives the mean, the other the variance."""

    user_factors: FloatArray
    item_factors: FloatArray
    user_variance_factors: FloatArray
    item_variance_factors: FloatArray


class Component(Protocol):
    """A fitted, immutable part of a model. It is one section of the model file."""

    def to_tensors(self) -> dict[str, Array]: ...


type Components = Mapping[str, Component]  # By section name.


class RatingPredictor(Protocol):
    """The capability to predict ratings. It must not import Numba."""

    def predict(
        self, user_indices: IndexArray, item_indices: IndexArray, timestamps: TimestampArray | None, /
    ) -> PredictiveDistribution:
        """Either index may be UNKNOWN_INDEX. Without `timestamps`, predict the user's next rating."""

    def predict_for_query(self, query: Query, item_indices: IndexArray, /) -> PredictiveDistribution:
        """Equal to `predict` for a known user. A cold-start user is folded in from their ratings."""

    def compute_contributions(self, query: Query, item_indices: IndexArray, /) -> Attribution: ...

    def get_item_embeddings(self) -> FloatArray | None:
        """Return the item factors, shape (item_count, rank), by descending variance; None without any."""


class ItemSimilarity(Protocol):
    def compute_similarities(self, item_index: int) -> Array:
        """Return the similarity of every item to `item_index`, shape (item_count,)."""
