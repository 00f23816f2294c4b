"""The fitted state of stage one. It is plain data, and holds no event later than its cutoff."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.item_graph import ItemGraph
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.sparse import argsort_descending


class ItemEmbeddings(NamedTuple):
    """A truncated SVD of the item graph: int8 unit vectors, shape (item_count, rank), and their norms."""

    directions: Array
    norms: FloatArray


class DenseWeights(NamedTuple):
    """Int8 weights between the head items. `head_positions` maps an item to its row and column, or to -1."""

    head_positions: IndexArray
    weights: Array
    step: float


class UserIndex(NamedTuple):
    """An inverted index of the training histories, for user-based nearest neighbors.

    Item `i` occurs at the event offsets `postings[posting_indptr[i] : posting_indptr[i + 1]]`, or a sample.
    """

    history_indptr: Array
    event_items: IndexArray
    event_users: IndexArray
    posting_indptr: Array
    postings: IndexArray


@dataclass(frozen=True, eq=False)
class CollaborativeSignals:
    """The signals that relate items to each other. They are costly to fit, and change slowly.

    Attributes:
        item_counts: The events of each item when the signals were fitted, at least 1.
        next_item_weights: A ridge regression of each item on the decayed history before it.
        ease: Retrieves head items where the data has no order.
    """

    item_counts: FloatArray
    graph: ItemGraph
    embeddings: ItemEmbeddings
    next_item_weights: DenseWeights | None = None
    user_index: UserIndex | None = None
    ease: ItemItemModel | None = None


@dataclass(frozen=True, eq=False)
class ItemStatistics:
    """The signals of single items. They are cheap, so every cutoff and every update computes them again.

    Attributes:
        features: Shape (item_count, feature_count).
        prior: From 0 to 1: the recent popularity with timestamps, and otherwise the popularity.
        timestamp: The cutoff in Unix seconds, or 0 without timestamps.
    """

    features: FloatArray
    prior: FloatArray
    timestamp: int

    @cached_property
    def prior_order(self) -> IndexArray:
        return argsort_descending(self.prior)
