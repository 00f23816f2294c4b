"""Every model that `fit` or `update` saves can be loaded, and gives finite predictions."""

import numpy as np
import polars as pl
import pytest

import palate
from palate.models.registry import RATING_MODEL_NAMES

DAY_SECONDS = 86_400


def make_frame(user_count=40, item_count=30, values=(1, 2, 3, 4, 5), probabilities=None, times=None):
    rng = np.random.default_rng(0)
    pair_count = user_count * item_count
    pairs = rng.permutation(pair_count)[: max(pair_count // 2, 1)]
    ratings = rng.choice(np.array(values, float), len(pairs), p=probabilities)
    frame = pl.DataFrame({"user": pairs // item_count, "item": pairs % item_count, "rating": ratings})
    return frame if times is None else frame.with_columns(time=rng.choice(times, len(pairs)))


DAILY_TIMES = 10**9 + DAY_SECONDS * np.arange(400)
FRAMES = {
    "constant": make_frame(values=[1], times=DAILY_TIMES),
    "constant_zero": make_frame(values=[0]),
    "constant_huge": make_frame(values=[-9e14]),
    "mostly_high": make_frame(values=[1, 2], probabilities=[0.02, 0.98], times=DAILY_TIMES),
    "one_rating": make_frame(1, 1),
    "one_user": make_frame(user_count=1, times=DAILY_TIMES),
    "one_item": make_frame(item_count=1, times=DAILY_TIMES),
    "huge_scale": make_frame(values=[-9e14, -3e14, 3e14, 9e14]),
    "tiny_scale": make_frame(values=[1e-35, 2e-35, 3e-35]),
    "subnormal_scale": make_frame(values=[0, 1e-45], probabilities=[0.9, 0.1]),
    "large_offset": make_frame(values=[1e7, 1e7 + 1]),
    "identical_times": make_frame(times=[10**9]),
    "distant_times": make_frame(times=[10**8, 4 * 10**9]),
    "noise_free": make_frame().with_columns(rating=pl.col("item") % 5),
}


def assert_round_trip(model, path):
    model.save(path)
    loaded = palate.load(path)
    pairs = pl.concat(
        [model.ratings.to_frame()["user", "item"], pl.DataFrame({"user": 777, "item": 777})],
        how="vertical_relaxed",
    )
    predictions = loaded.predict(pairs)
    assert predictions.equals(model.predict(pairs))
    assert np.isfinite(predictions["prediction", "sd", "low", "high"].to_numpy()).all()
    return loaded


@pytest.mark.parametrize("case", FRAMES)
@pytest.mark.parametrize("name", RATING_MODEL_NAMES)
def test_saved_model_loads_after_fit_and_updates(name, case, tmp_path):
    frame = FRAMES[case]
    path = tmp_path / "model.palate"
    model = assert_round_trip(palate.fit(frame, name, sweeps=30), path)
    new_user = frame[:3].with_columns(user=500)
    new_item = frame[:3].with_columns(item=500)
    corrections = frame[:3].with_columns(rating=frame["rating"].min())
    for batch in new_user, new_item, corrections:
        model = assert_round_trip(model.update(batch), path)
    assert_round_trip(model.update(forget=frame["user"].unique().to_list()), path)


@pytest.mark.parametrize("high_share", [0.98, 1])
def test_dominant_rating_value_gives_plausible_sd(high_share, tmp_path):
    frame = make_frame(300, 200, [1, 2], [1 - high_share, high_share], DAILY_TIMES)
    model = assert_round_trip(palate.fit(frame, sweeps=60, lists=False), tmp_path / "model.palate")
    sd = model.predict(frame.drop("rating"))["sd"]
    assert sd.min() > 0 and sd.max() < 0.6


@pytest.mark.parametrize("name", ["mf", "bayes"])
def test_update_of_constant_model_learns_a_much_wider_scale(name, tmp_path):
    model = palate.fit(make_frame(values=[1]), name, sweeps=30, scale=(0, 1e9))
    batch = pl.DataFrame({"user": 500, "item": range(20), "rating": 1e9})
    updated = assert_round_trip(model.update(batch, scale=(0, 1e9)), tmp_path / "model.palate")
    assert updated.predict([(500, 25)])["prediction"][0] > 5e8


def test_scale_beyond_float32_is_rejected():
    with pytest.raises(palate.PalateError, match="scale"):
        palate.fit(make_frame(), "mean", scale=(0, 1e300))
