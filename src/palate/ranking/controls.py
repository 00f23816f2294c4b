"""Boosts, diversity, novelty and caps, as wrappers of any `Scorer`."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from palate.models.base import Query
from palate.models.scorer import (
    BatchPlan,
    BatchRequest,
    ScoredItems,
    Scorer,
    TopNBlock,
    concatenate_scored_items,
)
from palate.models.selection import sort_and_truncate
from palate.ranking.filters import ItemFilter
from palate.ranking.top_n import TopNRanker, build_request_filter, concatenate_lists
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray

_MIN_PAGE_SIZE = 48  # The ranker scores twice as many candidates, which it does for any list.
_MIN_POOL_SIZE = 60
_MAX_DIVERSIFIED_COUNT = 500  # Greedy selection is quadratic, so later ranks keep their order.
# Chosen on validation rows with benchmarks/list_controls.py.
_DIVERSITY_WEIGHT = 1.1
_NOVELTY_WEIGHT = 0.5

# Returns the best items of the wrapped scorer, given their number and the mask of the eligible items.
type _PageReader = Callable[[int, Array | None], ScoredItems]


class Cap(NamedTuple):
    """A list has at most `limit` items with the same value in a catalog column."""

    value_indices: IndexArray  # Shape (item_count,). UNKNOWN_INDEX for no value, which is never capped.
    limit: int


class ListControls(NamedTuple):
    factors: FloatArray | None
    diversity: float
    novelty: float
    item_vectors: FloatArray | None
    caps: Sequence[Cap]

    def wrap_scorer(self, ranker: TopNRanker, scorer: Scorer) -> Scorer:
        """Return `scorer` itself if no control is set, so that its fast paths apply."""
        if self.factors is not None:
            scorer = BoostedScorer(ranker, scorer, self.factors)
        if self.diversity or self.novelty:
            scorer = DiversifiedScorer(ranker, scorer, self.diversity, self.novelty, self.item_vectors)
        if self.caps:
            scorer = CappedScorer(ranker, scorer, self.caps)
        return scorer


@dataclass(frozen=True, eq=False)
class _ScorerWrapper(Scorer):
    """Builds a list from pages of the ranking of `scorer`. In a batch, the first pages use its fast path."""

    ranker: TopNRanker
    scorer: Scorer

    @property
    def top_n_selector(self) -> Self:
        return self

    @property
    def batch_selector(self) -> Self:
        return self

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        return self.scorer.score_items(query, item_indices)

    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        def read_page(size: int, mask: Array | None) -> ScoredItems:
            item_filter = ItemFilter(mask, excluded_items, exclude_history=False)
            return self.ranker.select_top_n(self.scorer, query, size, item_filter)

        return self._build_list(read_page(self._get_first_page_size(n), eligible), n, eligible, read_page)

    def plan_batch(self, request: BatchRequest) -> BatchPlan | None:
        plan = self.ranker.plan_inner_batch(self.scorer, request, self._get_first_page_size(request.n))
        if plan is None:
            return None

        def read_page(user_index: int, size: int, mask: Array | None) -> ScoredItems:
            query = self.ranker.build_query(user_index)
            return self.ranker.select_top_n(self.scorer, query, size, build_request_filter(request, mask))

        def select_block(user_indices: IndexArray) -> TopNBlock:
            pages = plan.select_block(user_indices)
            stops = np.searchsorted(pages.user_indices, user_indices, side="right")
            lists = []
            for user_index, (start, stop) in zip(user_indices.tolist(), pairwise([0, *stops]), strict=True):
                page = pages.items.select_rows(np.arange(start, stop))
                lists.append(
                    self._build_list(page, request.n, request.eligible, partial(read_page, user_index))
                )
            return concatenate_lists(user_indices, lists)

        return BatchPlan(select_block, plan.block_size)

    @abstractmethod
    def _build_list(
        self, page: ScoredItems, n: int, eligible: Array | None, read_page: _PageReader
    ) -> ScoredItems:
        """Return the top `n`, given the first `page` of the ranking of the `eligible` items."""

    def _get_first_page_size(self, n: int) -> int:
        return max(_MIN_PAGE_SIZE, 2 * n)

    def _build_unread_mask(self, eligible: Array | None, page: ScoredItems) -> Array:
        return ItemFilter(eligible, page.item_indices).build_shared_mask(len(self.ranker.ratings.items))


@dataclass(frozen=True, eq=False)
class BoostedScorer(_ScorerWrapper):
    """Multiplies each score by its item's factor. A negative score is divided, so that it rises too."""

    factors: FloatArray  # Positive, shape (item_count,).

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        return self._boost_items(self.scorer.score_items(query, item_indices))

    def _build_list(
        self, page: ScoredItems, n: int, eligible: Array | None, read_page: _PageReader
    ) -> ScoredItems:
        """Read the unboosted ranking in pages. A page's last score is an upper bound for the unread items."""
        page_size = self._get_first_page_size(n)
        pages = []
        while True:
            pages.append(self._boost_items(page))
            best = sort_and_truncate(concatenate_scored_items(pages), n, self.ranker.ratings.item_counts)
            if len(page.scores) < page_size:
                return best
            last_score = page.scores[-1]
            upper_bounds = last_score * self.factors if last_score >= 0 else last_score / self.factors
            eligible = self._build_unread_mask(eligible, page) & (upper_bounds > best.scores[-1])
            if not eligible.any():
                return best
            page_size *= 2
            page = read_page(page_size, eligible)

    def _boost_items(self, items: ScoredItems) -> ScoredItems:
        factors = self.factors[items.item_indices]
        return items._replace(
            scores=np.where(items.scores < 0, items.scores / factors, items.scores * factors)
        )


