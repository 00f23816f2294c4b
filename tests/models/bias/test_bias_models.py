"""The bias baselines, compared with reference implementations."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import palate
from palate.models.bias.model import BIAS_TERMS_BY_MODEL
from palate.models.bias.training import BiasTrainer

BIAS_MODEL_NAMES = list(BIAS_TERMS_BY_MODEL)
DETERMINISTIC_MODEL_NAMES = [name for name in BIAS_MODEL_NAMES if name != "random"]


def add_group_columns(ratings, train):
    genres = train.catalogue.select(
        item=train.items.external_ids, genre=pl.col("genres").list.sort().list.join("|")
    )
    first_times = train.to_frame().group_by("item").agg(first_time=pl.min("time"))
    frame = ratings.to_frame().join(first_times, "item", "left", maintain_order="left")
    age_months = ((pl.col("time") - pl.col("first_time")) / (30 * 86_400)).round().cast(pl.Int64)
    return frame.join(genres, "item", "left", maintain_order="left").with_columns(time=age_months)


def add_biases(frame, biases, term):
    joined = frame.join(biases, term, "left", maintain_order="left")
    return joined.with_columns(pl.col("prediction") + pl.col("bias").fill_null(0)).drop("bias")


def predict_with_group_by(train, test, terms, regularization=0.0):
    global_mean = train.values.mean(dtype=float)
    train_frame = add_group_columns(train, train).with_columns(prediction=global_mean)
    test_frame = add_group_columns(test, train).with_columns(prediction=global_mean)
    residual = pl.col("rating") - pl.col("prediction")
    for term in terms:
        biases = train_frame.group_by(term).agg(bias=residual.sum() / (pl.len() + regularization))
        train_frame = add_biases(train_frame, biases, term)
        test_frame = add_biases(test_frame, biases, term)
    return test_frame["prediction"].to_numpy()


def compute_leave_one_out_error(ratings, row, regularization):
    users = ratings.user_indices
    items = ratings.item_indices
    centered = ratings.values.astype(float) - ratings.values.mean(dtype=float)
    is_training_row = np.arange(len(ratings)) != row
    item_sums = np.bincount(items[is_training_row], centered[is_training_row], len(ratings.items))
    item_counts = np.bincount(items[is_training_row], minlength=len(ratings.items))
    residuals = centered - (item_sums / (item_counts + regularization))[items]
    is_user_row = is_training_row & (users == users[row])
    return residuals[row] - residuals[is_user_row].sum() / (is_user_row.sum() + regularization)


@pytest.mark.parametrize("method", ["random", "time"])
@pytest.mark.parametrize("name", DETERMINISTIC_MODEL_NAMES)
def test_predictions_equal_group_by_reference(train_test_split, name, method):
    train, test = palate.split(train_test_split[0], method=method)
    model = palate.fit(train, name, clip=False)
    assert list(model.predictor.terms) == list(BIAS_TERMS_BY_MODEL[name])
    expected = predict_with_group_by(train, test, BIAS_TERMS_BY_MODEL[name], model.predictor.regularization)
    assert model.predict(test)["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("names", [BIAS_MODEL_NAMES, BIAS_MODEL_NAMES[::-1]])
def test_shared_trainer_gives_same_predictions_as_separate_fits(train_test_split, get_fitted_model, names):
    train, test = train_test_split
    trainer = BiasTrainer(train)
    predictors = [trainer.fit(name, None, 0) for name in names]
    for predictor in predictors:
        expected_model = get_fitted_model(predictor.name)
        model = replace(expected_model, components={"predictor": predictor})
        assert model.predict(test).equals(expected_model.predict(test))


def test_validation_curve_equals_leave_one_out_rmse():
    ratings = palate.read(palate.simulate(users=12, items=10, ratings=60).to_frame())
    predictor = palate.fit(ratings, "regularised").predictor
    curve = predictor.validation_curve
    assert curve[:, 0].tolist() == [index / 4 for index in range(41)]
    for regularization, rmse in curve[[1, 12, 40]]:
        errors = [compute_leave_one_out_error(ratings, row, regularization) for row in range(len(ratings))]
        assert rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert predictor.regularization == curve[curve[:, 1].argmin(), 0]


def test_fit_uses_provided_penalty(train_test_split):
    train, test = train_test_split
    model = palate.fit(train, "regularised", penalty=17, clip=False)
    expected = predict_with_group_by(train, test, ["item", "user"], 17)
    assert model.predict(test)["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_unsupported_terms_are_skipped_and_logged(train_test_split, caplog):
    train, test = train_test_split
    frame = train.to_frame().drop("time")
    with caplog.at_level("INFO", "palate"):
        model = palate.fit(frame, "item-user-time-genre")
    assert "no times" in caplog.text
    assert "no genres" in caplog.text
    assert model.predict(test).equals(palate.fit(frame, "item-user").predict(test))


def test_random_model_samples_from_training_distribution(train_test_split, get_fitted_model):
    train, _ = train_test_split
    samples = get_fitted_model("random").predict(train)["prediction"].to_numpy()
    for value in np.unique(train.values):
        assert np.mean(samples == value) == pytest.approx(np.mean(train.values == value), abs=0.02)
    assert abs(np.corrcoef(samples, train.values)[0, 1]) < 0.05
    assert not np.array_equal(samples, palate.fit(train, "random", seed=1).predict(train)["prediction"])


@pytest.mark.parametrize("name", BIAS_MODEL_NAMES)
def test_predicted_sd_matches_rmse_on_sparse_data(name):
    train, test = palate.split(palate.simulate(users=3000, items=1500, ratings=15_000), test=0.3)
    model = palate.fit(train, name, clip=False)
    predicted_rmse = np.sqrt(model.predict(test)["sd"].pow(2).mean())
    assert predicted_rmse == pytest.approx(palate.evaluate(model, test).rmse, rel=0.06)
