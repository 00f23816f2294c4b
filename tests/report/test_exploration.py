"""`palate.explore`: the data sections of the report, checked against reference group-bys."""

import re
import subprocess
import sys
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate

GENRES = ["Drama", "Comedy", "Comedy|Drama", "Drama|Horror", None]


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    row_count = 4000
    frame = pl.DataFrame(
        {
            "user": rng.integers(1, 200, row_count),
            "item": (rng.random(row_count) ** 2 * 150).astype(int),
            "rating": rng.integers(1, 11, row_count) / 2,
            "time": rng.integers(10**9, 13 * 10**8, row_count),
        }
    )
    return frame.unique(["user", "item"], keep="first", maintain_order=True)


@pytest.fixture(scope="module")
def catalog():
    items = range(160)  # The last ten have no ratings.
    return pl.DataFrame(
        {
            "item": items,
            "title": [f"Book {item}" for item in items],
            "genres": [GENRES[item % 5] for item in items],
            "year": [1950 + item % 40 for item in items],
        }
    )


@pytest.fixture(scope="module")
def study(rows, catalog):
    return palate.explore(rows, items=catalog)


def compute_group_statistics(frame, key_column):
    return frame.group_by(key_column).agg(
        ratings=pl.len(), mean=pl.col("rating").mean(), sd=pl.col("rating").std()
    )


def assert_tables_match(table, expected, columns=("ratings", "mean")):
    key = expected.columns[0]
    left, right = (frame.select(key, *columns).sort(key) for frame in (table, expected))
    assert_frame_equal(left, right, check_dtypes=False)


@pytest.mark.parametrize("entity", ["user", "item"])
def test_user_and_item_tables_match_group_by(study, rows, entity):
    expected = compute_group_statistics(rows, entity)
    assert_tables_match(study.tables[f"per_{entity}"], expected, ("ratings", "mean", "sd"))
    for name in ("count_histogram", "count_by_id", "mean_by_count", "means"):
        assert study.tables[f"{entity}_{name}"][f"{entity}s"].sum() == expected.height
    quartiles = np.quantile(expected["ratings"], [0, 0.25, 0.5, 0.75, 1])
    assert study.tables[f"{entity}_quartiles"]["ratings"][:5].to_list() == pytest.approx(quartiles)


def test_overview_matches_input_statistics(study, rows):
    overview = study.tables["overview"].row(0, named=True)
    assert (overview["ratings"], overview["users"], overview["items"]) == (rows.height, 199, 150)
    assert (overview["genres"], overview["genre_combinations"]) == (3, 5)
    assert (overview["mean"], overview["sd"]) == pytest.approx((rows["rating"].mean(), rows["rating"].std()))
    assert overview["first_date"] == pl.from_epoch(rows["time"]).dt.date().min()
    item = study.tables["columns"].filter(column="item").row(0, named=True)
    assert float(item["median"]) == rows["item"].median()


def test_rating_counts_match_group_by(study, rows):
    assert_tables_match(study.tables["rating_counts"], compute_group_statistics(rows, "rating"), ["ratings"])
    whole_count = (rows["rating"] % 1 == 0).sum()
    assert study.tables["whole_and_half"]["ratings"].to_list() == [whole_count, rows.height - whole_count]


def test_genre_tables_match_group_by(study, rows, catalog):
    joined = rows.join(catalog, "item").with_columns(pl.col("genres").fill_null("(no genre)"))
    assert_tables_match(study.tables["genre_combination_counts"], compute_group_statistics(joined, "genres"))
    exploded = joined.with_columns(genre=pl.col("genres").str.split("|")).explode("genre")
    assert_tables_match(study.tables["genre_means"], compute_group_statistics(exploded, "genre"))
    assert study.tables["typical_users_genre_combination_means"]["ratings"].sum() == pytest.approx(
        10 * rows.height / 199, abs=10
    )


def test_release_year_means_and_cubic_match_polyfit(study, rows, catalog):
    expected = compute_group_statistics(rows.join(catalog, "item"), "year").sort("year")
    assert_tables_match(study.tables["release_year_means"], expected)
    *coefficients, r_squared, years = study.tables["release_year_cubic"].row(0)
    fitted = np.polyval(np.polyfit(expected["year"] - 1970, expected["mean"], 3), expected["year"] - 1970)
    assert np.polyval(coefficients[::-1], expected["year"].to_numpy()) == pytest.approx(fitted)
    assert (r_squared, years) == pytest.approx((np.corrcoef(fitted, expected["mean"])[0, 1] ** 2, 40))


