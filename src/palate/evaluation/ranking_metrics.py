"""Top-N metrics of lists given as rows of user, rank and item, whoever made them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from palate.evaluation.confidence import Estimate, build_estimate, estimate_mean
from palate.evaluation.targets import Targets
from palate.exceptions import InvalidParameterError
from palate.ranking.top_n import MAX_LIST_LENGTH
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.validation import validate_integer

USER_METRICS = ("ndcg", "recall", "precision", "hit_rate", "mrr")  # Means of one value per user.
RANKING_METRICS = (*USER_METRICS, "coverage")
METRIC_TYPES = dict.fromkeys((*RANKING_METRICS, "disliked", "value", "gain", "low", "high"), pl.Float64)


class RankedLists(NamedTuple):
    """One row per recommendation, in the indices of `Targets`. A user's items and ranks are distinct."""

    user_indices: IndexArray
    ranks: Array  # From 1.
    item_indices: IndexArray


class UserScores(NamedTuple):
    """The metrics of the users who have a target in one group, as arrays of shape (user_count,)."""

    user_indices: IndexArray
    target_counts: Array
    metrics: dict[str, Array]


@dataclass(frozen=True, eq=False)
class ListScores:
    """One ranker's lists, scored at the cutoff `k`. A user with no list scores 0."""

    targets: Targets
    k: int
    lists: RankedLists  # Of the evaluated users, up to rank `k`.
    pair_indices: Array  # Of each row of `lists` in `targets`, or UNKNOWN_INDEX.
    catalogue_size: int

    @cached_property
    def is_hit(self) -> Array:
        """A mask over the rows of `lists`."""
        return np.append(self.targets.is_relevant, False)[self.pair_indices]

    @cached_property
    def target_ranks(self) -> Array:
        """The rank of each pair of `targets` in its user's list, or 0."""
        ranks = np.zeros(len(self.targets.user_indices) + 1, np.int64)  # Ends with UNKNOWN_INDEX.
        ranks[self.pair_indices] = self.lists.ranks
        return ranks[:-1]

    @cached_property
    def is_headline_target(self) -> Array:
        """A mask over the pairs of `targets`: the relevant items of the evaluated known users."""
        return self._select_targets(self.targets.known_users)

    @cached_property
    def by_user(self) -> UserScores:
        """The metrics of the known users."""
        return self._score_users(self.is_headline_target)

    @cached_property
    def list_counts(self) -> Array:
        """The number of known users' lists that hold each catalogue item."""
        item_indices = self.lists.item_indices[self._is_known_row]
        return np.bincount(item_indices, minlength=self.catalogue_size)[: self.catalogue_size]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Each of RANKING_METRICS over the known users."""
        estimates = {name: estimate_mean(values) for name, values in self.by_user.metrics.items()}
        return estimates | {"coverage": self._estimate_coverage()}

    @property
    def summary(self) -> dict[str, Any]:
        metrics = {name: estimate.value for name, estimate in self.estimates.items()}
        return metrics | {"disliked": self._compute_disliked_share(), "users": len(self.by_user.user_indices)}

    def summarize_groups(self) -> list[dict[str, Any]]:
        """Return one row for each group with targets. The item groups divide the known users' targets."""
        targets = self.targets
        groups = {
            "known users": self.by_user,
            "new users": self._score_users(self._select_targets(targets.new_users)),
        }
        if targets.repeats:
            groups["new items"] = self._score_users(self.is_headline_target & ~targets.is_repeat)
            groups["repeated items"] = self._score_users(self.is_headline_target & targets.is_repeat)
        return [
            {"group": group, "users": len(scores.user_indices), "targets": int(scores.target_counts.sum())}
            | {name: float(values.mean()) for name, values in scores.metrics.items()}
            for group, scores in groups.items()
            if len(scores.user_indices)
        ]

    @cached_property
    def _is_known_row(self) -> Array:
        return self.targets.is_known_by_user[self.lists.user_indices]

    def _select_targets(self, user_indices: IndexArray) -> Array:
        is_selected = _build_user_mask(self.targets, user_indices)
        return self.targets.is_relevant & is_selected[self.targets.user_indices]

    def _score_users(self, is_target: Array) -> UserScores:
        target_users = self.targets.user_indices[is_target]
        ranks = self.target_ranks[is_target]
        starts = np.flatnonzero(np.diff(target_users, prepend=UNKNOWN_INDEX))  # Pairs are sorted by user.
        target_counts = np.diff(starts, append=len(target_users))
        is_hit = ranks > 0
        ranks = np.maximum(ranks, 1)
        hit_counts = np.add.reduceat(is_hit, starts, dtype=np.int64)
        dcg = np.add.reduceat(is_hit / np.log2(ranks + 1), starts)
        ideal_lengths = np.minimum(target_counts, self.k)
        ideal_dcg_by_length = np.cumsum(1 / np.log2(np.arange(ideal_lengths.max(initial=0)) + 2))
        metrics = {
            "ndcg": dcg / ideal_dcg_by_length[ideal_lengths - 1],
            "recall": hit_counts / target_counts,
            "precision": hit_counts / self.k,
            "hit_rate": (hit_counts > 0).astype(np.float64),
            "mrr": np.maximum.reduceat(is_hit / ranks, starts),
        }
        return UserScores(target_users[starts], target_counts, metrics)

    def _estimate_coverage(self) -> Estimate:
        known_users = self.targets.known_users
        if len(known_users) == 0:
            return Estimate(None, None, None)
        # Leaving a user out uncovers the items that are in no other list.
        is_listed_once = np.append(self.list_counts == 1, False)
        is_sole_row = self._is_known_row & is_listed_once.take(self.lists.item_indices, mode="clip")
        sole_counts = np.bincount(self.lists.user_indices[is_sole_row], minlength=len(self.targets.users))
        influences = sole_counts[known_users] / self.catalogue_size
        coverage = int(np.count_nonzero(self.list_counts)) / self.catalogue_size
        return build_estimate(coverage, influences - influences.mean())

    def _compute_disliked_share(self) -> float | None:
        targets = self.targets
        is_listed = (self.target_ranks > 0) & targets.is_known_by_user[targets.user_indices]
        if targets.is_disliked is None or not is_listed.any():
            return None
        return float(targets.is_disliked[is_listed].mean())


