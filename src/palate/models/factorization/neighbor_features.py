"""Describes a (user, item, time) triple by the user's training ratings that are nearest in time and in item.

Latent factors miss local structure: a sequel is rated like its predecessor, and a rating like the ones
entered seconds before it (Koren 2008). The residuals of those neighbors reveal it.
"""

from typing import NamedTuple

import numpy as np

from palate.data.ratings import Ratings
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.residual_network import FEATURE_COUNT
from palate.models.factorization.temporal import SECONDS_PER_MINUTE
from palate.utils.arrays import MISSING_TIMESTAMP, Array, FloatArray, IndexArray, TimestampArray
from palate.utils.parallel import make_batch_slices

BATCH_SIZE = 4096  # Pairs per call of `extract_features`, so that its arrays fit in the CPU cache.
_SIMILAR_NEIGHBOR_COUNT = 8
_WINDOW_OFFSETS = np.arange(-16, 16)  # Of the neighbors in time, from the pair's position in the history.
_TIME_SCALES = (0.5, 10, 100, 3000)  # Seconds at which a neighbor's weight is a half.
_DIRECTION_SIZE = 64  # The leading factors that compare items.
# Directions are integer vectors of this length. Their dot products are exact in float32, so a prediction
# does not depend on how BLAS orders the sums, and thus not on the other pairs in its batch.
_DIRECTION_LENGTH = 2048
_MAX_SIMILARITY_MATRIX_SIZE = 1 << 20
_NO_NEIGHBOR = -1


class Triples(NamedTuple):
    user_indices: IndexArray
    item_indices: IndexArray
    timestamps: TimestampArray

    def select_rows(self, rows: Array | slice) -> Triples:
        return Triples._make(column[rows] for column in self)


class _Neighbors(NamedTuple):
    """Arrays of shape (pair_count, neighbor_count). Ratings are standardized, and absent ones are zero."""

    is_present: Array
    similarities: FloatArray  # The cosine with the pair's item.
    gaps: FloatArray  # Seconds from the pair's time.
    residuals: FloatArray  # The neighbor's rating minus its own prediction.
    differences: FloatArray  # The neighbor's rating minus the pair's prediction.
    log_popularity_ratios: FloatArray


class _Neighborhoods(NamedTuple):
    history: Triples  # The users' training ratings, by user and then by time.
    ratings: FloatArray
    rows: Array  # (pair_count, neighbor_count), into `history`: the most similar items, then the window.
    similarities: FloatArray  # Aligned with `rows`.
    earlier_counts: Array  # Per pair: the user's ratings before its time.


