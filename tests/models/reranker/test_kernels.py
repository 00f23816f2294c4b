"""Each kernel of the two-stage ranker against a NumPy reference, on random logs."""

import numpy as np
import pytest

from palate.models.reranker import item_graph
from palate.models.reranker.backend import NumPyBackend
from palate.models.reranker.config import choose_config, choose_weighting
from palate.models.reranker.features import FeatureExtractor, Features
from palate.models.reranker.graph_training import (
    TRANSITION_DECAY,
    TRANSITION_WEIGHTS,
    GraphConfig,
    build_user_index,
    fit_item_graph,
)
from palate.models.reranker.histories import Histories
from palate.models.reranker.item_statistics import compute_item_statistics, find_repeats
from palate.models.reranker.kernels import NumbaBackend
from palate.models.reranker.network import NetworkWeights
from palate.models.reranker.network_training import TrainingSet, compute_gradients
from palate.models.reranker.next_item_training import fit_next_item_weights
from palate.models.reranker.signal_training import SignalFitter, TrainingLog
from palate.models.reranker.weighting import Weighting
from palate.utils.parallel import open_thread_pool
from palate.utils.sparse import CSRMatrix, compute_indptr

ITEM_COUNT = 40
USER_COUNT = 60


def make_histories(seed, is_ordered=True, is_timed=False):
    generator = np.random.default_rng(seed)
    indptr = compute_indptr(generator.integers(1, 25, USER_COUNT))
    items = (ITEM_COUNT * generator.random(indptr[-1]) ** 2).astype(np.int32)
    timestamps = np.cumsum(generator.integers(0, 500, len(items))) if is_timed else None
    ratings = generator.integers(1, 6, len(items)).astype(np.float32)
    event_types = generator.integers(0, 3, len(items)).astype(np.int32)
    return Histories(indptr, items, is_ordered, timestamps, ratings=ratings, event_types=event_types)


def count_by_distance(histories):
    """Return counts[d, i, j]: how often item j comes d events after item i."""
    counts = np.zeros((histories.lengths.max(), ITEM_COUNT, ITEM_COUNT))
    for items in np.split(histories.item_indices, histories.indptr[1:-1]):
        for distance in range(1, len(items)):
            np.add.at(counts[distance], (items[:-distance], items[distance:]), 1)
    return counts


@pytest.fixture
def pool():
    with open_thread_pool(1) as pool:
        yield pool


