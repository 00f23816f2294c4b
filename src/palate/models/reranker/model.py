"""The fitted two-stage ranker."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker import codec
from palate.models.reranker.backend import (
    Backend,
    NumPyBackend,
    RetrievalRequest,
    compute_retrieval_scores,
    gather_edge_weights,
)
from palate.models.reranker.features import FeatureExtractor, QueryBatch
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_graph import RETRIEVAL
from palate.models.reranker.network import RankingNetwork
from palate.models.selection import contains_pairs
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.parallel import make_batch_slices, single_threaded_blas
from palate.utils.sparse import CSRMatrix
from palate.utils.tensor_file import add_prefix, get_section, get_validated_array

_CANDIDATES_PER_BATCH = 1024  # Bounds the memory of a very long list.
_SMALL_CATALOG_SIZE = 300  # Up to this many eligible items are all scored.
_MAX_LOGIT = 40


@dataclass(frozen=True, eq=False)
class Reranker:
    """Both stages, and what an update needs to keep them current.

    Scoring limits BLAS to one thread, since more would change the rounding and only slow small products.

    Attributes:
        network: None if there was too little data to learn from. The retrieval score then ranks.
        session_network: Predicts the very next event, where `network` predicts a time window.
        trend_scales: The time constants of the item trends, in seconds.
        first_timestamp: Replaces a missing timestamp.
        network_event_count: The size of the log when the networks were fitted.
        signal_event_count: The same for the collaborative signals.
    """

    extractor: FeatureExtractor
    network: RankingNetwork | None
    session_network: RankingNetwork | None
    candidate_count: int
    trend_scales: tuple[float, ...]
    first_timestamp: int
    network_event_count: int
    signal_event_count: int

    def prepare_queries(self, histories: Histories, backend: Backend) -> QueryBatch:
        with single_threaded_blas:
            return self.extractor.prepare_queries(histories, backend)

    def score_candidates(
        self,
        batch: QueryBatch,
        is_eligible: Array | None,
        excluded: CSRMatrix,
        min_count: int,
        is_session: bool,
        backend: Backend,
    ) -> tuple[IndexArray, FloatArray]:
        """Return `min_count` or more candidates per query, padded with UNKNOWN_INDEX, and their scores."""
        graph = self.extractor.signals.graph
        network = self._get_network(is_session)
        with single_threaded_blas:
            request = self.extractor.build_request(batch, is_eligible, excluded)
            count = eligible_count = len(request.prior_order)
            if eligible_count > _SMALL_CATALOG_SIZE:
                count = min(max(self.candidate_count, min_count), eligible_count)
            if network is None:
                return backend.retrieve(graph, request, max(count, 1))
            if 0 < count == eligible_count:
                candidates = _list_eligible_items(request)
            else:
                candidates, _ = backend.retrieve(graph, request, max(count, 1))
            return candidates, self._compute_probabilities(network, batch, candidates, backend)

    def score_items(self, batch: QueryBatch, item_indices: IndexArray, is_session: bool) -> FloatArray:
        """Return the scores of any items for a batch of one query. They equal those of `score_candidates`."""
        network = self._get_network(is_session)
        with single_threaded_blas:
            if network is None:
                no_exclusions = CSRMatrix(np.zeros(2, np.int64), item_indices[:0], np.zeros(0))
                request = self.extractor.build_request(batch, None, no_exclusions)
                return compute_retrieval_scores(self.extractor.signals.graph, request, 0)[item_indices]
            distinct_items, slots = np.unique(item_indices, return_inverse=True)
            return self._compute_probabilities(network, batch, distinct_items[None], NumPyBackend())[0, slots]

    def compute_edge_contributions(
        self, batch: QueryBatch, item_indices: IndexArray
    ) -> tuple[IndexArray, FloatArray]:
        """Return one query's window, and each event's term in the graph scores of distinct `item_indices`."""
        window_items = batch.weighted.window_items[0]
        weights = batch.weighted.window_weights[0] @ self.extractor.retrieval_blend
        edge_weights = gather_edge_weights(self.extractor.signals.graph, window_items, item_indices)
        return window_items, edge_weights[RETRIEVAL] * weights

    def to_tensors(self) -> dict[str, Array]:
        tensors = codec.encode_extractor(self.extractor) | {
            "candidate_count": np.array(self.candidate_count, np.int64),
            "trend_scales": np.array(self.trend_scales, np.float64),
            "first_timestamp": np.array(self.first_timestamp, np.int64),
            "event_counts": np.array([self.network_event_count, self.signal_event_count], np.int64),
        }
        for key, network in ("network", self.network), ("session_network", self.session_network):
            if network is not None:
                tensors |= add_prefix(key, codec.encode_network(network))
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array], item_count: int, item_item: ItemItemModel) -> Self:
        extractor = codec.decode_extractor(tensors, item_count, item_item)
        scale_count = 2 * len(extractor.weighting.time_scales)
        trend_scales = get_validated_array(
            tensors, "trend_scales", np.float64, (scale_count,), codec.TIME_SCALE_BOUNDS
        )
        event_counts = get_validated_array(tensors, "event_counts", np.int64, (2,), (0, 2**31))
        return cls(
            extractor,
            codec.decode_network(get_section("network", tensors), extractor),
            codec.decode_network(get_section("session_network", tensors), extractor),
            int(get_validated_array(tensors, "candidate_count", np.int64, (), (1, 1024))),
            tuple(trend_scales.tolist()),
            int(get_validated_array(tensors, "first_timestamp", np.int64, (), codec.TIMESTAMP_BOUNDS)),
            *event_counts.tolist(),
        )

    def _get_network(self, is_session: bool) -> RankingNetwork | None:
        return self.session_network if is_session and self.session_network is not None else self.network

    def _compute_probabilities(
        self, network: RankingNetwork, batch: QueryBatch, candidates: IndexArray, backend: Backend
    ) -> FloatArray:
        logits = np.empty(candidates.shape, np.float32)
        for columns in make_batch_slices(candidates.shape[1], _CANDIDATES_PER_BATCH):
            features = self.extractor.extract(batch, np.ascontiguousarray(candidates[:, columns]), backend)
            logits[:, columns] = network.compute_logits(features)
        return 1 / (1 + np.exp(-logits.clip(-_MAX_LOGIT, _MAX_LOGIT)))


def _list_eligible_items(request: RetrievalRequest) -> IndexArray:
    """Return all eligible items for each query, with UNKNOWN_INDEX in place of its excluded ones."""
    query_count = len(request.window_items)
    queries = np.arange(query_count)
    excluded_pairs = np.repeat(queries, np.diff(request.excluded_indptr)), request.excluded_items
    items = np.tile(request.prior_order, query_count)
    pairs = np.repeat(queries, len(request.prior_order)), items
    items[contains_pairs(excluded_pairs, pairs, (query_count, len(request.prior)))] = UNKNOWN_INDEX
    return items.reshape(query_count, -1)
