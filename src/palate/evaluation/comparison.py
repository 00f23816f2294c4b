"""Fits several models to the same training rows and scores them on the same test rows, fold by fold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
import polars as pl

from palate.data.ratings import Ratings
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT
from palate.evaluation.folds import fit_fold_models, get_fold_keywords
from palate.evaluation.rating_metrics import compute_rating_metrics
from palate.evaluation.rmse_differences import compute_rmse_differences, sum_squared_errors_by_user
from palate.model import Model
from palate.parameters import FitKeywords
from palate.utils.arrays import FloatArray, IndexArray
from palate.utils.parallel import make_batch_slices, open_thread_pool
from palate.utils.progress import log_info

MAX_LEARNING_CURVE_ROWS = 20_000  # Enough to show the error falling, and too few to slow a sweep.
MIN_TEST_ROW_COUNT = 200  # With fewer test rows, the order of the models is mostly noise.
_METRIC_COLUMNS = ("rmse", "mae", "mse", "train_rmse", "seconds")
_PREDICTION_BLOCK_SIZE = 1 << 17


@dataclass(frozen=True, eq=False)
class FoldResult:
    """One split, the models fitted to it, and their predictions for its test rows."""

    train: Ratings
    test: Ratings
    user_indices: IndexArray  # Of each test row, in the indices of `train`.
    item_indices: IndexArray
    models: dict[str, Model]
    predictions: dict[str, FloatArray]


@dataclass(frozen=True, eq=False)
class Comparison:
    last_fold: FoldResult
    by_fold: pl.DataFrame
    squared_errors: pl.DataFrame  # Per user over all folds: the count of test `rows`, and a sum per model.
    seed: int

    @property
    def fold_count(self) -> int:
        return self.by_fold["fold"].n_unique()

    @property
    def has_intervals(self) -> bool:
        return self.squared_errors.height >= MIN_INTERVAL_USER_COUNT

    @cached_property
    def table(self) -> pl.DataFrame:
        """One row per model: each metric's mean over folds, and each error's standard deviation."""
        aggregations = [pl.col(_METRIC_COLUMNS).mean()]
        if self.fold_count > 1:
            aggregations.append(pl.col("rmse", "mae", "mse").std().name.suffix("_sd"))
        return self.by_fold.group_by("model", maintain_order=True).agg(aggregations)

    @cached_property
    def ranked_names(self) -> list[str]:
        """Model names by ascending RMSE. On a tie, the simpler model comes first."""
        return self.table.sort("rmse", maintain_order=True)["model"].to_list()

    @cached_property
    def differences(self) -> pl.DataFrame:
        """For each pair of models, the better one's gain in RMSE, with a 95% interval."""
        return compute_rmse_differences(self.squared_errors, self.ranked_names, self.seed)


def compare_models(
    splits: Iterable[tuple[Ratings, Ratings]],
    names: Sequence[str],
    checkpoint_directory: Path | None,
    *,
    seeds: Sequence[int] | None = None,
    used_checkpoints: set[Path] | None = None,
    **keywords: Unpack[FitKeywords],
) -> Comparison:
    """Fit and score the models `names` on each split. Only the last split's models are kept.

    Args:
        seeds: One fit seed per split, instead of `seed` for all.
    """
    metric_rows = []
    squared_errors = []
    fold = None
    for fold_number, (train, test) in enumerate(splits, 1):
        log_info(f"Training on {len(train):,} ratings, testing on {len(test):,}.")
        fold = None  # Frees the previous fold's models before the next fit.
        fold_keywords = get_fold_keywords(keywords, seeds, fold_number)
        fold = _run_fold(
            train, test, names, fold_number, checkpoint_directory, used_checkpoints, fold_keywords
        )
        for name in names:
            metric_rows.append(
                {
                    "fold": fold_number,
                    "model": name,
                    **compute_rating_metrics(test.values, fold.predictions[name]),
                    "train_rmse": _compute_training_rmse(fold.models[name], keywords.get("threads")),
                    "seconds": fold.models[name].seconds,
                }
            )
        squared_errors.append(sum_squared_errors_by_user(test, fold.predictions))
    assert fold is not None
    errors_by_user = pl.concat(squared_errors).group_by("user", maintain_order=True).sum()
    return Comparison(fold, pl.DataFrame(metric_rows), errors_by_user, keywords.get("seed", 0))


def _run_fold(
    train: Ratings,
    test: Ratings,
    names: Sequence[str],
    fold_number: int,
    checkpoint_directory: Path | None,
    used_checkpoints: set[Path] | None,
    keywords: FitKeywords,
) -> FoldResult:
    validation_data = test
    if len(test) > MAX_LEARNING_CURVE_ROWS:
        validation_data = test.select_rows(
            np.linspace(0, len(test) - 1, MAX_LEARNING_CURVE_ROWS).astype(np.intp)
        )
    models = fit_fold_models(
        train, names, fold_number, checkpoint_directory, used_checkpoints, keywords, validation_data
    )
    user_indices, item_indices = models[names[0]].encode(test)
    predictions = {
        name: model.predict_intervals(user_indices, item_indices, test.timestamps).mean
        for name, model in models.items()
    }
    return FoldResult(train, test, user_indices, item_indices, models, predictions)


def _compute_training_rmse(model: Model, threads: int | None) -> float:
    train = model.ratings
    assert isinstance(train, Ratings)
    order = train.sequence_order  # A predictor that reads histories then reads each one once.

    def sum_squared_errors(block: slice) -> float:
        rows = order[block]
        timestamps = None if train.timestamps is None else train.timestamps[rows]
        predicted = model.predict_intervals(
            train.user_indices[rows], train.item_indices[rows], timestamps
        ).mean
        metrics = compute_rating_metrics(train.values[rows], predicted)
        return float(metrics["mse"] * metrics["n"])

    with open_thread_pool(threads) as pool:
        total = sum(pool.map(sum_squared_errors, make_batch_slices(len(train), _PREDICTION_BLOCK_SIZE)))
    return float((total / len(train)) ** 0.5)
