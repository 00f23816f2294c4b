"""Which items a top-N list may contain."""

from dataclasses import dataclass, field

import numpy as np

from palate.data.interactions import Interactions
from palate.models.base import Query
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.sparse import CSRMatrix, build_csr_matrix

NO_ITEMS = np.empty(0, np.int32)
_MIN_REPEAT_SHARE = 0.05  # Fewer repeats than this are more often duplicate rows than a habit.


def are_repeats_common(data: Interactions) -> bool:
    """Return the default of `repeats`: whether lists for `data` may hold items of the user's history."""
    return data.repeat_share >= _MIN_REPEAT_SHARE


@dataclass(frozen=True, eq=False)
class ItemFilter:
    """The only code that excludes a user's history and seen-only items. Scorers exclude nothing else."""

    eligible: Array | None = None  # A mask over all items, or None for all.
    excluded_items: IndexArray = field(default_factory=lambda: NO_ITEMS)  # For every user.
    excluded_by_user: CSRMatrix | None = None
    exclude_history: bool = True

    def get_excluded_items(self, query: Query, data: Interactions) -> IndexArray:
        parts = [self.excluded_items]
        if self.exclude_history:
            parts.append(query.item_indices)
        if self.excluded_by_user is not None and query.user_index != UNKNOWN_INDEX:
            parts.append(self.excluded_by_user.get_row_indices(query.user_index))
        if data.seen_only is not None and query.user_index != UNKNOWN_INDEX:
            parts.append(data.seen_only_matrix.get_row_indices(query.user_index))
        return np.concatenate(parts)

    def build_shared_mask(self, item_count: int) -> Array:
        """Return the mask of the items that are eligible and not excluded for every user."""
        mask = np.ones(item_count, bool) if self.eligible is None else self.eligible.copy()
        mask[self.excluded_items] = False
        return mask

    def get_exclusion_matrices(self, data: Interactions) -> tuple[CSRMatrix, CSRMatrix]:
        """Return the excluded histories and the other excluded pairs, as user × item matrices."""
        empty = build_csr_matrix(NO_ITEMS, NO_ITEMS, np.zeros(len(data.users), np.int64))
        histories = data.user_item_matrix if self.exclude_history else empty
        other_pairs = empty if self.excluded_by_user is None else self.excluded_by_user
        if data.seen_only is not None:
            other_pairs = _concatenate_rows(other_pairs, data.seen_only_matrix)
        return histories, other_pairs


def _concatenate_rows(first: CSRMatrix, second: CSRMatrix) -> CSRMatrix:
    """Return the binary matrix whose rows have the entries of both matrices."""
    insertion_offsets = np.repeat(first.indptr[1:], np.diff(second.indptr))
    indices = np.insert(first.indices, insertion_offsets, second.indices)
    return CSRMatrix(first.indptr + second.indptr, indices, np.empty(0))
