"""The contract of every model that ranks, on ratings and on events."""

import pickle
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate
from palate.models.registry import MODEL_NAMES, RANKING_MODEL_NAMES

FAST_FIT_OPTIONS = {"rank": 4, "sweeps": 8}
CASES = [("explicit", name) for name in MODEL_NAMES] + [("implicit", name) for name in RANKING_MODEL_NAMES]

pytestmark = [
    pytest.mark.parametrize(("feedback", "name"), CASES),
    pytest.mark.filterwarnings("ignore::palate.DataWarning"),
]


@cache
def make_rows(feedback):
    """User 1 knows the item 7 from a row that is not positive, and has no other row for it."""
    if feedback == "explicit":
        rows = palate.simulate(users=50, items=40, ratings=600).to_frame()
        seen_only = {"rating": None}
    else:
        rows = palate.simulate_events(users=50, items=40, events=900).to_frame().with_columns(weight=1)
        seen_only = {"weight": -1}
    rows = rows.filter((pl.col("user") != 1) | (pl.col("item") != 7))
    seen_only_row = rows.filter(user=1).head(1).with_columns(item=7, **seen_only)
    return pl.concat([rows, seen_only_row], how="vertical_relaxed")


@cache
def fit_model(feedback, name):
    return palate.fit(make_rows(feedback), name, **FAST_FIT_OPTIONS)


def make_batch(feedback, user):
    rows = make_rows(feedback).filter(user=2).head(4)
    return rows.with_columns(user=pl.lit(user), time=pl.col("time") + 1000)


def test_save_and_pickle_preserve_lists(feedback, name, tmp_path):
    model = fit_model(feedback, name)
    model.save(tmp_path / "a")
    for copy in (palate.load(tmp_path / "a"), pickle.loads(pickle.dumps(model))):
        assert copy.details == model.details
        assert_frame_equal(copy.recommend_all(5), model.recommend_all(5))
        assert_frame_equal(
            copy.recommend(3, history=[1, 2], why=True), model.recommend(3, history=[1, 2], why=True)
        )
        assert_frame_equal(copy.similar(2), model.similar(2))
        copy.save(tmp_path / "b")
        assert (tmp_path / "b").read_bytes() == (tmp_path / "a").read_bytes()


def test_renaming_ids_changes_no_list(feedback, name):
    def rename_ids(frame):
        return frame.with_columns(
            user=pl.format("u{}", 999 - pl.col("user")), item=pl.format("i{}", 999 - pl.col("item"))
        )

    renamed_model = palate.fit(rename_ids(make_rows(feedback)), name, **FAST_FIT_OPTIONS)
    assert_frame_equal(renamed_model.recommend_all(5), rename_ids(fit_model(feedback, name).recommend_all(5)))


def test_unknown_user_gets_the_trending_list(feedback, name):
    model = fit_model(feedback, name)
    expected = model.recommend(trending=True).drop("user")
    assert len(expected) == 10
    assert ("prediction" in expected) == ("sd" in expected) == (model.capabilities.predictor is not None)
    for keywords in ({"user": "nobody"}, {"history": []}, {"history": ["no such item"]}):
        assert_frame_equal(model.recommend(**keywords).drop("user"), expected)


def test_filters_fill_n(feedback, name):
    model = fit_model(feedback, name)
    items = model.recommend(3, n=100, repeats=False)["item"].to_list()
    assert not set(items) & set(make_rows(feedback).filter(user=3)["item"])
    assert model.recommend(3, n=4, repeats=False, exclude=items[:3])["item"].to_list() == items[3:7]
    assert model.recommend(3, n=4, repeats=False, only=items[-5:])["item"].to_list() == items[-5:-1]


@pytest.mark.parametrize("repeats", [False, True])
def test_batch_equals_single_and_omits_seen_only_pairs(feedback, name, repeats):
    model = fit_model(feedback, name)
    for n in (3, 100):
        lists = model.recommend_all(n, repeats=repeats, seen=[(1, 8), (2, 9)])
        for user in (1, 2, 30):
            single = model.recommend(user, n=n, repeats=repeats, seen=[(1, 8), (2, 9)])
            assert_frame_equal(lists.filter(user=user), single, abs_tol=1e-5)
    own_items = set(make_rows(feedback).filter(user=1)["item"])
    assert set(lists.filter(user=1)["item"]) & own_items == (own_items - {7, 8} if repeats else set())


def test_history_is_excluded_and_explained(feedback, name):
    model = fit_model(feedback, name)
    assert not {1, 2} & set(model.recommend(3, history=[1, 2, 1], n=100, repeats=False)["item"])
    effects = model.explain(5, user=3, history=[1, 2])["effect"].to_numpy()
    assert effects[:-1].sum() == pytest.approx(effects[-1], abs=1e-3)
    assert np.isfinite(effects).all()


def test_update_is_idempotent(feedback, name, tmp_path):
    batch = make_batch(feedback, 9001)
    updated = fit_model(feedback, name).update(batch, out=tmp_path / "once")
    assert updated.details["updates"] == 1
    assert not set(batch["item"]) & set(updated.recommend(9001, n=100, repeats=False)["item"])
    palate.load(tmp_path / "once").update(batch, out=tmp_path / "twice")
    assert (tmp_path / "twice").read_bytes() == (tmp_path / "once").read_bytes()


def test_forget_leaves_no_byte(feedback, name, tmp_path):
    rows = pl.concat([make_batch(feedback, "secret"), make_rows(feedback)], how="vertical_relaxed")
    if feedback == "implicit":
        is_secret = pl.col("user") == "secret"
        rows = rows.with_columns(session=pl.when(is_secret).then(pl.lit("secret-visit")).otherwise("session"))
    palate.fit(rows, name, out=tmp_path / "model", **FAST_FIT_OPTIONS)
    assert b"secret" in (tmp_path / "model").read_bytes()
    palate.load(tmp_path / "model").update(forget=["secret"], out=tmp_path / "model")
    assert b"secret" not in (tmp_path / "model").read_bytes()
    model = palate.load(tmp_path / "model")
    assert len(model.ratings) == len(make_rows(feedback)) - 1
    assert 7 not in model.recommend(1, n=100)["item"]
