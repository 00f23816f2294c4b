"""Ratings by release year, by rating date and by item age."""

import numpy as np
import polars as pl
from numpy.polynomial import Polynomial

from palate.models.bias.model import BiasGrouping
from palate.report import binning, charts
from palate.report.charts import Chart, Spec
from palate.report.formatting import format_number, format_percent, format_tie
from palate.report.statistics import RatingStatistics, aggregate_means, compute_group_means
from palate.report.study import ReportItem, Section
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import format_count

_MIN_YEARS_FOR_CUBIC = 6  # A cubic has four coefficients, and nearly interpolates fewer points.
_MIN_RATINGS_PER_POINT = 10  # The mean of fewer can be an outlier that stretches the axis.
_MAX_LINE_POINTS = 45  # A line through more means is too noisy to read.
_MONTHLY_SPAN_LIMIT_DAYS = 5 * 365  # A shorter history has too few years to show a trend.
_DAILY_SPAN_LIMIT_DAYS = 90


def build_release_year_section(statistics: RatingStatistics) -> Section:
    if "year" not in statistics.items:
        return Section("Release year", omissions=["Omitted: no catalogue provides the items' years."])
    table = aggregate_means(statistics.items, "year")
    x = charts.make_x_axis("year", "Year of release")
    y = charts.make_numeric_axis("mean", "Mean rating", zero=False)
    section = Section("Release year", report_items=[_plot_release_year_counts(table, x)])

    by_mean = table.sort("mean", "year")
    lowest = by_mean.row(0, named=True)
    highest = by_mean.row(-1, named=True)
    caption = (
        f"Means range from {format_number(lowest['mean'])} ({lowest['year']}) "
        f"to {format_number(highest['mean'])} ({highest['year']})."
    )
    layers = [charts.make_layer(table, {"type": "circle", "size": 36}, x=x, y=y)]
    coefficient_tables = []
    if table.height >= _MIN_YEARS_FOR_CUBIC and lowest["mean"] < highest["mean"]:
        trend, coefficient_table = _fit_cubic_trend(table)
        layers.append(charts.make_trend_layer(trend, x, y))
        caption += " The line is a cubic fitted to the yearly means."
        coefficient_tables.append(coefficient_table)
    else:
        section.omissions.append("No cubic trend: too few years have different means.")
    means = ReportItem("release_year_means", "Mean rating by year of release", caption, table, Chart(layers))
    section.report_items += [means, *coefficient_tables]
    return section


def build_time_section(statistics: RatingStatistics) -> Section:
    if statistics.timestamped_rows is None:
        return Section("Time", omissions=["Omitted: the ratings have no times."])
    days = statistics.days.with_columns(date=pl.col("day").cast(pl.Date))
    span_days = days["day"][-1] - days["day"][0]
    years = aggregate_means(days.with_columns(year=pl.col("date").dt.year()), "year").drop("items")
    section = Section("Time", extra_tables={"year_rated_counts": years})
    if years.height > 1:
        year_axis = charts.make_x_axis("year", "Year rated")
        section.report_items += _plot_time_series(years, "year_rated", "by year rated", year_axis)
    if span_days < _DAILY_SPAN_LIMIT_DAYS:
        section.report_items += _plot_by_period(days, "day", "%Y-%m-%d")
    elif span_days < _MONTHLY_SPAN_LIMIT_DAYS:
        section.report_items += _plot_by_period(days, "month", "%Y-%m")
    section.report_items += _plot_by_item_age(statistics)

    missing_count = len(statistics.ratings) - int(days["ratings"].sum())
    if missing_count:
        section.omissions.append(f"Omitted here: {format_count(missing_count, 'rating')} with no time.")
    return section


def _plot_release_year_counts(table: pl.DataFrame, x: Spec) -> ReportItem:
    peak = table.sort("ratings").row(-1, named=True)
    caption = (
        f"Release years range from {table['year'][0]} to {table['year'][-1]}. Items of {peak['year']} "
        f"have the most ratings: {peak['ratings']:,}{format_tie(table['ratings'])}."
    )
    chart = Chart([charts.make_line_layer(table, x, charts.make_numeric_axis("ratings"))])
    return ReportItem("release_year_counts", "Ratings by year of release", caption, table, chart)


