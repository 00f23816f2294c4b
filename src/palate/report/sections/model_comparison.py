"""The models' test errors, their pairwise differences with bootstrap intervals, and learning curves."""

from itertools import pairwise

import numpy as np
import polars as pl

from palate.data.capstone_split import matches_capstone_split
from palate.evaluation.comparison import (
    MAX_LEARNING_CURVE_ROWS,
    MIN_TEST_ROW_COUNT,
    Comparison,
    FoldResult,
)
from palate.report import charts, model_inspection
from palate.report.charts import BLUE, ORANGE, SKY_BLUE, Chart
from palate.report.formatting import (
    NO_INTERVALS_NOTE,
    format_gain,
    format_list,
    format_number,
    format_percent,
)
from palate.report.split_plan import SplitPlan
from palate.report.study import ReportItem, Section
from palate.utils.formatting import format_count

_MAX_CURVE_POINTS = 150
_REFERENCE_RMSES = {
    "the course's target": 0.8649,
    "Cinematch (other data)": 0.9525,
    "Netflix Prize (other data)": 0.85725,
}


def build_section(comparison: Comparison, plan: SplitPlan) -> Section:
    section = Section(
        "Models",
        plan.describe_repetitions(),
        findings=[_describe_best_model(comparison)],
        omissions=_describe_skipped_terms(comparison.last_fold),
    )
    test_row_count = int(comparison.squared_errors["rows"].sum()) // plan.seed_count
    if test_row_count < MIN_TEST_ROW_COUNT:
        section.findings.append(
            f"With only {format_count(test_row_count, 'test row')}, the errors are rough, "
            "and another split may rank the models differently."
        )
    section.report_items += [
        _tabulate_metrics(comparison, test_row_count, plan),
        _plot_test_errors(comparison),
    ]
    if comparison.has_intervals and len(comparison.ranked_names) > 1:
        section.report_items += _plot_differences(comparison)
    else:
        section.omissions.append(NO_INTERVALS_NOTE)
    section.report_items += _plot_learning_curves(comparison.last_fold)
    if comparison.fold_count > 1:
        noun = plan.repetition_noun
        section.report_items.append(
            ReportItem(
                f"{noun}s",
                f"Metrics by {noun}",
                f"Each model's metrics for each {noun}.",
                plan.label_repetitions(comparison.by_fold),
                full_width=True,
                collapsed=True,
                significant_digits=5,
            )
        )
    return section


def _describe_skipped_terms(fold: FoldResult) -> list[str]:
    """Return one sentence per skipped bias term. These are values of `skipped` in `metrics.json`."""
    reasons: dict[str, str] = {}
    model_names_by_term: dict[str, list[str]] = {}
    for model_name, bias_model in model_inspection.get_bias_models(fold).items():
        reasons |= bias_model.skipped_terms
        for term_name in bias_model.skipped_terms:
            model_names_by_term.setdefault(term_name, []).append(f"`{model_name}`")
    return [
        f"The {term_name} step is left out of {format_list(model_names_by_term[term_name])}: {reason}."
        for term_name, reason in reasons.items()
    ]


def _describe_best_model(comparison: Comparison) -> str:
    best_name, *other_names = comparison.ranked_names
    rmse_by_model = dict(comparison.table.select("model", "rmse").rows())
    best_rmse = rmse_by_model[best_name]
    summary = f"The best model is `{best_name}`, with a test RMSE of {format_number(best_rmse, 4)}."
    if not other_names:
        return summary
    runner_up = next((name for name in other_names if rmse_by_model[name] > best_rmse), None)
    if runner_up is None:
        return f"{summary} No other model differs from it."
    difference = comparison.differences.filter(model=best_name, against=runner_up).row(0, named=True)
    summary += f" It beats `{runner_up}` by {format_gain(difference)}"
    best_baseline = next(filter(model_inspection.is_baseline, comparison.ranked_names), best_name)
    if best_baseline not in (best_name, runner_up) and rmse_by_model[best_baseline] > 0:
        relative_gain = 1 - best_rmse / rmse_by_model[best_baseline]
        summary += f", and the best baseline, `{best_baseline}`, by {format_percent(relative_gain)}"
    return f"{summary}."


def _tabulate_metrics(comparison: Comparison, test_row_count: int, plan: SplitPlan) -> ReportItem:
    caption = (
        f"Errors on {format_count(test_row_count, 'held-out test rating')}, "
        "in rating units; lower is better. "
        "A training error far below the test error indicates overfitting."
    )
    if comparison.fold_count > 1:
        caption += (
            f" Each metric is a mean over {comparison.fold_count} {plan.repetition_noun}s, "
            "and SD is its standard deviation."
        )
    return ReportItem(
        "comparison",
        "All models",
        caption,
        comparison.table,
        full_width=True,
        highlighted_row_index=comparison.table["model"].index_of(comparison.ranked_names[0]),
        significant_digits=6,
    )


