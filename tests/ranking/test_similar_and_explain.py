import numpy as np
import polars as pl
import pytest

import palate

NAMES = ["random", "mean", "item", "item-user-time-genre", "regularised", "mf", "bayes"]


@pytest.mark.parametrize("name", ["regularised", "mf", "bayes"])
def test_neighbors_belong_to_same_cluster(name):
    """Each user mostly watches, and likes, one of three kinds of item."""
    random = np.random.default_rng(0)
    rows = [
        (user, item, 5 if item % 3 == user % 3 else 2)
        for user in range(150)
        for item in range(15)
        if random.random() < (0.9 if item % 3 == user % 3 else 0.3)
    ]
    model = palate.fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), name, sweeps=20)
    assert sorted(model.similar(4, n=4)["item"]) == [1, 7, 10, 13]


@pytest.mark.parametrize("name", NAMES)
def test_similar_ranks_all_other_items(name, get_fitted_model):
    model = get_fitted_model(name)
    whole = model.similar(5, n=1000)
    assert whole.columns == ["rank", "item", "title", "score"] and whole["score"].is_sorted(descending=True)
    assert sorted([*whole["item"], 5]) == sorted(model.ratings.items.external_ids)
    assert model.similar(5, n=3, exclude=whole["item"][0])["item"].equals(whole["item"][1:4])


def test_starters_are_distinct_and_begin_with_most_rated(get_fitted_model):
    starters = get_fitted_model("bayes").starters(12)
    assert starters["item"].n_unique() == 12 and starters["ratings"].arg_max() == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "query",
    [{"user": 3}, {"user": "nobody"}, {"ratings": {1: 5, 2: 1, 3: 4}}],
    ids=["user", "unknown", "cold_start"],
)
def test_contributions_sum_to_prediction_without_fold_in_remainder(name, query, get_fitted_model):
    model = get_fitted_model(name)
    for item, prediction in model.recommend(**query, n=3)["item", "prediction"].rows():
        parts = model.explain(item, **query)
        assert parts["part"][0] == "baseline" and parts["part"][-1] == "prediction"
        assert {"time", "remainder"} < set(parts["part"])
        assert [parts["effect"][:-1].sum(), parts["effect"][-1]] == pytest.approx([prediction] * 2, abs=1e-4)
        if query != {"user": 3}:  # The remainder absorbs any error, so it must be 0 for a fold-in.
            assert parts.filter(part="remainder")["effect"][0] == pytest.approx(0, abs=1e-4)


def test_each_rating_has_a_contribution_sorted_by_magnitude(get_fitted_model, train_test_split):
    explained = get_fitted_model("bayes").explain(5, user=3).filter(part="rating")
    own = train_test_split[0].to_frame().filter(user=3)
    assert sorted(explained["item", "rating"].rows()) == sorted(own["item", "rating"].rows())
    assert explained["effect"].abs().is_sorted(descending=True)


@pytest.mark.parametrize("name", ["regularised", "mf", "bayes"])
def test_changing_a_rating_changes_only_its_contribution(name, get_fitted_model):
    low, high = (get_fitted_model(name).explain(5, ratings={1: rating, 2: 2, 3: 4}) for rating in (2, 4))
    effects = [
        dict(parts.filter(pl.col("item").is_not_null())["item", "effect"].rows()) for parts in (low, high)
    ]
    moved = {item: effects[1][item] - effects[0][item] for item in effects[0]}
    assert abs(moved[1]) > 0.01 and moved == pytest.approx({1: moved[5], 2: 0, 3: 0, 5: moved[1]}, abs=1e-5)
    assert high.filter(part="remainder")["effect"][0] == pytest.approx(0, abs=1e-5)


def test_a_known_users_remainder_is_small(get_fitted_model):
    parts = pl.concat(get_fitted_model("bayes").explain(user + 1, user=user) for user in range(1, 40))
    assert parts.filter(part="remainder")["effect"].abs().mean() < 0.1


def test_clipping_is_a_separate_term(get_fitted_model):
    model, top_ratings = get_fitted_model("bayes"), dict.fromkeys(range(1, 60), 5)
    parts = model.explain(model.recommend(ratings=top_ratings, by="rating")["item"][0], ratings=top_ratings)
    assert parts.filter(part="clipping")["effect"][0] < 0
    assert parts["effect"][:-1].sum() == pytest.approx(5, abs=1e-4) and parts["effect"][-1] == 5
