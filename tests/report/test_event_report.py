"""`palate.run` and `palate.explore` on event logs."""

import json
import re

import numpy as np
import polars as pl
import pytest
from report_captions import assert_states, get_caption

import palate

RANKERS = ["popular", "trending", "repeat", "item-knn", "ease", "hybrid"]
START_TIME = 1_700_000_000


def make_events(event_count, user_count, item_count):
    rng = np.random.default_rng(0)
    users = (rng.random(event_count) ** 2 * user_count).astype(int)
    days = np.sort(rng.integers(60, size=event_count))
    users[-3:] = user_count  # A new user.
    items = (users % 3 * 5 + (rng.random(event_count) ** 3 * item_count).astype(int)) % item_count
    items[-4] = item_count  # A new item.
    columns = {
        "user": [f"member{user}@example.org" for user in users],
        "item": [f"sku{item}" for item in items],
        "time": START_TIME + days * 86_400 + np.arange(event_count),
        "session": [f"token-{user}-{day // 9}" for user, day in zip(users, days, strict=True)],
        "event": rng.choice(["view", "cart", "purchase"], event_count, p=[0.7, 0.2, 0.1]),
    }
    return pl.DataFrame(columns)


@pytest.fixture(scope="module", params=[(3000, 150, 60), (50, 6, 12)], ids=["large", "small"])
def events(request):
    return make_events(*request.param)


@pytest.fixture(scope="module")
def small_events():
    return make_events(400, 30, 25)


@pytest.fixture(scope="module")
def study(events, tmp_path_factory):
    return palate.run(events, out=tmp_path_factory.mktemp("events"), test=0.2, refit=False, tables=True)


def test_run_writes_metrics_lists_and_hybrid_model(study, events):
    metrics = json.loads(study.files["metrics"].read_text(), parse_constant=pytest.fail)
    assert list(metrics["models"]) == RANKERS
    assert metrics["split"]["method"] == "time"
    assert set(metrics["models"]["ease"]) >= {
        "ndcg",
        "recall",
        "precision",
        "hit_rate",
        "mrr",
        "coverage",
        "seconds",
    }
    model = palate.load(study.files["model"])
    assert model.name == "hybrid"

    train, test = (part.to_frame() for part in palate.split(events, method="time", test=0.2))
    lists = pl.read_csv(study.files["recommendations"])
    assert lists.columns == ["user", "rank", "item"]
    assert set(lists["user"]) == set(test["user"])
    recalls = []
    for user in set(test["user"]) & set(train["user"]):
        listed_items = lists.filter(user=user)["item"].to_list()
        assert listed_items == model.recommend(user)["item"].to_list()
        targets = set(test.filter(user=user)["item"])
        recalls.append(len(targets.intersection(listed_items)) / len(targets))
    assert metrics["models"]["hybrid"]["recall"] == pytest.approx(np.mean(recalls))


def test_data_tables_and_captions_match_group_by(study, events):
    tables = study.tables
    assert_states(study.findings[0], events.height, events["user"].n_unique(), events["item"].n_unique())
    per_item = events.group_by("item").agg(events=pl.len(), users=pl.n_unique("user"))
    assert sorted(tables["per_item"].rows()) == sorted(per_item.rows())
    assert_states(get_caption(study, "most_popular_items"), per_item["events"].max())
    assert_states(get_caption(study, "most_repeated_items"), (per_item["events"] - per_item["users"]).max())
    type_counts = events["event"].value_counts(sort=True)
    assert dict(tables["event_types"]["event", "events"].rows()) == dict(type_counts.rows())
    assert_states(get_caption(study, "event_types"), *(type_counts["count"] / events.height))

    by_day = events.group_by(day=pl.from_epoch("time").dt.strftime("%F")).agg(pl.len(), pl.n_unique("user"))
    assert tables["events_over_time"].filter(pl.col("events") > 0).rows() == sorted(by_day.rows())
    assert_states(get_caption(study, "events_over_time"), by_day["len"].max())
    assert_states(get_caption(study, "users_over_time"), by_day["user"].max())
    assert_states(get_caption(study, "events_by_weekday"), tables["events_by_weekday"]["share"].max())

    counts_by_table = {
        "item_count_histogram": per_item["events"],
        "user_count_histogram": events.group_by("user").len()["len"],
        "pair_count_histogram": events.group_by("user", "item").len()["len"],
        "session_sizes": events.group_by("session").agg(pl.n_unique("item"))["item"],
        "sessions_per_user": events.group_by("user").agg(pl.n_unique("session"))["session"],
    }
    for name, counts in counts_by_table.items():
        assert_states(get_caption(study, name), counts.median(), counts.max())
        for label, size, _ in tables[name].rows():
            bounds = [int(bound) for bound in re.findall(r"\d+", label)]
            assert size == counts.is_between(bounds[0], np.inf if "+" in label else bounds[-1]).sum()
    repeat_share = 1 - len(counts_by_table["pair_count_histogram"]) / events.height
    assert_states(next(finding for finding in study.findings if "repeats" in finding), repeat_share)


