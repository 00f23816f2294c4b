"""The predictor of a `bayes` model that has a residual network: the factor model, plus its correction."""

from functools import cached_property

from palate.data.ratings import Ratings
from palate.models.base import PredictiveDistribution, RatingPredictor
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.neighbor_features import BATCH_SIZE, NeighborFeatureExtractor, Triples
from palate.models.factorization.residual_network import ResidualNetwork
from palate.utils.arrays import IndexArray, TimestampArray
from palate.utils.parallel import make_batch_slices, open_thread_pool


class CorrectedPredictor:
    """Like the time effects, the correction applies only to a pair with a time in the training period."""

    def __init__(self, model: FactorizationModel, network: ResidualNetwork, ratings: Ratings) -> None:
        self._model = model
        self._network = network
        self._ratings = ratings
        self.predict_for_query = model.predict_for_query
        self.compute_contributions = model.compute_contributions
        self.get_item_embeddings = model.get_item_embeddings

    def predict(
        self, user_indices: IndexArray, item_indices: IndexArray, timestamps: TimestampArray | None
    ) -> PredictiveDistribution:
        mean, std = self._model.predict(user_indices, item_indices, timestamps)
        if timestamps is None:
            return PredictiveDistribution(mean, std)
        triples = Triples(user_indices, item_indices, timestamps)
        extractor = self._extractor
        supported_rows = extractor.find_supported_rows(triples)

        def correct_batch(batch: slice) -> None:
            rows = supported_rows[batch]
            features = extractor.extract_features(triples.select_rows(rows), mean[rows], std[rows])
            mean[rows] += self._model.rating_std * self._network.predict_residuals(features)
            std[rows] *= self._network.std_ratio

        with open_thread_pool() as pool:
            pool.map(correct_batch, make_batch_slices(len(supported_rows), BATCH_SIZE))
        return PredictiveDistribution(mean, std)

    @cached_property
    def _extractor(self) -> NeighborFeatureExtractor:
        return NeighborFeatureExtractor(self._model, self._ratings)


def build_predictor(model: FactorizationModel, ratings: Ratings) -> RatingPredictor:
    network = model.residual_network
    return model if network is None else CorrectedPredictor(model, network, ratings)
