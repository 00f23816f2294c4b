"""Reading errors that other libraries' users have reported."""

import pandas as pd
import polars as pl
import pytest

import palate
from palate import PalateError
from palate.data.splitting import SPLIT_METHODS


@pytest.fixture
def write_csv_file(tmp_path):
    def write_lines(*lines):
        (tmp_path / "r.csv").write_text("\n".join(lines))
        return tmp_path / "r.csv"

    return write_lines


def read_rows(data, **options):
    return palate.read(data, **options).to_frame().rows()


@pytest.mark.parametrize("other_user", ["2", "bo"])
def test_numeric_and_text_id_are_same_user(write_csv_file, other_user):
    model = palate.fit(write_csv_file("1,10,5", f"{other_user},10,1"), "item-user")
    for user in (1, "1", 1.0):
        assert model.predict([(user, 10)])["prediction", "basis"].row(0) == (5, "both")
    assert model.predict([("01", 10)])["basis"][0] == "item"


def test_read_skips_nan_and_rejects_infinity(write_csv_file):
    ratings = palate.read(write_csv_file("a,x,4", "a,y,nan"))
    assert ratings.values.tolist() == [4] and "1 row with no rating" in ratings.source.notes[0]
    with pytest.raises(PalateError, match="line 3: the rating 'inf'"):
        palate.read(write_csv_file("a,x,4", "a,y,nan", "b,x,inf"))


def test_read_rejects_outliers_unless_scale_is_provided(write_csv_file):
    path = write_csv_file(*(f"u{n % 5},i{n},1" for n in range(20)), "a,i1,200", "b,i2,700")
    with pytest.raises(PalateError, match="line 21: the rating 200 is far.*So is 700.*scale='1,700'"):
        palate.read(path)
    assert palate.fit(path, "item-user", scale="1,700").predict(path)["prediction"].is_between(1, 700).all()


def test_read_keeps_zero_rating(write_csv_file):
    ratings = palate.read(write_csv_file("a,x,0", "a,y,0.05", "b,x,1"), scale="0-1")
    assert ratings.values.tolist() == pytest.approx([0, 0.05, 1])


def test_read_rejects_rating_outside_scale(write_csv_file):
    with pytest.raises(PalateError, match="line 1: the rating 1400 is outside the scale 0 to 1"):
        palate.read(write_csv_file("a,x,1400"), scale=(0, 1))


@pytest.mark.parametrize("method", SPLIT_METHODS)
def test_repeated_pair_is_never_in_both_train_and_test(write_csv_file, method):
    ratings = palate.read(
        write_csv_file("a,x,4,1", *(f"{'abc'[n % 3]},{'xyz'[n // 3]},4,{n + 2}" for n in range(9))),
        feedback="explicit",
    )
    for seed in range(20):
        train, test = (part.to_frame()["user", "item"] for part in palate.split(ratings, method, 0.4, seed))
        assert not pl.concat([train, test]).is_duplicated().any()


def test_read_keeps_latest_rating_of_pair(write_csv_file):
    assert (
        read_rows(write_csv_file("a,x,2,100", "a,x,5,200"))
        == read_rows(write_csv_file("a,x,5,200", "a,x,2,100"))
        == [("a", "x", 5, 200)]
    )
    assert read_rows(write_csv_file("a,x,2,100", "a,x,5,100", "a,x,1,")) == [("a", "x", 5, 100)]
    assert read_rows(write_csv_file("a,x,5", " a ,x,2")) == [("a", "x", 2)]


def test_read_accepts_large_integer_ids(write_csv_file):
    assert palate.read(write_csv_file("3,1,4", "9000000000,1,2")).users.external_ids.to_list() == [
        3,
        9000000000,
    ]


def test_header_headerless_and_frame_inputs_are_equal(write_csv_file):
    frame = pd.DataFrame({"userId": [1], "movieId": [10], "rating": [4]})
    assert (
        read_rows(write_csv_file("userId,movieId,rating", "1,10,4"))
        == read_rows(write_csv_file("1,10,4"))
        == read_rows(frame)
        == [(1, 10, 4)]
    )


def test_predictions_are_invariant_to_renaming_ids():
    frame = palate.simulate(30, 20, 300).to_frame()
    renamed = frame.with_columns(user=pl.format("u{}", 99 - pl.col("user")), item=-pl.col("item"))
    first, second = (
        palate.fit(table, "regularised").predict(table)["prediction"] for table in (frame, renamed)
    )
    assert first.equals(second)