@dataclass(frozen=True, eq=False)
class CappedScorer(_ScorerWrapper):
    """Skips each item that would exceed one of `caps`, and fills the list from further down."""

    caps: Sequence[Cap]

    def _build_list(
        self, page: ScoredItems, n: int, eligible: Array | None, read_page: _PageReader
    ) -> ScoredItems:
        page_size = self._get_first_page_size(n)
        counters: list[Counter[int]] = [Counter() for _ in self.caps]
        parts = []
        missing_count = n
        while True:
            rows = self._accept_items(page.item_indices, counters, missing_count)
            parts.append(page.select_rows(rows))
            missing_count -= len(rows)
            if missing_count == 0 or len(page.scores) < page_size:
                return concatenate_scored_items(parts)
            eligible = self._build_unread_mask(eligible, page)
            for cap, counter in zip(self.caps, counters, strict=True):
                full_values = [value for value, count in counter.items() if count == cap.limit]
                eligible &= ~np.isin(cap.value_indices, full_values)
            page = read_page(page_size, eligible)

    def _accept_items(self, item_indices: IndexArray, counters: list[Counter[int]], n: int) -> Array:
        """Return the first `n` rows that exceed no cap, and add their values to `counters`."""
        rows: list[int] = []
        values_by_cap = [cap.value_indices[item_indices].tolist() for cap in self.caps]
        for row, values in enumerate(zip(*values_by_cap, strict=True)):
            entries = list(zip(self.caps, counters, values, strict=True))
            if any(counter[value] == cap.limit for cap, counter, value in entries):
                continue
            for _, counter, value in entries:
                if value != UNKNOWN_INDEX:
                    counter[value] += 1
            rows.append(row)
            if len(rows) == n:
                break
        return np.array(rows, np.intp)


@dataclass(frozen=True, eq=False)
class DiversifiedScorer(_ScorerWrapper):
    """Reorders the best items by maximal marginal relevance, with a penalty on popularity.

    The scores are unchanged, so they need not descend.
    """

    diversity: float
    novelty: float
    item_vectors: FloatArray | None  # Shape (item_count, rank). None if `diversity` is 0.

    def _build_list(
        self, page: ScoredItems, n: int, eligible: Array | None, read_page: _PageReader
    ) -> ScoredItems:
        if len(page.item_indices) == 0:
            return page
        popularity = np.log1p(self.ranker.ratings.item_counts[page.item_indices])
        utilities = _scale_to_unit_range(page.scores)
        utilities -= _NOVELTY_WEIGHT * _compute_gain(self.novelty) * _scale_to_unit_range(popularity)
        order = np.argsort(-utilities, kind="stable")
        if self.item_vectors is not None:
            head = order[:_MAX_DIVERSIFIED_COUNT]
            weight = _DIVERSITY_WEIGHT * _compute_gain(self.diversity)
            selected = _select_greedily(
                utilities[head], self.item_vectors[page.item_indices[head]], weight, n
            )
            order = np.append(head[selected], order[_MAX_DIVERSIFIED_COUNT:])
        return page.select_rows(order[:n])

    def _get_first_page_size(self, n: int) -> int:
        return max(_MIN_POOL_SIZE, 3 * n)


def _compute_gain(strength: float) -> float:
    """Map a strength of 0, 0.5 and 1 to 0, 1 and 4."""
    return 2 * strength / (1.5 - strength)


def _scale_to_unit_range(values: Array) -> Array:
    values = values.astype(np.float64)
    return (values - values.min()) / (np.ptp(values) or 1)


def _select_greedily(utilities: Array, item_vectors: FloatArray, weight: float, n: int) -> list[int]:
    """Return up to `n` rows, greedily by utility less `weight` × mean similarity to the selected rows."""
    similarities = np.einsum("ik,jk->ij", item_vectors, item_vectors)
    # Standardized, so that `weight` means the same for any embedding.
    spread = similarities[~np.eye(len(utilities), dtype=bool)].std() if len(utilities) > 1 else 0
    similarities /= 4 * max(spread, 0.01)
    utilities = utilities.copy()
    similarity_sums = np.zeros(len(utilities))
    selected = []
    for selected_count in range(min(n, len(utilities))):
        best = int(np.argmax(utilities - weight * similarity_sums / max(selected_count, 1)))
        selected.append(best)
        similarity_sums += similarities[best]
        utilities[best] = -np.inf
    return selected
