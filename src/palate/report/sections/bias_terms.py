"""The baselines' bias terms, and the validation curve of the regularization strength."""

import numpy as np
import polars as pl

from palate.evaluation.comparison import FoldResult
from palate.models.bias.model import BiasModel, assign_genre_groups
from palate.report import binning, charts, model_inspection
from palate.report.charts import Chart
from palate.report.formatting import format_range
from palate.report.pseudonyms import make_user_labels
from palate.report.sections.user_item_activity import plot_against_count
from palate.report.statistics import NO_GENRE_LABEL, make_item_table
from palate.report.study import ReportItem, Section
from palate.utils.formatting import format_count

_GROUP_NOUN_BY_TERM = {"item": "item", "user": "user", "time": "month", "genre": "combination"}
_ROWS_PER_EXTREME = 5
# In widths of the 5% to 95% range. One value further out would compress the whole histogram.
_OUTLIER_MARGIN = 2


def build_section(fold: FoldResult) -> Section:
    introduction = (
        "An effect, or bias term, is a group's mean residual after the preceding terms are subtracted."
    )
    section = Section("Effects", introduction)
    bias_model = model_inspection.find_largest_bias_model(fold)
    if bias_model is None:
        section.omissions.append("Omitted: no baseline with bias terms was fitted.")
        return section
    for term_name in bias_model.terms:
        table = _make_bias_table(bias_model, term_name)
        section.extra_tables[f"{term_name}_effects"] = table
        section.report_items += [_plot_histogram(table, term_name), _tabulate_extremes(table, term_name)]
    if "user" in bias_model.terms:
        points = section.extra_tables["user_effects"].select("ratings", "effect")
        section.report_items.append(
            plot_against_count(points, "user", "user_effect_by_count", "User effect against count", "Effect")
        )
    regularized_model = model_inspection.get_regularized_bias_model(fold)
    if regularized_model is None:
        return section
    if len(regularized_model.validation_curve):
        section.report_items.append(_plot_validation_curve(regularized_model))
    else:
        section.omissions.append(f"No validation curve: λ was fixed at {regularized_model.regularization:g}.")
    return section


def _make_bias_table(bias_model: BiasModel, term_name: str) -> pl.DataFrame:
    term = bias_model.terms[term_name]
    ratings = bias_model.ratings
    group_indices = np.flatnonzero(term.counts)
    if term_name == "item":
        labels = make_item_table(ratings, group_indices)
    elif term_name == "user":
        labels = pl.DataFrame({"user": make_user_labels(ratings).gather(group_indices)})
    elif term_name == "genre":
        _, combinations = assign_genre_groups(ratings)
        labels = pl.DataFrame({"genres": combinations.gather(group_indices).replace("", NO_GENRE_LABEL)})
    else:
        labels = pl.DataFrame({"months": group_indices})
    return labels.with_columns(ratings=term.counts[group_indices], effect=term.values[group_indices])


def _plot_histogram(table: pl.DataFrame, term_name: str) -> ReportItem:
    noun = _GROUP_NOUN_BY_TERM[term_name]
    biases = table["effect"].to_numpy()
    low, high = np.quantile(biases, [0.05, 0.95])
    margin = _OUTLIER_MARGIN * (high - low)
    inliers = biases[(biases >= low - margin) & (biases <= high + margin)]
    bins = binning.compute_histogram(inliers, f"{noun}s")
    caption = (
        f"Over {format_count(len(biases), noun)}, the middle 90% range from {format_range(low, high, 2)}."
    )
    if len(inliers) < len(biases):
        caption += f" The chart omits {format_count(len(biases) - len(inliers), 'outlier')}."
    chart = Chart([charts.make_histogram_layer(bins, "Effect on the rating")], height=270)
    return ReportItem(f"{term_name}_effect_histogram", f"{term_name.title()} effects", caption, bins, chart)


def _tabulate_extremes(table: pl.DataFrame, term_name: str) -> ReportItem:
    # Without a minimum count, groups with one or two ratings would fill both extremes.
    counts = table["ratings"].to_numpy()
    largest_counts = np.sort(counts)[-2 * _ROWS_PER_EXTREME :]
    min_count = int(min(counts.mean(), largest_counts[0]))
    extremes = table.filter(pl.col("ratings") >= min_count).sort(
        "effect", descending=True, maintain_order=True
    )
    divider_row_index = None
    if extremes.height > 2 * _ROWS_PER_EXTREME:
        extremes = pl.concat([extremes.head(_ROWS_PER_EXTREME), extremes.tail(_ROWS_PER_EXTREME)])
        divider_row_index = _ROWS_PER_EXTREME
    caption = (
        f"Among {_GROUP_NOUN_BY_TERM[term_name]}s with at least {format_count(min_count, 'rating')}, "
        f"effects range from {format_range(extremes['effect'][-1], extremes['effect'][0], 2)}."
    )
    title = f"Highest and lowest {term_name} effects"
    return ReportItem(
        f"{term_name}_effect_extremes", title, caption, extremes, divider_row_index=divider_row_index
    )


def _plot_validation_curve(bias_model: BiasModel) -> ReportItem:
    table = pl.DataFrame(bias_model.validation_curve, schema=["penalty", "rmse"], orient="row")
    label = f"λ = {bias_model.regularization:g}"
    caption = (
        f"The error is lowest at {label}. Each training rating is predicted from the others, "
        "so no test row affects the choice."
    )
    x = charts.make_x_axis("penalty", "λ")
    y = charts.make_numeric_axis("rmse", "Leave-one-out RMSE", zero=False)
    layers = [
        charts.make_line_layer(table, x, y),
        *charts.make_vertical_rule_layers(bias_model.regularization, label),
    ]
    title = "Validation curve of the regularization penalty λ"
    return ReportItem("penalty_curve", title, caption, table, Chart(layers), significant_digits=5)
