"""The `Scorer` protocol, which every model implements, and its optional capabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from palate.models.base import PredictiveDistribution, Query
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix


class ScoredItems(NamedTuple):
    item_indices: IndexArray
    scores: FloatArray  # Higher is better.
    predictions: PredictiveDistribution | None = None  # Only if scoring computed them.

    def select_rows(self, rows: Array) -> ScoredItems:
        predictions = self.predictions
        if predictions is not None:
            predictions = PredictiveDistribution(predictions.mean[rows], predictions.sd[rows])
        return ScoredItems(self.item_indices[rows], self.scores[rows], predictions)


def concatenate_scored_items(parts: Sequence[ScoredItems]) -> ScoredItems:
    item_indices = np.concatenate([part.item_indices for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    predictions = [part.predictions for part in parts if part.predictions is not None]
    if not predictions:
        return ScoredItems(item_indices, scores)
    mean = np.concatenate([prediction.mean for prediction in predictions])
    sd = np.concatenate([prediction.sd for prediction in predictions])
    return ScoredItems(item_indices, scores, PredictiveDistribution(mean, sd))


class TopNBlock(NamedTuple):
    """Several users' top-N lists, one row per recommendation, sorted by user and rank."""

    user_indices: IndexArray
    ranks: Array  # From 1.
    items: ScoredItems


type BlockSelector = Callable[[IndexArray], TopNBlock]  # Takes ascending user indices.


@dataclass(frozen=True, eq=False)
class BatchRequest:
    """A request for the top `n` items of `user_count` known users.

    Attributes:
        eligible: A mask over all items.
        eligible_items: The same items as indices, by descending rating count.
        exclusions: Two user × item matrices of pairs that must not be recommended. Either may be empty.
        block_size: The most users in one block.
        select_individually: Ranks one user at a time, for the users that a fast path cannot settle.
    """

    n: int
    user_count: int
    eligible: Array
    eligible_items: IndexArray
    exclusions: tuple[CSRMatrix, CSRMatrix]
    block_size: int
    select_individually: BlockSelector


class BatchPlan(NamedTuple):
    select_block: BlockSelector  # Called from several threads.
    block_size: int


class TopNSelector(Protocol):
    def select_top_n(
        self, query: Query, n: int, eligible: Array | None, excluded_items: IndexArray
    ) -> ScoredItems:
        """Return the best `n` items in the mask `eligible` (None for all) and not in `excluded_items`."""


class BatchSelector(Protocol):
    def plan_batch(self, request: BatchRequest) -> BatchPlan | None:
        """Return a fast path that gives the single-query results, or None if none suits `request`."""


class Explainer(Protocol):
    def compute_contributions(self, query: Query, items: ScoredItems) -> Array:
        """Return how much each history item raises each score, shape (item_count, history_length)."""


class Scorer(Protocol):
    """Scores items for a query. Subclass it to inherit None for each optional capability."""

    def score_items(self, query: Query, item_indices: IndexArray | None) -> ScoredItems:
        """Score `item_indices` (None for all items), in their order. Items of the history are scored too."""

    @property
    def top_n_selector(self) -> TopNSelector | None:
        """Without one, all eligible items are scored."""
        return None

    @property
    def batch_selector(self) -> BatchSelector | None:
        """Without one, users are ranked one at a time."""
        return None

    @property
    def explainer(self) -> Explainer | None:
        return None
