"""The sizes of the two-stage ranker, from the effort and the shape of the log.

The constants were chosen on validation events, and are the same for all data.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from palate.models.reranker.graph_training import GraphConfig
from palate.models.reranker.histories import Histories
from palate.models.reranker.network_training import NetworkConfig
from palate.models.reranker.weighting import Weighting
from palate.parameters import Effort

LARGE_EVENT_COUNT = 3_000_000
_SMALL_EVENT_COUNT = 200_000
_EDGE_BUDGET = 100_000  # A catalog of more items keeps fewer edges for each.
_EMBEDDING_BUDGET = 20_000  # Likewise for the rank of the embeddings.
_EVENTS_PER_SESSION_QUERY = 25  # On a small log, more queries mostly repeat the same few events.
_MAX_EVENT_TYPE_COUNT = 4
_MAX_SAMPLE_SIZE = 1_000_000


class RerankerConfig(NamedTuple):
    candidate_count: int
    window_length: int
    query_count: int
    session_query_count: int
    cutoff_count: int
    rank: int
    head_size: int
    graph: GraphConfig
    network: NetworkConfig


CONFIG_BY_EFFORT = {
    "quick": RerankerConfig(
        100, 32, 6_000, 1_200, 4, 32, 1024, GraphConfig(64, 32, 300), NetworkConfig(2, 16, 600)
    ),
    "default": RerankerConfig(
        128, 64, 40_000, 8_000, 8, 256, 4096, GraphConfig(128, 100, 2000), NetworkConfig(2, 40, 3000)
    ),
    "best": RerankerConfig(
        256, 128, 120_000, 24_000, 16, 384, 6144, GraphConfig(250, 200, 8000), NetworkConfig(8, 48, 6000)
    ),
}


def choose_config(
    effort: Effort, histories: Histories, event_count: int, item_count: int, active_item_count: int
) -> RerankerConfig:
    """`active_item_count` items have events. The others have no edges, but do have rows of embeddings."""
    config = CONFIG_BY_EFFORT[effort]
    is_timed = histories.timestamps is not None
    window_length = config.window_length
    max_edge_count, radius, max_posting_count = config.graph
    step_count = config.network.max_step_count
    candidate_count = config.candidate_count
    if event_count > LARGE_EVENT_COUNT:
        candidate_count = candidate_count * 3 // 4
        window_length = window_length * 5 // 8
        max_edge_count = max_edge_count * 3 // 4
        radius //= 2
        max_posting_count //= 2
    if is_timed or not histories.is_ordered:
        step_count //= 4  # With several targets for each query, the network converges sooner.
        if event_count <= LARGE_EVENT_COUNT:
            window_length *= 4  # Older events add little to the next item, but do add to a longer horizon.
    max_edge_count = max(min(max_edge_count, max_edge_count * _EDGE_BUDGET // active_item_count), 16)
    rank = config.rank
    if is_timed:  # A higher rank added nothing to the prediction of a time window.
        rank = min(rank, 32 if event_count <= _SMALL_EVENT_COUNT else 64)
    rank = max(min(rank, active_item_count // 16, config.rank * _EMBEDDING_BUDGET // item_count), 8)
    session_query_count = max(event_count // _EVENTS_PER_SESSION_QUERY, config.session_query_count // 2)
    session_query_count = min(session_query_count, config.session_query_count)
    return config._replace(
        candidate_count=candidate_count,
        window_length=window_length,
        session_query_count=session_query_count,
        rank=rank,
        head_size=min(config.head_size, active_item_count, int(4 * np.sqrt(event_count))),
        graph=GraphConfig(max_edge_count, radius, max_posting_count),
        network=config.network._replace(max_step_count=step_count),
    )


def choose_weighting(histories: Histories, window_length: int, trend_scales: tuple[float, ...]) -> Weighting:
    weighting = Weighting(histories.is_ordered, window_length, trend_scales[1::2])
    sample = slice(None, None, len(histories.item_indices) // _MAX_SAMPLE_SIZE + 1)
    if histories.ratings is not None:
        ratings = histories.ratings[sample].astype(float)
        if ratings.std() > 1e-30:
            weighting = replace(weighting, rating_moments=(float(ratings.mean()), float(ratings.std())))
    if histories.event_types is not None:
        types, counts = np.unique(histories.event_types[sample], return_counts=True)
        # The most frequent type is what the uniform weighting already shows.
        rarer_types = types[np.argsort(-counts, kind="stable")][1 : 1 + _MAX_EVENT_TYPE_COUNT]
        weighting = replace(weighting, event_types=tuple(rarer_types.tolist()))
    if histories.weights is not None:
        mean_log_weight = float(np.log1p(histories.weights[sample]).mean(dtype=float))
        weighting = replace(weighting, mean_log_weight=max(mean_log_weight, 1e-30))
    return weighting
