"""Arguments and options that several commands share. Each is the Python keyword of the same name."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from palate.cli.binding import OptionGroup
from palate.exceptions import InvalidParameterError
from palate.models.registry import MODEL_NAMES
from palate.parameters import Effort, Feedback, RankingOption

if TYPE_CHECKING:
    from palate.cli.output import OutputWriter

    ModelName = str
else:
    ModelName = Literal[MODEL_NAMES]

OutputFormat = Literal["table", "csv", "json"]

DataArgument = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A file of ratings or events, a data set's directory or ZIP, or a name: sample, ml-100k, ...",
    ),
]
MODEL_ARGUMENT = Argument(metavar="MODEL", help="A file that `palate fit` or `palate run` wrote.")
ModelPath = Annotated[Path, MODEL_ARGUMENT]
ItemArgument = Annotated[str, Argument(metavar="ITEM", help="An item's id or title.")]
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
TestFraction = Annotated[float, Option(metavar="SHARE", help="The fraction of rows to test on.")]
Seed = Annotated[int, Option(metavar="N", help="The same seed gives the same result.")]
ThreadCount = Annotated[int | None, Option(metavar="N", help="Threads to use.  [default: all cores]")]
ItemCount = Annotated[int, Option("-n", "--n", metavar="N", help="The number of items in a list.")]
Scale = Annotated[str | None, Option(metavar="LOW-HIGH", help="The rating scale, such as 1-5.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The file's encoding, if not UTF-8.")]

Cutoff = Annotated[
    str | None, Option(metavar="DATE", help="With a split by time, test on all rows after this.")
]
Repeats = Annotated[
    bool | None,
    Option(help="Let a list hold the user's own items.  [default: on for a log in which repeats are common]"),
]
Where = Annotated[
    list[str] | None,
    Option(metavar="TEST", help="Only items that pass, as in 'price<20' or brand=acme. Repeatable."),
]
Boost = Annotated[
    list[str] | None,
    Option(metavar="TEST:X", help="Multiply matching items' scores, as in brand=acme:1.5. Repeatable."),
]
Ranking = Annotated[RankingOption | None, Option(help="`rating` ranks by prediction alone.")]


class FeedbackOptions(OptionGroup):
    """How the rows of a data set are understood."""

    feedback: Annotated[
        Feedback | None, Option(help="Read the rows as ratings or as events.  [default: by the columns]")
    ] = None
    target: Annotated[
        str | None, Option(metavar="EVENT", help="The event type to predict.  [default: all]")
    ] = None


class ParsingOptions(OptionGroup):
    """How a table is parsed."""

    columns: Annotated[
        str | None,
        Option(metavar="NAMES", help="The column mapping: item,user,rating or user=NAME,item=NAME."),
    ] = None
    separator: Annotated[str | None, Option(metavar="TEXT", help="The column delimiter.")] = None
    encoding: Encoding = None


class DatasetOptions(OptionGroup):
    """The rating scale and side information of a data set."""

    scale: Scale = None
    items: Annotated[Path | None, Option(metavar="FILE", help="Item metadata: item,title,genres,year.")] = (
        None
    )
    users: Annotated[Path | None, Option(metavar="FILE", help="User features: user,...")] = None


class TrainingOptions(OptionGroup):
    """The keywords of `palate.fit` that `palate.run` shares."""

    effort: Annotated[Effort, Option(help="The trade-off between time and accuracy.")] = "default"
    seed: Seed = 0
    threads: ThreadCount = None
    rank: Annotated[int | None, Option(metavar="N", help="Latent factors per user and item.")] = None
    sweeps: Annotated[int | None, Option(metavar="N", help="Passes of the sampler over the ratings.")] = None
    penalty: Annotated[
        float | None, Option(metavar="X", help="A fixed regularization strength for `regularised`.")
    ] = None
    clip: Annotated[bool, Option(help="Clip predictions to the rating scale.")] = True
    lists: Annotated[bool, Option(help="Also fit the ranker, which only recommendations need.")] = True
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Fit on a Ray cluster, or `local`.")] = None
    resume: Annotated[
        bool,
        Option("--resume", help="Fail if the checkpoint is from another fit. A matching one is always used."),
    ] = False


class ReportOptions(OptionGroup):
    """The files to write beside a report."""

    tables: Annotated[bool, Option("--tables", help="Also write each table as CSV.")] = False
    charts: Annotated[bool, Option("--charts", help="Also write each chart as SVG and PNG.")] = False


class UserOptions(OptionGroup):
    """Known users, a session's history, or the ratings of new users."""

    user: Annotated[list[str] | None, Option(metavar="ID", help="A user that the model knows.")] = None
    ratings: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A new user's ratings: a Letterboxd, IMDb or MovieLens export, or title,rating.",
        ),
    ] = None
    history: Annotated[
        Path | None,
        Option(metavar="FILE", help="A session's item[,time,event], oldest first. Extends --user."),
    ] = None
    scale: Scale = None
    encoding: Encoding = None

    def to_keywords(self) -> dict[str, Any]:
        """A list of one user or export becomes that value."""
        return {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value
            for name, value in super().to_keywords().items()
        }


class FilterOptions(OptionGroup):
    """Which items are eligible for a list."""

    genre: Annotated[list[str] | None, Option(metavar="NAME", help="Only this genre. Repeatable.")] = None
    year: Annotated[str | None, Option(metavar="YEARS", help="Only these years: 1999, 1990-1999, 2010-.")] = (
        None
    )
    min_ratings: Annotated[
        int | None, Option(metavar="N", help="Only items with at least N ratings or events.")
    ] = None
    exclude: Annotated[
        list[str] | None,
        Option(metavar="ITEM", help="Exclude this id or title (repeatable), or a file of them."),
    ] = None
    only: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Only these ids or titles: a stock list or a watchlist. Repeatable."),
    ] = None
    where: Where = None

    def to_keywords(self) -> dict[str, Any]:
        keywords = super().to_keywords()
        if path := self.find_exclusion_file():
            keywords["exclude"] = path
        return keywords

    def get_paths(self) -> list[Path]:
        return [*super().get_paths(), *filter(None, [self.find_exclusion_file()])]

    def find_exclusion_file(self) -> Path | None:
        """Return the value of --exclude that names a file. A bare name with no suffix is always an item."""
        values = self.exclude or []
        paths = [Path(text) for text in values if {".", "/"} & set(text) and os.access(text, os.F_OK)]
        if paths and len(values) > 1:
            raise InvalidParameterError(
                "exclude", f"--exclude takes items or one file. Add the other items to {paths[0]}."
            )
        return paths[0] if paths else None


class OutputOptions(OptionGroup):
    """The format and destination of a command's result."""

    format: Annotated[OutputFormat | None, Option(help="[default: a table on a terminal, else CSV]")] = None
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to a .csv, .parquet or .json file.")] = (
        None
    )

    def create_writer(self, *input_paths: Path | str | None) -> OutputWriter:
        """Validate the destination, which must not be one of `input_paths`. Call it before any work."""
        from palate.cli.output import OutputWriter  # Imports Polars.

        return OutputWriter(self.format, self.out, input_paths)
