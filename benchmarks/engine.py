"""The rating engine's headline errors and times, beside Y, in about four minutes.

    python benchmarks/engine.py ml-10m
    python benchmarks/engine.py ml-10m --small ml-latest-small ml-100k ml-1m
    python benchmarks/engine.py ml-10m --best --seeds 1 2 3 --checks large

Fits run on two threads, from ratings in memory to test predictions, without lists or tags. DATA has the
capstone split, or with --seeds one random tenth per seed. Small sets have a random tenth.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from harness import TableRow, create_parser, describe_machine, format_markdown_table, time_call
from peers import time_reference_fit
from sampler import compare_cluster_with_threads, profile_serial_share

import palate
from palate import Ratings

type Split = tuple[Ratings, Ratings]

REPOSITORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Benchmark:
    arguments: argparse.Namespace
    splits: list[Split]  # Of DATA.
    reference_seconds: float

    def format_duration(self, seconds: float) -> TableRow:
        return {"seconds": f"{seconds:.2f}", "Y": f"{seconds / self.reference_seconds:.2f}"}

    def measure_fits(self, label: str, splits: list[Split], effort: str) -> TableRow:
        """Return the means over `splits`."""
        rmse, coverage, seconds = np.mean([measure_fit(*split, effort) for split in splits], axis=0)
        row: TableRow = {
            "data": label,
            "effort": effort,
            "RMSE": f"{rmse:.4f}",
            "coverage": f"{coverage:.1%}",
        }
        return row | self.format_duration(seconds)

    def measure_large_data(self) -> Iterator[TableRow]:
        untimed_splits = [
            (replace(train, timestamps=None), replace(test, timestamps=None)) for train, test in self.splits
        ]
        for label, splits in ("without timestamps", untimed_splits), ("with timestamps", self.splits):
            for effort in "quick", "default":
                yield self.measure_fits(label, splits, effort)
        if self.arguments.best:
            yield self.measure_fits("with timestamps", self.splits, "best")

    def measure_small_data(self) -> Iterator[TableRow]:
        for source in self.arguments.small:
            yield self.measure_fits(Path(source).stem, [palate.split(read_without_tags(source))], "default")

    def measure_sample_command(self) -> Iterator[TableRow]:
        """The first run fills the caches."""
        for state in "first", "warm":
            with tempfile.TemporaryDirectory() as directory:
                command = [sys.executable, "-m", "palate", "run", "sample", "--quiet", "--out", directory]
                _, seconds = time_call(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
            yield {"palate run sample": state} | self.format_duration(seconds)

    def measure_serial_share(self) -> Iterator[TableRow]:
        yield profile_serial_share(self.splits[0][0])

    def measure_cluster(self) -> Iterator[TableRow]:
        yield compare_cluster_with_threads(self.splits[0][0])

    def measure_reading(self) -> Iterator[TableRow]:
        """Prints the table of reading.py."""
        subprocess.run(
            [sys.executable, REPOSITORY / "benchmarks/reading.py", "--rows", "3000000"], check=True
        )
        yield from ()

    def check_cluster_failures(self) -> Iterator[TableRow]:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "tests/gibbs/test_ray_executor.py",
            "-k",
            "test_local or node",
        ]
        process, seconds = time_call(subprocess.run, command, cwd=REPOSITORY, stdout=subprocess.DEVNULL)
        yield {
            "same result after a killed worker and a stopped node": not process.returncode,
            "seconds": round(seconds),
        }


CHECKS = {
    "large": Benchmark.measure_large_data,
    "small": Benchmark.measure_small_data,
    "command": Benchmark.measure_sample_command,
    "serial": Benchmark.measure_serial_share,
    "reading": Benchmark.measure_reading,
    "cluster": Benchmark.measure_cluster,
    "failures": Benchmark.check_cluster_failures,
}


def read_without_tags(source: str) -> Ratings:
    return replace(palate.read(source), tags=None)


def measure_fit(train: Ratings, test: Ratings, effort: str) -> tuple[float, float, float]:
    """Return the RMSE, the coverage of the 90% interval and the seconds."""
    pairs = test.to_frame().drop("rating")
    train = replace(train)  # A copy has no cached counts.
    frame, seconds = time_call(
        lambda: palate.fit(train, effort=effort, lists=False, threads=2).predict(pairs)
    )
    predictions, low, high = (frame[column].to_numpy() for column in ("prediction", "low", "high"))
    rmse = np.sqrt(np.mean(np.square(predictions - test.values, dtype=float)))
    return rmse, np.mean((low <= test.values) & (test.values <= high)), seconds


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "data", metavar="DATA", help="MovieLens 10M with timestamps: its name, directory or ZIP"
    )
    parser.add_argument("--small", nargs="*", default=["ml-latest-small", "ml-100k"], metavar="DATA")
    parser.add_argument("--best", action="store_true", help="add effort best, which takes minutes per split")
    parser.add_argument("--seeds", nargs="*", type=int, default=[], metavar="SEED")
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--reference-seconds", type=float, help="Y, in place of running the reference fit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", palate.DataWarning)
    ratings = read_without_tags(arguments.data)
    splits = [palate.split(ratings, seed=seed) for seed in arguments.seeds] or [
        palate.split(ratings, "capstone")
    ]
    reference_seconds = arguments.reference_seconds or time_reference_fit(*splits[0], max_repeats=1)
    palate.fit(palate.simulate(), sweeps=30, lists=False)  # Compiles or loads the kernels.
    print(f"{describe_machine()}. Y is {reference_seconds:.2f} s.", flush=True)
    benchmark = Benchmark(arguments, splits, reference_seconds)
    for name in arguments.checks:
        print(f"\n{name}\n", flush=True)
        if rows := list(CHECKS[name](benchmark)):
            print(format_markdown_table(rows), flush=True)


if __name__ == "__main__":
    main()
