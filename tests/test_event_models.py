"""Models of event logs, through Python, the command and the server."""

import json
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from polars.testing import assert_frame_equal

import palate
from palate.server import response_schemas
from palate.server.app import create_app


@pytest.fixture(scope="module")
def events():
    return palate.simulate_events(users=150, items=80, events=4000)


@pytest.fixture(scope="module")
def model(events):
    return palate.fit(events)


@pytest.fixture(scope="module")
def model_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "shop.palate"
    model.save(path)
    return path


@pytest.fixture(scope="module")
def client(model_path):
    with TestClient(create_app(model_path), base_url="http://127.0.0.1") as client:
        yield client


def get_history(model, user=None, ratings=None, history=None):
    query, _ = model._query_parser.parse_query(user, ratings, history, None, None)
    return query.history, model.ratings.items.decode(query.history.item_indices).to_list()


def test_default_model_follows_the_feedback(model, train_test_split):
    assert (model.name, model.allows_repeats) == ("hybrid", True)
    assert model.recommend(1).columns == ["user", "rank", "item", "title", "score"]
    as_events = palate.fit(train_test_split[0].to_frame(), feedback="implicit")
    assert (as_events.name, as_events.allows_repeats) == ("hybrid", False)


def test_rating_operations_on_a_log_raise(events, model):
    with pytest.raises(palate.InvalidParameterError, match="event log") as error:
        palate.fit(events, "bayes")
    assert error.value.parameter == "model"
    with pytest.raises(palate.PalateError, match="predicts no ratings"):
        model.predict([(1, 1)])
    with pytest.raises(palate.InvalidParameterError, match="cannot change"):
        model.update(events, target="cart")


def test_details_give_newest_event_and_checksum(events, model_path):
    loaded = palate.load(model_path)
    details = loaded.details
    assert (details["feedback"], details["scale"], details["updates"]) == ("implicit", None, 0)
    newest_time = datetime.fromtimestamp(events.timestamps.max(), UTC)
    assert datetime.fromisoformat(details["newest_event"]) == newest_time
    assert len(details["checksum"]) == 32
    assert loaded.update(forget=[1]).details["checksum"] is None


@pytest.mark.parametrize(
    "text",
    [
        "5\n3\n5\n",
        "item\n5\n3\n5\n",
        "5,view\n3,cart\n5,view\n",
        "5,2024-01-01,view\n3,2024-01-02,cart\n5,2024-01-03,view\n",
        "\ufeffEvent;Item ID;Time\r\nview;5;2024-01-03\r\nCart;3;2024-01-02\r\nview;5;2024-01-01\r\n",
    ],
)
def test_history_file_equals_list_of_ids(model, tmp_path, text):
    (tmp_path / "session.csv").write_bytes(text.encode())
    history, items = get_history(model, history=tmp_path / "session.csv")
    assert items == [5, 3, 5] and history.is_ordered
    assert_frame_equal(model.recommend(history=tmp_path / "session.csv"), model.recommend(history=[5, 3, 5]))


def test_history_extends_the_events_of_a_user(model):
    _, own_items = get_history(model, user=1)
    history, items = get_history(model, user=1, history=[(9, None, "cart"), 4])
    assert items == [*own_items, 9, 4]
    assert history.event_types[-2:].tolist() == [model.ratings.event_type_names.index("cart"), -1]
    assert (np.diff(history.positions[-3:]) > 0).all()


def test_dates_of_ratings_order_the_history(get_fitted_model, tmp_path):
    model = get_fitted_model("item")
    (tmp_path / "dated.csv").write_text("item,rating,date\n1,4,2024-03-01\n2,5,2024-01-01\n3,3,2024-02-01\n")
    history, items = get_history(model, ratings=tmp_path / "dated.csv")
    assert (items, history.ratings.tolist(), history.is_ordered) == ([2, 3, 1], [5, 3, 4], True)
    assert history.timestamps[0] == 1_704_067_200
    assert not get_history(model, ratings={1: 4, 2: 5})[0].is_ordered


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("ratings.csv", "Date,Name,Year,Letterboxd URI,Rating\n2024-01-01,Up,2009,x,4\n"),
        (
            "imdb.csv",
            "Const,Your Rating,Date Rated,Title,Year,Release Date\ntt7,8,2024-01-01,Up,2009,2009-05-13\n",
        ),
        (
            "ratings.json",
            '[{"rated_at": "2024-01-01T00:00:00.000Z", "rating": 8, '
            '"movie": {"title": "Up", "year": 2009, "ids": {"trakt": 1}}}]',
        ),
    ],
)
def test_dates_of_exports_reach_the_history(tmp_path, file_name, text):
    items = pl.DataFrame({"item": [1, 2], "title": ["Up (2009)", "Heat (1995)"]})
    model = palate.fit([(1, 1, 4), (1, 2, 2)], "item", items=items)
    (tmp_path / file_name).write_text(text)
    assert get_history(model, ratings=tmp_path / file_name)[0].timestamps.tolist() == [1_704_067_200]


