"""Reading event logs: columns, feedback, rows that are not positive, attributes and precise times."""

import logging
import zipfile
from datetime import datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import palate
from palate.ingest.split_writer import write_split

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")

ORDER_LINES = """\
InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country,Card
1,A1,RED MUG,2,1/13/2020 8:00,2.5,7,France,4111
1,B2,TEA TIN,1,1/13/2020 8:00,4,7,France,4111
2,A1,RED MUG,1,1/15/2020 9:00,3.5,8,Spain,4222
3,A1,mug (chipped),1,1/14/2020 9:00,1,7,France,4111
C4,B2,TEA TIN,-1,1/14/2020 10:00,4,8,Spain,4222
5,B2,TEA TIN,3,1/16/2020 10:00,9,,Spain,
"""


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_text(text)
        return palate.read(tmp_path / "log.csv", **options)

    return read


def test_order_lines_read_with_no_options(read_text, caplog):
    with caplog.at_level(logging.INFO, "palate"):
        log = read_text(ORDER_LINES)
    expected_rows = [(7, "A1", "1", 2), (7, "B2", "1", 1), (8, "A1", "2", 1), (7, "A1", "3", 1)]
    assert log.to_frame().drop("time").rows() == expected_rows
    assert log.repeat_share == 0.25
    assert "4 events by 2 users on 2 items" in caplog.text
    assert "implicit feedback" in caplog.text
    assert "Skipped 1 row with no user" in caplog.text
    assert "Skipped 1 row with a weight of zero or less" in caplog.text


def test_only_item_attributes_are_kept(read_text):
    assert read_text(ORDER_LINES).catalogue.to_dict(as_series=False) == {
        "title": ["RED MUG", "TEA TIN"],
        "Description": ["RED MUG", "TEA TIN"],
        "UnitPrice": [3.5, 4.0],
    }


def test_catalogue_attributes_keep_names_and_types(read_text, tmp_path):
    (tmp_path / "items.csv").write_text("item,Brand,price,stock,code\nx,acme,$1.50,3,007\ny,,2,0,010\n")
    catalogue = read_text("user,item\na,x\na,y\n").catalogue
    assert catalogue.columns == ["Brand", "price", "stock", "code"]
    assert catalogue.rows() == [("acme", 1.5, 3, "007"), (None, 2.0, 0, "010")]


@pytest.mark.parametrize(
    "text",
    [
        "user,item,weight\na,x,2\na,y,-3\n",
        "user,item,qty\na,x,2\na,y,(3)\n",
        "user,item,qty\na,x,2\na,y,3-\n",
        "user,item,event\na,x,purchase\na,y,refund\n",
        "user,item,rating\na,x,4\na,y,\n",
    ],
)
def test_rows_that_are_not_positive_only_count_as_seen(read_text, text):
    data = read_text(text)
    assert data.to_frame()["item"].to_list() == ["x"]
    assert data.items.decode(data.seen_only_matrix.get_row_indices(0)).to_list() == ["y"]


@pytest.mark.parametrize(
    ("text", "options", "expected_feedback", "expected_row_count"),
    [
        ("user,item,rating\na,x,1\na,x,1\nb,y,1\n", {}, "implicit", 3),
        ("user,item,rating\na,x,1\na,x,1\nb,y,1\n", {"feedback": "explicit"}, "explicit", 2),
        ("user,item,rating\na,x,1\na,x,5\nb,y,\n", {"feedback": "implicit"}, "implicit", 3),
        ("user,item,note\na,x,1\nb,y,5\n", {}, "explicit", 2),
        ("user,item,plays\na,x,1\nb,y,5\n", {}, "implicit", 2),
        ("session_id,item_id\ns,x\ns,y\n", {}, "implicit", 2),
        ("user,item\na,x\nuser,item\nb,y\n", {}, "implicit", 2),
        ("5,7\n5,8\n", {}, "implicit", 2),
        ("5,7,1700000000\n5,8,1700000001\n", {}, "implicit", 2),
    ],
)
def test_feedback_follows_columns_and_option(read_text, text, options, expected_feedback, expected_row_count):
    data = read_text(text, **options)
    assert (data.feedback, len(data)) == (expected_feedback, expected_row_count)


