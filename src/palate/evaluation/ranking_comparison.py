"""Fits several rankers to the same training rows and scores their lists on the same test rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT, estimate_mean
from palate.evaluation.folds import fit_fold_models, get_fold_keywords
from palate.evaluation.leakage import drop_training_rows, find_training_rows, is_random_split
from palate.evaluation.model_lists import (
    ScorerName,
    describe_scorer_choice,
    generate_model_lists,
    generate_popularity_lists,
    select_scorer_name,
)
from palate.evaluation.ranking_metrics import (
    RANKING_METRICS,
    USER_METRICS,
    ListScores,
    build_metric_table,
    score_lists,
)
from palate.evaluation.targets import Targets, build_targets
from palate.exceptions import InvalidParameterError
from palate.model import Model
from palate.parameters import FitKeywords
from palate.utils.arrays import Array
from palate.utils.formatting import format_count
from palate.utils.progress import log_info


@dataclass(frozen=True, eq=False)
class RankingFold:
    """One split, the models fitted to it, and their scored lists."""

    train: Interactions
    test: Interactions
    targets: Targets
    models: dict[str, Model]
    by: dict[str, ScorerName]
    scores: dict[str, ListScores]

    @property
    def notes(self) -> list[str]:
        watch_models = [model for name, model in self.models.items() if self.by[name] == "watch"]
        return [*self.targets.describe_counts(), *map(describe_scorer_choice, watch_models)]

    def get_recommendations(self, name: str) -> pl.DataFrame:
        """Return user, rank, item and hit for the known users' lists, then for the new users'."""
        scores = self.scores[name]
        return pl.DataFrame(
            {
                "user": self.targets.users.decode(scores.lists.user_indices),
                "rank": scores.lists.ranks,
                "item": self.train.items.decode(scores.lists.item_indices),
                "hit": scores.is_hit,
            }
        )

    def get_targets(self, name: str) -> pl.DataFrame:
        """Return each known user's targets, with the item's training row count and its rank or null."""
        targets = self.targets
        is_target = self.scores[name].is_headline_target
        item_indices = targets.item_indices[is_target]
        ranks = self.scores[name].target_ranks[is_target]
        return pl.DataFrame(
            {
                "user": targets.users.decode(targets.user_indices[is_target]),
                "item": targets.items.decode(item_indices),
                "item_count": np.append(self.train.item_counts, 0).take(item_indices, mode="clip"),
                "is_repeat": targets.is_repeat[is_target],
                "rank": pl.Series(ranks).replace(0, None),
                "hit": ranks > 0,
            }
        )


@dataclass(frozen=True, eq=False)
class RankingComparison:
    n: int
    last_fold: RankingFold
    by_fold: pl.DataFrame
    by_user: pl.DataFrame  # One row per fold, model and known user, in that order.

    @property
    def fold_count(self) -> int:
        return self.by_fold["fold"].n_unique()

    @property
    def has_intervals(self) -> bool:
        return len(self._user_weights) >= MIN_INTERVAL_USER_COUNT

    @cached_property
    def table(self) -> pl.DataFrame:
        """One row per model: each metric's mean over folds and, with several, its standard deviation."""
        aggregations = [
            pl.col(*RANKING_METRICS, "disliked").mean(),
            pl.col("users").mean().round().cast(pl.Int64),
            pl.col("seconds").mean(),
        ]
        if self.fold_count > 1:
            aggregations.append(pl.col(RANKING_METRICS).std().name.suffix("_sd"))
        return self.by_fold.group_by("model", maintain_order=True).agg(aggregations)

    @cached_property
    def ranked_names(self) -> list[str]:
        """Model names by descending nDCG. On a tie, the simpler model comes first."""
        return self.table.sort("ndcg", descending=True, maintain_order=True)["model"].to_list()

    @cached_property
    def intervals(self) -> pl.DataFrame:
        """Each metric of `table` with its 95% interval over users. Coverage has one only for one fold."""
        rows = []
        for name, coverage in self.table["model", "coverage"].rows():
            for metric, values in self._user_means[name].items():
                estimate = estimate_mean(values, self._user_weights)
                rows.append({"model": name, "metric": metric, **estimate._asdict()})
            estimate = self.last_fold.scores[name].estimates["coverage"]
            if self.fold_count > 1:
                estimate = estimate._replace(value=coverage, low=None, high=None)
            rows.append({"model": name, "metric": "coverage", **estimate._asdict()})
        return build_metric_table(rows)

    @cached_property
    def differences(self) -> pl.DataFrame:
        """For each pair of models, the better one's gain in each metric, with a paired 95% interval."""
        rows = []
        for better, worse in combinations(self.ranked_names, 2):
            for metric in USER_METRICS:
                gains = self._user_means[better][metric] - self._user_means[worse][metric]
                rows.append((better, worse, metric, *estimate_mean(gains, self._user_weights, minimum=-1.0)))
        schema = {"model": str, "against": str, "metric": str, "gain": float, "low": float, "high": float}
        return pl.DataFrame(rows, schema=schema, orient="row")

    @cached_property
    def by_group(self) -> pl.DataFrame:
        """The last fold's metrics for known and new users, and for new and repeated items."""
        scores = self.last_fold.scores
        return pl.DataFrame(
            [{"model": name} | row for name in scores for row in scores[name].summarize_groups()]
        )

    @cached_property
    def _row_weights(self) -> tuple[Array, Array]:
        """For one model's rows of `by_user`: a dense user number, and a weight that makes folds equal."""
        rows = self.by_user.filter(model=self.ranked_names[0])
        users = rows["user"].rank("dense").to_numpy().astype(np.intp) - 1
        return users, rows.select(1 / pl.len().over("fold")).to_series().to_numpy()

    @cached_property
    def _user_weights(self) -> Array:
        return np.bincount(*self._row_weights)

    @cached_property
    def _user_means(self) -> dict[str, dict[str, Array]]:
        """By model and metric, each user's mean over folds. A user in several folds is one sampling unit."""
        users, weights = self._row_weights
        return {
            name: {
                metric: np.bincount(users, weights * rows[metric].to_numpy()) / self._user_weights
                for metric in USER_METRICS
            }
            for (name,), rows in self.by_user.partition_by("model", as_dict=True).items()
        }


