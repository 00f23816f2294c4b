"""The rankers' top-N metrics with 95% intervals, overall and by kind of user and of target."""

import polars as pl

from palate.evaluation.ranking_comparison import RankingComparison, RankingFold
from palate.evaluation.ranking_metrics import drop_empty_columns
from palate.report import charts, model_inspection
from palate.report.formatting import (
    NO_INTERVALS_NOTE,
    format_gain,
    format_list,
    format_number,
    format_percent,
    format_tie,
)
from palate.report.split_plan import SplitPlan
from palate.report.study import ReportItem, Section
from palate.utils.formatting import format_count

_MIN_RELIABLE_USER_COUNT = 100


def build_section(comparison: RankingComparison, plan: SplitPlan) -> Section:
    introduction = f"{plan.describe_repetitions()} {_describe_split(comparison.last_fold, plan)}".strip()
    section = Section("Models", introduction, findings=[describe_best_ranker(comparison)])
    user_count = comparison.by_user["user"].n_unique()
    if user_count < _MIN_RELIABLE_USER_COUNT:
        section.findings.append(
            f"With only {format_count(user_count, 'known test user')}, the metrics are rough, "
            "and another split may rank the models differently."
        )
    new_user_count = comparison.last_fold.targets.counts["new_users"]
    if new_user_count > user_count:
        max_ndcg = comparison.by_group.filter(group="new users")["ndcg"].to_numpy().max()
        section.findings.append(
            f"Most test users are new: {new_user_count:,} have no training rows, against {user_count:,} "
            f"known. For them, the best nDCG is {format_number(max_ndcg)}."
        )
    section.report_items += [tabulate_metrics(comparison, "comparison"), plot_ndcg(comparison, "test_ndcg")]
    if comparison.has_intervals and len(comparison.ranked_names) > 1:
        section.report_items += _plot_differences(comparison)
    else:
        section.omissions.append(NO_INTERVALS_NOTE)
    section.report_items += [_tabulate_groups(comparison), _tabulate_targets(comparison)]
    if comparison.has_intervals:
        caption = "Each metric with its 95% interval over users."
        section.report_items.append(
            ReportItem("intervals", "Every interval", caption, comparison.intervals, collapsed=True)
        )
    if comparison.fold_count > 1:
        noun = plan.repetition_noun
        table = drop_empty_columns(plan.label_repetitions(comparison.by_fold))
        caption = f"Each model's metrics for each {noun}."
        section.report_items.append(
            ReportItem(f"{noun}s", f"Metrics by {noun}", caption, table, full_width=True, collapsed=True)
        )
    section.omissions += comparison.last_fold.notes
    return section


def _describe_split(fold: RankingFold, plan: SplitPlan) -> str:
    period = ""
    if plan.method == "time" and fold.test.timestamps is not None:
        first_time = pl.select(pl.from_epoch(pl.lit(int(fold.test.timestamps.min())))).item()
        period = f" from {first_time:%Y-%m-%d %H:%M} UTC on"
    train_count = format_count(len(fold.train), fold.train.row_noun)
    return f"The models are fitted on {train_count}, and tested on {len(fold.test):,} more{period}."


def describe_best_ranker(comparison: RankingComparison) -> str:
    best_name, *other_names = comparison.ranked_names
    ndcg_by_model = dict(comparison.table.select("model", "ndcg").rows())
    best_ndcg = ndcg_by_model[best_name]
    if best_ndcg == 0:
        return f"No model lists any known user's test item in its top {comparison.n}."
    score = f"an nDCG@{comparison.n} of {format_number(best_ndcg)} for known users"
    if not other_names:
        return f"`{best_name}` scores {score}."
    tied_names = [f"`{name}`" for name in comparison.ranked_names if ndcg_by_model[name] == best_ndcg]
    if len(tied_names) > 1:
        return f"{format_list(tied_names)} tie for the best model, with {score}."
    runner_up = other_names[0]
    summary = (
        f"The best model is `{best_name}`, with {score}. "
        f"It beats `{runner_up}` by {describe_gain(comparison, best_name, runner_up)}"
    )
    reference_name = model_inspection.POPULARITY_MODEL
    if reference_name not in (best_name, runner_up) and ndcg_by_model.get(reference_name):
        ratio = format_number(best_ndcg / ndcg_by_model[reference_name], 2)
        summary += f", and scores {ratio} times as high as `{reference_name}`"
    return f"{summary}."


def describe_gain(comparison: RankingComparison, better_name: str, worse_name: str) -> str:
    """Return the difference in nDCG, with its interval if there is one."""
    differences = comparison.differences.filter(model=better_name, against=worse_name, metric="ndcg")
    return format_gain(differences.row(0, named=True))


