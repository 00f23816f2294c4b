"""`palate.fit`, and fitting several models to the same data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Unpack

from palate import __version__
from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.exceptions import DataFormatError, InvalidParameterError
from palate.ingest.reader import read
from palate.model import Model
from palate.models.base import FitOptions
from palate.models.family import FitContext
from palate.models.fit_options import encode_fit_options, parse_fit_options
from palate.models.registry import MODEL_NAMES, MODEL_SPECS, RANKING_MODEL_NAMES, get_default_model_name
from palate.parameters import ColumnsOption, DataSource, Effort, Feedback, FitKeywords, ScaleOption
from palate.utils.files import PathLike, check_output_file
from palate.utils.options import format_option
from palate.utils.validation import validate_choice


def fit(
    data: DataSource,
    model: str | None = None,
    *,
    out: PathLike | None = None,
    effort: Effort = "default",
    seed: int = 0,
    threads: int | None = None,
    rank: int | None = None,
    sweeps: int | None = None,
    penalty: float | None = None,
    clip: bool = True,
    lists: bool = True,
    cluster: str | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> Model:
    """Fit a model to `data`: ratings or events, as a data set's name, a path, a frame or `Interactions`.

    The keywords from `items` on are those of `palate.read`.

    Args:
        model: By default `bayes` for ratings, and `hybrid` for an event log.
        out: Also save the model here. The path is checked first, and a long fit keeps a checkpoint beside it
            until the model is saved. A matching checkpoint is resumed.
        rank: The number of latent factors.
        sweeps: The number of Gibbs sweeps.
        penalty: The regularization of `regularised`. By default, leave-one-out error selects it.
        clip: Clip predictions to the rating scale.
        lists: Also fit the item-item model that `bayes` ranks with.
        cluster: The address of a Ray cluster.
    """
    if model is not None:
        validate_choice("model", model, MODEL_NAMES)
    if penalty is not None and (model is None or not MODEL_SPECS[model].accepts_penalty):
        raise InvalidParameterError(
            "penalty",
            f"Only `regularised` has a penalty. Use {format_option('model', 'regularised')}, "
            f"or omit {format_option('penalty')}.",
        )
    if out is not None:
        out = check_output_file(out, [data, items, users])
        if checkpoint is None and (out.is_file() or not out.exists()):  # Not beside a pipe or a device.
            checkpoint = out.with_name(f"{out.name}.checkpoint")
    options = parse_fit_options(
        effort=effort,
        seed=seed,
        threads=threads,
        rank=rank,
        sweeps=sweeps,
        penalty=penalty,
        clip=clip,
        lists=lists,
        cluster=cluster,
        checkpoint=checkpoint,
        resume=resume,
    )
    ratings = read(
        data,
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        scale=scale,
        feedback=feedback,
        target=target,
    )
    model = model or get_default_model_name(ratings.feedback)
    with track_checkpoints() as used_checkpoints:
        (fitted,) = _fit_by_family(ratings, [model], options, FitContext(used_checkpoints=used_checkpoints))
        if out is not None:
            fitted.save(out)
    return fitted


@contextmanager
def track_checkpoints() -> Iterator[set[Path]]:
    """Yield the `used_checkpoints` of `fit_models`. The files are deleted only if the block succeeds."""
    used_checkpoints: set[Path] = set()
    yield used_checkpoints
    for path in used_checkpoints:
        path.unlink(missing_ok=True)


def fit_models(
    ratings: Interactions,
    names: Iterable[str],
    *,
    checkpoint: Path | None = None,
    used_checkpoints: set[Path] | None = None,
    validation_data: Ratings | None = None,
    **keywords: Unpack[FitKeywords],
) -> Iterator[Model]:
    """Fit the registered models `names`, one at a time. `validation_data` only feeds learning curves."""
    options = parse_fit_options(checkpoint=checkpoint, **keywords)
    return _fit_by_family(ratings, names, options, FitContext(validation_data, used_checkpoints))


def _fit_by_family(
    ratings: Interactions, names: Iterable[str], options: FitOptions, context: FitContext
) -> Iterator[Model]:
    """Consecutive models of one family are fitted by one call, so that they can share work."""
    if len(ratings) == 0:
        raise DataFormatError(
            f"{ratings.source.name} has no {ratings.row_noun}s to fit. Give it at least one."
        )
    names = list(names)
    for name in names:
        _check_feedback(name, ratings)
    for family, group in groupby(names, lambda name: MODEL_SPECS[name].import_family()):
        family_names = list(group)
        results = family.fit_components(family_names, ratings, options, context)
        for name, result in zip(family_names, results, strict=True):
            fit_metadata = {"palate": __version__} | encode_fit_options(options)
            yield Model(name, ratings, result.components, options.clip, fit_metadata, result.seconds)


def _check_feedback(name: str, data: Interactions) -> None:
    if data.feedback not in MODEL_SPECS[name].feedback:
        raise InvalidParameterError(
            "model",
            f"`{name}` predicts ratings, but {data.source.name} is an event log. Choose from "
            f"{', '.join(RANKING_MODEL_NAMES)}. If it has a rating column, name it with "
            f"{format_option('columns', 'rating=NAME')} and add {format_option('feedback', 'explicit')}.",
        )
