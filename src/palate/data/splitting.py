"""Split ratings or a log into training and test sets. Each set gets its own id maps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, cast, get_args

import numpy as np
import polars as pl

from palate.data.capstone_split import assign_quartile_groups, draw_capstone_test_mask
from palate.data.interactions import Interactions
from palate.data.pair_keys import compute_pair_keys, contains_pairs, count_indices
from palate.data.ratings import Ratings, Scale
from palate.data.repeats import drop_superseded_rows, restore_superseded_rows
from palate.data.sessions import count_later_baskets
from palate.data.validation import find_duplicate_rows
from palate.exceptions import InvalidParameterError, PalateError
from palate.parameters import SplitMethod
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray, TimestampArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.parallel import open_thread_pool
from palate.utils.progress import log_info, warn
from palate.utils.validation import validate_integer

SPLIT_METHODS: tuple[str, ...] = get_args(SplitMethod)
_ORDERED_METHODS = ("time", "last")
TrainTestSplit = tuple[Ratings, Ratings]


class Instant(NamedTuple):
    seconds: int  # Unix seconds.
    nanoseconds: int = 0


def split_interactions[D: Interactions](
    data: D, method: str = "random", test: float = 0.1, seed: int = 0, cutoff: Instant | None = None
) -> tuple[D, D]:
    """Return the training and test sets, with about the fraction `test` in the latter. See `palate.split`."""
    rows = _restore_repeats(data, method)
    _validate_arguments(rows, method, seed)
    if not isinstance(test, Real) or not 0 < float(test) < 1:
        raise InvalidParameterError(
            "test", f"The test share must lie between 0 and 1, not {test}. For a tenth, give 0.1."
        )
    if cutoff is not None and method != "time":
        raise InvalidParameterError(
            "cutoff",
            f"{format_option('cutoff')} applies to the time split, not to {method}. "
            "Choose time, or leave it out.",
        )
    if method == "time":
        if cutoff is None:
            (cutoff,) = _find_cutoffs(rows, [1 - _count_test_units(len(rows), test) / len(rows)])
        return _split_by_time(rows, cutoff, None, has_repeats=rows is not data)
    if method == "last":
        return _split_by_basket(rows, count_later_baskets(rows), 0, has_repeats=rows is not data)
    if method == "capstone":
        assert data.values is not None
        return _split_without_cold_start(data, draw_capstone_test_mask(data.values, test))
    pair_users, pair_by_row = _index_pairs(data)
    test_pair_count = _count_test_units(len(pair_users), test)
    in_test = np.zeros(len(pair_users), bool)
    if method == "random":
        in_test[:test_pair_count] = True
        np.random.default_rng(seed).shuffle(in_test)
    else:
        # Systematic sampling gives each group its fraction, rounded up or down.
        positions = (2 * np.arange(test_pair_count) + 1) * len(in_test) // (2 * max(test_pair_count, 1))
        in_test[_shuffle_within_groups(pair_users, data.values, method, seed)[positions]] = True
    if method == "per-user":
        _keep_training_pair_per_user(pair_users, len(data.users), in_test)
    in_test = in_test[pair_by_row]
    return _build_split(data, ~in_test, in_test)


def make_folds[D: Interactions](
    data: D, k: int, method: str = "random", seed: int = 0
) -> Iterator[tuple[D, D]]:
    """Return `k` splits with disjoint test sets. With `time` or `last`, tests follow their training."""
    rows = _restore_repeats(data, method)
    has_repeats = rows is not data
    _validate_arguments(rows, method, seed)
    pair_users, pair_by_row = (
        (rows.user_indices, slice(None)) if method in _ORDERED_METHODS else _index_pairs(data)
    )
    if not 2 <= k <= len(pair_users):
        noun = data.row_noun if len(pair_users) == len(rows) else "pair"
        raise InvalidParameterError(
            "folds",
            f"{format_option('folds')} must lie between 2 and the number of {noun}s "
            f"({len(pair_users):,}), not {k}.",
        )
    if method == "time":
        cutoffs = _find_cutoffs(rows, [part / (k + 1) for part in range(1, k + 1)])
        if len(set(cutoffs)) < k:
            raise InvalidParameterError(
                "folds", f"{data.source.name} has too few distinct times for {k} folds. Use fewer."
            )
        ends = [*cutoffs[1:], None]
        return (_split_by_time(rows, cutoffs[fold], ends[fold], has_repeats) for fold in range(k))
    if method == "last":
        later_counts = count_later_baskets(rows)
        if later_counts.max() < k:
            raise InvalidParameterError(
                "folds", f"No user of {data.source.name} has a history long enough for {k} folds. Use fewer."
            )
        return (_split_by_basket(rows, later_counts, depth, has_repeats) for depth in reversed(range(k)))
    fold_by_pair = np.empty(len(pair_users), np.min_scalar_type(k))
    shuffled_pairs = _shuffle_within_groups(pair_users, data.values, method, seed)
    fold_by_pair[shuffled_pairs] = np.arange(len(pair_users), dtype=np.int32) % k
    fold_by_row = fold_by_pair[pair_by_row]
    if method == "capstone":
        return (_split_without_cold_start(data, fold_by_row == fold) for fold in range(k))
    return (_build_split(data, fold_by_row != fold, fold_by_row == fold) for fold in range(k))


def split_by_holdout[D: Interactions](data: D, holdout: D) -> tuple[D, D]:
    """Train on the rows whose pair is not in `holdout`, and test on `holdout`.

    If a log and its holdout have times, a pair may recur, so only the events from the holdout's first time
    for that pair onward are left out.
    """
    user_indices = data.users.encode(holdout.users.external_ids)[holdout.user_indices]
    item_indices = data.items.encode(holdout.items.external_ids)[holdout.item_indices]
    tags = data.tags
    sizes = len(data.users), len(data.items)
    is_known = (user_indices >= 0) & (item_indices >= 0)
    holdout_pairs = user_indices[is_known], item_indices[is_known]
    if tags is not None:
        tag_users = tags["user"].to_numpy()
        tag_items = tags["item"].to_numpy()
        # A tag with an unknown author may belong to a user who is only in the holdout.
        may_leak = (tag_users < 0) & np.isin(tag_items, item_indices[user_indices < 0])
        tags = tags.filter(~(contains_pairs(tag_users, tag_items, *holdout_pairs, *sizes) | may_leak))
    in_both = contains_pairs(data.user_indices, data.item_indices, *holdout_pairs, *sizes)
    if data.values is None and data.timestamps is not None and holdout.timestamps is not None:
        keys = compute_pair_keys(*holdout_pairs, *sizes)
        by_time = np.argsort(holdout.timestamps[is_known], kind="stable")
        distinct_keys, first_positions = np.unique(keys[by_time], return_index=True)
        rows, key_positions = data.find_pair_rows(distinct_keys)
        first_times = holdout.timestamps[is_known][by_time[first_positions]]
        in_both[rows] = data.timestamps[rows] >= first_times[key_positions]
    if in_both.all():
        raise InvalidParameterError(
            "holdout", f"The holdout holds every pair of {data.source.name}: none is left to train on."
        )
    if in_both.any():
        count = format_count(int(in_both.sum()), data.row_noun)
        warn(f"Left out of training: {count} that the holdout also has.")
    return _infer_training_scale(replace(data, tags=tags).select_rows(~in_both)), holdout


def _restore_repeats[D: Interactions](data: D, method: str) -> D:
    """An ordered split cuts the rows as they were read, and reduces repeated ratings afterwards."""
    if method in _ORDERED_METHODS and isinstance(data, Ratings):
        return cast(D, restore_superseded_rows(data))
    return data


def _validate_arguments(data: Interactions, method: str, seed: int) -> None:
    name = data.source.name
    if method not in SPLIT_METHODS:
        raise InvalidParameterError(
            "method", f"There is no split called {method!r}. Choose one of {', '.join(SPLIT_METHODS)}."
        )
    if method in ("stratified", "capstone") and data.feedback == "implicit":
        raise InvalidParameterError(
            "method",
            f"The {method} split needs ratings, and {name} is an event log. "
            "Use time, last, per-user or random.",
        )
    if method == "last" and not data.is_ordered:
        raise PalateError(
            f"{name} has no times or positions, so it has no last {data.row_noun}. Use per-user, or name the "
            f"column with {format_option('columns', 'time=NAME')} "
            f"or {format_option('columns', 'position=NAME')}."
        )
    validate_integer("seed", seed, 0, 2**63 - 1)
    if len(data) < 2:
        raise PalateError(f"{name} has {format_count(len(data), data.row_noun)}: too few to split.")


def _count_test_units(unit_count: int, test: float) -> int:
    return min(max(math.floor(unit_count * test + 1e-6), 1), unit_count - 1)


def _index_pairs(data: Interactions) -> tuple[IndexArray, Array | slice]:
    """Return the user of each distinct pair, and the pair of each row. Random splits draw whole pairs."""
    if isinstance(data, Ratings):
        return data.user_indices, slice(None)
    keys = compute_pair_keys(data.user_indices, data.item_indices, len(data.users), len(data.items))
    pair_by_row = (pl.Series(keys).rank("dense") - 1).to_numpy()
    pair_users = np.empty(int(pair_by_row.max()) + 1, np.int32)
    pair_users[pair_by_row] = data.user_indices
    return pair_users, pair_by_row


def _shuffle_within_groups(user_indices: IndexArray, values: Array | None, method: str, seed: int) -> Array:
    """Return pair indices sorted by the group that `method` defines, in random order within each group."""
    rows = np.arange(len(user_indices), dtype=np.int32)
    np.random.default_rng(seed).shuffle(rows)
    if method == "random":
        return rows
    if method == "per-user" or values is None:
        groups: Array = user_indices
    elif method == "stratified":
        groups = np.searchsorted(np.unique(values), values)
    else:
        groups = assign_quartile_groups(values)
    keys = groups[rows].astype(np.int64, copy=False)
    keys <<= 32
    keys |= np.arange(len(rows), dtype=np.int32)
    keys.sort()  # Sorting packed keys is several times as fast as an argsort.
    keys &= 0xFFFFFFFF
    return rows[keys]


def _keep_training_pair_per_user(user_indices: IndexArray, user_count: int, in_test: Array) -> None:
    """Update `in_test` so that every user keeps at least one training pair."""
    pairs = np.flatnonzero(in_test)
    is_fully_tested = count_indices(user_indices[pairs], user_count) == count_indices(
        user_indices, user_count
    )
    pairs = pairs[is_fully_tested[user_indices[pairs]]]
    _, first_positions = np.unique(user_indices[pairs], return_index=True)
    in_test[pairs[first_positions]] = False


def _make_time_error(data: Interactions, problem: str) -> PalateError:
    alternative = "random" if data.positions is None else "last"
    return PalateError(
        f"{data.source.name} has {problem}, so it cannot be split by time. "
        f"Use {alternative}, or name the column of times with {format_option('columns', 'time=NAME')}."
    )


def _find_cutoffs(data: Interactions, fractions: list[float]) -> list[Instant]:
    """Return the quantiles of the times at `fractions`, each lowered if no time is later."""
    keys = data.compute_time_keys()
    sorted_keys = np.empty(0, np.int64) if keys is None else np.sort(keys)
    sorted_keys = sorted_keys[np.searchsorted(sorted_keys, MISSING_TIMESTAMP, "right") :]
    if not len(sorted_keys):
        raise _make_time_error(data, "no times")
    if sorted_keys[0] == sorted_keys[-1]:
        raise _make_time_error(data, f"the same time on every {data.row_noun}")
    assert data.timestamps is not None
    max_row_count = int(np.searchsorted(sorted_keys, sorted_keys[-1]))
    cutoffs = []
    for fraction in fractions:
        row_count = min(max(round(len(sorted_keys) * fraction), 1), max_row_count)
        row = int(np.argmax(keys == sorted_keys[row_count - 1]))
        nanoseconds = 0 if data.nanoseconds is None else int(data.nanoseconds[row])
        cutoffs.append(Instant(int(data.timestamps[row]), nanoseconds))
    return cutoffs


def _is_after(timestamps: TimestampArray, nanoseconds: Array | None, instant: Instant) -> Array:
    is_after = timestamps > instant.seconds
    if nanoseconds is not None:
        is_after |= (timestamps == instant.seconds) & (nanoseconds > instant.nanoseconds)
    return is_after


def _get_seen_only_times(seen_only: pl.DataFrame) -> tuple[TimestampArray, Array]:
    timestamps = seen_only["time"].fill_null(MISSING_TIMESTAMP).to_numpy()
    return timestamps, seen_only["nanoseconds"].fill_null(0).to_numpy()


def _split_by_time[D: Interactions](
    data: D, cutoff: Instant, end: Instant | None, has_repeats: bool
) -> tuple[D, D]:
    """Train on the rows up to `cutoff`, and test on the later ones up to `end`."""
    if data.timestamps is None:
        raise _make_time_error(data, "no times")

    def assign_rows(timestamps: TimestampArray, nanoseconds: Array | None) -> tuple[Array, Array]:
        is_later = _is_after(timestamps, nanoseconds, cutoff)
        return ~is_later, is_later if end is None else is_later & ~_is_after(timestamps, nanoseconds, end)

    in_train, in_test = assign_rows(data.timestamps, data.nanoseconds)
    has_time = data.timestamps != MISSING_TIMESTAMP
    if not in_test.any() or not (in_train & has_time).any():
        first = data.timestamps.min(where=has_time, initial=data.timestamps.max())
        instants = np.array([first, data.timestamps.max(), cutoff.seconds], "datetime64[s]")
        raise InvalidParameterError(
            "cutoff",
            f"{data.source.name} runs from {instants[0]} to {instants[1]} UTC, "
            f"so the cut-off {instants[2]} leaves no {'training' if in_test.any() else 'test'} rows. "
            f"Choose a {format_option('cutoff')} between them.",
        )
    if end is None and not has_time.all():
        log_info(f"Kept in training: {format_count(int((~has_time).sum()), data.row_noun)} with no time.")
    if data.tags is not None:
        # Tags have whole seconds, so those in the second of the cut-off may be later than it.
        last_second = cutoff.seconds - (data.nanoseconds is not None)
        data = replace(data, tags=data.tags.filter(pl.col("time") <= last_second))
    seen_masks = None if data.seen_only is None else assign_rows(*_get_seen_only_times(data.seen_only))
    return _split_ordered_rows(data, in_train, in_test, seen_masks, has_repeats)


def _split_by_basket[D: Interactions](
    data: D, later_counts: Array, depth: int, has_repeats: bool
) -> tuple[D, D]:
    """Test on each user's basket that has `depth` later ones. A user's first basket is always training."""
    max_counts = np.zeros(len(data.users), later_counts.dtype)
    np.maximum.at(max_counts, data.user_indices, later_counts)
    in_train = (later_counts > depth) | (later_counts == max_counts[data.user_indices])
    in_test = (later_counts == depth) & ~in_train
    if not in_test.any():
        raise PalateError(
            f"No user of {data.source.name} has anything before their last {data.row_noun} or basket, "
            "so no test row is left. Use time or random."
        )
    untested_count = int(np.count_nonzero((max_counts <= depth) & (data.user_counts > 0)))
    if untested_count:
        log_info(
            f"Kept in training: {format_count(untested_count, 'user')} with too short a history to test."
        )
    if (keys := data.compute_time_keys()) is not None:
        first_test_key = keys.min(where=in_test & (keys != MISSING_TIMESTAMP), initial=keys.max())
        if later_count := int(np.count_nonzero(in_train & (keys > first_test_key))):
            log_info(
                f"{later_count:,} of {format_count(int(in_train.sum()), 'training row')} "
                f"{'is' if later_count == 1 else 'are'} later than the earliest test {data.row_noun}, "
                "so a model sees some of the future. A split by time does not leak it."
            )
    seen_masks = None
    if data.seen_only is not None:
        is_earlier = _find_earlier_seen_rows(data, data.seen_only, ~in_train)
        seen_masks = is_earlier, ~is_earlier & (depth == 0)
    return _split_ordered_rows(data, in_train, in_test, seen_masks, has_repeats)


def _find_earlier_seen_rows(data: Interactions, seen_only: pl.DataFrame, is_held_out: Array) -> Array:
    """Return a mask of the `seen_only` rows that certainly precede their user's held-out rows."""
    name, column = ("position", data.positions) if data.timestamps is None else ("time", data.timestamps)
    assert column is not None
    first_held_out = np.full(len(data.users), np.iinfo(np.int64).max)
    np.minimum.at(first_held_out, data.user_indices[is_held_out], column[is_held_out])
    order_values = seen_only[name].fill_null(MISSING_TIMESTAMP).to_numpy()
    return np.asarray(order_values < first_held_out[seen_only["user"].to_numpy()])


