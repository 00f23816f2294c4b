"""Adds the model sections and metrics of a comparison to the study of the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from palate.evaluation.comparison import Comparison
from palate.evaluation.ranking_comparison import RankingComparison
from palate.report.formatting import format_number
from palate.report.sections import (
    bias_terms,
    error_analysis,
    list_analysis,
    model_comparison,
    ranker_comparison,
    recommendations,
)
from palate.report.split_plan import SplitPlan
from palate.report.statistics import RatingStatistics
from palate.report.study import Section, Study

# Keys of `metrics.json` that hold the rows of a table, by table name.
_METRICS_KEY_BY_TABLE = {"list_quality": "lists", "future_quality": "future", "rankers": "rankers"}


def add_rating_comparison(
    data_study: Study,
    comparison: Comparison,
    statistics: RatingStatistics,
    plan: SplitPlan,
    list_sections: Sequence[Section],
    threads: int | None,
) -> Study:
    """`statistics` describes the last fold's training rows. The result references no model."""
    sections = [
        model_comparison.build_section(comparison, plan),
        error_analysis.build_section(comparison),
        recommendations.build_section(comparison, statistics, threads),
        *list_sections,
        bias_terms.build_section(comparison.last_fold),
    ]
    metrics = _make_metrics(comparison, plan, comparison.table, sections[0])
    for section in sections:
        for report_item in section.report_items:
            if report_item.name in _METRICS_KEY_BY_TABLE:
                metrics[_METRICS_KEY_BY_TABLE[report_item.name]] = report_item.table.to_dicts()
    best_name = metrics["best"]
    key_metric = {f"RMSE of {best_name}": format_number(metrics["models"][best_name]["rmse"], 4)}
    return _prepend_sections(data_study, sections, plan, key_metric, metrics)


def add_ranking_comparison(
    data_study: Study, comparison: RankingComparison, plan: SplitPlan, saved_name: str
) -> Study:
    """The result references no model."""
    sections = [
        ranker_comparison.build_section(comparison, plan),
        list_analysis.build_section(comparison, saved_name),
    ]
    table = next(item.table for item in sections[0].report_items if item.name == "comparison")
    targets = comparison.last_fold.targets
    metrics: dict[str, Any] = _make_metrics(comparison, plan, table, sections[0]) | {
        "n": comparison.n,
        "repeats": targets.repeats,
        "intervals": comparison.intervals.to_dicts(),
        "groups": comparison.by_group.to_dicts(),
        "targets": dict(targets.counts),
    }
    best_name = metrics["best"]
    best_ndcg = metrics["models"][best_name]["ndcg"]
    if best_ndcg > metrics["models"][saved_name]["ndcg"]:
        saved_ndcg = format_number(metrics["models"][saved_name]["ndcg"])
        sections[0].findings.append(f"The saved model is `{saved_name}`, which scores {saved_ndcg}.")
    if plan.fallback_note:
        sections[0].findings.append(plan.fallback_note)
    key_metric = {f"nDCG@{comparison.n} of {best_name}": format_number(best_ndcg)}
    return _prepend_sections(data_study, sections, plan, key_metric, metrics)


def _prepend_sections(
    data_study: Study,
    sections: list[Section],
    plan: SplitPlan,
    key_metric: dict[str, str],
    metrics: dict[str, Any],
) -> Study:
    size_finding, *data_findings = data_study.findings
    model_findings = [finding for section in sections for finding in section.findings]
    return replace(
        data_study,
        subtitle=plan.format_subtitle(),
        key_metrics=data_study.key_metrics | key_metric,
        findings=[size_finding, *model_findings, *data_findings],
        comparison_summary=" ".join(sections[0].findings),
        sections=sections + data_study.sections,
        metrics=metrics | data_study.metrics,
    )


def _make_metrics(
    comparison: Comparison | RankingComparison, plan: SplitPlan, table: pl.DataFrame, section: Section
) -> dict[str, Any]:
    """Return the entries of `metrics.json` that both kinds of comparison have."""
    metrics = {
        "models": table.rows_by_key("model", named=True, unique=True),
        "best": comparison.ranked_names[0],
        "split": {
            "method": plan.method,
            "folds": plan.fold_count or 1,
            "seed": plan.seed,
            "seeds": plan.seed_count,
            "cutoff": None if plan.cutoff is None else str(plan.cutoff),
            "train": len(comparison.last_fold.train),
            "test": len(comparison.last_fold.test),
        },
        "differences": comparison.differences.to_dicts(),
        "skipped": section.omissions,
    }
    if comparison.fold_count > 1:
        metrics[f"{plan.repetition_noun}s"] = plan.label_repetitions(comparison.by_fold).to_dicts()
    return metrics
