"""`palate.run`: the comparison, its files, and the model sections of the report."""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import palate
from palate.models.registry import RATING_MODEL_NAMES

FAST_FIT_OPTIONS = {"rank": 4, "sweeps": 12}
BASELINES = ["mean", "item", "item-user", "regularised"]


@pytest.fixture(scope="module")
def ratings():
    return palate.simulate(300, 120, 9000)


@pytest.fixture(scope="module")
def study(ratings, tmp_path_factory):
    return palate.run(ratings, out=tmp_path_factory.mktemp("run"), refit=False, **FAST_FIT_OPTIONS)


@pytest.fixture(scope="module")
def predictions(study, ratings):
    """The test rows, with the saved model's predictions."""
    _, test = palate.split(ratings)
    return test.to_frame().with_columns(palate.load(study.files["model"]).predict(test)["prediction"])


def compute_rmse(frame):
    return float(np.sqrt(((frame["rating"] - frame["prediction"]) ** 2).mean()))


def test_reported_rmse_matches_saved_model(study, ratings, predictions):
    output_directory = study.files["report"].parent
    assert {path.name for path in output_directory.iterdir()} == {
        "report.html",
        "metrics.json",
        "model.palate",
        "predictions.csv",
    }
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert metrics == study.metrics
    assert tuple(metrics["models"]) == RATING_MODEL_NAMES
    assert set(metrics["models"]["mean"]) == {"rmse", "mae", "mse", "train_rmse", "seconds"}
    assert metrics["models"]["bayes"]["rmse"] == pytest.approx(compute_rmse(predictions), abs=1e-6)
    on_training = palate.evaluate(study.model, palate.split(ratings)[0], allow_seen=True)
    assert metrics["models"]["bayes"]["train_rmse"] == pytest.approx(on_training.rmse)


def test_learning_curve_on_test_rows_does_not_change_fit(study, ratings, predictions):
    train, test = palate.split(ratings)
    assert (
        palate.fit(train, lists=False, **FAST_FIT_OPTIONS)
        .predict(test)["prediction"]
        .equals(predictions["prediction"])
    )
    assert set(study.tables["sweeps_test_rmse"]["model"]) == {"mf", "bayes"}


def test_refit_uses_all_rows_and_leaves_metrics_unchanged(ratings):
    refitted, evaluated = (palate.run(ratings, models=BASELINES, refit=refit) for refit in (True, False))
    assert (len(refitted.model.ratings), len(evaluated.model.ratings)) == (9000, 8100)
    assert (
        refitted.tables["comparison"].drop("seconds").equals(evaluated.tables["comparison"].drop("seconds"))
    )


def test_saved_model_excludes_holdout_unless_refit(ratings):
    train, test = palate.split(ratings, test=0.2, seed=5)
    expected = palate.evaluate(palate.fit(train, "item-user"), test).rmse
    for data in (train, ratings):  # The second also contains the test rows.
        study = palate.run(data, holdout=test, models="item-user")
        assert study.metrics["models"]["item-user"]["rmse"] == pytest.approx(expected)
        assert palate.evaluate(study.model, test, allow_seen=True).rmse == pytest.approx(expected)
    assert len(palate.run(train, holdout=test, models="item-user", refit=True).model.ratings) == len(ratings)


def test_capstone_split_saves_scored_model_unless_refit(cli, ratings, tmp_path):
    ratings.to_frame().write_csv("ratings.csv")
    for flags in ([], ["--refit"]):
        assert cli("run", "ratings.csv", "--split", "capstone", "--models", "item", *flags).status == 0
        metrics = json.loads((tmp_path / "palate-out/metrics.json").read_text())
        assert metrics["saved"]["ratings"] == (len(ratings) if flags else metrics["split"]["train"])


