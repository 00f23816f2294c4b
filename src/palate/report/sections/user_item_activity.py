"""Item popularity and user activity. `summary` has one row per entity, which is an item or a user."""

from typing import Literal

import numpy as np
import polars as pl

from palate.report import binning, charts
from palate.report.charts import Chart, Spec
from palate.report.formatting import format_number, format_percent, format_range, format_tie
from palate.report.pseudonyms import describe_user_labels, needs_pseudonyms
from palate.report.statistics import RatingStatistics, make_display_titles
from palate.report.study import ReportItem, Section
from palate.utils.arrays import Array
from palate.utils.formatting import format_count

type Entity = Literal["item", "user"]

_LISTED_ROW_COUNT = 10
_MAX_DENSITY_BINS = 50
_MIN_USERS_PER_GROUP = 10
_MAX_USER_GROUPS = 100


def build_item_section(statistics: RatingStatistics, *, is_split: bool) -> Section:
    summary = statistics.items.drop("index")
    most_rated = _select_by_count(summary, "item", descending=True)
    titles = make_display_titles(most_rated)
    max_count = format_count(most_rated["ratings"][0], "rating")
    caption = f"{titles[0]} leads, with {max_count}{format_tie(summary['ratings'])}."
    if "title" in most_rated:
        most_rated = most_rated.with_columns(titles)
    column_names = [
        name for name in ("item", "title", "ratings", "mean", "sd", "genres") if name in most_rated
    ]
    report_items = _plot_distributions(summary, "item", statistics)
    report_items.append(
        ReportItem("most_rated_items", "Most rated items", caption, most_rated[column_names], full_width=True)
    )
    finding = f"{describe_concentration(summary['ratings'].to_numpy(), 'item', 'rating')} {caption}"
    if is_split:
        finding = f"In the training rows, {finding[0].lower()}{finding[1:]}"
    return Section("Items", report_items=report_items, findings=[finding], extra_tables={"per_item": summary})


def build_user_section(statistics: RatingStatistics) -> Section:
    summary = statistics.users.drop("index")
    report_items = _plot_distributions(summary, "user", statistics)
    for extreme, quantifier in (("most", "most"), ("least", "fewest")):
        table = _select_by_count(summary, "user", descending=extreme == "most")
        tie_note = format_tie(summary["ratings"] if extreme == "most" else -summary["ratings"])
        caption = f"User {table['user'][0]} gave the {quantifier} ratings: {table['ratings'][0]:,}{tie_note}."
        report_items.append(
            ReportItem(f"{extreme}_active_users", f"{extreme.title()} active users", caption, table)
        )
    introduction = describe_user_labels(statistics.ratings)
    return Section("Users", introduction, report_items, extra_tables={"per_user": summary})


def plot_against_count(
    points: pl.DataFrame, entity: Entity, name: str, title: str, y_title: str
) -> ReportItem:
    """Plot the second column of `points` against the first, `ratings`, on a log scale."""
    x = charts.apply_log_scale(charts.make_x_axis("ratings", f"Ratings per {entity}"), points["ratings"])
    y = charts.make_numeric_axis(points.columns[1], y_title, zero=False, nice=False, padding=8)
    table = binning.bin_points(points, f"{entity}s", log_x=True)
    chart, legend = _make_scatter_chart(table, binning.smooth_points(points, log_x=True), x, y)
    counts, values = (column.to_numpy() for column in points)
    is_above_mean = counts > counts.mean()
    if is_above_mean.any():
        means = format_range(
            values[is_above_mean].mean(), values[~is_above_mean].mean(), separator="and the rest"
        )
        caption = f"{entity.title()}s with over {format_count(int(counts.mean()), 'rating')} average {means}."
    else:
        caption = f"Every {entity} has {format_count(counts[0], 'rating')}."
    return ReportItem(name, title, f"{caption} {legend}", table, chart)


def _make_scatter_chart(
    binned_points: pl.DataFrame, trend: pl.DataFrame, x: Spec, y: Spec
) -> tuple[Chart, str]:
    """Return a scatter plot, with `trend` if that has at least two points, and a sentence explaining it."""
    layers = [charts.make_scatter_layer(binned_points, x, y)]
    legend = f"A point's size counts {binned_points.columns[-1]}"
    if trend.height >= 2:
        layers.append(charts.make_trend_layer(trend, x, y))
        legend += "; the line is a moving average"
    return Chart(layers), f"{legend}."


def _plot_distributions(
    summary: pl.DataFrame, entity: Entity, statistics: RatingStatistics
) -> list[ReportItem]:
    means = summary.select("ratings", "mean")
    report_items = [
        _plot_count_density(summary, entity),
        _plot_count_histogram(summary, entity),
        plot_long_tail(summary["ratings"].to_numpy(), entity, "rating"),
        _plot_count_by_item_id(summary) if entity == "item" else _plot_count_by_user_group(statistics),
        plot_against_count(
            means, entity, f"{entity}_mean_by_count", "Mean rating against count", "Mean rating"
        ),
        _plot_mean_histogram(summary, entity, statistics.mean),
    ]
    if summary["sd"].count():
        report_items.append(_plot_std_distribution(summary, entity))
    report_items.append(_tabulate_quartiles(summary, entity))
    return report_items


