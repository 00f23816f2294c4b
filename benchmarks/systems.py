"""The systems compared, their default runs, and the tuning of a peer's hyperparameters."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from grid_search import GridPoint, descend_coordinates
from peers import Parameters

from palate import PalateError


@dataclass(frozen=True)
class Hyperparameter:
    """Tuning searches `values`, starting at `initial_value`. All `names` take the same value."""

    names: tuple[str, ...]
    values: tuple[float, ...]
    initial_value: float


@dataclass(frozen=True)
class System:
    label: str
    runs: Sequence[Parameters]  # From short to long.
    fixed_parameters: Parameters = field(default_factory=dict)
    hyperparameters: Sequence[Hyperparameter] = ()
    # The size of the tuning fits. If it is empty, each run has its own.
    tuning_parameters: Parameters = field(default_factory=dict)

    def get_initial_values(self) -> dict[str, float]:
        return {
            name: hyperparameter.initial_value
            for hyperparameter in self.hyperparameters
            for name in hyperparameter.names
        }


REGULARIZATION_GRID = (
    0.01, 0.02, 0.028, 0.035, 0.042, 0.05, 0.065, 0.08, 0.1, 0.13, 0.17, 0.25, 0.4, 0.6, 1.0,
)  # fmt: skip

# Each initial value is what tuning chose on validation rows of MovieLens 1M.
SYSTEMS = {
    "palate": System("Palate", [{"effort": "quick"}, {"effort": "default"}]),
    "recosystem": System(
        "recosystem",
        [{"dim": 64, "niter": 8}, {"dim": 64, "niter": 20}, {"dim": 128, "niter": 30}],
        hyperparameters=[
            Hyperparameter(("costp_l2", "costq_l2"), REGULARIZATION_GRID, 0.065),
            Hyperparameter(("lrate",), (0.025, 0.05, 0.075, 0.1, 0.15, 0.2), 0.075),
        ],
    ),
    "surprise": System(
        "Surprise",
        [{"n_factors": 100, "n_epochs": 20}],
        fixed_parameters={"algo": "SVD"},
        hyperparameters=[
            Hyperparameter(("reg_all",), REGULARIZATION_GRID, 0.035),
            Hyperparameter(("lr_all",), (0.0025, 0.005, 0.01, 0.02, 0.04), 0.01),
            Hyperparameter(("init_std_dev",), (0.005, 0.02, 0.05, 0.1), 0.02),
        ],
    ),
    "cmfrec": System(
        "cmfrec",
        [{"k": 50, "niter": 10}, {"k": 50, "niter": 15, "add_implicit_features": True}],
        fixed_parameters={"scale_lam": True, "use_float": True, "finalize_chol": False},
        hyperparameters=[Hyperparameter(("lambda_",), REGULARIZATION_GRID, 0.08)],
        tuning_parameters={"k": 50, "niter": 10},
    ),
    # myFM learns its own regularization, so only its initialization is tuned.
    "myfm": System(
        "myFM",
        [{"rank": 16, "n_iter": 30}, {"rank": 32, "n_iter": 200}],
        fixed_parameters={"implicit_features": True},
        hyperparameters=[Hyperparameter(("init_stdev",), (0.01, 0.03, 0.1, 0.3), 0.1)],
        tuning_parameters={"rank": 10, "n_iter": 15},
    ),
}


def parse_runs(text: str) -> list[tuple[str, Parameters]]:
    """Parse a RUN. `cmfrec` is that system's default runs, and `palate:rank=16,sweeps=8` is one run."""
    name, _, pairs = text.partition(":")
    if name not in SYSTEMS:
        raise PalateError(f"There is no system called {name!r}. Choose from {', '.join(SYSTEMS)}.")
    if not pairs:
        return [(name, run) for run in SYSTEMS[name].runs]
    parameters = {}
    for pair in pairs.split(","):
        key, separator, value = pair.partition("=")
        if not separator:
            raise PalateError(f"Write each parameter of {text!r} as name=value.")
        try:
            parameters[key] = json.loads(value)
        except ValueError:
            parameters[key] = value
    return [(name, parameters)]


def tune_parameters(
    system: System, initial_values: dict[str, float], compute_error: Callable[[Parameters], float]
) -> dict[str, float]:
    """Minimize `compute_error` by one pass of coordinate descent over the grids."""
    hyperparameters = system.hyperparameters

    def get_values(point: GridPoint) -> dict[str, float]:
        return {
            name: hyperparameter.values[index]
            for hyperparameter, index in zip(hyperparameters, point, strict=True)
            for name in hyperparameter.names
        }

    initial_point = tuple(axis.values.index(initial_values[axis.names[0]]) for axis in hyperparameters)
    compute_loss = cache(lambda point: compute_error(get_values(point)))
    axis_lengths = [len(axis.values) for axis in hyperparameters]
    return get_values(descend_coordinates(compute_loss, initial_point, axis_lengths, steps=(-1, 1)))
