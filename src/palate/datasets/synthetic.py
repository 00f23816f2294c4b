"""Ratings sampled from a known latent factor model, for demonstrations, tests and benchmarks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from palate.data.id_map import BLOCK_ROW_COUNT, IdMap, renumber_by_first_appearance
from palate.data.ratings import Ratings, Scale
from palate.data.source import Source
from palate.exceptions import PalateError
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.parallel import open_thread_pool

NOISE_STD = 0.65  # In stars, before rounding to half stars.
_GLOBAL_MEAN = 3.45
_USER_BIAS_STD = 0.4
_ITEM_BIAS_STD = 0.4
_INTERACTION_STD = 0.6
_CLUSTER_COUNT = 16  # Users in a cluster prefer, and so choose, the same items.
_START_TIMESTAMP = 1_420_070_400  # 2015-01-01
_SECONDS_PER_YEAR = 31_557_600

_GENRES = "Action Adventure Animation Comedy Crime Documentary Drama Fantasy Horror Musical Romance Sci-Fi"
_TITLE_WORDS = (
    "Amber Borrowed Broken Crooked Distant Electric Faded Frozen Gentle Hidden Hollow Idle Last Little "
    "Lucky Narrow Northern Painted Paper Quiet Restless Rusty Salted Second Silver Sleeping Sunken Tin "
    "Velvet Wandering Wild Winter",
    "Almanac Anchor Balloon Bridge Carousel Compass Courier Engine Ferry Garden Harbour Heron Island Kite "
    "Ladder Lantern Letter Lighthouse Meadow Mirror Orchard Parade Quarry River Signal Staircase Tailor "
    "Telescope Tide Tram Violin Windmill",
)


@dataclass(frozen=True)
class _GroundTruth:
    """The parameters of the generating model. Item arrays are in order of overall popularity."""

    user_clusters: IndexArray
    preference_orders: IndexArray  # Shape (cluster_count, item_count), from most to least chosen.
    user_factors: FloatArray  # The first two columns of both factor matrices hold the biases.
    item_factors: FloatArray
    signup_timestamps: Array
    drift: FloatArray  # Per item, in stars per year.


def simulate(
    users: int = 2000,
    items: int = 1000,
    ratings: int = 100_000,
    seed: int = 0,
    *,
    rank: int = 8,
    structure: bool = True,
) -> Ratings:
    """Return exactly `ratings` half-star ratings with timestamps, long-tailed activity and a catalogue.

    A rating is the sum of a user bias, an item bias, a dot product of `rank` latent factors, a linear drift
    and Gaussian noise. Genres and the choice of items depend on the factors. With `structure=False` the
    ratings are pure noise.
    """
    if not (min(users, items, rank) >= 1 and seed >= 0 and users <= ratings <= min(users * items, 2**31 - 1)):
        raise PalateError(
            f"Cannot simulate {ratings:,} ratings by {users:,} users of {items:,} items. "
            "Each user rates at least one item and none twice; rank starts at 1 and seed at 0."
        )
    generator = np.random.default_rng(seed)
    counts = _sample_rating_counts(generator, users, items, ratings)
    ground_truth = _sample_ground_truth(generator, users, items, rank, structure)
    indptr = np.concatenate([[0], np.cumsum(counts)])
    user_indices = np.repeat(np.arange(users, dtype=np.int32), counts)
    item_indices = np.empty(ratings, np.int32)
    values = np.empty(ratings, np.float32)
    timestamps = np.empty(ratings, np.int64)

    def generate_block(user_range: tuple[int, int]) -> None:
        first_user, end_user = user_range
        rows = slice(indptr[first_user], indptr[end_user])
        block_generator = np.random.default_rng([seed, 1 + first_user])
        history_positions = np.arange(rows.start, rows.stop) - indptr.take(user_indices[rows])
        preference_ranks = _sample_preference_ranks(
            block_generator, user_indices[rows], history_positions, counts.take(user_indices[rows]), items
        )
        item_indices[rows] = ground_truth.preference_orders.take(
            ground_truth.user_clusters.take(user_indices[rows]) * np.int64(items) + preference_ranks
        )
        timestamps[rows] = ground_truth.signup_timestamps.take(user_indices[rows]) + _sample_delays(
            block_generator, len(history_positions)
        )
        values[rows] = _sample_ratings(
            block_generator, ground_truth, user_indices[rows], item_indices[rows], timestamps[rows]
        )

    with open_thread_pool() as pool:
        pool.map(generate_block, pairwise([*np.unique(user_indices[:: BLOCK_ROW_COUNT // 4]), users]))
    item_order = renumber_by_first_appearance(item_indices, items)
    return Ratings(
        users=IdMap(pl.Series("user", np.arange(1, users + 1))),
        items=IdMap(pl.Series("item", generator.permutation(items)[item_order] + 1)),
        user_indices=user_indices,
        item_indices=item_indices,
        values=values,
        timestamps=timestamps,
        scale=Scale.from_ratings(values),
        catalogue=_generate_catalog(generator, ground_truth.item_factors)[item_order],
        source=Source("simulated", simulated=True),
    )


def _sample_rating_counts(
    generator: np.random.Generator, user_count: int, item_count: int, rating_count: int
) -> Array:
    """Return log-normal rating counts per user, from 1 to `item_count`, that sum to `rating_count`."""
    weights = generator.lognormal(0, 1.1, user_count)
    counts = np.ones(user_count, np.int64)
    while remaining_count := rating_count - counts.sum():
        weights[counts == item_count] = 0
        counts = np.minimum(
            counts + generator.multinomial(remaining_count, weights / weights.sum()), item_count
        )
    return counts


def _sample_ground_truth(
    generator: np.random.Generator, user_count: int, item_count: int, rank: int, structure: bool
) -> _GroundTruth:
    def sample_normal(*shape: int) -> FloatArray:
        return generator.standard_normal(shape, np.float32) * structure

    user_clusters = generator.integers(_CLUSTER_COUNT, size=user_count)
    cluster_centers = sample_normal(_CLUSTER_COUNT, rank)
    item_embeddings = sample_normal(item_count, rank)
    factor_scales = np.arange(1, rank + 1, dtype=np.float32) ** -0.5
    factor_scales /= np.sqrt((factor_scales**2).sum())
    user_embeddings = (
        (cluster_centers[user_clusters] + sample_normal(user_count, rank))
        * factor_scales
        * (_INTERACTION_STD / 2**0.5)
    )
    negative_log_popularity = np.log(np.arange(item_count) + _compute_zipf_offset(item_count))
    cluster_affinity = np.einsum("ck,ik->ci", cluster_centers * factor_scales, item_embeddings)
    return _GroundTruth(
        user_clusters=user_clusters.astype(np.int32),
        preference_orders=np.argsort(
            negative_log_popularity - cluster_affinity, axis=1, kind="stable"
        ).astype(np.int32),
        user_factors=np.column_stack(
            [_USER_BIAS_STD * sample_normal(user_count), np.ones(user_count, np.float32), user_embeddings]
        ),
        item_factors=np.column_stack(
            [np.ones(item_count, np.float32), _ITEM_BIAS_STD * sample_normal(item_count), item_embeddings]
        ),
        signup_timestamps=_START_TIMESTAMP + generator.integers(8 * _SECONDS_PER_YEAR, size=user_count),
        drift=0.03 * sample_normal(item_count),
    )


def _compute_zipf_offset(item_count: int) -> float:
    """Return q of the Zipf-Mandelbrot law: the popularity of an item is proportional to 1 / (rank + q)."""
    return 3 + item_count / 1000


def _sample_preference_ranks(
    generator: np.random.Generator,
    user_indices: IndexArray,
    history_positions: Array,
    history_lengths: Array,
    item_count: int,
) -> Array:
    """Return distinct ranks for each user, by stratified sampling with one stratum per rating."""
    quantiles = (history_positions + generator.random(len(history_positions))) / history_lengths
    ranks = (
        _compute_zipf_offset(item_count)
        * np.expm1(quantiles * np.log1p(item_count / _compute_zipf_offset(item_count)))
    ).astype(np.int64)
    # Ranks that collide move up. The offset restarts the running maximum at each user.
    offset = user_indices * np.int64(2 * item_count + 1)
    rank_offsets = np.maximum.accumulate(ranks - history_positions + offset) - offset
    return np.asarray(np.minimum(rank_offsets, item_count - history_lengths) + history_positions)


def _sample_delays(generator: np.random.Generator, size: int) -> Array:
    """Return seconds since signup. Most are small, and all are under two years."""
    return (2 * _SECONDS_PER_YEAR * np.square(np.square(generator.random(size)))).astype(np.int64)


def _sample_ratings(
    generator: np.random.Generator,
    ground_truth: _GroundTruth,
    user_indices: IndexArray,
    item_indices: IndexArray,
    timestamps: Array,
) -> Array:
    stars = np.einsum(
        "nk,nk->n",
        ground_truth.user_factors.take(user_indices, 0),
        ground_truth.item_factors.take(item_indices, 0),
    )
    stars += ground_truth.drift.take(item_indices) * ((timestamps - _START_TIMESTAMP) / _SECONDS_PER_YEAR - 5)
    stars += _GLOBAL_MEAN + NOISE_STD * generator.standard_normal(len(user_indices), np.float32)
    return np.asarray(np.clip(np.rint(2 * stars) / 2, 0.5, 5))


def _generate_catalog(generator: np.random.Generator, factors: FloatArray) -> pl.DataFrame:
    item_count = len(factors)
    genres = pl.Series(_GENRES.split())
    item_embeddings = factors[:, 2:] / np.sqrt(factors.shape[1] - 2)
    genre_scores = np.einsum(
        "ik,kg->ig", item_embeddings, generator.standard_normal((item_embeddings.shape[1], len(genres)))
    )
    genre_scores += 0.5 * generator.standard_normal(genre_scores.shape)
    primary_genres, secondary_genres = np.argsort(-genre_scores, axis=1)[:, :2].T
    adjectives, nouns = (pl.Series(words.split()) for words in _TITLE_WORDS)
    sequel_indices, title_indices = np.divmod(
        generator.permutation(max(item_count, 1024))[:item_count], len(adjectives) * len(nouns)
    )
    age = np.minimum(generator.exponential(15, item_count) * np.exp(factors[:, 1]), 90)
    parts = pl.DataFrame(
        {
            "adjective": adjectives.gather(title_indices % len(adjectives)),
            "noun": nouns.gather(title_indices // len(adjectives)),
            "part": sequel_indices + 1,
            "year": (2014 - age).astype(np.int32),
            "best": genres.gather(primary_genres),
            "second": genres.gather(secondary_genres).set(
                pl.Series(generator.random(item_count) < 0.4), None
            ),
        }
    )
    sequel_suffix = pl.when(pl.col("part") > 1).then(pl.format(" {}", "part")).otherwise(pl.lit(""))
    return parts.select(
        title=pl.format("The {} {}{} ({})", "adjective", "noun", sequel_suffix, "year"),
        genres=pl.concat_list("best", "second").list.drop_nulls().list.sort(),
        year="year",
    )