def _plot_test_errors(comparison: Comparison) -> ReportItem:
    table = comparison.table.select("model", "rmse", kind=pl.lit("fitted here"))
    table = table.sort("rmse", maintain_order=True)
    best_name, min_rmse, _ = table.row(0)
    worst_name, max_rmse, _ = table.row(-1)
    caption = (
        f"RMSE ranges from {format_number(min_rmse, 4)} (`{best_name}`) "
        f"to {format_number(max_rmse, 4)} (`{worst_name}`)."
    )
    is_best = {"field": "rmse", "lte": min_rmse * (1 + 1e-6)}
    color = {"condition": {"test": is_best, "value": BLUE}, "value": SKY_BLUE}
    fold = comparison.last_fold
    if comparison.fold_count == 1 and matches_capstone_split(fold.train, fold.test):
        references = pl.DataFrame(
            {
                "model": list(_REFERENCE_RMSES),
                "rmse": list(_REFERENCE_RMSES.values()),
                "kind": "for reference",
            }
        )
        table = pl.concat([table, references]).sort("rmse", maintain_order=True)
        color_scale = {"domain": ["fitted here", "for reference"], "range": [BLUE, ORANGE]}
        color = charts.make_series_encoding("kind") | {"scale": color_scale}
        caption += (
            " These are the course's test rows, so its target of 0.8649 applies. Cinematch's 0.9525 and the "
            "prize's threshold of 0.85725 come from Netflix's data, so they are only a rough guide."
        )
    x = charts.make_numeric_axis("rmse", "Test RMSE", domain=[0, max_rmse * 1.2 or 1], nice=False)
    value_format = ".5f" if max_rmse < 10 else ",.2f"
    chart = charts.make_horizontal_chart(table, "model", x, value_format=value_format, color=color)
    return ReportItem("test_error", "Test error", caption, table, chart, significant_digits=6)


def _plot_differences(comparison: Comparison) -> list[ReportItem]:
    differences = comparison.differences
    user_count = comparison.squared_errors.height
    method_note = f"The 95% intervals come from a bootstrap over the {format_count(user_count, 'test user')}."
    all_pairs = ReportItem(
        "differences",
        "Every pair of models",
        method_note,
        differences,
        full_width=True,
        collapsed=True,
        significant_digits=5,
    )
    ranked_models = comparison.table.sort("rmse", maintain_order=True)
    distinct_models = ranked_models.unique("rmse", keep="first", maintain_order=True)
    adjacent_pairs = [
        differences.filter(model=better_name, against=worse_name)
        for better_name, worse_name in pairwise(distinct_models["model"])
        if not model_inspection.is_random_baseline(worse_name)
    ]
    if not adjacent_pairs:
        return [all_pairs]
    table = pl.concat(adjacent_pairs)
    insignificant_pairs = table.filter(pl.col("low") <= 0).select("model", "against").rows()
    if insignificant_pairs:
        pair_text = "; ".join(f"`{better}` over `{worse}`" for better, worse in insignificant_pairs)
        caption = f"{method_note} Not significant: {pair_text}."
    else:
        caption = f"{method_note} Every gain is significant."
    x = charts.make_numeric_axis(
        "gain", "Reduction in RMSE, with its 95% interval", zero=True, nice=False, padding=10
    )
    chart = charts.make_horizontal_chart(table, "model", x, use_dots=True, value_format=".2r")
    gains = ReportItem(
        "gains", "Each model's gain over the next best", caption, table, chart, significant_digits=4
    )
    return [gains, all_pairs]


def _plot_learning_curves(fold: FoldResult) -> list[ReportItem]:
    curves = []
    for name, model in reversed(fold.models.items()):
        learning_curve = model.capabilities.learning_curve
        if learning_curve is None or len(learning_curve) == 0:
            continue
        sweeps, train_rmse, test_rmse = np.asarray(learning_curve, np.float64).T
        columns = {
            "model": name,
            "sweep": sweeps.astype(np.int64),
            "train_rmse": train_rmse,
            "test_rmse": test_rmse,
        }
        curves.append(pl.DataFrame(columns, nan_to_null=True))
    test_description = (
        f"The mean of the posterior samples so far, on up to {MAX_LEARNING_CURVE_ROWS:,} test rows without "
        "cold-start users or items, so the level differs from the table's. These rows never affect the fit."
    )
    plots = (
        ("test_rmse", "Test error against sweeps", test_description),
        ("train_rmse", "Training error against sweeps", "Each sweep's own sample."),
    )
    return [
        _plot_learning_curve(curves, column, title, description)
        for column, title, description in plots
        if any(curve[column].count() for curve in curves)
    ]


def _plot_learning_curve(curves: list[pl.DataFrame], column: str, title: str, description: str) -> ReportItem:
    curves = [curve.select("model", "sweep", column).drop_nulls() for curve in curves]
    final_rows = [curve.row(-1) for curve in curves if curve.height]
    final_errors = [f"`{name}` ends at {format_number(rmse, 4)}" for name, _, rmse in final_rows]
    caption = f"{description} {format_list(final_errors)}."
    # Reversed, so that downsampling keeps the last sweep.
    points = pl.concat(
        curve.reverse().gather_every(curve.height // _MAX_CURVE_POINTS + 1) for curve in curves
    )
    y = charts.make_numeric_axis(column, zero=False)
    chart = Chart([charts.make_line_layer(points, charts.make_x_axis("sweep"), y, series_column="model")])
    return ReportItem(f"sweeps_{column}", title, caption, pl.concat(curves), chart, significant_digits=4)
