"""The tensors of the two-stage ranker in a model file. Decoding checks every index that a kernel follows."""

import numpy as np

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.backend import NumPyBackend
from palate.models.reranker.features import FeatureExtractor
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_graph import ADJACENT, COSINE, ItemGraph
from palate.models.reranker.network import NetworkWeights, RankingNetwork
from palate.models.reranker.signals import (
    CollaborativeSignals,
    DenseWeights,
    ItemEmbeddings,
    ItemStatistics,
    UserIndex,
)
from palate.models.reranker.weighting import Weighting
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.sparse import compute_indptr
from palate.utils.tensor_file import CorruptFileError, add_prefix, get_section, get_validated_array

type Tensors = dict[str, Array]

TIMESTAMP_BOUNDS = (-(2**61), 2**61)
TIME_SCALE_BOUNDS = (1, 2**62)
_VALUE_BOUNDS = (-1e12, 1e12)
_MAX_WINDOW_LENGTH = 4096
_MAX_EVENT_TYPE_COUNT = 16
_MAX_RANK = 1024


def encode_extractor(extractor: FeatureExtractor) -> Tensors:
    signals = extractor.signals
    statistics = extractor.statistics
    item_dtype = np.uint16 if len(signals.item_counts) <= 2**16 else np.int32
    tensors = add_prefix("weighting", _encode_weighting(extractor.weighting)) | {
        "has_repeats": np.array(extractor.has_repeats),
        "uses_ease": np.array(signals.ease is not None),
        "item_counts": signals.item_counts,
        "graph.edge_counts": np.diff(signals.graph.indptr).astype(np.uint8),
        "graph.neighbors": signals.graph.neighbors.astype(item_dtype, copy=False),
        "graph.codes": signals.graph.codes,
        "embeddings.directions": signals.embeddings.directions,
        "embeddings.norms": signals.embeddings.norms,
        "statistics.features": statistics.features,
        "statistics.prior": statistics.prior,
        "statistics.timestamp": np.array(statistics.timestamp, np.int64),
    }
    if (dense := signals.next_item_weights) is not None:
        tensors["next_item.head_positions"] = dense.head_positions
        tensors["next_item.weights"] = dense.weights
        tensors["next_item.step"] = np.array(dense.step, np.float64)
    if (index := signals.user_index) is not None:
        tensors["user_index.history_lengths"] = np.diff(index.history_indptr).astype(np.int32)
        tensors["user_index.event_items"] = index.event_items.astype(item_dtype, copy=False)
        tensors["user_index.posting_counts"] = np.diff(index.posting_indptr).astype(np.int32)
        tensors["user_index.postings"] = index.postings
    return tensors


def decode_extractor(tensors: Tensors, item_count: int, item_item: ItemItemModel) -> FeatureExtractor:
    weighting = _decode_weighting(get_section("weighting", tensors))
    signals = CollaborativeSignals(
        get_validated_array(tensors, "item_counts", np.float32, (item_count,), (1, 2**31)),
        _decode_graph(get_section("graph", tensors), item_count, weighting.is_ordered),
        ItemEmbeddings(
            get_validated_array(tensors, "embeddings.directions", np.int8, (item_count, None)),
            get_validated_array(tensors, "embeddings.norms", np.float32, (item_count,), (0, 1e6)),
        ),
        _decode_dense_weights(get_section("next_item", tensors), item_count),
        _decode_user_index(get_section("user_index", tensors), item_count),
        item_item if _decode_flag(tensors, "uses_ease") else None,
    )
    if not 1 <= signals.embeddings.directions.shape[1] <= _MAX_RANK:
        raise CorruptFileError("the rank of the ranker's embeddings is out of range")
    has_repeats = _decode_flag(tensors, "has_repeats")
    feature_shape = item_count, _count_item_features(weighting, has_repeats)
    statistics = ItemStatistics(
        get_validated_array(tensors, "statistics.features", np.float32, feature_shape, _VALUE_BOUNDS),
        get_validated_array(tensors, "statistics.prior", np.float32, (item_count,), (0, 2)),
        int(get_validated_array(tensors, "statistics.timestamp", np.int64, (), TIMESTAMP_BOUNDS)),
    )
    return FeatureExtractor(weighting, signals, statistics, has_repeats)


def encode_network(network: RankingNetwork) -> Tensors:
    return {
        "candidate_weights": network.weights.candidate_weights,
        "query_weights": network.weights.query_weights,
        "biases": network.weights.biases,
        "output_weights": network.weights.output_weights,
        "feature_bounds": network.feature_bounds,
    }