@pytest.mark.parametrize(("is_ordered", "is_timed"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("seed", range(3))
def test_query_kernels_equal_numpy_backend(pool, seed, is_ordered, is_timed):
    histories = make_histories(seed, is_ordered, is_timed)
    trend_scales = (1e3, 4e3, 2e4, 8e4) if is_timed else ()
    weighting = choose_weighting(histories, 8, trend_scales)
    config = choose_config("default", histories, len(histories.item_indices), ITEM_COUNT, ITEM_COUNT)
    log = TrainingLog(histories, np.bincount(histories.item_indices, minlength=ITEM_COUNT))
    fitter = SignalFitter(log, weighting, trend_scales, True, ITEM_COUNT, config, seed, pool)
    extractor = FeatureExtractor(
        weighting, fitter.fit_signals(None, None), fitter.compute_statistics(None), True
    )
    generator = np.random.default_rng(seed)
    excluded = histories.select_events(generator.random(len(histories.item_indices)) < 0.5)
    excluded = CSRMatrix(excluded.indptr, excluded.item_indices, np.zeros(0))
    batch = extractor.prepare_queries(histories, NumPyBackend())
    request = extractor.build_request(batch, generator.random(ITEM_COUNT) < 0.5, excluded)

    expected_items, expected_scores = NumPyBackend().retrieve(extractor.signals.graph, request, 18)
    items, scores = NumbaBackend(None).retrieve(extractor.signals.graph, request, 18)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    assert (items == expected_items).mean() > 0.99  # Rounding may swap equal scores.
    assert (items == -1).any()

    expected_features = extractor.extract(batch, items, NumPyBackend()).of_candidates
    features = extractor.extract(batch, items, NumbaBackend(None)).of_candidates
    np.testing.assert_allclose(features[items >= 0], expected_features[items >= 0], atol=1e-4)


def test_graph_equals_dense_counts(pool):
    histories = make_histories(0)
    counts = np.bincount(histories.item_indices, minlength=ITEM_COUNT)
    graph = fit_item_graph(build_user_index(histories, counts), True, GraphConfig(ITEM_COUNT, 50, 1000), pool)
    weights = np.zeros((ITEM_COUNT, ITEM_COUNT, graph.codes.shape[1]))
    sources = np.repeat(np.arange(ITEM_COUNT), np.diff(graph.indptr))
    weights[sources, graph.neighbors] = item_graph.EDGE_WEIGHT_BY_CODE[graph.codes]

    matrix = np.zeros((USER_COUNT, ITEM_COUNT))
    np.add.at(matrix, (histories.rows, histories.item_indices), 1)
    user_weights = histories.lengths**-0.5 / np.average(histories.lengths**-0.5, weights=histories.lengths)
    by_distance = count_by_distance(histories)
    forward = np.tensordot(TRANSITION_WEIGHTS, by_distance[1 : len(TRANSITION_WEIGHTS) + 1], 1)
    expected_by_channel = {
        item_graph.RANDOM_WALK: matrix.T * user_weights @ matrix / np.outer(counts**0.6, counts**0.4),
        item_graph.COSINE: matrix.T @ matrix / np.sqrt(np.outer(counts, counts)),
        item_graph.FORWARD: forward / np.outer(counts**0.7, counts**0.3),
        item_graph.BACKWARD: forward.T / np.outer(counts**0.7, counts**0.3),
        item_graph.ADJACENT: by_distance[1] / (counts[:, None] + 3),
    }
    for channel, expected in expected_by_channel.items():
        np.testing.assert_allclose(weights[:, :, channel], expected * (1 - np.eye(ITEM_COUNT)), rtol=0.04)


def test_next_item_weights_follow_ridge_regression(pool):
    histories = make_histories(1)
    counts = np.bincount(histories.item_indices, minlength=ITEM_COUNT).astype(np.float32)
    dense = fit_next_item_weights(histories, counts, ITEM_COUNT, pool)
    positions = dense.head_positions[:-1]

    transitions = np.tensordot(
        TRANSITION_WEIGHTS, count_by_distance(histories)[1 : len(TRANSITION_WEIGHTS) + 1], 1
    )
    penalties = 30 * (1 - TRANSITION_DECAY**2) * np.sqrt(counts)
    gram = TRANSITION_DECAY * (transitions + transitions.T) + np.diag(counts + penalties)
    expected = np.linalg.solve(gram, transitions) * (1 - np.eye(ITEM_COUNT)) / dense.step
    np.testing.assert_allclose(
        dense.weights[np.ix_(positions, positions)], expected.clip(-127, 127), atol=0.51
    )


def test_repeats_are_items_that_occur_earlier_in_the_same_history():
    histories = make_histories(0)
    pairs = list(zip(histories.rows.tolist(), histories.item_indices.tolist(), strict=True))
    expected = [pair in pairs[:offset] for offset, pair in enumerate(pairs)]
    assert any(expected)
    assert find_repeats(histories, ITEM_COUNT).tolist() == expected


def test_item_statistics_ignore_events_after_cutoff():
    histories = make_histories(2, is_timed=True)
    trend_scales = (2e4, 4e4, 8e4, 16e4)
    weighting = Weighting(True, 8, trend_scales[1::2], (3.0, 1.0), (1,))
    cutoff = int(np.median(histories.timestamps))
    known = histories.select_events(histories.timestamps <= cutoff)
    options = None, ITEM_COUNT, ITEM_COUNT, weighting, trend_scales, cutoff

    statistics = compute_item_statistics(histories, histories.indptr[:-1] + known.lengths, *options)
    np.testing.assert_array_equal(
        statistics.features, compute_item_statistics(known, known.indptr[1:], *options).features
    )
    trends = [
        np.bincount(known.item_indices, np.exp((known.timestamps - cutoff) / scale), ITEM_COUNT)
        for scale in trend_scales[:-1]
    ]
    np.testing.assert_allclose(
        statistics.prior, np.mean([trend / trend.max() for trend in trends], axis=0), atol=2e-4
    )
    counts = np.bincount(known.item_indices, minlength=ITEM_COUNT)
    mean_ratings = np.bincount(known.item_indices, known.ratings - 3, ITEM_COUNT) / (counts + 10)
    np.testing.assert_allclose(statistics.features[:, 4], mean_ratings, atol=1e-6)


def test_gradients_equal_finite_differences():
    generator = np.random.default_rng(0)
    labels = np.zeros((4, 6))
    labels[:, 0] = labels[1, 1] = 1
    sample_weights = np.where(labels > 0, 1, generator.uniform(1, 3, labels.shape))
    batch = TrainingSet(
        Features(generator.normal(size=(4, 6, 3)), generator.normal(size=(4, 2))), labels, sample_weights
    )
    network = NetworkWeights(*(generator.normal(size=shape) for shape in [(3, 5), (2, 5), 5, 5]))

    def compute_loss():
        logits = network.compute_activations(batch.features) @ network.output_weights
        log_normalizers = np.log((np.exp(logits) * sample_weights).sum(axis=1, keepdims=True))
        losses = labels * (log_normalizers - logits) + 0.2 * (
            sample_weights * np.logaddexp(0, logits) - labels * logits
        )
        return (losses / np.sqrt(labels.sum(axis=1, keepdims=True))).sum()

    for parameters, gradients in zip(network, compute_gradients(network, batch), strict=True):
        for index in np.ndindex(parameters.shape):
            loss = compute_loss()
            parameters[index] += 1e-7
            assert (compute_loss() - loss) / 1e-7 == pytest.approx(gradients[index], abs=1e-4)
            parameters[index] -= 1e-7