def _split_ordered_rows[D: Interactions](
    data: D, in_train: Array, in_test: Array, seen_masks: tuple[Array, Array] | None, has_repeats: bool
) -> tuple[D, D]:
    """With `has_repeats`, reduce repeated ratings within each part, and test no pair that training has."""
    if not has_repeats:
        return _build_split(data, in_train, in_test, seen_masks)
    train_pairs = data.user_indices[in_train], data.item_indices[in_train]
    is_train_pair = contains_pairs(
        data.user_indices, data.item_indices, *train_pairs, len(data.users), len(data.items)
    )
    if not (in_test & ~is_train_pair).any():
        raise PalateError(
            f"In {data.source.name}, every rating of the test period repeats a pair that training has. "
            "Use a longer test period, or random."
        )
    if repeat_count := int(np.count_nonzero(in_test & is_train_pair)):
        warn(
            f"Left out of the test: {format_count(repeat_count, 'later rating')} of a pair that training has."
        )
    mask = in_train | ~is_train_pair
    parts = _build_split(
        replace(data, **data.get_row_columns(mask)), in_train[mask], in_test[mask], seen_masks
    )
    train, test = (
        cast(D, drop_superseded_rows(part, find_duplicate_rows(part))) for part in cast(TrainTestSplit, parts)
    )
    return _infer_training_scale(train), test


