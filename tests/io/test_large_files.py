"""The tokenizer of large files must give the results and the errors of the path for small files."""

import warnings
from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate
from palate.io import csv_reader, csv_tokenizer

TIME_FORMATS = [
    "2020-02-{day} 10:30:07",
    "2020-02-{day}",
    "1969-12-{day}T23:59:59.25Z",
    "2020-02-{day}T10:30:07.123456789+05:30",
    "2020-02-{day} 10:30:07.120-08",
    "2020-02-{day} 10:30:07 UTC",
    "1500-02-{day}T10:30:07",
    "15800000{day}",
    "15800000{day}123456789",
    "{day}/02/2020",
]
IRREGULAR_LINES = [
    "",
    ",,,",
    " , , , ",
    "user,item,rating,time",
    "Total,,900,",
    "ann,007,3,",
    "ann,x,,2020-02-03",
    '"ann","a, ""b""","3","2020-02-03"',
    '"",x,3,2020-02-03',
    'ann,5" disk,3,2020-02-03',
    'ann,"two\nlines",3,2020-02-03',
    "zoë, x ,3,2020-02-03",
    "ann,x,3",
    "ann,x,3,2020-02-03,",
    "ann,x,3,2020-02-03,extra",
    "ann,x,good,2020-02-03",
    "ann,x,inf,2020-02-03",
    "ann,x,3,2021-02-29",
    "ann,x,3,2020-02-03T25:00:00",
    "9223372036854775808,x,3,2020-02-03",
]


def make_lines(time_format=TIME_FORMATS[0], id_prefix="id-"):
    random = Random(0)
    return [
        f"{id_prefix}{random.randrange(30)},{id_prefix * random.randrange(7)}{random.randrange(40)},"
        f"{random.randrange(1, 11) / 2},{time_format.format(day=random.randrange(10, 30))}"
        for _ in range(120)
    ]


def read_outcome(path):
    with warnings.catch_warnings(action="ignore", category=palate.DataWarning):
        try:
            data = palate.read(path)
        except palate.PalateError as error:
            return pl.DataFrame(), str(error)
    catalogue = None if data.catalogue is None else data.catalogue.to_dicts()
    return data.to_frame(), (data.source.notes, data.items.external_ids.to_list(), catalogue)


@pytest.fixture
def compare_paths(tmp_path, monkeypatch):
    def compare(lines, separator=",", header="user,item,rating,time"):
        path = tmp_path / "data.csv"
        path.write_text("\n".join([header, *lines]).replace(",", separator), encoding="utf-8")
        expected_frame, expected_details = read_outcome(path)
        parsed_frames = []
        parse_block = csv_tokenizer.BlockTokenizer.parse_block

        def record_block(*args):
            parsed_frames.append(parse_block(*args))
            return parsed_frames[-1]

        monkeypatch.setattr(csv_tokenizer.BlockTokenizer, "parse_block", record_block)
        monkeypatch.setattr(csv_tokenizer, "_MAX_RETAINED_SLOT_COUNT", 64)  # The dictionaries overflow.
        monkeypatch.setattr(csv_reader, "_MIN_TOKENIZER_BYTES", 0)
        monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1000)
        frame, details = read_outcome(path)
        assert any(parsed is not None for parsed in parsed_frames)
        assert details == expected_details
        assert_frame_equal(frame, expected_frame)

    return compare


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_time_formats(compare_paths, time_format):
    compare_paths(make_lines(time_format))


@pytest.mark.parametrize("separator", ["::", "\t", ";", " "])
def test_separators(compare_paths, separator):
    compare_paths(make_lines("15800000{day}", id_prefix=""), separator)


@pytest.mark.parametrize("line", IRREGULAR_LINES)
def test_irregular_line(compare_paths, line):
    lines = make_lines()
    compare_paths([*lines[:70], line, *lines[70:]])


def test_log_with_attributes_and_repeated_header(compare_paths):
    header = "user,item,session,event,title,price"
    lines = [f"u{row % 9},i{row % 7},s{row // 4},view,T{row % 7},{row % 5 or ''}" for row in range(200)]
    compare_paths([*lines[:90], header, *lines[90:]], header=header)
