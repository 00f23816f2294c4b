"""The API, through an application in this process."""

import gzip
import io
import json
import logging
import zipfile

import polars as pl
import pytest
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from schemathesis.specs.openapi import checks
from server_fixtures import LETTERBOXD_EXPORT, YEARS_BY_TITLE, get_event_model, get_model_with_titles

import palate
from palate.server import request_schemas, response_schemas
from palate.server.app import create_app

BASE_URL = "http://127.0.0.1"
TITLE_RATINGS = [
    {"title": "The Harbour Lights", "rating": 5},
    {"title": "Señor Winter", "year": 2004, "rating": 1},
]


@pytest.fixture(scope="module")
def model():
    return get_model_with_titles()


@pytest.fixture(scope="module")
def client(model):
    return TestClient(create_app(model), base_url=BASE_URL)


@pytest.fixture(scope="module")
def event_client():
    return TestClient(create_app(get_event_model()), base_url=BASE_URL)


def to_json_rows(frame):
    return json.loads(frame.write_json())


def validate_response(response, schema):
    assert response.status_code == 200, response.text
    schema.model_validate_json(response.text, strict=True)
    return response.json()


def test_predict_routes_match_python_api(client, model):
    pairs = [(3, 7, 1_200_000_000), (3, 99_999, None), (99_999, 7, None)]
    body = {
        "pairs": [dict(zip(("user", "item", "time"), pair, strict=True)) for pair in pairs],
        "at_least": 4,
    }
    batch = validate_response(client.post("/predict", json=body), response_schemas.Predictions)["predictions"]
    assert batch == to_json_rows(model.predict(pairs, at_least=4))
    assert [row["basis"] for row in batch] == ["both", "user", "item"]
    single = validate_response(
        client.get("/predict?user=3&item=7&time=1200000000&at_least=4"), response_schemas.Prediction
    )
    assert single == batch[0] | {"user": "3", "item": "7"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 200},
        {"n": 3, "why": True},
        {"by": "rating", "min_ratings": 20},
        {"worst": True},
        {"year": "1990-", "exclude": [1, 2]},
    ],
    ids=str,
)
def test_recommend_routes_match_python_api(client, model, options):
    expected = to_json_rows(model.recommend(3, **options))
    for response in (
        client.get("/recommend", params={"user": 3, **options}),
        client.post("/recommend", json={"user": 3, **options}),
    ):
        items = validate_response(response, response_schemas.Recommendations)["items"]
        assert expected and items == expected


def test_api_matches_cli_json_output(client, model, cli, tmp_path):
    model.save("m.palate")
    (tmp_path / "my_ratings.csv").write_text(
        "title,year,rating\nThe Harbour Lights,,5\nSeñor Winter,2004,1\n", "utf-8"
    )
    for command_line, response, key in [
        ("recommend --user 3 --why", client.get("/recommend?user=3&why=true"), "items"),
        (
            "recommend --ratings my_ratings.csv",
            client.post("/recommend", json={"ratings": TITLE_RATINGS}),
            "items",
        ),
        ("similar 7", client.get("/similar?item=7"), "items"),
        ("explain 7 --user 3", client.get("/explain?item=7&user=3"), "parts"),
    ]:
        name, *arguments = command_line.split()
        assert json.loads(cli(name, "m.palate", *arguments, "--format", "json").out) == response.json()[key]


SCHEMA_BY_CALL = {
    "recommend": response_schemas.Recommendations,
    "rerank": response_schemas.Reranking,
    "similar": response_schemas.Neighbours,
    "audience": response_schemas.Audience,
}


