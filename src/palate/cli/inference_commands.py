"""The commands that query a saved model. Modules that import Polars are imported when a command runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import palate
from palate.cli.options import (
    FeedbackOptions,
    ItemArgument,
    ItemCount,
    ModelPath,
    OutputDirectory,
    OutputOptions,
    ParsingOptions,
    Repeats,
    Scale,
    ThreadCount,
    UserOptions,
)
from palate.exceptions import InvalidParameterError, ModelFileError, PalateError
from palate.utils.progress import log_info

if TYPE_CHECKING:
    from palate.model import Model

_MAX_EXPLAINED_RATINGS = 15
_MISSING_MODEL_HINT = (
    "Fit one to public ratings, then query it:\n"
    "  palate fit ml-32m --out films.palate\n"
    "  palate recommend films.palate --ratings YOUR_EXPORT"
)


def predict_ratings(
    model: ModelPath,
    pairs: Annotated[Path, Argument(metavar="PAIRS", help="A file of user,item[,time].")],
    at_least: Annotated[
        float | None, Option(metavar="X", help="Add the probability of a rating of X or more.")
    ] = None,
    *,
    output: OutputOptions,
    parsing: ParsingOptions,
) -> None:
    """Predict a rating, with a 90% interval, for each pair.

    \b
    Example:
      palate predict films.palate pairs.csv --at-least 4 --out predictions.csv
    """
    writer = output.create_writer(model, pairs)
    predictions = load_model(model).predict(pairs, at_least=at_least, **parsing.to_keywords())
    writer.write_rows(predictions)


def evaluate_model(
    model: Annotated[
        Path,
        Argument(metavar="MODEL", help="A model, or a file of user,item,prediction or user,rank,item."),
    ],
    test: Annotated[str, Argument(metavar="TEST", help="Rows that the model was not fitted on.")],
    ranking: Annotated[
        bool, Option("--ranking", help="Add top-N metrics, with a popularity baseline.")
    ] = False,
    n: Annotated[
        list[int] | None, Option("-n", "--n", metavar="K", help="The list length. Repeatable.  [default: 10]")
    ] = None,
    relevant: Annotated[
        Literal["all", "liked"] | None,
        Option(help="Which test rows are relevant.  [default: liked for ratings, else all]"),
    ] = None,
    repeats: Repeats = None,
    by: Annotated[
        Literal["default", "watch", "rating"] | None, Option(help="Score only this ranking of the model.")
    ] = None,
    train: Annotated[
        str | None, Option(metavar="DATA", help="The training rows behind a file of lists.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="SYSTEM", help="Compare with a model, a file, or a name such as ease. Repeatable."),
    ] = None,
    allow_seen: Annotated[bool, Option("--allow-seen", help="Also score training pairs.")] = False,
    scale: Scale = None,
    threads: ThreadCount = None,
    *,
    output: OutputOptions,
    semantics: FeedbackOptions,
    parsing: ParsingOptions,
) -> None:
    """Score a model, or anybody's predictions or lists, on test rows.

    \b
    Examples:
      palate evaluate films.palate parts/test.csv --ranking -n 5 -n 10
      palate evaluate lists.csv parts/test.csv
    """
    from palate.cli.text_tables import format_table

    writer = output.create_writer(model, test, train, *against or [])
    evaluation = palate.evaluate(
        model,
        test,
        ranking=ranking,
        relevant=relevant,
        repeats=repeats,
        by=by,
        train=train,
        against=against,
        allow_seen=allow_seen,
        scale=scale,
        threads=threads,
        n=n or 10,
        **semantics.to_keywords(),
        **parsing.to_keywords(),
    )
    if writer.format == "json":
        writer.write_json(evaluation.to_dict())
    elif writer.format == "table":
        writer.write_text(["\n".join(map(format_table, evaluation.display_tables))])
    else:
        writer.write_rows(evaluation.to_frame())
        for row in () if evaluation.by_basis is None else evaluation.by_basis.iter_rows(named=True):
            log_info(f"Basis {row['basis']}: RMSE {row['rmse']:.4f} over {row['n']:,} rows.")


def export_embeddings(model: ModelPath, out: OutputDirectory) -> None:
    """Write the item and user embeddings as Parquet files.

    \b
    Example:
      palate export films.palate --out embeddings
    """
    load_model(model).export(out)


def explain_prediction(
    model: ModelPath, item: ItemArgument, target: UserOptions, output: OutputOptions
) -> None:
    """Show how each item of a user's history changed a prediction or a score.

    The table shows the largest contributions. CSV and JSON contain them all.

    \b
    Example:
      palate explain films.palate "Alien (1979)" --user 42
    """
    from palate.cli.text_tables import truncate_explanation

    if len(target.user or []) > 1 or len(target.ratings or []) > 1:
        raise PalateError("explain is for one user. Give --user or --ratings once.")
    writer = output.create_writer(model, *target.get_paths())
    fitted_model = load_model(model, has_ratings=target.ratings is not None)
    contributions = fitted_model.explain(item, **target.to_keywords())
    if writer.format == "table":
        contributions = truncate_explanation(contributions, _MAX_EXPLAINED_RATINGS)
    writer.write_rows(contributions)


def search_titles(
    model: ModelPath,
    text: Annotated[str, Argument(metavar="TEXT", help="All or part of a title.")],
    n: ItemCount = 10,
    *,
    output: OutputOptions,
) -> None:
    """Find items by title.

    \b
    Example:
      palate search films.palate "star wars"
    """
    writer = output.create_writer(model)
    writer.write_rows(load_model(model).search(text, n))


def print_model_details(model: ModelPath) -> None:
    """Show a model's training data and fit options, as JSON.

    \b
    Example:
      palate info films.palate
    """
    writer = OutputOptions().create_writer()
    writer.write_json(load_model(model).details)


def serve_model(
    model: ModelPath,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[
        str, Option(metavar="H", help="Any address but loopback needs PALATE_TOKEN.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Accept this Host, for a proxy. Needs PALATE_TOKEN.")
    ] = None,
    workers: Annotated[int, Option(metavar="N", min=1, max=256, help="The number of server processes.")] = 1,
) -> None:
    """Serve a JSON API and a web page.

    \b
    Example:
      palate serve films.palate --port 8000
    """
    os.environ.setdefault("POLARS_MAX_THREADS", "1")  # On a request's tiny frames, more only cost time.
    palate.serve(model, host=host, port=port, allow_host=allow_host or [], workers=workers)


def load_model(path: Path | None, *, has_ratings: bool = False) -> Model:
    """Load the MODEL argument. If the user has only an export, the error says how to fit a model."""
    if path is None:
        raise InvalidParameterError("model", f"Name a MODEL. {_MISSING_MODEL_HINT}")
    try:
        return palate.load(path)
    except PalateError as error:
        from palate.catalog.user_exports import is_export

        if is_export(path):
            raise ModelFileError(f"{path} is an export, not a model. {_MISSING_MODEL_HINT}") from error
        if has_ratings and not path.exists():
            raise ModelFileError(f"There is no model at {path}. {_MISSING_MODEL_HINT}") from error
        raise
