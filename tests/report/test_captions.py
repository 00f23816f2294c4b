"""The computed sentences of a ratings report, checked against their tables on small and unusual data."""

import re

import numpy as np
import polars as pl
import pytest
from report_captions import assert_states, get_caption

import palate

# User count, item count, row count, and the rating values.
DATA_SHAPES = {
    "eleven_values": (80, 60, 2400, np.arange(11)),
    "half_points": (30, 40, 400, np.arange(1, 11) / 2),
    "continuous": (25, 30, 300, np.linspace(-10, 10, 401)),
    "tiny": (4, 5, 24, np.array([1, 5])),
}


@pytest.fixture(scope="module", params=DATA_SHAPES)
def rows(request):
    user_count, item_count, row_count, values = DATA_SHAPES[request.param]
    rng = np.random.default_rng(0)
    columns = {
        "user": rng.integers(user_count, size=row_count),
        "item": (rng.random(row_count) ** 1.3 * item_count).astype(int),
        "rating": values[(rng.beta(3, 2, row_count) * len(values)).astype(int)],
        "time": rng.integers(10**9, 11 * 10**8, row_count),
    }
    return pl.DataFrame(columns).unique(["user", "item"], keep="first", maintain_order=True)


@pytest.fixture(scope="module")
def study(rows):
    items = range(60)
    catalog = {
        "item": items,
        "title": [f"Book {item}" for item in items],
        "genres": [f"Genre{item % 25}" for item in items],
        "year": [1950 + item % 12 for item in items],
    }
    models = ["item", "item-user", "regularised", "bayes"]
    return palate.run(rows, items=pl.DataFrame(catalog), models=models, test=0.2, rank=4, sweeps=12)


def test_size_of_whole_data_comes_first(study, rows):
    sizes = rows.height, rows["item"].n_unique(), rows["user"].n_unique()
    assert_states(study.findings[0], *sizes, study.metrics["split"]["train"])
    assert next(iter(study.key_metrics.items())) == ("Ratings", f"{rows.height:,}")


def test_error_sentences_name_extremes_of_table_and_chart(study):
    best_name = study.metrics["best"]
    for name in ("error_by_rating", "error_by_segment"):
        table = study.tables[name].sort(best_name)
        lowest_label, highest_label = (
            format(label, "" if "segment" in name else "g") for label in table[[0, -1], 0]
        )
        highest_text, _, lowest_text = get_caption(study, name).partition("lowest on")
        assert f"{highest_label} (RMSE" in highest_text
        assert_states(highest_text, table[best_name].max())
        if table.height > 1:
            assert f"{lowest_label} (RMSE" in lowest_text
            assert_states(lowest_text, table[best_name].min())
        for finding in filter(lambda finding: "is highest on" in finding, study.findings):
            assert f"{highest_label} (RMSE" in finding
        plotted_rows = study.charts[name].spec["layer"][0]["data"]["values"]
        assert sum(row["model"] == best_name for row in plotted_rows) == table.height


def test_model_captions_match_tables(study):
    tables = study.tables
    rmse = tables["comparison"]["rmse"]
    assert_states(study.findings[1], rmse.min(), study.metrics["differences"][0]["gain"])
    assert_states(get_caption(study, "test_error"), rmse.min(), rmse.max())
    assert_states(get_caption(study, "penalty_curve"), tables["penalty_curve"].sort("rmse")["penalty"][0])
    assert_states(get_caption(study, "uncovered_rows"), *filter(None, tables["uncovered_rows"]["rows"]))
    assert_states(get_caption(study, "list_scores"), *tables["list_quality"]["ndcg"])
    assert_states(get_caption(study, "list_quality"), *tables["list_quality"]["users", "coverage"].row(0))
    for name in ("sweeps_test_rmse", "sweeps_train_rmse"):
        final_rows = tables[name].group_by("model", maintain_order=True).last()
        assert_states(get_caption(study, name), *final_rows[:, -1])
    for term in ("item", "user"):
        effects = tables[f"{term}_effects"]["effect"]
        assert_states(get_caption(study, f"{term}_effect_histogram"), *np.quantile(effects, [0.05, 0.95]))
        extremes = tables[f"{term}_effect_extremes"]["effect"]
        assert_states(get_caption(study, f"{term}_effect_extremes"), extremes.min(), extremes.max())
    for name in filter(lambda name: re.match("(best|worst)_items", name), tables):
        first_row = tables[name].row(0, named=True)
        stated_value = first_row.get("mean_prediction", first_row["test_mean"])
        assert f"{first_row['title']} comes first" in get_caption(study, name)
        assert_states(get_caption(study, name), stated_value, first_row["test_ratings"])
    if "calibration" in tables:
        bins = tables["calibration"]
        assert_states(
            get_caption(study, "calibration"), *bins["sd", "rmse"].row(0), *bins["sd", "rmse"].row(-1)
        )
        assert_states(
            get_caption(study, "interval_coverage"), np.average(bins["coverage"], weights=bins["rows"])
        )
    if "item_map" in tables:
        titles = tables["item_map"].sort("first_direction")["title"]
        assert f"from {titles[0]} to {titles[-1]}." in get_caption(study, "item_map")


