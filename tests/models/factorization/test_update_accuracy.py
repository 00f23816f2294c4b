"""Sequences of updates stay within a fixed RMSE of a full fit to the same ratings."""

import numpy as np
import polars as pl
import pytest

import palate

RMSE_TOLERANCE = 0.02
FIT_OPTIONS = {"rank": 8, "sweeps": 40, "lists": False}


def invert_ratings(frame, scale):
    return frame.with_columns(rating=scale.low + scale.high - pl.col("rating"))


def assert_near_refit(model, test_ratings):
    refit = palate.fit(model.ratings, model.name, **FIT_OPTIONS)
    expected = palate.evaluate(refit, test_ratings).rmse
    assert palate.evaluate(model, test_ratings).rmse == pytest.approx(expected, abs=RMSE_TOLERANCE)


@pytest.mark.parametrize("name", ["mf", "bayes"])
def test_repeated_corrections_stay_near_a_refit(name, train_test_split):
    train, test = train_test_split
    rng = np.random.default_rng(0)
    model = palate.fit(train, name, **FIT_OPTIONS)
    for seed in range(20):
        batch = model.ratings.to_frame().sample(100, seed=seed)
        ratings = batch["rating"] + rng.choice([-2, -1, 1, 2], len(batch))
        model = model.update(batch.with_columns(rating=ratings.clip(train.scale.low, train.scale.high)))
        if seed % 5 == 4:
            assert_near_refit(model, test)


@pytest.mark.parametrize("modulus", [2, 50])
@pytest.mark.parametrize("column", ["user", "item"])
def test_corrected_inverted_import_stays_near_a_refit(column, modulus, train_test_split):
    train, test = train_test_split
    is_imported = pl.col(column) % modulus == 0
    batch = train.to_frame().filter(is_imported)
    model = palate.fit(train.to_frame().filter(~is_imported), **FIT_OPTIONS)
    assert_near_refit(model.update(invert_ratings(batch, train.scale)).update(batch), test)


@pytest.mark.parametrize("name", ["regularised", "bayes"])
def test_many_small_additions_stay_near_a_refit(name, train_test_split):
    frame = train_test_split[0].to_frame().sample(fraction=1, shuffle=True, seed=0)
    model = palate.fit(frame[:400], name, **FIT_OPTIONS)
    for batch in frame[400:].iter_slices(200):
        model = model.update(batch)
    assert_near_refit(model, train_test_split[1])


def test_forgetting_most_users_equals_a_refit(train_test_split):
    train, test = train_test_split
    model = palate.fit(train, seed=5, **FIT_OPTIONS).update(forget=train.users.external_ids.to_list()[20:])
    refit = palate.fit(model.ratings, seed=5, **FIT_OPTIONS)
    assert model.predict(test).equals(refit.predict(test))


def test_staleness_survives_save_and_load(train_test_split, tmp_path):
    train = train_test_split[0]
    path = tmp_path / "model.palate"
    batch = train.to_frame()[:20]
    in_memory = palate.fit(train, out=path, **FIT_OPTIONS)
    was_refitted = []
    for corrections in [invert_ratings(batch, train.scale), batch] * 8:
        in_memory = in_memory.update(corrections)
        from_file = palate.load(path).update(corrections, out=path)
        was_refitted.append(in_memory.predictor.staleness is None)
        assert (from_file.predictor.staleness is None) == was_refitted[-1]
    assert not was_refitted[0] and any(was_refitted)


@pytest.mark.parametrize("routine", ["spotrf", "spotri"])
def test_failed_cholesky_inverse_raises(routine, train_test_split, monkeypatch):
    monkeypatch.setattr(f"scipy.linalg.lapack.{routine}", lambda matrix, **options: (matrix, 3))
    with pytest.raises(palate.PalateError, match=f"{routine} returned 3.*lists=False"):
        palate.fit(train_test_split[0], sweeps=2)
