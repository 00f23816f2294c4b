"""Frames, and the column types that databases give them."""

import sqlite3
from datetime import datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import palate
from palate import PalateError

COLUMNS = {"user": [1, 2], "item": [10, 20], "rating": [4.5, 3.0]}
ROWS = [(1, 10, 4.5), (2, 20, 3.0)]
UUIDS = [UUID(int=1), UUID(int=2**100)]


@pytest.mark.parametrize(
    "data",
    [
        COLUMNS,
        ROWS,
        np.array(ROWS),
        pl.DataFrame(COLUMNS).to_dicts(),
        pl.LazyFrame(COLUMNS),
        pl.DataFrame(ROWS, orient="row"),
        pa.table(COLUMNS),
        pd.DataFrame(ROWS),
        pd.DataFrame(COLUMNS).set_index(["user", "item"]),
        pd.DataFrame(COLUMNS).astype("category"),
        pd.DataFrame(COLUMNS).astype(object),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS).assign(notes=[{"a": 1}, [2]]),
        pd.DataFrame({name: [Decimal(str(value)) for value in values] for name, values in COLUMNS.items()}),
        pl.DataFrame(COLUMNS).cast(pl.Decimal(10, 2)),
        pl.DataFrame(COLUMNS).cast({"rating": pl.String}),
    ],
)
def test_all_frame_types_give_same_rows(data):
    assert palate.read(data).to_frame().rows() == ROWS


@pytest.mark.parametrize(
    "users",
    [
        pl.Series([1, 2], dtype=pl.Int16),
        pl.Series([2**64 - 1, 2], dtype=pl.UInt64),
        pl.Series([-(2**63), 2**53 + 1]),
        pl.Series(["1", "2"]),
        pl.Series(["a", "a "]),
    ],
)
def test_ids_keep_their_type(users):
    frame = pl.DataFrame(COLUMNS).with_columns(user=users)
    for data in (frame, frame.to_pandas(), frame.to_arrow()):
        assert palate.read(data).to_frame()["user"].equals(users, check_dtypes=True)


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(COLUMNS | {"user": UUIDS}),
        pl.DataFrame(COLUMNS | {"user": UUIDS}),
        pa.table(COLUMNS | {"user": pa.array([uuid.bytes for uuid in UUIDS], pa.uuid())}),
        pl.DataFrame(COLUMNS | {"user": pl.Series(list(map(str, UUIDS)), dtype=pl.Categorical)}),
    ],
)
def test_uuid_ids_become_strings(data):
    ratings = palate.read(data)
    assert ratings.users.external_ids.to_list() == list(map(str, UUIDS))
    assert ratings.users.get_index(UUIDS[1]) == 1


def test_time_zones_and_nulls_are_converted():
    noon = datetime(2020, 6, 1, 12, tzinfo=ZoneInfo("Asia/Tokyo"))
    frame = pd.DataFrame(
        {
            "user": pd.array([1, 2, None, 4], "Int64"),
            "item": [1.0, 1.0, 1.0, 2.0],
            "rating": pd.array([4, 2, 3, None], "Float64"),
            "rated_at": [noon, None, noon, noon],
        }
    )
    for data in (frame, pl.from_pandas(frame), frame.astype(object)):
        assert palate.read(data).to_frame().rows() == [(1, 1, 4, noon.timestamp()), (2, 1, 2, None)]


def test_equal_ids_of_mixed_types_are_one_user():
    assert len(palate.read(pd.DataFrame({"user": [1, "1", 1.0], "item": [1, 2, 3], "rating": 4})).users) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COLUMNS | {"user": [1.0, 2.0**60]}, "row 2: the id .* too large to be exact"),
        (COLUMNS | {"user": [[1], [2]]}, "holds lists"),
        (COLUMNS | {"rating": ["4", "good"]}, "row 2: the rating 'good'"),
        (COLUMNS | {"rating": [1]}, "Cannot read this dict"),
        (pl.DataFrame(COLUMNS).clear(), "holds no ratings"),
        (None, "Give a path"),
    ],
)
def test_invalid_frame_is_rejected(data, message):
    with pytest.raises(PalateError, match=message):
        palate.read(data)


def test_sqlite_query_result_is_read():
    database = sqlite3.connect(":memory:")
    database.execute("create table reviews (customer text, product integer, stars numeric, day text)")
    database.executemany("insert into reviews values (?, ?, ?, '1970-01-02')", [("007", 1, 4), ("7", 2, 3.5)])
    ratings = palate.read(pl.read_database("select * from reviews", database), columns="time=day")
    assert ratings.to_frame().rows() == [("007", 1, 4, 86_400), ("7", 2, 3.5, 86_400)]


@pytest.mark.parametrize(
    ("extra_columns", "expected_time"),
    [
        ({"moment": [datetime(1970, 1, 2)] * 2, "release_date": [datetime(1999, 1, 1)] * 2}, 86_400),
        ({"reviewed_at": ["1970-01-02"] * 2, "watch_time": [95, 120]}, 86_400),
        ({"postedOn": [1_500_000_000] * 2}, 1_500_000_000),
        ({"birth_date": ["1970-01-02"] * 2}, None),
        ({"ordered_at": ["1970-01-02"] * 2, "shipped_at": ["1970-01-03"] * 2}, None),
    ],
)
def test_time_column_is_inferred_only_if_unambiguous(extra_columns, expected_time):
    frame = palate.read(COLUMNS | extra_columns).to_pandas()
    assert (frame["time"][0] if "time" in frame else None) == expected_time


def test_feature_names_with_special_characters_are_kept():
    users = {
        "user": [1, 2],
        "^a$:float": [3, 3],
        "b:token": ["x", "x"],
        "b:float": [1, 1],
        "age:float": [9, 9],
    }
    assert palate.read(COLUMNS, users=users).user_features.columns == [
        "^a$:float",
        "b:token",
        "b:float",
        "age",
    ]