def test_model_captions_match_tables(study):
    tables = study.tables
    comparison = tables["comparison"].sort("ndcg", descending=True, maintain_order=True)
    assert f"`{comparison['model'][0]}`" in study.findings[1]
    assert_states(study.findings[1], comparison["ndcg"][0])
    assert_states(get_caption(study, "test_ndcg"), comparison["ndcg"][-1], comparison["ndcg"][0])
    groups = tables["quality_by_group"]
    assert groups["group"].to_list() == ["known users", "new users", "new items", "repeated items"]
    assert_states(get_caption(study, "quality_by_group"), *filter(None, groups[RANKERS].max_horizontal()))
    assert tables["targets"]["targets"][-1] == 1
    assert_states(get_caption(study, "targets"), tables["targets"]["share"][-1])
    for name in ("quality_by_history", "quality_by_popularity"):
        assert_states(
            get_caption(study, name),
            *dict.fromkeys([tables[name]["hybrid"].max(), tables[name]["hybrid"].min()]),
        )
    by_history = tables["quality_by_history"]
    for name, ndcg in comparison["model", "ndcg"].rows():
        assert np.average(by_history[name], weights=by_history["users"]) == pytest.approx(ndcg)
    assert tables["quality_by_popularity"]["targets"].sum() == tables["targets"]["targets"][0]


def test_user_and_session_ids_are_in_no_shared_output(study):
    paths = [study.files["report"], study.files["metrics"], *study.files["tables"].iterdir()]
    for path in paths:
        assert not re.search(r"@example\.org|token-\d", path.read_text(encoding="utf-8")), path


def test_every_chart_renders_at_phone_width(page, study):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(study.files["report"].as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart svg").count() == len(study.charts)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.fill("#search", "sku1")
    expected_cells = map(str, study.tables["per_item"].filter(item="sku1").row(0))
    assert page.locator("#search-results td").all_inner_texts()[:3] == list(expected_cells)
    assert page.errors == []


def test_default_split_follows_columns(small_events):
    unordered = small_events.select("user", "item")
    positioned = unordered.with_columns(position=pl.int_range(pl.len()))
    # Every user's events precede the next user's, so the latest tenth has no known user.
    consecutive = pl.DataFrame({"user": np.arange(100) // 5, "item": np.arange(100) % 7})
    consecutive = consecutive.with_columns(time=START_TIME + pl.int_range(pl.len()))
    for data, expected_method in ((positioned, "last"), (unordered, "per-user"), (consecutive, "last")):
        study = palate.run(data, models="popular")
        assert study.metrics["split"]["method"] == expected_method
        assert any("`time` leaves no known user" in line for line in study.findings) == (data is consecutive)


def test_evaluated_models_see_times_only_under_time_split(small_events):
    def get_training_rows(**options):
        return palate.run(small_events, models="trending", **options).model.ratings.to_frame()

    expected = palate.split(small_events, method="last")[0].to_frame()
    rows = get_training_rows(split="last", refit=False)
    assert "time" not in rows
    assert (
        rows["position"].to_list()
        == expected.select(pl.col("time").rank("ordinal").over("user") - 1)["time"].to_list()
    )
    assert not {"time", "position"} & set(get_training_rows(split="per-user", refit=False).columns)
    assert "time" in get_training_rows(split="time", refit=False)
    assert get_training_rows(split="last")["time"].equals(small_events["time"])


def test_cutoff_target_holdout_folds_and_seeds(small_events):
    cutoff = small_events["time"][299]
    study = palate.run(small_events, cutoff=cutoff, target="cart", models="popular")
    assert (study.metrics["split"]["train"], study.metrics["data"]["target"]) == (300, "cart")
    held_out = palate.run(small_events[:300], holdout=small_events[300:], target="cart", models="popular")
    assert held_out.metrics["models"]["popular"]["ndcg"] == study.metrics["models"]["popular"]["ndcg"]
    assert held_out.key_metrics["Events"] == "400"
    assert palate.explore(small_events, cutoff=cutoff).tables["per_item"]["events"].sum() == 300
    for options, table_name in (({"folds": 3}, "folds"), ({"seeds": 3, "split": "per-user"}, "seeds")):
        study = palate.run(small_events, models="popular", **options)
        ndcgs = study.tables[table_name]["ndcg"]
        assert ndcgs.n_unique() == 3
        assert study.metrics["models"]["popular"]["ndcg_sd"] == pytest.approx(ndcgs.std())


@pytest.mark.parametrize(
    ("options", "expected_parameter"),
    [
        ({"models": "bayes"}, "models"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": 2, "folds": 2}, "seeds"),
        ({"cutoff": START_TIME, "split": "last"}, "cutoff"),
    ],
)
def test_run_rejects_invalid_options(small_events, options, expected_parameter):
    with pytest.raises(palate.PalateError) as error:
        palate.run(small_events, **options)
    assert error.value.parameter == expected_parameter


@pytest.mark.parametrize("times", [[START_TIME], [START_TIME] * 3, [START_TIME, None, START_TIME + 5]])
def test_explore_renders_tiny_log_without_nan(times):
    study = palate.explore(pl.DataFrame({"user": "a", "item": "x", "time": times}))
    assert study.tables["overview"]["events"][0] == len(times)
    assert not re.search(
        r"\b(nan|inf|None|ratings?)\b", study.html().split("<script")[0].split("</style>")[1]
    )


def test_explore_treats_ratings_as_events_with_implicit_feedback(small_events):
    rated = small_events.select("user", "item", rating=pl.int_range(pl.len()) % 5 + 1)
    assert palate.explore(rated, feedback="implicit").key_metrics["Events"] == "400"
