"""Fit and update the item-item model."""

from dataclasses import replace

import numpy as np

from palate.data.interactions import Interactions
from palate.models.item_item.ease import fit_ease
from palate.models.item_item.interaction_index import InteractionIndex, expand_row_indices
from palate.models.item_item.model import EASEModel, ItemItemModel, compute_popularity
from palate.models.item_item.random_walk import fit_neighbor_weights, patch_neighbor_weights
from palate.models.relevance import RelevanceThreshold
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray
from palate.utils.parallel import open_thread_pool
from palate.utils.progress import track_progress
from palate.utils.sparse import CSRMatrix, argsort_descending

MAX_HEAD_SIZE_BY_EFFORT = {"quick": 2048, "default": 4096, "best": 5120}
_EASE_REFIT_FRACTION = 0.2  # An update refits EASE once this fraction of the ratings is new.
_NEIGHBOR_REFIT_FRACTION = 0.03  # The same, for all neighbor weights.
_MIN_PATCH_RATING_COUNT = 500_000  # With fewer ratings, refitting all neighbor weights is fast.


def fit_item_item(ratings: Interactions, max_head_size: int, threads: int | None) -> ItemItemModel:
    """Fit EASE on the most rated items, at most `max_head_size`, and a random walk on all other pairs."""
    ratings = _select_distinct_pairs(ratings)
    rated_item_count = int(np.count_nonzero(ratings.item_counts))
    head_size = min(max_head_size, rated_item_count, int(8 * np.sqrt(len(ratings))))
    head_items = argsort_descending(ratings.item_counts)[:head_size]
    with (
        open_thread_pool(threads) as pool,
        track_progress("Fitting the item-item model", 3, "steps") as advance_progress,
    ):
        index = InteractionIndex(ratings, head_items)
        ease = fit_ease(index, max_head_size, pool, advance_progress)
        neighbor_weights = fit_neighbor_weights(index, ease, pool)
        advance_progress(1)
    return _build_model(ease, neighbor_weights, ratings)


def update_item_item(
    model: ItemItemModel, before: Interactions, after: Interactions, previous_item_indices: IndexArray
) -> ItemItemModel:
    """Update `model`, reusing its weights until they are stale or ratings have been deleted.

    `previous_item_indices` holds, for each item of `after`, its index in `before` or UNKNOWN_INDEX.
    """
    has_same_indices = np.array_equal(
        previous_item_indices[: len(before.items)], np.arange(len(before.items))
    )
    if has_same_indices and len(after) == len(before):
        return _extend_items(model, after)
    before = _select_distinct_pairs(before)
    after = _select_distinct_pairs(after)
    added_count = len(after) - len(before)
    if added_count == 0 and has_same_indices:
        return _extend_items(model, after)
    previous_added_count = model.ease.added_rating_count
    total_added_count = previous_added_count + added_count
    # A deleted user may have had only seen-only rows, and so remove items but no pair.
    has_lost_items = np.count_nonzero(previous_item_indices != UNKNOWN_INDEX) < len(before.items)
    if added_count < 0 or has_lost_items or total_added_count > _EASE_REFIT_FRACTION * len(after):
        return fit_item_item(after, model.ease.max_item_count, None)

    retained_items = np.flatnonzero(previous_item_indices != UNKNOWN_INDEX)
    new_item_indices = np.full(len(before.items), UNKNOWN_INDEX, np.int32)
    new_item_indices[previous_item_indices[retained_items]] = retained_items
    head_items = new_item_indices[model.ease.item_indices]
    ease = replace(model.ease, item_indices=head_items, added_rating_count=total_added_count)

    # Patching keeps the item indices of the weights, which only a deletion changes.
    is_renumbered = not np.array_equal(new_item_indices, np.arange(len(before.items)))
    refit_interval = _NEIGHBOR_REFIT_FRACTION * len(before)
    is_refit_due = previous_added_count // refit_interval != total_added_count // refit_interval
    neighbor_weights = None
    if not is_refit_due and not is_renumbered and len(before) >= _MIN_PATCH_RATING_COUNT:
        previous_item_counts = np.append(before.item_counts, 0)[previous_item_indices]
        neighbor_weights = patch_neighbor_weights(model.neighbor_weights, ease, previous_item_counts, after)
    if neighbor_weights is None:
        with open_thread_pool() as pool:
            neighbor_weights = fit_neighbor_weights(InteractionIndex(after, head_items), ease, pool)
    return _build_model(ease, neighbor_weights, after)


def _extend_items(model: ItemItemModel, data: Interactions) -> ItemItemModel:
    """Append the items that `data` has gained. Its distinct pairs must be those of `model`."""
    padding = 0, len(data.items) - len(model.popularity)
    neighbor_weights = replace(
        model.neighbor_weights, indptr=np.pad(model.neighbor_weights.indptr, padding, "edge")
    )
    # Event counts differ from user counts only for items with events, which keep their popularity.
    extended = _build_model(model.ease, neighbor_weights, data)
    return replace(
        extended, popularity=np.append(model.popularity, extended.popularity[len(model.popularity) :])
    )


def _select_distinct_pairs(data: Interactions) -> Interactions:
    """Return one row for each pair of `data`, with the same indices."""
    if data.repeat_share == 0:
        return data
    matrix = data.user_item_matrix
    user_indices = expand_row_indices(np.diff(matrix.indptr))
    return Interactions(
        users=data.users, items=data.items, user_indices=user_indices, item_indices=matrix.indices
    )


def _build_model(ease: EASEModel, neighbor_weights: CSRMatrix, ratings: Interactions) -> ItemItemModel:
    relevance_threshold = None if ratings.values is None else RelevanceThreshold.from_ratings(ratings.values)
    return ItemItemModel(ease, neighbor_weights, compute_popularity(ratings), relevance_threshold)
