"""Event histories in compressed sparse row layout: a whole training log, or a batch of queries."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from palate.utils.arrays import Array, FloatArray, IndexArray, TimestampArray
from palate.utils.sparse import compute_indptr

_OPTIONAL_COLUMNS = ("timestamps", "positions", "ratings", "event_types", "weights")


@dataclass(frozen=True, eq=False)
class Histories:
    """History `h` is the events `indptr[h] : indptr[h + 1]`, oldest first if `is_ordered`.

    Attributes:
        timestamps: Unix seconds, with no missing values.
        positions: Ascending within a history. Events with equal positions are one basket.
        ratings: NaN for an event with no rating.
        event_types: Indices of event types.
        weights: Positive counts, quantities or durations.
    """

    indptr: Array
    item_indices: IndexArray
    is_ordered: bool
    timestamps: TimestampArray | None = None
    positions: Array | None = None
    ratings: FloatArray | None = None
    event_types: Array | None = None
    weights: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.indptr)

    @cached_property
    def rows(self) -> IndexArray:
        """The history that each event belongs to."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    @cached_property
    def lags(self) -> Array:
        """The number of later events in each event's history."""
        last_offsets = (self.indptr[1:] - 1).astype(np.int32)
        return np.repeat(last_offsets, self.lengths) - np.arange(len(self.item_indices), dtype=np.int32)

    @cached_property
    def is_basket_start(self) -> Array:
        """Whether each event starts a basket. Without `positions`, every event is a basket of its own."""
        is_start = np.ones(len(self.item_indices), bool)
        if self.positions is not None:
            is_start[1:] = (self.positions[1:] != self.positions[:-1]) | (self.rows[1:] != self.rows[:-1])
        return is_start

    @cached_property
    def basket_lags(self) -> Array:
        """The number of later baskets in each event's history."""
        if self.positions is None:
            return self.lags
        basket_numbers = np.cumsum(self.is_basket_start)
        return basket_numbers[self.indptr[1:][self.rows] - 1] - basket_numbers

    def select_events(self, mask: Array) -> Histories:
        """Return the same histories with only the events in `mask`."""
        lengths = np.bincount(self.rows[mask], minlength=len(self))
        return self._select(compute_indptr(lengths), mask)

    def slice_events(self, starts: Array, stops: Array) -> Histories:
        """Return one history for each range of event offsets."""
        return self._select(compute_indptr(stops - starts), expand_ranges(starts, stops))

    def select_rows(self, rows: Array) -> Histories:
        return self.slice_events(self.indptr[rows], self.indptr[rows + 1])

    def _select(self, indptr: Array, events: Array) -> Histories:
        columns = {name: getattr(self, name) for name in _OPTIONAL_COLUMNS}
        selected = {name: column[events] for name, column in columns.items() if column is not None}
        return replace(self, indptr=indptr, item_indices=self.item_indices[events], **selected)


def expand_ranges(starts: Array, stops: Array) -> Array:
    """Return the concatenation of `arange(start, stop)` over all ranges."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
