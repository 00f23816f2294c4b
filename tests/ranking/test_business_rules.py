"""Conditions, caps, boosts and groups against plain Python references, and the notes that explain a list."""

import io
from collections import Counter

import numpy as np
import polars as pl
import pytest

import palate

ITEM_COUNT = 500
LONG_ID = 2**53


def get_brand(item):
    return None if item % 50 == 49 else ["Acme", "ACME", "Zenith", "A|B"][item // 125]


@pytest.fixture(scope="module")
def events():
    generator = np.random.default_rng(0)
    users = np.repeat(np.arange(200), 25)
    items = (ITEM_COUNT * generator.random(len(users)) ** 2).astype(int)
    return pl.DataFrame({"user": users, "item": items})


@pytest.fixture(scope="module")
def shop(events):
    ids = range(ITEM_COUNT)
    catalog = {
        "item": ids,
        "title": [f"Product {item} deluxe" for item in ids],
        "brand": [get_brand(item) for item in ids],
        "tags": ["gift, sale" if item < 3 else "home" for item in ids],
        "shelf": [item % 7 for item in ids],
        "barcode": [-LONG_ID - item for item in ids],
    }
    return palate.fit(events, "item-knn", items=pl.DataFrame(catalog))


def list_items(model, *arguments, **keywords):
    return model.recommend(*arguments, **keywords)["item"].to_list()


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        ("brand=acme|zenith", lambda item: get_brand(item) in ("Acme", "ACME", "Zenith")),
        ("brand!='acme' | 'zenith'", lambda item: get_brand(item) in (None, "A|B")),
        ("brand=a|b", lambda item: get_brand(item) == "A|B"),
        ("brand='acme|zenith'", lambda item: False),
        ("item=3|5", lambda item: item in (3, 5)),
        ("tags~GIFT", lambda item: item < 3),
        ("tags!~gift|.*", lambda item: item >= 3),
        (f"barcode={-LONG_ID - 1}", lambda item: item == 1),
    ],
)
def test_where_takes_alternatives_and_substrings(shop, where, predicate):
    expected = set(filter(predicate, range(ITEM_COUNT)))
    assert set(list_items(shop, 1, n=ITEM_COUNT, repeats=True, where=where)) == expected


@pytest.mark.parametrize("limits", [{"brand": 2}, {"brand": 30}, {"brand": 4, "shelf": 1}])
def test_cap_equals_skipping_items_of_the_full_ranking(shop, limits):
    counts = Counter()
    expected = []
    for item in list_items(shop, 1, n=ITEM_COUNT):
        values = {"brand": get_brand(item) and get_brand(item).lower(), "shelf": item % 7}
        keys = [(name, values[name]) for name in limits if values[name] is not None]
        if all(counts[key] < limits[key[0]] for key in keys):
            counts.update(keys)
            expected.append(item)
    caps = [f"{name}:{limit}" for name, limit in limits.items()]
    assert list_items(shop, 1, n=12, cap=caps) == expected[:12]


def test_cap_applies_to_batches_and_the_command(shop, cli):
    expected = list_items(shop, 1, cap="shelf:1")
    assert len(expected) == 7
    assert shop.recommend_all(cap="shelf:1").filter(user=1)["item"].to_list() == expected
    shop.save("shop.palate")
    output = cli("recommend", "shop.palate", "--user", 1, "--cap", "shelf:1").out
    assert pl.read_csv(io.StringIO(output))["item"].to_list() == expected


@pytest.mark.parametrize("factor", [0.001, 1.5, 1000])
def test_boost_reaches_items_beyond_the_first_page(shop, factor):
    scores = dict(shop.recommend(1, n=ITEM_COUNT).select("item", "score").rows())
    boosted = [score * (factor if item < 125 else 50 if item > 490 else 1) for item, score in scores.items()]
    result = shop.recommend(1, boost=[f"item<125:{factor}", "item>490:50"])
    assert result["score"].to_list() == pytest.approx(sorted(boosted, reverse=True)[:10], rel=1e-5)


