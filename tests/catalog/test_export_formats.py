"""Each site's export format, watchlists, and rows whose ids, titles or authors conflict."""

import json
import zipfile
from decimal import Decimal

import polars as pl
import pytest

import palate

FILM_TITLES = [
    "Pylon (1991)",
    "Marsh (1992)",
    "Cinder (1993)",
    "Salt Wars: Episode VII - The Brine Awakens (2015)",
    "Mud Age 2: The Drought (2006)",
    "Keepers of the Reef 2 (2017)",
    "Keepers of the Reef (2014)",
    "The Long Quiet Winter of Ada Finch (2003)",
]
TMDB_HEADER = (
    "TMDb ID,IMDb ID,Type,Name,Release Date,Season Number,Episode Number,Rating,Your Rating,Date Rated\n"
)
IMDB_HEADER = "Const,Your Rating,Title,Title Type,Year\n"
GOODREADS_HEADER = "Book Id,Title,Author,ISBN,My Rating,Original Publication Year,Exclusive Shelf\n"
LETTERBOXD_LIST = "Date,Name,Year,Letterboxd URI\n2024-01-01,Pylon,1991,u\n2024-01-01,Marsh,1992,u\n"


def fit_model(**catalog_columns):
    item_ids = range(1, len(catalog_columns["title"]) + 1)
    rows = [(user, item, 1 + (user * item + user) % 5) for user in range(12) for item in item_ids]
    ratings = pl.DataFrame(rows, ["user", "item", "rating"], orient="row")
    return palate.fit(ratings, items=pl.DataFrame({"item": item_ids, **catalog_columns}), model="item")


def get_ratings(match):
    return dict(match.matched["item", "rating"].rows())


@pytest.fixture(scope="module")
def model():
    return fit_model(title=FILM_TITLES, imdbId=range(101, 109), tmdbId=range(501, 509))


@pytest.fixture(scope="module")
def model_without_site_ids():
    return fit_model(title=FILM_TITLES)


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="export.csv"):
        path = tmp_path / name
        path.write_text(text, encoding="utf-8")
        return path

    return write


def test_tmdb_series_do_not_match_films_with_the_same_id(model, write_file):
    rows = "501,tt101,movie,Pylon,1991-03-01,,,6.5,10.0,2022\n502,,tv,Marsh,1992-03-01T00:00:00Z,,,7,1,\n"
    match = model.match(write_file(TMDB_HEADER + rows))
    assert get_ratings(match) == {1: 5}
    assert match.unmatched["title", "year", "reason"].rows() == [("Marsh", 1992, "not a film")]


@pytest.mark.parametrize(
    ("row", "expected_ratings"),
    [
        (",,501,,", {1: 4}),
        (",tt101,,Le Pylône Rouge,1991", {1: 4}),
        (",tt101,999,Pylon,1991", {1: 4}),
        (",tt999,501,Pylon,1991", {}),
        (",tt101,502,,", {}),
        (",,501,Night Ward,", {}),
        (",tt101,,Night Ward,2010", {}),
        ("1,,,Night Ward,", {}),
        ("1,,,Marsh,", {2: 4}),
    ],
)
def test_id_does_not_match_against_conflicting_id_or_title(model, write_file, row, expected_ratings):
    path = write_file(f"item,imdb,tmdb,title,year,rating\n{row},4\n")
    assert get_ratings(model.match(path)) == expected_ratings


def test_goodreads_export_matches_by_id_isbn_and_author(write_file, tmp_path):
    fit_model(
        title=["Pylon", "Marsh", "Cinder (Ash Saga, #2)", "Poems", "Poems", "Reef", "Dune Grass"],
        authors=["Ann Roe", "Bo Li", "Cy Orr", "Di Fox", "E. F. Gale, Ann Roe", "Gus Hay", "Ida Ng"],
        goodreads_book_id=range(901, 908),
        isbn=[None, "306406152", None, None, None, None, None],
    ).save(tmp_path / "books.palate")
    model = palate.load(tmp_path / "books.palate")
    rows = (
        '901,Der Mast,Ann Roe,"=""""",5,1991,read\n'
        '11,Le Marais,Bo Li,"=""9780306406157""",4,1992,read\n'
        "12,Cinder,Zed Poe,,3,1993,read\n"
        "13,Poems,E.F. Gale,,2,-300,read\n"
        "906,Reef,Gus Hay,,0,,read\n"
        "907,Dune Grass,Ida Ng,,0,,to-read\n"
    )
    path = write_file(GOODREADS_HEADER + rows)
    match = model.match(path)
    assert get_ratings(match) == {1: 5, 2: 4, 5: 2}
    assert match.watched["item"].to_list() == [6]
    assert model.recommend(ratings=path, only=path)["item"].to_list() == [7]


def test_trakt_export_is_read_from_json_and_zip(model, write_file, tmp_path):
    def make_media(title, year, tmdb_id):
        return {"title": title, "year": year, "ids": {"trakt": 1, "imdb": None, "tmdb": tmdb_id}}

    ratings = [
        {"rating": 10, "type": "movie", "movie": make_media("Pylon", 1991, 501)},
        {"rating": 2, "type": "show", "show": make_media("Marsh", 1992, 502)},
    ]
    assert get_ratings(model.match(write_file(json.dumps(ratings), "ratings.json"))) == {1: 5}
    with zipfile.ZipFile(tmp_path / "trakt.zip", "w") as archive:
        archive.writestr("ratings-movies.json", json.dumps(ratings))
        watched = [{"last_watched_at": "2024-01-01", "movie": make_media("Cinder", 1993, 503)}]
        archive.writestr("watched-movies.json", json.dumps(watched))
    match = model.match(tmp_path / "trakt.zip")
    assert get_ratings(match) == {1: 5}
    assert match.watched["item"].to_list() == [3]


