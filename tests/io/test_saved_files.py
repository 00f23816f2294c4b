"""Real-world file variants give the same ratings as clean CSV, or an error that names the cause."""

import gzip
import io
import logging
import tarfile
import zipfile
from datetime import UTC, datetime

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import palate
from palate import PalateError
from palate.ingest.reader import read_pairs

SECONDS_PER_DAY = 86_400
ROWS = [
    (1, 10, 4.5, 18_334 * SECONDS_PER_DAY),
    (1, 20, 3.0, 18_355 * SECONDS_PER_DAY),
    (2, 10, 0.5, 18_400 * SECONDS_PER_DAY),
]
HEADER = "user,item,rating,time\n"
BODY = "".join(f"{user},{item},{rating},{time}\n" for user, item, rating, time in ROWS)
CLEAN_CSV = HEADER + BODY


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="r.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return palate.read(tmp_path / name, **options)

    return read_content


def get_rows(ratings):
    return ratings.to_frame().rows()


def map_lines(transform, text=CLEAN_CSV):
    return "".join(transform(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def quote_cells(text):
    return map_lines(lambda _, line: ",".join(f'"{cell}"' for cell in line.split(",")), text)


CSV_VARIANTS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: map_lines(lambda _, line: "  " + line.replace(",", "   "), text),
    "colons": lambda text: text.replace(",", "::"),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal comma": lambda text: quote_cells(text).replace(".", ","),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line feed": str.rstrip,
    "quotes": quote_cells,
    "padding": lambda text: text.replace(",", " , "),
    "padded quotes": lambda text: quote_cells(text).replace(",", ", "),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n  \n"),
    "title": lambda text: "Ratings\nExported on Monday, by the shop\n\n" + text,
    "padded title": lambda text: "Ratings,,,\n,,,\n" + text,
    "comment": lambda text: "# made in 2020\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize("header", [HEADER, "User_ID,movieId,STARS,Rated-At\n", ""])
def test_csv_variant_gives_same_rows(read_content, variant, header):
    assert get_rows(read_content(CSV_VARIANTS[variant](header + BODY))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        map_lines(lambda _, line: ",".join(reversed(line.split(",")))),
        map_lines(lambda number, line: f"{number - 1 if number else ''},{line}"),
        map_lines(lambda number, line: f"{number if number else 'id'},{line},note"),
        map_lines(lambda number, line: (f'"{number}" ' if number else "") + line.replace(",", " ")),
        HEADER + BODY.replace("\n2,", f"\n{HEADER}2,"),
        "User ID\tMovie ID\tStars\tRated At\n" + BODY.replace(",", "\t"),
        "User ID, Movie ID, Stars, Rated At\n" + BODY.replace(",", ", "),
        "0,1,2,3\n" + BODY,
        map_lines(lambda number, line: f"{number - 1 if number else ''},{line}", "0,1,2,3\n" + BODY),
        map_lines(lambda number, line: f'"{number or ""}",{line}', "V1,V2,V3,V4\n" + BODY),
        map_lines(lambda number, line: f"{number - 1 if number else ''} {line.replace(',', ' ')}"),
        CLEAN_CSV + "Total,,8 in all,\n",
        CLEAN_CSV.replace("1,10", "1.0,10.0").replace("1,20", "1.0,20.0").replace("2,10", "2.0,10.0"),
    ],
    ids=[
        "reversed",
        "index",
        "extra columns",
        "write.table",
        "joined files",
        "spaces in names",
        "spaces all over",
        "pandas with no names",
        "pandas with no names and an index",
        "R with no names",
        "pandas with spaces",
        "footer",
        "float ids",
    ],
)
def test_extra_columns_and_rows_are_ignored(read_content, text):
    assert get_rows(read_content(text)) == ROWS


@pytest.mark.parametrize(
    "date_format",
    [
        lambda time: f"{time.timestamp() * 1000:.0f}",
        lambda time: f"{time.timestamp() * 10**9:.0f}",
        lambda time: f"{time.timestamp():.1f}",
        lambda time: f"{time.timestamp():,.0f}",
        lambda time: f"{time.timestamp() / SECONDS_PER_DAY + 25_569:.0f}",
        *[
            "%Y-%m-%d",
            "%Y%m%d",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%Y-%m-%dT%H:%M:%SZ",
        ],
        *["%Y-%m-%d 02:30:00.000+02:30", "%m/%d/%Y 12:00 AM", "%a %b %d %H:%M:%S %Y", "%Y-%m-%d %H:%M UTC"],
        "%a, %d %b %Y %H:%M:%S +0000",
    ],
)
def test_date_format_is_parsed(read_content, date_format):
    times = [datetime.fromtimestamp(row[3], UTC) for row in ROWS]
    cells = [date_format(time) if callable(date_format) else time.strftime(date_format) for time in times]
    lines = [
        f'{user},{item},{rating},"{cell}"' for (user, item, rating, _), cell in zip(ROWS, cells, strict=True)
    ]
    assert get_rows(read_content("\n".join(["user,item,rating,date", *lines]))) == ROWS


def test_serial_days_are_distinguished_from_small_timestamps(read_content):
    assert read_content(HEADER + "a,x,4,43924.5\nb,x,4,\n").timestamps[0] == 18_355.5 * SECONDS_PER_DAY
    assert read_content(HEADER + "a,x,4,43924\nb,x,4,20200403\n").timestamps.tolist() == [43924, 20200403]


def test_title_column_is_metadata_only_if_determined_by_item(read_content):
    text = "user,item,rating,title\na,1,4,Up\nb,1,4,{}\nc,1,4,{}\n"
    assert read_content(text.format("Up", "Up!")).catalogue.item() == "Up"
    assert read_content(text.format("Loved it", "Dull")).catalogue is None


def test_ambiguous_date_order_is_resolved_by_other_rows_or_option(read_content):
    text = HEADER + "a,x,4,03/04/2020\n"
    with pytest.raises(PalateError, match="line 2: '03/04/2020' may have the day or the month first"):
        read_content(text)
    march = 18_325 * SECONDS_PER_DAY
    april = 18_355 * SECONDS_PER_DAY
    assert read_content(text, columns="time:mdy").timestamps[0] == march
    assert read_content(text, columns="user,item,rating,time:dmy").timestamps[0] == april
    filler = "".join(f"u{user},x,4,01/01/2020\n" for user in range(250_000))  # more than one block
    assert read_content(text + filler + "b,x,4,12/31/2020\n").timestamps[0] == march
    with pytest.raises(PalateError, match="line 3.*day first, but.*line 4"):
        read_content(text + "b,x,4,31/12/2020\nc,x,4,12/31/2020\n")


def test_parquet_json_workbooks_and_archives_give_same_rows(read_content, tmp_path):
    frame = pl.read_csv(CLEAN_CSV.encode())
    frame.write_parquet(tmp_path / "a[1].parquet")
    frame.write_json(tmp_path / "a.json")
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.with_columns(pl.from_epoch("time")).write_excel(tmp_path / "a.xlsx", position="B3")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a[1].parquet", "set/any.parquet")
        archive.writestr("__MACOSX/set/._any.parquet", "")
        archive.writestr("set/README.txt", "Hello")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "a.xlsx", "ratings.xlsx")
    for path in tmp_path.iterdir():
        assert get_rows(palate.read(path)) == ROWS, path


