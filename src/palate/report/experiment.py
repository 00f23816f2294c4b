"""`palate.run`: split the data, compare models, build the report and fit the final model."""

from collections.abc import Sequence
from dataclasses import replace

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.data.validation import check_scale
from palate.exceptions import DataFormatError, InvalidParameterError
from palate.ingest.reader import read, read_batch
from palate.models.fit_options import parse_fit_options
from palate.models.registry import (
    MODEL_NAMES,
    MODEL_SPECS,
    get_compared_names,
    select_model_to_save,
)
from palate.parameters import (
    MAX_SEED,
    ColumnsOption,
    CutoffOption,
    DataSource,
    Effort,
    Feedback,
    FitKeywords,
    ReadOptions,
    ScaleOption,
    SplitMethod,
)
from palate.report.experiment_runner import Experiment
from palate.report.formatting import format_source_notes
from palate.report.sections import methodology
from palate.report.split_plan import SplitPlan, select_default_method, validate_split_options
from palate.report.study import OUTPUT_FILE_NAMES, Study, validate_output_directory
from palate.training import track_checkpoints
from palate.utils.files import PathLike
from palate.utils.options import format_option
from palate.utils.validation import validate_integer


def run(
    data: DataSource,
    *,
    out: PathLike | None = None,
    split: SplitMethod | None = None,
    test: float = 0.1,
    cutoff: CutoffOption | None = None,
    holdout: DataSource | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    refit: bool | None = None,
    models: str | Sequence[str] | None = None,
    seed: int = 0,
    threads: int | None = None,
    tables: bool = False,
    charts: bool = False,
    command: str | None = None,
    effort: Effort = "default",
    rank: int | None = None,
    sweeps: int | None = None,
    penalty: float | None = None,
    clip: bool = True,
    lists: bool = True,
    cluster: str | None = None,
    resume: bool = False,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> Study:
    """Split ratings or an event log, fit and evaluate every model, and keep one as `Study.model`.

    `seed`, `threads` and the keywords from `effort` to `resume` are as for `palate.fit`; `tables`, `charts`
    and `command` as for `palate.explore`; `data` and the keywords from `items` on as for `palate.read`.

    Args:
        out: Also write `report.html`, `metrics.json`, `model.palate`, and `predictions.csv` or
            `recommendations.csv` into this directory.
        split: The method that selects the test rows; see `palate.split`. The default is `random` for
            ratings. For a log it is `time`, else `last`, else `per-user`.
        test: The fraction of rows that `split` holds out.
        cutoff: Test on the rows after this time.
        holdout: An existing test set, instead of a split.
        folds: Cross-validate over this many folds.
        seeds: Repeat the split and the fits with this many consecutive seeds, from `seed`.
        refit: Refit the final model on all rows; if false, `Study.model` is the fit that was evaluated.
            The default is false with `holdout` or the `capstone` split, and otherwise true.
        models: Compare only these. The last of them in the standard order is the final model.
    """
    read_options = ReadOptions(
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        scale=scale,
        feedback=feedback,
        target=target,
    )
    fit_keywords = FitKeywords(
        seed=validate_integer("seed", seed, 0, MAX_SEED),
        threads=threads,
        effort=effort,
        rank=rank,
        sweeps=sweeps,
        penalty=penalty,
        clip=clip,
        lists=lists,
        cluster=cluster,
        resume=resume,
    )
    parse_fit_options(**fit_keywords)  # Rejects invalid options before the data is read.
    requested_names = None if models is None else _parse_model_names(models)
    validate_split_options(
        split, cutoff=cutoff, has_holdout=holdout is not None, fold_count=folds, seed_count=seeds
    )
    inputs = [data, holdout, *read_options.values()]
    validate_output_directory(out, OUTPUT_FILE_NAMES.values(), inputs, is_required=tables or charts)
    if refit is None:  # A designated test set must stay unseen by the saved model.
        refit = holdout is None and split != "capstone"

    interactions = read(data, **read_options)
    model_names = _select_model_names(requested_names, interactions)
    saved_name = select_model_to_save(model_names)
    predicts_ratings = any(MODEL_SPECS[name].predicts_ratings for name in model_names)
    test_output_name = "predictions.csv" if predicts_ratings else "recommendations.csv"
    output_directory = validate_output_directory(
        out, [test_output_name], [*inputs, *interactions.source.files], is_required=False
    )
    holdout_rows = None if holdout is None else _read_holdout(holdout, interactions, read_options)
    plan = SplitPlan(split or "random", test, cutoff, folds, seed, seeds or 1)
    if holdout is not None:
        plan = replace(plan, method="holdout")
    elif split is None:
        plan = select_default_method(interactions, plan)
    if command is None:
        keywords: dict[str, object] = {"holdout": holdout}
        if holdout is None:
            uses_fraction = not folds and cutoff is None and plan.method != "last"
            keywords = {"split": plan.method, "test": test if uses_fraction else None, "cutoff": cutoff}
        keywords |= {"folds": folds, "seeds": seeds, "refit": refit, "models": models, "seed": seed}
        keywords |= _select_non_default_keywords(fit_keywords)
        command = methodology.format_python_call("run", data, {**keywords, **read_options})

    with track_checkpoints() as used_checkpoints:
        experiment = Experiment(
            interactions, holdout_rows, plan, model_names, fit_keywords, output_directory, used_checkpoints
        )
        study = experiment.build_study(refit)
        fit_notes = methodology.describe_fitting(
            interactions, plan.method, saved_name, clip=clip, refit=refit
        )
        study.sections.append(
            methodology.build_section(interactions, command, plan.method, model_names, fit_notes)
        )
        if holdout_rows is not None:
            study = replace(study, input_paths=study.input_paths + holdout_rows.source.files)
            study.findings.extend(
                f"In the holdout: {note}" for note in format_source_notes(holdout_rows.source)
            )
        assert study.model is not None
        study.metrics["saved"] = study.model.details | {"refit": refit}
        if output_directory is not None:
            study.save(output_directory, tables=tables, charts=charts)
    return study


def _parse_model_names(models: str | Sequence[str]) -> list[str]:
    """Return the requested names in the order of `MODEL_NAMES`."""
    requested_names = models.replace(",", " ").split() if isinstance(models, str) else list(models)
    choices = ", ".join(MODEL_NAMES)
    if not requested_names:
        raise InvalidParameterError("models", f"{format_option('models')} is empty. Choose from {choices}.")
    for name in requested_names:
        if name not in MODEL_NAMES:
            raise InvalidParameterError(
                "models", f"There is no model called {name!r}. Choose from {choices}."
            )
    return [name for name in MODEL_NAMES if name in requested_names]


def _select_model_names(requested_names: list[str] | None, data: Interactions) -> list[str]:
    default_names = get_compared_names(data.feedback)
    for name in requested_names or ():
        if data.feedback not in MODEL_SPECS[name].feedback:
            raise InvalidParameterError(
                "models",
                f"The model {name!r} predicts ratings, and {data.source.name} is an event log. "
                f"Choose from {', '.join(default_names)}.",
            )
    return requested_names or list(default_names)


def _select_non_default_keywords(fit_keywords: FitKeywords) -> dict[str, object]:
    """Return the keywords that the reproducing call needs. `threads` does not affect the results."""
    defaults = run.__kwdefaults__ or {}
    return {
        name: value for name, value in fit_keywords.items() if name != "threads" and value != defaults[name]
    }


def _read_holdout(holdout: DataSource, data: Interactions, read_options: ReadOptions) -> Interactions:
    holdout_rows = read_batch(holdout, data, **read_options)
    if len(holdout_rows) == 0:
        raise DataFormatError(
            f"{holdout_rows.source.name} holds no {data.row_noun}s. Check the file.", parameter="holdout"
        )
    if isinstance(data, Ratings) and isinstance(holdout_rows, Ratings):
        check_scale(data, holdout_rows)
    return holdout_rows
