"""Predict ratings and recommend items, with no tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from palate.exceptions import (
    DataFormatError,
    DataWarning,
    InvalidParameterError,
    ModelFileError,
    PalateError,
    UnknownItemError,
)
from palate.utils.forking import register_fork_handlers

if TYPE_CHECKING:  # for editors and type checkers
    from palate.cli.terminal import progress as progress
    from palate.data.interactions import Interactions as Interactions
    from palate.data.ratings import Ratings as Ratings
    from palate.datasets.synthetic import simulate as simulate
    from palate.datasets.synthetic_events import simulate_events as simulate_events
    from palate.evaluation.evaluator import Evaluation as Evaluation
    from palate.evaluation.evaluator import evaluate as evaluate
    from palate.ingest.reader import read as read
    from palate.ingest.splitting import split as split
    from palate.model import Model as Model
    from palate.model import load as load
    from palate.report.experiment import run as run
    from palate.report.exploration import explore as explore
    from palate.report.study import Study as Study
    from palate.server import serve as serve
    from palate.training import fit as fit

__version__ = "0.1.0"

register_fork_handlers()

# Each name is imported on first use, so that `import palate` and `palate --help` are instant.
_MODULE_BY_NAME = {
    "Evaluation": "palate.evaluation.evaluator",
    "Interactions": "palate.data.interactions",
    "Model": "palate.model",
    "Ratings": "palate.data.ratings",
    "Study": "palate.report.study",
    "evaluate": "palate.evaluation.evaluator",
    "explore": "palate.report.exploration",
    "fit": "palate.training",
    "load": "palate.model",
    "read": "palate.ingest.reader",
    "progress": "palate.cli.terminal",
    "run": "palate.report.experiment",
    "serve": "palate.server",
    "simulate": "palate.datasets.synthetic",
    "simulate_events": "palate.datasets.synthetic_events",
    "split": "palate.ingest.splitting",
}

__all__ = [
    "DataFormatError",
    "DataWarning",
    "InvalidParameterError",
    "ModelFileError",
    "PalateError",
    "UnknownItemError",
    *_MODULE_BY_NAME,
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'palate' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
