"""Rating matrices, and what the summary line says about inferred columns and dates."""

import logging

import polars as pl
import pytest

import palate
from palate import PalateError


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(text, **options):
        (tmp_path / "r.csv").write_text(text)
        return palate.read(tmp_path / "r.csv", **options).to_frame().rows()

    return read_rows


@pytest.mark.parametrize("corner", ["", "user", "Name"])
@pytest.mark.parametrize("items", [["Up", "It", "Jaws"], ["Up", "1917", "Jaws"], [10, 20, 30]])
def test_labeled_matrix_is_unpivoted(read_rows, corner, items):
    text = f"{corner},{','.join(map(str, items))}\nann,4,,0\nbob,NA,2.5,\n"
    assert read_rows(text) == [("ann", items[0], 4), ("ann", items[2], 0), ("bob", items[1], 2.5)]


def test_matrix_with_items_in_rows_is_transposed(read_rows):
    assert read_rows("movie,ann,bob,cy\nUp,4,,\nIt,,,1\n") == [("ann", "Up", 4), ("cy", "It", 1)]


def test_survey_timestamp_is_the_time_of_each_rating(read_rows):
    text = "Timestamp,Name,Up,It,Jaws\n2021-05-02,ann,4,,\n"
    assert read_rows(text) == [("ann", "Up", 4, 18_749 * 86_400)]


def test_matrix_frame_is_unpivoted():
    frame = pl.DataFrame({"user": [7, 8], "Up": [4, None], "It": [None, 2], "Jaws": [1, None]})
    assert palate.read(frame).to_frame().rows() == [(7, "Up", 4), (7, "Jaws", 1), (8, "It", 2)]


@pytest.mark.parametrize("column_count", [3, 4, 7])
def test_unlabeled_matrix_needs_the_columns_option(read_rows, column_count):
    matrix = [[(2 * row + column) % 5 + 1 for column in range(column_count)] for row in range(12)]
    text = "".join(",".join(map(str, row)) + "\n" for row in matrix)
    with pytest.raises(PalateError, match="columns='matrix'"):
        read_rows(text)
    expected_rows = [
        (user, item, rating) for user, row in enumerate(matrix, 1) for item, rating in enumerate(row, 1)
    ]
    assert read_rows(text, columns="matrix") == expected_rows


@pytest.mark.parametrize(
    "text", [",wer,was,note\n0,1,2,3\n1,1,3,4\n", "wer,was,note,tag\na,1,2,3\nb,1,3,4\n"]
)
def test_long_table_with_unknown_names_is_not_a_matrix(read_rows, text):
    with pytest.raises(PalateError, match="no user"):
        read_rows(text)


def test_summary_names_inferred_rating_and_date_range(read_rows, caplog):
    with caplog.at_level(logging.INFO, "palate"):
        read_rows("user,item,enjoyment,date\n1,2,3,20210502\n1,3,4,0\n2,2,5,20191231\n")
    assert "rating = enjoyment as the only other column" in caplog.messages[0]
    assert "; dated 2019-12-31 to 2021-05-02" in caplog.messages[0]
