"""Top-N ranking quality, the item embeddings, and each model's highest and lowest predictions."""

import numpy as np
import polars as pl

from palate.evaluation.comparison import Comparison, FoldResult
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT
from palate.evaluation.ranking_comparison import compare_with_popularity
from palate.exceptions import PalateError
from palate.model import Model
from palate.report import charts, model_inspection
from palate.report.binning import compute_group_sums
from palate.report.charts import Chart
from palate.report.formatting import format_heading, format_number, format_percent
from palate.report.statistics import RatingStatistics, make_display_titles, make_item_table
from palate.report.study import ReportItem, Section
from palate.utils.arrays import Array
from palate.utils.formatting import format_count

_TOP_N = 10
MAX_EVALUATED_USERS = 5_000
_RANKING_METRICS = ["ndcg", "recall", "precision"]
_MIN_PREDICTIONS_PER_ITEM = 10  # A mean of fewer describes the users more than the item.
_MAX_PLOTTED_ITEMS = 700
_MAX_LABELED_ITEMS = 14
_MIN_LABEL_DISTANCE = (0.55, 0.065)  # Fractions of the x and y ranges; enough for a phone screen.


def build_section(comparison: Comparison, statistics: RatingStatistics, threads: int | None) -> Section:
    fold = comparison.last_fold
    section = Section("Top-N lists")
    default_model = model_inspection.get_default_model(fold)
    if default_model is not None:
        _add_ranking_quality(section, default_model, fold, comparison.seed, threads)
        _add_embedding_plot(section, default_model, statistics)
    model_names = [name for name in comparison.ranked_names if model_inspection.can_rank_items(name)]
    if model_names:
        section.report_items += _tabulate_items_by_mean_prediction(fold, model_names[0])
    section.report_items += _tabulate_extreme_items(fold, model_names)
    return section


def _tabulate_items_by_mean_prediction(fold: FoldResult, model_name: str) -> list[ReportItem]:
    test = fold.test
    counts, rating_sums, _ = compute_group_sums(test.item_indices, test.values, len(test.items))
    prediction_sums = np.bincount(test.item_indices, fold.predictions[model_name], len(test.items))
    # The minimum count is lowered until enough items qualify to fill both tables.
    largest_counts = np.sort(counts[counts > 0])[-2 * _TOP_N :]
    min_count = min(_MIN_PREDICTIONS_PER_ITEM, int(largest_counts[0]))
    item_indices = np.flatnonzero(counts >= min_count)
    items = make_item_table(test, item_indices).with_columns(
        mean_prediction=prediction_sums[item_indices] / counts[item_indices],
        test_mean=rating_sums[item_indices] / counts[item_indices],
        test_ratings=counts[item_indices],
    )
    report_items = []
    for extreme, adjective in (("best", "Highest"), ("worst", "Lowest")):
        table = items.sort("mean_prediction", descending=extreme == "best", maintain_order=True).head(_TOP_N)
        caption = (
            f"Among items with at least {format_count(min_count, 'test rating')}. "
            f"{make_display_titles(table)[0]} comes first, with a mean prediction of "
            f"{format_number(table['mean_prediction'][0], 4)} over "
            f"{format_count(table['test_ratings'][0], 'user')}."
        )
        title = f"{adjective} mean prediction by `{model_name}`"
        report_items.append(
            ReportItem(f"{extreme}_items_by_mean", title, caption, table, significant_digits=4)
        )
    return report_items


def _tabulate_extreme_items(fold: FoldResult, model_names: list[str]) -> list[ReportItem]:
    """List each model's best and worst items. Only the first model's tables start expanded."""
    test = fold.test
    counts, sums, _ = compute_group_sums(test.item_indices, test.values, len(test.items))
    row_count = min(_TOP_N, np.count_nonzero(counts))
    report_items = []
    for name in model_names:
        # Clipped predictions would tie at the bounds of the scale.
        predictions = model_inspection.predict_unclipped(fold.models[name], fold)
        for extreme, adjective, sign in (("best", "highest", 1), ("worst", "lowest", -1)):
            sort_keys = np.full(len(counts), -np.inf, np.float32)
            np.maximum.at(sort_keys, test.item_indices, sign * predictions)
            item_indices = np.argsort(-sort_keys, kind="stable")[:row_count]
            table = make_item_table(test, item_indices).with_columns(
                prediction=sign * sort_keys[item_indices].astype(np.float64),
                test_mean=sums[item_indices] / counts[item_indices],
                test_ratings=counts[item_indices],
            )
            caption = (
                f"Items by their {adjective} unclipped prediction on a test row. Each is for one user, so it "
                "says as much about that user as about the item. "
                f"{make_display_titles(table)[0]} comes first, with a test mean of "
                f"{format_number(table['test_mean'][0], 5)} over "
                f"{format_count(table['test_ratings'][0], 'rating')}."
            )
            title = f"{extreme.title()} items by `{name}`, from single predictions"
            collapsed = name != model_names[0]
            report_items.append(
                ReportItem(
                    f"{extreme}_items_{name}",
                    title,
                    caption,
                    table,
                    collapsed=collapsed,
                    significant_digits=4,
                )
            )
    return report_items


