"""A multilayer perceptron that predicts the factor model's standardized residual from neighbor features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.models.factorization.factor_table import MAX_MAGNITUDE
from palate.utils.arrays import Array, FloatArray
from palate.utils.tensor_file import get_validated_array

FEATURE_COUNT = 56  # See `NeighborFeatureExtractor`. Saved networks depend on its columns.
_HIDDEN_SIZES = (64, 32)
_MAX_FEATURE_MAGNITUDE = 6  # Standard deviations. The network does not extrapolate beyond it.
_MAX_CORRECTION = 1.5  # Standard deviations of the ratings.

_MIN_BATCH_SIZE = 256
_MAX_BATCH_COUNT = 500  # Per epoch.
_MAX_EPOCH_COUNT = 12
_LEARNING_RATE = 0.002
_WEIGHT_PRECISION = 60  # Of the normal prior on each weight, relative to the noise precision.
_CHECK_INTERVAL = 10  # One example in this many is withheld, to check the network.
_MIN_T_STATISTIC = 3


@dataclass(frozen=True, eq=False)
class ResidualNetwork:
    feature_means: FloatArray
    feature_scales: FloatArray  # Inverse standard deviations.
    layers: list[FloatArray]  # Each of shape (output_size, input_size + 1); the last column is the bias.
    std_ratio: float = 1.0  # The RMSE with the correction over the RMSE without.

    def predict_residuals(self, features: FloatArray) -> FloatArray:
        activations = _standardize_features(features, self.feature_means, self.feature_scales)
        for index, layer in enumerate(self.layers):
            inputs = np.maximum(activations, 0) if index else activations
            # Not a matrix product, whose rounding would depend on the number of pairs.
            activations = np.einsum("ni,oi->no", inputs, layer[:, :-1]) + layer[:, -1]
        return np.clip(activations[:, 0], -_MAX_CORRECTION, _MAX_CORRECTION)

    def to_tensors(self) -> dict[str, Array]:
        return {
            "feature_means": self.feature_means,
            "feature_scales": self.feature_scales,
            "std_ratio": np.array(self.std_ratio),
            **{f"layer_{index}": layer for index, layer in enumerate(self.layers)},
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array]) -> Self:
        def get_array(name: str, *shape: int | None) -> FloatArray:
            return get_validated_array(tensors, name, np.float32, shape, (-MAX_MAGNITUDE, MAX_MAGNITUDE))

        first_layer = get_array("layer_0", None, FEATURE_COUNT + 1)
        second_layer = get_array("layer_1", None, len(first_layer) + 1)
        return cls(
            feature_means=get_array("feature_means", FEATURE_COUNT),
            feature_scales=get_array("feature_scales", FEATURE_COUNT),
            layers=[first_layer, second_layer, get_array("layer_2", 1, len(second_layer) + 1)],
            std_ratio=float(get_validated_array(tensors, "std_ratio", np.float64, (), (0.1, 1))),
        )


def fit_residual_network(features: FloatArray, residuals: FloatArray, seed: int) -> ResidualNetwork | None:
    """Return None unless the network significantly reduces the error of examples that it has not seen."""
    feature_means = features.mean(axis=0, dtype=float).astype(np.float32)
    feature_scales = (1 / (features.std(axis=0, dtype=float) + 1e-3)).astype(np.float32)
    is_withheld = np.arange(len(residuals)) % _CHECK_INTERVAL == 0
    inputs = _standardize_features(features[~is_withheld], feature_means, feature_scales)
    layers = _train_layers(inputs, residuals[~is_withheld], seed)
    network = ResidualNetwork(feature_means, feature_scales, layers)

    targets = residuals[is_withheld].astype(float)
    predictions = network.predict_residuals(features[is_withheld]).astype(float)
    products = predictions * targets
    if products.sum() <= _MIN_T_STATISTIC * np.linalg.norm(products):
        return None
    shrinkage = min(products.sum() / (predictions @ predictions), 1)
    std_ratio = np.linalg.norm(targets - shrinkage * predictions) / np.linalg.norm(targets)
    layers[-1] *= shrinkage
    return ResidualNetwork(feature_means, feature_scales, layers, max(float(std_ratio), 0.1))


def _train_layers(inputs: FloatArray, targets: FloatArray, seed: int) -> list[FloatArray]:
    """Average the weights over the second half of the epochs, which removes most of the optimizer's noise."""
    from sklearn.neural_network import MLPRegressor  # Slow to import, and only needed for fitting.

    batch_size = max(_MIN_BATCH_SIZE, len(targets) // _MAX_BATCH_COUNT)
    regressor = MLPRegressor(
        hidden_layer_sizes=_HIDDEN_SIZES,
        alpha=_WEIGHT_PRECISION * batch_size / len(targets),  # scikit-learn adds the penalty per batch.
        batch_size=batch_size,
        learning_rate_init=_LEARNING_RATE,
        random_state=np.random.RandomState(np.random.PCG64(seed)),
    )
    snapshots: list[list[Array]] = []
    for _ in range(_MAX_EPOCH_COUNT):
        regressor.partial_fit(inputs, targets)
        parameters = zip(regressor.coefs_, regressor.intercepts_, strict=True)
        snapshots.append([np.column_stack([weights.T, biases]) for weights, biases in parameters])
    return [
        np.mean(layers, 0, np.float32) for layers in zip(*snapshots[_MAX_EPOCH_COUNT // 2 :], strict=True)
    ]


def _standardize_features(features: FloatArray, means: FloatArray, scales: FloatArray) -> FloatArray:
    return np.clip((features - means) * scales, -_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)
