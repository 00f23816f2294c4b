"""The provenance of a data set, and the notes and settings that reading it produced."""

from dataclasses import dataclass, field
from pathlib import Path


class LossNote(str):
    """A note about input that was not used, which is reported as a warning.

    `hint` is reported with it but never saved, so it may spell options for the caller's interface.
    """

    hint: str

    def __new__(cls, text: str, hint: str = "") -> LossNote:
        instance = super().__new__(cls, text)
        instance.hint = hint
        return instance


@dataclass(frozen=True)
class ReadDefaults:
    """How the ratings were read. Later input for a model of them is read likewise by default."""

    is_file: bool = False
    separator: str | None = None  # Only if the caller provided it, like `encoding` and `date_order`.
    encoding: str | None = None
    date_order: str | None = None
    ignores_time: bool = False
    column_count: int = 0
    column_indices: dict[str, int] = field(default_factory=dict)  # By role.
    column_names: dict[str, str] = field(default_factory=dict)  # By role; empty without a header.


@dataclass(frozen=True)
class Source:
    """The provenance of ratings, with notes on what was inferred, dropped or skipped while reading."""

    name: str = "ratings"
    citation: str | None = None
    simulated: bool = False
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # The input files, which no output may overwrite.
    is_scale_provided: bool = False  # Otherwise the scale is the range of the ratings.
    read_defaults: ReadDefaults | None = field(default=None, compare=False)
