"""The commands that read ratings or events and write models, splits or reports."""

import shlex
import sys
import textwrap
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import palate
from palate.cli.inference_commands import load_model
from palate.cli.options import (
    Cutoff,
    DataArgument,
    DatasetOptions,
    FeedbackOptions,
    ModelName,
    ModelPath,
    OutputDirectory,
    OutputFormat,
    OutputOptions,
    ParsingOptions,
    ReportOptions,
    Seed,
    TestFraction,
    TrainingOptions,
)
from palate.cli.terminal import escape_single_line
from palate.parameters import SplitMethod
from palate.utils.files import check_output_directory
from palate.utils.progress import log_info

DEFAULT_OUTPUT_DIRECTORY = Path("palate-out")
_WRAP_WIDTH = 80

OutputModelPath = Annotated[Path, Option(metavar="FILE", help="The model file to write.")]


def run_experiment(
    data: DataArgument,
    out: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY,
    split: Annotated[
        SplitMethod | None,
        Option(help="How test rows are chosen.  [default: random; for events, time, last or per-user]"),
    ] = None,
    test: TestFraction = 0.1,
    cutoff: Cutoff = None,
    holdout: Annotated[Path | None, Option(metavar="FILE", help="An existing test set.")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate over K folds.")] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Repeat a random split and the fits N times.")
    ] = None,
    refit: Annotated[
        bool | None,
        Option(help="Refit on all rows for model.palate.  [default: on, but off with --holdout or capstone]"),
    ] = None,
    models: Annotated[
        str | None, Option(metavar="NAMES", help="Compare only these, such as mean,bayes.")
    ] = None,
    format: Annotated[OutputFormat, Option(help="How to print the comparison.")] = "table",
    *,
    training: TrainingOptions,
    report: ReportOptions,
    dataset: DatasetOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Fit and compare every model; write a report and a model.

    \b
    Examples:
      palate run ml-100k --split time --out results
      palate run train.csv --holdout test.csv
    """
    study = palate.run(
        data,
        out=out,
        split=split,
        test=test,
        cutoff=cutoff,
        holdout=holdout,
        folds=folds,
        seeds=seeds,
        refit=refit,
        models=models,
        command=_format_command_line(),
        **training.to_keywords(),
        **report.to_keywords(),
        **dataset.to_keywords(),
        **semantics.to_keywords(),
        **parsing.to_keywords(),
    )
    OutputOptions(format=format).create_writer().write_rows(study.tables["comparison"])
    # Prose would corrupt CSV or JSON on standard output.
    write_message = print if format == "table" else log_info
    summary = textwrap.fill(study.comparison_summary.replace("`", ""), _WRAP_WIDTH)
    write_message(f"\n{summary}")
    write_message(_format_file_list(study.files))


def explore_dataset(
    data: DataArgument,
    out: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY,
    split: Annotated[
        SplitMethod | None, Option(help="Describe only the training rows of this split.")
    ] = None,
    test: TestFraction = 0.1,
    cutoff: Cutoff = None,
    seed: Seed = 0,
    *,
    report: ReportOptions,
    dataset: DatasetOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Describe ratings or events in a report, with no fitting.

    \b
    Example:
      palate explore ratings.csv --items films.csv
    """
    study = palate.explore(
        data,
        out=out,
        split=split,
        test=test,
        cutoff=cutoff,
        seed=seed,
        command=_format_command_line(),
        **report.to_keywords(),
        **dataset.to_keywords(),
        **semantics.to_keywords(),
        **parsing.to_keywords(),
    )
    for finding in study.findings:
        print(
            textwrap.fill(
                escape_single_line(finding), _WRAP_WIDTH, initial_indent="- ", subsequent_indent="  "
            )
        )
    print(_format_file_list(study.files))


def split_dataset(
    data: DataArgument,
    out: OutputDirectory,
    method: Annotated[
        SplitMethod, Option("--method", "--split", help="How test rows are chosen.")
    ] = "random",
    test: TestFraction = 0.1,
    cutoff: Cutoff = None,
    seed: Seed = 0,
    *,
    dataset: DatasetOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Write train.csv and test.csv.

    \b
    Example:
      palate split ml-100k --method per-user --test 0.2 --out parts
    """
    from palate.ingest.split_writer import write_split  # Imports Polars.

    check_output_directory(out, ["train.csv", "test.csv"], [data, *dataset.get_paths()])
    ratings = palate.read(data, **dataset.to_keywords(), **semantics.to_keywords(), **parsing.to_keywords())
    train_ratings, test_ratings = palate.split(ratings, method=method, test=test, seed=seed, cutoff=cutoff)
    del ratings  # Lowers the peak memory while the files are written.
    paths = write_split(train_ratings, test_ratings, out)
    log_info(f"{len(train_ratings):,} rows to train on and {len(test_ratings):,} to test on.")
    print(_format_file_list({path.stem: path for path in paths}))


def fit_model(
    data: DataArgument,
    out: OutputModelPath,
    model: Annotated[ModelName | None, Option(help="[default: bayes for ratings, hybrid for events]")] = None,
    *,
    training: TrainingOptions,
    dataset: DatasetOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Fit one model and save it.

    \b
    Example:
      palate fit ratings.csv --out films.palate
    """
    fitted_model = palate.fit(
        data,
        model,
        out=out,
        **training.to_keywords(),
        **dataset.to_keywords(),
        **semantics.to_keywords(),
        **parsing.to_keywords(),
    )
    log_info(f"Wrote the {fitted_model.name} model to {out}.")


def update_model(
    model: ModelPath,
    out: OutputModelPath,
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="New events, or new or changed ratings.")
    ] = None,
    forget: Annotated[Path | None, Option(metavar="FILE", help="Users to delete, one id per line.")] = None,
    *,
    dataset: DatasetOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Add ratings or events, users and items to a model, with no full fit.

    --out may name MODEL itself, which is then replaced atomically.

    \b
    Example:
      palate update shop.palate today.csv --out shop.palate
    """
    load_model(model).update(
        data,
        forget=forget,
        out=out,
        **dataset.to_keywords(),
        **semantics.to_keywords(),
        **parsing.to_keywords(),
    )
    log_info(f"Wrote the updated model to {out}.")


def _format_command_line() -> str:
    return shlex.join(["palate", *sys.argv[1:]])


def _format_file_list(paths_by_name: dict[str, Path]) -> str:
    """Return an empty line, followed by one aligned `Name: path` line per file."""
    label_width = max(map(len, paths_by_name)) + len(":")
    lines = [""]
    for name, path in paths_by_name.items():
        label = f"{name.capitalize()}:"
        lines.append(f"{label:{label_width}} {escape_single_line(str(path))}")
    return "\n".join(lines)
