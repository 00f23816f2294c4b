"""Ranking by the user's own events, which decay by basket, and then by the trend."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys
from palate.models.base import Query
from palate.models.popularity import PopularityScorer
from palate.models.recency import (
    compute_basket_ages,
    compute_decay,
    decode_half_life,
    encode_half_life,
    index_rows_by_user,
)
from palate.models.refitting import decode_fitted_row_count
from palate.models.scorer import (
    BatchPlan,
    BatchRequest,
    ScoredItems,
    Scorer,
    TopNBlock,
    concatenate_scored_items,
)
from palate.models.selection import compute_ranks, contains_pairs, gather_pairs
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix
from palate.utils.tensor_file import get_validated_array

_HALF_LIVES = (None, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0, 0.5)  # In baskets.
_OTHER_EVENT_WEIGHTS = (0.5, 1.0, 0.1, 4.0)  # Above 1 where a view, not a purchase, precedes a purchase.
_MAX_SELECTION_EVENT_COUNT = 100_000
_VALIDATION_LIST_LENGTH = 10
_TREND_WEIGHT = np.float32(1e-3)  # Small, so that the trend only breaks ties among the user's own items.


class _Events(NamedTuple):
    """Events of one or several users, sorted by user."""

    pair_keys: Array  # From `compute_pair_keys`.
    ages: Array  # In baskets.
    is_target: Array

    def select_rows(self, rows: Array) -> _Events:
        return _Events(self.pair_keys[rows], self.ages[rows], self.is_target[rows])


@dataclass(frozen=True, eq=False)
class RepeatWeights:
    half_life: float | None
    other_event_weight: float  # A target event has a weight of 1.
    fitted_row_count: int

    def compute_event_weights(self, events: _Events) -> Array:
        type_weights = np.where(events.is_target, 1, self.other_event_weight)
        return compute_decay(events.ages, self.half_life) * type_weights

    def to_tensors(self) -> dict[str, Array]:
        return {
            "half_life": encode_half_life(self.half_life),
            "other_event_weight": np.array([self.other_event_weight], np.float64),
            "fitted_row_count": np.array([self.fitted_row_count], np.int64),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array]) -> Self:
        other_event_weight = get_validated_array(tensors, "other_event_weight", np.float64, (1,), (0, 1e3))
        return cls(decode_half_life(tensors), other_event_weight.item(), decode_fitted_row_count(tensors))


def fit_repeat_weights(data: Interactions) -> RepeatWeights:
    """Select the weights that best predict each user's last basket of target events from the earlier ones."""
    weights = RepeatWeights(None, _OTHER_EVENT_WEIGHTS[0], len(data))
    if not data.is_ordered:
        return weights
    if data.feedback == "explicit" or data.repeat_share == 0:  # Every count is 1, so recency decides.
        return replace(weights, half_life=_HALF_LIVES[1])
    events = _gather_events(data, index_rows_by_user(data), _sample_users(data))
    users = events.pair_keys // len(data.items)
    cutoffs = np.full(len(data.users), len(data))
    np.minimum.at(cutoffs, users[events.is_target], events.ages[events.is_target])
    ages = events.ages - cutoffs[users] - 1
    training = events._replace(ages=ages).select_rows(ages >= 0)
    pair_keys, pair_indices = np.unique(training.pair_keys, return_inverse=True)
    is_relevant = np.isin(pair_keys, events.pair_keys[(ages == -1) & events.is_target])
    pair_users = pair_keys // len(data.items)
    ranks = compute_ranks(pair_users)
    discounts = (ranks <= _VALIDATION_LIST_LENGTH) / np.log2(ranks + 1)

    def compute_dcg(candidate: RepeatWeights) -> float:
        scores = np.bincount(pair_indices, candidate.compute_event_weights(training))
        return float(discounts[is_relevant[np.lexsort((-scores, pair_users))]].sum())

    other_event_weights = _OTHER_EVENT_WEIGHTS[:1] if data.is_target is None else _OTHER_EVENT_WEIGHTS
    candidates = (
        RepeatWeights(half_life, other_event_weight, len(data))
        for half_life in _HALF_LIVES
        for other_event_weight in other_event_weights
    )
    return max(candidates, key=compute_dcg)