@pytest.mark.parametrize(
    ("feedback", "name"), [("explicit", "bayes"), ("explicit", "ease"), ("implicit", "hybrid")]
)
def test_reasons_never_name_a_disliked_item(get_fitted_model, model, feedback, name):
    model = get_fitted_model(name) if feedback == "explicit" else model
    lists = model.recommend(ratings={1: 5, 2: 1, 3: 2}, n=200, why=True, repeats=False)
    assert set(lists["because"].explode().drop_nulls()) == set(model.match({1: 5}).matched["title"])
    assert not {1, 2, 3} & set(lists["item"])


def test_similar_discounts_users_who_touch_everything():
    pairs = [(user, item) for user in range(4) for item in ("red clock", "blue clock")]
    pairs += [
        (user, item)
        for user in range(4, 10)
        for item in ("red clock", "cake stand", *map(str, range(user * 200, user * 200 + 200)))
    ]
    model = palate.fit(pl.DataFrame(pairs * 2, ["user", "item"], orient="row"))
    assert model.similar("red clock", 1)["item"].to_list() == ["blue clock"]


def test_compiled_batch_equals_single_lists():
    model = palate.fit(palate.simulate_events(users=1600, items=1500, events=16_000))
    for repeats in (False, True):
        lists = model.recommend_all(repeats=repeats)
        for user in range(1, 1600, 40):
            assert_frame_equal(lists.filter(user=user), model.recommend(user, repeats=repeats))


def test_commands_on_a_log(cli, events, tmp_path):
    events.to_frame().write_csv(tmp_path / "log.csv")
    (tmp_path / "session.csv").write_text("item\n5\n3\n")
    assert cli("split", "log.csv", "--method", "last", "--out", "parts").status == 0
    assert "hybrid" in cli("fit", "parts/train.csv", "--target", "purchase", "--out", "m.palate").err
    assert json.loads(cli("info", "m.palate").out)["target"] == "purchase"
    result = cli("recommend", "m.palate", "--history", "session.csv", "--no-repeats", "--format", "json")
    expected = palate.load(tmp_path / "m.palate").recommend(history=[5, 3], repeats=False)
    assert [row["item"] for row in json.loads(result.out)] == expected["item"].to_list()
    assert cli("recommend", "m.palate", "--trending", "--user", 1).status == 2
    assert cli("recommend", "m.palate", "--all", "--out", "lists.csv").status == 0
    assert "ndcg" in cli("evaluate", "m.palate", "parts/test.csv", "-n", 5, "-n", 10).out
    assert "ndcg" in json.loads(cli("evaluate", "lists.csv", "parts/test.csv", "--format", "json").out)
    assert cli("update", "m.palate", "parts/test.csv", "--out", "m.palate").status == 0
    assert json.loads(cli("info", "m.palate").out)["ratings"] == len(events)


@pytest.mark.parametrize(
    ("url", "body", "expected"),
    [
        ("/model", None, response_schemas.About),
        ("/recommend?user=1&why=true&repeats=false&details=true", None, response_schemas.Recommendations),
        ("/recommend?history=3&history=5", None, response_schemas.Recommendations),
        ("/recommend?trending=true", None, response_schemas.Recommendations),
        ("/recommend", {"trending": True}, response_schemas.Recommendations),
        (
            "/recommend",
            {"user": 1, "history": [3, {"item": 5, "time": 10**9, "event": "cart"}]},
            response_schemas.Recommendations,
        ),
        ("/recommend", {"ratings": [{"item": 1, "rating": None}]}, response_schemas.Recommendations),
        ("/similar?item=1", None, response_schemas.Neighbours),
        ("/explain", {"item": 1, "history": [2]}, response_schemas.Explanation),
        ("/search?q=1", None, response_schemas.Titles),
        ("/starters", None, response_schemas.Titles),
        ("/match", {"ratings": [{"item": 1, "rating": 4}]}, response_schemas.Match),
        ("/predict?user=1&item=1", None, 422),
        ("/predict", {"pairs": [{"user": 1, "item": 1}]}, 422),
        ("/recommend?user=1&worst=true", None, 422),
        ("/recommend", {"user": 1, "trending": True}, 422),
        ("/recommend", {"history": "session.csv"}, 422),
    ],
)
def test_server_answers_for_a_log(client, url, body, expected):
    response = client.get(url) if body is None else client.post(url, json=body)
    assert response.status_code == (expected if isinstance(expected, int) else 200)
    if not isinstance(expected, int):
        expected.model_validate(response.json())
