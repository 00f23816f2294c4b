"""Round trips through the writers, merging and deleting users."""

import csv
import io
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import palate
from palate import PalateError
from palate.data.merge import delete_users, merge_interactions
from palate.ingest.split_writer import write_split
from palate.io.writers import write_csv, write_table

AMBIGUOUS_IDS = [
    "NA",
    "7",
    "007",
    "7.0",
    "1e+05",
    "3e3",
    "-5",
    "-",
    "user",
    "rating",
    "1,994",
    "1.23457E+12",
    "#",
]
TEXT_IDS = st.sampled_from(AMBIGUOUS_IDS) | st.text("=+-@'\" ,;\t\n:|07.aé\\#\u00a0", min_size=1, max_size=4)
IDS = st.sampled_from([TEXT_IDS, st.integers(-(2**63), 2**63 - 1), st.integers(0, 9)])
TIMES = st.none() | st.integers(10**8, 10**10)


@st.composite
def draw_rows(draw):
    row = st.tuples(draw(IDS), draw(IDS), st.floats(-5, 5, width=32), TIMES)
    return draw(st.lists(row, min_size=1, max_size=6))


@settings(max_examples=150)
@given(rows=draw_rows(), suffix=st.sampled_from(["csv", "csv", "parquet"]))
def test_written_table_round_trips(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.mktemp("written") / f"r.{suffix}"
    written = palate.read(rows, columns="user,item,rating,time").to_frame()
    write_table(written, path)
    as_text = pl.col("user", "item").cast(pl.String)
    assert palate.read(path).to_frame().with_columns(as_text).equals(written.with_columns(as_text))


def test_write_csv_escapes_formulas_but_not_numbers():
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-5", "plain"]
    stream = io.BytesIO()
    write_csv(
        pl.DataFrame({"=name": texts, "item": texts, "list": [[text] for text in texts], "n": -1.5}), stream
    )
    header, *rows = csv.reader(io.StringIO(stream.getvalue().decode()))
    assert header[0] == "'=name"
    assert rows == [[cell, cell, cell, "-1.5"] for cell in ["'" + text for text in texts[:6]] + texts[6:]]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_write_table_is_atomic(tmp_path, name):
    def iter_blocks(should_interrupt):
        yield from (pl.DataFrame({"n": [number]}) for number in range(3))
        if should_interrupt:
            raise KeyboardInterrupt

    write_table(iter_blocks(False), tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        write_table(iter_blocks(True), tmp_path / name)
    assert (pl.read_csv if name == "t.csv" else pl.read_parquet)(tmp_path / name)["n"].to_list() == [0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 1


def test_written_split_round_trips_with_side_tables(tmp_path):
    ratings = palate.simulate(30, 200, 300)
    ratings = replace(
        ratings,
        catalogue=ratings.catalogue.with_columns(title="=" + pl.col("title")),
        user_features=pl.DataFrame({"age": np.arange(30.0) % 5, "job": ["@home", "cook"] * 15}),
        tags=pl.DataFrame(
            {"user": np.int32([-1, 0]), "item": np.int32([5, 150]), "tag": "+1", "time": [None, 9]}
        ),
    )
    train, test = palate.split(ratings)
    write_split(train, test, tmp_path)
    reloaded = palate.read(tmp_path / "train.csv", users=tmp_path / "users.csv")
    assert reloaded.to_frame().equals(train.to_frame()) and np.array_equal(
        reloaded.item_indices, train.item_indices
    )
    for table in ("catalogue", "user_features", "tags"):
        assert getattr(reloaded, table).equals(getattr(train, table))
    assert palate.read(tmp_path / "test.csv").to_frame().equals(test.to_frame())
    with pytest.raises(PalateError, match="items.csv is left from other data"):
        write_split(*palate.split(ratings.to_frame()), tmp_path)


SMALL_TABLES = st.lists(
    st.tuples(st.integers(0, 4), st.sampled_from("abc"), st.integers(1, 5), st.none() | st.integers(1, 3)),
    min_size=1,
)


@settings(max_examples=60)
@given(first=SMALL_TABLES, second=SMALL_TABLES)
def test_merge_matches_dict_reference(first, second):
    old, batch = (
        palate.read(rows, columns="user,item,rating,time", feedback="explicit") for rows in (first, second)
    )

    def convert_to_dict(ratings):
        return {row[:2]: (*row, None)[2:4] for row in ratings.to_frame().rows()}

    expected = convert_to_dict(old)
    for pair, (rating, time) in convert_to_dict(batch).items():
        previous_time = expected.get(pair, (None, None))[1]
        if time is None or previous_time is None or time >= previous_time:
            expected[pair] = rating, time or previous_time
    change = merge_interactions(old, batch)
    assert list(convert_to_dict(change.ratings).items()) == list(expected.items())
    assert change.added_count == len(expected) - len(old)
    assert change.changed_count == sum(
        expected[pair][0] != rating for pair, (rating, _) in convert_to_dict(old).items()
    )
    repeated = merge_interactions(change.ratings, batch)
    assert (repeated.added_count, repeated.changed_count) == (0, 0) and convert_to_dict(
        repeated.ratings
    ) == expected


def test_merge_appends_new_ids_and_metadata():
    old = palate.read([(1, 10, 4), (2, 20, 2)], items={"item": [10, 20], "title": ["A", "B"]})
    batch = palate.read([("2", "x", 5), ("z", "10", 1)], items={"item": ["x", "20"], "title": ["X", "Bee"]})
    change = merge_interactions(old, batch)
    assert change.ratings.to_frame().rows() == [("1", "10", 4), ("2", "20", 2), ("2", "x", 5), ("z", "10", 1)]
    assert change.ratings.catalogue["title"].to_list() == ["A", "Bee", "X"]
    assert change.previous_user_indices.tolist() == change.previous_item_indices.tolist() == [0, 1, -1]
    assert str(change.ratings.scale) == "1 to 5" and len(old) == 2


def test_merge_rejects_out_of_scale_batch_unless_scale_is_provided():
    old = palate.simulate(30, 30, 500)
    for rating in (10, 80):
        with pytest.raises(PalateError, match=f"user 1 and item 2: the rating {rating} is outside"):
            merge_interactions(old, palate.read([(1, 2, rating)]))
    assert merge_interactions(old, palate.read([(999, 2, 80)], scale="0-100")).ratings.scale.high == 100
    with pytest.raises(PalateError, match="outside the scale 1 to 5"):
        merge_interactions(palate.read([(1, 1, 3)], scale="1-5"), palate.read([(1, 2, 6)]))


def test_delete_users_removes_ratings_features_and_tags(tmp_path):
    (tmp_path / "ratings.csv").write_text("1,x,4\n2,y,2\n1,y,3\n")
    (tmp_path / "users.csv").write_text("user,age\n1,40\n2,40\n")
    (tmp_path / "tags.csv").write_text("user,item,tag\n1,x,gone\n2,y,kept\n")
    change = delete_users(palate.read(tmp_path, users=tmp_path / "users.csv"), pl.Series(["1", "nobody"]))
    remaining = change.ratings
    assert remaining.to_frame().rows() == [(2, "y", 2)] and remaining.users.external_ids.to_list() == [2]
    assert remaining.user_features.item() == 40 and remaining.tags.rows() == [(0, 1, "kept", None)]
    assert (
        change.removed_count,
        change.previous_user_indices.tolist(),
        change.previous_item_indices.tolist(),
    ) == (2, [1], [0, 1])
