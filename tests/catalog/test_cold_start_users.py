"""Matching of cold-start users' ratings, in the formats that sites and spreadsheets write."""

import logging
import zipfile

import numpy as np
import polars as pl
import pytest

import palate
from palate.exceptions import InvalidParameterError, UnknownItemError

TITLE_BY_ITEM = {
    1: "Harbour, The (1996)",
    2: "Harbour, The (1952)",
    3: "Odile (Étrange été d'Odile Marchand, L') (2001)",
    4: "Salt Wars: Episode IV - A Thin Hope (a.k.a. Salt Wars) (1977)",
    5: "Salt Wars: Episode V - The Pepper Strikes Back (1980)",
    6: "Ferry II (1986)",
    7: "Ferry (1979)",
    8: "Twin Tides (2005)",
    9: "Twin Tides (2005)",
    10: "Smoke & Rain (1999)",
    11: "Mothman (1989)",
    12: "KITE·E (2008)",
    13: "1915 (2003)",
    14: "Ferry³ (1992)",
    15: "Die Slowly (1988)",
    16: "Lantern Keeper's Daughter, A (1964)",
    17: "七つの灯台 (1954)",
    18: "7 (1995)",
    1915: "Orchard (1970)",
}
LETTERBOXD_HEADER = "Date,Name,Year,Letterboxd URI,Rating\r\n"
IMDB_HEADER = "Const,Your Rating,Date Rated,Title,{}URL,Title Type,IMDb Rating,Runtime (mins),Year,Genres\n"
IMDB_2013_HEADER = '"position","const","created","Title","Title type","You rated","IMDb Rating","Year"\n'
MOVIELENS_HEADER = "movie_id,imdb_id,tmdb_id,rating,average_rating,title\n"


def fit_model(has_site_ids):
    rng = np.random.default_rng(0)
    rows = [
        (user, item, rng.integers(1, 11) / 2)
        for user in range(30)
        for item in TITLE_BY_ITEM
        if (user + item) % 3
    ]
    items = pl.DataFrame({"item": list(TITLE_BY_ITEM), "title": list(TITLE_BY_ITEM.values())})
    if has_site_ids:
        items = items.with_columns(imdbId=pl.col("item") + 1000, tmdbId=pl.col("item") + 5000)
    return palate.fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), items=items, sweeps=6)


@pytest.fixture(scope="module")
def model():
    return fit_model(has_site_ids=False)


@pytest.fixture(scope="module")
def model_with_site_ids():
    return fit_model(has_site_ids=True)


@pytest.fixture
def write_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.csv").write_bytes(text.encode(encoding))
        return tmp_path / "mine.csv"

    return write


def get_matched_ratings(match):
    return dict(match.matched["item", "rating"].rows())


@pytest.mark.parametrize(
    ("title", "year", "item"),
    [
        ("The Harbour", 1996, 1),
        ("the harbour (1952)", None, 2),
        ("Harbour", 1996, 1),
        ("The Harbour", 1997, 1),
        ("Odile", 2001, 3),
        ("ODÏLE", None, 3),
        ("L’Etrange Ete d’Odile Marchand", 2001, 3),
        ("Salt Wars", 1977, 4),
        ("The Pepper Strikes Back", 1980, 5),
        ("Ferry 2", 1986, 6),
        ("  Ferry ", None, 7),
        ("Smoke and Rain", 1999, 10),
        ("Kite-E", 2008, 12),
        ("1915", 2003, 13),
        ("Ferry 3", 1992, 14),
        ("A Lantern Keepers Daughter", 1964, 16),
        ("七つの灯台", 1954, 17),
    ],
)
def test_title_variant_matches_item(title, year, item, model):
    assert get_matched_ratings(model.match([{"title": title, "year": year, "rating": 4}])) == {item: 4}


