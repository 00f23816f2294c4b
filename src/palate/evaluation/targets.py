"""The protocol of a ranking evaluation: which users are evaluated, and which items are relevant to each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys, contains_pairs
from palate.data.ratings import Ratings
from palate.exceptions import InvalidParameterError
from palate.models.relevance import RelevanceThreshold
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.validation import validate_choice

RelevanceOption = Literal["all", "liked"]

_DISLIKED_SCALE_FRACTION = 0.45  # Up to 2.5 of 0.5 to 5, 2 of 1 to 5, and 5 of 1 to 10.


@dataclass(frozen=True, eq=False)
class Targets:
    """The distinct test pairs, sorted by user and item, as parallel arrays of shape (pair_count,).

    `users` and `items` are the training ids, followed by those that only the test data has.
    """

    users: IdMap
    items: IdMap
    train: Interactions | None
    relevant: RelevanceOption
    repeats: bool
    user_indices: IndexArray
    item_indices: IndexArray
    is_relevant: Array
    is_disliked: Array | None  # None without ratings.
    is_repeat: Array  # The user has the item in the training data.
    is_known_by_user: Array  # Shape (user_count,).
    evaluated_users: IndexArray  # Ascending: the users with a relevant item, or a sample of them.
    counts: dict[str, int]

    @cached_property
    def known_users(self) -> IndexArray:
        return self.evaluated_users[self.is_known_by_user[self.evaluated_users]]

    @cached_property
    def new_users(self) -> IndexArray:
        return self.evaluated_users[~self.is_known_by_user[self.evaluated_users]]

    @cached_property
    def _keys(self) -> Array:
        return compute_pair_keys(self.user_indices, self.item_indices, len(self.users), len(self.items))

    def find_pairs(self, user_indices: IndexArray, item_indices: IndexArray) -> Array:
        """Return the index of each pair, or UNKNOWN_INDEX. Item indices may exceed `items`."""
        keys = compute_pair_keys(user_indices, item_indices, len(self.users), len(self.items))
        pair_indices = np.searchsorted(self._keys, keys)
        is_match = (self._keys.take(pair_indices, mode="clip") == keys) & (item_indices < len(self.items))
        pair_indices[~is_match] = UNKNOWN_INDEX
        return pair_indices

    def describe_counts(self) -> list[str]:
        """Return a sentence on each part of the test data that the headline metrics omit or cannot reach."""
        counts = self.counts
        notes = []
        if counts["sampled_users"] < counts["known_users"]:
            notes.append(
                f"Lists are evaluated for a random {counts['sampled_users']:,} of the "
                f"{format_count(counts['known_users'], 'known test user')}."
            )
        if counts["new_users"]:
            notes.append(
                f"Reported apart: {format_count(counts['new_users'], 'user')} with no training rows."
            )
        if counts["unknown_item_targets"]:
            notes.append(
                f"Counted as misses: {format_count(counts['unknown_item_targets'], 'target')} "
                "on items that the training data lacks."
            )
        if counts["excluded_targets"] and self.repeats:
            notes.append(
                f"Counted as misses: {format_count(counts['excluded_targets'], 'target')} on items that the "
                "user returned or marked as seen, which lists leave out."
            )
        elif counts["excluded_targets"]:
            notes.append(
                f"Left out: {format_count(counts['excluded_targets'], 'target')} on items that the user "
                "already has, which a list without repeats cannot hold."
            )
        return notes


def build_targets(
    train: Interactions | None,
    test: Interactions,
    *,
    relevant: RelevanceOption | None = None,
    repeats: bool = False,
    max_user_count: int | None = None,
    seed: int = 0,
) -> Targets:
    """Apply the protocol. Without `train`, every user is known and every item is new to its user.

    Args:
        max_user_count: Evaluate a random sample of at most this many known users, and as many new users.
    """
    relevant = _resolve_relevance(relevant, test)
    users = test.users if train is None else train.users.extend(test.users.external_ids)
    items = test.items if train is None else train.items.extend(test.items.external_ids)
    row_users = users.encode(test.users.external_ids).take(test.user_indices)
    row_items = items.encode(test.items.external_ids).take(test.item_indices)
    row_keys = compute_pair_keys(row_users, row_items, len(users), len(items))
    is_relevant_row, is_disliked_row = _classify_rows(train, test, relevant)

    # A pair counts once, and is relevant if any of its rows is.
    keys, pair_by_row = np.unique(row_keys, return_inverse=True)
    user_indices, item_indices = (indices.astype(np.int32) for indices in np.divmod(keys, len(items)))
    is_relevant = np.bincount(pair_by_row[is_relevant_row], minlength=len(keys)) > 0
    is_disliked = None
    if is_disliked_row is not None:
        is_disliked = np.bincount(pair_by_row[is_disliked_row], minlength=len(keys)) > 0

    is_known_by_user = np.full(len(users), train is None)
    is_repeat = np.zeros(len(keys), bool)
    is_seen_only = np.zeros(len(keys), bool)
    is_unknown_item = np.zeros(len(keys), bool)
    if train is not None:
        is_known_by_user[: len(train.users)] = train.user_counts > 0
        is_unknown_item = item_indices >= len(train.items)
        pairs = user_indices, item_indices
        sizes = len(users), len(items)
        is_repeat = contains_pairs(*pairs, train.user_indices, train.item_indices, *sizes)
        if train.seen_only is not None:
            seen_pairs = train.seen_only["user"].to_numpy(), train.seen_only["item"].to_numpy()
            is_seen_only = contains_pairs(*pairs, *seen_pairs, *sizes) & ~is_repeat

    is_known_target = is_relevant & is_known_by_user[user_indices]
    is_excluded = is_seen_only if repeats else is_seen_only | is_repeat
    if not repeats:
        is_relevant &= ~is_excluded
    has_target = np.bincount(user_indices[is_relevant], minlength=len(users)) > 0
    known_users = np.flatnonzero(has_target & is_known_by_user)
    new_users = np.flatnonzero(has_target & ~is_known_by_user)
    rng = np.random.default_rng(seed)
    samples = [_sample_users(group, max_user_count, rng) for group in (known_users, new_users)]
    masks = {
        "targets": is_relevant,
        "repeated_targets": is_repeat,
        "unknown_item_targets": is_unknown_item,
        "excluded_targets": is_excluded,
        "unreachable_targets": is_unknown_item | is_excluded,
    }
    counts = {"known_users": len(known_users), "sampled_users": len(samples[0]), "new_users": len(new_users)}
    counts |= {name: int(np.count_nonzero(mask & is_known_target)) for name, mask in masks.items()}
    return Targets(
        users=users,
        items=items,
        train=train,
        relevant=relevant,
        repeats=repeats,
        user_indices=user_indices,
        item_indices=item_indices,
        is_relevant=is_relevant,
        is_disliked=is_disliked,
        is_repeat=is_repeat,
        is_known_by_user=is_known_by_user,
        evaluated_users=np.sort(np.concatenate(samples)).astype(np.int32),
        counts=counts,
    )


def _resolve_relevance(relevant: RelevanceOption | None, test: Interactions) -> RelevanceOption:
    if relevant is None:
        return "all" if test.values is None else "liked"
    validate_choice("relevant", relevant, get_args(RelevanceOption))
    if relevant == "liked" and test.values is None:
        raise InvalidParameterError(
            "relevant",
            f"{test.source.name} is read as events, with no ratings to tell which items are liked. "
            f"Use {format_option('relevant', 'all')}.",
        )
    return relevant


def _classify_rows(
    train: Interactions | None, test: Interactions, relevant: RelevanceOption
) -> tuple[Array, Array | None]:
    """Return masks of the relevant test rows and, with ratings, of the disliked ones."""
    is_relevant = np.ones(len(test), bool) if test.is_target is None else test.is_target
    requirement = "a test event" + (f" of the type {test.target_event!r}" if test.target_event else "")
    is_disliked = None
    if isinstance(test, Ratings):
        reference = train if isinstance(train, Ratings) else test
        min_liked_rating = RelevanceThreshold.from_ratings(reference.values).min_relevant_rating
        is_liked = test.values >= min_liked_rating
        scale = reference.scale
        max_disliked_rating = scale.low + _DISLIKED_SCALE_FRACTION * (scale.high - scale.low)
        is_disliked = (test.values <= max_disliked_rating) & ~is_liked
        if relevant == "liked":
            is_relevant = is_relevant & is_liked
            requirement = f"a test rating of {min_liked_rating:g} or more"
    if not is_relevant.any():
        raise InvalidParameterError(
            "test", f"No user has {requirement}, so lists cannot be evaluated. Test on more rows."
        )
    return is_relevant, is_disliked


def _sample_users(user_indices: Array, max_user_count: int | None, rng: np.random.Generator) -> Array:
    if max_user_count is None or len(user_indices) <= max_user_count:
        return user_indices
    return rng.choice(user_indices, max_user_count, replace=False)