def tabulate_metrics(comparison: RankingComparison, name: str) -> ReportItem:
    targets = comparison.last_fold.targets
    table = drop_empty_columns(comparison.table)
    caption = (
        f"The top {comparison.n} of all items, for users who have training rows; higher is better. "
        f"Items of a user's own history {'may be' if targets.repeats else 'are never'} listed."
    )
    if comparison.fold_count > 1:
        caption += (
            f" Each metric is a mean of {comparison.fold_count} runs, and SD is its standard deviation."
        )
    best_index = table["model"].index_of(comparison.ranked_names[0])
    return ReportItem(name, "All rankers", caption, table, full_width=True, highlighted_row_index=best_index)


def plot_ndcg(comparison: RankingComparison, name: str) -> ReportItem:
    table = comparison.intervals.filter(metric="ndcg").select(
        "model", pl.col("value").alias("ndcg"), "low", "high"
    )
    table = drop_empty_columns(table.sort("ndcg", descending=True, maintain_order=True))
    best_name, max_ndcg = table["model", "ndcg"].row(0)
    worst_name, min_ndcg = table["model", "ndcg"].row(-1)
    caption = (
        f"nDCG ranges from {format_number(min_ndcg)} (`{worst_name}`) "
        f"to {format_number(max_ndcg)} (`{best_name}`)."
    )
    if min_ndcg == max_ndcg:
        caption = f"Every nDCG is {format_number(max_ndcg)}."
    if "low" in table:
        caption += " The lines are 95% intervals."
    axis_limit = 1.15 * table[:, -1].to_numpy().max() or 1
    x = charts.make_numeric_axis("ndcg", f"nDCG@{comparison.n}", domain=[0, axis_limit], nice=False)
    chart = charts.make_horizontal_chart(table, "model", x, use_dots=True, value_format=".3r")
    return ReportItem(name, "Ranking quality", caption, table, chart)


def _plot_differences(comparison: RankingComparison) -> list[ReportItem]:
    best_name = comparison.ranked_names[0]
    user_count = format_count(comparison.by_user["user"].n_unique(), "test user")
    method_note = f"The 95% intervals come from paired differences over the {user_count}."
    table = comparison.differences.filter(model=best_name, metric="ndcg").drop("metric")
    insignificant_names = [f"`{name}`" for name in table.filter(pl.col("low") <= 0)["against"]]
    caption = f"{method_note} Every gain is significant."
    if insignificant_names:
        caption = f"{method_note} The gain over {format_list(insignificant_names)} is not significant."
    x = charts.make_numeric_axis("gain", f"Gain in nDCG@{comparison.n}", zero=True, nice=False, padding=36)
    chart = charts.make_horizontal_chart(table, "against", x, use_dots=True, value_format=".2r")
    return [
        ReportItem("gains", f"The gain of `{best_name}` over each other model", caption, table, chart),
        ReportItem(
            "differences", "Every pair of models", method_note, comparison.differences, collapsed=True
        ),
    ]


def _tabulate_groups(comparison: RankingComparison) -> ReportItem:
    by_group = comparison.by_group
    table = by_group.pivot("model", index=["group", "users", "targets"], values="ndcg")
    table = table.select("group", "users", "targets", *comparison.ranked_names)
    leaders = []
    for (group,), rows in by_group.group_by("group", maintain_order=True):
        name, ndcg = rows.sort("ndcg", descending=True, maintain_order=True)["model", "ndcg"].row(0)
        leader = (
            f"`{name}` ({format_number(ndcg)}{format_tie(rows['ndcg'])})" if ndcg else "no model has a hit"
        )
        leaders.append(f"for {group}, {leader}")
    caption = (
        f"The highest nDCG: {'; '.join(leaders)}. A new user has no training rows. "
        "An item is new or repeated according to the known user's own history."
    )
    title = f"nDCG@{comparison.n} by kind of user and item"
    return ReportItem("quality_by_group", title, caption, table, full_width=True)


def _tabulate_targets(comparison: RankingComparison) -> ReportItem:
    targets = comparison.last_fold.targets
    counts = targets.counts
    # Without repeats, `build_targets` has already removed the targets that lists exclude.
    target_count = counts["targets"] + (0 if targets.repeats else counts["excluded_targets"])
    counts_by_kind = {
        "all": target_count,
        "repeats of the user's history": counts["repeated_targets"],
        "items that the model does not know": counts["unknown_item_targets"],
        "items that the user's lists exclude": counts["excluded_targets"],
        "unreachable by any list": counts["unreachable_targets"],
    }
    table = pl.DataFrame({"kind": list(counts_by_kind), "targets": list(counts_by_kind.values())})
    table = table.with_columns(share=pl.col("targets") / target_count)
    unreachable_share = format_percent(table["share"][-1]) if counts["unreachable_targets"] else "none"
    caption = (
        f"A target is a distinct test item of a known user. Of these, {unreachable_share} are unreachable."
    )
    return ReportItem("targets", "Test targets", caption, table, full_width=True)
