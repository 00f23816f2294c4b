"""Splits, folds and synthetic ratings."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import palate
from palate import PalateError
from palate.data.capstone_split import create_r_generator, draw_capstone_test_mask
from palate.data.splitting import SPLIT_METHODS, make_folds, split_by_holdout

RATINGS = palate.simulate(users=60, items=40, ratings=1000)


def get_sorted_rows(*parts):
    return sorted(row for part in parts for row in part.to_frame().rows())


@pytest.mark.parametrize("method", SPLIT_METHODS)
@settings(max_examples=15)
@given(row_count=st.integers(150, 400), seed=st.integers(0, 99), test=st.floats(0.05, 0.6))
def test_split_partitions_rows(method, row_count, seed, test):
    ratings = palate.simulate(20, 30, row_count, seed)
    train, test_ratings = palate.split(ratings, method, test, seed)
    assert (
        get_sorted_rows(train, test_ratings) == get_sorted_rows(ratings) and len(train) and len(test_ratings)
    )
    assert get_sorted_rows(palate.split(ratings, method, test, seed)[1]) == get_sorted_rows(test_ratings)


@pytest.mark.parametrize("method", SPLIT_METHODS)
def test_split_is_invariant_to_renaming_ids(method):
    frame = RATINGS.to_frame()
    names = {"user": pl.format("u{}", 1000 - pl.col("user")), "item": pl.col("item") * -(10**12)}
    for original, renamed in zip(
        palate.split(frame, method), palate.split(frame.with_columns(**names), method), strict=True
    ):
        assert original.to_frame().with_columns(**names).equals(renamed.to_frame())
        assert np.array_equal(original.user_indices, renamed.user_indices) and np.array_equal(
            original.item_indices, renamed.item_indices
        )


def test_split_methods_satisfy_their_invariants():
    assert get_sorted_rows(palate.split(RATINGS, seed=1)[1]) != get_sorted_rows(
        palate.split(RATINGS, seed=2)[1]
    )
    for method, group in (("stratified", "rating"), ("per-user", "user")):
        test = palate.split(RATINGS, method, 0.2)[1].to_frame()
        for value, count in RATINGS.to_frame()[group].value_counts().rows():
            assert abs((test[group] == value).sum() - 0.2 * count) < 1
    assert len(palate.split(RATINGS, "per-user", 0.9)[0].users) == 60
    train, test = palate.split(RATINGS, "time", 0.2)
    assert train.timestamps.max() < test.timestamps.min() and len(test) == 200
    train, test = (part.to_frame() for part in palate.split(RATINGS, "capstone", 0.7))
    assert set(test["user"]) <= set(train["user"]) and set(test["item"]) <= set(train["item"])


def test_generator_matches_r():
    assert create_r_generator(1).random_raw(3) / 2**32 == pytest.approx([0.2655087, 0.3721239, 0.5728534])


@pytest.mark.parametrize("test_fraction", [0.1, 0.5, 0.95])
def test_capstone_mask_matches_reference_implementation(test_fraction):
    rating, generator, drawn = RATINGS.values, create_r_generator(1), []
    breaks = np.unique(np.quantile(rating, [0, 0.25, 0.5, 0.75, 1]))
    group = np.maximum(np.searchsorted(breaks, rating), 1)
    for number in np.unique(group):
        remaining_rows = list(np.flatnonzero(group == number))
        for _ in range(math.ceil(len(remaining_rows) * test_fraction)):
            position = int(len(remaining_rows) * generator.random_raw() / 2**32)
            drawn.append(remaining_rows[position])
            remaining_rows[position] = remaining_rows[-1]
            remaining_rows.pop()
    assert np.flatnonzero(draw_capstone_test_mask(rating, test_fraction)).tolist() == sorted(drawn)


@pytest.mark.parametrize("method", ["random", "stratified", "per-user"])
def test_folds_test_each_row_once(method):
    parts = list(make_folds(RATINGS, 4, method))
    assert get_sorted_rows(*(test for _, test in parts)) == get_sorted_rows(RATINGS)
    assert all(get_sorted_rows(*part) == get_sorted_rows(RATINGS) and len(part[1]) == 250 for part in parts)


def test_time_folds_use_expanding_window():
    parts = list(make_folds(RATINGS, 3, "time"))
    assert [(len(train), len(test)) for train, test in parts] == [(250, 250), (500, 250), (750, 250)]
    assert all(train.timestamps.max() < test.timestamps.min() for train, test in parts)


@pytest.mark.parametrize("method", SPLIT_METHODS)
def test_split_keeps_only_tags_of_training_pairs(method):
    tags = pl.DataFrame(
        {
            "user": RATINGS.user_indices,
            "item": RATINGS.item_indices,
            "tag": "good",
            "time": RATINGS.timestamps,
        }
    )
    train, test = palate.split(replace(RATINGS, tags=tags), method)
    assert sorted(train.tags["user", "item"].rows()) == sorted(
        zip(train.user_indices, train.item_indices, strict=True)
    )
    assert test.tags is None


def test_time_split_drops_tags_after_cutoff():
    tags = pl.DataFrame(
        {"user": np.int32([-1] * 3), "item": np.int32([0] * 3), "tag": list("abc"), "time": [0, 2**40, None]}
    )
    assert palate.split(replace(RATINGS, tags=tags), "time")[0].tags["tag"].to_list() == ["a"]


def test_holdout_pairs_tags_and_scale_do_not_leak_into_training(tmp_path):
    (tmp_path / "ratings.csv").write_text("a,x,4\na,y,9\nb,y,2\n")
    (tmp_path / "tags.csv").write_text("user,item,tag\na,y,held\nb,y,kept\nnew,x,held\n")
    train, _ = split_by_holdout(palate.read(tmp_path), palate.read([("a", "y", 9), ("new", "x", 1)]))
    assert get_sorted_rows(train) == [("a", "x", 4), ("b", "y", 2)] and str(train.scale) == "2 to 4"
    assert train.tags["tag"].to_list() == ["kept"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "half"}, "no split called"),
        ({"method": "time"}, "no times"),
        ({"test": 10}, "between 0 and 1"),
        ({"test": "0.1"}, "between 0 and 1"),
        ({"seed": -1}, "seed"),
        ({"method": "per-user"}, "no test row is left"),
    ],
)
def test_split_rejects_invalid_arguments(options, message):
    with pytest.raises(PalateError, match=message):
        palate.split([("a", "x", 1), ("b", "y", 2)], **options)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 4, 20), (50, 2000, 50), (300, 500, 70_000)])
def test_simulate_returns_requested_shape(shape):
    ratings = palate.simulate(*shape)
    frame = ratings.to_frame()
    assert (frame["user"].n_unique(), len(ratings.catalogue), frame["user", "item"].n_unique()) == shape
    assert frame.equals(palate.simulate(*shape).to_frame()) and "simulated" in ratings.describe()
    assert set(frame["rating"] * 2) <= set(range(1, 11))


def test_simulate_adds_item_effects_only_with_structure():
    def compute_item_mean_std(structure):
        frame = palate.simulate(300, 50, 10_000, structure=structure).to_frame()
        return frame.group_by("item").agg(pl.mean("rating"))["rating"].std()

    assert compute_item_mean_std(False) < 0.1 < 0.3 < compute_item_mean_std(True)
    with pytest.raises(PalateError, match="Cannot simulate"):
        palate.simulate(2, 2, 5)
