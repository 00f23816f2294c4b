"""The two-stage ranker through the public API: what it learns, and what must not affect it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate

DAY = 86_400


@cache
def get_split(kind):
    events = palate.simulate_events(users=600, items=400, events=20_000)
    if kind == "time":
        return palate.split(events, "time")
    frame = events.to_frame().sort("time", maintain_order=True)
    frame = frame.select("user", "item").unique(maintain_order=True)
    if kind == "position":
        return palate.split(frame.with_row_index("position"), "last")
    return palate.split(frame, "per-user", test=0.2)


@cache
def get_model(kind, name="hybrid"):
    return palate.fit(get_split(kind)[0], name)


def compute_ndcg(model, test):
    return palate.evaluate(model, test, ranking=True).ranking.filter(ranking="model")["ndcg"].item()


each_kind = pytest.mark.parametrize("kind", ["time", "position", "unordered"])


@each_kind
def test_ranker_is_not_worse_than_any_baseline(kind):
    test = get_split(kind)[1]
    names = "trending", "repeat", "item-knn", "ease"
    best_baseline = max(compute_ndcg(get_model(kind, name), test) for name in names)
    assert compute_ndcg(get_model(kind), test) > 0.95 * best_baseline


def test_ranker_learns_direction_of_sequences():
    starts = np.random.default_rng(0).integers(0, 400, 1000)
    rows = [
        (user, (start + step) % 400, step) for user, start in enumerate(starts.tolist()) for step in range(6)
    ]
    model = palate.fit(pl.DataFrame(rows, ["user", "item", "position"], orient="row"))
    assert model.recommend(history=[10, 11, 12])["item"][0] == 13
    assert model.recommend(history=[200, 201, 10, 11])["item"][0] == 12


@each_kind
def test_model_file_is_identical_at_any_thread_count(kind, tmp_path):
    for threads in 1, 3:
        palate.fit(get_split(kind)[0], effort="quick", threads=threads, out=tmp_path / f"{threads}.palate")
    assert (tmp_path / "1.palate").read_bytes() == (tmp_path / "3.palate").read_bytes()


@each_kind
def test_renaming_ids_changes_no_list(kind):
    frame = get_split(kind)[0].to_frame()
    renamed = frame.with_columns(user=10**6 - pl.col("user"), item=10**6 - pl.col("item"))
    lists, renamed_lists = (palate.fit(data, effort="quick").recommend_all() for data in (frame, renamed))
    assert (10**6 - renamed_lists["item"]).to_list() == lists["item"].to_list()


def test_rows_after_cutoff_do_not_affect_model():
    frame = palate.simulate_events(users=300, items=200, events=8000).to_frame()
    cutoff = int(frame["time"].quantile(0.9))
    is_later = pl.col("time") > cutoff
    shuffled = pl.concat(
        [frame.filter(~is_later), frame.filter(is_later).with_columns(pl.col("item").shuffle(0))]
    )
    models = [
        palate.fit(palate.split(data, "time", cutoff=cutoff)[0], effort="quick") for data in (frame, shuffled)
    ]
    assert_frame_equal(models[0].recommend_all(), models[1].recommend_all())


@each_kind
def test_filter_fills_list_and_changes_no_score(kind):
    model = get_model(kind)
    user = model.ratings.users.external_ids[0]
    all_items = model.recommend(user, n=10_000)
    filtered = model.recommend(user, only=all_items["item"].tail(15).to_list())
    assert_frame_equal(
        filtered.select("item", "score"), all_items.tail(15).head(10).select("item", "score"), rel_tol=1e-3
    )


def make_unrelated_items(count):
    return pl.DataFrame({"item": np.arange(50_000, 50_000 + count), "title": "Unrelated"})


@each_kind
def test_catalogue_items_without_events_change_no_score(kind):
    model = get_model(kind)
    extended = model.update(items=make_unrelated_items(2000))
    assert_frame_equal(
        extended.recommend_all()["user", "item", "score"],
        model.recommend_all()["user", "item", "score"],
        check_exact=True,
    )

    batch = model.ratings.to_frame().tail(20).with_columns(user=10**6)
    lists, expected = (each.update(batch).recommend_all() for each in (extended, model))
    pairs = lists.join(expected, ["user", "item"])
    assert len(pairs) > 0.99 * len(expected)
    assert pairs["score"].to_numpy() == pytest.approx(pairs["score_right"].to_numpy(), rel=0.02)


def test_scores_are_identical_in_any_thread():
    model = get_model("time")
    users = model.ratings.users.external_ids[:5]

    def compute_scores():
        frames = [model.audience(5, n=100), *(model.recommend(user, n=300) for user in users)]
        return [frame["score"].to_list() for frame in frames]

    with ThreadPoolExecutor(1) as executor:
        assert compute_scores() == executor.submit(compute_scores).result()


def test_model_file_is_identical_if_fitted_in_another_thread(tmp_path):
    train = get_split("unordered")[0]
    get_model("unordered").save(tmp_path / "main.palate")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(palate.fit, train, out=tmp_path / "other.palate").result()
    assert (tmp_path / "main.palate").read_bytes() == (tmp_path / "other.palate").read_bytes()


@each_kind
def test_network_scores_are_probabilities(kind):
    assert get_model(kind).recommend_all()["score"].is_between(0, 1).all()


def test_lists_without_network_are_not_worse_than_item_item_model():
    hit_counts = {None: 0, "watch": 0}
    for seed in range(4):
        train, test = palate.split(
            palate.simulate_events(users=25, items=150, events=1500, seed=seed), "time"
        )
        model = palate.fit(train)
        assert model.components["ranker"].network is None
        for by in hit_counts:
            lists = model.recommend_all(by=by)
            assert lists["score"].is_between(0, 3).all()
            hit_counts[by] += len(lists.join(test.to_frame(), ["user", "item"], "semi"))
    assert hit_counts[None] >= hit_counts["watch"] > 0


def test_update_moves_trend_and_history_at_once():
    model = get_model("time")
    frame = model.ratings.to_frame()
    users = frame["user"].unique(maintain_order=True)
    batch = pl.DataFrame({"user": users[:300], "item": 99_999, "time": frame["time"].max() + DAY})
    batch = batch.with_columns(event=pl.lit(frame["event"][0]))
    updated = model.update(batch)
    assert updated.recommend("nobody")["item"][0] == 99_999
    assert 99_999 in updated.recommend(users[-1], n=50, repeats=False)["item"]
    assert 99_999 not in updated.recommend(users[0], repeats=False)["item"]


@each_kind
def test_small_update_of_large_log_adds_edges_of_new_item(kind, monkeypatch, tmp_path):
    monkeypatch.setattr("palate.models.reranker.training._ALWAYS_REFIT_EVENT_COUNT", 0)
    model = get_model(kind)
    frame = model.ratings.to_frame()
    item = frame["item"].value_counts().sort("count", "item")["item"][0]
    rows = pl.DataFrame({"user": np.repeat(np.arange(90_000, 90_040), 2), "item": [item, 99_999] * 40})
    if kind == "time":
        rows = rows.with_columns(time=frame["time"].max() + pl.int_range(80), event=pl.lit(frame["event"][0]))
    if kind == "position":
        rows = rows.with_row_index("position")
    model.update(rows, out=tmp_path / "updated.palate")
    assert 99_999 in palate.load(tmp_path / "updated.palate").recommend(history=[item], n=3)["item"]


def test_single_list_does_not_import_numba(tmp_path):
    for kind in "time", "position", "unordered":
        get_model(kind).save(tmp_path / f"{kind}.palate")
    script = """
import pathlib, sys, palate
for path in pathlib.Path().glob("*.palate"):
    model = palate.load(path)
    assert len(model.recommend(model.ratings.users.external_ids[0], why=True)) == 10
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
