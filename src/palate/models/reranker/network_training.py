"""Fit the ranking network by AdamW on a listwise softmax loss (ListNet, Cao et al. 2007)."""

from typing import NamedTuple

import numpy as np

from palate.models.reranker.features import Features
from palate.models.reranker.network import RankingNetwork
from palate.utils.arrays import Array, FloatArray
from palate.utils.parallel import ThreadPool

_BATCH_QUERY_COUNT = 32
_MAX_EPOCH_COUNT = 10
_LEARNING_RATE = 0.006
_WEIGHT_DECAY = 0.3
# A softmax ignores each query's offset. This share of logistic loss makes the sigmoid a probability.
_LOGISTIC_LOSS_WEIGHT = 0.2


class TrainingSet(NamedTuple):
    """Q queries with C sampled candidates each.

    Attributes:
        labels: Shape (Q, C): 1 for a candidate that is a target.
        sample_weights: Shape (Q, C): how many candidates each one stands for, or 0 for padding.
    """

    features: Features
    labels: FloatArray
    sample_weights: FloatArray


class NetworkConfig(NamedTuple):
    member_count: int  # Networks that are trained from different seeds and then averaged.
    hidden_size: int
    max_step_count: int


def fit_network(
    training_set: TrainingSet, config: NetworkConfig, seed: int, pool: ThreadPool
) -> RankingNetwork:
    """Standardizes the features of `training_set` in place."""
    of_candidates, of_queries = training_set.features
    sampled_queries = slice(None, None, len(of_queries) // 1000 + 1)
    is_candidate = training_set.sample_weights[sampled_queries] > 0
    candidate_means, candidate_scales = _standardize(
        of_candidates, of_candidates[sampled_queries][is_candidate]
    )
    query_means, query_scales = _standardize(of_queries, of_queries)

    def fit_member(member: int) -> RankingNetwork:
        return _fit_member(training_set, config, np.random.default_rng([seed, member]))

    network = _average_networks(pool.map(fit_member, range(config.member_count)))
    candidate_weights = network.candidate_weights * candidate_scales[:, None]
    query_weights = network.query_weights * query_scales[:, None]
    biases = network.biases - candidate_means @ candidate_weights - query_means @ query_weights
    return RankingNetwork(candidate_weights, query_weights, biases, network.output_weights)


def compute_gradients(network: RankingNetwork, batch: TrainingSet) -> RankingNetwork:
    """Return the gradient of the loss. A query counts by the square root of its number of targets."""
    features, labels, sample_weights = batch
    activations = network.compute_activations(features)
    logits = activations @ network.output_weights
    odds = np.exp(np.clip(logits, -30, 30))
    target_counts = labels.sum(axis=1, keepdims=True)
    weighted_odds = odds * sample_weights
    logit_gradients = weighted_odds * (target_counts / weighted_odds.sum(axis=1, keepdims=True)) - labels
    logit_gradients += _LOGISTIC_LOSS_WEIGHT * (weighted_odds / (1 + odds) - labels)
    logit_gradients /= np.sqrt(target_counts)

    output_gradients = logit_gradients.ravel() @ activations.reshape(labels.size, -1)
    hidden_gradients = logit_gradients[:, :, None] * network.output_weights
    hidden_gradients *= activations != 0
    query_gradients = np.ones(labels.shape[1], np.float32) @ hidden_gradients
    return RankingNetwork(
        features.of_candidates.reshape(labels.size, -1).T @ hidden_gradients.reshape(labels.size, -1),
        features.of_queries.T @ query_gradients,
        query_gradients.sum(axis=0),
        output_gradients,
    )


def _standardize(features: FloatArray, sample: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the means and inverse standard deviations. A constant feature is switched off."""
    means = sample.mean(axis=0, dtype=float).astype(np.float32)
    deviations = sample.std(axis=0, dtype=float)
    is_constant = deviations <= 1e-5 * (np.abs(means) + 1e-3)
    scales = np.where(is_constant, 0, 1 / np.where(is_constant, 1, deviations)).astype(np.float32)
    features -= means
    features *= scales
    return means, scales


def _fit_member(
    training_set: TrainingSet, config: NetworkConfig, generator: np.random.Generator
) -> RankingNetwork:
    (of_candidates, of_queries), labels, sample_weights = training_set
    candidate_feature_count = of_candidates.shape[2]
    feature_count = candidate_feature_count + of_queries.shape[1]
    # One array holds all parameters, so that an optimizer step is a few NumPy calls.
    parameters = np.zeros((feature_count + 2, config.hidden_size), np.float32)
    parameters[:feature_count, :-1] = generator.normal(
        0, feature_count**-0.5, (feature_count, config.hidden_size - 1)
    )
    parameters[-2, -1] = np.log(labels.sum() / sample_weights.sum())
    network = RankingNetwork(
        parameters[:candidate_feature_count],
        parameters[candidate_feature_count:-2],
        parameters[-2],
        parameters[-1],
    )
    first_moments = np.zeros_like(parameters)
    second_moments = np.zeros_like(parameters)
    step_count = min(config.max_step_count, _MAX_EPOCH_COUNT * len(labels) // _BATCH_QUERY_COUNT + 50)
    for step in range(1, step_count + 1):
        network.output_weights[-1] = 1
        rows = generator.integers(len(labels), size=_BATCH_QUERY_COUNT)
        batch = TrainingSet(
            Features(of_candidates[rows], of_queries[rows]), labels[rows], sample_weights[rows]
        )
        gradients = np.vstack(compute_gradients(network, batch))
        first_moments += 0.1 * (gradients - first_moments)
        second_moments += 0.01 * (gradients * gradients - second_moments)
        update = first_moments / (1 - 0.9**step) / (np.sqrt(second_moments / (1 - 0.99**step)) + 1e-8)
        update[:-2] += _WEIGHT_DECAY * parameters[:-2]
        update[-1] += _WEIGHT_DECAY * parameters[-1]
        parameters -= _LEARNING_RATE * (1 - step / step_count) * update
    network.output_weights[-1] = 1
    return network


def _average_networks(networks: list[RankingNetwork]) -> RankingNetwork:
    """Return one wider network whose logit is the mean of the members' logits."""

    def join_hidden_units(arrays: tuple[Array, ...]) -> FloatArray:
        linear_term = np.mean([array[..., -1:] for array in arrays], axis=0)
        return np.concatenate([*(array[..., :-1] for array in arrays), linear_term], axis=-1)

    network = RankingNetwork._make(map(join_hidden_units, zip(*networks, strict=True)))
    network.output_weights[:-1] /= len(networks)
    return network
