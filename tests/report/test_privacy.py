"""A report reveals no more than docs/report.md says."""

import json

import numpy as np
import polars as pl
import pytest

import palate


def make_rows(format_user_id):
    """Return ratings of 60 users, of whom user `n` has `n + 1`."""
    rng = np.random.default_rng(0)
    return [
        (format_user_id(user), f"item{item}", int(rng.integers(1, 6)))
        for user in range(60)
        for item in range(user + 1)
    ]


@pytest.mark.parametrize(
    ("format_user_id", "marker"),
    [(lambda user: f"member{user}@example.org", "@example.org"), (lambda user: 15550100000 + user, "155501")],
)
def test_identifying_user_ids_are_in_no_output(tmp_path, format_user_id, marker):
    rows = make_rows(format_user_id)
    study = palate.run(rows, holdout=rows[5::9], models=["item-user"], out=tmp_path, tables=True)
    paths = [tmp_path / "report.html", tmp_path / "metrics.json", *tmp_path.glob("tables/*")]
    texts = [path.read_text(encoding="utf-8") for path in paths]
    texts += [json.dumps(chart.spec, default=str) for chart in study.charts.values()]
    assert not any(marker in text for text in texts)

    training_counts = study.model.ratings.to_frame()["user"].value_counts()
    for name in ("per_user", "user_effects"):
        table = study.tables[name].rename({"user": "pseudonym"}).join(study.pseudonyms, "pseudonym")
        assert dict(table.select("user", "ratings").rows()) == dict(training_counts.rows())


@pytest.mark.parametrize("container", [list, tuple, dict])
def test_command_names_data_arguments_without_their_values(container):
    rows = make_rows(int)
    columns = pl.DataFrame(rows, schema=["user", "item", "rating"], orient="row").to_dict(as_series=False)
    data = columns if container is dict else container(rows)
    users = {"user": [0, 1], "city": ["Lyon", "Lyon"]}
    command = palate.explore(data, users=users, scale=(1, 5)).sections[-1].command
    assert command == "palate.explore(ratings, seed=0, users=users, scale=(1, 5))"


def test_count_by_id_averages_groups_of_ten_users():
    study = palate.explore(make_rows(int))
    table = study.tables["user_count_by_id"]
    assert table["users"].to_list() == [10] * 6
    assert table["ratings"].to_list() == [5.5, 15.5, 25.5, 35.5, 45.5, 55.5]
    assert study.pseudonyms is None
    assert study.tables["most_active_users"]["user"][0] == 59
