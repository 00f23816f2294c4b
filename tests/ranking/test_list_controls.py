"""Filters, boosts, diversity, novelty, re-ranking, baskets, audiences and groups."""

import io
import itertools

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate

ITEM_COUNT = 400


@pytest.fixture(scope="module")
def shop():
    """Each user buys within one of four clusters. Lower ids are more popular."""
    generator = np.random.default_rng(0)
    users = np.repeat(np.arange(600), 12)
    items = 4 * (100 * generator.random(len(users)) ** 2).astype(int) + users % 4
    ids = np.arange(ITEM_COUNT)
    catalog = {
        "item": ids,
        "title": [f"Product {index} deluxe" for index in ids],
        "brand": ["Acme" if index >= 390 else None if index == 0 else "Other" for index in ids],
        "price": ids / 10,
        "in_stock": ids % 2 == 0,
        "added": [f"2024-{1 + index % 12:02}-15" for index in ids],
    }
    events = pl.DataFrame({"user": users, "item": items}).unique(maintain_order=True)
    return palate.fit(events, "item-knn", items=pl.DataFrame(catalog))


@pytest.fixture(scope="module")
def films(get_fitted_model):
    return get_fitted_model("bayes")


def get_history(model, user):
    return set(model.ratings.to_frame().filter(pl.col("user") == user)["item"])


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("price<0.3", range(3)),
        (" Price <= 0.3 ", range(4)),
        ("price=0.3", [3]),
        ("brand=acme", range(390, 400)),
        ("brand!='Other'", [0, *range(390, 400)]),
        (["brand==ACME", "in_stock=yes", "price>39.4"], [396, 398]),
        (["added>=2024-12-01", "item<30"], [11, 23]),
        ("brand=acme' OR '1'='1", []),
        ("brand=.*", []),
    ],
)
def test_where_lists_exactly_the_matching_items(shop, where, expected):
    assert set(shop.recommend(1, n=50, repeats=True, where=where)["item"]) == set(expected)
    assert set(shop.similar(200, 50, where=where)["item"]) == set(expected)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("where", "color=red", "columns are item, title, brand, price"),
        ("where", "price", "one comparison"),
        ("where", "price=>3", "one comparison"),
        ("where", "price<3 and brand=acme", "holds numbers"),
        ("where", "price<nan", "holds numbers"),
        ("where", "brand<b", "holds text"),
        ("where", 3, "Give text"),
        ("where", ["price<3"] * 33, "limit"),
        ("boost", "brand=acme", "colon and a factor"),
        ("boost", "brand=acme:-1", "colon and a factor"),
        ("boost", "color=red:2", "no column 'color'"),
        ("diversity", 2, "from 0 to 1"),
        ("novelty", float("nan"), "from 0 to 1"),
        ("history", itertools.count(), "limit"),
        ("history", pl.DataFrame({"item": [1] * 10_001}), "limit"),
    ],
)
def test_invalid_control_names_its_parameter(shop, option, value, message):
    with pytest.raises(palate.InvalidParameterError, match=message) as error:
        shop.recommend(1, **{option: value})
    assert error.value.parameter == option


@pytest.mark.parametrize("worst", [False, True])
@pytest.mark.parametrize("boost_count", [1, 8])
def test_boost_equals_rescaling_every_score(films, worst, boost_count):
    """With `worst`, the scores that rank are negative."""
    scores = dict(films.recommend(1, n=1000, worst=worst).select("item", "score").rows())
    boosts = []
    for offset, item in enumerate(list(scores)[-boost_count:]):
        factor = 1000 * (offset + 1)
        boosts.append(f"item={item}:{factor}")
        scores[item] *= 1 / factor if worst else factor
    expected = sorted(scores, key=scores.get, reverse=not worst)[:5]
    assert films.recommend(1, n=5, worst=worst, boost=boosts)["item"].to_list() == expected


def test_diversity_lowers_shared_users_and_novelty_lowers_popularity(shop):
    def recommend(**controls):
        return shop.recommend(history=[0, 4, 8, 12, 1], **controls)["item"].to_numpy()

    def count_shared_users(items):
        users = shop.ratings.to_frame().filter(pl.col("item").is_in(items))["user"]
        return len(users) - users.n_unique()

    assert count_shared_users(recommend(diversity=0.5)) < count_shared_users(recommend())
    assert recommend(novelty=0.5).mean() > recommend().mean()


def test_batch_lists_equal_single_lists_with_controls(films):
    controls = {"n": 5, "where": "year>1900", "boost": "item<40:2", "diversity": 0.5, "novelty": 0.5}
    lists = films.recommend_all(**controls)
    assert_frame_equal(lists.filter(user=3), films.recommend(3, **controls), rel_tol=1e-4)


def test_rerank_returns_every_candidate_once(shop):
    owned = min(get_history(shop, 1))
    result = shop.rerank([9999, owned, 2, "Product 7 deluxe", 2, 9999], 1)
    assert result.columns == ["rank", "item", "title", "score", "known"]
    assert set(result["item"][:3]) == {owned, 2, 7}
    assert result.row(-1) == (4, 9999, None, None, False)
    assert result["score"].drop_nulls().is_sorted(descending=True)
    assert shop.rerank([], 1).columns == result.columns
    assert shop.rerank([1, 395, 9999], 1, where="brand=acme")["item"].to_list() == [395]
    with pytest.raises(palate.InvalidParameterError, match=r"candidates.*limit"):
        shop.rerank(range(10**9), 1)