@pytest.mark.parametrize(
    ("title", "year", "reason"),
    [
        ("The Harbour", None, r"ambiguous: Harbour, The \(19"),
        ("The Harbour", 1975, "not in the catalogue"),
        ("The Harbour", 2019, "newer than the catalogue"),
        ("Kite-E", 2009, "newer than the catalogue"),
        ("Twin Tides", 2005, r"ambiguous: .*\[id [89]\].*\[id [89]\]"),
        ("The Mothman", 1990, "unsure: a near title is Mothman"),
        ("The Mothman", None, r"unsure: give the year, if this is Mothman \(1989\)"),
        ("The Pepper Strikes Back", None, "unsure: give the year, if this is Salt Wars: Episode V"),
        ("Salt Wars: The Clone Years", 1977, "unsure: a near title is Salt Wars: Episode IV"),
        ("Ferry IV", 1986, "not in the catalogue"),
        ("Fery", 1979, "unsure: a near title is Ferry"),
        ("Slowly", 1988, "not in the catalogue"),
        ("八つの灯台", 1954, "not in the catalogue"),
        (".*", None, "not in the catalogue"),
        ("", None, "not in the catalogue"),
    ],
)
def test_uncertain_title_is_unmatched_with_reason(title, year, reason, model):
    match = model.match([{"title": title, "year": year, "rating": 4}])
    assert get_matched_ratings(match) == {} and match.unmatched["reason"].str.contains(
        f"^{reason}"
    ).to_list() == [True]


def test_text_that_is_both_id_and_title_is_unmatched(model):
    assert get_matched_ratings(model.match({"1915": 4, "7": 3, "6": 2})) == {6: 2}
    assert get_matched_ratings(model.match({1915: 4, "1915 (2003)": 3})) == {1915: 4, 13: 3}


@pytest.mark.parametrize("is_extracted", [False, True])
def test_letterboxd_archive_supplies_ratings_and_seen_items(is_extracted, model, tmp_path, caplog):
    def format_rows(*films):
        return "".join(f"2024-03-09,{film}\r\n".replace("@", "https://boxd.it/x") for film in films)

    path = tmp_path / "letterboxd.zip"
    with zipfile.ZipFile(path, "w") as export:
        rated_rows = format_rows(
            "The Harbour,1996,@,3.5", "Odile,2001,@,5", "Twin Tides,2005,@,1", '"New, Too",2023,@,4'
        )
        export.writestr("ratings.csv", LETTERBOXD_HEADER + rated_rows)
        export.writestr(
            "watched.csv",
            LETTERBOXD_HEADER.replace(",Rating", "") + format_rows("Odile,2001,@", "Ferry,1979,@"),
        )
        export.writestr("diary.csv", LETTERBOXD_HEADER + format_rows("Odile,2001,@,2", "Mothman,1989,@,"))
        export.writestr(
            "watchlist.csv", LETTERBOXD_HEADER.replace(",Rating", "") + format_rows("Orchard,1970,@")
        )
        export.writestr("deleted/diary.csv", LETTERBOXD_HEADER + format_rows("Die Slowly,1988,@,5"))
        export.writestr("profile.csv", "Date Joined,Username\r\n2020-01-01,somebody\r\n")
        if is_extracted:
            path = tmp_path / "letterboxd"
            export.extractall(path)
    match = model.match(path)
    assert get_matched_ratings(match) == {1: 3.5, 3: 5} and match.unmatched["title"].to_list() == [
        "Twin Tides",
        "New, Too",
    ]
    with caplog.at_level(logging.INFO, "palate"):
        recommendations = model.recommend(ratings=path, n=100)
    assert set(TITLE_BY_ITEM) - set(recommendations["item"]) == {1, 3, 7, 8, 9, 11}
    assert "Matched 4 of 6 rows of the Letterboxd export; 1 is newer than the catalogue." in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            IMDB_HEADER.format("Original Title,")
            + 'tt0001001,10,2025-03-09,Der Hafen,The Harbour,u,Film,7.1,98,1996,"Drama, Krimi"\n'
            "tt0001003,1,2025-03-09,Odïle,Odïle,u,Film,7.1,98,2001,Drama\n"
            "tt0009999,8,2025-03-09,Ferry,Ferry,u,Fernsehserie,7.1,98,1979,Drama\n"
            "tt0001011,,,Mothman,Mothman,u,Film,7.1,98,1989,Drama\n",
            "utf-8",
        ),
        (
            "sep=,\n"
            + IMDB_HEADER.format("")
            + "tt0001001,10,2019-03-09,The Harbour,u,movie,7.1,98,1996,Drama\n"
            "tt0001003,1,2019-03-09,Odïle,u,movie,7.1,98,2001,Drama\n"
            "tt0009999,8,2019-03-09,Ferry,u,tvEpisode,7.1,98,1979,Drama\n",
            "latin-1",
        ),
        (
            IMDB_2013_HEADER
            + '"1","tt0001001","Sat Mar  9 00:00:00 2013","The Harbour","Feature Film","10","7.1","1996"\n'
            '"2","tt0001003","Sat Mar  9 00:00:00 2013","Odïle","Feature Film","1","7.1","2001"\n'
            '"3","tt0009999","Sat Mar  9 00:00:00 2013","Ferry","TV Series","8","7.1","1979"\n',
            "utf-8",
        ),
    ],
    ids=["2024", "2018", "2013"],
)
def test_imdb_export_matches_in_each_layout(text, encoding, model, model_with_site_ids, write_file):
    for fitted_model in model, model_with_site_ids:
        match = fitted_model.match(write_file(text, encoding))
        assert get_matched_ratings(match) == {1: 5, 3: 0.5} and match.watched.is_empty()
        assert match.unmatched["title", "reason"].rows() == [("Ferry", "not a film")]
        assert "Ratings of 1 to 10 became 0.5 to 5" in match.summary


