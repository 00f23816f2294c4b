"""Timers for one feature through the command, Python or the server.

Run as a script, this file is the Python timer's worker: it reads feature names, and prints their timings.
"""

import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness import ProcessResult, run_process, time_call
from load_generator import run_server
from workloads import DEFAULT_MODEL, FEATURES, Context, Inputs

import palate

REPEAT_SECONDS = 0.2
# A call that takes this long is not repeated.
LONG_CALL_SECONDS = 2
# A command that takes this long is not repeated with an empty Numba cache, or through Python.
LONG_COMMAND_SECONDS = 5
# A command that compiled is run again, unless it took this long.
MAX_RERUN_SECONDS = 25
SERVER_START = "start"
# With NUMBA_DEBUG_CACHE, Numba prints a line for each kernel that it loads or compiles.
_KERNEL_PATTERN = re.compile(r"\[cache\] data (?:loaded from|saved to) '.*/(.+)\.\d+\.nbc'")
_COMPILATION_MARKER = "[cache] data saved"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    first_seconds: float | None = None  # Of the first call on a loaded model, or the first request.
    memory_bytes: int | None = None
    kernels: tuple[str, ...] = ()
    has_compiled: bool = False  # Whether `seconds` includes compilation.


type Timer = Callable[[str], Timing]


@dataclass(frozen=True)
class SourceTree:
    """One version of Palate, with a directory for its inputs and its models."""

    source_directory: Path
    inputs: Inputs

    def build_environment(self, **variables: str) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": str(self.source_directory)} | variables

    def run_python(self, *arguments: str, **variables: str) -> ProcessResult:
        environment = self.build_environment(**variables)
        return run_process([sys.executable, *arguments], self.inputs.directory, environment)

    def run_command(self, feature_name: str, **variables: str) -> Timing:
        arguments = FEATURES[feature_name].build_command(Context(self.inputs, self.inputs.samples[0]))
        result = self.run_python("-m", "palate", *arguments, NUMBA_DEBUG_CACHE="1", **variables)
        kernels = tuple(sorted(_KERNEL_PATTERN.findall(result.stdout)))
        has_compiled = _COMPILATION_MARKER in result.stdout
        return Timing(result.seconds, result.cpu_seconds, None, result.peak_bytes, kernels, has_compiled)

    def run_cold_command(self, feature_name: str) -> Timing:
        with tempfile.TemporaryDirectory() as cache_directory:
            return self.run_command(feature_name, NUMBA_CACHE_DIR=cache_directory)

    def ensure_model(self, model_name: str | None) -> None:
        """Fit an untimed model, unless a timed fit or an earlier run has written it."""
        if model_name is not None and not (self.inputs.directory / f"{model_name}.palate").exists():
            self.run_command("fit" if model_name == DEFAULT_MODEL else f"fit-{model_name}")


@contextmanager
def open_command_timer(tree: SourceTree) -> Iterator[Timer]:
    def time_command(feature_name: str) -> Timing:
        timing = tree.run_command(feature_name)
        if timing.has_compiled and timing.seconds < MAX_RERUN_SECONDS:
            return tree.run_command(feature_name)
        return timing

    yield time_command


@contextmanager
def open_python_timer(tree: SourceTree) -> Iterator[Timer]:
    with subprocess.Popen(
        [sys.executable, __file__, tree.inputs.effort],
        cwd=tree.inputs.directory,
        env=tree.build_environment(NUMBA_DEBUG_CACHE="1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def time_in_worker(feature_name: str) -> Timing:
            print(feature_name, file=worker.stdin, flush=True)
            response = json.loads(worker.stdout.readline())
            if isinstance(response, str):
                raise ChildProcessError(response)
            return Timing(*response)

        yield time_in_worker


@contextmanager
def open_server_timer(tree: SourceTree) -> Iterator[Timer]:
    """The server has an empty Numba cache, so any compilation shows in a first request."""
    tree.ensure_model(DEFAULT_MODEL)
    model_path = tree.inputs.directory / f"{DEFAULT_MODEL}.palate"
    start_time = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        run_server(model_path, environment=tree.build_environment(NUMBA_CACHE_DIR=cache_directory)) as server,
    ):
        startup = Timing(
            time.perf_counter() - start_time, server.get_cpu_seconds(), None, server.get_resident_bytes()
        )

        def time_requests(feature_name: str) -> Timing:
            if feature_name == SERVER_START:
                return startup
            build_request = FEATURES[feature_name].build_request
            first_request, *requests = (
                build_request(Context(tree.inputs, sample)) for sample in tree.inputs.samples
            )
            first_result = server.send_requests([first_request])
            start_cpu_seconds = server.get_cpu_seconds()
            result = server.send_requests(_take_until_deadline(requests))
            cpu_seconds = (server.get_cpu_seconds() - start_cpu_seconds) / len(result.latencies)
            if (first_result + result).error_count:
                raise ChildProcessError(f"The statuses were {list((first_result + result).status_counts)}.")
            seconds = statistics.median(result.latencies)
            return Timing(seconds, cpu_seconds, first_result.latencies[0], server.get_resident_bytes())

        yield time_requests


def time_python_call(feature_name: str, inputs: Inputs) -> Timing:
    """Time the first call on a newly loaded model, and the median of the later calls."""
    feature = FEATURES[feature_name]
    for name in feature.preloaded_inputs:
        getattr(inputs, name)
    model = None if feature.model_name is None else palate.load(f"{feature.model_name}.palate")

    def time_once(context: Context) -> Timing:
        start_cpu_seconds = time.process_time()
        with redirect_stdout(io.StringIO()) as stdout:
            _, seconds = time_call(feature.call, context)
        has_compiled = _COMPILATION_MARKER in stdout.getvalue()
        return Timing(seconds, time.process_time() - start_cpu_seconds, has_compiled=has_compiled)

    first_context, *contexts = (Context(inputs, sample, model) for sample in inputs.samples)
    first = time_once(first_context)
    if first.seconds >= LONG_CALL_SECONDS and not first.has_compiled and not feature.is_query:
        return first
    timings = [time_once(context) for context in _take_until_deadline(contexts)]
    seconds = statistics.median(timing.seconds for timing in timings)
    return Timing(seconds, statistics.median(timing.cpu_seconds for timing in timings), first.seconds)


def _take_until_deadline[Value](values: list[Value]) -> Iterator[Value]:
    """Yield at least one of `values`, and no more once the consumer has spent `REPEAT_SECONDS`."""
    deadline = time.perf_counter() + REPEAT_SECONDS
    for value in values:
        yield value
        if time.perf_counter() > deadline:
            return


def run_worker(effort: str) -> None:
    warnings.simplefilter("ignore", palate.DataWarning)
    inputs = Inputs(Path(), effort)
    for line in sys.stdin:
        try:
            response: Timing | str = time_python_call(line.strip(), inputs)
        except (palate.PalateError, AttributeError, TypeError) as error:  # A baseline may lack the feature.
            response = repr(error)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    run_worker(sys.argv[1])
