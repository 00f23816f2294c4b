"""The distribution of rating values."""

import polars as pl

from palate.report import binning, charts
from palate.report.charts import Chart
from palate.report.formatting import format_percent, format_tie
from palate.report.statistics import RatingStatistics
from palate.report.study import ReportItem, Section
from palate.utils.arrays import Array

MAX_DISCRETE_VALUES = 21  # Ratings with more distinct values are binned.
_RANKED_VALUE_COUNT = 12


def build_section(statistics: RatingStatistics) -> Section:
    share = pl.col("ratings") / len(statistics.ratings)
    value_counts = statistics.value_counts.with_columns(share=share)
    value_kind = pl.when(pl.col("rating") % 1 == 0).then(pl.lit("whole")).otherwise(pl.lit("half"))
    is_on_half_point_grid = (value_counts["rating"] % 0.5 == 0).all()
    has_half_points = is_on_half_point_grid and value_counts.select(value_kind.n_unique()).item() == 2

    if value_counts.height > MAX_DISCRETE_VALUES:
        distribution = _plot_histogram(statistics.ratings.values, value_counts.height)
    elif has_half_points:
        distribution = _plot_value_counts(value_counts.with_columns(kind=value_kind))
    else:
        distribution = _plot_value_counts(value_counts)
    section = Section("Ratings", report_items=[distribution, _plot_most_frequent_values(value_counts)])
    if has_half_points:
        kind_counts = value_counts.group_by(kind=value_kind).agg(pl.col("ratings").sum())
        kind_counts = kind_counts.with_columns(share=share).sort("kind", descending=True)
        section.report_items.append(_plot_whole_and_half_points(kind_counts))
    else:
        section.omissions.append("No chart of whole against half points: the ratings are not in halves.")
    return section


def _plot_value_counts(table: pl.DataFrame) -> ReportItem:
    by_frequency = table.sort("ratings", "rating")
    descriptions = [
        f"{rating:g} ({format_percent(share)})" for rating, share in by_frequency["rating", "share"].rows()
    ]
    if table.height == 1:
        caption = f"The only rating is {descriptions[0]}."
    elif table["ratings"].n_unique() == 1:
        caption = f"Each of the {table.height} values makes up {format_percent(table['share'][0])}."
    else:
        caption = (
            f"The most frequent rating is {descriptions[-1]}{format_tie(table['ratings'])} and the least "
            f"frequent is {descriptions[0]}{format_tie(-table['ratings'])}."
        )
    encoding = {}
    if "kind" in table:
        encoding["color"] = charts.make_series_encoding("kind") | {"scale": {"domain": ["whole", "half"]}}
    chart = Chart([charts.make_bar_layer(table, "rating", "ratings", None, **encoding)])
    return ReportItem("rating_counts", "Rating distribution", caption, table, chart)


def _plot_histogram(values: Array, distinct_count: int) -> ReportItem:
    bins = binning.compute_histogram(values, "ratings")
    low, high, count = bins.sort("ratings").row(-1)
    caption = (
        f"Ratings take {distinct_count:,} distinct values. The modal bin, from {low:g} to {high:g}, "
        f"holds {format_percent(count / len(values))} of them."
    )
    chart = Chart([charts.make_histogram_layer(bins, "Rating")])
    return ReportItem("rating_counts", "Rating distribution", caption, bins, chart)


def _plot_most_frequent_values(value_counts: pl.DataFrame) -> ReportItem:
    table = value_counts.sort("ratings", "rating", descending=True).head(_RANKED_VALUE_COUNT)
    top_rows = table.head(3)
    top_values = ", ".join(f"{value:g}" for value in top_rows["rating"])
    top_share = format_percent(top_rows["share"].to_numpy().sum())
    caption = f"The most frequent values ({top_values}) make up {top_share} of the ratings."
    x = charts.make_numeric_axis("share", "Share of ratings")
    chart = charts.make_horizontal_chart(table, "rating", x, value_format=".1%")
    return ReportItem("ratings_ranked", "Values by frequency", caption, table, chart)


def _plot_whole_and_half_points(table: pl.DataFrame) -> ReportItem:
    caption = f"{format_percent(table['share'][0])} of the ratings are whole numbers."
    chart = charts.make_horizontal_chart(
        table, "kind", charts.make_numeric_axis("ratings"), value_format=",d"
    )
    return ReportItem("whole_and_half", "Whole against half points", caption, table, chart, full_width=True)