def _add_ranking_quality(
    section: Section, model: Model, fold: FoldResult, seed: int, threads: int | None
) -> None:
    try:
        table = compare_with_popularity(
            model, fold.test, n=_TOP_N, max_user_count=MAX_EVALUATED_USERS, seed=seed, threads=threads
        )
    except PalateError as error:
        section.omissions.append(f"Top-N quality is omitted. {error}")
        return
    table = table.with_columns(pl.col("ranking").replace("model", model.name)).fill_nan(None)
    model_metrics, popularity_metrics = table.to_dicts()
    summary = (
        f"Top-{_TOP_N} recommendations from `{model.name}` score "
        f"an nDCG of {format_number(model_metrics['ndcg'])}, "
        f"against {format_number(popularity_metrics['ndcg'])} for the popularity baseline."
    )
    if model.item_item is None:
        summary += " They are ranked by predicted rating alone, as the ranker was not fitted."
    if model_metrics["users"] >= MIN_INTERVAL_USER_COUNT:
        section.findings.append(summary)

    scores = table.unpivot(_RANKING_METRICS, index="ranking", variable_name="measure", value_name="score")
    scores = scores.with_columns(
        pl.col("measure").replace({name: format_heading(name) for name in _RANKING_METRICS})
    )
    x = charts.make_numeric_axis("score", "Score (higher is better)")
    chart = charts.make_grouped_bar_chart(scores, "measure", x, series_column="ranking")
    quality_caption = (
        f"For {format_count(model_metrics['users'], 'test user')}, "
        "ranking all items that each has not rated. "
        f"The recommendations of `{model.name}` cover "
        f"{format_percent(model_metrics['coverage'])} of the items. "
        "Disliked is a share of the recommended items that have a test rating."
    )
    section.report_items += [
        ReportItem("list_scores", "Ranking metrics against popularity", summary, scores, chart),
        ReportItem("list_quality", "Top-N quality", quality_caption, table, full_width=True),
    ]


def _add_embedding_plot(section: Section, model: Model, statistics: RatingStatistics) -> None:
    embeddings = model.predictor.get_item_embeddings()
    items = statistics.select_most_rated_items(_MAX_PLOTTED_ITEMS)
    if embeddings is not None and embeddings.shape[1] >= 2:
        coordinates = embeddings[items["index"].to_numpy(), :2].astype(np.float64)
        if np.ptp(coordinates, axis=0).all():
            section.report_items.append(_plot_embeddings(items, coordinates))
            return
    section.omissions.append("No plot of the item embeddings: they have fewer than two dimensions.")


def _plot_embeddings(items: pl.DataFrame, coordinates: Array) -> ReportItem:
    """`items` is in descending order of popularity, and `coordinates` has shape (item_count, 2)."""
    details = items.select(name for name in ("genres", "ratings", "mean") if name in items)
    table = pl.DataFrame([make_display_titles(items), *details])
    table = table.with_columns(first_direction=coordinates[:, 0], second_direction=coordinates[:, 1])
    x = charts.make_x_axis("first_direction", "First embedding dimension", padding=50)
    y = charts.make_numeric_axis(
        "second_direction", "Second embedding dimension", grid=False, zero=False, nice=False, padding=16
    )
    for encoding in (x, y):
        encoding["axis"] |= {"labels": False, "ticks": False, "domain": False}
    color = {"field": "mean", "type": "quantitative", "title": "Mean rating", "scale": {"scheme": "viridis"}}
    size = {"field": "ratings", "type": "quantitative", "legend": None, "scale": {"range": [20, 220]}}
    points = charts.make_layer(
        table.reverse(), {"type": "circle", "opacity": 0.75}, x=x, y=y, color=color, size=size
    )
    labeled_items = table[_select_labeled_indices(coordinates)]
    labeled_items = labeled_items.with_columns(pl.col("title").str.replace(r" \(.*", ""))
    chart = Chart([points, *charts.make_text_layers(labeled_items, "title", x, y)], height=460)
    titles_by_x = table.sort("first_direction")["title"]
    caption = (
        f"The {format_count(table.height, 'most rated item')}. "
        "Nearby items appeal to the same users, and larger "
        f"points have more ratings. The first dimension runs from {titles_by_x[0]} to {titles_by_x[-1]}. "
        "Hover over or tap a point for its title."
    )
    return ReportItem("item_map", "Item embeddings", caption, table, chart, full_width=True)


def _select_labeled_indices(coordinates: Array) -> list[int]:
    """Greedily select the first points whose labels do not overlap."""
    normalized = coordinates / np.ptp(coordinates, axis=0)
    selected_indices: list[int] = []
    for index, point in enumerate(normalized):
        is_separated = (abs(normalized[selected_indices] - point) > _MIN_LABEL_DISTANCE).any(axis=1)
        if is_separated.all():
            selected_indices.append(index)
        if len(selected_indices) == _MAX_LABELED_ITEMS:
            break
    return selected_indices