@dataclass(frozen=True, eq=False)
class RepeatScorer(Scorer):
    """An item of the history scores 1 plus its weighted events. All other items score below 1."""

    data: Interactions
    weights: RepeatWeights
    trend_scores: FloatArray

    @property
    def batch_selector(self) -> Self:
        return self

    @property
    def explainer(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        if item_indices is None:
            item_indices = np.arange(len(self.data.items), dtype=np.int32)
        scores = self._trend_shares.copy()
        _, own = self._score_own_items(self._build_query_events(query))
        scores[own.item_indices] = own.scores
        return ScoredItems(item_indices, scores[item_indices])

    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        """An item of the history is its own reason."""
        return (items.item_indices[:, None] == query.item_indices) * items.scores[:, None]

    def plan_batch(self, request: BatchRequest) -> BatchPlan:
        data = self.data
        trend_scorer = PopularityScorer(data, self._trend_shares)
        trend_plan = trend_scorer.plan_batch(request)
        if request.exclusions[0] is data.user_item_matrix:  # No own item can be listed.
            return trend_plan
        event_index = index_rows_by_user(data)
        shape = len(data.users), len(data.items)

        def select_block(user_indices: IndexArray) -> TopNBlock:
            own_users, own = self._score_own_items(_gather_events(data, event_index, user_indices))
            own_pairs = own_users, own.item_indices
            excluded_rows, excluded_items = gather_pairs(request.exclusions, user_indices)
            is_excluded = contains_pairs((user_indices[excluded_rows], excluded_items), own_pairs, shape)
            is_candidate = request.eligible[own.item_indices] & ~is_excluded
            trend = trend_plan.select_block(user_indices)
            is_new = ~contains_pairs(own_pairs, (trend.user_indices, trend.items.item_indices), shape)
            users = np.concatenate([own_users[is_candidate], trend.user_indices[is_new]])
            items, scores, _ = concatenate_scored_items(
                [own.select_rows(is_candidate), trend.items.select_rows(is_new)]
            )
            order = np.lexsort((items, -data.item_counts[items], -scores, users))
            ranks = compute_ranks(users[order])
            is_listed = ranks <= request.n
            rows = order[is_listed]
            return TopNBlock(users[rows], ranks[is_listed], ScoredItems(items[rows], scores[rows]))

        return BatchPlan(select_block, request.block_size)

    @cached_property
    def _trend_shares(self) -> FloatArray:
        """The trend scores, scaled below 1 by a power of two, which keeps their order exactly."""
        _, exponent = np.frexp(self.trend_scores.max())
        return np.ldexp(self.trend_scores, -exponent)

    def _score_own_items(self, events: _Events) -> tuple[IndexArray, ScoredItems]:
        """Return the user, the item and the score of each distinct pair."""
        pair_keys, pair_indices = np.unique(events.pair_keys, return_inverse=True)
        sums = np.bincount(pair_indices, self.weights.compute_event_weights(events)).astype(np.float32)
        users, items = np.divmod(pair_keys, len(self.data.items))
        scores = 1 + sums * (1 + _TREND_WEIGHT * self._trend_shares[items])
        return users.astype(np.int32), ScoredItems(items.astype(np.int32), scores)

    def _build_query_events(self, query: Query) -> _Events:
        """Return the history as that of user 0, so that a pair key is an item index."""
        history = query.history
        event_count = len(history.item_indices)
        order_columns = [history.timestamps, history.positions]
        if history.is_ordered and history.timestamps is None and history.positions is None:
            order_columns = [np.arange(event_count)]
        ages = compute_basket_ages(np.zeros(event_count), *order_columns)
        is_target = np.ones(event_count, bool)
        if history.event_types is not None and self.data.target_event is not None:
            names = self.data.event_type_names
            target_type = (
                names.index(self.data.target_event) if self.data.target_event in names else len(names)
            )
            is_target = history.event_types == target_type
        return _Events(history.item_indices.astype(np.int64), ages, is_target)


def _gather_events(data: Interactions, event_index: CSRMatrix, user_indices: Array) -> _Events:
    offsets, _ = event_index.gather_rows(user_indices)
    rows = event_index.indices[offsets]
    users = data.user_indices[rows]
    order_columns = [column[rows] for column in (data.timestamps, data.positions) if column is not None]
    is_target = np.ones(len(rows), bool) if data.is_target is None else data.is_target[rows]
    ages = compute_basket_ages(users, *order_columns)
    pair_keys = compute_pair_keys(users, data.item_indices[rows], len(data.users), len(data.items))
    return _Events(pair_keys, ages, is_target)


def _sample_users(data: Interactions) -> Array:
    """Return evenly spaced users among those with a target event and several items."""
    is_informative = np.diff(data.user_item_matrix.indptr) > 1
    if data.is_target is not None:
        is_informative &= np.bincount(data.user_indices[data.is_target], minlength=len(data.users)) > 0
    users = np.flatnonzero(is_informative)
    return users[:: data.user_counts[users].sum() // _MAX_SELECTION_EVENT_COUNT + 1]