@pytest.mark.parametrize(
    ("name", "fields", "arguments"),
    [
        ("recommend", {"history": [5, 31]}, "--history session.csv"),
        ("recommend", {"user": 3, "history": [5, 31]}, "--user 3 --history session.csv"),
        ("recommend", {"user": 3, "repeats": False}, "--user 3 --no-repeats"),
        ("recommend", {"trending": True}, "--trending"),
        ("recommend", {"user": [3, 4]}, "--user 3 --user 4"),
        (
            "recommend",
            {"user": 3, "where": ["price<40", "category!=toys"], "boost": "brand=acme:9"},
            "--user 3 --where price<40 --where category!=toys --boost brand=acme:9",
        ),
        (
            "recommend",
            {"user": 3, "diversity": 0.5, "novelty": 0.5},
            "--user 3 --diversity 0.5 --novelty 0.5",
        ),
        ("rerank", {"candidates": [999, 7, 23, 5], "user": 3}, "candidates.csv --user 3"),
        ("similar", {"item": [5, 31], "where": "price<40"}, "5 31 --where price<40"),
        ("similar", {"item": [5, 31], "by": "basket"}, "5 31 --by basket"),
        ("audience", {"item": 5, "n": 4}, "5 -n 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_python_cli_and_api_give_the_same_rows(event_client, cli, tmp_path, name, fields, arguments):
    model = get_event_model()
    model.save("m.palate")
    (tmp_path / "session.csv").write_text("item\n5\n31\n")
    (tmp_path / "candidates.csv").write_text("item\n999\n7\n23\n5\n")
    expected = to_json_rows(getattr(model, name)(**fields))
    assert expected
    responses = []
    if name != "rerank":
        responses.append(event_client.get(f"/{name}", params=fields))
    if name != "audience":
        responses.append(event_client.post(f"/{name}", json=fields))
    for response in responses:
        payload = validate_response(response, SCHEMA_BY_CALL[name])
        assert payload["users" if name == "audience" else "items"] == expected
    assert json.loads(cli(name, "m.palate", *arguments.split(), "--format", "json").out) == expected


def test_group_ranks_an_imported_watchlist(client, model):
    zip_buffer = io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w") as archive:
        archive.writestr("ratings.csv", LETTERBOXD_EXPORT)
        archive.writestr(
            "watchlist.csv",
            "Date,Name,Year,Letterboxd URI\n2024-03-09,Twin Peaks of Salt,2011,https://boxd.it/d\n",
        )
    for content in zip_buffer.getvalue(), b"title,year\nTwin Peaks of Salt,2011\n":
        match = validate_response(client.post("/watchlist/import", content=content), response_schemas.Match)
        assert [row["title"] for row in match["matched"]] == ["Twin Peaks of Salt (2011)"]
    fields = {
        "candidates": [match["matched"][0]["item"], "Twin Peaks of Salt (1971)"],
        "ratings": [TITLE_RATINGS, [{"item": 7, "rating": 5}]],
        "user": 3,
    }
    items = validate_response(client.post("/rerank", json=fields), response_schemas.Reranking)["items"]
    assert items == to_json_rows(model.rerank(**fields))
    assert [row["known"] for row in items] == [True, True]


def test_filters_restrict_items_and_details_adds_metadata(client, model):
    details = validate_response(client.get("/model"), response_schemas.About)
    assert details.items() >= model.details.items()
    genre = details["genres"][0]
    stock = list(range(1, 100))
    body = {
        "ratings": TITLE_RATINGS,
        "genre": [genre],
        "year": "-2010",
        "only": stock,
        "seen": stock[:9],
        "details": True,
    }
    items = validate_response(client.post("/recommend", json=body), response_schemas.Recommendations)["items"]
    assert items
    assert all(genre in row["genres"] and row["year"] <= 2010 and row["item"] in stock[9:] for row in items)
    assert client.post("/recommend", json={"user": 3, "only": []}).json()["items"] == []
    similar_items = validate_response(
        client.post("/similar", json={"item": 7, "only": [1, 2]}), response_schemas.Neighbours
    )["items"]
    assert {row["item"] for row in similar_items} == {1, 2}


def test_unknown_user_gets_recommendations_and_a_note(client):
    payload = client.get("/recommend?user=nobody").json()
    assert len(payload["items"]) == 10 and "nobody" in payload["notes"][0]
    assert client.get("/recommend?user=3").json()["notes"] == []


def test_new_user_contributions_sum_to_recommended_prediction(client):
    user_fields = {
        "ratings": [row | {"rating": 2 * row["rating"]} for row in TITLE_RATINGS],
        "scale": [1, 10],
    }
    top_item = client.post("/recommend", json=user_fields).json()["items"][0]
    parts = validate_response(
        client.post("/explain", json={"item": top_item["item"], **user_fields}), response_schemas.Explanation
    )["parts"]
    assert sorted(part["rating"] for part in parts if part["part"] == "rating") == [1, 5]
    assert sum(part["effect"] for part in parts[:-1]) == pytest.approx(top_item["prediction"], abs=1e-4)


def test_search_tolerates_typos_and_starters_match_python_api(client, model):
    results = validate_response(client.get("/search?q=senor wintr"), response_schemas.Titles)["items"]
    assert (results[0]["title"], results[0]["year"]) == ("Señor Winter (2004)", 2004)
    starters = validate_response(client.get("/starters?n=5"), response_schemas.Titles)["items"]
    assert [row["item"] for row in starters] == model.starters(5)["item"].to_list()


def test_import_accepts_csv_and_zip(client):
    zip_buffer = io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w") as archive:
        archive.writestr("ratings.csv", LETTERBOXD_EXPORT)
    for content in LETTERBOXD_EXPORT.encode(), zip_buffer.getvalue():
        payload = validate_response(client.post("/import", content=content), response_schemas.Match)
        assert {row["title"]: row["rating"] for row in payload["matched"]} == dict(
            zip(YEARS_BY_TITLE, [4.5, 1], strict=False)
        )
        assert [row["title"] for row in payload["unmatched"]] == ["A Film Nobody Made"]


@pytest.mark.parametrize(
    ("url", "body", "status", "field"),
    [
        ("/recommend", None, 422, "user"),
        ("/recommend?user=3&n=4&n=5", None, 422, "n"),
        ("/recommend?user=3&where=colour=red", None, 422, "where"),
        ("/recommend?user=3&where=year", None, 422, "where"),
        ("/recommend?user=3&boost=year>1990", None, 422, "boost"),
        ("/recommend?user=3&novelty=2", None, 422, "novelty"),
        ("/recommend?user=3&user=4&history=1", None, 422, "history"),
        ("/recommend", {"history": [1] * (request_schemas.LIMITS["history"] + 1)}, 422, "history"),
        ("/recommend", {"user": [3, None]}, 422, "user.1"),
        ("/recommend", {"ratings": [TITLE_RATINGS, [{"item": 1}]]}, 422, "ratings.1.0.rating"),
        ("/recommend", {"ratings": [TITLE_RATINGS, []]}, 422, "ratings.1"),
        ("/rerank", {"user": 3}, 422, "candidates"),
        ("/rerank", {"user": 3, "candidates": [1], "where": "year<soon"}, 422, "where"),
        ("/audience?item=Qwxz Vbnm", None, 404, "item"),
        ("/similar?item=7&item=Qwxz Vbnm", None, 404, "item"),
        ("/watchlist/import", b"\x89PNG\0\0", 422, "body"),
        ("/recommend?user=3&n=0", None, 422, "n"),
        (f"/recommend?user=3&n={request_schemas.MAX_N + 1}", None, 422, "n"),
        ("/recommend?user=3&genres=Drama", None, 422, "genres"),
        ("/recommend?user=3&genre=Polka&year=1990", None, 422, "genre"),
        ("/recommend?user=3&year=1999-1990", None, 422, "year"),
        ("/recommend?user=3&by=watch&worst=true", None, 422, "worst"),
        ("/recommend", {"user": 3, "scale": [1, 10]}, 422, "scale"),
        ("/recommend", {"ratings": TITLE_RATINGS, "genre": ["Polka"]}, 422, "genre"),
        ("/recommend", {}, 422, "body"),
        ("/recommend", {"history": [1], "ratings": []}, 422, "body"),
        ("/recommend", {"user": True}, 422, "user"),
        ("/recommend", {"ratings": [{"item": 1, "rating": "good"}]}, 422, "ratings.0.rating"),
        ("/recommend", {"ratings": [{"rating": 3}]}, 422, "ratings.0"),
        ("/recommend", {"ratings": [{"item": 1, "rating": 400}], "n": 3}, 422, "ratings"),
        ("/recommend", {"ratings": TITLE_RATINGS, "scale": [5, 1]}, 422, "scale"),
        (
            "/recommend",
            {"ratings": [{"item": 1, "rating": 3}] * (request_schemas.MAX_RATINGS + 1)},
            422,
            "ratings",
        ),
        ("/recommend", b'{"user": "\\ud800"}', 422, "user"),
        ("/recommend", b'{"ratings": [{"item": 1, "rating": NaN}]}', 422, "ratings.0.rating"),
        ("/recommend", b"{", 422, "body"),
        ("/recommend", b"[" * 100_000, 400, "body"),
        ("/predict", {"pairs": [{"user": 1, "item": 1}] * (request_schemas.MAX_PAIRS + 1)}, 422, "pairs"),
        ("/predict", {"pairs": [{"user": 1, "item": 1}, {"user": 1}]}, 422, "pairs.1.item"),
        ("/similar?item=Qwxz Vbnm", None, 404, "item"),
        ("/similar?item=Twin Peaks of Salt", None, 404, "item"),
        ("/similar?item=7&genre=Polka", None, 422, "genre"),
        ("/explain?item=Qwxz Vbnm&user=3", None, 404, "item"),
        ("/explain", {"item": 7, "ratings": [{"item": 1, "rating": 400}]}, 422, "ratings"),
        ("/import", b"\x89PNG\0\0", 422, "body"),
        ("/import", b"", 422, "body"),
        ("/import", b" " * (request_schemas.MAX_BODY_BYTES + 1), 413, "body"),
        ("/static/../app.py", None, 404, "path"),
        ("/static/%2e%2e/app.py", None, 404, "path"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_error_response_has_expected_status_and_field(client, url, body, status, field):
    if body is None:
        response = client.get(url)
    else:
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = client.post(url, content=content, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["field"]) == (status, field), response.text
    assert response.json()["detail"].startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("url", "expected_field"),
    [
        ("/recommend?user=a&by=watch", "by"),
        ("/recommend?user=a&genre=Drama", "genre"),
        ("/recommend?user=a&year=1990", "year"),
        ("/similar?item=z", "item"),
    ],
)
def test_option_that_the_model_does_not_support_is_reported_as_field(url, expected_field):
    frame = pl.DataFrame({"user": ["a", "b"], "item": ["x", "y"], "rating": [4, 2]})
    client = TestClient(create_app(palate.fit(frame, "item")), base_url=BASE_URL)
    assert client.get(url).json()["field"] == expected_field


def test_rejected_request_calls_the_model_once(client, monkeypatch):
    calls = []

    def reject_min_ratings(model, **keywords):
        calls.append(keywords)
        raise palate.InvalidParameterError("min_ratings", "Too high.")

    monkeypatch.setattr(palate.Model, "recommend", reject_min_ratings)
    response = client.get("/recommend?user=3&n=5&min_ratings=9")
    assert response.json() == {"field": "min_ratings", "detail": "min_ratings: Too high."}
    assert len(calls) == 1


@pytest.mark.parametrize("path", ["/import", "/recommend"])
def test_chunked_body_over_size_limit_returns_413(client, path):
    assert client.post(path, content=(b" " * (1 << 20) for _ in range(9))).status_code == 413


def test_import_rejects_upload_over_decompressed_size_limit(client):
    compressed = gzip.compress(
        b"title,rating\n" + b"Alien,5\n" * (request_schemas.MAX_DECOMPRESSED_BYTES // 8), 1
    )
    assert "decompresses to over" in client.post("/import", content=compressed).json()["detail"]


def test_notes_name_json_fields_instead_of_cli_flags(client):
    body = {"ratings": [*TITLE_RATINGS, {"title": "Absent", "rating": 3}], "only": ["absent"]}
    notes = " ".join(client.post("/recommend", json=body).json()["notes"])
    assert "Not matched:" in notes and "`only`" in notes and "--" not in notes


def test_request_values_are_never_opened_as_paths(client, tmp_path):
    stock = tmp_path / "stock.csv"
    export = tmp_path / "export.csv"
    stock.write_text("item\n7\n")
    export.write_text(LETTERBOXD_EXPORT)
    for field, path in ("only", stock), ("seen", stock), ("exclude", stock), ("ratings", export):
        user_fields = {} if field == "ratings" else {"user": 3}
        assert client.post("/recommend", json={**user_fields, field: str(path)}).json()["field"] == field
    assert client.post("/similar", json={"item": 1, "only": [str(stock)]}).json().get("items", []) == []
    for url in "/import", "/watchlist/import":
        assert "Harbour" not in client.post(url, content=str(export)).text
    assert client.post("/rerank", json={"user": 3, "candidates": str(stock)}).json()["field"] == "candidates"
    (row,) = client.post("/rerank", json={"user": 3, "candidates": [str(stock)]}).json()["items"]
    assert not row["known"]
    for group in [str(export)] * 2, [[str(export)]] * 2:
        assert client.post("/recommend", json={"ratings": group}).json()["field"].startswith("ratings.0")


def test_internal_error_is_logged_without_its_message(client, monkeypatch, caplog):
    monkeypatch.setattr(palate.Model, "recommend", lambda model, user: int(user))
    with caplog.at_level(logging.DEBUG, "palate"):
        assert client.get("/recommend?user=private-name").status_code == 500
    log_messages = [record.getMessage() for record in caplog.records if record.name.startswith("palate")]
    assert "ValueError" in log_messages[0] and "private-name" not in "".join(log_messages)


def test_routes_support_string_ids_without_item_metadata():
    frame = pl.DataFrame({"user": ["007", "7", "7"], "item": ["a", "a", "b"], "rating": [10.0, 60, 100]})
    client = TestClient(create_app(palate.fit(frame, "item-user")), base_url=BASE_URL)
    assert validate_response(client.get("/model"), response_schemas.About)["genres"] == []
    items = validate_response(
        client.get("/recommend?user=007&details=true"), response_schemas.Recommendations
    )["items"]
    assert [(row["item"], row["title"]) for row in items] == [("b", None)]
    assert client.post("/recommend", json={"user": 7}).json()["items"] == []
    assert validate_response(client.get("/search?q=b"), response_schemas.Titles)["items"][0]["item"] == "b"
    assert len(validate_response(client.get("/starters"), response_schemas.Titles)["items"]) == 2


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("[::1]:80", 200),
        ("films.test", 400),
        ("127.0.0.1.films.test", 400),
        ("", 400),
    ],
)
def test_only_loopback_hosts_are_accepted_by_default(client, host, status):
    assert client.get("/model", headers={"host": host}).status_code == status


def test_proxied_request_is_rejected_if_no_token_is_set(client):
    assert client.get("/model", headers={"x-forwarded-for": "192.0.2.1"}).json()["field"] == "Forwarded"


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": ""}, {"allow_host": ["films.test"]}], ids=str
)
@pytest.mark.parametrize("token", ["", "  "])
def test_create_app_requires_token_for_remote_access(model, monkeypatch, options, token):
    monkeypatch.setenv("PALATE_TOKEN", token)
    with pytest.raises(palate.PalateError, match="PALATE_TOKEN"):
        create_app(model, **options)


def test_every_route_except_health_requires_token(model, monkeypatch):
    monkeypatch.setenv("PALATE_TOKEN", "sesame")
    app = create_app(model, allow_host=["films.test"])
    client = TestClient(app, base_url="http://films.test")
    statuses = {route.path: client.get(route.path).status_code for route in app.routes}
    assert statuses.pop("/health") == 200 and set(statuses.values()) == {401} and "/" in statuses
    for invalid_header in "Bearer sesam", "Bearer ", "sesame", "Basic !":
        assert client.get("/model", headers={"authorization": invalid_header}).status_code == 401
    assert client.get("/model", auth=("anyone", "sesame")).status_code == 200
    client.headers["authorization"] = "Bearer sesame"
    assert client.get("/openapi.json").json()["security"]
    assert client.get("/model", headers={"host": "other.test"}).status_code == 400


SCHEMA_CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("get_model", [get_model_with_titles, get_event_model], ids=["ratings", "events"])
def test_responses_conform_to_openapi_schema(get_model, mode):
    client = TestClient(create_app(get_model()), base_url=BASE_URL)
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    schema.app = client.app

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(schema.as_strategy(generation_mode=mode))
    def check_response(case):
        case.call_and_validate(base_url=BASE_URL, checks=SCHEMA_CHECKS, headers={"host": "127.0.0.1"})

    check_response()
