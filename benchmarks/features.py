"""Time every feature through the command, Python and the server, on simulated ratings and event logs.

    python benchmarks/features.py 1k 100k 10m events-1k events-100k events-10m --keep shapes
    python benchmarks/features.py 10m --features recommend,similar --through command --keep shapes
    python benchmarks/features.py 5000x300x40000 events-5000x300x40000      users x items x rows
    python benchmarks/features.py 100k --baseline ../old/src                compare two source trees

Above a million rows, `run`, `all-controls` and the baseline models need --full, or a mention in --features.
Each data set gets a table of details, and each kind of data a summary with a value for each size.

Command: one run, from start to exit, with a filled Numba cache. MB is its peak resident memory.
Compilation: the extra time with an empty Numba cache. It is measured for commands that take less than
5 s and load a kernel that they did not load before. A longer command is not repeated through Python either.
Python, server: the median of up to 20 calls, each with other users and items. "First" is the first call
on a newly loaded model, or the first request of its kind to a server with an empty Numba cache.
CPU: user and system time on all threads, which other load on the machine changes little.
Ratio: with --baseline, the time divided by the baseline's, as the median over the rounds. In each round
both trees run back to back, in alternating order, on the same data. Below 1 is faster.

The page cache is warm throughout. Needs Linux or macOS.
"""

import argparse
import compileall
import json
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from feature_timers import (
    LONG_COMMAND_SECONDS,
    SERVER_START,
    SourceTree,
    Timer,
    Timing,
    open_command_timer,
    open_python_timer,
    open_server_timer,
)
from harness import (
    SOURCE_DIRECTORY,
    TableRow,
    add_effort_option,
    add_subset_option,
    create_parser,
    describe_machine,
    format_markdown_table,
)
from workloads import FEATURES, SAMPLES_FILE_NAME, SHAPES, Feature, Inputs, Shape

DATA_SCRIPT = str(Path(__file__).resolve().with_name("workload_data.py"))
# In the order of measurement: the commands write the models, and show which calls are too long to repeat.
TIMERS = {"command": open_command_timer, "python": open_python_timer, "server": open_server_timer}
MISSING_VALUE = "-"
MAX_OPTIONAL_ROW_COUNT = 1_000_000


@dataclass
class Measurement:
    """One feature on one data set."""

    timings: dict[str, Timing] = field(default_factory=dict)  # By interface: the round of median time.
    ratios: dict[str, list[float]] = field(default_factory=dict)  # By interface: one for each round.
    compile_seconds: float | None = None

    def get_seconds(self, interface: str) -> float | None:
        return self.timings[interface].seconds if interface in self.timings else None

    def get_first_seconds(self, interface: str) -> float | None:
        return self.timings[interface].first_seconds if interface in self.timings else None


type Measurements = dict[str, Measurement]  # By feature name.


@dataclass
class Benchmark:
    """Measures the data sets of one kind: ratings or events."""

    arguments: argparse.Namespace
    results: list[tuple[Shape, Measurements]] = field(default_factory=list)
    compiled_kernels_by_feature: dict[str, set[str]] = field(default_factory=dict)
    failure_count: int = 0

    def measure_shape(self, shape: Shape, trees: list[SourceTree]) -> Measurements:
        """The second of `trees`, if there is one, is the baseline."""
        measurements = {name: Measurement() for name in self._list_features(shape)}
        for interface in self.arguments.through:
            names = [name for name in measurements if is_measurable(name, interface, measurements[name])]
            if not names:
                continue
            with ExitStack() as stack:
                timers = [stack.enter_context(TIMERS[interface](tree)) for tree in trees]
                for name in [*names, SERVER_START] if interface == "server" else names:
                    measurement = measurements.setdefault(name, Measurement())
                    try:
                        self._measure_feature(name, interface, trees, timers, measurement)
                    except ChildProcessError as error:
                        self.failure_count += 1
                        print(f"{name} failed through {interface}: {error}", file=sys.stderr)
        return {name: measurement for name, measurement in measurements.items() if measurement.timings}

    def _list_features(self, shape: Shape) -> list[str]:
        names = [name for name in self.arguments.features if FEATURES[name].supports(shape)]
        if self.arguments.full or shape.row_count <= MAX_OPTIONAL_ROW_COUNT:
            return names
        return [name for name in names if not FEATURES[name].is_optional]

    def _measure_feature(
        self,
        name: str,
        interface: str,
        trees: list[SourceTree],
        timers: list[Timer],
        measurement: Measurement,
    ) -> None:
        if name != SERVER_START:
            for tree in trees:
                tree.ensure_model(FEATURES[name].model_name)
        rounds, *baselines = interleave_rounds(
            [partial(timer, name) for timer in timers], self.arguments.rounds
        )
        timing = statistics.median_low(rounds)
        measurement.timings[interface] = timing
        for baseline in baselines:
            measurement.ratios[interface] = [
                new.seconds / old.seconds for new, old in zip(rounds, baseline, strict=True)
            ]
        print(f"{name} through {interface}: {format_timing(timing)}", file=sys.stderr)
        if timing.kernels and not self.arguments.no_cold:
            measurement.compile_seconds = self._measure_compilation(name, trees[0], timing)

    def _measure_compilation(self, name: str, tree: SourceTree, warm: Timing) -> float | None:
        compiled_kernels = self.compiled_kernels_by_feature.setdefault(name, set())
        if warm.seconds >= LONG_COMMAND_SECONDS or compiled_kernels.issuperset(warm.kernels):
            return None
        compiled_kernels.update(warm.kernels)
        return tree.run_cold_command(name).seconds - warm.seconds


