"""Ratings by genre and by genre combination."""

import polars as pl

from palate.report import charts
from palate.report.formatting import format_list, format_number, format_percent
from palate.report.statistics import NO_GENRE_LABEL, RatingStatistics, aggregate_means
from palate.report.study import ReportItem, Section
from palate.utils.formatting import format_count

_MAX_PLOTTED_GROUPS = 20
_TYPICAL_USER_COUNT = 10


def build_section(statistics: RatingStatistics) -> Section:
    if "genres" not in statistics.items:
        return Section("Genres", omissions=["Omitted: no catalogue provides the items' genres."])
    items = statistics.items.with_columns(pl.col("genres").fill_null(NO_GENRE_LABEL))
    typical_user_items, typical_user_note = _summarize_typical_users(statistics, items)
    groupings = (
        ("genre", "genre", _aggregate_by_genre),
        ("genre_combination", "genre combination", _aggregate_by_combination),
    )
    all_user_charts = []
    typical_user_charts = []
    for name, noun, aggregate in groupings:
        table = aggregate(items)
        all_user_charts.append(_plot_counts(table, name, noun, len(statistics.ratings)))
        all_user_charts.append(_plot_means(table, name, noun, statistics.mean))
        typical_table = aggregate(typical_user_items)
        typical_user_charts.append(
            _plot_means(typical_table, f"typical_users_{name}", noun, statistics.mean, typical_user_note)
        )
    introduction = "An item counts once under each of its genres, and under one combination."
    return Section("Genres", introduction, all_user_charts + typical_user_charts)


def _aggregate_by_genre(items: pl.DataFrame) -> pl.DataFrame:
    item_genres = items.select("index", "ratings", "mean", genre=pl.col("genres").str.split("|"))
    item_genres = item_genres.explode("genre").unique(["index", "genre"], maintain_order=True)
    return aggregate_means(item_genres, "genre").sort("ratings", descending=True, maintain_order=True)


def _aggregate_by_combination(items: pl.DataFrame) -> pl.DataFrame:
    return aggregate_means(items, "genres").sort("ratings", descending=True, maintain_order=True)


def _summarize_typical_users(statistics: RatingStatistics, items: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """Return per-item statistics over the users whose counts are nearest the mean, and a caption prefix."""
    distance_to_mean = (pl.col("ratings") - pl.col("ratings").mean()).abs()
    users = statistics.users.sort(distance_to_mean, "index").head(_TYPICAL_USER_COUNT)
    rows = statistics.find_user_rows(users["index"].to_numpy())
    ratings = statistics.ratings
    user_ratings = pl.DataFrame({"index": ratings.item_indices[rows], "mean": ratings.values[rows]})
    user_ratings = user_ratings.cast({"index": pl.Int64, "mean": pl.Float64}).with_columns(ratings=1)
    item_means = aggregate_means(user_ratings, "index")
    item_means = item_means.join(items.select("index", "genres"), "index", maintain_order="left")
    mean_count = format_count(round(len(rows) / users.height), "rating")
    return item_means, f"Pooled over {format_count(users.height, 'user')} with about {mean_count} each. "


def _plot_counts(table: pl.DataFrame, name: str, noun: str, rating_count: int) -> ReportItem:
    label_column = table.columns[0]
    top_rows = table.select(label_column, "ratings").head(3).rows()
    top_groups = [f"{label} ({format_percent(count / rating_count)})" for label, count in top_rows]
    caption = f"Most rated: {format_list(top_groups)}.{_describe_truncation(table, noun)}"
    x = charts.make_numeric_axis("ratings")
    chart = charts.make_horizontal_chart(table.head(_MAX_PLOTTED_GROUPS), label_column, x)
    return ReportItem(f"{name}_counts", f"Ratings by {noun}", caption, table, chart)


def _plot_means(
    table: pl.DataFrame, name: str, noun: str, global_mean: float, typical_user_note: str = ""
) -> ReportItem:
    label_column = table.columns[0]
    plotted = table.head(_MAX_PLOTTED_GROUPS).sort("mean", descending=True, maintain_order=True)
    means = [
        f"{format_number(mean)} ({label})" for label, mean in plotted.select(label_column, "mean").rows()
    ]
    subject = "Means"
    if plotted.height < table.height:
        subject = f"{_describe_truncation(table, noun).strip()} Their means"
    caption = f"{typical_user_note}{subject} range from {means[-1]} to {means[0]}."
    x = charts.make_numeric_axis("mean", "Mean rating", zero=False, nice=False, padding=14)
    mean_rule = charts.make_vertical_rule_layers(global_mean, f"overall {format_number(global_mean)}")
    chart = charts.make_horizontal_chart(plotted, label_column, x, use_dots=True, background_layers=mean_rule)
    title = f"Typical users' mean by {noun}" if typical_user_note else f"Mean rating by {noun}"
    return ReportItem(f"{name}_means", title, caption, table, chart)


def _describe_truncation(table: pl.DataFrame, noun: str) -> str:
    if table.height <= _MAX_PLOTTED_GROUPS:
        return ""
    return f" The chart shows the {_MAX_PLOTTED_GROUPS} most rated of {format_count(table.height, noun)}."
