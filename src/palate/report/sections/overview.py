"""The data set as a whole: its size and columns, its sparsity, and the item search."""

import numpy as np
import polars as pl
import xxhash

from palate.data.ratings import Ratings
from palate.report import charts
from palate.report.charts import Chart, Spec
from palate.report.formatting import QUARTILE_COLUMNS, format_number, format_percent
from palate.report.sections import search
from palate.report.statistics import (
    METADATA_COLUMNS,
    SECONDS_PER_DAY,
    RatingStatistics,
    RatingTotals,
    gather_item_metadata,
    widen_to_float64,
)
from palate.report.study import ReportItem, Section
from palate.utils.arrays import MISSING_TIMESTAMP, Array
from palate.utils.formatting import format_count

_PREVIEW_ROW_COUNT = 6
_SPARSITY_SAMPLE_SIZE = 60  # Users, and also items.
_HASHED_ROW_COUNT = 100_000


def build_overview_section(
    statistics: RatingStatistics, test_ratings: Ratings | None, totals: RatingTotals
) -> Section:
    """If there are `test_ratings`, `statistics` describes the training rows."""
    if test_ratings is None:
        subsets = {"all": statistics}
        introduction = ""
    else:
        subsets = {"training": statistics, "test": RatingStatistics(test_ratings)}
        introduction = "From here on, the page describes the training rows only, except in the look-up."
    report_items = [_tabulate_sizes(subsets), _tabulate_first_rows(statistics), _tabulate_columns(statistics)]
    finding = _describe_size(statistics, totals, is_split=test_ratings is not None)
    return Section("Overview", introduction, report_items, findings=[finding])


def build_sparsity_section(statistics: RatingStatistics, seed: int) -> Section:
    return Section(
        "Sparsity", report_items=[_plot_matrix_sample(statistics, seed), _tabulate_density(statistics)]
    )


def build_search_section(statistics: RatingStatistics, totals: RatingTotals, *, is_split: bool) -> Section:
    if not is_split:
        return search.build_section(totals.items, ["ratings", "mean"])
    training_items = statistics.items.select(
        pl.col("item").cast(pl.String), training_ratings="ratings", training_mean="mean"
    )
    items = totals.items.join(training_items, "item", how="left", maintain_order="left")
    items = items.with_columns(pl.col("training_ratings").fill_null(0))
    introduction = "Ratings and Mean are of the whole data. The other sections show the training figures."
    return search.build_section(items, ["ratings", "mean", "training_ratings", "training_mean"], introduction)


def _describe_size(statistics: RatingStatistics, totals: RatingTotals, *, is_split: bool) -> str:
    noun = "simulated rating" if statistics.ratings.source.simulated else "rating"
    subject = "The mean rating is"
    if is_split:
        subject = f"The training rows are {len(statistics.ratings):,} of them, and their mean is"
    return (
        f"The data holds {format_count(totals.rating_count, noun)} "
        f"of {format_count(totals.items.height, 'item')} "
        f"by {format_count(totals.user_count, 'user')}, "
        f"which fills {format_percent(totals.density)} of the user-item matrix. "
        f"{subject} {format_number(statistics.mean)}, "
        f"with a standard deviation of {format_number(statistics.std)}."
    )


def _tabulate_sizes(subsets: dict[str, RatingStatistics]) -> ReportItem:
    rows = [{"rows": name} | _summarize_subset(statistics) for name, statistics in subsets.items()]
    table = pl.DataFrame(rows, infer_schema_length=None)
    first_row = table.row(0, named=True)
    caption = (
        f"{format_count(first_row['ratings'], 'rating')}, with a mean of {format_number(first_row['mean'])}"
    )
    if "test" in subsets:
        caption += f", train the models; {len(subsets['test'].ratings):,} more test them"
    caption += "."
    if first_row.get("first_date"):
        caption += f" They range from {first_row['first_date']} to {first_row['last_date']}."
    return ReportItem("overview", "Size", caption, table, full_width=True, significant_digits=7)


def _summarize_subset(statistics: RatingStatistics) -> dict[str, object]:
    summary: dict[str, object] = {
        "ratings": len(statistics.ratings),
        "users": statistics.users.height,
        "items": statistics.items.height,
    }
    if "genres" in statistics.items:
        combinations = statistics.items["genres"].unique()
        summary["genres"] = combinations.drop_nulls().str.split("|").explode().n_unique()
        summary["genre_combinations"] = len(combinations)
    summary |= {"mean": statistics.mean, "sd": statistics.std}
    timestamps = statistics.timestamps
    if len(timestamps):
        summary["first_date"], summary["last_date"] = _convert_to_dates([timestamps.min(), timestamps.max()])
    return summary


def _tabulate_first_rows(statistics: RatingStatistics) -> ReportItem:
    ratings = statistics.ratings
    rows = slice(_PREVIEW_ROW_COUNT)
    table = pl.DataFrame(
        {
            "user": statistics.user_labels.gather(ratings.user_indices[rows]),
            "item": ratings.items.decode(ratings.item_indices[rows]),
            "rating": widen_to_float64(ratings.values[rows]),
        }
    )
    if ratings.timestamps is not None:
        timestamps = pl.Series(ratings.timestamps[rows]).replace(MISSING_TIMESTAMP, None)
        table = table.with_columns(time=pl.from_epoch(timestamps))
    table = table.hstack(gather_item_metadata(ratings, ratings.item_indices[rows]))
    caption = f"The first {format_count(table.height, 'row')} as read. The page holds no others."
    return ReportItem("first_rows", "First rows", caption, table, full_width=True)