def test_possible_rating_is_never_dropped_silently(read_text):
    with pytest.raises(palate.DataFormatError, match="'note' may hold ratings"):
        read_text("user,item,note,comment\na,x,4,good\nb,y,2,bad\n")
    with pytest.warns(palate.DataWarning, match="Did not read 'note'"):
        read_text("user,item,event,note\na,x,view,4\nb,y,view,2\n")


def test_target_names_an_event_type(read_text):
    text = "user,item,event_type\na,x,view\na,x,Purchase\n"
    assert read_text(text, target="purchase").is_target.tolist() == [False, True]
    with pytest.raises(palate.InvalidParameterError, match="'view', 'Purchase'"):
        read_text(text, target="buy")


@pytest.mark.parametrize(
    "times",
    [
        ["2020-09-13T12:26:40.900Z", "2020-09-13T12:26:40.100Z"],
        ["13 Sep 2020 12:26:40.9", "13 Sep 2020 12:26:40.1"],
        ["1600000000.9", "1600000000.1"],
        ["1600000000900", "1600000000100"],
        [1600000000900000000, 1600000000100000000],
        [1600000000.9, 1600000000.1],
        [Decimal("1600000000.9"), Decimal("1600000000.1")],
        [datetime(2020, 9, 13, 12, 26, 40, 900000), datetime(2020, 9, 13, 12, 26, 40, 100000)],
    ],
)
def test_fractions_of_a_second_decide_the_order(times):
    frame = pl.DataFrame({"user": "a", "item": "x", "rating": [5, 2], "time": times})
    assert palate.read(frame).to_frame().rows() == [("a", "x", 5, Decimal("1600000000.9"))]
    assert palate.read(frame.drop("rating")).sequence_order.tolist() == [1, 0]


@pytest.mark.parametrize(
    "text", [ORDER_LINES, "user,item,time\na,x,1600000000.75\na,y,1600000000.5\nb,x,1600000000.25\n"]
)
def test_written_split_reads_back_as_the_same_log(read_text, tmp_path, text):
    train, test = palate.split(read_text(text), "time", 0.25)
    write_split(train, test, tmp_path / "out")
    for name, expected in (("train.csv", train), ("test.csv", test)):
        actual = palate.read(tmp_path / "out" / name)
        assert actual.to_frame().cast(pl.String).equals(expected.to_frame().cast(pl.String))
        assert actual.seen_only_matrix.indices.tolist() == expected.seen_only_matrix.indices.tolist()
    if train.catalogue is not None:
        assert palate.read(tmp_path / "out/train.csv").catalogue.equals(train.catalogue)


def test_archive_of_train_and_test_is_not_read_as_one_set(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("train.csv", "user,item\na,x\n")
        archive.writestr("test.csv", "user,item\na,y\n")
    with pytest.raises(palate.DataFormatError, match=r"train\.csv"):
        palate.read(tmp_path / "set.zip")


def test_event_types_match_in_any_case(read_text):
    assert read_text("user,item,event\na,x,VIEW\na,y,view\nb,x,view\n").event_type_names == ("view",)


@pytest.mark.parametrize("order_columns", [["time"], ["time", "position"]])
def test_sequence_order_across_blocks_equals_stable_sort(order_columns, monkeypatch):
    monkeypatch.setattr("palate.data.interactions.BLOCK_ROW_COUNT", 16)
    rng = np.random.default_rng(0)
    columns = {
        "user": rng.geometric(0.2, 300),
        "item": np.arange(300),
        "time": 10**9 + rng.integers(20, size=300),
        "position": rng.integers(3, size=300),
    }
    log = palate.read(pl.DataFrame(columns).select("user", "item", *order_columns))
    expected = np.lexsort([*(columns[name] for name in reversed(order_columns)), log.user_indices])
    assert log.sequence_order.tolist() == expected.tolist()
