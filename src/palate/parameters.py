"""Types of the public keywords. This module imports no library, so `palate --help` can use it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any, Literal, TypedDict

# A path, the name of a data set, an `Interactions`, a Polars, pandas or Arrow frame, or Python rows.
type DataSource = str | os.PathLike[str] | Any
type ExternalId = int | str
type IdSource = ExternalId | Iterable[ExternalId] | DataSource
type ColumnsOption = str | Sequence[str] | Mapping[str, str | int | None]
type ScaleOption = str | Sequence[float]
type GenreOption = str | Iterable[str]
type YearOption = int | str | range | Sequence[int | None]
type CutoffOption = str | int | float | date

MAX_SEED = 2**63 - 1

Effort = Literal["quick", "default", "best"]
RankingOption = Literal["watch", "rating"]
SplitMethod = Literal["random", "stratified", "per-user", "time", "last", "capstone"]
Feedback = Literal["explicit", "implicit"]


class ReadOptions(TypedDict, total=False):
    """The keywords of `palate.read`, which a public call spells out and then passes on as one value."""

    items: DataSource | None
    users: DataSource | None
    columns: ColumnsOption | None
    separator: str | None
    encoding: str | None
    scale: ScaleOption | None
    feedback: Feedback | None
    target: str | None


class FitKeywords(TypedDict, total=False):
    """The keywords of `palate.fit` that `palate.run` passes to every fit."""

    effort: Effort
    seed: int
    threads: int | None
    rank: int | None
    sweeps: int | None
    penalty: float | None
    clip: bool
    lists: bool
    cluster: str | None
    resume: bool
