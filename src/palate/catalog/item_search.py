"""Search for items by title, by id and by part of an id."""

import numpy as np
import polars as pl

from palate.catalog.item_lookup import ItemLookup
from palate.data.id_map import cast_ids_to_string
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray


def search_items(catalog: ItemLookup, text: str, n: int) -> IndexArray:
    """Return the indices of up to `n` items whose title or id matches `text`, best first."""
    title_matches = [] if catalog.title_index is None else catalog.title_index.search(text, n).tolist()
    item_ids = catalog.ratings.items
    is_code = not item_ids.external_ids.dtype.is_integer() and any(map(str.isdigit, text))
    if not title_matches or is_code:
        exact_matches, partial_matches = _search_ids(catalog, text, n)
        matches = [*exact_matches, *title_matches, *partial_matches]
        return np.array(list(dict.fromkeys(matches))[:n], np.int32)
    # A word, or a number among integer ids, more likely means a title such as "300".
    id_match = item_ids.get_index(text)
    if id_match != UNKNOWN_INDEX and id_match not in title_matches and len(title_matches) < n:
        title_matches.insert(0, id_match)
    return np.array(title_matches, np.int32)


def _search_ids(catalog: ItemLookup, text: str, n: int) -> tuple[list[int], list[int]]:
    """Return the items whose id equals `text`, and up to `n` whose id contains it, shortest id first.

    Case, spaces and punctuation are ignored, except to break ties.
    """
    query = _normalize_ids(pl.Series([text]))[0]
    exact_index = catalog.ratings.items.get_index(text)
    exact_matches = [] if exact_index == UNKNOWN_INDEX else [exact_index]
    if not query:
        return exact_matches, []
    ids = _normalize_ids(cast_ids_to_string(catalog.ratings.items.external_ids))
    indices = ids.str.contains(query, literal=True).arg_true().to_numpy()
    lengths = ids.gather(indices).str.len_chars().to_numpy()
    order = np.lexsort((-catalog.ratings.item_counts[indices], lengths))[:n]
    exact_matches += indices[lengths == len(query)].tolist()
    return exact_matches, indices[order].tolist()


def _normalize_ids(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.replace_all(r"[\W_]+", "")