def _split_without_cold_start[D: Interactions](ratings: D, is_drawn: Array) -> tuple[D, D]:
    """Test on the drawn rows, but append those with a cold-start user or item to the training set."""
    rows = np.flatnonzero(is_drawn)
    train_rows = np.flatnonzero(~is_drawn)
    is_known = np.ones(len(rows), bool)
    for indices, counts in (
        (ratings.user_indices, ratings.user_counts),
        (ratings.item_indices, ratings.item_counts),
    ):
        has_training_row = counts > np.bincount(indices[rows], minlength=len(counts))
        is_known &= has_training_row[indices[rows]]
    if not is_known.all():
        train_rows = np.concatenate([train_rows, rows[~is_known]])
    return _build_split(ratings, train_rows, rows[is_known])


def _build_split[D: Interactions](
    data: D, train_rows: Array, test_rows: Array, seen_masks: tuple[Array, Array] | None = None
) -> tuple[D, D]:
    """`seen_masks` assign the `seen_only` rows. Without them, training has those that are on no test pair."""
    train_seen_only = data.seen_only
    test_seen_only = None
    if data.seen_only is not None and seen_masks is not None:
        train_seen_only = data.seen_only.filter(seen_masks[0])
        test_seen_only = data.seen_only.filter(seen_masks[1])
    tasks = [
        (replace(data, seen_only=train_seen_only), train_rows),
        (replace(data, tags=None, seen_only=test_seen_only), test_rows),
    ]
    with open_thread_pool() as pool:
        train, test = pool.map(
            lambda task: task[0].select_rows(task[1], keep_seen_only=seen_masks is not None), tasks
        )
    if not len(test):
        raise PalateError(
            f"{data.source.name} has too few {data.row_noun}s per user or item for this split: "
            "no test row is left. Use random."
        )
    return _infer_training_scale(train), test


def _infer_training_scale[D: Interactions](train: D) -> D:
    """Recompute an inferred scale from `train`, so that its bounds do not leak from test rows."""
    if not isinstance(train, Ratings) or train.source.is_scale_provided:
        return train
    return cast(D, replace(train, scale=Scale.from_ratings(train.values)))
