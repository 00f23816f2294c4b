"""Each known schema is readable as a directory, as a ZIP and as one file."""

import csv
import zipfile

import polars as pl
import pytest
from sample_files import SAMPLE_DATASETS, TIMESTAMP, write_files

import palate
from palate import PalateError


def create_zip(directory):
    with zipfile.ZipFile(directory.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in directory.rglob("*"):
            archive.write(path, path.relative_to(directory.parent))
    return directory.with_suffix(".zip")


@pytest.mark.parametrize("name", SAMPLE_DATASETS)
@pytest.mark.parametrize("resaved", [False, True])
def test_known_schema_is_read_without_options(tmp_path, name, resaved):
    files, encoding, expected_rows, expected_metadata = SAMPLE_DATASETS[name]
    directory = write_files(tmp_path / "set", files, *(("utf-8-sig", "\r\n") if resaved else (encoding,)))
    for path in (directory, create_zip(directory), directory / next(iter(files))):
        ratings = palate.read(path)
        assert ratings.to_frame().rows() == expected_rows
        assert (
            None if ratings.catalogue is None else ratings.catalogue.row(0, named=True)
        ) == expected_metadata
        assert not any("Left out the" in line or "above" in line for line in ratings.source.notes)


def test_known_schemas_provide_features_tags_and_sentinels(tmp_path):
    def read_sample(name, **options):
        return palate.read(write_files(tmp_path / name, *SAMPLE_DATASETS[name][:2]), **options)

    def read_features(name, file_name):
        files, encoding = SAMPLE_DATASETS[name][:2]
        line = files[file_name].strip()
        user_table = "".join(f"{prefix}{line}\n" for prefix in ("", "1", "2"))
        return palate.read(
            write_files(tmp_path / name, files | {file_name: user_table}, encoding)
        ).user_features

    assert read_features("100K", "u.user").rows() == [(31, "F", "writer", "02139")] * 3
    assert read_features("1M", "users.dat").rows() == [("F", 25, "20", "02139")] * 3
    assert read_sample("MovieTweetings").user_features is None
    assert read_sample("10M").tags.rows() == [(0, 0, "5", TIMESTAMP)]
    assert "1 row marked -1" in read_sample("Anime").source.notes[0]
    assert len(read_sample("Book-Crossing", scale="0-10")) == 2
    assert "Harper" in read_sample("100K").source.citation and read_sample("Anime").source.citation is None


@pytest.mark.parametrize(
    ("line", "columns"),
    [("A1EXAMPLE,0001234567", "user,item,rating,time"), ("0001234567,A1EXAMPLE", "item,user,rating,time")],
)
def test_headerless_amazon_error_names_columns_option(tmp_path, line, columns):
    path = write_files(tmp_path, {"Books.csv": f"{line},5.0,{TIMESTAMP}\n"}) / "Books.csv"
    with pytest.raises(PalateError, match=f"columns='{columns}'"):
        palate.read(path)
    assert palate.read(path, columns=columns).to_frame().rows() == [("A1EXAMPLE", "0001234567", 5, TIMESTAMP)]


def test_read_concatenates_shards(tmp_path):
    films = {f"training_set/mv_{film:07}.txt": f"{film}:\n6,4,2004-03-09" for film in range(1, 151)}
    directory = write_files(tmp_path / "netflix", films | {"movie_titles.txt": "2,1996,B\n"})
    for ratings in map(palate.read, (directory, create_zip(directory))):
        assert ratings.to_frame()["item"].to_list() == list(range(1, 151))
        assert ratings.catalogue["title"][:3].to_list() == [None, "B", None]
    jokes = {f"jester-data-{part}.csv": f"1,{part},99,99,99\n" for part in (1, 2)}
    assert palate.read(write_files(tmp_path / "jester", jokes)).to_frame().rows() == [(1, 1, 1), (2, 1, 2)]


def test_netflix_shard_with_header_is_rejected(tmp_path):
    write_files(
        tmp_path, {"combined_data_1.txt": "1:\n6,4,2004-03-09\n", "combined_data_2.txt": "user,stars\n"}
    )
    with pytest.raises(PalateError, match="combined_data_2.txt has a header"):
        palate.read(tmp_path)


def test_read_rejects_empty_or_ambiguous_directory(tmp_path):
    with pytest.raises(PalateError, match="holds no ratings file"):
        palate.read(tmp_path)
    with pytest.raises(PalateError, match="several tables.*test.csv.*train.csv"):
        palate.read(write_files(tmp_path, {"train.csv": "1,2,3\n", "test.csv": "1,3,3\n"}))


def test_custom_item_and_user_tables_are_aligned_to_ids(tmp_path):
    user_rows = "".join(f"u{n},{n}@example.org,{20 + n % 3}\n" for n in range(60))
    files = {
        "ratings.csv": "user,item,rating\nu1,007,4\nu2,7,3\n",
        "items.csv": "Item;Title;Year\n9;New;2020\n7;Seven (1995);\n7;Again;\n",
        "users.csv": "id,email,age\n" + user_rows,
        "other/films.csv": "id,name\n007,Bond\n",
    }
    ratings = palate.read(write_files(tmp_path, files), users=tmp_path / "users.csv")
    assert ratings.items.external_ids.to_list() == ["007", "7", "9"]
    assert ratings.catalogue.rows() == [(None, None), ("Seven (1995)", 1995), ("New", 2020)]
    assert ratings.user_features.columns == ["age"] and ratings.user_features["age"][:3].to_list() == [
        21,
        22,
        20,
    ]
    assert "repeated item" in ratings.source.notes[0] and "email" in ratings.source.notes[2]
    assert {path.name for path in ratings.source.files} == {"ratings.csv", "items.csv", "users.csv"}
    assert palate.read(tmp_path, items=tmp_path / "other/films.csv").catalogue.rows() == [("Bond",), (None,)]


def test_unreadable_catalogue_raises_only_if_provided(tmp_path):
    write_files(tmp_path, {"ratings.csv": "1,2,3\n", "movies.csv": "item,title\n2,Café\n"}, "cp1252")
    assert "movies.csv could not be read" in palate.read(tmp_path).source.notes[0]
    assert palate.read(tmp_path, encoding="cp1252").catalogue.item() == "Café"
    with pytest.raises(PalateError, match="movies.csv, line 2"):
        palate.read(tmp_path, items=tmp_path / "movies.csv")


@pytest.mark.parametrize(
    "titles",
    [
        "Films\n\n42,1996,Salt, Smoke,\n",
        '42,1996,"Salt, Smoke"\n',
        "42;1996;Salt, Smoke\n",
        "42\t1996\tSalt,\xa0Smoke\n",
    ],
)
def test_resaved_netflix_titles_are_read(tmp_path, titles):
    files = {"combined_data_1.txt": "42:\n6,4,2004-03-09\n", "movie_titles.csv": titles}
    assert palate.read(write_files(tmp_path, files, "latin-1", "\r")).catalogue.rows() == [
        ("Salt, Smoke", 1996)
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected_rows"),
    [
        ("BX-Book-Ratings.csv", "isbn,user-id,book-rating\nº1,7,8\nº2,7,0\n", [(7, "º1", 8)]),
        ("jokes.csv", "1,99,2.5,99,99,\n", [(1, 2, 2.5)]),
    ],
)
def test_sentinel_is_skipped_in_resaved_file(tmp_path, name, text, expected_rows):
    assert palate.read(write_files(tmp_path, {name: text}, "latin-1")).to_frame().rows() == expected_rows


@pytest.mark.parametrize("name", ["100K", "1M", "10M", "MovieTweetings", "Netflix"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_headerless_files_are_read_with_another_separator(tmp_path, name, separator):
    files, encoding, expected_rows, expected_metadata = SAMPLE_DATASETS[name]
    for file, text in files.items():
        original_separator = next(candidate for candidate in ("::", "|", "\t", ",") if candidate in text)
        lines = [line.split(original_separator, 2 if "titles" in file else -1) for line in text.splitlines()]
        with (tmp_path / file).open("w", encoding=encoding, newline="") as saved:
            csv.writer(saved, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(lines)
    ratings = palate.read(tmp_path / next(iter(files)))
    assert (
        ratings.to_frame().rows() == expected_rows
        and ratings.catalogue.row(0, named=True) == expected_metadata
    )


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("Anime", "rating.csv", {}),
        ("Book-Crossing", "BX-Book-Ratings.csv", {"separator": ";", "encoding": "latin-1"}),
    ],
)
def test_workbook_ratings_keep_their_catalogue(tmp_path, name, file, options):
    files, encoding, expected_rows, expected_metadata = SAMPLE_DATASETS[name]
    path = write_files(tmp_path, files, encoding) / file
    pl.read_csv(path, **options).write_excel(path.with_suffix(".xlsx"))
    path.unlink()
    ratings = palate.read(tmp_path)
    assert (
        ratings.to_frame().rows() == expected_rows
        and ratings.catalogue.row(0, named=True) == expected_metadata
    )


@pytest.mark.parametrize(
    "catalogue",
    [
        "Film,Facts,\nid,name,year\n2,Up,2009\n",
        'item,title,year\n2,Up,"2,009"\n',
        "item;title;year\n2;Up;2.009\nTotal;;2009\n",
        "2,Up (2009),Comedy\n3,When Harry Met Sally,Comedy\n4,It Was a Dark and Stormy Night at Sea,Drama\n",
    ],
    ids=["two header rows", "thousands", "total", "a title like a header"],
)
def test_spreadsheet_catalogue_is_read(tmp_path, catalogue):
    ratings = palate.read(write_files(tmp_path, {"ratings.csv": "1,2,3\n", "items.csv": catalogue}))
    assert ratings.items.external_ids[0] == 2 and ratings.catalogue["year"][0] == 2009