def test_locked_table_rolls_back_every_file(study, tmp_path, monkeypatch):
    existing_names = {"report.html", "metrics.json", "model.palate", "tables/comparison.csv"}
    (tmp_path / "tables").mkdir()
    for name in existing_names:
        (tmp_path / name).write_text("previous")
    replace_file = os.replace

    def replace_unless_locked(source, target):
        if Path(target).name == locked_name:
            raise PermissionError(13, "The file is in use")
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    for locked_name in ("per_user.csv", "model.palate"):
        with pytest.raises(palate.PalateError, match=f"{locked_name}: The file is in use"):
            study.save(tmp_path, tables=True)
        contents = {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
        assert contents == {tmp_path / name: "previous" for name in existing_names}


@pytest.mark.parametrize("split", ["random", "time"])
def test_cross_validation_reports_mean_and_std_of_folds(ratings, split):
    study = palate.run(ratings, folds=3, split=split, models=BASELINES)
    fold_rmses = [fold["rmse"] for fold in study.metrics["folds"] if fold["model"] == "item"]
    model_metrics = study.metrics["models"]["item"]
    assert len(set(fold_rmses)) == 3
    assert (model_metrics["rmse"], model_metrics["rmse_sd"]) == pytest.approx(
        (np.mean(fold_rmses), np.std(fold_rmses, ddof=1))
    )


def test_difference_interval_matches_reference_bootstrap(study, ratings, predictions):
    train, test = palate.split(ratings)
    baseline_predictions = palate.fit(train, "item").predict(test)["prediction"]
    model_errors = predictions.group_by("user").agg(
        pl.len(), model_error=((pl.col("prediction") - pl.col("rating")) ** 2).sum()
    )
    baseline_errors = (
        predictions.with_columns(baseline_error=(baseline_predictions - predictions["rating"]) ** 2)
        .group_by("user")
        .agg(pl.sum("baseline_error"))
    )
    sums = model_errors.join(baseline_errors, "user").sort("user").drop("user").to_numpy()
    resampled_sums = sums[np.random.default_rng(1).integers(len(sums), size=(4000, len(sums)))].sum(1)
    gains = np.sqrt(resampled_sums[:, 2] / resampled_sums[:, 0]) - np.sqrt(
        resampled_sums[:, 1] / resampled_sums[:, 0]
    )
    row = study.tables["differences"].filter(model="bayes", against="item").row(0)
    assert row[2:] == pytest.approx(
        (gains.mean(), *np.quantile(gains, [0.025, 0.975])), abs=0.2 * gains.std()
    )


def test_errors_by_rating_and_segment_match_filtered_rmse(study, ratings, predictions):
    for rating, rows, error in study.tables["error_by_rating"].select("rating", "rows", "bayes").rows():
        group = predictions.filter(rating=rating)
        assert (rows, error) == pytest.approx((group.height, compute_rmse(group)), abs=1e-5)
    train = palate.split(ratings)[0].to_frame()
    group = predictions
    for entity in ("user", "item"):
        above_mean = train[entity].value_counts().filter(pl.col("count") > pl.col("count").mean())
        group = group.join(above_mean, entity, how="semi")
    last_segment = study.tables["error_by_segment"].select("segment", "rows", "bayes").row(-1)
    assert last_segment == (
        "heavy users × popular items",
        group.height,
        pytest.approx(compute_rmse(group), abs=1e-5),
    )


def test_best_and_worst_items_match_sorted_predictions(study, ratings):
    train, test = palate.split(ratings)
    rows = test.to_frame().with_columns(
        palate.fit(train, "item-user", clip=False).predict(test)["prediction"]
    )
    for extreme in ("best", "worst"):
        table = study.tables[f"{extreme}_items_item-user"]
        expected_items = rows.sort("prediction", descending=extreme == "best")["item"].unique(
            maintain_order=True
        )
        assert table["item"].to_list() == expected_items[:10].to_list()
        top_item_ratings = rows.filter(item=expected_items[0])["rating"]
        assert table.select("test_mean", "test_ratings").row(0) == pytest.approx(
            (top_item_ratings.mean(), len(top_item_ratings))
        )


def test_item_biases_match_mean_residuals_and_penalty_is_reported(study, ratings):
    train = palate.split(ratings)[0].to_frame()
    means = train.group_by("item").agg(pl.mean("rating") - train["rating"].mean())
    joined = study.tables["item_effects"].join(means, "item")
    assert joined["effect"].to_numpy() == pytest.approx(joined["rating"].to_numpy(), abs=1e-5)
    assert study.tables["penalty_curve"].height >= 41
    assert "λ was fixed at 3" in " ".join(palate.run(ratings, models="regularised", penalty=3).notes)


def test_findings_name_best_model_and_omit_capstone_references(study):
    assert f"The best model is `{study.metrics['best']}`" in study.findings[1]
    assert study.tables["list_quality"]["ranking"].to_list() == ["bayes", "popularity"]
    assert "0.8649" not in study.tables["test_error"].write_csv()
    assert "Cinematch" not in study.html()


def test_metrics_list_skipped_bias_term(ratings):
    study = palate.run(ratings.to_frame().drop("time"), models=["item-user", "item-user-time"])
    assert (
        study.metrics["skipped"][0]
        == "The time step is left out of `item-user-time`: the ratings have no times."
    )
    assert study.metrics["best"] == "item-user"


@pytest.mark.parametrize("values", [[1, 5], [4, 4, 4, 4, 4], [0, 100, 55, 20, 20, 70, 1]])
def test_run_on_tiny_data_gives_finite_metrics_and_no_intervals(values, tmp_path):
    indices = np.arange(len(values))
    palate.run(
        pl.DataFrame({"user": indices % 2, "item": indices // 2, "rating": values}),
        feedback="explicit",
        out=tmp_path,
        **FAST_FIT_OPTIONS,
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert all(pair["low"] is None for pair in metrics["differences"])  # Too few users to bootstrap.
    assert all(0 <= model_metrics["rmse"] <= np.ptp(values) for model_metrics in metrics["models"].values())


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"split": "chance"}, "no split called"),
        ({"folds": 1}, "folds must"),
        ({"holdout": "test.csv", "folds": 3}, "already the test set"),
        ({"models": ["svd"]}, "no model called"),
        ({"effort": "huge"}, "no effort called"),
        ({"threads": 0}, "threads must"),
        ({"tables": True}, "need an output directory"),
        ({"out": __file__}, "is a file"),
    ],
)
def test_run_rejects_invalid_options(ratings, options, expected_message):
    with pytest.raises(palate.PalateError, match=expected_message):
        palate.run(ratings, **options)