def test_workbook_notes_name_sheet_and_row(read_content):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        workbook.add_worksheet("About").write(0, 0, "Our survey")
        sheet = workbook.add_worksheet("Answers")
        for number, row in enumerate([("user", "item", "rating"), ("007", 9000000001, 4), (7, 2, "")], 2):
            sheet.write_row(number, 0, row)
    ratings = read_content(content.getvalue(), "r.xlsx")
    assert get_rows(ratings) == [("007", 9000000001, 4)]
    assert "'Answers'" in ratings.source.notes[0] and "row 5" in ratings.source.notes[1]


@pytest.mark.parametrize(
    "columns", ["item,_,rating,user", "user=4,item=1,rating=3", {"user": 4, "item": 1, "rating": 3}]
)
def test_columns_are_mapped_by_position(read_content, columns):
    assert get_rows(read_content("x,9,4,a\n", columns=columns)) == [("a", "x", 4)]


@pytest.mark.parametrize(
    "columns", ["user=wer,item=Was,rating=note", "wer,was,note", "item,user,rating", ["wer", "was", "note"]]
)
def test_unknown_column_names_require_mapping(read_content, columns):
    text = "was,wer,note\nx,a,4\n"
    with pytest.raises(PalateError, match="no user or item column.*'was', 'wer'.*columns="):
        read_content(text)
    assert get_rows(read_content(text, columns=columns)) == [("a", "x", 4)]


def test_backslash_separator_overrides_schema_escape_character(tmp_path):
    path = tmp_path / "BX-Book-Ratings.csv"
    path.write_text("User-ID\\ISBN\\Book-Rating\na\\x\\4\n")
    assert get_rows(palate.read(path, separator="\\")) == [("a", "x", 4)]


