"""Arguments that take one value or several, and the limits on their length."""

from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any

import numpy as np

from palate.exceptions import InvalidParameterError
from palate.utils.options import format_option

MAX_VALUE_COUNT = 2**31  # For an argument with no limit of its own.


def check_length(option: str, values: Sized, limit: int) -> None:
    if len(values) > limit:
        raise InvalidParameterError(
            option,
            f"{format_option(option)} has more than {limit:,} entries, which is the limit. Give fewer.",
        )


def is_collection(source: Any) -> bool:
    """Return whether `source` is an iterable of values, which text is not."""
    return isinstance(source, Iterable) and not isinstance(source, str | bytes)


def collect_values(option: str, source: Any, limit: int = MAX_VALUE_COUNT) -> list[Any]:
    """Return an iterable or a single value as a list. No more than `limit` + 1 values are read."""
    if isinstance(source, np.ndarray) and source.ndim == 0:
        return [source.item()]
    if not is_collection(source):
        return [source]
    values = list(islice(source, limit + 1))
    check_length(option, values, limit)
    return values
