"""A shop's event log with planted order, trend and repeats, for demonstrations, tests and benchmarks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from palate.data.id_map import BLOCK_ROW_COUNT, IdMap, renumber_by_first_appearance
from palate.data.interactions import Interactions
from palate.data.source import Source
from palate.data.validation import MAX_ROW_COUNT
from palate.exceptions import PalateError
from palate.utils.arrays import Array, IndexArray
from palate.utils.parallel import open_thread_pool
from palate.utils.sparse import compute_indptr

EVENT_TYPE_NAMES = ("view", "cart", "purchase")
_START_TIMESTAMP = 1_704_067_200  # 2024-01-01
_DURATION_SECONDS = 365 * 86_400
_MEAN_SESSION_LENGTH = 4
_SECONDS_BETWEEN_EVENTS = 60
_TREND_PERIOD_COUNT = 12
_TRENDING_ITEM_COUNT = 10
_FAVORITE_COUNT = 3
_OWN_CATEGORY_SHARE = 0.8
_CATEGORY_NOUNS = {
    "kitchen": "Kettle Teapot Skillet Grater",
    "garden": "Trowel Planter Hose Rake",
    "office": "Notebook Stapler Lamp Binder",
    "toys": "Kite Puzzle Robot Marbles",
    "outdoor": "Tent Compass Lantern Flask",
    "music": "Ukulele Metronome Drum Whistle",
    "bath": "Towel Mirror Sponge Robe",
    "tools": "Hammer Wrench Chisel Clamp",
}
_ADJECTIVES = "Amber Classic Compact Copper Folding Large Light Painted Plain Silver Small Sturdy"
_BRANDS = "acme birch cobalt delta ember fjord granite harbor iris juniper kestrel lumen"


@dataclass(frozen=True)
class _GroundTruth:
    """Items are numbered by popularity, and the category of item `i` is `i % category_count`."""

    item_count: int
    category_count: int
    user_categories: Array
    favorites: Array  # Shape (user_count, _FAVORITE_COUNT).
    successors: Array  # The item that tends to follow each item, in the same category.
    trending_items: Array  # Shape (_TREND_PERIOD_COUNT, _TRENDING_ITEM_COUNT).
    order: float
    trend: float
    repeats: float


def simulate_events(
    users: int = 2000,
    items: int = 1000,
    events: int = 100_000,
    seed: int = 0,
    *,
    order: float = 0.35,
    trend: float = 0.15,
    repeats: float = 0.2,
) -> Interactions:
    """Return exactly `events` views, carts and purchases over one year, with sessions and a catalogue.

    Each user prefers the popular items of one category. The catalogue has title, category, brand and price.

    Args:
        order: The share of the events whose item is the fixed successor of the user's previous item.
        trend: The share drawn from ten items that change every month.
        repeats: The share drawn from the user's three favorites, which are bought more often.
    """
    if not (min(users, items) >= 1 and seed >= 0 and users <= events <= MAX_ROW_COUNT):
        raise PalateError(
            f"Cannot simulate {events:,} events by {users:,} users on {items:,} items. "
            "Each user has at least one event, and seed starts at 0."
        )
    if not (min(order, trend, repeats) >= 0 and order + trend + repeats <= 1):
        raise PalateError(
            f"order, trend and repeats must be shares that sum to at most 1, "
            f"not {order}, {trend} and {repeats}."
        )
    generator = np.random.default_rng(seed)
    activity = generator.lognormal(0, 1, users)
    counts = 1 + generator.multinomial(events - users, activity / activity.sum())
    ground_truth = _sample_ground_truth(generator, users, items, order, trend, repeats)
    indptr = compute_indptr(counts)
    user_indices = np.repeat(np.arange(users, dtype=np.int32), counts)
    item_indices = np.empty(events, np.int32)
    timestamps = np.empty(events, np.int64)
    session_indices = np.empty(events, np.int32)
    event_types = np.empty(events, np.int32)

    def generate_block(user_range: tuple[int, int]) -> None:
        rows = slice(indptr[user_range[0]], indptr[user_range[1]])
        block_generator = np.random.default_rng([seed, 1 + user_range[0]])
        is_first = np.diff(user_indices[rows], prepend=-1) != 0
        session_indices[rows], timestamps[rows] = _sample_sessions(
            block_generator, user_indices[rows], is_first
        )
        item_indices[rows], event_types[rows] = _sample_events(
            block_generator, ground_truth, user_indices[rows], timestamps[rows], is_first
        )

    with open_thread_pool() as pool:
        pool.map(generate_block, pairwise([*np.unique(user_indices[:: BLOCK_ROW_COUNT // 4]), users]))
    session_indices[0] = 0
    np.cumsum(session_indices, out=session_indices)
    item_order = renumber_by_first_appearance(item_indices, items)
    item_ids = generator.permutation(items) + 1
    return Interactions(
        users=IdMap(pl.Series("user", np.arange(1, users + 1))),
        items=IdMap(pl.Series("item", item_ids[item_order])),
        user_indices=user_indices,
        item_indices=item_indices,
        timestamps=timestamps,
        session_indices=session_indices,
        session_ids=pl.int_range(1, int(session_indices[-1]) + 2, eager=True).alias("session"),
        event_types=event_types,
        event_type_names=EVENT_TYPE_NAMES,
        catalogue=_generate_catalog(generator, item_ids, ground_truth.category_count)[item_order],
        source=Source("simulated-events", simulated=True),
    )


def _sample_ground_truth(
    generator: np.random.Generator,
    user_count: int,
    item_count: int,
    order: float,
    trend: float,
    repeats: float,
) -> _GroundTruth:
    category_count = min(len(_CATEGORY_NOUNS), item_count)
    user_categories = generator.integers(category_count, size=user_count)
    successors = np.empty(item_count, np.int32)
    for category in range(category_count):
        cycle = generator.permutation(np.arange(category, item_count, category_count))
        successors[cycle] = np.roll(cycle, -1)
    favorites = _sample_items(
        generator, np.repeat(user_categories, _FAVORITE_COUNT), item_count, category_count
    )
    return _GroundTruth(
        item_count=item_count,
        category_count=category_count,
        user_categories=user_categories,
        favorites=favorites.reshape(user_count, _FAVORITE_COUNT),
        successors=successors,
        trending_items=generator.integers(item_count, size=(_TREND_PERIOD_COUNT, _TRENDING_ITEM_COUNT)),
        order=order,
        trend=trend,
        repeats=repeats,
    )


def _sample_items(
    generator: np.random.Generator, categories: Array, item_count: int, category_count: int
) -> Array:
    """Return one item of each of `categories`, with probability proportional to 1 / (rank + 3)."""
    sizes = (item_count - categories + category_count - 1) // category_count
    ranks = (3 * np.expm1(generator.random(len(categories)) * np.log1p(sizes / 3))).astype(np.int64)
    return np.asarray(np.minimum(ranks, sizes - 1) * category_count + categories)


def _sample_sessions(
    generator: np.random.Generator, user_indices: IndexArray, is_first: Array
) -> tuple[Array, Array]:
    """Return a mask of the rows that start a session, and timestamps that ascend within each user."""
    is_start = is_first | (generator.random(len(is_first)) < 1 / _MEAN_SESSION_LENGTH)
    start_rows = np.flatnonzero(is_start)
    user_offsets = user_indices[start_rows] * np.int64(_DURATION_SECONDS)
    start_times = (
        np.sort(user_offsets + generator.integers(_DURATION_SECONDS, size=len(start_rows))) - user_offsets
    )
    sessions = np.cumsum(is_start) - 1
    times = (
        start_times[sessions] + (np.arange(len(sessions)) - start_rows[sessions]) * _SECONDS_BETWEEN_EVENTS
    )
    # A session that would overlap the user's previous one is delayed.
    offsets = user_indices * np.int64(2 * _DURATION_SECONDS)
    return is_start, _START_TIMESTAMP + np.maximum.accumulate(times + offsets) - offsets


def _sample_events(
    generator: np.random.Generator,
    truth: _GroundTruth,
    user_indices: IndexArray,
    timestamps: Array,
    is_first: Array,
) -> tuple[Array, Array]:
    """Return the item and the event type of each row."""
    row_count = len(user_indices)
    is_own_category = generator.random(row_count) < _OWN_CATEGORY_SHARE
    other_categories = generator.integers(truth.category_count, size=row_count)
    categories = np.where(is_own_category, truth.user_categories[user_indices], other_categories)
    items = _sample_items(generator, categories, truth.item_count, truth.category_count)
    causes = np.searchsorted(
        np.cumsum([truth.order, truth.trend, truth.repeats]), generator.random(row_count), "right"
    )
    is_successor, is_trending, is_favorite = (causes == cause for cause in range(3))
    periods = (timestamps[is_trending] - _START_TIMESTAMP) * _TREND_PERIOD_COUNT // _DURATION_SECONDS
    periods = np.minimum(periods, _TREND_PERIOD_COUNT - 1)
    items[is_trending] = truth.trending_items[
        periods, generator.integers(_TRENDING_ITEM_COUNT, size=len(periods))
    ]
    choices = generator.integers(_FAVORITE_COUNT, size=int(is_favorite.sum()))
    items[is_favorite] = truth.favorites[user_indices[is_favorite], choices]
    is_pending = np.append(is_successor & ~is_first, False)
    rows = np.flatnonzero(is_pending[1:] & ~is_pending[:-1]) + 1
    while len(rows):  # Each pass extends every chain of successors by one row.
        items[rows] = truth.successors[items[rows - 1]]
        rows = rows[is_pending[rows + 1]] + 1
    intent = generator.random(row_count) + 0.25 * is_favorite
    return items, np.searchsorted([0.8, 0.93], intent)


def _generate_catalog(generator: np.random.Generator, item_ids: Array, category_count: int) -> pl.DataFrame:
    item_count = len(item_ids)
    categories = np.arange(item_count) % category_count
    nouns = np.array([words.split() for words in _CATEGORY_NOUNS.values()])
    parts = pl.DataFrame(
        {
            "adjective": generator.choice(_ADJECTIVES.split(), item_count),
            "noun": nouns[categories, generator.integers(nouns.shape[1], size=item_count)],
            "number": item_ids,
            "category": pl.Series(list(_CATEGORY_NOUNS)).gather(categories),
            "brand": generator.choice(_BRANDS.split(), item_count),
            "price": np.round(np.ceil(generator.lognormal(3, 0.8, item_count)) - 0.01, 2),
        }
    )
    return parts.select(
        pl.format("{} {} {}", "adjective", "noun", "number").alias("title"), "category", "brand", "price"
    )
