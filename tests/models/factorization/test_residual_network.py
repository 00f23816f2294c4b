"""The correction that effort `best` learns from a user's neighboring ratings."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import palate

START_TIMESTAMP = 1_600_000_000
FIT_OPTIONS = {"sweeps": 12, "rank": 8, "lists": False}


def make_bursty_ratings(burst_effect_std, user_count=400, burst_count=16, burst_size=4):
    """Each user rates in one minute. Ratings entered in the same second share an effect."""
    rng = np.random.default_rng(0)
    row_length = burst_count * burst_size
    users = np.repeat(np.arange(user_count), row_length)
    items = np.concatenate([rng.permutation(120)[:row_length] for _ in range(user_count)])
    bursts = np.arange(len(users)) // burst_size
    burst_effects = rng.normal(0, burst_effect_std, bursts.max() + 1)
    ratings = rng.normal(0, 0.5, 120)[items] + burst_effects[bursts] + rng.normal(0, 0.3, len(users))
    timestamps = START_TIMESTAMP // 60 * 60 + users * 3600 + bursts % burst_count * 3
    frame = pl.DataFrame({"user": users, "item": items, "rating": ratings, "time": timestamps})
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    return frame[2000:], frame[:2000]


def predict_rows(model, frame):
    return model.predict(frame.drop("rating"))


def compute_rmse(model, test):
    return (predict_rows(model, test)["prediction"] - test["rating"]).pow(2).mean() ** 0.5


@pytest.fixture(scope="module")
def split():
    return make_bursty_ratings(burst_effect_std=0.6)


@pytest.fixture(scope="module")
def unsaved_model(split):
    return palate.fit(split[0], effort="best", **FIT_OPTIONS)


@pytest.fixture(scope="module")
def model(unsaved_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("residual_network") / "model.palate"
    unsaved_model.save(path)
    return palate.load(path)


def test_saving_changes_no_prediction(split, unsaved_model, model):
    assert predict_rows(model, split[1]).equals(predict_rows(unsaved_model, split[1]))


def test_network_learns_effects_within_a_minute_and_keeps_coverage(split, model):
    train, test = split
    assert compute_rmse(model, test) < 0.7 * compute_rmse(palate.fit(train, **FIT_OPTIONS), test)
    predictions = predict_rows(model, test)
    assert 0.86 < test["rating"].is_between(predictions["low"], predictions["high"]).mean() < 0.94


def test_prediction_does_not_depend_on_the_other_pairs(split, model):
    test = split[1]
    single_predictions = pl.concat(predict_rows(model, test[row]) for row in range(30))
    assert single_predictions.equals(predict_rows(model, test)[:30])


def test_training_pair_is_not_its_own_neighbor(split, model):
    # The noise alone has a standard deviation of 0.3, and only the factors can fit part of it.
    assert compute_rmse(model, split[0]) > 0.3


def test_pairs_without_a_time_or_a_history_are_not_corrected(split, model):
    factorization = replace(model.components["predictor"], residual_network=None)
    uncorrected = replace(model, components={"predictor": factorization})
    pairs = pl.DataFrame(
        {
            "user": [1, 1, 1, 9999, 1],
            "item": [1, 1, 1, 1, 9999],
            "time": [None, START_TIMESTAMP // 2, START_TIMESTAMP * 2, *[START_TIMESTAMP + 3600] * 2],
        }
    )
    assert model.predict(pairs).equals(uncorrected.predict(pairs))
    recommendations = model.recommend(7)
    assert recommendations["prediction"].equals(model.predict(recommendations["user", "item"])["prediction"])


def test_update_keeps_the_network(split, model):
    test = split[1]
    undated_rows = test[:20].with_columns(time=None)
    updated = model.update(undated_rows, forget=[3])
    assert compute_rmse(updated, test[20:]) == pytest.approx(compute_rmse(model, test[20:]), rel=0.05)


def test_noise_gives_no_network():
    train, _ = make_bursty_ratings(burst_effect_std=0)
    assert palate.fit(train, effort="best", **FIT_OPTIONS).components["predictor"].residual_network is None