def test_rerank_agrees_with_recommend(films):
    expected = films.recommend(1)["item"]
    assert films.rerank(expected.reverse(), 1)["item"].equals(expected)


def test_list_elements_are_not_opened_as_paths(shop, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("item\n1\n")
    assert shop.rerank([str(path)], 1)["known"].to_list() == [False]


@pytest.mark.parametrize(
    "text",
    [
        "Product 2 deluxe\nProduct 7 deluxe\n",
        "title,note\nProduct 2 deluxe,a\nProduct 7 deluxe,b\n",
        "Date,Name,Year,Letterboxd URI\n2024-01-01,Product 2 deluxe,,a\n2024-01-01,Product 7 deluxe,,b\n",
    ],
)
def test_item_files_take_titles_and_watchlists(shop, tmp_path, text):
    path = tmp_path / "watchlist.csv"
    path.write_text(text)
    assert set(shop.rerank(path, 1)["item"]) == {2, 7}
    assert set(shop.recommend(1, only=path)["item"]) == {2, 7}
    assert set(shop.recommend(1, only=[2, 6, 7], exclude=path)["item"]) == {6}


@pytest.mark.parametrize("column", ["session", "position", "time"])
def test_basket_uses_orders_and_not_whole_histories(column):
    orders = [(user, 1_700_000_000 + 2 * user, item) for user in range(20) for item in "ab"[: 1 + user % 2]]
    orders += [(user, 1_700_000_001 + 2 * user, item) for user in range(20) for item in "cd"]
    model = palate.fit(pl.DataFrame(orders, ["user", column, "item"], orient="row"), "popular")
    assert model.similar("a", 1)["item"].to_list() != ["b"]
    assert model.similar("a", 1, by="basket")["item"].to_list() == ["b"]
    assert set(model.similar(["a", "c"], by="basket")["item"]) == {"b", "d"}


@pytest.mark.parametrize("name", ["shop", "films"])
def test_audience_equals_scoring_every_user(request, name):
    model = request.getfixturevalue(name)
    expected = model.recommend_all(1, only=[40]).sort("score", descending=True).head(5)
    audience = model.audience(40, 5)
    assert audience.columns == ["rank", "user", "score"]
    assert audience["user"].to_list() == expected["user"].to_list()
    assert len(model.audience(40, 1000, repeats=True)) == len(model.ratings.users)


@pytest.mark.parametrize("by", [None, "rating"])
def test_group_list_has_no_seen_or_disliked_item(films, by):
    items = films.recommend([1, 2, 3], n=1000, by=by, why=True)["item"]
    assert len(items) >= 10
    for user in 1, 2, 3:
        assert not get_history(films, user) & set(items)
        assert films.predict([(user, item) for item in items])["prediction"].min() > 2.5


def test_group_takes_exports_and_a_list_of_rows_is_one_person(films):
    first, second = [(1, 5), (2, 4)], {3: 5, 4: 4}
    assert films.recommend(ratings=first).equals(films.recommend(ratings=dict(first)))
    items = set(films.recommend(5, ratings=[first, second], n=1000)["item"])
    assert items
    assert not items & ({1, 2, 3, 4} | get_history(films, 5))


def test_reason_never_has_a_negative_effect(films):
    rows = films.recommend(1, why=True).select("item", "because").rows()
    assert any(reasons for _, reasons in rows)
    for item, reasons in rows:
        terms = films.explain(item, 1).filter(pl.col("title").is_in(reasons), part="rating")
        assert (terms["effect"] >= 0).all()


def test_commands_equal_python_calls(shop, cli, tmp_path):
    shop.save(tmp_path / "shop.palate")
    (tmp_path / "items.csv").write_text("item\n5\n9999\n9\n")
    controls = {"where": "price<30", "boost": "in_stock=true:2", "diversity": 0.5, "novelty": 0.5}
    flags = " ".join(f"--{name} {value}" for name, value in controls.items())
    expected_by_command = {
        f"recommend --user 1 --user 2 {flags}": shop.recommend([1, 2], **controls),
        "recommend --user 1 --exclude items.csv": shop.recommend(1, exclude=[5, 9]),
        "rerank items.csv --user 1": shop.rerank([5, 9999, 9], 1),
        "similar 1 5 --by basket": shop.similar([1, 5], by="basket"),
        "audience 5 -n 3": shop.audience(5, 3),
    }
    for command, expected in expected_by_command.items():
        name, *arguments = command.split()
        result = pl.read_csv(io.StringIO(cli(name, "shop.palate", *arguments).out))
        column = "user" if name == "audience" else "item"
        assert result[column].to_list() == expected[column].to_list()
    status, _, message = cli("recommend", "shop.palate", "--user", 1, "--where", "color=red")
    assert status == 2
    assert "--where" in message


def test_session_without_ratings_has_reasons(films):
    reasons = films.recommend(history=[1, 2], why=True)["because"]
    assert (reasons.list.len() > 0).mean() > 0.5
