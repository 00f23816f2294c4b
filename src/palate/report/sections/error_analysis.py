"""Test error by rating value and by segment, and the calibration of the prediction intervals."""

import numpy as np
import polars as pl

from palate.evaluation.comparison import MIN_TEST_ROW_COUNT, Comparison, FoldResult
from palate.evaluation.rating_metrics import compute_calibration_table
from palate.model import Model
from palate.models.bias.model import BiasModel
from palate.report import binning, charts, model_inspection
from palate.report.charts import Chart
from palate.report.formatting import format_list, format_number, format_percent
from palate.report.sections.rating_distribution import MAX_DISCRETE_VALUES
from palate.report.statistics import widen_to_float64
from palate.report.study import ReportItem, Section
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.formatting import format_count

_SEGMENTS = [f"{user} users × {item} items" for user in ("light", "heavy") for item in ("rare", "popular")]
_MIN_GROUP_ROW_COUNT = 20  # The RMSE of a smaller group is mostly sampling noise.
_SAMPLED_TRAIN_ROW_COUNT = 100_000


def build_section(comparison: Comparison) -> Section:
    fold = comparison.last_fold
    best_name = comparison.ranked_names[0]
    plotted_names = _select_plotted_models(comparison.ranked_names)
    by_rating = _plot_error_by_rating(fold, plotted_names)
    by_segment = _plot_error_by_segment(fold, plotted_names)
    report_items = [_plot_prediction_distribution(fold, best_name), by_rating, by_segment]
    section = Section("Errors", f"On {format_count(len(fold.test), 'test row')}.", report_items)
    bias_model = model_inspection.find_largest_bias_model(fold)
    if bias_model is not None:
        section.report_items.append(_tabulate_cold_start_rows(fold, bias_model))
    if len(fold.test) < MIN_TEST_ROW_COUNT:
        section.omissions.append(f"No calibration of the intervals: it needs {MIN_TEST_ROW_COUNT} test rows.")
        return section
    calibrated_model = model_inspection.get_default_model(fold) or fold.models[best_name]
    section.report_items += _plot_calibration(fold, calibrated_model)
    worst_segment = _describe_groups(by_segment.table, best_name, "{}")[-1]
    worst_rating = _describe_groups(by_rating.table, best_name, "true ratings of {:g}")[-1]
    section.findings.append(
        f"The error of `{best_name}` is highest on {worst_segment} and on {worst_rating}."
    )
    return section


def _select_plotted_models(ranked_names: list[str]) -> list[str]:
    """Return the best baseline and the best other model, if there are both, the better one first."""
    best_name = ranked_names[0]
    for name in ranked_names:
        if model_inspection.is_baseline(name) != model_inspection.is_baseline(best_name):
            return [best_name, name]
    return [best_name]


def _compute_group_rmse(fold: FoldResult, group_indices: Array, labels: pl.Series) -> pl.DataFrame:
    """Return the label, the test `rows` and one RMSE column per model, for each non-empty group."""
    row_counts = np.bincount(group_indices, minlength=len(labels))
    columns = [labels, pl.Series("rows", row_counts)]
    for name, predictions in fold.predictions.items():
        squared_errors = np.bincount(group_indices, np.square(predictions - fold.test.values), len(labels))
        columns.append(pl.Series(name, np.sqrt(squared_errors / row_counts.clip(1))))
    return pl.DataFrame(columns).filter(pl.col("rows") > 0)


def _unpivot_models(table: pl.DataFrame, model_names: list[str]) -> pl.DataFrame:
    return table.unpivot(model_names, index=table.columns[:2], variable_name="model", value_name="rmse")


def _describe_groups(table: pl.DataFrame, model_name: str, label_template: str) -> list[str]:
    """Return each group's label and RMSE, by ascending RMSE. A small group's row count is a caveat."""
    by_rmse = table.sort(model_name, maintain_order=True)
    descriptions = []
    for label, rmse, row_count in by_rmse.select(table.columns[0], model_name, "rows").rows():
        caveat = f", from only {format_count(row_count, 'row')}" if row_count < _MIN_GROUP_ROW_COUNT else ""
        descriptions.append(f"{label_template.format(label)} (RMSE {format_number(rmse, 4)}{caveat})")
    return descriptions