def test_separator_encoding_and_empty_time_options_apply(read_content):
    assert (
        get_rows(read_content("a¦x¦4\n", separator="¦"))
        == get_rows(read_content("a\tx\t4\n", separator="tab"))
        == [("a", "x", 4)]
    )
    assert read_content(CLEAN_CSV, columns="time=").timestamps is None
    for encoding in ("cp1252", "utf-16"):
        content = "user,item,rating\nZoë,x,4\n".encode(encoding)
        with pytest.raises(PalateError, match="line [12]: this is not UTF-8 text.*encoding="):
            read_content(content)
        assert get_rows(read_content(content, encoding=encoding)) == [("Zoë", "x", 4)]


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["007", "7"], ["007", "7"]),
        (["3", "9000000000", "-4"], [3, 9000000000, -4]),
        (["9007199254740993", "9007199254740992"], [9007199254740993, 9007199254740992]),
        (["18446744073709551615", "1"], ["18446744073709551615", "1"]),
        (["1e+05", "3e3", "12", '"1,994"'], [100000, 3000, 12, 1994]),
        (["3e3", "a7f"], ["3e3", "a7f"]),
        (["7", "7.0"], ["7", "7.0"]),
        (["1.10", "1.1"], ["1.10", "1.1"]),
        (["NA", "null", "ann"], ["NA", "null", "ann"]),
        (["NA", "5"], [5]),
        (['12" mix', "b", 'c"'], ['12" mix', "b", 'c"']),
        (['"two\nlines"', '"a ""b"", c"'], ["two\nlines", 'a "b", c']),
    ],
)
def test_ids_become_integers_only_if_lossless(read_content, cells, ids):
    text = "user,item,rating\n" + "".join(f"{user},1,4\n" for user in cells)
    assert read_content(text).to_frame()["user"].to_list() == ids


@pytest.mark.parametrize("separator", [",", "::"])
def test_irregular_row_after_numeric_blocks_is_parsed(read_content, separator):
    numbers = "".join(f"{user},1000,4\n" for user in range(400_000))
    ratings = read_content((numbers + "007,1000,5\n").replace(",", separator))
    assert len(ratings.users) == 400_001 and ratings.users.external_ids.gather([7, -1]).to_list() == [
        "7",
        "007",
    ]
    with pytest.raises(PalateError, match="line 400,002: the rating 999999 is far"):
        read_content((numbers + "\n1,2,999999\n").replace(",", separator))


def test_first_row_0_1_2_is_data_only_among_integer_rows(read_content):
    assert get_rows(read_content("0,1,2\n0,2,5\n")) == [(0, 1, 2), (0, 2, 5)]
    assert get_rows(read_content("0,1,2\n0,2,5.0\n")) == [(0, 2, 5)]
    assert get_rows(read_content("0,1,2\nann,2,5\n")) == [("ann", 2, 5)]


@settings(max_examples=150)
@given(st.sampled_from([",", "::", " "]), st.lists(st.text("017.:, ", max_size=2), min_size=2, max_size=5))
def test_numeric_fast_path_matches_string_path(tmp_path_factory, separator, irregular_row):
    """A letter in a column that is not read disables the numeric fast path."""

    def read_rows_or_error(unused_cell):
        lines = [
            ["user", "item", "rating", "note"],
            ["1", "2", "3", unused_cell],
            irregular_row,
            ["4", "5", "2.5", "6"],
        ]
        path.write_text("".join(separator.join(line) + "\n" for line in lines))
        try:
            return get_rows(palate.read(path, separator=separator))
        except PalateError as error:
            return str(error)

    path = tmp_path_factory.mktemp("numbers") / "r.csv"
    assert read_rows_or_error("9") == read_rows_or_error("x")


def test_json_lines_accept_carriage_returns(read_content):
    assert get_rows(read_content('{"user":1,"item":2,"rating":3}\r{"user":1,"item":3,"rating":4}\r'))[1] == (
        1,
        3,
        4,
    )


def test_pairs_with_stray_quote_in_later_block_are_read(tmp_path):
    (tmp_path / "p.csv").write_text("item,user\n" + f"{'x' * 60},a\n" * 80_000 + '12" mix,b\n')
    assert read_pairs(tmp_path / "p.csv").row(-1) == ("b", '12" mix')