def _tabulate_columns(statistics: RatingStatistics) -> ReportItem:
    counts_by_column = {"user": statistics.users, "item": statistics.items, "rating": statistics.value_counts}
    if statistics.timestamped_rows is not None:
        counts_by_column["day"] = statistics.days
    counts_by_column |= {name: statistics.items for name in METADATA_COLUMNS if name in statistics.items}
    summaries = {
        name: _summarize_column(name, counts, len(statistics.ratings))
        for name, counts in counts_by_column.items()
    }
    table = pl.DataFrame(list(summaries.values()), infer_schema_length=None)
    incomplete_columns = table.filter(pl.col("missing") > 0).select("column", "missing").rows()
    missing_text = "; ".join(f"{name} in {format_count(count, 'row')}" for name, count in incomplete_columns)
    caption = f"The median rating is {summaries['rating']['median']}. "
    caption += f"Missing: {missing_text}." if missing_text else "No value is missing."
    return ReportItem("columns", "Column summary", caption, table, full_width=True)


def _summarize_column(name: str, value_counts: pl.DataFrame, row_count: int) -> dict[str, object]:
    """`value_counts` has the values in column `name`, and their frequencies in `ratings`."""
    value_counts = value_counts.select(name, "ratings").drop_nulls()
    summary: dict[str, object] = {
        "column": name,
        "distinct": value_counts[name].n_unique(),
        "missing": row_count - int(value_counts["ratings"].sum()),
    }
    if not value_counts[name].dtype.is_numeric():
        return summary
    values, counts = (column.to_numpy() for column in value_counts.sort(name).cast({name: pl.Float64}))
    numbers = [*_compute_weighted_quartiles(values, counts), np.average(values, weights=counts)]
    if name == "day":
        texts = [str(date) for date in _convert_to_dates([int(day) * SECONDS_PER_DAY for day in numbers])]
    else:
        number_format = ".4g" if name == "rating" else ".0f"
        texts = [format(number, number_format) for number in numbers]
    return summary | dict(zip((*QUARTILE_COLUMNS, "mean"), texts, strict=True))


def _compute_weighted_quartiles(sorted_values: Array, counts: Array) -> list[float]:
    """Return the minimum, the quartiles and the maximum, with linear interpolation."""
    cumulative_counts = counts.cumsum()
    positions = np.linspace(0, cumulative_counts[-1] - 1, 5)
    lower = sorted_values[cumulative_counts.searchsorted(np.floor(positions), "right")]
    upper = sorted_values[cumulative_counts.searchsorted(np.ceil(positions), "right")]
    return list(lower + (upper - lower) * (positions % 1))


def _convert_to_dates(unix_seconds: list[int]) -> list[object]:
    return pl.from_epoch(pl.Series(unix_seconds, dtype=pl.Int64)).dt.date().to_list()


def _plot_matrix_sample(statistics: RatingStatistics, seed: int) -> ReportItem:
    ratings = statistics.ratings
    # The page shows `seed`, so with it alone a reader could repeat the draw and identify each row's user.
    data_digest = xxhash.xxh3_64_intdigest(
        ratings.item_indices[:_HASHED_ROW_COUNT].tobytes() + ratings.values[:_HASHED_ROW_COUNT].tobytes()
    )
    rng = np.random.default_rng([seed, data_digest])
    user_count = min(_SPARSITY_SAMPLE_SIZE, statistics.users.height)
    user_indices = rng.choice(statistics.users["index"].to_numpy(), user_count, replace=False)
    user_rows = statistics.find_user_rows(user_indices)
    item_indices = rng.permutation(np.unique(ratings.item_indices[user_rows]))[:_SPARSITY_SAMPLE_SIZE]
    item_count = len(item_indices)
    rows = user_rows[np.isin(ratings.item_indices[user_rows], item_indices)]

    # Positions in the sample replace the ids, so the page does not disclose who rated what.
    user_positions = pl.Series(ratings.user_indices[rows]).replace_strict(
        user_indices, np.arange(user_count) + 1
    )
    item_positions = pl.Series(ratings.item_indices[rows]).replace_strict(
        item_indices, np.arange(item_count) + 1
    )
    table = pl.DataFrame({"row": user_positions, "column": item_positions}).sort("row", "column")
    caption = (
        f"{format_count(user_count, 'random user')}, and {item_count} of the items that any of them rated: "
        f"{format_percent(len(rows) / (user_count * item_count))} of the entries hold a rating. "
        f"Over all users and items, {format_percent(statistics.density)} do."
    )
    x = _make_matrix_axis("column", "Items", item_count)
    y = _make_matrix_axis("row", "Users", user_count)
    chart = Chart([charts.make_layer(table, {"type": "rect"}, tooltip=False, x=x, y=y)], height=360)
    return ReportItem("sparsity", "A sample of the user-item matrix", caption, table, chart)


def _make_matrix_axis(column: str, title: str, size: int) -> Spec:
    axis = {"labels": False, "ticks": False, "domain": False, "grid": True, "tickBand": "extent"}
    return charts.make_category_axis(column, title) | {
        "scale": {"domain": list(range(1, size + 1))},
        "axis": axis,
    }


def _tabulate_density(statistics: RatingStatistics) -> ReportItem:
    pair_count = statistics.users.height * statistics.items.height
    rated_count = len(statistics.ratings)
    table = pl.DataFrame(
        {"kind": ["rated", "unrated", "all"], "pairs": [rated_count, pair_count - rated_count, pair_count]}
    )
    table = table.with_columns(share=pl.col("pairs") / pair_count)
    caption = f"For each rating, {format_number(pair_count / rated_count - 1, 2)} user-item pairs have none."
    return ReportItem("filled_pairs", "Density of the whole matrix", caption, table)