def score_lists(targets: Targets, lists: RankedLists, k: int) -> ListScores:
    """Score the first `k` ranks. Item indices from `len(targets.items)` on are items of no data set."""
    is_scored = _build_user_mask(targets, targets.evaluated_users)[lists.user_indices] & (lists.ranks <= k)
    if targets.train is None:
        catalogue_size = max(len(targets.items), int(lists.item_indices.max(initial=0)) + 1)
    else:
        catalogue_size = len(targets.train.items)
    if not is_scored.all():
        lists = RankedLists(*(column[is_scored] for column in lists))
    pair_indices = targets.find_pairs(lists.user_indices, lists.item_indices)
    return ListScores(targets, k, lists, pair_indices, catalogue_size)


def parse_cutoffs(n: int | Iterable[int]) -> list[int]:
    """Return the distinct cutoffs of the keyword `n`, ascending."""
    values = list(n) if isinstance(n, Iterable) and not isinstance(n, str | bytes) else [n]
    if not values:
        raise InvalidParameterError("n", "n is empty. Give at least one list length, such as 10.")
    return sorted({validate_integer("n", value, 1, MAX_LIST_LENGTH) for value in values})


def build_metric_table(rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    """Return `rows` as a frame whose metrics are floats even if all are null."""
    overrides = {name: dtype for name, dtype in METRIC_TYPES.items() if rows and name in rows[0]}
    return pl.DataFrame(rows, schema_overrides=overrides)


def drop_empty_columns(table: pl.DataFrame) -> pl.DataFrame:
    return table.select(column for column in table if column.count())


def _build_user_mask(targets: Targets, user_indices: IndexArray) -> Array:
    mask = np.zeros(len(targets.users) + 1, bool)  # The last entry is for UNKNOWN_INDEX.
    mask[user_indices] = True
    return mask