def test_imdb_id_takes_precedence_over_title(model_with_site_ids, write_file):
    rows = "tt0001009,10,,Autre Titre,u,movie,7,98,2005,\ntt0007777,10,,Ferry,u,movie,7,98,1979,\n"
    assert get_matched_ratings(model_with_site_ids.match(write_file(IMDB_HEADER.format("") + rows))) == {9: 5}


def test_movielens_id_matches_only_if_title_agrees(model, model_with_site_ids, write_file):
    rows = (
        "9,,,4.0,3.6,Twin Tides (2005)\n1,,,3.0,3.6,Ferry (1979)\n2,,5011.0,2.0,3.6,Something Else (1952)\n"
    )
    assert get_matched_ratings(model.match(write_file(MOVIELENS_HEADER + rows))) == {9: 4, 7: 3}
    assert get_matched_ratings(model_with_site_ids.match(write_file(MOVIELENS_HEADER + rows))) == {9: 4, 7: 3}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("title,rating\nThe Harbour (1996),4.5\nOdïle,2\n", "utf-8"),
        ("The Harbour (1996),4.5\nOdïle,2", "utf-8"),
        ("Film;Year;Stars\r\nThe Harbour;1996;4,5\r\nOdïle;;2\r\n;;\r\n", "utf-8-sig"),
        ("Rating\tTitle\r\n4.5\tHarbour, The (1996)\r\n2\tOdïle\r\n", "utf-16"),
        ("title, rating\n\nOdile, 5\nThe Harbour (1996), 4.5\nOdïle, 2\nFerry,\n", "utf-8"),
        ("The Harbour,1996,4.5\nOdile,2001,2\n", "utf-8"),
        ("item,rating\n1,4.5\n3,2\n", "utf-8"),
        (",item,rating\n0,1.0,4.5\n1,3.0,2.0\n", "utf-8"),
        ("1,4.5\nOdile,2\n", "utf-8"),
        ("title,rating\nThe\u00a0Harbour\u00a0(1996),4.5\nOdi\u0308le,2\n", "utf-8"),
        ("title;rating\nThe Harbour (1996);4,5\nOdïle;2\n", "cp1252"),
        ("user,item,rating\nme,1,4.5\nme,3,2\n", "utf-8"),
    ],
)
def test_generic_table_matches_in_each_dialect(text, encoding, model, write_file):
    explicit_encoding = None if encoding.startswith("utf-8") else encoding
    match = model.match(write_file(text, encoding), encoding=explicit_encoding)
    assert get_matched_ratings(match) == {1: 4.5, 3: 2} and match.unmatched.is_empty()


