"""Splitting a log, merging a batch into it, and deleting users from it."""

import logging

import polars as pl
import pytest

import palate
from palate.data.merge import delete_users, merge_interactions
from palate.data.splitting import make_folds
from palate.ingest.reader import read_batch

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")


def read_log(users, items, **columns):
    return palate.read({"user": list(users), "item": list(items), **columns})


def get_pairs(data):
    return [f"{user}{item}" for user, item in data.to_frame().select("user", "item").rows()]


def test_tied_times_keep_file_order():
    assert get_pairs(
        palate.split(read_log("aaaa", [30, 10, 50, 20], time=[100, 200, 200, 200]), "last")[1]
    ) == ["a20"]


def test_last_reports_the_leak_and_cutoff_has_none(caplog):
    log = read_log("aabbbcc", "xyxyzyz", time=[1, 2, 3, 4, 5, 6, 7])
    with caplog.at_level(logging.INFO, "palate"):
        assert get_pairs(palate.split(log, "last")[1]) == ["ay", "bz", "cz"]
    assert "3 of 4 training rows are later" in caplog.text
    assert [len(part) for part in palate.split(log, "time", cutoff=5)] == [5, 2]
    with pytest.raises(palate.InvalidParameterError, match="no test rows"):
        palate.split(log, "time", cutoff="2020-01-01")


@pytest.mark.parametrize(
    "columns", [{"position": [1, 2, 2, 1]}, {"time": [1, 2, 3, 4], "session": [1, 2, 2, 2]}]
)
def test_last_tests_a_whole_basket_and_keeps_single_baskets_in_training(columns):
    train, test = palate.split(read_log("aaab", "xyxz", **columns), "last")
    assert (get_pairs(train), get_pairs(test)) == (["ax", "bz"], ["ay", "ax"])


def test_last_cuts_ratings_before_reducing_repeats():
    ratings = read_log("aaabb", "xyxxy", rating=[1, 2, 5, 3, 4], time=[1, 2, 3, 1, 2])
    train, test = palate.split(ratings, "last")
    assert (train.values.tolist(), get_pairs(test)) == ([1, 2, 3], ["by"])


def test_later_returns_do_not_reach_training():
    train, _ = palate.split(read_log("aaaa", "xyzw", time=[1, 2, 3, 4], weight=[1, -1, 1, -1]), "last")
    assert train.items.decode(train.seen_only_matrix.indices).to_list() == ["y"]


@pytest.mark.parametrize("method", ["random", "per-user"])
def test_random_splits_never_share_a_pair(method):
    log = palate.simulate_events(10, 20, 300)
    for parts in (palate.split(log, method), *make_folds(log, 2, method)):
        train_pairs, test_pairs = (set(part.to_frame().select("user", "item").rows()) for part in parts)
        assert train_pairs.isdisjoint(test_pairs)
        assert sum(map(len, parts)) == 300


def test_last_folds_test_successive_events():
    folds = make_folds(read_log("aaa", "xyz", position=[1, 2, 3]), 2, "last")
    assert [tuple(map(get_pairs, fold)) for fold in folds] == [(["ax"], ["ay"]), (["ax", "ay"], ["az"])]


@pytest.mark.parametrize(
    ("old_columns", "batch_columns"),
    [
        ({}, {}),
        ({"time": [1, 2]}, {"time": [3, 3, 4]}),
        ({"position": [1, 2]}, {"position": [3, 3, 4]}),
        ({"position": [1, 2]}, {"position": [1, 1, 2]}),
        ({"position": [1, 2]}, {}),
        ({"session": [1, 2], "event": ["view", "view"]}, {"session": ["2", "2", "s"], "event": ["buy"] * 3}),
    ],
)
def test_same_batch_twice_changes_nothing_and_true_repeats_count(old_columns, batch_columns):
    old = read_log("aa", "xy", **old_columns)
    batch = read_batch({"user": ["a"] * 3, "item": list("zzw"), **batch_columns}, old)
    merged = merge_interactions(old, batch).ratings
    assert merged.items.decode(merged.get_user_events(0).item_indices).to_list() == list("xyzzw")
    assert merge_interactions(merged, batch).ratings.to_frame().equals(merged.to_frame())
    if "session" in old_columns:
        assert merged.session_indices.tolist() == [0, 1, 1, 1, 2]


def test_catalogue_alone_is_a_change():
    old = read_log("aa", "xy", price=[1, 2])
    change = merge_interactions(old, read_batch(None, old, items={"item": ["y", "z"], "Price": [2.5, 3.0]}))
    assert change.ratings.catalogue.to_dict(as_series=False) == {"price": [1, 2.5, 3]}
    assert (change.added_count, change.previous_item_indices.tolist()) == (0, [0, 1, -1])


def test_deleting_a_user_removes_sessions_and_seen_rows():
    old = read_log("aab", "xyx", session=["s1", "s1", "s2"], weight=[1, -1, 1])
    remaining = delete_users(old, pl.Series(["a"])).ratings
    assert remaining.to_frame().rows() == [("b", "x", "s2", 1)]
    assert (remaining.session_ids.to_list(), remaining.seen_only) == (["s2"], None)
