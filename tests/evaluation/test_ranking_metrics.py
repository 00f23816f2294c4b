import json
from dataclasses import replace
from math import log2
from statistics import mean, stdev

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import palate

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")

USER_METRICS = ("ndcg", "recall", "precision", "hit_rate", "mrr")


def make_events(*rows):
    return pl.DataFrame(rows, ["user", "item", "time"][: len(rows[0])], orient="row")


def make_lists(items_by_user):
    rows = [(user, rank, item) for user, items in items_by_user.items() for rank, item in enumerate(items, 1)]
    return pl.DataFrame(rows, ["user", "rank", "item"], orient="row")


def compute_reference_metrics(items, targets, k):
    ranks = [items.index(item) + 1 for item in targets if item in items[:k]]
    ideal_dcg = sum(1 / log2(rank + 2) for rank in range(min(k, len(targets))))
    return {
        "ndcg": sum(1 / log2(rank + 1) for rank in ranks) / ideal_dcg,
        "recall": len(ranks) / len(targets),
        "precision": len(ranks) / k,
        "hit_rate": float(bool(ranks)),
        "mrr": 1 / min(ranks) if ranks else 0,
    }


def compute_reference_group(items_by_user, pairs, k):
    users = {user for user, _ in pairs}
    rows = [
        compute_reference_metrics(items_by_user.get(user, []), {i for u, i in pairs if u == user}, k)
        for user in users
    ]
    return {"users": len(users), "targets": len(pairs)} | {
        name: mean(row[name] for row in rows) for name in USER_METRICS
    }


USERS = st.sampled_from("abcde")
ITEMS = st.sampled_from("pqrstuvw")
PAIRS = st.lists(st.tuples(USERS, ITEMS), min_size=1, max_size=14)


@settings(max_examples=30)
@given(PAIRS, PAIRS, st.dictionaries(USERS, st.lists(ITEMS, min_size=1, max_size=7)), st.booleans())
def test_metrics_equal_reference_implementation(train, test, items_by_user, repeats):
    items_by_user.setdefault(test[0][0], ["p"])
    result = palate.evaluate(
        make_lists(items_by_user),
        make_events(*[(*pair, 1_700_000_001) for pair in test]),
        train=make_events(*[(*pair, 1_700_000_000) for pair in train]),
        n=[1, 4],
        repeats=repeats,
    )
    known_users = {user for user, _ in train}
    catalogue = {item for _, item in train}
    relevant = set(test) if repeats else set(test) - set(train)
    known_targets = {pair for pair in relevant if pair[0] in known_users}
    groups = {"known users": known_targets, "new users": relevant - known_targets}
    if repeats:
        groups |= {"new items": known_targets - set(train), "repeated items": known_targets & set(train)}
    assert result.counts["unknown_item_targets"] == sum(item not in catalogue for _, item in known_targets)
    for k in (1, 4):
        for group, pairs in groups.items():
            if pairs:
                row = result.by_group.filter(ranking="model", k=k, group=group).drop("ranking", "k", "group")
                assert row.row(0, named=True) == pytest.approx(
                    compute_reference_group(items_by_user, pairs, k)
                )
        if known_targets:
            listed = {item for user, _ in known_targets for item in items_by_user.get(user, [])[:k]}
            record = result.to_dict()
            assert record[f"coverage@{k}"] == pytest.approx(len(listed & catalogue) / len(catalogue))
            expected = compute_reference_group(items_by_user, known_targets, k)
            assert record[f"ndcg@{k}"] == pytest.approx(expected["ndcg"])


def test_repeated_test_events_are_one_hit():
    result = palate.evaluate(make_lists({"a": "xyz"}), make_events(*[("a", "x")] * 3), n=3)
    record = json.loads(json.dumps(result.to_dict()))
    assert [record[name] for name in (*USER_METRICS, "coverage")] == pytest.approx([1, 1, 1 / 3, 1, 1, 1])


def test_negative_weight_is_no_target():
    test = pl.DataFrame({"user": "a", "item": ["x", "y"], "weight": [2, -3]})
    record = palate.evaluate(make_lists({"a": "yx"}), test, n=2).to_dict()
    assert (record["targets"], record["mrr"], record["precision"]) == (1, 0.5, 0.5)


def test_tied_scores_do_not_inflate_metrics():
    hit_rates = []
    train = make_events(*[("b", item) for item in "vwxyz"], ("a", "u"))
    model = palate.fit(train, "popular")
    for target in "vwxyz":
        scores = pl.DataFrame({"user": "a", "item": list("vwxyz"), "score": 0.0})
        assert palate.evaluate(scores, make_events(("a", target)), n=2).to_dict()["hit_rate"] == 0
        hit_rates.append(palate.evaluate(model, make_events(("a", target)), n=2).to_dict()["hit_rate"])
    assert hit_rates == [item in model.recommend("a", n=2)["item"] for item in "vwxyz"]
    assert sum(hit_rates) == 2


def test_renaming_items_with_tied_times_changes_no_metric():
    rows = [("a", 30, 100), ("a", 10, 200), ("a", 50, 200), ("a", 20, 200)]
    rows += [("b", 20, 100), ("b", 40, 100), ("b", 10, 200)]
    events = make_events(*rows)
    records = []
    for frame in (events, events.with_columns(item=100 - pl.col("item"))):
        train, test = palate.split(frame, method="last")
        records.append(palate.evaluate(palate.fit(train, "popular"), test, n=1).to_dict())
    assert records[0] == records[1]
    assert records[0]["hit_rate"] > 0


