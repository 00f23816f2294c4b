"""`Ratings`, the view of a log with one latest rating per user-item pair."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.exceptions import InvalidParameterError
from palate.parameters import Feedback
from palate.utils.arrays import FloatArray
from palate.utils.formatting import format_count
from palate.utils.sparse import CSRMatrix, build_csr_matrix


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    @classmethod
    def from_ratings(cls, values: FloatArray) -> Scale:
        return cls(float(values.min()), float(values.max()))


def parse_scale(value: Scale | str | Sequence[float]) -> Scale:
    """Parse a (low, high) pair, or text such as `1-5`, `0.5,5` or `-10 to 10`."""
    if isinstance(value, Scale):
        return value
    number_pattern = r"([-+]?\d*\.?\d+)"
    bounds: Sequence[str | float] = value
    if isinstance(value, str):
        match = re.fullmatch(rf"\s*{number_pattern}\s*(?:to|\.\.|[-–,:; ])\s*{number_pattern}\s*", value)
        bounds = match.groups() if match else ()
    try:
        low, high = map(float, bounds)
    except TypeError, ValueError:
        low = high = math.nan
    if not -1e38 <= low < high <= 1e38:  # A model file requires float32 bounds.
        raise InvalidParameterError(
            "scale", f"The scale {value!r} is not a lowest and a highest rating. Write it like 1-5."
        )
    return Scale(low, high)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ratings(Interactions):
    """At most one rating per user-item pair, in input order."""

    values: FloatArray
    scale: Scale
    # Earlier ratings of repeated pairs, for splits by time; never saved. Columns: user and item (ids),
    # row (the index of the row that it preceded), and each other row column under its field name.
    superseded: pl.DataFrame | None = None

    def __repr__(self) -> str:
        return f"Ratings({self.source.name}: {self.describe()})"

    @property
    def feedback(self) -> Feedback:
        return "explicit"

    @property
    def row_noun(self) -> str:
        return "rating"

    @cached_property
    def repeat_share(self) -> float:
        return 0.0

    @cached_property
    def user_item_matrix(self) -> CSRMatrix:
        """The ratings as a CSR matrix of shape (user_count, item_count)."""
        return build_csr_matrix(self.user_indices, self.item_indices, self.user_counts, self.values)

    def describe(self) -> str:
        """Return the counts and the scale, in one line."""
        user_count = int(np.count_nonzero(self.user_counts))
        item_count = int(np.count_nonzero(self.item_counts))
        noun = "simulated rating" if self.source.simulated else "rating"
        return (
            f"{format_count(len(self), noun)} from {self.scale} "
            f"by {format_count(user_count, 'user')} of {format_count(item_count, 'item')}"
        )

    def _reindex(
        self, columns: dict[str, Any], tags: pl.DataFrame | None, seen_only: pl.DataFrame | None
    ) -> Self:
        ratings = super()._reindex(columns, tags, seen_only)
        if self.superseded is None:
            return ratings
        # Row 0 still puts each rating before the one that superseded it.
        return replace(ratings, superseded=self.superseded.with_columns(row=0))
