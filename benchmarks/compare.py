"""Fit Palate and its peers on one split, and write their errors and times as a table and a chart.

    python benchmarks/compare.py ml-100k                       every system, each peer tuned first
    python benchmarks/compare.py ml-10m reference              the reference fit alone
    python benchmarks/compare.py ml-10m palate:effort=quick palate:rank=16,sweeps=6 --split capstone

A time runs from ratings in memory to test predictions. Y is the time of the reference fit: recosystem
with the fixed hyperparameters in peers.py.
Tuning trials are kept in the output directory, and a later run on the same rows does not repeat them.
"""

import argparse
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from harness import create_parser, describe_machine, repeat_run, time_call
from internals import check_output_directory
from peers import REFERENCE_PARAMETERS, Parameters, Task
from results import Result, TuningLog, format_parameters, merge_results, read_results, write_results
from splits import add_split_arguments, load_split
from systems import SYSTEMS, parse_runs, tune_parameters

import palate
from palate import Ratings

PEERS = [name for name in SYSTEMS if name != "palate"]


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    add_split_arguments(parser)
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="*",
        default=list(SYSTEMS),
        help=f"reference, {', '.join(SYSTEMS)}, or SYSTEM:name=value,... (default: all)",
    )
    parser.add_argument(
        "--tune",
        default=",".join(PEERS),
        metavar="PEERS",
        help="the peers to tune on validation rows, with commas, or none (default: all)",
    )
    parser.add_argument(
        "--ratings-only", action="store_true", help="withhold times, the catalogue and user features"
    )
    parser.add_argument("--tags", action="store_true", help="let Palate use tags, which no peer does")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--repeats", type=int, default=3, help="a short run's time is the median of this many"
    )
    parser.add_argument("--tune-only", action="store_true", help="stop after tuning")
    parser.add_argument("--add", action="store_true", help="keep the other results in the output directory")
    parser.add_argument("--out", type=Path, default=Path("palate-out/benchmark"), metavar="DIR")
    return parser.parse_intermixed_args()


def compute_rmse(predictions: np.ndarray, test: Ratings) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - test.values, dtype=np.float64))))


def run_palate(task: Task, parameters: Parameters) -> tuple[np.ndarray, float]:
    options: dict[str, Any] = {"lists": False, **parameters}
    train = replace(task.train)  # A copy has no cached counts.
    pairs = task.test.to_frame().drop("rating")
    return time_call(lambda: palate.fit(train, **options).predict(pairs)["prediction"].to_numpy())


def log_result(result: Result, split_name: str) -> None:
    name = f"{result.system} {format_parameters(result.parameters)}"
    print(f"{name}: {split_name} RMSE {result.rmse:.4f}, {result.seconds:.2f} s", file=sys.stderr)


@dataclass
class Comparison:
    task: Task
    arguments: argparse.Namespace
    tuning_log: TuningLog
    tuned_values: dict[str, dict[str, float]] = field(default_factory=dict)

    def measure_system(self, name: str, parameters: Parameters) -> Result:
        parameters = {**SYSTEMS[name].fixed_parameters, "threads": self.arguments.threads, **parameters}
        if name == "palate":
            self._compile_kernels(parameters)
            run = partial(run_palate, self.task, parameters)
        else:
            run = partial(self.task.run_peer, name, parameters)
        predictions, seconds = repeat_run(run, self.arguments.repeats)
        result = Result(SYSTEMS[name].label, parameters, compute_rmse(predictions, self.task.test), seconds)
        log_result(result, "test")
        return result

    def select_hyperparameters(self, name: str, parameters: Parameters) -> dict[str, float]:
        system = SYSTEMS[name]
        initial_values = system.get_initial_values()
        if name not in self.arguments.tune.split(",") or initial_values.keys() <= parameters.keys():
            return initial_values
        # Warm start from the optimum of this system's previous run.
        initial_values = self.tuned_values.get(name, initial_values)
        compute_error = partial(self._run_trial, name, system.tuning_parameters or parameters)
        self.tuned_values[name] = tune_parameters(system, initial_values, compute_error)
        return self.tuned_values[name]

    def _compile_kernels(self, parameters: Parameters) -> None:
        """Run a short fit of the same kind, which loads every kernel before timing starts."""
        subset = self.task.train.select_rows(np.arange(min(len(self.task.train), 200_000)))
        run_palate(replace(self.task, train=subset), {**parameters, "sweeps": 4})

    @cached_property
    def _validation_split(self) -> tuple[Ratings, Ratings]:
        """A split of the training rows alone, by the method of the test split."""
        return palate.split(self.task.train, self.arguments.split)

    def _run_trial(self, name: str, size_parameters: Parameters, hyperparameters: Parameters) -> float:
        system = SYSTEMS[name]
        parameters = {
            **system.fixed_parameters,
            **hyperparameters,
            "threads": self.arguments.threads,
            **size_parameters,
        }
        trial = self.tuning_log.find_trial(system.label, parameters)
        if trial is None:
            with peers.create_task(*self._validation_split) as task:
                predictions, seconds = task.run_peer(name, parameters)
            trial = Result(system.label, parameters, compute_rmse(predictions, task.test), seconds)
            log_result(trial, "validation")
            self.tuning_log.add_trial(trial)
        return trial.rmse


def remove_side_information(ratings: Ratings, arguments: argparse.Namespace) -> Ratings:
    if not arguments.tags:
        ratings = replace(ratings, tags=None)
    if arguments.ratings_only:
        ratings = replace(ratings, timestamps=None, catalogue=None, user_features=None)
    return ratings


def format_title(arguments: argparse.Namespace, train: Ratings, test: Ratings) -> str:
    split = f"held out: {Path(arguments.holdout).name}" if arguments.holdout else f"{arguments.split} split"
    if arguments.seed:
        split += f" with seed {arguments.seed}"
    if arguments.ratings_only:
        split += ", ratings only"
    if arguments.tags:
        split += ", with tags"
    return f"{Path(arguments.data).stem}, {split}, {len(train):,} training and {len(test):,} test ratings"


def main() -> None:
    arguments = parse_arguments()
    runs = [run for text in arguments.runs if text != "reference" for run in parse_runs(text)]
    if unknown_peers := set(arguments.tune.split(",")) - {"none", *PEERS}:
        raise palate.PalateError(f"--tune takes {', '.join(PEERS)} or none, not {', '.join(unknown_peers)}.")
    check_output_directory(arguments.out)
    for name in {"recosystem", *dict(runs)} - {"palate"}:
        peers.install_peer(name)
    train, test = (remove_side_information(ratings, arguments) for ratings in load_split(arguments))
    title = format_title(arguments, train, test)
    machine = describe_machine()
    previous_results = read_results(arguments.out, title, machine) if arguments.add else []
    with peers.create_task(train, test) as task:
        comparison = Comparison(task, arguments, TuningLog(arguments.out, title))
        runs = [
            (name, comparison.select_hyperparameters(name, parameters) | dict(parameters))
            for name, parameters in runs
        ]
        if arguments.tune_only:
            return
        reference = replace(comparison.measure_system("recosystem", REFERENCE_PARAMETERS), system="Reference")
        results = [reference, *(comparison.measure_system(*run) for run in runs)]
    results = [replace(result, reference_seconds=reference.seconds) for result in results]
    results = merge_results(previous_results, results)
    print(write_results(arguments.out, title, machine, results, comparison.tuning_log.trials))


if __name__ == "__main__":
    try:
        main()
    except palate.PalateError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
