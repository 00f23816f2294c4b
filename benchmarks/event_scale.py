"""The time and memory of a fit, and the latency of one list, on a large simulated event log.

    python benchmarks/event_scale.py 2000000 1000000 100000000          users, items, events
    python benchmarks/event_scale.py 20000 10000 1000000 --yardstick 7.9

The fit is the whole command, from a CSV file, with a warm Numba cache. Needs Linux or macOS.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import (
    PALATE_COMMAND,
    ProcessResult,
    TableRow,
    add_effort_option,
    create_parser,
    describe_machine,
    format_markdown_table,
    run_process,
)

WARMUP_SHAPE = (2_000, 1_000, 100_000)
# Each step has a process of its own, so that its peak memory is its own.
SIMULATE_PROGRAM = """
import sys, palate
palate.simulate_events(*map(int, sys.argv[1:])).to_frame().write_csv("events.csv")
"""
LATENCY_PROGRAM = """
import json, time, numpy, palate
model = palate.load("model.palate")
user_indices = numpy.random.default_rng(0).integers(len(model.ratings.users), size=501)
durations = []
for user_id in model.ratings.users.decode(user_indices):
    start_time = time.perf_counter()
    model.recommend(user_id)
    durations.append(time.perf_counter() - start_time)
print(json.dumps(durations))
"""


def fit_simulated_log(shape: tuple[int, int, int], effort: str, directory: Path) -> ProcessResult:
    run_process([sys.executable, "-c", SIMULATE_PROGRAM, *map(str, shape)], directory)
    return run_process(
        [*PALATE_COMMAND, "fit", "events.csv", "--effort", effort, "--out", "model.palate"], directory
    )


def main() -> None:
    parser = create_parser(__doc__)
    for name in ("users", "items", "events"):
        parser.add_argument(name, type=int, metavar=name.upper())
    add_effort_option(parser)
    parser.add_argument("--yardstick", type=float, metavar="SECONDS", help="Y, as measured earlier")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as directory_name:
        directory = Path(directory_name)
        fit_simulated_log(WARMUP_SHAPE, arguments.effort, directory)
        fit = fit_simulated_log(
            (arguments.users, arguments.items, arguments.events), arguments.effort, directory
        )
        file_size = (directory / "model.palate").stat().st_size
        inference = run_process([sys.executable, "-c", LATENCY_PROGRAM], directory)
    first_seconds, *durations = json.loads(inference.stdout)
    row: TableRow = {"fit, s": f"{fit.seconds:.1f}"}
    if arguments.yardstick:
        row["in Y"] = f"{fit.seconds / arguments.yardstick:.1f}"
    row |= {
        "fit, GB": f"{fit.peak_bytes / 1e9:.1f}",
        "file, MB": f"{file_size / 1e6:,.0f}",
        "first list, s": f"{first_seconds:.2f}",
        "one list, ms": f"{1000 * statistics.median(durations):.1f}",
        "p95, ms": f"{1000 * statistics.quantiles(durations, n=20)[-1]:.1f}",
        "lists, GB": f"{inference.peak_bytes / 1e9:.1f}",
    }
    size = f"{arguments.events:,} simulated events, {arguments.users:,} users, {arguments.items:,} items"
    print(f"{size}; effort {arguments.effort}. {describe_machine()}.\n\n{format_markdown_table([row])}")


if __name__ == "__main__":
    main()