def test_letterboxd_file_matches_after_spreadsheet_round_trip(model, write_file):
    text = "Date;Name;Year;Letterboxd URI;Rating\r\n09.03.2024;1915;2003;u;3,5\r\n09.03.2024;7;1995;u;4\r\n"
    assert get_matched_ratings(model.match(write_file(text, "utf-8-sig"))) == {13: 3.5, 18: 4}


def test_recommend_is_equal_for_all_ratings_input_types(model, write_file):
    path = write_file("title,rating\nFerry,5\nOdile,1\n")
    expected = model.recommend(ratings=path)
    frame = pl.read_csv(path)
    for source in (
        str(path),
        path.read_bytes(),
        frame,
        frame.to_dicts(),
        frame.rows(),
        {3: 1, 7: 5},
        model.match(path),
    ):
        assert model.recommend(ratings=source).equals(expected)
    assert model.recommend(ratings={"Ferry": 100, "Odile": 20}, scale="10-100").equals(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title,rating\nFerry,4\nOdile,9\n", "line 3.*outside the scale.*scale="),
        ("title,rating\nFerry,good\n", "line 2.*good"),
        ("title\nFerry\n", "needs a header"),
        ("3,1,4\n3,2,5\n", "needs a header"),
        ("title,rating\nSmoke, and Rain,4\nFerry,3\n", "line 2"),
        ("user,item,rating\n1,1,4\n2,1,3\n", "several users"),
        ("title,rating\nNo Such Film,4\n", "Matched 0 of 1 row.*No Such Film.*palate search"),
        ("", "empty"),
    ],
)
def test_recommend_raises_for_invalid_ratings_file(text, message, model, write_file):
    with pytest.raises(palate.PalateError, match=message):
        model.recommend(ratings=write_file(text))


@pytest.mark.parametrize(
    "ratings", [{1: "5"}, {1: True}, {1: float("nan")}, [{"item": 1}], [3], {1: 10**400}]
)
def test_recommend_raises_for_invalid_ratings_entry(ratings, model):
    with pytest.raises(InvalidParameterError, match="Entry 1 of the ratings") as error:
        model.recommend(ratings=ratings)
    assert error.value.parameter == "ratings"


def test_recommend_raises_for_match_from_another_model(model, model_with_site_ids):
    with pytest.raises(palate.PalateError, match="another model"):
        model_with_site_ids.recommend(ratings=model.match({1: 4}))


def test_cold_start_top_n_overlaps_that_of_known_user_with_same_ratings(get_fitted_model, train_test_split):
    model = get_fitted_model("bayes")
    overlap_counts = []
    for user in range(1, 21):
        history = train_test_split[0].to_frame().filter(user=user)["item", "rating"]
        cold_start_items = set(model.recommend(ratings=history, by="watch")["item"])
        known_user_items = set(model.recommend(user, by="watch")["item"])
        overlap_counts.append(len(cold_start_items & known_user_items))
    assert np.mean(overlap_counts) > 8.5


def test_similar_accepts_id_or_title(model):
    expected = model.similar(5)
    for name in "5", TITLE_BY_ITEM[5], "the pepper strikes back":
        assert model.similar(name).equals(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("The Harbour", r"(?s)Several items.*\(19\d\d\) \[id [12]\].*\(19\d\d\) \[id [12]\]"),
        ("Mothmann", r"Did you mean:\s+Mothman \(1989\) \[id 11\]"),
        ("Qwxz", "Check the spelling"),
        (999, "No item has"),
    ],
)
def test_unknown_or_ambiguous_item_raises_with_candidates(name, message, model):
    for method in model.similar, lambda item: model.explain(item, user=1):
        with pytest.raises(UnknownItemError, match=message) as error:
            method(name)
        assert error.value.parameter == "item"


def test_search_ranks_exact_title_first(model):
    assert model.search("ferry")["item"][0] == 7 and set(model.search("ferry")["item"]) == {6, 7, 14}
    assert model.search("harbour 1952")["item"].to_list() == [2, 1]
    assert model.search("lantern keepr's daugter")["item"].to_list() == [16]
    assert model.search("(").is_empty()
