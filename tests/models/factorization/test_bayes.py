"""Recovery of ground-truth structure by `bayes`, and its behavior on pure noise."""

import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import palate

SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_600_000_000
FIT_OPTIONS = {"sweeps": 60, "lists": False}


def make_low_rank_ratings(seed=0, users=400, items=150, size=20_000):
    """Return shuffled rank-3 ratings with noise of standard deviation 0.3, and their true factors."""
    rng = np.random.default_rng(seed)
    user, item = np.divmod(rng.permutation(users * items)[:size], items)
    user_factors, item_factors = rng.normal(0, 0.7, (users, 3)), rng.normal(0, 0.7, (items, 3))
    rating = (user_factors[user] * item_factors[item]).sum(1) + rng.normal(0, 0.3, size)
    time = START_TIMESTAMP + (user % 50 + 40 * rng.integers(0, 5, size)) * SECONDS_PER_DAY
    return (
        pl.DataFrame({"user": user, "item": item, "rating": rating, "time": time}),
        user_factors,
        item_factors,
    )


def compute_rmse(model, test):
    predicted = model.predict(test.drop("rating"))["prediction"]
    return float(((predicted - test["rating"]) ** 2).mean()) ** 0.5


def split_frame(frame):
    return frame[len(frame) // 5 :], frame[: len(frame) // 5]


@pytest.fixture(scope="module")
def fitted_split():
    train, test = split_frame(make_low_rank_ratings()[0].drop("time"))
    return train, test, palate.fit(train, **FIT_OPTIONS)


@pytest.mark.parametrize("options", [{}, {"model": "mf"}, {"effort": "quick"}, {"sweeps": 8}, {"rank": 70}])
def test_fit_recovers_low_rank_model_to_noise_level(fitted_split, options):
    train, test, _ = fitted_split
    assert 0.29 < compute_rmse(palate.fit(train, lists=False, **({"sweeps": 40} | options)), test) < 0.335


def test_fit_runs_on_cpu_without_vector_extensions(fitted_split, tmp_path):
    train, test, _ = fitted_split
    train.write_parquet(tmp_path / "train.parquet")
    command = [sys.executable, "-m", "palate", "fit", "train.parquet", "--out", "model", "--no-lists"]
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([*command, "--sweeps", "40"], env=os.environ | environment, cwd=tmp_path, check=True)
    assert compute_rmse(palate.load(tmp_path / "model"), test) < 0.335


def test_daily_user_effect_is_learned_and_not_extrapolated():
    frame = make_low_rank_ratings()[0]
    daily_effects = np.random.default_rng(1).normal(0, 0.4, (400, 250))
    train, test = split_frame(
        frame.with_columns(
            frame["rating"]
            + daily_effects[frame["user"], (frame["time"] - START_TIMESTAMP) // SECONDS_PER_DAY]
        )
    )
    timed, untimed = palate.fit(train, **FIT_OPTIONS), palate.fit(train.drop("time"), **FIT_OPTIONS)
    assert compute_rmse(timed, test) < 0.37 and compute_rmse(untimed, test) > 0.45
    assert compute_rmse(timed, test.drop("time")) < compute_rmse(untimed, test) + 0.01
    later = test.drop("rating").with_columns(time=START_TIMESTAMP + 999 * SECONDS_PER_DAY)
    assert timed.predict(later).equals(timed.predict(later.drop("time")))


def test_factor_drift_is_learned():
    frame, user_factors, item_factors = make_low_rank_ratings()
    log_age = np.log1p(
        (frame["time"] - frame.select(pl.col("time").min().over("user"))["time"]) / 600
    ).to_numpy()
    drift = (
        (log_age - log_age.mean())
        / log_age.std()
        * user_factors[frame["user"], 0]
        * item_factors[frame["item"], 1]
    )
    train, test = split_frame(frame.with_columns(frame["rating"] + drift))
    assert (
        compute_rmse(palate.fit(train, **FIT_OPTIONS), test)
        < 0.4
        < 0.5
        < compute_rmse(palate.fit(train.drop("time"), **FIT_OPTIONS), test)
    )


def test_cold_start_predictions_use_side_features():
    frame = make_low_rank_ratings()[0].drop("time")
    frame = frame.with_columns(pl.col("rating") + 2 * (pl.col("item") % 2) + 2 * (pl.col("user") % 2))
    items = pl.DataFrame({"item": range(150), "genres": ["Dull", "Fine"] * 75})
    users = pl.DataFrame({"user": range(400), "temper": ["harsh", "kind"] * 200})
    train = frame.filter(pl.col("item") >= 10, pl.col("user") >= 10)
    with_features, without_features = (
        palate.fit(train, items=items, users=users, **FIT_OPTIONS),
        palate.fit(train, **FIT_OPTIONS),
    )
    for side in ("item", "user"):
        test = frame.filter(pl.col(side) < 10)
        assert compute_rmse(with_features, test) < 0.8 * compute_rmse(without_features, test)


@pytest.mark.parametrize("size", [300, 12_000])
def test_rmse_on_pure_noise_matches_regularised_baseline(size):
    train, test = palate.split(palate.simulate(size // 15, 200, 3 * size, structure=False), test=2 / 3)
    bayes, baseline = (palate.fit(train, name, lists=False) for name in ("bayes", "regularised"))
    assert palate.evaluate(bayes, test).rmse < 1.01 * palate.evaluate(baseline, test).rmse


def test_intervals_reflect_user_noise_and_rating_count():
    frame = make_low_rank_ratings()[0].drop("time")
    extra_noise = np.random.default_rng(1).normal(0, 0.6, len(frame)) * (frame["user"] % 2).to_numpy()
    train, test = split_frame(frame.with_columns(frame["rating"] + extra_noise))
    train = train.filter((pl.col("user") >= 20) | (pl.col("user").cum_count().over("user") <= 3))
    rows = palate.fit(train, **FIT_OPTIONS).predict(test.drop("rating"))
    rows = rows.with_columns(inside=test["rating"].is_between(rows["low"], rows["high"]))
    low_noise, high_noise = (rows.filter(pl.col("user") >= 20, pl.col("user") % 2 == n) for n in (0, 1))
    assert high_noise["sd"].mean() > 1.5 * low_noise["sd"].mean()
    assert rows.filter(pl.col("user") < 20)["sd"].mean() > 1.3 * low_noise["sd"].mean()
    assert 0.86 < high_noise["inside"].mean() < 0.95 and 0.86 < low_noise["inside"].mean() < 0.96


def test_fold_in_matches_training_user_with_same_ratings(fitted_split):
    train, _, model = fitted_split
    user_ratings = dict(train.filter(user=7)["item", "rating"].rows())
    new_user, user = (
        model.recommend(**query, n=200).sort("item") for query in ({"ratings": user_ratings}, {"user": 7})
    )
    assert new_user["prediction"].to_numpy() == pytest.approx(user["prediction"].to_numpy(), abs=0.1)
    contributions = model.explain(new_user["item"][0], ratings=user_ratings)
    assert contributions.filter(part="remainder")["effect"].abs().sum() < 1e-4


@pytest.mark.parametrize(
    "is_new",
    [pl.col("user") < 30, pl.col("item") < 15, pl.int_range(pl.len()) % 4 == 0],
    ids=["users", "items", "rows"],
)
def test_update_achieves_most_of_refit_improvement(fitted_split, is_new):
    train, test, refit = fitted_split
    old = palate.fit(train.filter(~is_new), **FIT_OPTIONS)
    before, after, best = (
        compute_rmse(model, test) for model in (old, old.update(train.filter(is_new)), refit)
    )
    assert before - after > 0.6 * (before - best) > 0


def test_corrected_rating_moves_its_prediction(fitted_split):
    train, _, model = fitted_split
    pair = train[:1].drop("rating")
    changed = model.update(train[:1].with_columns(pl.col("rating") + 1))
    assert 0.01 < changed.predict(pair)["prediction"][0] - model.predict(pair)["prediction"][0] < 0.5


def test_best_effort_calibrates_saturating_ratings(tmp_path):
    frame = make_low_rank_ratings(users=2000, items=200, size=260_000)[0].drop("time")
    train, test = split_frame(frame.with_columns((pl.col("rating") * 1.5).tanh()))
    uncalibrated = palate.fit(train, sweeps=12, rank=5, lists=False)
    palate.fit(train, effort="best", sweeps=12, rank=5, lists=False, out=tmp_path / "model")
    model = palate.load(tmp_path / "model")
    assert compute_rmse(model, test) < 0.97 * compute_rmse(uncalibrated, test)
    recommendations = model.recommend(7)
    assert recommendations["prediction"].equals(model.predict(recommendations["user", "item"])["prediction"])
    assert model.recommend_all().filter(user=7)["item"].equals(recommendations["item"])
    user_ratings = dict(train.filter(user=7)["item", "rating"].rows())
    assert model.recommend(ratings=user_ratings)["prediction"].to_numpy() == pytest.approx(
        recommendations["prediction"], abs=0.1
    )
    assert compute_rmse(model.update(test[:100]), test) < 0.97 * compute_rmse(uncalibrated, test)


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_fit_of_many_blocks_and_large_prediction_do_not_depend_on_threads(has_timestamps):
    frame = make_low_rank_ratings(users=3000, items=300, size=300_000)[0]
    frame = frame if has_timestamps else frame.drop("time")
    pairs = frame.drop("rating")
    serial, parallel = (palate.fit(frame, sweeps=4, lists=False, threads=count) for count in (1, 5))
    predictions = parallel.predict(pairs)
    assert predictions.equals(serial.predict(pairs))
    assert predictions.tail(1000).equals(serial.predict(pairs.tail(1000)))
