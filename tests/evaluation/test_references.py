import polars as pl
import pytest

import palate
from palate.cli.text_tables import format_table


@pytest.fixture(scope="module")
def events():
    return palate.simulate_events(users=150, items=80, events=4000)


@pytest.fixture(scope="module")
def rating_split():
    return palate.split(palate.simulate(100, 60, 3000), test=0.2)


def get_ndcg(result, label):
    return result.ranking.filter(ranking=label)["ndcg"].item()


@pytest.mark.parametrize("method", ["time", "last"])
def test_named_references_match_run(events, method):
    study = palate.run(events, split=method, models="trending,repeat", refit=False)
    train, test = palate.split(events, method=method)
    result = palate.evaluate(study.recommendations, test, train=train, against=["trending", "repeat"])
    assert get_ndcg(result, "trending") == pytest.approx(study.metrics["models"]["trending"]["ndcg"])
    assert get_ndcg(result, "repeat") == get_ndcg(result, "model")
    expected = study.tables["differences"].filter(model="repeat", metric="ndcg").select("gain", "low", "high")
    actual = [result.to_dict()[f"trending_ndcg_{suffix}"] for suffix in ("gain", "gain_low", "gain_high")]
    assert actual == pytest.approx(expected.row(0))


def test_model_with_other_indices_scores_as_its_lists(rating_split, tmp_path):
    train, test = rating_split
    model = palate.fit(train.to_frame().reverse(), "item-knn")
    model.save(tmp_path / "knn.palate")
    model.recommend_all(out=tmp_path / "lists.csv")
    against = {"model file": tmp_path / "knn.palate", "lists": tmp_path / "lists.csv"}
    result = palate.evaluate(palate.fit(train, "mean"), test, against=against)
    expected = get_ndcg(palate.evaluate(model, test), "model")
    assert [get_ndcg(result, label) for label in against] == pytest.approx([expected, expected])


def test_rmse_differences_match_run(rating_split):
    train, test = rating_split
    study = palate.run(train, holdout=test, models="mean,regularised")
    result = palate.evaluate(study.predictions, test, against=palate.fit(train, "mean"))
    assert result.ranking is None
    assert result.to_dict()["mean_rmse"] == pytest.approx(study.metrics["models"]["mean"]["rmse"])
    expected = study.tables["differences"].select("gain", "low", "high").row(0)
    assert result.rmse_differences.select("gain", "low", "high").row(0) == pytest.approx(expected)


def test_references_with_one_label_are_all_scored(rating_split):
    train, test = rating_split
    references = [palate.fit(train, "regularised", penalty=penalty) for penalty in (0, 9)]
    result = palate.evaluate(references[0], test, against=references)
    assert result.rmse_differences["against"].to_list() == ["regularised", "regularised'"]


def test_reference_fitted_on_test_rows_is_rejected(rating_split):
    train, test = rating_split
    leaky_model = palate.fit(pl.concat([train.to_frame(), test.to_frame()]), "item")
    with pytest.raises(palate.InvalidParameterError, match="inflated") as error:
        palate.evaluate(palate.fit(train, "item"), test, against=leaky_model)
    assert error.value.parameter == "against"


@pytest.mark.parametrize(("name", "expected_message"), [("ease", "train"), ("eas", "item-knn, ease")])
def test_unusable_name_is_rejected(rating_split, name, expected_message):
    _, test = rating_split
    with pytest.raises(palate.InvalidParameterError, match=expected_message):
        palate.evaluate(test.to_frame(), test, against=name)


def test_metric_intervals_are_printed_with_the_decimals_of_the_metric():
    table = pl.DataFrame({"gain": [0.0058], "low": [-0.00015], "high": [0.0118]})
    assert format_table(table).split()[-3:] == ["0.0058", "-0.0001", "0.0118"]