def _select_by_count(summary: pl.DataFrame, entity: Entity, *, descending: bool) -> pl.DataFrame:
    return summary.sort("ratings", entity, descending=[descending, False]).head(_LISTED_ROW_COUNT)


def describe_concentration(counts: Array, entity: Entity, row_noun: str) -> str:
    head_counts = counts[counts > counts.mean()]
    if len(head_counts) == 0:
        return f"Every {entity} has {format_count(counts[0], row_noun)}."
    return (
        f"The {format_count(len(head_counts), entity)} with more than the mean count, "
        f"{format_percent(len(head_counts) / len(counts))} of all, "
        f"{'accounts' if len(head_counts) == 1 else 'account'} for "
        f"{format_percent(head_counts.sum() / counts.sum())} of the {row_noun}s."
    )


def _plot_count_density(summary: pl.DataFrame, entity: Entity) -> ReportItem:
    counts = summary["ratings"].to_numpy()
    axis_limit = int(max(np.quantile(counts, 0.99, method="higher"), np.ceil(counts.mean())))
    bin_width = int(np.ceil(axis_limit / _MAX_DENSITY_BINS))
    edges = np.arange(counts.min(), axis_limit + bin_width + 1, bin_width)
    plotted_counts = counts[counts < edges[-1]]
    bins = binning.compute_histogram(plotted_counts, "share", edges).with_columns(
        pl.col("share") / len(counts)
    )
    mean_text = format_number(counts.mean(), 2)
    layers = [
        charts.make_histogram_layer(bins, f"Ratings per {entity}", f"Share of {entity}s"),
        *charts.make_vertical_rule_layers(counts.mean(), f"mean {mean_text}"),
    ]
    caption = f"The median count is {np.median(counts):,.12g}, and the mean is {mean_text}."
    if len(plotted_counts) < len(counts):
        caption += f" The tail extends beyond the axis, to {counts.max():,}."
    return ReportItem(f"{entity}_count_density", f"Ratings per {entity}", caption, bins, Chart(layers))


def _plot_count_histogram(summary: pl.DataFrame, entity: Entity) -> ReportItem:
    counts = summary["ratings"].to_numpy()
    bins = binning.compute_histogram(counts, f"{entity}s", binning.make_log_edges(counts, 18))
    caption = f"Counts range from {counts.min():,} to {counts.max():,}."
    if counts.min() < 10:
        caption += (
            f" {format_percent((counts < 5).mean())} of {entity}s have under 5 ratings, "
            f"and {format_percent((counts < 10).mean())} under 10."
        )
    chart = Chart([charts.make_histogram_layer(bins, f"Ratings per {entity}", log_x=True)])
    return ReportItem(
        f"{entity}_count_histogram", f"Ratings per {entity}, on a log scale", caption, bins, chart
    )


def plot_long_tail(counts: Array, entity: Entity, row_noun: str) -> ReportItem:
    descending_counts = np.sort(counts)[::-1]
    cumulative_counts = np.append(0, descending_counts.cumsum())
    # Quadratic spacing samples the steep start of the curve most densely.
    entity_counts = np.unique((np.linspace(0, 1, 61) ** 2 * len(counts)).round().astype(np.int64))
    table = pl.DataFrame(
        {
            f"{entity}s": entity_counts,
            f"share_of_{entity}s": entity_counts / len(counts),
            f"share_of_{row_noun}s": cumulative_counts[entity_counts] / cumulative_counts[-1],
        }
    )
    x = charts.make_x_axis(f"share_of_{entity}s", f"Share of {entity}s, most {row_noun}s first", padding=0)
    chart = Chart([charts.make_line_layer(table, x, charts.make_numeric_axis(f"share_of_{row_noun}s"))])
    caption = describe_concentration(counts, entity, row_noun)
    return ReportItem(f"{entity}_long_tail", "The long tail", caption, table, chart)


def _make_id_axis(title: str) -> Spec:
    x = charts.make_x_axis("id", title)
    x["axis"]["labelExpr"] = charts.SI_LABEL_EXPRESSION
    return x


