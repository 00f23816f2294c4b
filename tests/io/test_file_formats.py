"""Compression, binary formats, workbooks, numeric dates and inferred columns."""

import bz2
import gzip
import io
import lzma
import math
import zipfile
from compression import zstd

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import palate
from palate import PalateError
from palate.data import capstone_split
from palate.utils.options import format_command_flag, use_option_formatter

CSV = b"user,item,rating\n1,2,3\n1,4,5\n"
ROWS = [(1, 2, 3), (1, 4, 5)]
COMPRESSORS = {"bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
MAY_2_2021 = 18_749 * 86_400


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="r.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return palate.read(tmp_path / name, **options).to_frame().rows()

    return read_rows


def make_dated_csv(*times):
    return "user,item,rating,date\n" + "".join(f"{user},1,{user},{time}\n" for user, time in enumerate(times))


@pytest.mark.parametrize("date", ["20210502", "44318", "2021-05-02", MAY_2_2021])
@pytest.mark.parametrize("sentinel", [0, -1])
def test_sentinel_among_dates_is_missing(read_rows, date, sentinel):
    rows = read_rows(make_dated_csv(sentinel, date, sentinel))
    assert [row[3] for row in rows] == [None, MAY_2_2021, None]


@pytest.mark.parametrize(
    ("date", "invalid_cell"),
    [(20210502, 20210231), (20210502, 2021052), (20210502, 202105022), (44318, 443180), ("2021-05-02", 7)],
)
def test_invalid_number_among_dates_is_rejected(read_rows, date, invalid_cell):
    with pytest.raises(PalateError, match=f"line 3: the time '{invalid_cell}' is not a date"):
        read_rows(make_dated_csv(date, invalid_cell, date))


def test_day_numbers_among_text_dates_are_converted(read_rows):
    assert {row[3] for row in read_rows(make_dated_csv("2 May 2021", 44318, 20210502))} == {MAY_2_2021}


def test_counter_from_zero_is_unchanged(read_rows):
    assert [row[3] for row in read_rows(make_dated_csv(0, 1, 2))] == [0, 1, 2]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_ratings_and_catalogue_are_read(tmp_path, suffix):
    (tmp_path / f"ratings.csv.{suffix}").write_bytes(COMPRESSORS[suffix](CSV))
    (tmp_path / f"items.csv.{suffix}").write_bytes(COMPRESSORS[suffix](b"item,title\n2,Up\n4,It\n"))
    ratings = palate.read(tmp_path)
    assert ratings.to_frame().rows() == ROWS
    assert ratings.catalogue["title"].to_list() == ["Up", "It"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression_ratio_limit_and_truncation(read_rows, monkeypatch, suffix):
    monkeypatch.setattr("palate.io.archives._RATIO_CHECK_MIN_BYTES", 2**16)
    with pytest.raises(PalateError, match="over 200 times its size"):
        read_rows(COMPRESSORS[suffix](b"1,2,3\n" * 100_000))
    with pytest.raises(PalateError, match="damaged, truncated"):
        read_rows(COMPRESSORS[suffix](CSV)[:-9])


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather_is_read(read_rows, compression):
    content = pl.read_csv(CSV).write_ipc(None, compression=compression).getvalue()
    assert read_rows(content, "r.feather") == ROWS
    with pytest.raises(PalateError, match="as Feather"):
        read_rows(content[:-20], "r.feather")


@pytest.mark.parametrize("prefix", [b"", b"RDX3\n"], ids=["rds", "RData"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_r_data_error_names_write_csv(read_rows, prefix, compress):
    with pytest.raises(PalateError, match=r"R data file.*write\.csv"):
        read_rows(compress(prefix + b"X\n\0\0\0\3\0\4\4\1"), "r.rds")


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_column_limit_applies_to_columnar_files(read_rows, write):
    content = io.BytesIO()
    write(pl.DataFrame({name: [1] for name in ["user", "item", "rating", *map(str, range(1998))]}), content)
    with pytest.raises(PalateError, match="2,001 columns, over the limit"):
        read_rows(content.getvalue())


def make_workbook(first_sheet_rows, second_sheet_rows, hide_first_sheet=False):
    """Return an XLSX file in which each `#REF!` cell holds the newer error value `#SPILL!`."""
    original = io.BytesIO()
    with xlsxwriter.Workbook(original) as workbook:
        for rows in (first_sheet_rows, second_sheet_rows):
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                if row == "#REF!":
                    sheet.write_formula(index, 0, "=A9", None, row)
                else:
                    sheet.write_row(index, 0, row)
        sheet.activate()
        if hide_first_sheet:
            workbook.worksheets()[0].hide()
    modified = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(modified, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"#REF!", b"#SPILL!"))
    return modified.getvalue()


def test_hidden_sheet_is_ignored(read_rows):
    hidden_rows = [("user", "item", "rating"), (9, 9, 1)]
    assert read_rows(make_workbook(hidden_rows, ROWS, hide_first_sheet=True)) == ROWS


def test_error_cell_on_unused_sheet_is_ignored(read_rows):
    assert read_rows(make_workbook(["#REF!"], [("user", "item", "rating"), *ROWS])) == ROWS
    assert read_rows(make_workbook(ROWS, ["#REF!"])) == ROWS


def test_unreadable_ratings_sheet_is_not_replaced_by_another(read_rows):
    with pytest.raises(PalateError, match="SPILL"):
        read_rows(make_workbook([*ROWS, "#REF!"], [(7, 8, 1)]))


@pytest.mark.parametrize("header", ["user,item,enjoyment", "user_id,movie_id,Bewertung"])
def test_numeric_third_column_is_the_rating(read_rows, header):
    assert read_rows(f"{header}\n1,2,3\n1,4,5\n") == ROWS


@pytest.mark.parametrize("name", ["quantity", "play_count", "position", "session_id", "event", "timestamp"])
def test_third_column_with_another_role_is_not_the_rating(name):
    assert palate.read({"user": [1, 1], "item": [2, 4], name: [3, 5]}).feedback == "implicit"


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("header", ["", "user,item,enjoyment\n"])
@pytest.mark.parametrize(
    ("user", "item"),
    [
        ("Ann Lee", "The Long Film"),
        ("User A", "Item B"),
        ("user 1", "item 2"),
        ("A user B", "A movie title C"),
    ],
)
def test_ids_with_spaces_are_read(read_rows, separator, header, user, item):
    text = f"{header}{user},{item},4\n{user}x,{item},2\n".replace(",", separator)
    assert read_rows(text) == [(user, item, 4), (f"{user}x", item, 2)]


def test_late_decoding_error_uses_active_option_formatter(read_rows):
    with use_option_formatter(format_command_flag), pytest.raises(PalateError, match="--encoding cp1252"):
        read_rows(b"1,2,3\n" * 50_000 + b"\xe9,2,3\n")


def test_capstone_draw_redraws_duplicates_in_large_groups(monkeypatch):
    monkeypatch.setattr(capstone_split, "_R_HASH_THRESHOLD", 100)
    ratings = np.repeat(np.float32([1, 2, 3, 4]), 300)
    groups = capstone_split.assign_quartile_groups(ratings)
    generator = capstone_split.create_r_generator(1)
    expected_rows = set()
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        target_count = len(expected_rows) + math.ceil(len(rows) * 0.4)
        while len(expected_rows) < target_count:
            expected_rows.add(rows[int(len(rows) * generator.random_raw() / 2**32)])
    assert set(np.flatnonzero(capstone_split.draw_capstone_test_mask(ratings, 0.4))) == expected_rows