def compare_rankers(
    splits: Iterable[tuple[Interactions, Interactions]],
    names: Sequence[str],
    checkpoint_directory: Path | None = None,
    *,
    n: int = 10,
    repeats: bool | None = None,
    seeds: Sequence[int] | None = None,
    max_user_count: int | None = None,
    used_checkpoints: set[Path] | None = None,
    **keywords: Unpack[FitKeywords],
) -> RankingComparison:
    """Fit and score the models `names` on each split. Only the last split's models are kept.

    Args:
        seeds: One fit seed per split, instead of `seed` for all.
        max_user_count: Evaluate a random sample of users. The fold's `notes` state it.
    """
    by_fold = []
    by_user = []
    result = None
    for fold_number, (train, test) in enumerate(splits, 1):
        log_info(f"Training on {format_count(len(train), train.row_noun)}, testing on {len(test):,}.")
        result = None  # Frees the previous fold's models before the next fit.
        fold_keywords = get_fold_keywords(keywords, seeds, fold_number)
        result = score_rankers(
            train,
            test,
            fit_fold_models(train, names, fold_number, checkpoint_directory, used_checkpoints, fold_keywords),
            n=n,
            repeats=repeats,
            max_user_count=max_user_count,
            seed=fold_keywords.get("seed", 0),
            threads=keywords.get("threads"),
        )
        repeats = result.last_fold.targets.repeats  # All folds follow one protocol.
        by_fold.append(result.by_fold.with_columns(fold=fold_number))
        by_user.append(result.by_user.with_columns(fold=fold_number))
    assert result is not None
    return RankingComparison(
        n, result.last_fold, pl.concat(by_fold), pl.concat(by_user, how="vertical_relaxed")
    )


def score_rankers(
    train: Interactions,
    test: Interactions,
    models: Mapping[str, Model],
    *,
    n: int = 10,
    repeats: bool | None = None,
    max_user_count: int | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> RankingComparison:
    """Compare `models`, which were all fitted on `train`."""
    if repeats is None:
        repeats = next(iter(models.values())).allows_repeats
    if repeats:  # Otherwise no training pair is a target.
        test = drop_training_rows(test, find_training_rows(train, test))
    targets = build_targets(train, test, repeats=repeats, max_user_count=max_user_count, seed=seed)
    _check_known_users(targets)
    is_random = is_random_split(train, test)
    by = {name: select_scorer_name(model, None, is_random) for name, model in models.items()}
    scores = {
        name: score_lists(targets, generate_model_lists(model, by[name], targets, n, threads), n)
        for name, model in models.items()
    }
    fold = RankingFold(train, test, targets, dict(models), by, scores)
    rows = [
        {"fold": 1, "model": name, **scores[name].summary, "seconds": model.seconds}
        for name, model in models.items()
    ]
    by_user = pl.concat(_tabulate_users(fold, name) for name in models)
    return RankingComparison(n, fold, build_metric_table(rows).cast({"seconds": pl.Float64}), by_user)


def compare_with_popularity(
    model: Model,
    test: Interactions,
    *,
    n: int = 10,
    max_user_count: int | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> pl.DataFrame:
    """Return one row of metrics for `model` and one for popularity, on a sample of the known users."""
    fold = score_rankers(
        model.ratings, test, {"model": model}, n=n, max_user_count=max_user_count, seed=seed, threads=threads
    ).last_fold
    popularity_lists = generate_popularity_lists(model.ranker, fold.targets, n, threads)
    scores = fold.scores | {"popularity": score_lists(fold.targets, popularity_lists, n)}
    return build_metric_table([{"ranking": name} | scores[name].summary for name in scores])


def _check_known_users(targets: Targets) -> None:
    if len(targets.known_users) == 0:
        problem = "No user of the training data has a relevant test item, so lists cannot be evaluated."
        raise InvalidParameterError(
            "test", " ".join([problem, *targets.describe_counts(), "Test on more rows, from the same users."])
        )


def _tabulate_users(fold: RankingFold, name: str) -> pl.DataFrame:
    user_indices, target_counts, metrics = fold.scores[name].by_user
    columns: dict[str, Any] = {
        "user": fold.train.users.decode(user_indices),
        "history_length": fold.train.user_counts[user_indices],
        "targets": target_counts,
    }
    return pl.DataFrame(columns | metrics).select(
        pl.lit(1).alias("fold"), pl.lit(name).alias("model"), pl.all()
    )
