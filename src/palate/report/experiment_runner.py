"""The fits of one `palate.run`, and the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from palate.data.interactions import Interactions
from palate.data.merge import merge_interactions
from palate.data.ratings import Ratings
from palate.evaluation.comparison import compare_models
from palate.evaluation.ranking_comparison import compare_rankers, score_rankers
from palate.model import Model
from palate.models.registry import (
    DEFAULT_RATING_MODEL,
    MODEL_SPECS,
    select_model_to_save,
)
from palate.parameters import (
    FitKeywords,
)
from palate.report.background import BackgroundWorker
from palate.report.comparison_study import add_ranking_comparison, add_rating_comparison
from palate.report.exploration import build_data_study, build_event_study
from palate.report.sections import future_lists, ranker_comparison
from palate.report.split_plan import SplitPlan, make_splits
from palate.report.statistics import RatingStatistics, RatingTotals
from palate.report.study import Section, Study
from palate.training import fit_models
from palate.utils.formatting import format_count
from palate.utils.parallel import count_usable_cores, single_threaded_blas
from palate.utils.progress import log_info

# A smaller fit leaves cores idle between its short kernels. A larger one fills them, and needs the memory.
_MAX_OVERLAPPED_ROW_COUNT = 500_000


@dataclass(frozen=True, eq=False)
class Experiment:
    """The inputs of one `run`."""

    data: Interactions
    holdout: Interactions | None
    plan: SplitPlan
    model_names: list[str]
    fit_keywords: FitKeywords
    output_directory: Path | None
    used_checkpoints: set[Path]

    @property
    def saved_name(self) -> str:
        return select_model_to_save(self.model_names)

    @property
    def _thread_count(self) -> int:
        return self.fit_keywords["threads"] or count_usable_cores()

    @property
    def _tests_future(self) -> bool:
        return DEFAULT_RATING_MODEL in self.model_names and self.fit_keywords["lists"]

    @property
    def _needs_future_fit(self) -> bool:
        return self._tests_future and self.plan.method != "time"

    def build_study(self, refit: bool) -> Study:
        """Compare the models. The study's model is the evaluated fit or, with `refit`, one on all rows."""
        if self._can_overlap_fits(refit):
            return self._build_study_concurrently(refit)
        future_section = self._build_future_section()  # First, so that its fit is freed before the others.
        study = self._compare_models(lambda: future_section)
        if not refit:
            return study
        study = replace(study, model=None)  # Frees the evaluated model and its rows before the largest fit.
        return replace(study, model=self._refit_saved_model())

    def _can_overlap_fits(self, refit: bool) -> bool:
        has_slow_refit = refit and not MODEL_SPECS[self.saved_name].is_baseline
        row_count = len(self.data) + (0 if self.holdout is None else len(self.holdout))
        return (
            (has_slow_refit or self._needs_future_fit)
            and (self.plan.fold_count or self.plan.seed_count) == 1
            and row_count <= _MAX_OVERLAPPED_ROW_COUNT
            and self.fit_keywords["cluster"] is None
            and self._thread_count > 1
        )

    def _build_study_concurrently(self, refit: bool) -> Study:
        """Run the fits that the comparison does not need beside it. Results are the same."""
        # More threads than cores would lose more time to the GIL than the side that ends last would gain.
        background = self._limit_threads(self._thread_count // 2)
        foreground = self._limit_threads(self._thread_count - self._thread_count // 2)
        with BackgroundWorker() as worker, single_threaded_blas:
            future_section = worker.submit(background._build_future_section)
            refitted_model = worker.submit(background._refit_saved_model) if refit else None
            study = foreground._compare_models(future_section.result)
            return study if refitted_model is None else replace(study, model=refitted_model.result())

    def _limit_threads(self, thread_count: int) -> Experiment:
        return replace(self, fit_keywords=self.fit_keywords | {"threads": thread_count})

    def _build_future_section(self) -> Section | None:
        if not self._needs_future_fit:
            return None
        assert isinstance(self.data, Ratings)
        return future_lists.build_section(self.data, self.plan.seed, self.fit_keywords["threads"])

    def _compare_models(self, get_future_section: Callable[[], Section | None]) -> Study:
        if any(MODEL_SPECS[name].predicts_ratings for name in self.model_names):
            return self._compare_rating_models(get_future_section)
        return self._compare_rankers()

    def _compare_rating_models(self, get_future_section: Callable[[], Section | None]) -> Study:
        assert isinstance(self.data, Ratings)
        assert isinstance(self.holdout, Ratings | None)
        seed = self.plan.seed
        threads = self.fit_keywords["threads"]
        rating_names = [name for name in self.model_names if MODEL_SPECS[name].predicts_ratings]
        ranker_names = [name for name in self.model_names if name not in rating_names]
        comparison = compare_models(
            make_splits(self.data, self.plan, self.holdout),
            rating_names,
            self.output_directory,
            seeds=self.plan.seeds,
            used_checkpoints=self.used_checkpoints,
            **self.fit_keywords,
        )
        fold = comparison.last_fold
        future_section = get_future_section()
        if self._tests_future and future_section is None:
            future_section = future_lists.build_section_from_fold(fold, seed, threads)
        list_sections = [] if future_section is None else [future_section]
        rankers = {model.name: model for model in fit_models(fold.train, ranker_names, **self.fit_keywords)}
        rating_name = select_model_to_save(rating_names)
        if rankers:
            listed_models = rankers | {rating_name: fold.models[rating_name]}
            list_sections.insert(0, self._build_ranker_section(fold.train, fold.test, listed_models))

        statistics = RatingStatistics(fold.train)
        study = self._describe_ratings(statistics, fold.test)
        study = add_rating_comparison(study, comparison, statistics, self.plan, list_sections, threads)
        predictions = {
            "user": fold.test.users.decode(fold.test.user_indices),
            "item": fold.test.items.decode(fold.test.item_indices),
            "prediction": fold.predictions[rating_name],
        }
        saved_model = (fold.models | rankers)[self.saved_name]
        return replace(study, model=saved_model, predictions=pl.DataFrame(predictions))

    def _compare_rankers(self) -> Study:
        comparison = compare_rankers(
            make_splits(self.data, self.plan, self.holdout),
            self.model_names,
            self.output_directory,
            repeats=False if self.plan.holds_out_pairs else None,
            seeds=self.plan.seeds,
            used_checkpoints=self.used_checkpoints,
            **self.fit_keywords,
        )
        fold = comparison.last_fold
        if isinstance(fold.train, Ratings) and isinstance(fold.test, Ratings):
            study = self._describe_ratings(RatingStatistics(fold.train), fold.test)
        else:
            study = build_event_study(self._merge_holdout())
        study = add_ranking_comparison(study, comparison, self.plan, self.saved_name)
        recommendations = fold.get_recommendations(self.saved_name).select("user", "rank", "item")
        return replace(study, model=fold.models[self.saved_name], recommendations=recommendations)

    def _refit_saved_model(self) -> Model:
        data = self._merge_holdout()
        log_info(f"Fitting {self.saved_name} again, on all {format_count(len(data), data.row_noun)}.")
        checkpoint = None if self.output_directory is None else self.output_directory / "refit.checkpoint"
        fitted_models = fit_models(
            data,
            [self.saved_name],
            checkpoint=checkpoint,
            used_checkpoints=self.used_checkpoints,
            **self.fit_keywords,
        )
        return next(fitted_models)

    def _merge_holdout(self) -> Interactions:
        return self.data if self.holdout is None else merge_interactions(self.data, self.holdout).ratings

    def _describe_ratings(self, statistics: RatingStatistics, test: Ratings) -> Study:
        assert isinstance(self.data, Ratings)
        parts = (
            [RatingStatistics(self.data)] if self.holdout is None else [statistics, RatingStatistics(test)]
        )
        return build_data_study(statistics, test, RatingTotals(parts), self.plan.seed)

    def _build_ranker_section(self, train: Ratings, test: Ratings, models: dict[str, Model]) -> Section:
        """Compare the requested models that predict no ratings with the best that does."""
        comparison = score_rankers(
            train, test, models, seed=self.plan.seed, threads=self.fit_keywords["threads"]
        )
        report_items = [
            ranker_comparison.tabulate_metrics(comparison, "rankers"),
            ranker_comparison.plot_ndcg(comparison, "ranker_ndcg"),
        ]
        finding = f"For lists: {ranker_comparison.describe_best_ranker(comparison)}"
        return Section("Rankers", report_items=report_items, findings=[finding])