def decode_network(tensors: Tensors, extractor: FeatureExtractor) -> RankingNetwork | None:
    if not tensors:
        return None
    biases = get_validated_array(tensors, "biases", np.float32, (None,), _VALUE_BOUNDS)
    if not len(biases):
        raise CorruptFileError("the ranking network has no hidden units")
    # A query of one event shows how many features the network must take.
    items = np.zeros(1, np.int32)
    history = Histories(np.arange(2), items, extractor.weighting.is_ordered, np.zeros(1, np.int64))
    backend = NumPyBackend()
    features = extractor.extract(extractor.prepare_queries(history, backend), items[None], backend)
    candidate_shape, query_shape = ((array.shape[-1], len(biases)) for array in features)
    weights = NetworkWeights(
        get_validated_array(tensors, "candidate_weights", np.float32, candidate_shape, _VALUE_BOUNDS),
        get_validated_array(tensors, "query_weights", np.float32, query_shape, _VALUE_BOUNDS),
        biases,
        get_validated_array(tensors, "output_weights", np.float32, biases.shape, _VALUE_BOUNDS),
    )
    bounds = get_validated_array(
        tensors, "feature_bounds", np.float32, (2, candidate_shape[0]), _VALUE_BOUNDS
    )
    return RankingNetwork(weights, bounds)


def _encode_weighting(weighting: Weighting) -> Tensors:
    tensors = {
        "is_ordered": np.array(weighting.is_ordered),
        "window_length": np.array(weighting.window_length, np.int64),
        "time_scales": np.array(weighting.time_scales, np.float64),
        "event_types": np.array(weighting.event_types, np.int32),
    }
    if weighting.rating_moments is not None:
        tensors["rating_mean"], tensors["rating_std"] = (
            np.array(value) for value in weighting.rating_moments
        )
    if weighting.mean_log_weight is not None:
        tensors["mean_log_weight"] = np.array(weighting.mean_log_weight)
    return tensors


def _decode_weighting(tensors: Tensors) -> Weighting:
    def decode_number(key: str, bounds: tuple[float, float]) -> float:
        return float(get_validated_array(tensors, key, np.float64, (), bounds))

    is_ordered = _decode_flag(tensors, "is_ordered")
    time_scales = get_validated_array(tensors, "time_scales", np.float64, (None,), TIME_SCALE_BOUNDS)
    event_types = get_validated_array(tensors, "event_types", np.int32, (None,))
    if len(time_scales) not in (0, 2 * is_ordered) or len(event_types) > _MAX_EVENT_TYPE_COUNT:
        raise CorruptFileError("the ranker's weightings are invalid")
    rating_moments = None
    if "rating_mean" in tensors:
        rating_moments = (
            decode_number("rating_mean", (-1e38, 1e38)),
            decode_number("rating_std", (1e-30, 1e38)),
        )
    return Weighting(
        is_ordered,
        int(get_validated_array(tensors, "window_length", np.int64, (), (1, _MAX_WINDOW_LENGTH))),
        tuple(time_scales.tolist()),
        rating_moments,
        tuple(event_types.tolist()),
        decode_number("mean_log_weight", (1e-30, 100)) if "mean_log_weight" in tensors else None,
    )


def _count_item_features(weighting: Weighting, has_repeats: bool) -> int:
    """Return the number of features of `compute_item_statistics`, which replaces them in an update."""
    count = 4 if weighting.is_ordered else 2
    count += (weighting.rating_moments is not None) + has_repeats + len(weighting.event_types)
    if weighting.time_scales:
        trend_count = 2 * len(weighting.time_scales)
        count += 2 * trend_count + 1
    return count


def _decode_flag(tensors: Tensors, key: str) -> bool:
    return bool(get_validated_array(tensors, key, np.bool_, ()))


def _decode_graph(tensors: Tensors, item_count: int, is_ordered: bool) -> ItemGraph:
    indptr = compute_indptr(get_validated_array(tensors, "edge_counts", np.uint8, (item_count,)))
    neighbors = get_validated_array(tensors, "neighbors", np.integer, (indptr[-1],), (0, item_count - 1))
    channel_count = ADJACENT + 1 if is_ordered else COSINE + 1
    codes = get_validated_array(tensors, "codes", np.uint8, (len(neighbors), channel_count))
    return ItemGraph(indptr, neighbors.astype(np.int32, copy=False), codes)


def _decode_dense_weights(tensors: Tensors, item_count: int) -> DenseWeights | None:
    if not tensors:
        return None
    head_size = max(len(get_validated_array(tensors, "weights", np.int8, (None, None))), 1)
    return DenseWeights(
        get_validated_array(
            tensors, "head_positions", np.int32, (item_count + 1,), (UNKNOWN_INDEX, head_size - 1)
        ),
        get_validated_array(tensors, "weights", np.int8, (head_size, head_size)),
        float(get_validated_array(tensors, "step", np.float64, (), (0, 1e6))),
    )


def _decode_user_index(tensors: Tensors, item_count: int) -> UserIndex | None:
    if not tensors:
        return None
    lengths = get_validated_array(tensors, "history_lengths", np.int32, (None,), (0, 2**31))
    history_indptr = compute_indptr(lengths)
    event_items = get_validated_array(
        tensors, "event_items", np.integer, (history_indptr[-1],), (0, item_count - 1)
    )
    posting_counts = get_validated_array(tensors, "posting_counts", np.int32, (item_count,), (0, 2**31))
    posting_indptr = compute_indptr(posting_counts)
    postings = get_validated_array(
        tensors, "postings", np.int32, (posting_indptr[-1],), (0, len(event_items) - 1)
    )
    event_users = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return UserIndex(
        history_indptr, event_items.astype(np.int32, copy=False), event_users, posting_indptr, postings
    )