def test_failed_save_preserves_existing_files(study, tmp_path, monkeypatch):
    (tmp_path / "report.html").write_text("previous")

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("palate.utils.tensor_file._write_safetensors", raise_disk_full)
    with pytest.raises(palate.PalateError, match="No space left"):
        study.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


@pytest.mark.parametrize(
    ("options", "expected_parameter"),
    [
        ({"models": ["svd"]}, "models"),
        ({"models": []}, "models"),
        ({"charts": True}, "out"),
        ({"holdout": "test.csv", "folds": 3}, "holdout"),
    ],
)
def test_run_error_names_invalid_parameter(ratings, options, expected_parameter):
    with pytest.raises(palate.PalateError) as error:
        palate.run(ratings, **options)
    assert error.value.parameter == expected_parameter


@pytest.mark.parametrize("function", [palate.run, palate.explore])
def test_unknown_keyword_error_names_public_function(ratings, function):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword"):
        function(ratings, sweep=3)


def test_reproducing_command_lists_non_default_fit_options(study):
    expected = "palate.run(ratings, split='random', test=0.1, refit=False, seed=0, rank=4, sweeps=12)"
    assert study.sections[-1].command == expected


def test_predictions_file_reproduces_reported_rmse(study, ratings, predictions):
    written = pl.read_csv(study.files["predictions"])
    assert written.columns == ["user", "item", "prediction"]
    assert written["user", "item"].rows() == predictions["user", "item"].rows()
    evaluation = palate.evaluate(study.files["predictions"], palate.split(ratings)[1])
    assert evaluation.rmse == pytest.approx(study.metrics["models"]["bayes"]["rmse"], abs=1e-6)


def test_seeds_report_mean_and_std_of_separate_runs(ratings):
    study = palate.run(ratings, models="item", seed=3, seeds=3)
    single_runs = [palate.run(ratings, models="item", seed=seed) for seed in (3, 4, 5)]
    rmses = [single.metrics["models"]["item"]["rmse"] for single in single_runs]
    assert study.tables["seeds"]["seed", "rmse"].rows() == list(zip((3, 4, 5), rmses, strict=True))
    metrics = study.metrics["models"]["item"]
    assert (metrics["rmse"], metrics["rmse_sd"]) == pytest.approx((np.mean(rmses), np.std(rmses, ddof=1)))
    assert study.predictions.equals(single_runs[0].predictions)


def test_future_lists_match_quick_fit_on_time_split(study, ratings):
    train, test = palate.split(ratings, method="time")
    for name, ndcg in study.tables["future_quality"]["model", "ndcg"].rows():
        ranking = palate.evaluate(palate.fit(train, name, effort="quick"), test, ranking=True).ranking
        assert ndcg == pytest.approx(ranking["ndcg"][0])
    assert [row["model"] for row in study.metrics["future"]] == ["bayes", "trending"]
    assert "at the effort “quick”" in study.html()


def test_future_lists_are_omitted_with_reason(ratings):
    rows = ratings.to_frame()
    for data, reason in ((rows.drop("time"), "no times"), (rows.head(100), "under 20 users")):
        study = palate.run(data, models="bayes", refit=False, **FAST_FIT_OPTIONS)
        assert any(note.startswith("Future") and reason in note for note in study.notes)


def test_rankers_are_compared_on_ratings(ratings):
    mixed = palate.run(ratings, models="item,popular")
    alone = palate.run(ratings, models="popular")
    assert list(mixed.metrics["models"]) == ["item"]
    assert (
        mixed.tables["rankers"].filter(model="popular")["ndcg"][0]
        == alone.metrics["models"]["popular"]["ndcg"]
    )
    assert "rating_counts" in alone.tables