def test_filmtipset_rows_with_a_comma_after_the_date_are_realigned(model, write_file):
    text = "VoteDate;MovieTitle;IMDB;Score\n2015-01-10,Masten, del ett;101;2\n2015-02-01;Marsh;102;4\n"
    assert get_ratings(model.match(write_file(text))) == {1: 2, 2: 4}


def test_row_with_a_missing_cell_is_rejected_with_its_line(model, write_file):
    with pytest.raises(palate.PalateError, match="line 3.*a cell is missing"):
        model.match(write_file("title,year,rating\nPylon,1991,4\nMarsh,3\n"))


@pytest.mark.parametrize(
    ("film_type", "other_type"),
    [
        ("Movie", "TV Series"),
        ("Film", "Jeu vidéo"),
        ("Fernsehfilm", "Videospiel"),
        ("Película", "Videojuego"),
        ("Filme", "Episódio de TV"),
        ("Video", "Videogioco"),
        ("फ़िल्म", "टीवी एपिसोड"),
    ],
)
def test_imdb_export_matches_only_films(model_without_site_ids, write_file, film_type, other_type):
    rows = f"tt1,10,Pylon,{film_type},1991\ntt2,10,Marsh,{other_type},1992–1995\n"
    match = model_without_site_ids.match(write_file(IMDB_HEADER + rows))
    assert get_ratings(match) == {1: 5}
    assert match.unmatched["reason"].to_list() == ["not a film"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("watchlist.csv", LETTERBOXD_LIST),
        ("a.csv", "movie_id,imdb_id,tmdb_id,average_rating,title\n7,101,,3.9,Pylon\n8,102,,3.1,Marsh\n"),
        ("a.csv", IMDB_HEADER + "tt101,,Pylon,Movie,1991\ntt102,,Marsh,Movie,1992\n"),
        ("a.csv", TMDB_HEADER + "501,,movie,Pylon,,,,6.5,,\n502,,movie,Marsh,,,,6.5,,\n"),
    ],
)
def test_watchlist_is_rejected_as_ratings_and_accepted_as_filter(model, write_file, name, text):
    path = write_file(text, name)
    with pytest.raises(palate.PalateError, match="watchlist.*only="):
        model.recommend(ratings=path)
    assert set(model.recommend(ratings={3: 5}, only=path)["item"]) == {1, 2}
    for option in "exclude", "seen":
        assert set(model.recommend(ratings={3: 5}, **{option: path})["item"]) == {4, 5, 6, 7, 8}


def test_letterboxd_directory_supplies_history_and_watchlist(model, write_file, tmp_path):
    write_file(LETTERBOXD_LIST, "watchlist.csv")
    watched_path = write_file("Date,Name,Year,Letterboxd URI\n2024-01-01,Marsh,1992,u\n", "watched.csv")
    assert model.match(watched_path).watched["item"].to_list() == [2]
    assert model.recommend(ratings=tmp_path, only=tmp_path)["item"].to_list() == [1]


def test_path_inside_a_list_of_ids_is_not_opened(model, write_file):
    path = write_file(LETTERBOXD_LIST, "watchlist.csv")
    assert {1, 2} <= set(model.recommend(ratings={3: 5}, exclude=[str(path)])["item"])


@pytest.mark.parametrize(
    "text",
    [
        "Title,Year,Rating10\nPylon,1991,10\nMarsh,1992,1\n",
        "LetterboxdURI,Title,Rating10\nu,Pylon,10\nu,Marsh,1\n",
        "Title,Rating,Rating10\nPylon,5,\nMarsh,,1\n",
    ],
)
def test_rating10_column_is_read_on_ten_point_scale(model, write_file, text):
    assert get_ratings(model.match(write_file(text))) == {1: 5, 2: 1}


@pytest.mark.parametrize(
    ("title", "expected_item"),
    [
        ("Salt Wars: The Brine Awakens (2015)", 4),
        ("Mud Age: The Drought (2006)", 5),
        ("Keepers of the Reef Vol. 2 (2017)", 6),
        ("Keepers of the Reef: Part Two (2017)", 6),
    ],
)
def test_sequel_matches_with_different_numbering(model, title, expected_item):
    assert get_ratings(model.match({title: 4})) == {expected_item: 4}


@pytest.mark.parametrize(
    ("title", "near_item"),
    [
        ("Ada Finch (2003)", 8),
        ("The Long Quiet Wintr of Ada Finch", 8),
        ("Cinder: Part One (1993)", 3),
        ("Marsh (1994)", 2),
    ],
)
def test_near_title_is_reported_and_not_recommended(model, title, near_item):
    ratings = {"Pylon": 5, title: 4}
    assert f"[id {near_item}]" in model.match(ratings).unmatched["reason"].item()
    assert set(model.recommend(ratings=ratings)["item"]) == set(range(2, 9)) - {near_item}


def test_decimal_ratings_and_ids_are_read(model):
    assert get_ratings(model.match({Decimal("1.0"): Decimal("4.5"), "Marsh": 2})) == {1: 4.5, 2: 2}
    with pytest.raises(palate.PalateError, match="Entry 1"):
        model.match({1: Decimal("NaN")})


def test_unmatched_titles_raise_data_warning(model):
    with pytest.warns(palate.DataWarning, match="Matched 1 of 2 rows.*'Night Ward'"):
        model.recommend(ratings={"Pylon": 5, "Night Ward": 2})
