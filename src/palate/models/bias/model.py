"""Bias baselines: the global mean plus bias terms, each a damped mean residual of the preceding terms."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from palate.data.ratings import Ratings
from palate.models.base import Attribution, PredictiveDistribution, Query
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX, Array, IndexArray, TimestampArray
from palate.utils.parallel import make_batch_slices
from palate.utils.tensor_file import CorruptFileError, add_prefix, get_section, get_validated_array

BIAS_TERMS_BY_MODEL = {
    "random": (),
    "mean": (),
    "item": ("item",),
    "item-user": ("item", "user"),
    "item-user-time": ("item", "user", "time"),
    "item-user-time-genre": ("item", "user", "time", "genre"),
    "regularised": ("item", "user"),
}
# Model files store these codes. Never change or reuse one.
_FILE_CODE_BY_MODEL = {
    "random": 0,
    "mean": 1,
    "item": 2,
    "item-user": 3,
    "item-user-time": 4,
    "item-user-time-genre": 5,
    "regularised": 6,
}
_MODEL_BY_FILE_CODE = {code: name for name, code in _FILE_CODE_BY_MODEL.items()}

BATCH_ROW_COUNT = 1 << 16  # Keeps temporary arrays in the CPU cache.
_SECONDS_PER_MONTH = 30 * 86_400
_MAX_AGE_MONTHS = 12_000
_NON_NEGATIVE = (0, np.inf)


@dataclass(frozen=True, eq=False)
class BiasTerm:
    """One bias for each group of ratings: an item, a user, an item age or a genre combination."""

    values: Array  # Shape (group_count,), in rating units.
    counts: Array  # Training ratings in each group.
    within_variance: float  # Of the residuals inside a group.
    between_variance: float  # Of the groups' true biases.

    def compute_posterior_variance(self, counts: Array, regularization: float) -> Array:
        """Return the expected squared error of biases that are estimated from `counts` ratings."""
        rating_weights = compute_damped_mean(np.ones(np.shape(counts)), counts, regularization)
        sampling_variance = self.within_variance * counts * rating_weights**2
        shrinkage_error = self.between_variance * (1 - counts * rating_weights) ** 2
        return sampling_variance + shrinkage_error


@dataclass(frozen=True, eq=False)
class BiasModel:
    """A fitted baseline. Its predictive variance is the noise plus the posterior variance of each bias."""

    name: str
    grouping: BiasGrouping  # Shared by the models of one trainer.
    mean: float
    noise_variance: float
    terms: dict[str, BiasTerm]
    regularization: float = 0.0
    # Rows of (regularization, leave-one-out RMSE). Empty unless the trainer selected the regularization.
    validation_curve: Array = field(default_factory=lambda: np.zeros((0, 2)))
    seed: int = 0

    @property
    def ratings(self) -> Ratings:
        return self.grouping.ratings

    @property
    def skipped_terms(self) -> dict[str, str]:
        """The reason for each term that the training data cannot support."""
        reasons = {term: get_skip_reason(term, self.ratings) for term in BIAS_TERMS_BY_MODEL[self.name]}
        return {term: reason for term, reason in reasons.items() if reason is not None}

    def find_groups(
        self, term: str, user: IndexArray, item: IndexArray, time: TimestampArray | None
    ) -> Array:
        """Return each row's group in `term`, or UNKNOWN_INDEX if it has no training rating."""
        counts = np.append(self.terms[term].counts, 0)
        groups = np.minimum(self.grouping.assign_groups(term, user, item, time), len(counts) - 1)
        return np.where(counts[groups] > 0, groups, UNKNOWN_INDEX)

    def predict(
        self, user: IndexArray, item: IndexArray, time: TimestampArray | None
    ) -> PredictiveDistribution:
        means, variances = self._sum_terms(list(self.terms), user, item, time)
        if self.name == "random":
            means = self._sample_training_ratings(user, item)
            variances += (means - self.mean) ** 2
        return _build_distribution(means, variances)

    def predict_for_query(self, query: Query, item: IndexArray) -> PredictiveDistribution:
        """Predict for one user. A cold-start user's bias is folded in from the query's ratings."""
        user_indices = np.full(len(item), query.user_index, np.int32)
        if query.user_index != UNKNOWN_INDEX or "user" not in self.terms:
            return self.predict(user_indices, item, None)
        other_terms = [term for term in self.terms if term != "user"]
        means, variances = self._sum_terms(other_terms, user_indices, item, None)
        user_bias = self._compute_user_bias_contributions(query).sum()
        rating_count = np.array(len(query.item_indices))
        user_bias_variance = self.terms["user"].compute_posterior_variance(rating_count, self.regularization)
        return _build_distribution(means + user_bias, variances + user_bias_variance)

    def compute_contributions(self, query: Query, item: IndexArray) -> Attribution:
        if "user" in self.terms:
            contributions = self._compute_user_bias_contributions(query)
        else:
            contributions = np.zeros(len(query.item_indices))
        baseline = self.predict_for_query(query, item).mean - np.float32(contributions.sum())
        per_rating = np.tile(contributions.astype(np.float32), (len(item), 1))
        zeros = np.zeros_like(baseline)
        return Attribution(baseline, per_rating, zeros, zeros)

    def get_item_embeddings(self) -> None:
        return None

    def to_tensors(self) -> dict[str, Array]:
        tensors = {
            "rung": np.array(_FILE_CODE_BY_MODEL[self.name]),
            "mean": np.array(self.mean),
            "noise": np.array(self.noise_variance),
            "penalty": np.array(self.regularization),
            "curve": self.validation_curve,
            "seed": np.array(self.seed, np.uint64),
        }
        for term_name, term in self.terms.items():
            tensors |= add_prefix(term_name, _encode_term(term))
        return tensors

    @classmethod
    def from_tensors(cls, arrays: dict[str, Array], ratings: Ratings) -> Self:
        file_code = int(get_validated_array(arrays, "rung", np.integer, ()))
        if file_code not in _MODEL_BY_FILE_CODE:
            raise CorruptFileError("rung holds a value out of range")
        name = _MODEL_BY_FILE_CODE[file_code]
        terms = {term: _decode_term(get_section(term, arrays)) for term in get_supported_terms(name, ratings)}
        for term, id_map in (("user", ratings.users), ("item", ratings.items)):
            if term in terms and len(terms[term].values) != len(id_map):
                raise CorruptFileError(f"the number of {term} biases differs from the number of {term}s")
        return cls(
            name,
            BiasGrouping(ratings),
            mean=float(get_validated_array(arrays, "mean", np.float64, ())),
            noise_variance=float(get_validated_array(arrays, "noise", np.float64, (), _NON_NEGATIVE)),
            terms=terms,
            regularization=float(get_validated_array(arrays, "penalty", np.float64, (), _NON_NEGATIVE)),
            validation_curve=get_validated_array(arrays, "curve", np.float64, (None, 2)),
            seed=int(get_validated_array(arrays, "seed", np.uint64, ())),
        )

    @cached_property
    def _lookup_tables(self) -> dict[str, tuple[Array, Array]]:
        """Each term's biases and posterior variances, with a final entry for unknown groups."""
        tables = {}
        for term_name, term in self.terms.items():
            variances = term.compute_posterior_variance(np.append(term.counts, 0), self.regularization)
            tables[term_name] = (np.append(term.values, 0), variances)
        return tables

    @cached_property
    def _sorted_ratings(self) -> Array:
        return np.sort(self.ratings.values)

    def _sum_terms(
        self,
        term_names: list[str],
        user_indices: IndexArray,
        item_indices: IndexArray,
        timestamps: TimestampArray | None,
    ) -> tuple[Array, Array]:
        """Return each row's predictive mean and variance, in float64."""
        means = np.full(len(item_indices), self.mean)
        variances = np.full(len(item_indices), self.noise_variance)
        for term_name in term_names:
            biases, bias_variances = self._lookup_tables[term_name]
            groups = self.grouping.assign_groups(term_name, user_indices, item_indices, timestamps)
            groups = np.minimum(groups, len(biases) - 1, dtype=np.intp)
            means += biases[groups]
            variances += bias_variances[groups]
        return means, variances

    def _compute_user_bias_contributions(self, query: Query) -> Array:
        """Return each rating's additive contribution to the user's bias."""
        item_biases, _ = self._lookup_tables["item"]
        residuals = query.ratings - (self.mean + item_biases[query.item_indices])
        return residuals / (len(residuals) + self.regularization)

    def _sample_training_ratings(self, user_indices: IndexArray, item_indices: IndexArray) -> Array:
        """Select a training rating by the SplitMix64 hash of each pair, so that predictions repeat."""
        hashes = (user_indices.astype(np.int64) * 2**32 + item_indices).view(np.uint64)
        hashes += np.uint64((self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
        return self._sorted_ratings[hashes % np.uint64(len(self.ratings))]


class BiasGrouping:
    """Maps rows to the groups of each bias term. The training `ratings` define the groups."""

    def __init__(self, ratings: Ratings) -> None:
        self.ratings = ratings

    def assign_groups(
        self,
        term_name: str,
        user_indices: IndexArray,
        item_indices: IndexArray,
        timestamps: TimestampArray | None,
    ) -> Array:
        if term_name == "time":
            return self.compute_item_age_months(item_indices, timestamps)
        if term_name == "genre":
            return self._genre_group_by_item[item_indices]
        return user_indices if term_name == "user" else item_indices

    def compute_item_age_months(self, item_indices: IndexArray, timestamps: TimestampArray | None) -> Array:
        """Return the rounded 30-day months since each item's first training rating, or UNKNOWN_INDEX."""
        if timestamps is None:
            return np.full(len(item_indices), UNKNOWN_INDEX)
        ages = np.empty(len(item_indices), np.int32)
        for batch in make_batch_slices(len(item_indices), BATCH_ROW_COUNT):
            seconds = timestamps[batch] - self._first_timestamp_by_item.take(item_indices[batch])
            months = np.rint(seconds / _SECONDS_PER_MONTH)
            ages[batch] = np.where((months >= 0) & (months < _MAX_AGE_MONTHS), months, UNKNOWN_INDEX)
        return ages

    @cached_property
    def _first_timestamp_by_item(self) -> Array:
        """Infinite for an item with no timestamp, and in a final entry for unknown items."""
        ratings = self.ratings
        assert ratings.timestamps is not None
        first_timestamps = np.full(len(ratings.items) + 1, np.inf)
        for batch in make_batch_slices(len(ratings), BATCH_ROW_COUNT):
            timestamps = ratings.timestamps[batch]
            seconds = np.where(timestamps == MISSING_TIMESTAMP, np.inf, timestamps)
            np.minimum.at(first_timestamps, ratings.item_indices[batch], seconds)
        return first_timestamps

    @cached_property
    def _genre_group_by_item(self) -> Array:
        groups, _ = assign_genre_groups(self.ratings)
        return np.append(groups, np.int32(UNKNOWN_INDEX))


def assign_genre_groups(ratings: Ratings) -> tuple[IndexArray, pl.Series]:
    """Return the index of each item's genre combination, and the label of each combination."""
    assert ratings.catalogue is not None
    combinations = join_sorted_genres(ratings.catalogue["genres"]).fill_null("")
    groups = (combinations.rank("dense") - 1).cast(pl.Int32).to_numpy()
    return groups, combinations.unique().sort()


def join_sorted_genres(genres: pl.Series) -> pl.Series:
    """Join each list of genres with "|", in sorted order."""
    joined = genres.list.join("|")
    distinct = joined.unique().drop_nulls()
    sorted_lists = distinct.str.split("|").list.eval(pl.element().sort())  # `list.sort` is 30 times slower.
    return joined.replace(distinct, sorted_lists.list.join("|"))


def get_supported_terms(model_name: str, ratings: Ratings) -> list[str]:
    """Return the model's terms that `ratings` has the data for, in fitting order."""
    return [term for term in BIAS_TERMS_BY_MODEL[model_name] if get_skip_reason(term, ratings) is None]


def get_skip_reason(term_name: str, ratings: Ratings) -> str | None:
    if term_name == "time" and ratings.timestamps is None:
        return "the ratings have no times"
    if term_name == "genre" and (ratings.catalogue is None or "genres" not in ratings.catalogue):
        return "the items have no genres"
    return None


def compute_damped_mean(sums: Array, counts: Array, regularization: float) -> Array:
    """Return `sums / (counts + regularization)`, or zero where the count is zero."""
    return np.divide(sums, counts + regularization, out=np.zeros_like(sums), where=counts > 0)


def _build_distribution(means: Array, variances: Array) -> PredictiveDistribution:
    return PredictiveDistribution(means.astype(np.float32), np.sqrt(variances).astype(np.float32))


def _encode_term(term: BiasTerm) -> dict[str, Array]:
    variances = np.array([term.within_variance, term.between_variance])
    return {"values": term.values, "counts": term.counts, "variances": variances}


def _decode_term(tensors: dict[str, Array]) -> BiasTerm:
    values = get_validated_array(tensors, "values", np.float64, (None,))
    counts = get_validated_array(tensors, "counts", np.int64, values.shape, _NON_NEGATIVE)
    variances = get_validated_array(tensors, "variances", np.float64, (2,), _NON_NEGATIVE)
    within_variance, between_variance = variances.tolist()
    return BiasTerm(values, counts, within_variance, between_variance)