def is_measurable(name: str, interface: str, measurement: Measurement) -> bool:
    feature = FEATURES[name]
    if interface == "python":
        return feature.call is not None and (measurement.get_seconds("command") or 0) < LONG_COMMAND_SECONDS
    return (feature.build_command if interface == "command" else feature.build_request) is not None


def interleave_rounds(timers: list[Callable[[], Timing]], round_count: int) -> list[list[Timing]]:
    """Alternate the order between rounds, so that drift in the machine's speed affects every timer."""
    timings: list[list[Timing]] = [[] for _ in timers]
    order = list(range(len(timers)))
    for _ in range(round_count):
        for index in order:
            timings[index].append(timers[index]())
        order.reverse()
    return timings


def prepare_trees(
    shape: Shape, directory: Path, baseline_directory: Path, arguments: argparse.Namespace
) -> list[SourceTree]:
    """Simulate the data unless `directory` has it, and give any baseline a copy."""
    tree = SourceTree(arguments.source, Inputs(directory, arguments.effort))
    if not (directory / SAMPLES_FILE_NAME).exists():
        directory.mkdir(parents=True, exist_ok=True)
        tree.run_python(DATA_SCRIPT, json.dumps(shape))
    if arguments.baseline is None:
        return [tree]
    shutil.copytree(directory, baseline_directory, ignore=shutil.ignore_patterns("*.palate", "out"))
    return [tree, SourceTree(arguments.baseline, Inputs(baseline_directory, arguments.effort))]


def format_number(value: float | None, unit_seconds: float = 1) -> str:
    """Return at least two significant digits, with no exponent."""
    if value is None:
        return MISSING_VALUE
    value /= unit_seconds
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{format_number(seconds, 1e-3)} ms" if seconds < 0.0995 else f"{seconds:.2f} s"


def format_timing(timing: Timing) -> str:
    text = f"{format_duration(timing.seconds)} ({format_duration(timing.cpu_seconds)})"
    return f"{text}, compiling" if timing.has_compiled else text


def build_detail_row(name: str, measurement: Measurement, reference_seconds: float | None) -> TableRow:
    row: TableRow = {"Feature": name}
    for interface, timing in measurement.timings.items():
        title = interface.title()
        row[f"{title} (CPU)"] = format_timing(timing)
        if interface == "command":
            row["MB"] = f"{timing.memory_bytes / 1e6:,.0f}"
            row["Kernels"] = len(timing.kernels) or ""
            row["Compilation"] = format_duration(measurement.compile_seconds)
        else:
            row[f"{title}, first"] = format_duration(timing.first_seconds)
        if interface == "server":
            row["Server, MB"] = f"{timing.memory_bytes / 1e6:,.0f}"
        if reference_seconds:
            row[f"{title}, in Y"] = f"{timing.seconds / reference_seconds:.2g}"
        if ratios := measurement.ratios.get(interface):
            row[f"{title}, ratio"] = (
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )
    return row


def join_values(values: Iterable[float | None], unit_seconds: float = 1) -> str:
    """Return a cell with one value for each data set, or an empty cell if there is none."""
    texts = [format_number(value, unit_seconds) for value in values]
    return "" if set(texts) == {MISSING_VALUE} else ", ".join(texts)


def build_summary_row(feature: Feature, measurements: list[Measurement]) -> TableRow:
    def join_seconds(interface: str, unit_seconds: float = 1) -> str:
        return join_values((each.get_seconds(interface) for each in measurements), unit_seconds)

    if feature.is_query:
        return {
            "Query": feature.label,
            "Python, ms": join_seconds("python", 1e-3),
            "Server, ms": join_seconds("server", 1e-3),
            "First request, ms": join_values(
                (each.get_first_seconds("server") for each in measurements), 1e-3
            ),
            "Command, s": join_seconds("command"),
        }
    compile_seconds = max((each.compile_seconds or 0 for each in measurements), default=0)
    return {
        "Job": feature.label,
        "Python, s": join_seconds("python"),
        "Command, s": join_seconds("command"),
        "Compilation, at most, s": f"{compile_seconds:.1f}" if compile_seconds else "",
    }


