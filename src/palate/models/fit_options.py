"""Validation of the fit keywords, and their record in a model's metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from palate.exceptions import InvalidParameterError
from palate.models.base import FitOptions
from palate.parameters import MAX_SEED, Effort
from palate.utils.files import PathLike
from palate.utils.options import format_option
from palate.utils.validation import validate_choice, validate_float, validate_integer

MAX_RANK = 1024
MAX_SWEEPS = 100_000
MAX_THREADS = 1024
MAX_PENALTY = 1e12


def parse_fit_options(
    *,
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
) -> FitOptions:
    validate_choice("effort", effort, get_args(Effort))
    if resume and checkpoint is None:
        raise InvalidParameterError(
            "resume",
            f"There is nothing to resume from. Give the {format_option('out')} of the interrupted fit.",
        )
    return FitOptions(
        effort=effort,
        seed=validate_integer("seed", seed, 0, MAX_SEED),
        threads=validate_thread_count(threads),
        rank=None if rank is None else validate_integer("rank", rank, 1, MAX_RANK),
        sweeps=None if sweeps is None else validate_integer("sweeps", sweeps, 1, MAX_SWEEPS),
        penalty=None if penalty is None else validate_float("penalty", penalty, 0, MAX_PENALTY),
        cluster=cluster,
        checkpoint=None if checkpoint is None else Path(checkpoint).expanduser(),
        resume=resume,
        clip=bool(clip),
        lists=bool(lists),
    )


def validate_thread_count(threads: int | None) -> int | None:
    return None if threads is None else validate_integer("threads", threads, 1, MAX_THREADS)


def encode_fit_options(options: FitOptions) -> dict[str, Any]:
    """Return only the options that affect the fitted values, so that equal fits give equal files."""
    values = {
        "effort": options.effort,
        "seed": options.seed,
        "rank": options.rank,
        "sweeps": options.sweeps,
        "penalty": options.penalty,
    }
    return {key: value for key, value in values.items() if value is not None}


def decode_fit_options(fit_metadata: Mapping[str, Any]) -> FitOptions:
    """Invert `encode_fit_options`. The values are validated, since they may come from a file."""
    return parse_fit_options(
        effort=fit_metadata.get("effort", "default"),
        seed=fit_metadata.get("seed", 0),
        rank=fit_metadata.get("rank"),
        sweeps=fit_metadata.get("sweeps"),
        penalty=fit_metadata.get("penalty"),
    )