@pytest.mark.parametrize("entity", ["user", "item"])
def test_activity_captions_match_tables(study, entity):
    counts, means = (column.to_numpy() for column in study.tables[f"per_{entity}"]["ratings", "mean"])
    is_head = counts > counts.mean()
    global_mean = np.average(means, weights=counts)
    expected_by_name = {
        "count_density": (np.median(counts), counts.mean()),
        "count_histogram": (counts.min(), counts.max()),
        "long_tail": (is_head.sum(), is_head.mean(), counts[is_head].sum() / counts.sum()),
        "mean_by_count": (means[is_head].mean(), means[~is_head].mean()),
        "means": ((means > global_mean + 1e-9).mean(), global_mean, *np.quantile(means, [0.25, 0.75])),
        "quartiles": np.quantile(counts, [0.25, 0.75]),
    }
    for name, expected_values in expected_by_name.items():
        assert_states(get_caption(study, f"{entity}_{name}"), *expected_values)
    leader_caption = get_caption(study, "most_rated_items" if entity == "item" else "most_active_users")
    assert_states(leader_caption, counts.max())
    assert ("tied with" in leader_caption) == ((counts == counts.max()).sum() > 1)


def test_data_captions_match_tables(study):
    tables = study.tables
    rating_count = tables["overview"]["ratings"][0]
    assert_states(get_caption(study, "overview"), *tables["overview"]["ratings", "mean"].row(0))
    assert_states(
        get_caption(study, "rating_counts"), tables["rating_counts"]["ratings"].max() / rating_count
    )
    assert_states(get_caption(study, "ratings_ranked"), tables["ratings_ranked"]["share"][:3].sum())
    assert_states(get_caption(study, "filled_pairs"), tables["filled_pairs"]["pairs"][1] / rating_count)
    for name in ("release_year", "year_rated", "month_rated", "item_age"):
        assert_states(get_caption(study, f"{name}_counts"), tables[f"{name}_counts"]["ratings"].max())
    yearly_means = tables["release_year_means"]["mean"]
    assert_states(get_caption(study, "release_year_means"), yearly_means.min(), yearly_means.max())
    for name in ("genre", "genre_combination"):
        table = tables[f"{name}_means"]
        assert_states(get_caption(study, f"{name}_counts"), *(table["ratings"][:3] / rating_count))
        caption = get_caption(study, f"{name}_means")
        described_means = (
            table["mean"][:20] if "20 most rated of" in caption.split("range")[0] else table["mean"]
        )
        assert_states(caption, described_means.min(), described_means.max())


def test_no_table_cell_has_unrounded_digits(study):
    cells = re.findall(
        r"<td[^>]*>([^<]*)</td>", re.sub(r"(?s)id=\"release_year_cubic\".*?</table>", "", study.html())
    )
    assert [cell for cell in cells if re.search(r"[1-9]\d*\.\d{9}|\.[1-9]\d{9}", cell)] == []


def test_items_by_mean_prediction_match_group_by():
    ratings = palate.simulate(300, 60, 9000)
    study = palate.run(ratings, models="item-user", refit=False)
    predictions = study.model.predict(palate.split(ratings)[1])
    means = predictions.group_by("item").agg(pl.mean("prediction"), pl.len()).filter(pl.col("len") >= 10)
    for extreme in ("best", "worst"):
        expected = means.sort("prediction", descending=extreme == "best").head(10)
        assert study.tables[f"{extreme}_items_by_mean"]["item"].to_list() == expected["item"].to_list()
        assert "for one user" in get_caption(study, f"{extreme}_items_item-user")
