"""Fits the two corrections of effort `best` on training ratings that pilot models have not seen."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from palate.data.ratings import Ratings
from palate.models.factorization.calibration import Calibration
from palate.models.factorization.learning_curve import find_warm_pairs
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.neighbor_features import BATCH_SIZE, NeighborFeatureExtractor, Triples
from palate.models.factorization.residual_network import ResidualNetwork, fit_residual_network
from palate.utils.arrays import FloatArray
from palate.utils.parallel import ThreadPool, make_batch_slices, open_thread_pool, single_threaded_blas

_MIN_RATINGS_FOR_CALIBRATION = 200_000
_MIN_RATINGS_FOR_NETWORK = 20_000
_MIN_EXAMPLE_COUNT = 1001
_MAX_HOLDOUT_SIZE = 500_000
_HOLDOUT_FRACTION = 0.1
_MAX_FOLD_COUNT = 5  # Small data needs several pilots to supply enough examples.


class Corrections(NamedTuple):
    calibration: Calibration | None = None
    residual_network: ResidualNetwork | None = None

    def attach_to_model(self, model: FactorizationModel, ratings: Ratings) -> FactorizationModel:
        """`ratings` are those that `model` was fitted on."""
        calibration = self.calibration
        if calibration is not None:
            calibration = calibration.recompute_moments(ratings, model.rating_mean, model.rating_std)
        return replace(model, calibration=calibration, residual_network=self.residual_network)


def fit_corrections(
    ratings: Ratings,
    fit_pilot: Callable[[Ratings], FactorizationModel],
    use_time_effects: bool,
    seed: int,
    thread_count: int | None,
) -> Corrections:
    needs_calibration = len(ratings) >= _MIN_RATINGS_FOR_CALIBRATION
    needs_network = use_time_effects and len(ratings) >= _MIN_RATINGS_FOR_NETWORK
    if not needs_calibration and not needs_network:
        return Corrections()
    holdout_size = min(int(_HOLDOUT_FRACTION * len(ratings)), _MAX_HOLDOUT_SIZE)
    fold_count = min(_MAX_HOLDOUT_SIZE // holdout_size, _MAX_FOLD_COUNT) if needs_network else 1
    holdout_rows = np.random.default_rng(seed).choice(len(ratings), (fold_count, holdout_size), replace=False)

    corrections = Corrections()
    examples = []
    for rows in holdout_rows:
        is_holdout = np.zeros(len(ratings), bool)
        is_holdout[rows] = True
        train = ratings.select_rows(~is_holdout)
        holdout = ratings.select_rows(is_holdout)
        pilot = fit_pilot(train)
        with open_thread_pool(thread_count) as pool:
            if needs_calibration and corrections.calibration is None:
                corrections = Corrections(_fit_calibration(pilot, train, holdout))
            if needs_network:
                examples += _make_examples(corrections.attach_to_model(pilot, train), train, holdout, pool)

    if sum(len(batch_residuals) for _, batch_residuals in examples) < _MIN_EXAMPLE_COUNT:
        return corrections
    features, residuals = map(np.concatenate, zip(*examples, strict=True))
    with single_threaded_blas:
        return corrections._replace(residual_network=fit_residual_network(features, residuals, seed))


def _fit_calibration(pilot: FactorizationModel, train: Ratings, holdout: Ratings) -> Calibration:
    calibration = Calibration.create_identity(train, pilot.rating_mean, pilot.rating_std)
    user_indices, item_indices, is_warm = find_warm_pairs(holdout, train)
    if len(user_indices) < _MIN_EXAMPLE_COUNT:
        return calibration
    timestamps = None if holdout.timestamps is None else holdout.timestamps[is_warm]
    mean, std = pilot.predict(user_indices, item_indices, timestamps)
    mean = (mean - pilot.rating_mean) / pilot.rating_std
    targets = (holdout.values[is_warm] - pilot.rating_mean) / pilot.rating_std
    return calibration.fit_weights(user_indices, item_indices, mean, std / pilot.rating_std, targets)


def _make_examples(
    pilot: FactorizationModel, train: Ratings, holdout: Ratings, pool: ThreadPool
) -> list[tuple[FloatArray, FloatArray]]:
    """Return batches of the holdout's features and standardized residuals."""
    if pilot.temporal_effects is None or holdout.timestamps is None:
        return []
    user_indices, item_indices, is_warm = find_warm_pairs(holdout, train)
    triples = Triples(user_indices, item_indices, holdout.timestamps[is_warm])
    mean, std = pilot.predict(*triples)
    residuals = (holdout.values[is_warm] - mean) / np.float32(pilot.rating_std)
    extractor = NeighborFeatureExtractor(pilot, train)
    supported_rows = extractor.find_supported_rows(triples)

    def make_batch(batch: slice) -> tuple[FloatArray, FloatArray]:
        rows = supported_rows[batch]
        return extractor.extract_features(triples.select_rows(rows), mean[rows], std[rows]), residuals[rows]

    return pool.map(make_batch, make_batch_slices(len(supported_rows), BATCH_SIZE))