@pytest.mark.parametrize("where", [None, "item>5"])
def test_group_scores_are_the_geometric_mean(shop, where):
    result = shop.recommend([1, 2], where=where)
    first, second = (shop.rerank(result["item"], user).sort("item")["score"] for user in (1, 2))
    assert len(result) == 10
    assert result.sort("item")["score"].to_list() == pytest.approx(
        (first * second).sqrt().to_list(), rel=1e-4
    )


def test_group_list_is_filled_when_most_candidates_are_disliked(events):
    ratings = events.with_columns(rating=pl.when(pl.col("item") < 400).then(1).otherwise(5))
    model = palate.fit(ratings, effort="quick")
    items = list_items(model, [1, 2], n=20, by="watch")
    assert len(items) == 20
    assert model.predict([(user, item) for user in (1, 2) for item in items])["prediction"].min() > 2.5


def test_notes_explain_a_short_list(shop, events, caplog):
    caplog.set_level("INFO", "palate")
    owned = events.filter(user=1)["item"][0]
    shop.recommend(1, only=[owned], repeats=False, boost="brand=acmee:2")
    assert "no item matches 'brand=acmee'" in caplog.text
    assert f"Left out as already seen: Product {owned} deluxe" in caplog.text


def test_several_watchlists_are_united(shop, cli, tmp_path):
    (tmp_path / "first.csv").write_text("title\nProduct 498 deluxe\nNo Such Product\n")
    (tmp_path / "second.csv").write_text("item\n499\n")
    shop.save("shop.palate")
    options = ["--user", 1, "--repeats", "--only", "first.csv", "--only", "second.csv"]
    _, output, notes = cli("recommend", "shop.palate", *options)
    assert set(pl.read_csv(io.StringIO(output))["item"]) == {498, 499}
    assert "Not matched: 'No Such Product'" in notes
    with pytest.raises(palate.PalateError, match="is an input"):
        shop.recommend_all(
            only=[tmp_path / "first.csv", tmp_path / "second.csv"], out=tmp_path / "second.csv"
        )


def test_basket_skips_unknown_items(shop):
    with pytest.warns(palate.DataWarning, match="9999"):
        result = shop.similar([3, 9999], by="basket")
    assert result.equals(shop.similar(3, by="basket"))
    with pytest.raises(palate.UnknownItemError):
        shop.similar([9999], by="basket")


def test_empty_history_gives_the_users_own_list():
    model = palate.fit(palate.simulate_events(users=200, items=100, events=8000), effort="quick")
    assert model.recommend(1, history=[]).equals(model.recommend(1))


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("cap", "brand"),
        ("cap", "brand:0"),
        ("cap", "brand:1.5"),
        ("cap", "color:2"),
        ("where", "brand=acme|"),
        ("repeats", "false"),
        ("why", np.array([1, 2])),
        ("worst", pl.Series([1])),
        ("trending", []),
        ("by", pl.Series([1, 2])),
        ("history", pl.DataFrame()),
    ],
)
def test_invalid_value_names_its_parameter(shop, parameter, value):
    with pytest.raises(palate.PalateError) as error:
        shop.recommend(1, **{parameter: value})
    assert error.value.parameter == parameter


def test_zero_dimensional_array_is_one_id(shop):
    assert list_items(shop, np.array(1), only=np.array(499), repeats=True) == [499]


@pytest.mark.parametrize("item", [[1, "a"], np.array(1), None])
def test_audience_rejects_anything_but_one_item(shop, item):
    with pytest.raises(palate.InvalidParameterError, match="an id or a title"):
        shop.audience(item)


def test_user_id_with_a_lone_surrogate_is_unknown(shop):
    assert list_items(shop, "\ud800") == list_items(shop, trending=True)
