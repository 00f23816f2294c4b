"""Privacy of user features, and matching of item metadata to the rated items."""

import numpy as np
import polars as pl
import pytest
from sample_files import write_files

import palate
from palate.data.user_features import minimize_user_features
from palate.utils.options import format_command_flag, use_option_formatter

RATINGS = "user,item,rating\n" + "".join(f"{user},{501 + user % 4},{1 + user % 5}\n" for user in range(12))
CUSTOMERS = pl.DataFrame(
    {
        "user": range(12),
        "name": ["Twin", "Twin", *(f"Person {user}" for user in range(10))],
        "card": [4100000000000000 + user for user in range(12)],
        "job": ["cook"] * 6 + ["clerk"] * 5 + ["astronaut"],
        "age": [20] * 6 + [40] * 5 + [97],
    }
)


@pytest.mark.parametrize("file_name", ["customers.csv", "users.csv", "user_features.csv", "users.dat"])
def test_user_table_beside_the_ratings_is_not_read(tmp_path, file_name):
    write_files(tmp_path, {"ratings.csv": RATINGS, file_name: CUSTOMERS.write_csv()})
    assert palate.read(tmp_path).user_features is None
    assert palate.read(tmp_path / "ratings.csv").user_features is None
    assert palate.read(tmp_path, users=tmp_path / file_name).user_features.columns == ["job", "age"]


def test_model_file_stores_only_shared_feature_values(tmp_path):
    write_files(tmp_path, {"ratings.csv": RATINGS})
    with pytest.warns(palate.DataWarning, match="nearly everybody: name, card"):
        model = palate.fit(
            tmp_path, users=CUSTOMERS, rank=2, sweeps=4, lists=False, out=tmp_path / "m.palate"
        )
    stored = palate.load(tmp_path / "m.palate").ratings
    assert stored.user_features.rows() == [("cook", 20)] * 6 + [("clerk", 40)] * 5 + [(None, 40)]
    assert model.ratings.source.notes[-1] == "User features from the frame: job, age."
    content = (tmp_path / "m.palate").read_bytes()
    assert not any(value in content for value in (b"astronaut", b"Person", np.float64(97).tobytes()))


def test_model_that_uses_no_features_stores_none(tmp_path):
    palate.fit(
        write_files(tmp_path, {"ratings.csv": RATINGS}), "item", users=CUSTOMERS, out=tmp_path / "m.palate"
    )
    assert palate.load(tmp_path / "m.palate").ratings.user_features is None


def test_minimize_user_features_is_idempotent_and_bounded():
    generator = np.random.default_rng(0)
    table = pl.DataFrame(
        {"number": generator.integers(0, 500, 2000), "label": generator.integers(0, 500, 2000)}
    )
    minimized = minimize_user_features(table.cast({"label": pl.String}))
    assert minimize_user_features(minimized).equals(minimized)
    for column in minimized:
        frequencies = column.drop_nulls().unique_counts()
        assert len(frequencies) == 64 and frequencies.min() >= 3


def test_recbole_features_are_not_reported_as_left_out(tmp_path):
    files = {
        "x.inter": "user_id:token\titem_id:token\trating:float\n1\t1\t4\n",
        "x.user": "user_id:token\tage:token\n1\t20\n2\t20\n3\t20\n",
    }
    (line,) = palate.read(write_files(tmp_path, files)).source.notes
    assert line.startswith("User features from") and line.endswith(": age.")


@pytest.mark.parametrize("id_header", ["site.example game ID", "objectId", "nr"])
def test_catalogue_id_column_is_found_by_its_values(tmp_path, id_header):
    catalogue = f"{id_header},title\n" + "".join(f"{501 + index},T{index}\n" for index in range(4))
    ratings = palate.read(write_files(tmp_path, {"ratings.csv": RATINGS, "items.csv": catalogue}))
    assert ratings.catalogue["title"].to_list() == ["T0", "T1", "T2", "T3"]


def test_titles_do_not_become_ids():
    with pytest.raises(palate.PalateError, match="no item column"):
        palate.read([(1, 2, 3)], items={"title": ["Up"], "genres": ["Comedy"]})
    assert palate.read([(1, "Up", 3)], items={"title": ["Up"], "year": [2009]}).catalogue["year"][0] == 2009


def test_rated_items_missing_from_the_catalogue_are_counted():
    with pytest.warns(palate.DataWarning, match="lacks 2 of 3 rated items, such as '01'"):
        palate.read(
            [(1, "01", 3), (1, "02", 4), (1, "3X", 3)], items={"isbn": ["1", "3X"], "title": ["A", "B"]}
        )


@pytest.mark.parametrize("header", ["original_publication_year", "Year of release", "productionYear"])
def test_catalogue_year_column(header):
    assert palate.read([(1, 2, 3)], items={"item": [2], header: ["1991.0"]}).catalogue.item() == 1991


def test_unreadable_catalogue_warns_and_its_note_is_the_same_in_every_interface(tmp_path):
    write_files(tmp_path, {"ratings.csv": "1,2,3\n", "movies.csv": "item,title\n2,Café\n"}, "cp1252")
    with pytest.warns(palate.DataWarning, match="Left out the items.*encoding"):
        notes = palate.read(tmp_path).source.notes
    with use_option_formatter(format_command_flag):
        assert palate.read(tmp_path).source.notes == notes
    assert "encoding" not in notes[0]


@pytest.mark.parametrize(("row", "message"), [((1, 3, None), "no rating"), ((1, 2, 4), "1 repeat")])
def test_dropped_rows_warn(row, message):
    with pytest.warns(palate.DataWarning, match=message):
        palate.read([(1, 2, 3), row])
