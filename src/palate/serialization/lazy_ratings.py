"""The training data of a loaded model, which decodes each column on first access."""

from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from palate.data.interactions import ROW_COLUMNS, Interactions, UserEvents
from palate.data.pair_keys import count_grouped_pairs, count_indices
from palate.data.ratings import Ratings
from palate.serialization.row_codec import PackedRows
from palate.utils.arrays import MISSING_TIMESTAMP, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix

_USER_EVENT_FIELDS = ("values", "timestamps", "positions", "event_types", "weights")


class LazyInteractions(Interactions):
    """One user's top-N needs only that user's rows, so loading decodes no whole column.

    A copy from `dataclasses.replace` has every column and no packed rows, and acts as its base class.
    """

    packed_rows: PackedRows | None = None
    _is_in_sequence_order = False

    @classmethod
    def from_packed_rows(cls, packed_rows: PackedRows, is_in_sequence_order: bool, **fields: Any) -> Self:
        """`fields` are the fields other than ROW_COLUMNS, and any cached properties that are known."""
        data = object.__new__(cls)  # The dataclass constructor would require the columns.
        vars(data).update(fields, packed_rows=packed_rows, _is_in_sequence_order=is_in_sequence_order)
        return data

    def __len__(self) -> int:
        return super().__len__() if self.packed_rows is None else len(self.packed_rows.item_indices)

    @property
    def is_ordered(self) -> bool:
        if self.packed_rows is None:
            return super().is_ordered
        return "timestamps" in self.packed_rows.columns or "positions" in self.packed_rows.columns

    @cached_property
    def user_counts(self) -> Array:
        if self.packed_rows is None:
            return super().user_counts
        return np.diff(self.packed_rows.user_indptr)

    @cached_property
    def item_counts(self) -> Array:
        if self.packed_rows is None:
            return super().item_counts
        return count_indices(self.packed_rows.item_indices, len(self.items))

    @cached_property
    def sequence_order(self) -> IndexArray:
        return np.arange(len(self), dtype=np.int32) if self._is_in_sequence_order else super().sequence_order

    @cached_property
    def user_item_matrix(self) -> CSRMatrix:
        if self.packed_rows is None:
            return super().user_item_matrix
        return count_grouped_pairs(
            self.packed_rows.user_indptr, self.packed_rows.item_indices, len(self.items)
        )

    def get_user_history(self, user_index: int) -> tuple[IndexArray, FloatArray]:
        if self.packed_rows is None:
            return super().get_user_history(user_index)
        item_indices, values = cast("list[Any]", self.packed_rows.decode_user(user_index, ["values"]))
        if values is not None:
            return item_indices, values
        distinct_items, counts = np.unique(item_indices, return_counts=True)
        return distinct_items, counts.astype(np.float32)

    def get_user_events(self, user_index: int) -> UserEvents:
        if self.packed_rows is None or not self._is_in_sequence_order:
            return super().get_user_events(user_index)
        return UserEvents._make(self.packed_rows.decode_user(user_index, _USER_EVENT_FIELDS))


class LazyRatings(LazyInteractions, Ratings):
    @cached_property
    def user_item_matrix(self) -> CSRMatrix:
        if self.packed_rows is None:
            return super().user_item_matrix
        return CSRMatrix(self.packed_rows.user_indptr, self.item_indices, self.values)


class _LazyColumn:
    """Decodes a column on first access, and caches it in the instance, which then takes precedence."""

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name

    def __get__(self, data: LazyInteractions | None, owner: type) -> Any:
        if data is None:
            return self
        assert data.packed_rows is not None
        return vars(data).setdefault(self._field_name, data.packed_rows.decode_column(self._field_name))


for _field_name in ROW_COLUMNS:
    setattr(LazyInteractions, _field_name, _LazyColumn(_field_name))


def find_newest_timestamp(data: Interactions) -> int | None:
    """Return the latest time, or None if no row has one. Loaded data does not keep the decoded column."""
    packed_rows = data.packed_rows if isinstance(data, LazyInteractions) else None
    timestamps = data.timestamps if packed_rows is None else packed_rows.decode_column("timestamps")
    newest = MISSING_TIMESTAMP if timestamps is None else timestamps.max()
    return None if newest == MISSING_TIMESTAMP else int(newest)
