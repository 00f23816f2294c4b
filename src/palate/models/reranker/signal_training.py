"""Fit stage one to a log, or to the part of it that was known at a cutoff."""

from dataclasses import dataclass, replace

import numpy as np

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.config import RerankerConfig
from palate.models.reranker.embedding_training import fit_item_embeddings
from palate.models.reranker.graph_training import build_user_index, fit_item_graph, sample_postings
from palate.models.reranker.histories import Histories
from palate.models.reranker.holdout import Fold
from palate.models.reranker.item_statistics import compute_item_statistics
from palate.models.reranker.next_item_training import fit_next_item_weights
from palate.models.reranker.signals import CollaborativeSignals, ItemEmbeddings, ItemStatistics, UserIndex
from palate.models.reranker.weighting import Weighting
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray
from palate.utils.parallel import ThreadPool

_MAX_NEIGHBOR_POSTING_COUNT = 400


@dataclass(frozen=True, eq=False)
class TrainingLog:
    """One history for each user index. Without order, each history must be shuffled.

    Attributes:
        event_counts: By item index. It is 0 for an item that only the catalogue has.
        is_repeat: Whether each event's user had its item before. None if repeats are too rare to learn.
        is_target: The events that are to be predicted. None means all.
    """

    histories: Histories
    event_counts: Array
    is_repeat: Array | None = None
    is_target: Array | None = None

    def __len__(self) -> int:
        return len(self.histories.item_indices)

    @property
    def item_count(self) -> int:
        return len(self.event_counts)

    @property
    def active_item_count(self) -> int:
        return int(np.count_nonzero(self.event_counts))


@dataclass(frozen=True, eq=False)
class SignalFitter:
    log: TrainingLog
    weighting: Weighting
    trend_scales: tuple[float, ...]
    uses_user_index: bool
    reference_item_count: int
    config: RerankerConfig
    seed: int
    pool: ThreadPool

    def fit_signals(self, is_known: Array | None, ease: ItemItemModel | None) -> CollaborativeSignals:
        """Fit the signals to the events in the mask `is_known`, or to all."""
        histories, user_index, item_counts = self._index_events(is_known)
        graph = fit_item_graph(user_index, histories.is_ordered, self.config.graph, self.pool)
        is_sequential = histories.is_ordered and not self.trend_scales
        embeddings = fit_item_embeddings(
            graph, item_counts, is_sequential, self.config.rank, self.seed, self.pool
        )
        signals = CollaborativeSignals(item_counts, graph, embeddings, ease=ease)
        if is_sequential:
            weights = fit_next_item_weights(histories, item_counts, self.config.head_size, self.pool)
            signals = replace(signals, next_item_weights=weights)
        if self.uses_user_index:
            signals = replace(signals, user_index=sample_postings(user_index, _MAX_NEIGHBOR_POSTING_COUNT))
        return signals

    def extend_signals(
        self, signals: CollaborativeSignals, ease: ItemItemModel | None
    ) -> CollaborativeSignals:
        """Add the items that the log has gained, with no edges."""
        added_count = self.log.item_count - len(signals.item_counts)

        def append_rows(array: Array, value: float = 0) -> Array:
            return np.pad(array, [(0, added_count)] + [(0, 0)] * (array.ndim - 1), constant_values=value)

        graph = signals.graph._replace(indptr=np.pad(signals.graph.indptr, (0, added_count), "edge"))
        user_index = signals.user_index
        if user_index is not None:
            posting_indptr = np.pad(user_index.posting_indptr, (0, added_count), "edge")
            user_index = user_index._replace(posting_indptr=posting_indptr)
        dense = signals.next_item_weights
        if dense is not None:
            dense = dense._replace(head_positions=append_rows(dense.head_positions, UNKNOWN_INDEX))
        embeddings = ItemEmbeddings(*map(append_rows, signals.embeddings))
        item_counts = append_rows(signals.item_counts, 1)
        return CollaborativeSignals(item_counts, graph, embeddings, dense, user_index, ease)

    def connect_isolated_items(self, signals: CollaborativeSignals) -> CollaborativeSignals:
        """Fit the graph again if an item with no edges shares a history with another event."""
        histories = self.log.histories
        is_isolated = np.diff(signals.graph.indptr) == 0
        isolated_events = np.flatnonzero(is_isolated[histories.item_indices])
        owners = np.searchsorted(histories.indptr, isolated_events, side="right") - 1
        if not (histories.lengths[owners] > 1).any():
            return signals
        _, user_index, item_counts = self._index_events(None)
        graph = fit_item_graph(user_index, histories.is_ordered, self.config.graph, self.pool)
        return replace(signals, item_counts=item_counts, graph=graph)

    def compute_statistics(self, fold: Fold | None) -> ItemStatistics:
        """Return the item statistics at the cutoff of `fold`, or at the end of the log."""
        log = self.log
        histories = log.histories
        if fold is not None:
            stops, timestamp = fold.known_stops, fold.timestamp
        else:
            stops = histories.indptr[1:]
            timestamp = 0 if histories.timestamps is None else int(histories.timestamps.max())
        return compute_item_statistics(
            histories,
            stops,
            log.is_repeat,
            log.item_count,
            self.reference_item_count,
            self.weighting,
            self.trend_scales,
            timestamp,
        )

    def _index_events(self, is_known: Array | None) -> tuple[Histories, UserIndex, FloatArray]:
        log = self.log
        if self.trend_scales and log.is_repeat is not None:
            # Over a time window repeats have features of their own, and would only crowd the graph.
            is_known = ~log.is_repeat if is_known is None else is_known & ~log.is_repeat
        histories = Histories(log.histories.indptr, log.histories.item_indices, log.histories.is_ordered)
        if is_known is not None:
            histories = histories.select_events(is_known)
        event_counts = np.bincount(histories.item_indices, minlength=log.item_count)
        return (
            histories,
            build_user_index(histories, event_counts),
            np.maximum(event_counts, 1).astype(np.float32),
        )
