"""Items that are named by id or title, or by the paths of files. This module imports no table reader."""

import os
from collections.abc import Sequence

from palate.arguments.limits import collect_values, is_collection
from palate.catalog.catalog import Catalog
from palate.exceptions import InvalidParameterError
from palate.parameters import MAX_BASKET_SIZE, ExternalId
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.progress import warn


def find_items(catalog: Catalog, item: ExternalId | Sequence[ExternalId], *, skip_unknown: bool) -> list[int]:
    """Return the distinct, ascending indices of `item`. With `skip_unknown`, one known item is enough."""
    references = collect_values("item", item, MAX_BASKET_SIZE)
    if not references:
        raise InvalidParameterError("item", "item is an empty list. Give at least one id or title.")
    for reference in references:
        if reference is None or is_collection(reference):
            raise InvalidParameterError(
                "item", f"item takes an id or a title, not {truncate_repr(reference)}."
            )
    if skip_unknown:
        unknown = [reference for reference in references if _is_unknown(catalog, reference)]
        if 0 < len(unknown) < len(references):
            count = format_count(len(unknown), "item")
            warn(f"The model does not know {count} of the basket, such as {truncate_repr(unknown[0])}.")
            references = [reference for reference in references if reference not in unknown]
    return sorted(set(map(catalog.find_item, references)))


def is_path_list(source: object) -> bool:
    """Return whether `source` is a path object, or a list of them. JSON cannot hold one."""
    entries = source if isinstance(source, list | tuple) else [source]
    return bool(entries) and all(isinstance(entry, os.PathLike) for entry in entries)


def _is_unknown(catalog: Catalog, reference: ExternalId) -> bool:
    is_id = catalog.ratings.items.get_index(reference) != UNKNOWN_INDEX
    return not is_id and not catalog.find_by_title(str(reference))