def test_dropped_rows_are_counted_in_notes(read_content, caplog):
    text = "Shop\n" + HEADER + "a,x,4,5\na,x,2,9\n,y,3,5\nb,y,NA,5\nb,x,,5\nc,x,1,\n"
    with caplog.at_level(logging.INFO, "palate"):
        ratings = read_content(text)
    assert get_rows(ratings) == [("a", "x", 2, 9), ("c", "x", 1, None)]
    assert "2 ratings from 1 to 2 by 2 users of 1 item (user = user, item = item," in caplog.messages[0]
    expected = [
        "1 line above",
        "1 row with no user",
        "2 rows with no rating",
        "1 repeat",
        "1 rating with no time",
    ]
    assert all(part in line for part, line in zip(expected, ratings.source.notes, strict=True))
    assert caplog.messages[1:] == list(ratings.source.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "r.csv is empty"),
        ("\n \n", "r.csv is empty"),
        (HEADER, "holds no ratings"),
        ("User ID Item Rating\n1 2 3\n", "spaces separate the columns"),
        ("1,2,3,5\n1,3,4,0\n", "may be the decimals"),
        (CLEAN_CSV + "3;4;2;5\n", "line 5: '3;4;2;5' is all in one column"),
        ("user,item,rating,Rating\n1,2,3,4\n", "two columns called 'rating'"),
        (CLEAN_CSV + "\n3,4,abc,5\n", "line 6: the rating 'abc' is not a number"),
        (CLEAN_CSV + '"a\nb",4,1,5\n3,4,abc,5\n', "line 7: the rating 'abc'"),
        (CLEAN_CSV + "3,4,1e300,5\n", "line 5: .* past the limit"),
        (CLEAN_CSV + "3,4,99,5\n", "line 5: the rating 99 is far from the rest, which run from 0.5 to 4.5"),
        (CLEAN_CSV + "3,4,-99,5\n", "line 5: the rating -99 is far"),
        (CLEAN_CSV + "3,4,3,soon\n", "line 5: the time 'soon' is not a date"),
        (CLEAN_CSV + "3,4,3,2020-02-30\n", "line 5: the time '2020-02-30'"),
        ("user,item,rating\n1,2,3\n1,3,3,5\n", "line 3: there are more than the 3 columns"),
        ("1,2,3\n1,3,3,5\n1,4,2\n", "line 2: there are more than the 3 columns"),
        (CLEAN_CSV + '"3,4,3,5\n4,4,3,5\n', "line 5: a quote is never closed"),
        ('user,item,rating\n1,2,870\n1,3,"1,234"\n', "line 3: the comma .* thousands or decimals"),
        ("user,item,rating\n1,1.23457E+12,4\n1,5,4\n", "has lost digits"),
        ("1,2,1500000000,4\n", "looks like a time"),
        ("0,7,8,4\n1,7,9,3\n2,8,9,5\n", "may number the rows.*columns='_,user,item,rating"),
        ("7,8,400,5,6\n", "has 5 columns.*columns="),
        (
            "Date,Name,Year,Letterboxd URI,Rating\n2020-01-01,Up,2009,x,4\n",
            "one person's.*recommend with ratings=",
        ),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-9], "damaged, truncated"),
        (b"PK\x03\x04 and no more", "damaged, truncated"),
        (b"PAR1 and no more", "as Parquet"),
        (b"\xd0\xcf\x11\xe0 and no more", "as a workbook"),
        ('[{"user": 1', "as JSON"),
    ],
)
def test_invalid_file_error_names_cause(read_content, content, message):
    with pytest.raises(PalateError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "user,user,rating"},
        {"columns": "user=nobody"},
        {"columns": "user=item,item=item"},
        {"columns": "colour=red"},
        {"columns": 3},
        {"separator": '"'},
        {"encoding": "rot13"},
        {"encoding": "klingon"},
        {"scale": "5-1"},
        {"items": "missing.csv"},
    ],
)
def test_invalid_read_option_is_rejected(read_content, options):
    with pytest.raises(PalateError):
        read_content(CLEAN_CSV, **options)


@pytest.mark.parametrize(
    "values", [[0, 100, 0], [1, 1, 1, 10], [0, 0.05, 1], [-10, 0, 9.5], [1, 3, 12, 50, 200]]
)
def test_wide_scale_values_are_not_outliers(values):
    assert len(palate.read([(user, 1, value) for user, value in enumerate(values)])) == len(values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("item,user\nx,007\nx,007\n,b\n", [("007", "x"), ("007", "x"), ("b", None)]),
        ("a,x\nb,y\n", [("a", "x"), ("b", "y")]),
        ("1,2,1500000000\n1,3,\n", [(1, 2, 1500000000), (1, 3, None)]),
        ("1\t2\t4\n", [(1, 2)]),
        (BODY, [(user, item, time) for user, item, _, time in ROWS]),
        ("user,item\n", []),
    ],
)
def test_pairs_keep_every_row_in_order(tmp_path, text, expected):
    (tmp_path / "p.csv").write_text(text)
    assert read_pairs(tmp_path / "p.csv").rows() == expected
