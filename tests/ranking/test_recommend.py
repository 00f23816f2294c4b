"""One list: its order, its filters and its reasons."""

import logging
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate

ALL_ITEMS_COUNT = 1000
each_order = pytest.mark.parametrize(
    "order", [{}, {"by": "rating"}, {"worst": True}], ids=["watch", "rating", "worst"]
)


@pytest.fixture
def model(get_fitted_model):
    return get_fitted_model("bayes")


@pytest.fixture
def items(model):
    ratings = model.ratings
    return ratings.catalogue.with_columns(item=ratings.items.external_ids, ratings=ratings.item_counts)


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "palate")
    return caplog


def get_user_ratings(model, user):
    return dict(model.ratings.to_frame().filter(user=user)["item", "rating"].rows())


@each_order
@pytest.mark.parametrize("name", ["mean", "regularised", "mf", "bayes"])
def test_top_n_is_prefix_of_full_ranking(name, order, get_fitted_model, info_log):
    model = get_fitted_model(name)
    whole = model.recommend(3, n=ALL_ITEMS_COUNT, **order)
    assert sorted(whole["item"]) == sorted(
        set(model.ratings.items.external_ids) - set(get_user_ratings(model, 3))
    )
    assert whole.columns[:6] == ["user", "rank", "item", "title", "prediction", "score"]
    assert whole["rank"].to_list() == list(range(1, len(whole) + 1))
    assert whole["score"].is_sorted(descending="worst" not in order)
    assert whole["prediction"].equals(model.predict(whole["user", "item"])["prediction"])
    assert f"Only {len(whole)} items qualify" in info_log.text
    assert model.recommend(3, n=7, **order).equals(whole[:7])


def test_only_bayes_with_lists_ranks_by_more_than_rating(model, get_fitted_model, train_test_split):
    assert not model.recommend(3, n=30)["prediction"].is_sorted(descending=True)
    for plain in (
        get_fitted_model("regularised"),
        get_fitted_model("mf"),
        palate.fit(train_test_split[0], sweeps=6, lists=False),
    ):
        assert plain.recommend(3).equals(plain.recommend(3, by="rating"))
        with pytest.raises(palate.PalateError, match="ranks by rating alone"):
            plain.recommend(3, by="watch")


def test_pruning_by_interaction_score_is_exact():
    model = palate.fit(palate.simulate(users=300, items=900, ratings=15_000), rank=4, sweeps=10)
    for query in {"user": 1}, {"user": 2}, {"ratings": {1: 0.5, 2: 0.5, 3: 0.5}}:
        whole = model.recommend(**query, n=ALL_ITEMS_COUNT, by="watch")
        for n in 1, 10, 200:
            assert model.recommend(**query, n=n, by="watch")["item"].equals(whole["item"][:n])


@each_order
def test_filters_remove_items_and_keep_order(order, model, items):
    whole = model.recommend(3, n=ALL_ITEMS_COUNT, **order)
    some, year = whole["item"][:12:2].to_list(), pl.col("year")
    drama, comedy = (pl.col("genres").list.contains(name) for name in ("Drama", "Sci-Fi"))
    one_year = items.filter(item=some[0])["year"][0]
    for options, passes in [
        ({"genre": "drama"}, drama),
        ({"genre": ["Drama", "sci fi"]}, drama | comedy),
        ({"year": one_year}, year == one_year),
        ({"year": "1990s"}, year.is_between(1990, 1999)),
        ({"year": "1985-2005"}, year.is_between(1985, 2005)),
        ({"year": range(1985, 2005)}, year.is_between(1985, 2004)),
        ({"year": "2000-"}, year >= 2000),
        ({"year": (None, 2000)}, year <= 2000),
        ({"min_ratings": 40}, pl.col("ratings") >= 40),
        ({"exclude": some}, ~pl.col("item").is_in(some)),
        ({"exclude": str(some[0])}, pl.col("item") != some[0]),
        ({"seen": some}, ~pl.col("item").is_in(some)),
        ({"seen": [(3, some[0]), (4, some[1])]}, pl.col("item") != some[0]),
        ({"only": [*some, *get_user_ratings(model, 3)]}, pl.col("item").is_in(some)),
        (
            {"genre": "Drama", "year": "1980-", "min_ratings": 5},
            drama & (year >= 1980) & (pl.col("ratings") >= 5),
        ),
    ]:
        expected = whole.filter(pl.col("item").is_in(items.filter(passes)["item"].implode()))[:10]
        assert len(expected), options
        assert_frame_equal(model.recommend(3, **order, **options).drop("rank"), expected.drop("rank"))


