"""Stage two: a network with one hidden layer and a linear term, which gives each candidate a logit."""

from typing import NamedTuple

import numpy as np

from palate.models.reranker.features import Features
from palate.utils.arrays import FloatArray


class RankingNetwork(NamedTuple):
    """The input standardization is folded into the weights.

    The last hidden unit has no ReLU, which makes it the linear term.

    Attributes:
        candidate_weights: Shape (candidate_feature_count, hidden_size).
        query_weights: Shape (query_feature_count, hidden_size).
        biases: Shape (hidden_size,).
        output_weights: Shape (hidden_size,).
    """

    candidate_weights: FloatArray
    query_weights: FloatArray
    biases: FloatArray
    output_weights: FloatArray

    def compute_activations(self, features: Features) -> FloatArray:
        """Return the hidden layer, shape (B, C, hidden_size)."""
        query_count, candidate_count, feature_count = features.of_candidates.shape
        activations = features.of_candidates.reshape(-1, feature_count) @ self.candidate_weights
        activations = activations.reshape(query_count, candidate_count, -1)
        activations += (features.of_queries @ self.query_weights + self.biases)[:, None, :]
        lower_bounds = np.zeros_like(self.biases)
        lower_bounds[-1] = -np.inf
        return np.maximum(activations, lower_bounds, out=activations)

    def compute_logits(self, features: Features) -> FloatArray:
        return self.compute_activations(features) @ self.output_weights