def _fit_cubic_trend(yearly_means: pl.DataFrame) -> tuple[pl.DataFrame, ReportItem]:
    """Return the fitted values of an unweighted least-squares cubic, and the table of its coefficients."""
    years = yearly_means["year"].to_numpy()
    means = yearly_means["mean"].to_numpy()
    polynomial = Polynomial.fit(years, means, 3)
    fitted_means = polynomial(years)
    r_squared = 1 - np.var(means - fitted_means) / np.var(means)
    trimmed_coefficients = polynomial.convert().coef  # `convert` drops trailing zeros.
    coefficients = np.pad(trimmed_coefficients, (0, 4 - len(trimmed_coefficients)))
    table = pl.DataFrame(
        [list(coefficients)], schema=["constant", "linear", "quadratic", "cubic"], orient="row"
    )
    table = table.with_columns(r_squared=r_squared, years=len(years))
    caption = (
        "Mean = constant + linear × year + quadratic × year² + cubic × year³. "
        f"R² is {r_squared:.3f} over {len(years)} years, unweighted by their rating counts."
    )
    report_item = ReportItem(
        "release_year_cubic",
        "Coefficients of the cubic",
        caption,
        table,
        full_width=True,
        significant_digits=7,
    )
    return pl.DataFrame({"year": years, "mean": fitted_means}), report_item


def _plot_by_period(days: pl.DataFrame, unit: str, date_format: str) -> list[ReportItem]:
    table = aggregate_means(days.with_columns(pl.col("date").dt.strftime(date_format)), "date").drop("items")
    x = {"field": "date", "type": "ordinal", "title": f"{unit.title()} rated", "axis": {"ticks": False}}
    return _plot_time_series(table, f"{unit}_rated", f"by {unit} rated", x)


def _plot_by_item_age(statistics: RatingStatistics) -> list[ReportItem]:
    ratings = statistics.ratings
    rows = statistics.timestamped_rows
    ages = BiasGrouping(ratings).compute_item_age_months(ratings.item_indices[rows], statistics.timestamps)
    table = compute_group_means(ages - UNKNOWN_INDEX, ratings.values[rows], "months", UNKNOWN_INDEX)
    table = table.filter(pl.col("months") != UNKNOWN_INDEX)
    x = charts.make_x_axis("months", "Months since the item's first rating")
    return _plot_time_series(table, "item_age", "by item age", x, "month {}")


def _plot_time_series(
    table: pl.DataFrame, name: str, title_suffix: str, x: Spec, period_template: str = "{}"
) -> list[ReportItem]:
    """Plot the counts and the means of `table`, whose columns are a period, `ratings` and `mean`."""
    peak_period, peak_count, _ = table.sort("ratings", table.columns[0]).row(-1)
    peak_share = peak_count / int(table["ratings"].sum())
    count_caption = (
        f"The peak is {period_template.format(peak_period)}, "
        f"with {format_count(peak_count, 'rating')} ({format_percent(peak_share)})"
        f"{format_tie(table['ratings'])}."
    )
    count_chart = Chart([charts.make_line_layer(table, x, charts.make_numeric_axis("ratings"))])
    mean_chart, legend = _make_mean_chart(table, x)
    mean_caption = _describe_mean_shift(table, period_template) + legend
    return [
        ReportItem(f"{name}_counts", f"Ratings {title_suffix}", count_caption, table, count_chart),
        ReportItem(f"{name}_means", f"Mean rating {title_suffix}", mean_caption, table, mean_chart),
    ]


def _describe_mean_shift(table: pl.DataFrame, period_template: str) -> str:
    """Compare the mean ratings before and after the median period."""
    counts = table["ratings"].to_numpy()
    means = table["mean"].to_numpy()
    if table.height == 1:
        return f"The mean is {format_number(means[0])}."
    median_index = int(counts.cumsum().searchsorted(counts.sum() / 2))
    split_index = min(median_index + 1, table.height - 1)
    early_mean = np.average(means[:split_index], weights=counts[:split_index])
    late_mean = np.average(means[split_index:], weights=counts[split_index:])
    last_early_period = period_template.format(table.item(split_index - 1, 0))
    return (
        f"The mean is {format_number(early_mean)} up to {last_early_period}, "
        f"and {format_number(late_mean)} after."
    )


def _make_mean_chart(table: pl.DataFrame, x: Spec) -> tuple[Chart, str]:
    """Return a line chart or, for many periods, a scatter plot with a trend; and a suffix for its caption."""
    period_column = table.columns[0]
    y = charts.make_numeric_axis("mean", "Mean rating", zero=False)
    if table.height <= _MAX_LINE_POINTS or not table[period_column].dtype.is_numeric():
        return Chart([charts.make_line_layer(table, x, y)]), ""
    counts = table["ratings"].to_numpy()
    trend = binning.smooth_points(table.select(period_column, "mean"), weights=counts)
    min_count = min(_MIN_RATINGS_PER_POINT, np.median(counts))
    points = table.select(period_column, "mean", "ratings").filter(counts >= min_count)
    legend = " A point's size counts ratings; the line is a moving average."
    if points.height < table.height:
        min_plotted_count = int(points["ratings"].to_numpy().min())
        legend += f" Means of under {format_count(min_plotted_count, 'rating')} have no point."
    return Chart([charts.make_scatter_layer(points, x, y), charts.make_trend_layer(trend, x, y)]), legend