@each_order
def test_list_is_empty_if_no_item_is_eligible(order, model):
    for options in {"only": []}, {"year": 1001}, {"min_ratings": 10**9}:
        assert model.recommend(3, why=True, **order, **options).is_empty()
        assert model.recommend_all(**order, **options).schema == model.recommend(3).schema


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("only", "{a}\n{b}\n"),
        ("only", "item\n{a}\n{b}\nnot-an-item\n"),
        ("only", "\ufeffshelf;Item ID\r\n7;{a}\r\n8;{b}\r\n"),
        ("seen", "{a}\n{b}\n"),
        ("seen", "3,{a}\n3,{b}\n4,{c}\n"),
        ("seen", "movieId,userId,rating\n{a},3,1\n{b},3,5\n{c},4,2\n"),
    ],
)
def test_filters_read_files(option, text, model, tmp_path):
    a, b, c, d = model.recommend(3, n=4)["item"]
    (path := tmp_path / "file.csv").write_text(text.format(a=a, b=b, c=c), encoding="utf-8")
    assert (
        model.recommend(3, n=2, **{option: path})["item"].to_list()
        == {"only": [a, b], "seen": [c, d]}[option]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"genre": "Polka"}, "no genre called 'Polka'. Choose from Action"),
        ({"year": "1999-1990"}, "not understood"),
        ({"year": "soon"}, "not understood"),
        ({"min_ratings": -1}, "min_ratings"),
        ({"n": 0}, "n must"),
        ({"by": "luck"}, "luck"),
        ({"by": "watch", "worst": True}, "worst=True"),
        ({"ratings": {1: 4}, "history": [1]}, "cannot extend a group"),
        ({"scale": "1-10"}, "scale="),
        ({"only": pl.DataFrame({"item": ["Alien"]})}, "no item that the model knows"),
        ({"only": pl.DataFrame({"a": [1], "b": [2]})}, "which column"),
    ],
)
def test_recommend_rejects_invalid_options(options, message, model):
    with pytest.raises(palate.PalateError, match=message):
        model.recommend(3, **options)


@pytest.mark.parametrize("options", [{"genre": "Drama"}, {"year": 1999}])
def test_catalog_filter_raises_without_catalog(options, train_test_split):
    with pytest.raises(palate.PalateError, match="items="):
        palate.fit(train_test_split[0].to_frame(), "item").recommend(3, **options)


@pytest.mark.parametrize("name", ["regularised", "mf", "bayes"])
def test_unknown_user_gets_logged_popularity_fallback(name, info_log):
    rows = [(user, "loved", 5) for user in range(40)] + [(user, "hated", 1) for user in range(45)]
    rows += [(user, "fair", 3 + user % 2) for user in range(20)] + [(0, "rare", 5), (1, "rare", 5)]
    model = palate.fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), name)
    listed = model.recommend("nobody", n=2)
    assert listed["user", "item"].rows() == [("nobody", "loved"), ("nobody", "fair")]
    assert "no ratings by user nobody, so these are popular, well-liked items" in info_log.text


@pytest.fixture(scope="module")
def trilogies():
    """Each user watches three of eight trilogies, and likes or dislikes each as a whole."""
    random = np.random.default_rng(0)
    rows = [
        (user, f"{series}{part}", rating)
        for user in range(400)
        for series, rating in zip(random.choice(list("abcdefgh"), 3, False), (5, 4, 1), strict=True)
        for part in (1, 2, 3)
        if random.random() < 0.9
    ]
    return palate.fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), rank=8, sweeps=30)


def test_score_combines_cooccurrence_and_predicted_rating(trilogies):
    listed = trilogies.recommend(ratings={"a1": 5, "a2": 5, "b1": 1, "b2": 1}, n=30, why=True)
    assert listed["item"][0] == "a3" and sorted(listed["because"][0][:2]) == ["a1", "a2"]
    assert listed.filter(item="b3")["score"][0] < listed["score"][0] / 2


def test_one_rating_makes_a_list_personal(trilogies):
    assert sorted(trilogies.recommend(ratings={"c1": 5}, n=2)["item"]) == ["c2", "c3"]


def test_worst_items_are_explained_by_low_ratings(trilogies):
    worst = trilogies.recommend(ratings={"a1": 5, "a2": 5, "b1": 1, "b2": 1}, n=1, worst=True, why=True)
    assert worst["item"][0] == "b3" and sorted(worst["because"][0][:2]) == ["b1", "b2"]


def test_because_by_rating_lists_largest_contributions(model):
    for item, because in model.recommend(3, n=4, by="rating", why=True)["item", "because"].rows():
        parts = model.explain(item, user=3).filter(part="rating").sort("effect", descending=True)
        assert because == parts["title"][:3].to_list()


@each_order
def test_why_does_not_change_the_list(order, model):
    listed = model.recommend(3, why=True, **order)
    assert listed.drop("because").equals(model.recommend(3, **order))
    assert listed["because"].list.len().is_between(1, 3).all()
    assert model.recommend("nobody", why=True, **order)["because"].to_list() == [[]] * 10


def test_clipping_does_not_tie_the_top(model):
    top_ratings = dict.fromkeys(get_user_ratings(model, 3), 5)
    unclipped, clipped = (
        each.recommend(ratings=top_ratings, by="rating") for each in (replace(model, clip=False), model)
    )
    assert unclipped["prediction"][1] > 5 and clipped["prediction"].max() == 5
    assert unclipped["item"].equals(clipped["item"])
