"""Logs, catalogues, id lists and exports as spreadsheets save them and as people type them."""

import io

import polars as pl
import pytest

import palate
from palate.ingest.id_lists import read_id_list
from palate.io.writers import write_csv

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")
RATINGS = [(1, 1001, 1), (1, 1002, 5), (2, 1002, 3), (2, 1003, 4)]


@pytest.fixture
def save(tmp_path):
    def save_text(text):
        (tmp_path / "input.csv").write_text(text, encoding="utf-8")
        return tmp_path / "input.csv"

    return save_text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7", "1,200"], [7, 1200]),
        (["7", "1.200"], [7, 1200]),
        (["7", "1\u00a0234"], [7, 1234]),
        (["7.5", "1,234"], [7.5, 1234]),
        (["7,5", "1.234"], [7.5, 1234]),
        (["7", "1.234,5"], [7, 1234.5]),
        (["7", "1'234.5"], [7, 1234.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["7", "1.125"], [7, 1.125]),
        (["7.000", "1.250"], [7, 1.25]),
        (["7", "0.500", "1.250"], [7, 0.5, 1.25]),
        (["7,5", "1,250"], [7.5, 1.25]),
    ],
)
def test_thousands_separators_in_weights_and_prices(save, cells, expected):
    lines = [f"1;{item};{cell};{cell}" for item, cell in enumerate(cells)]
    log = palate.read(save("\n".join(["user;item;quantity;price", *lines])))
    assert log.weights.tolist() == expected
    assert log.catalogue["price"].to_list() == expected


def test_ambiguous_comma_is_never_guessed(save):
    with pytest.raises(palate.DataFormatError, match=r"line 3.*thousands or decimals"):
        palate.read(save("user;item;quantity\n1;1;7\n1;2;1,234\n"))
    log = palate.read(save("user;item;price\n1;1;7\n1;2;1,234\n"))
    assert log.catalogue["price"].to_list() == ["7", "1,234"]


@pytest.mark.parametrize(
    "text",
    [
        "item,price\n1001,#DIV/0!\n1002,4.5\n",
        "item,price\n1001,inf\n1002,4.5\n",
        "item,price\n-,$\n1001,\n1002,4.5\n",
        "item;price\n1.001;\n1.002;4,5\n",
    ],
)
def test_catalog_prices_stay_numeric(save, text):
    assert palate.read(RATINGS, items=save(text)).catalogue["price"].to_list() == [None, 4.5, None]


def test_blank_attribute_takes_the_type_of_its_first_value(save):
    model = palate.fit(RATINGS, "popular", items=save("item,title,sale\n1001,A,\n1002,B,\n"))
    assert model.ratings.catalogue["sale"].to_list() == [None] * 3
    updated = model.update(items=save("item,sale\n1002,true\n"))
    assert updated.ratings.catalogue["sale"].to_list() == [None, True, None]


@pytest.mark.parametrize(
    "text",
    [
        "Item ID\n1001\n1003\n",
        "Discontinued\n\nitem_id\n1001\n1003\n",
        "# Exported: today\n# Source: shop\nitem_id\n1001\n1003\n",
        "# Exported: today\n1001\n1003\n",
        "sep=,\n1001\n1003\n",
        "1001,\n1003,\n",
    ],
)
def test_id_lists(save, text):
    ids = read_id_list(save(text), palate.read(RATINGS), "exclude", "item", allow_pairs=True)
    assert ids.rows() == [("1001",), ("1003",)]


def test_incomplete_pairs_are_counted(save):
    with pytest.warns(palate.DataWarning, match="Skipped 1 row with no user or no item"):
        read_id_list(
            save("user,item\n1,1001\n,1003\n"), palate.read(RATINGS), "seen", "item", allow_pairs=True
        )


def test_export_with_a_total_row(save):
    model = palate.fit(RATINGS, "item", items={"item": [1001, 1002, 1003], "title": ["Up", "Heat", "Total"]})
    assert model.match(save("title,rating\nUp,4\nHeat,5\nTotal,9\n")).matched["rating"].to_list() == [4, 5]
    assert len(model.match(save("title,rating\nUp,4\nHeat,5\nTotal,3\n")).matched) == 3


def test_rows_of_guests_are_explained(save):
    log = palate.read(save("user,item,order_id\n1,1,7\n,2,8\n"))
    assert "To use the 1 with an item and a session" in log.source.notes[0]


def test_formula_in_a_categorical_column_is_escaped():
    stream = io.BytesIO()
    write_csv(pl.Series("title", ["=1+1"], pl.Categorical(pl.Categories.random())).to_frame(), stream)
    assert stream.getvalue() == b"title\n'=1+1\n"


@pytest.mark.parametrize("separator", ["::", "~~", "§"])
def test_control_character_is_no_separator(save, separator):
    data = palate.read(save("a\x1fb,x,4\nc,y,5\n".replace(",", separator)), separator=separator)
    assert data.to_frame().rows() == [("a\x1fb", "x", 4), ("c", "y", 5)]
