"""Options, timers, child processes, the machine description and Markdown tables, shared by every benchmark.

This module imports no heavy library: a child process's peak memory starts from its parent's size.
"""

import argparse
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

type TableRow = dict[str, object]

# A run is not repeated once its repeats have taken this long: long runs vary little.
MAX_REPEAT_SECONDS = 12
# Reading more of a child's output would raise the peak memory of later children.
MAX_OUTPUT_BYTES = 1 << 20
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
SOURCE_DIRECTORY = Path(__file__).resolve().parents[1] / "src"
PALATE_COMMAND = (sys.executable, "-m", "palate")
EFFORTS = ("quick", "default", "best")


class ProcessResult(NamedTuple):
    stdout: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def _parse_subset(choices: Collection[str], text: str) -> list[str]:
    requested = set(text.split(","))
    if not requested <= set(choices):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
    return [name for name in choices if name in requested]


def add_subset_option(parser: argparse.ArgumentParser, flag: str, choices: Collection[str]) -> None:
    """Add an option that takes a comma-separated subset of `choices`, and defaults to all of them."""
    parser.add_argument(
        flag, type=partial(_parse_subset, choices), default=list(choices), help=", ".join(choices)
    )


def add_effort_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--effort", choices=EFFORTS, default="default")


def run_process(
    command: Sequence[str | Path], directory: Path | None = None, environment: Mapping[str, str] | None = None
) -> ProcessResult:
    """Run `command` to its end, or raise ChildProcessError. Needs Linux or macOS."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=stdout, stderr=stderr)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            stderr.seek(0)
            raise ChildProcessError(f"{shlex.join(map(str, command))} failed:\n{stderr.read().decode()}")
        stdout.seek(0)
        output = stdout.read(MAX_OUTPUT_BYTES).decode(errors="replace")
    return ProcessResult(
        output, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * MAXRSS_UNIT_BYTES
    )


def time_call[Result](function: Callable[..., Result], /, *args, **kwargs) -> tuple[Result, float]:
    """Return the result of the call and its wall-clock seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def repeat_run[Result](run: Callable[[], tuple[Result, float]], max_repeats: int) -> tuple[Result, float]:
    """Return the first result and the median seconds of `run`, which times itself."""
    result, seconds = run()
    durations = [seconds]
    while len(durations) < max_repeats and sum(durations) < MAX_REPEAT_SECONDS:
        durations.append(run()[1])
    return result, statistics.median(durations)


def measure_median_seconds(function: Callable[[], object], max_repeats: int = 3) -> float:
    return repeat_run(lambda: time_call(function), max_repeats)[1]


def measure_command_seconds(*arguments: str | Path, max_repeats: int = 3) -> float:
    """Return the median time of `palate ARGUMENTS`, from start to exit."""
    return measure_median_seconds(partial(run_process, [*PALATE_COMMAND, *arguments]), max_repeats)


def describe_machine() -> str:
    """Return the CPU's name with its family and model, since cloud machines report a generic name."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = {}
    if cpuinfo_path.exists():
        cpuinfo = dict(re.findall(r"(?m)^(.+?)\s*: (.+)$", cpuinfo_path.read_text()))
    cpu_name = cpuinfo.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in cpuinfo:
        cpu_name += f" (family {cpuinfo['cpu family']}, model {cpuinfo['model']})"
    return f"{cpu_name}, {os.process_cpu_count()} cores"


def format_markdown_table(rows: Iterable[Mapping[str, object]]) -> str:
    """Return a table with a column for every key, in order of first appearance."""
    rows = list(rows)
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, ["---"] * len(header)]
    lines.extend([str(row.get(key, "")) for key in header] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
