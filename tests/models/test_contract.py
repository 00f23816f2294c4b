"""The contract that every model that predicts ratings keeps."""

import pickle

import numpy as np
import polars as pl
import pytest

import palate
from palate.models.registry import RATING_MODEL_NAMES

FACTORIZATION_NAMES = ("mf", "bayes")
FAST_FIT_OPTIONS = {"rank": 8, "sweeps": 40}

pytestmark = pytest.mark.parametrize("name", RATING_MODEL_NAMES)


def make_frame(*rows):
    return pl.DataFrame(rows, ["user", "item", "rating"], orient="row")


def get_numeric_columns(predictions):
    return predictions["prediction", "sd", "low", "high"].to_numpy()


def test_predictions_come_in_order_and_on_the_scale(name, train_test_split, get_fitted_model):
    model, pairs = get_fitted_model(name), train_test_split[1].to_frame().drop("rating")
    rows = model.predict(pairs)
    assert rows.columns == ["user", "item", "prediction", "sd", "low", "high", "basis"]
    assert rows["user", "item"].equals(pairs["user", "item"])
    assert rows.equals(model.predict(train_test_split[1]))
    assert get_numeric_columns(model.predict(pairs.reverse()).reverse()) == pytest.approx(
        get_numeric_columns(rows), abs=1e-5
    )
    mean, sd, low, high = get_numeric_columns(rows).T
    scale = model.ratings.scale
    assert ((scale.low <= low) & (low <= mean) & (mean <= high) & (high <= scale.high) & (sd > 0)).all()
    assert model.predict(pairs[:0]).schema == rows.schema


def test_intervals_and_probabilities_are_calibrated(name, train_test_split, get_fitted_model):
    assert 0.86 <= palate.evaluate(get_fitted_model(name), train_test_split[1]).coverage <= 0.96
    probabilities = [
        get_fitted_model(name).predict(train_test_split[1], at_least=x)["chance"].to_numpy()
        for x in (-9, 3.9, 4, 99)
    ]
    assert (probabilities[0] == 1).all() and (probabilities[3] == 0).all()
    assert np.array_equal(probabilities[1], probabilities[2])  # no rating lies between them
    if name != "random":
        assert probabilities[2].mean() == pytest.approx(np.mean(train_test_split[1].values >= 4), abs=0.05)


def test_unknown_ids_are_predicted_and_flagged(name, get_fitted_model):
    model = get_fitted_model(name)
    user, item = (str(label) for label in model.ratings.to_frame().row(0)[:2])
    rows = model.predict([(user, item), (user, "?"), ("?", item), ("?", "?")])
    assert rows["basis"].to_list() == ["both", "user", "item", "none"]
    assert np.isfinite(get_numeric_columns(rows)).all()
    if name not in ("random", "mean"):
        assert rows["sd"][3] > rows["sd"][0]
    assert np.isfinite(palate.evaluate(model, make_frame(("?", "?", 3))).rmse)


def test_integer_and_string_ids_are_equivalent(name, get_fitted_model):
    as_number, as_text = (get_fitted_model(name).predict([pair]) for pair in ((1, 2), ("1", "2")))
    assert as_number["basis"][0] == "both"
    assert as_number.drop("user", "item").equals(as_text.drop("user", "item"))
    assert as_number.equals(get_fitted_model(name).predict(pl.DataFrame({"user": [1], "item": [2]})))
    assert get_fitted_model(name).recommend(1)["item"].equals(get_fitted_model(name).recommend("1")["item"])


def test_save_and_pickle_preserve_outputs(name, train_test_split, get_fitted_model, tmp_path):
    model = get_fitted_model(name)
    model.save(tmp_path / "a")
    for copy in (palate.load(tmp_path / "a"), pickle.loads(pickle.dumps(model))):
        assert copy.details == model.details
        assert copy.predict(train_test_split[1], at_least=4).equals(
            model.predict(train_test_split[1], at_least=4)
        )
        assert copy.recommend(3).equals(model.recommend(3))
        assert copy.recommend(ratings={1: 5, 2: 1}).equals(model.recommend(ratings={1: 5, 2: 1}))
        assert copy.explain(5, user=3).equals(model.explain(5, user=3))
        copy.save(tmp_path / "b")
        assert (tmp_path / "b").read_bytes() == (tmp_path / "a").read_bytes()


def test_file_is_identical_at_any_thread_count(name, train_test_split, tmp_path):
    for threads in (1, 4):
        palate.fit(
            train_test_split[0],
            name,
            seed=1,
            threads=threads,
            out=tmp_path / str(threads),
            **FAST_FIT_OPTIONS,
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "4").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "4"]


@pytest.mark.parametrize(("factor", "shift"), [(0.2, 0), (20, 0), (4, -12)])
def test_rescaled_ratings_give_rescaled_predictions(name, train_test_split, factor, shift):
    frame = train_test_split[0].to_frame()
    plain = palate.fit(frame, name, **FAST_FIT_OPTIONS)
    scaled = palate.fit(frame.with_columns(pl.col("rating") * factor + shift), name, **FAST_FIT_OPTIONS)
    restored = (get_numeric_columns(scaled.predict(train_test_split[1])) - [shift, 0, shift, shift]) / factor
    assert restored == pytest.approx(
        get_numeric_columns(plain.predict(train_test_split[1])),
        abs=0.03 if name in FACTORIZATION_NAMES else 1e-4,
    )
    assert len(set(scaled.recommend(3)["item"]) & set(plain.recommend(3)["item"])) >= 9