def _describe_error_range(table: pl.DataFrame, model_name: str, label_template: str) -> str:
    groups = _describe_groups(table, model_name, label_template)
    if table.height == 1:
        return f"Only {groups[0]} were tested."
    if table[model_name].n_unique() == 1:
        return f"The RMSE of `{model_name}` is {format_number(table[model_name][0], 4)} in every group."
    return f"The error of `{model_name}` is highest on {groups[-1]} and lowest on {groups[0]}."


def _bin_ratings(ratings: Array) -> tuple[Array, Array]:
    """Return each rating's bin index and each bin's center. Discrete ratings get one bin per value."""
    distinct_values = np.unique(ratings)
    if len(distinct_values) <= MAX_DISCRETE_VALUES:
        return distinct_values.searchsorted(ratings), widen_to_float64(distinct_values).to_numpy()
    edges = binning.make_linear_edges(float(distinct_values[0]), float(distinct_values[-1]), 12)
    return edges[1:-1].searchsorted(ratings, "right"), (edges[1:] + edges[:-1]) / 2


def _plot_prediction_distribution(fold: FoldResult, model_name: str) -> ReportItem:
    targets = fold.test.values
    predictions = fold.predictions[model_name]
    _, test_centers = _bin_ratings(targets)
    _, train_centers = _bin_ratings(fold.train.values[:_SAMPLED_TRAIN_ROW_COUNT])
    centers = np.union1d(test_centers, train_centers)
    if len(centers) > MAX_DISCRETE_VALUES:
        _, centers = _bin_ratings(centers)
    inner_edges = (centers[1:] + centers[:-1]) / 2
    histograms = []
    for source, values in (("true", targets), (f"predicted by {model_name}", predictions)):
        counts = np.bincount(inner_edges.searchsorted(values), minlength=len(centers))
        histograms.append(pl.DataFrame({"rating": centers, "source": source, "share": counts / len(values)}))
    table = pl.concat(histograms)
    caption = (
        "Predictions, shown at the nearest rating, have a standard deviation of "
        f"{format_number(float(predictions.std()))}. "
        f"The true ratings have {format_number(float(targets.std()))}."
    )
    color = charts.make_series_encoding("source")
    offset = charts.make_category_axis("source")
    bars = charts.make_bar_layer(table, "rating", "share", "Share of test rows", color=color, xOffset=offset)
    return ReportItem("true_and_predicted", "True against predicted ratings", caption, table, Chart([bars]))


def _plot_error_by_rating(fold: FoldResult, model_names: list[str]) -> ReportItem:
    bin_indices, centers = _bin_ratings(fold.test.values)
    table = _compute_group_rmse(fold, bin_indices, pl.Series("rating", centers))
    points = _unpivot_models(table, model_names)
    x = charts.make_x_axis("rating", "True rating")
    chart = Chart(
        [charts.make_line_layer(points, x, charts.make_numeric_axis("rmse"), series_column="model")]
    )
    caption = _describe_error_range(table, model_names[0], "ratings of {:g}")
    return ReportItem("error_by_rating", "Error by true rating", caption, table, chart, significant_digits=4)


def _split_at_mean_count(train_counts: Array, test_indices: Array) -> tuple[Array, float]:
    """Return whether each test row's user or item has more than the mean training count, and that mean."""
    mean_count = train_counts[train_counts > 0].mean()
    padded_counts = np.append(train_counts, 0)  # `UNKNOWN_INDEX` selects the final zero.
    return padded_counts[test_indices] > mean_count, mean_count


