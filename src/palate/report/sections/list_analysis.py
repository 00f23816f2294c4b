"""Ranking quality by history length and by item popularity, and example lists."""

import numpy as np
import polars as pl

from palate.evaluation.ranking_comparison import RankingComparison, RankingFold
from palate.report import binning, charts, model_inspection
from palate.report.charts import Chart
from palate.report.formatting import format_list, format_number, format_tie
from palate.report.statistics import make_display_titles, make_item_table
from palate.report.study import ReportItem, Section
from palate.utils.formatting import format_count

_MIN_GROUP_SIZE = 20  # The mean of a smaller group is mostly sampling noise.
_EXAMPLE_QUANTILES = {"short": 0.25, "long": 0.9}
_EXAMPLE_HISTORY_LENGTH = 3


def build_section(comparison: RankingComparison, saved_name: str) -> Section:
    fold = comparison.last_fold
    plotted_names = _select_plotted_models(comparison, saved_name)
    by_user = comparison.by_user.filter(pl.col("fold") == pl.col("fold").max())
    report_items = [
        _plot_quality_by_history(comparison, by_user, plotted_names),
        _plot_quality_by_popularity(comparison, plotted_names),
        *_tabulate_examples(fold, by_user.filter(model=saved_name), saved_name),
    ]
    return Section("Lists", report_items=report_items)


def _select_plotted_models(comparison: RankingComparison, saved_name: str) -> list[str]:
    """Return the saved model, the best other one, and the popularity baseline."""
    other_names = [name for name in comparison.ranked_names if name != saved_name]
    reference_names = [name for name in other_names[1:] if name == model_inspection.POPULARITY_MODEL]
    return [saved_name, *other_names[:1], *reference_names]


def _average_by_range(
    counts: pl.Series, values_by_model: dict[str, pl.Series], range_column: str, size_column: str
) -> pl.DataFrame:
    """Return the label, the size and each model's mean value, for each non-empty range of `counts`."""
    range_indices, labels = binning.assign_count_ranges(counts.to_numpy())
    sizes = np.bincount(range_indices)
    means = {
        name: np.bincount(range_indices, values.to_numpy()) / sizes.clip(1)
        for name, values in values_by_model.items()
    }
    return pl.DataFrame({range_column: labels, size_column: sizes, **means}).filter(sizes > 0)


def _plot_ranges(table: pl.DataFrame, model_names: list[str], x_title: str, y_title: str) -> Chart:
    points = table.unpivot(model_names, index=table.columns[:2], variable_name="model", value_name="score")
    x = charts.make_category_axis(table.columns[0], x_title)
    y = charts.make_numeric_axis("score", y_title, zero=True)
    layer = charts.make_line_layer(points, x, y, series_column="model")
    layer["encoding"]["color"]["legend"]["columns"] = len(model_names)
    return Chart([layer])


def _describe_extremes(table: pl.DataFrame, model_name: str, metric: str, label_template: str) -> str:
    label_column, size_column = table.columns[:2]
    if table[model_name].n_unique() == 1:
        return f"The {metric} of `{model_name}` is {format_number(table[model_name][0])} throughout."
    descriptions = []
    for scores in (-table[model_name], table[model_name]):
        label, size, score = table[label_column, size_column, model_name].row(int(scores.to_numpy().argmax()))
        caveat = f", from only {format_count(size, size_column[:-1])}" if size < _MIN_GROUP_SIZE else ""
        descriptions.append(
            f"{label_template.format(label)} ({metric} {format_number(score)}{caveat}{format_tie(scores)})"
        )
    return f"`{model_name}` does best {descriptions[1]} and worst {descriptions[0]}."


def _plot_quality_by_history(
    comparison: RankingComparison, by_user: pl.DataFrame, plotted_names: list[str]
) -> ReportItem:
    rows_by_model = {name: by_user.filter(model=name) for name in comparison.ranked_names}
    lengths = rows_by_model[plotted_names[0]]["history_length"]
    ndcg_by_model = {name: rows["ndcg"] for name, rows in rows_by_model.items()}
    table = _average_by_range(lengths, ndcg_by_model, "history_length", "users")
    caption = _describe_extremes(table, plotted_names[0], "nDCG", "for histories of length {}")
    chart = _plot_ranges(table, plotted_names, "Length of the user's history", f"nDCG@{comparison.n}")
    return ReportItem("quality_by_history", "Quality by history length", caption, table, chart)


def _plot_quality_by_popularity(comparison: RankingComparison, plotted_names: list[str]) -> ReportItem:
    targets_by_model = {name: comparison.last_fold.get_targets(name) for name in comparison.ranked_names}
    item_counts = targets_by_model[plotted_names[0]]["item_count"]
    hits_by_model = {name: targets["hit"].cast(pl.Float64) for name, targets in targets_by_model.items()}
    table = _average_by_range(item_counts, hits_by_model, "item_count", "targets")
    caption = _describe_extremes(table, plotted_names[0], "recall", "for items with a training count of {}")
    caption += " Here, recall is pooled over targets."
    chart = _plot_ranges(table, plotted_names, "Training count of the target item", f"Recall@{comparison.n}")
    return ReportItem("quality_by_popularity", "Quality by item popularity", caption, table, chart)


def _tabulate_examples(fold: RankingFold, users: pl.DataFrame, model_name: str) -> list[ReportItem]:
    """Show the lists of users with a short and with a long history. The choice ignores their scores."""
    train = fold.train
    users = users.sort("history_length", maintain_order=True)
    recommendations = fold.get_recommendations(model_name)
    label_by_row = {
        round(quantile * (users.height - 1)): label for label, quantile in _EXAMPLE_QUANTILES.items()
    }
    report_items = []
    for row_index, label in label_by_row.items():
        user_id = users["user"][row_index]
        history = train.get_user_events(train.users.get_index(user_id)).item_indices
        latest_items = pl.Series(history[::-1]).unique(maintain_order=True).head(_EXAMPLE_HISTORY_LENGTH)
        listed = recommendations.filter(pl.col("user") == user_id)
        if listed.is_empty():
            continue
        listed_indices = train.items.encode(listed["item"])
        history_titles = make_display_titles(make_item_table(train, latest_items.to_numpy()))
        list_columns = {
            "rank": listed["rank"],
            "recommended": make_display_titles(make_item_table(train, listed_indices)),
            "kind": np.where(np.isin(listed_indices, history), "repeat", "new"),
            "result": np.where(listed["hit"].to_numpy(), "hit", "miss"),
        }
        shown_items = format_list([f"“{title}”" for title in history_titles])
        hit_count = format_count(int(listed["hit"].sum()), "hit")
        caption = (
            f"An unnamed user with {format_count(len(history), train.row_noun)} in training, "
            f"{'most recently' if train.is_ordered else 'including'} {shown_items}. "
            f"The top {listed.height} of `{model_name}` has {hit_count}."
        )
        title = f"Example: a {label} history"
        report_items.append(
            ReportItem(f"example_{label}_history", title, caption, pl.DataFrame(list_columns))
        )
    return report_items