class NeighborFeatureExtractor:
    def __init__(self, model: FactorizationModel, ratings: Ratings) -> None:
        assert model.temporal_effects is not None
        self._model = model
        self._ratings = ratings
        self._origin = model.temporal_effects.origin
        self._period_seconds = (model.temporal_effects.last_minute + 1) * SECONDS_PER_MINUTE
        factors = model.items.factors[:, :_DIRECTION_SIZE]
        norms = np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-6)
        self._directions: Array = np.round(factors / norms * _DIRECTION_LENGTH)
        self._log_item_counts = np.log1p(ratings.item_counts, dtype=np.float32)

    def find_supported_rows(self, triples: Triples) -> Array:
        """Return the rows whose user and item have ratings and whose time is in the training period.

        They are sorted by user, as `extract_features` requires.
        """
        users, items, timestamps = triples
        is_supported = (timestamps >= self._origin) & (timestamps < self._origin + self._period_seconds)
        is_supported &= (users >= 0) & (self._ratings.user_counts[users] > 0)
        is_supported &= (items >= 0) & (self._ratings.item_counts[items] > 0)
        rows = np.flatnonzero(is_supported)
        return rows[np.argsort(users[rows], kind="stable")]

    def extract_features(self, triples: Triples, mean: FloatArray, std: FloatArray) -> FloatArray:
        """Return shape (pair_count, FEATURE_COUNT). `mean` and `std` are the model's predictions."""
        model = self._model
        users, items, timestamps = triples
        neighborhoods = self._find_neighborhoods(triples)
        neighbors = self._describe_neighbors(neighborhoods, triples, mean)
        similar = _Neighbors._make(array[:, :_SIMILAR_NEIGHBOR_COUNT] for array in neighbors)
        window = _Neighbors._make(array[:, _SIMILAR_NEIGHBOR_COUNT:] for array in neighbors)
        user_counts = self._ratings.user_counts[users]
        time_effects = mean - model.predict(users, items, None).mean
        columns = [
            (mean - model.rating_mean) / model.rating_std,
            std / model.rating_std,
            time_effects / model.rating_std,
            (timestamps - self._origin) / self._period_seconds,
            np.log(user_counts),
            np.log1p(neighborhoods.earlier_counts),
            np.log1p(user_counts - neighborhoods.earlier_counts),
            self._log_item_counts[items],
            model.users.bias[users],
            model.items.bias[items],
            np.log(model.users.noise_variance[users]),
            np.log(model.items.noise_variance[items]),
            *_summarize_similar_items(similar),
            *_summarize_window(window),
        ]
        assert len(columns) == FEATURE_COUNT
        return np.stack(columns, axis=1, dtype=np.float32)

    def _find_neighborhoods(self, triples: Triples) -> _Neighborhoods:
        users, items, timestamps = triples
        neighbor_count = _SIMILAR_NEIGHBOR_COUNT + len(_WINDOW_OFFSETS)
        rows = np.full((len(users), neighbor_count), _NO_NEIGHBOR)
        similarities = np.zeros(rows.shape, np.float32)
        earlier_counts = np.empty(len(users), np.int64)
        distinct_users, starts, pair_counts = np.unique(users, return_index=True, return_counts=True)
        histories = [self._load_history(user) for user in distinct_users.tolist()]
        for start, pair_count, history in zip(starts.tolist(), pair_counts.tolist(), histories, strict=True):
            history_items, history_timestamps, _ = history
            history_directions = self._directions.take(history_items, 0).T
            for batch in make_batch_slices(pair_count, _MAX_SIMILARITY_MATRIX_SIZE // len(history_items) + 1):
                pairs = slice(start + batch.start, start + batch.stop)
                # Times are whole seconds, so this is the middle of the ratings with the same time.
                position_sums = history_timestamps.searchsorted(timestamps[pairs], "left")
                position_sums += history_timestamps.searchsorted(timestamps[pairs], "right")
                earlier_counts[pairs] = position_sums // 2
                matrix = self._directions.take(items[pairs], 0) @ history_directions
                _select_neighbors(matrix, earlier_counts[pairs], rows[pairs], similarities[pairs])

        lengths = self._ratings.user_counts[distinct_users]
        is_absent = (rows < 0) | (rows >= lengths.repeat(pair_counts)[:, None])
        rows += (np.cumsum(lengths) - lengths).repeat(pair_counts)[:, None]
        rows[is_absent] = _NO_NEIGHBOR
        all_items, all_timestamps, all_ratings = map(np.concatenate, zip(*histories, strict=True))
        rows[all_items[rows] == items[:, None]] = _NO_NEIGHBOR  # A training pair is not its own neighbor.
        all_triples = Triples(distinct_users.repeat(lengths), all_items, all_timestamps)
        similarities /= _DIRECTION_LENGTH**2
        return _Neighborhoods(all_triples, all_ratings, rows, similarities, earlier_counts)

    def _load_history(self, user_index: int) -> tuple[IndexArray, TimestampArray, FloatArray]:
        events = self._ratings.get_user_events(user_index)
        assert events.ratings is not None
        timestamps = events.timestamps
        if timestamps is None:
            timestamps = np.full(len(events.ratings), MISSING_TIMESTAMP)
        return events.item_indices, timestamps, events.ratings

    def _describe_neighbors(
        self, neighborhoods: _Neighborhoods, triples: Triples, mean: FloatArray
    ) -> _Neighbors:
        history, ratings, rows, similarities, _ = neighborhoods
        is_used = np.zeros(len(ratings), bool)
        is_used[rows] = True
        used_rows = np.flatnonzero(is_used)
        residuals = np.zeros_like(ratings)
        residuals[used_rows] = ratings[used_rows] - self._model.predict(*history.select_rows(used_rows)).mean

        is_present = rows != _NO_NEIGHBOR
        scales = is_present / np.float32(self._model.rating_std)
        # A missing time becomes a distant one, which cannot overflow.
        history_timestamps = np.maximum(history.timestamps, self._origin - self._period_seconds)
        gaps = np.abs(history_timestamps.take(rows) - triples.timestamps[:, None]).astype(np.float32)
        log_counts = self._log_item_counts.take(history.item_indices).take(rows)
        return _Neighbors(
            is_present=is_present,
            similarities=similarities * is_present,
            gaps=gaps * is_present,
            residuals=residuals.take(rows) * scales,
            differences=(ratings.take(rows) - mean[:, None]) * scales,
            log_popularity_ratios=log_counts - self._log_item_counts[triples.item_indices, None],
        )


def _select_neighbors(matrix: FloatArray, positions: Array, rows: Array, similarities: FloatArray) -> None:
    """Fill `rows` and `similarities` from `matrix`, shape (pair_count, history_length).

    Rows of the window may lie outside the history.
    """
    count = min(_SIMILAR_NEIGHBOR_COUNT, matrix.shape[1])
    pair_indices = np.arange(len(matrix))[:, None]
    most_similar = matrix.argpartition(-count, axis=1)[:, -count:]
    order = (-matrix[pair_indices, most_similar]).argsort(axis=1, kind="stable")
    rows[:, :count] = most_similar[pair_indices, order]
    rows[:, _SIMILAR_NEIGHBOR_COUNT:] = positions[:, None] + _WINDOW_OFFSETS
    similarities[:] = matrix.take(rows + pair_indices * matrix.shape[1], mode="clip")


def _summarize_similar_items(neighbors: _Neighbors) -> list[FloatArray]:
    """Describe the two most similar items, and the means of all under three weightings."""
    similarities = np.maximum(neighbors.similarities, 0)
    squares = np.square(similarities)
    log_gaps = np.log1p(neighbors.gaps)
    columns = []
    for values in similarities, log_gaps, squares * neighbors.residuals, squares * neighbors.differences:
        columns += [values[:, 0], values[:, 1]]
    fourth_powers = np.square(squares)
    distances = np.abs(neighbors.differences)
    for weights in (
        fourth_powers,
        np.square(fourth_powers) * fourth_powers,
        fourth_powers / (1 + log_gaps / 3),
    ):
        total_weights = weights.sum(axis=1)
        columns.append(np.log(total_weights + 0.1))
        for values in neighbors.residuals, neighbors.differences, distances:
            columns.append((weights * values).sum(axis=1) / (total_weights + 0.3))
    return columns


def _summarize_window(neighbors: _Neighbors) -> list[FloatArray]:
    """Return weighted means at each time scale, shrunk towards zero, and the spread of the ratings."""
    squared_gaps = np.square(neighbors.gaps)
    similar_residuals = neighbors.similarities * neighbors.residuals
    averaged = neighbors.residuals, neighbors.differences, similar_residuals, neighbors.log_popularity_ratios
    columns = []
    for time_scale in _TIME_SCALES:
        weights = neighbors.is_present / (1 + squared_gaps / time_scale**2)
        total_weights = weights.sum(axis=1)
        columns.append(np.log1p(total_weights))
        columns += [(weights * values).sum(axis=1) / (total_weights + 1) for values in averaged]
        mean_differences = (weights * neighbors.differences).sum(axis=1) / (total_weights + 1e-3)
        squared_deviations = np.square(neighbors.differences - mean_differences[:, None])
        columns.append(np.sqrt((weights * squared_deviations).sum(axis=1) / (total_weights + 1)))
    return columns
