"""Batch top-N selection and ranking metrics."""

from dataclasses import replace
from functools import cache
from math import log2

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate
from palate.models.factorization.calibration import Calibration
from palate.models.hybrid import relevance_weighted
from palate.models.item_item import ease, training
from palate.ranking import top_n


@pytest.fixture(scope="module")
def models():
    """`bayes` has 64 head items, item pairs and a tail. `calibrated` has no factor matrices."""
    train = palate.simulate(users=120, items=400, ratings=6000)

    @cache
    def model(name):
        if name == "calibrated":
            uncalibrated = model("bayes").predictor
            calibration = Calibration.create_identity(
                train, uncalibrated.rating_mean, uncalibrated.rating_std
            )
            calibration = replace(calibration, weights=np.full_like(calibration.weights, 0.05))
            return replace_component(
                model("bayes"), "predictor", replace(uncalibrated, calibration=calibration)
            )
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(training.MAX_HEAD_SIZE_BY_EFFORT, "default", 64)
            patch.setattr(ease, "_MIN_PAIR_USER_COUNT", 10)
            return palate.fit(train, name, rank=6, sweeps=12)

    return model


@pytest.fixture(autouse=True)
def force_batch_paths(monkeypatch):
    monkeypatch.setattr(relevance_weighted, "_MIN_KERNEL_USER_COUNT", 0)
    monkeypatch.setattr(top_n, "_OUTPUT_ROWS_PER_BLOCK", 400)
    monkeypatch.setattr(relevance_weighted, "_EXTRA_UNWEIGHTED_CANDIDATE_COUNT", 15)


def replace_component(model, name, component):
    return replace(model, components=model.components | {name: component})


def recommend_individually(model, **options):
    return pl.concat(model.recommend(user, **options) for user in model.ratings.users.external_ids)


@pytest.mark.parametrize("name", ["random", "mean", "regularised", "mf", "bayes", "calibrated"])
@pytest.mark.parametrize("order", [{}, {"by": "rating"}, {"worst": True}], ids=["watch", "rating", "worst"])
def test_all_lists_equal_single_lists(name, order, models):
    assert_frame_equal(models(name).recommend_all(**order), recommend_individually(models(name), **order))


@pytest.mark.parametrize("name", ["regularised", "mf", "bayes", "calibrated"])
def test_all_lists_obey_filters_and_may_be_short(name, models):
    model = models(name)
    seen = model.recommend_all(n=2)["user", "item"][::3]
    for options in (
        {"n": 3, "seen": seen.rows(), "genre": ["Drama", "Comedy"]},
        {"n": 1, "seen": seen["item"].to_list()},
        {"n": 6, "only": model.ratings.items.external_ids[:5].to_list()},
        {"n": 450},
    ):
        assert_frame_equal(model.recommend_all(**options), recommend_individually(model, **options))


def test_long_history_does_not_overflow_int16_sums():
    rows = [(0, item, 4.0) for item in range(300)] + [(1, item, 3.0) for item in range(1, 320)]
    stars = np.random.default_rng(0).uniform(1, 5, (9, 320)).round(1)  # twin items would tie
    rows += [(user, item, stars[user, item]) for user in range(2, 9) for item in range(user, 320, 2)]
    model = palate.fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), rank=2, sweeps=6)
    full = replace(model.item_item.ease, weights=np.full_like(model.item_item.ease.weights, 127))
    model = replace_component(model, "watch", replace(model.item_item, ease=full))
    assert_frame_equal(model.recommend_all(), recommend_individually(model))
    assert model.item_item.compute_scores(np.arange(300, dtype=np.int32)).min() > 2


def test_lists_stream_in_blocks_to_files_at_any_thread_count(models, tmp_path):
    model = models("bayes")
    blocks = list(model.iter_recommendations(threads=1))
    assert len(blocks) > 2 and max(map(len, blocks)) <= 400
    model.recommend_all(out=tmp_path / "lists.parquet", threads=3)
    model.recommend_all(out=tmp_path / "lists.csv")
    assert pl.read_parquet(tmp_path / "lists.parquet").equals(pl.concat(blocks))
    assert pl.read_csv(tmp_path / "lists.csv")["user", "item"].equals(pl.concat(blocks)["user", "item"])


def compute_reference_metrics(train, test, lists, n):
    """Ratings are in half stars, so a dislike is 2.5 or less."""
    liked = sorted(train["rating"])[len(train) // 2]
    rows, listed, tested = [], set(), []
    for (user,), own in test.filter(pl.col("user").is_in(train["user"].implode())).group_by("user"):
        ratings = dict(own["item", "rating"].rows())
        if likes := {item for item, rating in ratings.items() if rating >= liked}:
            items = lists(user)
            ranks = [rank for rank, item in enumerate(items) if item in likes]
            gain, ideal = (
                sum(1 / log2(rank + 2) for rank in at) for at in (ranks, range(min(n, len(likes))))
            )
            rows.append((gain / ideal, len(ranks) / len(likes), len(ranks) / n))
            listed |= set(items)
            tested += [ratings[item] <= 2.5 for item in items if item in ratings]
    return [*np.mean(rows, axis=0), len(listed), np.mean(tested), len(rows)]


@pytest.mark.parametrize(("name", "n"), [("regularised", 10), ("bayes", 10), ("bayes", 3)])
def test_ranking_metrics_equal_reference_implementation(name, n, get_fitted_model, train_test_split):
    model, train = get_fitted_model(name), train_test_split[0].to_frame()
    unknown_ids = pl.DataFrame({"user": [3, 9001], "item": [9001, 1], "rating": [5.0, 5.0]})
    test = pl.concat([train_test_split[1].to_frame().drop("time"), unknown_ids], how="vertical_relaxed")
    popular = model.ratings.items.external_ids.gather(np.argsort(-model.ratings.item_counts, kind="stable"))
    lists = {
        "model": lambda user: model.recommend(user, n=n)["item"].to_list(),
        "popularity": lambda user: popular.filter(~popular.is_in(train.filter(user=user)["item"].implode()))[
            :n
        ],
    }
    measured = palate.evaluate(model, test, ranking=True, n=n).ranking
    measured = measured.select("ranking", "ndcg", "recall", "precision", "coverage", "disliked", "users")
    assert measured["ranking"].to_list() == list(lists)
    for which, *row in measured.with_columns(pl.col("coverage") * len(popular)).rows():
        assert row == pytest.approx(compute_reference_metrics(train, test, lists[which], n))


def test_lists_beat_popularity_and_predicted_rating(get_fitted_model, train_test_split):
    model = get_fitted_model("bayes")
    actual, popular = palate.evaluate(model, train_test_split[1], ranking=True).ranking.rows(named=True)
    by_rating = palate.evaluate(
        replace(model, components={"predictor": model.predictor}), train_test_split[1], ranking=True
    ).ranking["ndcg"][0]
    assert actual["ndcg"] > 1.1 * max(popular["ndcg"], by_rating) and actual["disliked"] < popular["disliked"]


def test_ranking_evaluation_raises_without_relevant_items(get_fitted_model, train_test_split):
    with pytest.raises(palate.PalateError, match="lists cannot be evaluated"):
        palate.evaluate(
            get_fitted_model("bayes"),
            train_test_split[1].to_frame().filter(pl.col("rating") < 2),
            ranking=True,
        )