def _plot_count_by_item_id(summary: pl.DataFrame) -> ReportItem:
    if summary["item"].dtype.is_integer():
        positions = pl.col("item")
        x = _make_id_axis("Item id")
    else:
        positions = pl.col("item").cast(pl.String).rank("ordinal")
        x = _make_id_axis("Alphabetical rank of the item id")
    points = summary.select(id=positions.cast(pl.Float64), ratings="ratings").sort("id")
    y = charts.apply_log_scale(charts.make_numeric_axis("ratings"), points["ratings"])
    table = binning.bin_points(points, "items", log_y=True).with_columns(pl.col("id").round())
    chart, legend = _make_scatter_chart(table, binning.smooth_points(points), x, y)
    counts = points["ratings"].to_numpy()
    lower_half_mean = counts[: (len(counts) + 1) // 2].mean()
    upper_half_mean = counts[len(counts) // 2 :].mean()
    caption = (
        f"The lower half of the ids average {format_number(lower_half_mean)} ratings each, "
        f"and the upper half {format_number(upper_half_mean)}. {legend}"
    )
    return ReportItem("item_count_by_id", "Count against id", caption, table, chart)


def _plot_count_by_user_group(statistics: RatingStatistics) -> ReportItem:
    """Plot the mean count per group of consecutive ids. A point per user would disclose each user's count."""
    users = statistics.users
    if needs_pseudonyms(statistics.ratings):
        positions = pl.int_range(1, pl.len() + 1)
        x = _make_id_axis("Users in order of first appearance")
    else:
        positions = pl.col("user").cast(pl.Int64)
        x = _make_id_axis("User id")
    points = users.select(id=positions, ratings="ratings").sort("id")
    group_count = int(np.clip(users.height // _MIN_USERS_PER_GROUP, 1, _MAX_USER_GROUPS))
    group_index = (pl.int_range(pl.len()) * group_count // pl.len()).alias("group")
    groups = points.group_by(group_index, maintain_order=True)
    table = groups.agg(pl.mean("id").round(), pl.mean("ratings"), users=pl.len()).drop("group")
    y = charts.make_numeric_axis("ratings", "Mean ratings per user")
    chart = Chart([charts.make_scatter_layer(table, x, y)])
    means = table["ratings"].to_numpy()
    min_group_size = int(table["users"].to_numpy().min())
    caption = (
        f"Each point averages at least {format_count(min_group_size, 'consecutive user')}. "
        f"The averages range from {format_range(means.min(), means.max())} ratings."
    )
    return ReportItem("user_count_by_id", "Count against id", caption, table, chart)


def _plot_mean_histogram(summary: pl.DataFrame, entity: Entity, global_mean: float) -> ReportItem:
    means = summary["mean"].to_numpy()
    bins = binning.compute_histogram(means, f"{entity}s")
    lower_quartile, upper_quartile = np.quantile(means, [0.25, 0.75])
    caption = (
        f"{format_percent((means > global_mean + 1e-9).mean())} "
        f"of {entity}s average above the global mean of "
        f"{format_number(global_mean)}. "
        f"The interquartile range is {format_range(lower_quartile, upper_quartile)}."
    )
    layers = [
        charts.make_histogram_layer(bins, "Mean rating"),
        *charts.make_vertical_rule_layers(global_mean, f"overall {format_number(global_mean)}"),
    ]
    return ReportItem(f"{entity}_means", f"Mean rating per {entity}", caption, bins, Chart(layers))


def _plot_std_distribution(summary: pl.DataFrame, entity: Entity) -> ReportItem:
    count_threshold = int(summary["ratings"].to_numpy().mean())
    counts, stds = (column.to_numpy() for column in summary.select("ratings", "sd").drop_nulls())
    edges = binning.make_linear_edges(0, stds.max(), min(25, 5 + len(stds) // 20))
    stds_by_group = {
        f"up to {format_count(count_threshold, 'rating')}": stds[counts <= count_threshold],
        f"over {format_count(count_threshold, 'rating')}": stds[counts > count_threshold],
    }
    bin_center = (pl.col("from") + pl.col("to")) / 2
    histograms = []
    medians = []
    for label, group_stds in stds_by_group.items():
        if len(group_stds) == 0:
            continue
        bins = binning.compute_histogram(group_stds, "share", edges)
        histograms.append(
            bins.select(group=pl.lit(label), sd=bin_center, share=pl.col("share") / len(group_stds))
        )
        medians.append(f"{format_number(np.median(group_stds))} with {label}")
    table = pl.concat(histograms)
    x = charts.make_x_axis("sd", f"Standard deviation of each {entity}'s ratings")
    y = charts.make_numeric_axis("share", f"Share of {entity}s")
    chart = Chart([charts.make_line_layer(table, x, y, series_column="group")])
    caption = f"The median standard deviation is {', and '.join(medians)}."
    return ReportItem(f"{entity}_sd", f"Standard deviation per {entity}", caption, table, chart)


def _tabulate_quartiles(summary: pl.DataFrame, entity: Entity) -> ReportItem:
    columns = {"statistic": ["min", "lower quartile", "median", "upper quartile", "max", "mean"]}
    for name, source_column in (("ratings", "ratings"), ("mean_rating", "mean")):
        values = summary[source_column].to_numpy()
        columns[name] = [*np.quantile(values, np.linspace(0, 1, 5)), values.mean()]
    table = pl.DataFrame(columns)
    lower_quartile, upper_quartile = table["ratings"].gather([1, 3])
    count_range = f"{lower_quartile:,.12g} and {upper_quartile:,.12g}"
    caption = f"The middle half of {entity}s have between {count_range} ratings."
    return ReportItem(f"{entity}_quartiles", f"{entity.title()}s by quartile", caption, table)