def format_summary(results: list[tuple[Shape, Measurements]]) -> Iterator[str]:
    """Yield the paragraphs and tables for data sets of one kind."""
    sizes = ", ".join(f"{shape.row_count:,}" for shape, _ in results)
    yield f"Each cell has the times for {sizes} {results[0][0].row_noun}."

    def collect_measurements(name: str) -> list[Measurement]:
        return [measurements.get(name, Measurement()) for _, measurements in results]

    for is_query in False, True:
        rows = [
            build_summary_row(feature, collect_measurements(name))
            for name, feature in FEATURES.items()
            if feature.is_query == is_query and any(each.timings for each in collect_measurements(name))
        ]
        if rows:
            yield format_markdown_table(rows)
    for shape, measurements in results:
        for name, measurement in measurements.items():
            if any(timing.has_compiled for timing in measurement.timings.values()):
                yield f"The time of `{name}` on {shape.row_count:,} rows includes compilation."
    if startup := join_values(each.get_seconds("server") for each in collect_measurements(SERVER_START)):
        yield f"The server starts in {startup} s."


def parse_shape(text: str) -> tuple[str, Shape]:
    if match := re.fullmatch(r"(events-)?(\d+)x(\d+)x(\d+)", text):
        return text, Shape(int(match[2]), int(match[3]), int(match[4]), is_event_log=bool(match[1]))
    if text not in SHAPES:
        raise argparse.ArgumentTypeError(
            f"choose from {', '.join(SHAPES)}, or write [events-]USERSxITEMSxROWS"
        )
    return text, SHAPES[text]


def parse_source_directory(text: str) -> Path:
    directory = Path(text).resolve()
    if not (directory / "palate" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{directory} does not contain the package palate")
    return directory


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("shapes", metavar="SHAPE", nargs="+", type=parse_shape, help=", ".join(SHAPES))
    add_subset_option(parser, "--features", FEATURES)
    add_subset_option(parser, "--through", TIMERS)
    add_effort_option(parser)
    parser.add_argument("--full", action="store_true", help="run every feature on large data too")
    parser.add_argument("--no-cold", action="store_true", help="do not measure compilation")
    parser.add_argument(
        "--y",
        type=float,
        metavar="SECONDS",
        help="also show times in Y, the time of compare.py's reference fit",
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the data and models here")
    parser.add_argument(
        "--source",
        type=parse_source_directory,
        default=SOURCE_DIRECTORY,
        metavar="DIR",
        help="the source tree to time (default: this clone's src)",
    )
    parser.add_argument(
        "--baseline", type=parse_source_directory, metavar="DIR", help="a source tree to compare with"
    )
    parser.add_argument("--rounds", type=int, metavar="N", help="default: 3 with --baseline, otherwise 1")
    arguments = parser.parse_args()
    arguments.full |= len(arguments.features) < len(FEATURES)
    if arguments.rounds is None:
        arguments.rounds = 3 if arguments.baseline else 1
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    benchmarks = {shape.row_noun: Benchmark(arguments) for _, shape in arguments.shapes}
    for source_directory in filter(None, (arguments.source, arguments.baseline)):
        compileall.compile_dir(
            source_directory, quiet=1
        )  # As an installer does, even with PYTHONDONTWRITEBYTECODE.
    print(f"Effort {arguments.effort}. {describe_machine()}.\n")
    for shape_name, shape in arguments.shapes:
        benchmark = benchmarks[shape.row_noun]
        with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as temporary_name:
            temporary_directory = Path(temporary_name)
            directory = (arguments.keep or temporary_directory).resolve() / shape_name
            trees = prepare_trees(shape, directory, temporary_directory / "baseline", arguments)
            measurements = benchmark.measure_shape(shape, trees)
        benchmark.results.append((shape, measurements))
        rows = [
            build_detail_row(name, measurement, arguments.y) for name, measurement in measurements.items()
        ]
        size = f"{shape.row_count:,} {shape.row_noun}, {shape.user_count:,} users, {shape.item_count:,} items"
        print(f"## {size}\n\n{format_markdown_table(rows)}\n", flush=True)
    for row_noun, benchmark in benchmarks.items():
        print(f"## Summary for {row_noun}", *format_summary(benchmark.results), sep="\n\n", end="\n\n")
    if failure_count := sum(benchmark.failure_count for benchmark in benchmarks.values()):
        sys.exit(f"{failure_count} measurements failed.")


if __name__ == "__main__":
    main()