def test_repeated_target_is_ranked_with_repeats_and_counted_without():
    counts = {"y": 9, "x": 8, "z": 5, "w": 1}
    others = [(f"user{index}", item, 1) for item, count in counts.items() for index in range(count)]
    model = palate.fit(make_events(("a", "x", 1), ("a", "y", 2), *others), "popular")
    test = make_events(("a", "x", 3))
    assert palate.evaluate(model, test, n=2, repeats=True).to_dict()["ndcg"] == pytest.approx(
        0.6309, abs=1e-4
    )
    assert model.recommend("a", n=2, repeats=False)["item"].to_list() == ["z", "w"]
    with pytest.warns(palate.DataWarning, match="metrics are empty"):
        record = palate.evaluate(model, test, n=2, repeats=False).to_dict()
    assert (record["unreachable_targets"], record["users"], record["ndcg"]) == (1, 0, None)


def test_only_target_events_are_relevant():
    train = pl.DataFrame({"user": list("abb"), "item": list("xyz"), "event": ["view", "purchase", "view"]})
    test = pl.DataFrame({"user": "a", "item": ["y", "z"], "event": ["view", "purchase"]})
    lists = make_lists({"a": "yz"})
    assert palate.evaluate(lists, test, train=train).to_dict()["mrr"] == 1
    assert palate.evaluate(lists, test, train=palate.read(train, target="purchase")).to_dict()["mrr"] == 0.5


def test_relevant_selects_liked_or_all_ratings():
    test = pl.DataFrame({"user": "a", "item": list("xyz"), "rating": [1, 4, 5]})
    lists = make_lists({"a": "xy"})
    liked = palate.evaluate(lists, test).to_dict()
    assert (liked["mrr"], liked["disliked"]) == (0.5, 0.5)
    assert palate.evaluate(lists, test, relevant="all").to_dict()["mrr"] == 1
    with pytest.raises(palate.InvalidParameterError, match="no ratings"):
        palate.evaluate(lists, test.drop("rating"), relevant="liked")


def test_training_events_are_left_out_or_refused():
    events = make_events(("a", "x", 1), ("a", "x", 2), ("a", "y", 3), ("a", "y", 4))
    model = palate.fit(events[:3], "popular")
    with pytest.warns(palate.DataWarning, match="Left out 3 test rows"):
        result = palate.evaluate(model, events, repeats=True)
    assert (result.seen, result.counts["targets"]) == (3, 1)
    with pytest.raises(palate.PalateError, match="allow_seen=True"):
        palate.evaluate(model, events[:3], repeats=True)
    with pytest.warns(palate.DataWarning, match="cannot be told from rows"):
        palate.evaluate(model, events.drop("time"), repeats=True)


def test_new_users_get_the_unknown_user_list(get_fitted_model):
    model = get_fitted_model("regularised")
    test = pl.DataFrame({"user": 9001, "item": model.recommend(9001, n=3)["item"][2:], "rating": 5})
    groups = palate.evaluate(model, test, ranking=True).by_group.filter(ranking="model")
    assert groups["group", "mrr"].rows() == [("new users", pytest.approx(1 / 3))]


def test_intervals_and_paired_differences_equal_t_intervals():
    ranks = np.random.default_rng(0).integers(1, 4, 30).tolist()
    train = make_events(*[(user, "seen") for user in range(30)], (30, "x"), (31, "x"), (30, "y"), (30, "z"))
    lists = make_lists({user: [*"yz"[: rank - 1], "x"] for user, rank in enumerate(ranks)})
    result = palate.evaluate(lists, make_events(*[(user, "x") for user in range(30)]), train=train)
    values = [1 / rank for rank in ranks]
    margin = 2.0452 * stdev(values) / 30**0.5
    expected = np.array([mean(values), mean(values) - margin, mean(values) + margin])
    record = result.to_dict()
    assert [record["mrr"], record["mrr_low"], record["mrr_high"]] == pytest.approx(expected, abs=1e-3)
    difference = result.differences.filter(metric="mrr")["gain", "low", "high"].row(0)
    assert difference == pytest.approx(expected - 1, abs=1e-3)


def test_random_split_is_evaluated_without_regard_to_time(train_test_split):
    model = palate.fit(train_test_split[0], "item")
    scorer = model.capabilities.scorer
    vars(model)["capabilities"] = replace(model.capabilities, interaction_scorer=scorer.negate_scores())
    test = train_test_split[1].to_frame()
    automatic = palate.evaluate(model, test, ranking=True).to_dict()
    assert automatic == palate.evaluate(model, test, by="watch").to_dict()
    overridden = palate.evaluate(model, test, by="default").to_dict()
    assert (automatic["by"], overridden["by"]) == ("watch", "default")
    assert automatic["ndcg"] != overridden["ndcg"]
    last_times = model.ratings.to_frame().group_by("user").agg(pl.col("time").max())
    for later in (test.with_columns(time=2_000_000_000), test.drop("time").join(last_times, "user")):
        assert palate.evaluate(model, later, ranking=True).protocol["by"] == "default"


@pytest.mark.parametrize("n", [[], 0, [5, 2.5], "10"])
def test_invalid_cutoffs_raise(n):
    with pytest.raises(palate.InvalidParameterError, match=r"^n "):
        palate.evaluate(make_lists({"a": "x"}), make_events(("a", "x")), n=n)