def test_renaming_ids_changes_no_prediction(name, train_test_split):
    def rename_ids(frame):
        return frame.with_columns(
            user=pl.format("u{}", 10**6 - pl.col("user")), item=9 * 10**9 - pl.col("item")
        )

    train, test = (part.to_frame().cast({"user": pl.Int64, "item": pl.Int64}) for part in train_test_split)
    before = palate.fit(train, name, **FAST_FIT_OPTIONS).predict(test)
    after = palate.fit(rename_ids(train), name, **FAST_FIT_OPTIONS).predict(rename_ids(test))
    assert after.equals(rename_ids(before))


@pytest.mark.parametrize(
    "rows",
    [
        [("a", "x", 4)],
        [("a", "x", 4), ("b", "y", 2)],
        [("a", "x", 0), ("b", "x", 2), ("b", "y", 1)],
        [("a", "x", 0.0), ("a", "y", 0.05), ("b", "x", 1.0)],
        [(user, item, 3) for user in "abc" for item in "xy"],
    ],
)
def test_tiny_data_gives_finite_outputs(name, rows, tmp_path):
    palate.fit(make_frame(*rows), name, out=tmp_path / "tiny", **FAST_FIT_OPTIONS)
    model = palate.load(tmp_path / "tiny")
    assert sorted(model.ratings.values) == pytest.approx(sorted(row[2] for row in rows))
    predictions = model.predict([("a", "x"), ("a", "y"), ("q", "r")], at_least=2)
    assert (
        np.isfinite(get_numeric_columns(predictions)).all() and predictions["chance"].is_between(0, 1).all()
    )
    assert np.isfinite(model.recommend("a")["score"].to_numpy()).all()
    if name in FACTORIZATION_NAMES:
        assert np.isfinite(model.similar("x")["score"].to_numpy()).all()


def test_outliers_within_scale_do_not_diverge(name):
    ratings = make_frame(*((n % 5, n, rating) for n, rating in enumerate([1] * 20 + [200, 700])))
    rows = palate.fit(ratings, name, scale=(1, 700), **FAST_FIT_OPTIONS).predict(ratings)
    assert rows["prediction"].is_between(1, 700).all() and np.isfinite(get_numeric_columns(rows)).all()


def test_list_has_each_unrated_item_once_without_padding(name):
    ratings = make_frame(("a", "x", 5), ("a", "y", 4), *(("b", item, 3) for item in "xpqr"))
    rows = palate.fit(ratings, name, **FAST_FIT_OPTIONS).recommend("a", n=10)
    assert sorted(rows["item"]) == ["p", "q", "r"]
    assert rows["rank"].to_list() == [1, 2, 3]


def test_large_ids_do_not_enlarge_file(name, tmp_path):
    palate.fit(make_frame((3, 1, 4), (9_000_000_000, 2, 2)), name, out=tmp_path / "model", **FAST_FIT_OPTIONS)
    assert (tmp_path / "model").stat().st_size < 100_000
    lists = palate.load(tmp_path / "model").recommend_all()
    assert lists["user", "item"].rows() == [(3, 2), (9_000_000_000, 1)]


def test_explanation_ends_with_prediction(name, get_fitted_model):
    effects = get_fitted_model(name).explain(5, user=3)["effect"]
    prediction = get_fitted_model(name).predict([(3, 5)])["prediction"][0]
    assert effects[-1] == pytest.approx(prediction, abs=1e-3)


def test_contribution_of_a_rating_equals_the_change_in_prediction(name, get_fitted_model):
    low, high = (get_fitted_model(name).explain(5, ratings={1: value, 2: 2, 3: 4}) for value in (2, 4))
    prediction_change = high["effect"][-1] - low["effect"][-1]
    contribution_change = high.filter(item=1)["effect"][0] - low.filter(item=1)["effect"][0]
    assert contribution_change == pytest.approx(prediction_change, abs=1e-4)
    assert high["effect"][0] == pytest.approx(low["effect"][0], abs=1e-4)


def test_update_adds_ids_and_is_idempotent(name, train_test_split, get_fitted_model, tmp_path):
    batch = make_frame(*((9001, item, 5.0) for item in range(1, 15)), (1, 9002, 5.0))
    once = get_fitted_model(name).update(batch, out=tmp_path / "model")
    pairs = [(9001, 20), (2, 9002)]
    assert once.predict(pairs)["basis"].to_list() == ["both", "both"]
    assert len(get_fitted_model(name).ratings) == len(train_test_split[0])
    if name in ("item-user", "regularised", *FACTORIZATION_NAMES):
        assert once.predict(pairs)["prediction"][0] > get_fitted_model(name).predict(pairs)["prediction"][0]
    for again in (once.update(batch), palate.load(tmp_path / "model").update(batch)):
        assert again.predict(train_test_split[1]).equals(once.predict(train_test_split[1]))
        assert again.recommend(9001).equals(once.recommend(9001))


def test_forget_removes_user_id_from_file(name, tmp_path):
    ratings = make_frame(
        *((user, item, (len(user) + item) % 5) for user in ("ann", "secret", "bo") for item in range(6))
    )
    palate.fit(ratings, name, **FAST_FIT_OPTIONS).update(forget=["secret"], out=tmp_path / "model")
    assert b"secret" not in (tmp_path / "model").read_bytes()
    model = palate.load(tmp_path / "model")
    assert len(model.ratings) == 12
    assert model.predict([("secret", 1), ("bo", 1)])["basis"].to_list() == ["item", "both"]
