"""Turn held-out queries into labeled candidates with features."""

import numpy as np

from palate.models.reranker.backend import Backend
from palate.models.reranker.features import FeatureExtractor, Features
from palate.models.reranker.histories import Histories, expand_ranges
from palate.models.reranker.holdout import QueryRanges
from palate.models.reranker.network_training import TrainingSet
from palate.models.selection import contains_pairs
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.sparse import CSRMatrix

_SAMPLED_CANDIDATE_COUNT = 48
_MAX_POSITIVE_COUNT = 16
# Random negatives cover the items that retrieval never finds, but that filters and re-ranking score.
_RANDOM_NEGATIVE_COUNT = 4


def build_examples(
    extractor: FeatureExtractor,
    backend: Backend,
    log: Histories,
    is_target: Array | None,
    queries: QueryRanges,
    candidate_count: int,
    generator: np.random.Generator,
) -> TrainingSet | None:
    """Return the queries that retrieve at least one target, or None if there is none.

    Args:
        is_target: Which events of `log` may be targets. None means all.
    """
    histories = log.slice_events(queries.starts, queries.cuts)
    batch = extractor.prepare_queries(histories, backend)
    excluded = CSRMatrix(histories.indptr, histories.item_indices, np.zeros(0))
    if extractor.has_repeats:
        excluded = CSRMatrix(np.zeros_like(histories.indptr), histories.item_indices[:0], np.zeros(0))
    request = extractor.build_request(batch, extractor.statistics.prior > 0, excluded)
    candidates, _ = backend.retrieve(extractor.signals.graph, request, candidate_count)

    target_events = expand_ranges(queries.cuts, queries.stops)
    target_rows = np.repeat(np.arange(len(histories)), queries.stops - queries.cuts)
    if is_target is not None:
        target_rows = target_rows[is_target[target_events]]
        target_events = target_events[is_target[target_events]]
    targets = target_rows, log.item_indices[target_events]
    item_count = len(request.prior)
    is_positive = _contains_items(targets, candidates, item_count)
    rows = np.flatnonzero(is_positive.any(axis=1))
    if not len(rows):
        return None

    columns, sample_weights = _sample_candidates(candidates[rows], is_positive[rows], generator)
    sampled = np.take_along_axis(candidates[rows], columns, axis=1)
    labels = np.take_along_axis(is_positive[rows], columns, axis=1) & (sample_weights > 0)

    random_items = generator.choice(request.prior_order, (len(histories), _RANDOM_NEGATIVE_COUNT))
    is_usable = ~_contains_items(targets, random_items, item_count)
    is_usable &= ~_contains_items((histories.rows, histories.item_indices), random_items, item_count)
    is_usable &= (random_items[:, :, None] != candidates[:, None, :]).all(axis=2)
    is_usable &= ~np.tril(random_items[:, :, None] == random_items[:, None, :], -1).any(axis=2)
    random_items = np.where(is_usable, random_items, UNKNOWN_INDEX)[rows]

    features = extractor.extract(
        batch.select_rows(rows, extractor), np.hstack([sampled, random_items]), backend
    )
    return TrainingSet(
        features,
        np.pad(labels, ((0, 0), (0, _RANDOM_NEGATIVE_COUNT))).astype(np.float32),
        np.hstack([sample_weights, is_usable[rows]], dtype=np.float32),
    )


def concatenate_examples(parts: list[TrainingSet]) -> TrainingSet:
    return TrainingSet(
        Features._make(map(np.concatenate, zip(*(part.features for part in parts), strict=True))),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.sample_weights for part in parts]),
    )


def _contains_items(pairs: tuple[Array, IndexArray], table: IndexArray, item_count: int) -> Array:
    """Return whether each entry of the padded `table` is among the `pairs` of row and item."""
    rows = np.repeat(np.arange(len(table), dtype=np.int32), table.shape[1])
    is_member = contains_pairs(pairs, (rows, table.ravel()), (len(table), item_count))
    return is_member.reshape(table.shape) & (table != UNKNOWN_INDEX)


def _sample_candidates(
    candidates: IndexArray, is_positive: Array, generator: np.random.Generator
) -> tuple[Array, FloatArray]:
    """Return columns of `candidates` and their inverse inclusion probabilities.

    Negatives are drawn by priority sampling (Duffield et al. 2007), with more of the better retrieved ones.
    """
    uniform = 1 - generator.random(candidates.shape, np.float32)
    importance = 1 / (np.arange(candidates.shape[1], dtype=np.float32) + 10)
    priorities = np.where(candidates == UNKNOWN_INDEX, 0, importance / uniform)
    positive_ranks = np.argsort(np.argsort(-uniform * is_positive, axis=1), axis=1)
    priorities[is_positive] = np.where(positive_ranks[is_positive] < _MAX_POSITIVE_COUNT, np.inf, 0)
    order = np.argsort(-priorities, axis=1)
    columns = order[:, :_SAMPLED_CANDIDATE_COUNT]
    thresholds = np.take_along_axis(priorities, order[:, [_SAMPLED_CANDIDATE_COUNT]], axis=1)
    sampled_priorities = np.take_along_axis(priorities, columns, axis=1)
    # Where positives were dropped, the negatives shrink alike, which keeps the odds.
    kept_share = np.minimum(_MAX_POSITIVE_COUNT / is_positive.sum(axis=1, keepdims=True), 1)
    weights = np.maximum(thresholds / importance[columns], 1) * kept_share
    weights[np.isinf(sampled_priorities)] = 1
    return columns, (weights * (sampled_priorities > 0)).astype(np.float32)