def test_year_and_item_age_means_match_group_by(study, rows):
    age = (pl.col("time") - pl.col("time").min().over("item")) / (30 * 86_400)
    with_periods = rows.with_columns(year=pl.from_epoch("time").dt.year(), months=age.round())
    assert_tables_match(study.tables["year_rated_means"], compute_group_statistics(with_periods, "year"))
    assert_tables_match(study.tables["item_age_means"], compute_group_statistics(with_periods, "months"))


def test_short_history_is_grouped_by_day_and_missing_timestamps_are_counted():
    days = [date(2024, 3, 1), date(2024, 3, 1), date(2024, 3, 9), None]
    study = palate.explore(
        pl.DataFrame({"user": list("abcd"), "item": "x", "rating": [1, 2, 4, 5], "time": days})
    )
    assert study.tables["day_rated_means"].rows() == [("2024-03-01", 2, 1.5), ("2024-03-09", 1, 4.0)]
    assert any("1 rating with no time" in line for line in study.notes)


def test_explore_with_split_describes_training_rows(rows):
    train, test = palate.split(palate.read(rows), method="per-user", test=0.2, seed=3)
    study = palate.explore(rows, split="per-user", test=0.2, seed=3)
    assert study.tables["overview"]["ratings"].to_list() == [len(train), len(test)]
    assert study.tables["per_item"]["ratings"].sum() == len(train)
    assert "training rows" in study.findings[0]


def test_sections_without_data_are_omitted_with_reason(rows):
    study = palate.explore(rows.drop("time"))
    assert not [name for name in study.tables if re.search("genre|year|age", name)]
    for reason in ("no times", "genres", "years", "titles"):
        assert sum(reason in line for line in study.notes) == 1
    assert not re.search(r"\b(film|movie|star)s?\b", study.html().split('<script type="module">')[0])


def test_findings_report_dropped_row_count(rows):
    study = palate.explore(pl.concat([rows, rows.head(7)]))
    assert re.search(r"\b7\b", study.findings[-1])


@pytest.mark.parametrize("ratings", [[3], [0, 0, 0], [-10.0, 9.5, 0.25], [0.1, 0.2, 0.3], [10, 40, 100]])
def test_tiny_data_renders_without_nan_on_any_scale(ratings):
    study = palate.explore(
        pl.DataFrame({"user": "a", "item": range(len(ratings)), "rating": ratings}), feedback="explicit"
    )
    assert study.tables["rating_counts"]["rating"].to_list() == sorted(set(ratings))
    assert not re.search(r"\b(nan|inf)\b", study.html().split("<script")[0])


def test_continuous_ratings_are_binned(rows):
    scores = np.random.default_rng(0).uniform(0, 100, rows.height)
    bins = palate.explore(rows.with_columns(rating=scores)).tables["rating_counts"]
    assert bins.height <= 41
    assert bins["ratings"].sum() == rows.height


def test_page_size_is_independent_of_rating_count():
    small_page = palate.explore(palate.simulate(1_000, 500, 20_000)).html()
    large_page = palate.explore(palate.simulate(10_000, 500, 200_000)).html()
    assert len(large_page) < 1.1 * len(small_page)


def test_saved_csv_tables_escape_formulas(rows, catalog, tmp_path):
    formulas = catalog.with_columns(title="=1+" + pl.col("item").cast(pl.String))
    study = palate.explore(rows, items=formulas, out=tmp_path, tables=True)
    assert {path.stem for path in (tmp_path / "tables").iterdir()} == set(study.tables)
    written = pl.read_csv(tmp_path / "tables" / "per_item.csv")
    assert written["ratings"].sum() == rows.height
    assert not written["title"].str.starts_with("=").any()


def test_charts_save_as_images_and_display_in_notebooks(tmp_path):
    frame = pl.DataFrame({"user": list("ab"), "item": list("xy"), "rating": [1, 5]})
    study = palate.explore(frame, out=tmp_path, charts=True)
    assert set(study.charts) <= set(study.tables)
    for name, chart in study.charts.items():
        assert (tmp_path / "charts" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert chart.title in (tmp_path / "charts" / f"{name}.svg").read_text(encoding="utf-8")
    assert study.charts["rating_counts"]._repr_svg_().startswith("<svg")
    assert study._repr_html_().count("<") == 2  # The page is escaped inside the iframe's attribute.


def test_html_is_deterministic(study, rows, catalog):
    assert palate.explore(rows, items=catalog).html() == study.html()


def test_explore_imports_neither_numba_nor_scipy():
    code = "import palate, sys; palate.explore('simulated'); print({'numba', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_unknown_table_or_chart_name_suggests_closest_names(rows):
    study = palate.explore(rows)
    for mapping in study.tables, study.charts:
        with pytest.raises(KeyError, match="nearest names are rating_counts"):
            mapping["ratings_count"]
