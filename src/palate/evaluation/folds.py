"""Fits the models of one fold of a comparison."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.model import Model
from palate.models.registry import MODEL_SPECS
from palate.parameters import FitKeywords
from palate.training import fit_models


def get_fold_keywords(keywords: FitKeywords, seeds: Sequence[int] | None, fold_number: int) -> FitKeywords:
    return keywords if seeds is None else {**keywords, "seed": seeds[fold_number - 1]}


def fit_fold_models(
    train: Interactions,
    names: Sequence[str],
    fold_number: int,
    checkpoint_directory: Path | None,
    used_checkpoints: set[Path] | None,
    keywords: FitKeywords,
    validation_data: Ratings | None = None,
) -> dict[str, Model]:
    models: dict[str, Model] = {}
    # A model with a checkpoint is fitted alone. The others are fitted together, so that they share work.
    for label, group in groupby(names, lambda name: name if MODEL_SPECS[name].has_checkpoint else "shared"):
        filename = f"fold-{fold_number}.{label}.checkpoint"
        for model in fit_models(
            train,
            group,
            checkpoint=None if checkpoint_directory is None else checkpoint_directory / filename,
            used_checkpoints=used_checkpoints,
            validation_data=validation_data,
            **keywords,
        ):
            models[model.name] = model
    return models