def _plot_error_by_segment(fold: FoldResult, model_names: list[str]) -> ReportItem:
    is_heavy_user, user_threshold = _split_at_mean_count(fold.train.user_counts, fold.user_indices)
    is_popular_item, item_threshold = _split_at_mean_count(fold.train.item_counts, fold.item_indices)
    table = _compute_group_rmse(fold, 2 * is_heavy_user + is_popular_item, pl.Series("segment", _SEGMENTS))
    caption = (
        f"{_describe_error_range(table, model_names[0], '{}')} The thresholds are the mean training counts: "
        f"{format_number(user_threshold, 4)} for a user and {format_number(item_threshold, 4)} for an item."
    )
    x = charts.make_numeric_axis("rmse")
    chart = charts.make_grouped_bar_chart(
        _unpivot_models(table, model_names), "segment", x, series_column="model"
    )
    title = "Error by user activity and item popularity"
    return ReportItem("error_by_segment", title, caption, table, chart, significant_digits=5)


def _tabulate_cold_start_rows(fold: FoldResult, bias_model: BiasModel) -> ReportItem:
    row_counts = {}
    for term_name in bias_model.terms:
        group_indices = bias_model.find_groups(
            term_name, fold.user_indices, fold.item_indices, fold.test.timestamps
        )
        row_counts[term_name] = int((group_indices == UNKNOWN_INDEX).sum())
    table = pl.DataFrame({"effect": list(row_counts), "rows": list(row_counts.values())})
    table = table.with_columns(share=pl.col("rows") / len(fold.test))
    descriptions = [
        f"the {term_name} effect misses {format_count(row_count, 'row')}"
        for term_name, row_count in row_counts.items()
        if row_count
    ]
    caption = "Every effect covers every test row."
    if descriptions:
        caption = (
            "For a cold-start user, item or other group with no training rating, the effect is zero: "
            f"{format_list(descriptions)}."
        )
    return ReportItem("uncovered_rows", "Cold-start test rows by effect", caption, table)


def _plot_calibration(fold: FoldResult, model: Model) -> list[ReportItem]:
    intervals = model.predict_intervals(fold.user_indices, fold.item_indices, fold.test.timestamps)
    bin_count = int(np.clip(len(fold.test) // 500, 2, 10))
    table = compute_calibration_table(fold.test.values, intervals, bins=bin_count).rename({"n": "rows"})
    first_bin = table.row(0, named=True)
    last_bin = table.row(-1, named=True)
    std_range = [first_bin["sd"], last_bin["sd"]]
    ideal = pl.DataFrame({"sd": std_range, "rmse": std_range})
    x = charts.make_x_axis("sd", "Predicted standard deviation")

    y = charts.make_numeric_axis("rmse", "Measured RMSE", zero=False)
    chart = Chart([charts.make_reference_line_layer(ideal, x, y), charts.make_line_layer(table, x, y)])
    caption = (
        f"Where `{model.name}` is most certain, "
        f"it predicts an error of {format_number(first_bin['sd'])} and has "
        f"{format_number(first_bin['rmse'])}; where least certain, {format_number(last_bin['sd'])} and "
        f"{format_number(last_bin['rmse'])}. The dashed line is perfect calibration."
    )
    calibration = ReportItem(
        "calibration", "Calibration of the predicted error", caption, table, chart, significant_digits=4
    )

    axis_minimum = min(0.8, table["coverage"].to_numpy().min())
    y = charts.make_numeric_axis(
        "coverage", "Ratings inside their interval", domain=[axis_minimum, 1], zero=False
    )
    nominal_coverage = charts.make_reference_line_layer(ideal.with_columns(coverage=0.9), x, y)
    chart = Chart([nominal_coverage, charts.make_line_layer(table, x, y)])
    mean_coverage = float(np.average(table["coverage"], weights=table["rows"]))
    caption = (
        f"The 90% intervals of `{model.name}` contain {format_percent(mean_coverage)} of the test ratings."
    )
    coverage = ReportItem(
        "interval_coverage", "Coverage of the intervals", caption, table, chart, significant_digits=4
    )
    return [calibration, coverage]
