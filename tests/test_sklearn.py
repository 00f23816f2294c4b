import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import palate
from palate.sklearn import PalateRegressor

FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.fixture(scope="module")
def train_frame(train_test_split):
    return train_test_split[0].to_frame()


@pytest.fixture(scope="module")
def holdout_pairs(train_test_split):
    return train_test_split[1].to_frame().drop("rating")


@pytest.mark.parametrize("name", ["item-user-time", "bayes"])
def test_predictions_match_python_api(train_frame, holdout_pairs, name):
    regressor = PalateRegressor(name, rank=4, sweeps=10, seed=3).fit(
        train_frame.drop("rating"), train_frame["rating"]
    )
    expected = palate.fit(train_frame, name, rank=4, sweeps=10, seed=3, lists=False).predict(holdout_pairs)
    mean, sd = regressor.predict(holdout_pairs, return_std=True)
    np.testing.assert_array_equal(mean, expected["prediction"])
    np.testing.assert_array_equal(sd, expected["sd"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(holdout_pairs), mean)


INPUT_CONVERTERS = {
    "pandas": lambda rows: rows.to_pandas(),
    "pandas, shuffled index": lambda rows: rows.to_pandas().set_axis(np.arange(len(rows))[::-1]),
    "pandas, no names": lambda rows: pd.DataFrame(rows.to_numpy()),
    "polars, reordered": lambda rows: rows["time", "item", "user"],
    "text ids": lambda rows: rows.with_columns(pl.col("user", "item").cast(pl.String) + "x"),
    "integers": lambda rows: rows.to_numpy(),
    "floats": lambda rows: rows.to_numpy().astype(float),
    "lists": lambda rows: [[f"u{user}", item, time] for user, item, time in rows.rows()],
}


@pytest.mark.parametrize("convert_input", INPUT_CONVERTERS.values(), ids=INPUT_CONVERTERS)
def test_all_input_types_give_same_predictions(train_frame, holdout_pairs, convert_input):
    regressor = PalateRegressor("item-user-time").fit(
        convert_input(train_frame.drop("rating")), train_frame["rating"].to_list()
    )
    expected = palate.fit(train_frame, "item-user-time").predict(holdout_pairs)["prediction"]
    np.testing.assert_allclose(regressor.predict(convert_input(holdout_pairs)), expected, rtol=1e-6)


def test_cross_validation_and_grid_search_select_better_model(train_frame):
    X = train_frame["user", "item"].to_pandas()
    y = train_frame["rating"].to_numpy()
    scoring = "neg_root_mean_squared_error"
    errors = -cross_val_score(PalateRegressor("mean"), X, y, cv=FOLDS, scoring=scoring)
    assert errors.mean() == pytest.approx(y.std(), rel=0.02)
    search = GridSearchCV(PalateRegressor(), {"model": ["mean", "regularised"]}, cv=FOLDS, scoring=scoring)
    assert search.fit(X, y).best_estimator_.model_.name == "regularised"


def test_pipeline_supports_custom_column_names(train_frame):
    X = train_frame.select(product="item", shopper="user").to_pandas()
    regressor = PalateRegressor("item", columns="user=shopper,item=product")
    pipeline = make_pipeline(FunctionTransformer(lambda rows: rows.astype(str)), clone(regressor))
    expected = palate.fit(train_frame, "item").predict(train_frame["user", "item"])["prediction"]
    np.testing.assert_allclose(pipeline.fit(X, train_frame["rating"]).predict(X), expected, rtol=1e-6)


def test_rating_column_in_x_is_ignored(train_frame):
    frame_with_target = train_frame.with_columns(rating=0.5)
    regressor = PalateRegressor("mean").fit(frame_with_target, train_frame["rating"])
    assert regressor.predict(frame_with_target)[0] == pytest.approx(train_frame["rating"].mean(), rel=1e-5)


def test_invalid_input_raises():
    with pytest.raises(NotFittedError):
        PalateRegressor().predict([[1, 2]])
    with pytest.raises(ValueError, match="user, item"):
        PalateRegressor("mean").fit(np.ones((3, 5)), [1, 2, 3])
    with pytest.raises(ValueError, match="inconsistent"):
        PalateRegressor("mean").fit([[1, 2]], [1, 2])
    with pytest.raises(ValueError, match="NaN"):
        PalateRegressor("mean").fit([[1, 2], [1, 3]], [1, np.nan])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("convert", [pl.DataFrame.to_pandas, pl.DataFrame.clone])
@pytest.mark.parametrize("names", [("item", "user"), ("time", "item", "rating", "user")])
def test_array_is_read_in_the_column_order_of_fit(train_frame, convert, names):
    X = convert(train_frame.select(names))
    regressor = PalateRegressor("item-user-time").fit(X, train_frame["rating"])
    np.testing.assert_array_equal(regressor.predict(X.to_numpy()), regressor.predict(X))


@pytest.mark.parametrize(("threads", "expected_thread_count"), [(None, 1), (2, 2)])
def test_default_thread_count_follows_joblib_limit(monkeypatch, threads, expected_thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("palate.sklearn.fit", lambda ratings, **options: options["threads"])
    assert PalateRegressor(threads=threads).fit([[1, 2]], [3]).model_ == expected_thread_count


def test_columns_parameter_orders_an_array(train_frame):
    X = train_frame["item", "user"]
    regressor = PalateRegressor("item", columns="item,user").fit(X.to_numpy(), train_frame["rating"])
    expected = palate.fit(train_frame, "item").predict(X)["prediction"]
    np.testing.assert_allclose(regressor.predict(X.to_numpy()), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator_fails_only_on_arrays_with_too_many_columns():
    results = estimator_checks.check_estimator(PalateRegressor("item"), on_fail=None)
    assert sum(result["status"] == "passed" for result in results) > 30
    for result in results:
        if result["status"] == "failed":
            error = result["exception"]
            match = re.search(r"not shape \(\d+, (\d+)\)", f"{error} {error.__cause__}")
            assert match and int(match[1]) > 3, result
