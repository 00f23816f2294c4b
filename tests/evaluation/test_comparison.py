import polars as pl
import pytest

import palate
from palate.evaluation.comparison import compare_models
from palate.evaluation.ranking_comparison import compare_rankers

NAMES = ["popular", "item-knn"]


@pytest.fixture(scope="module")
def splits():
    ratings = palate.simulate(users=60, items=40, ratings=900)
    return [palate.split(ratings, test=0.2, seed=seed) for seed in (1, 2)]


def test_comparison_equals_evaluate_on_each_split(splits):
    comparison = compare_rankers(splits, NAMES, seeds=[1, 2])
    for fold, name, ndcg in comparison.by_fold["fold", "model", "ndcg"].rows():
        train, test = splits[fold - 1]
        assert ndcg == palate.evaluate(palate.fit(train, name), test).to_dict()["ndcg"]
    means = dict(comparison.table["model", "ndcg"].rows())
    assert dict(comparison.intervals.filter(metric="ndcg")["model", "value"].rows()) == pytest.approx(means)
    better, worse, _, gain, low, high = comparison.differences.filter(metric="ndcg").row(0)
    assert gain == pytest.approx(means[better] - means[worse])
    assert low < gain < high
    assert comparison.table["ndcg_sd"].min() > 0


def test_repeating_a_split_does_not_narrow_the_intervals(splits):
    once, twice = (compare_rankers(splits[:1] * count, NAMES).differences for count in (1, 2))
    assert twice["low"].to_list() == pytest.approx(once["low"].to_list())


def test_fold_tables_agree_and_state_the_user_bound(splits):
    comparison = compare_rankers(splits[:1], NAMES, max_user_count=25)
    fold = comparison.last_fold
    users = comparison.by_user.filter(model="popular")
    targets = fold.get_targets("popular")
    assert len(users) == 25
    assert "a random 25 of" in fold.notes[0]
    assert len(targets) == users["targets"].sum()
    assert targets["hit"].sum() == fold.get_recommendations("popular")["hit"].sum()
    assert targets["hit"].sum() == pytest.approx(10 * users["precision"].sum())
    assert comparison.by_group.filter(pl.col("group") == "known users")["users"].to_list() == [25, 25]


def test_rating_comparison_fits_each_split_with_its_seed(splits):
    comparison = compare_models(splits[:1] * 2, ["random"], None, seeds=[3, 4])
    train, test = splits[0]
    expected = [palate.evaluate(palate.fit(train, "random", seed=seed), test).rmse for seed in (3, 4)]
    assert comparison.by_fold["rmse"].to_list() == expected
    assert comparison.table["rmse_sd"][0] > 0


def test_comparison_leaves_out_training_events():
    events = pl.DataFrame({"user": "a", "item": list("xxyy"), "time": [1, 2, 3, 4]})
    with pytest.warns(palate.DataWarning, match="Left out 3 test rows"):
        comparison = compare_rankers([(palate.read(events[:3]), palate.read(events))], ["popular"])
    assert comparison.by_user["targets"].to_list() == [1]
