import polars as pl
import pytest

import palate


def make_frame(*rows):
    return pl.DataFrame(rows, ["user", "item", "rating"], orient="row")


@pytest.fixture
def model():
    return palate.fit(make_frame(("a", "x", 4), ("b", "y", 2)), "item")


def test_metrics_equal_hand_computed_values(model):
    result = palate.evaluate(model, make_frame(("a", "y", 4), ("c", "x", 3), ("c", "z", 3)))
    assert (result.mae, result.mse, result.rmse, result.n) == pytest.approx((1, 5 / 3, (5 / 3) ** 0.5, 3))
    assert result.by_basis["basis", "rmse", "n"].rows() == [("both", 2, 1), ("item", 1, 1), ("none", 0, 1)]
    assert result.calibration["n"].sum() == 3


def test_training_pairs_are_excluded_and_counted(model):
    test = make_frame(("a", "x", 4), ("a", "y", 4))
    left_out, allowed = palate.evaluate(model, test), palate.evaluate(model, test, allow_seen=True)
    assert (left_out.n, left_out.seen, left_out.mae) == (1, 1, 2)
    assert (allowed.n, allowed.seen, allowed.mae) == (2, 1, 1)
    with pytest.raises(palate.PalateError, match="allow_seen=True"):
        palate.evaluate(model, test[:1])


def test_evaluate_raises_for_ratings_outside_scale(train_test_split, get_fitted_model):
    test = train_test_split[1].to_frame().with_columns(pl.col("rating") * 20)
    with pytest.raises(palate.PalateError, match="outside the scale"):
        palate.evaluate(get_fitted_model("item"), test)
    assert palate.evaluate(get_fitted_model("item"), test, scale="0-100").rmse > 20


def test_ranking_metrics_include_popularity_baseline(train_test_split, get_fitted_model):
    result = palate.evaluate(get_fitted_model("bayes"), train_test_split[1], ranking=True)
    assert result.ranking["ranking"].to_list() == ["model", "popularity"]
    record = result.to_dict()
    assert [record["ndcg"], record["popularity_ndcg"]] == result.ranking["ndcg"].to_list()
    assert record["coverage"] == result.coverage
