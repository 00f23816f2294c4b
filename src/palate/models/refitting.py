"""When an update refits a ranking baseline, and when it keeps the fitted parameters."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from palate.utils.arrays import Array
from palate.utils.tensor_file import get_validated_array

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

MIN_INCREMENTAL_ROW_COUNT = 50_000  # With fewer rows, a refit is fast.
_REFIT_GROWTH = 1.05


def is_refit_due(fitted_row_count: int, change: InteractionsChange) -> bool:
    """A deletion always refits, so that no parameter depends on a deleted user."""
    row_count = len(change.ratings)
    if change.removed_count or row_count < max(fitted_row_count, MIN_INCREMENTAL_ROW_COUNT):
        return True
    return row_count > _REFIT_GROWTH * fitted_row_count


def decode_fitted_row_count(tensors: Mapping[str, Array]) -> int:
    return get_validated_array(tensors, "fitted_row_count", np.int64, (1,), (0, 2**62)).item()
