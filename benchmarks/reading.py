"""Time and peak memory of reading, each in a fresh process, compared with pandas.

python benchmarks/reading.py ml-10m
python benchmarks/reading.py --rows 3000000 30000000 --kinds numbers text
"""

import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from harness import MAXRSS_UNIT_BYTES, create_parser, describe_machine, time_call

import palate

FILE_KINDS = ("numbers", "text", "parquet")


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT_BYTES


def time_read(read: Callable[[str], Any], path: str) -> tuple[Any, float, float]:
    """Return the result, the wall seconds and the CPU seconds of all threads."""
    start = time.process_time()
    result, seconds = time_call(read, path)
    return result, seconds, time.process_time() - start


def write_simulated_file(path: Path, row_count: int, kind: str) -> None:
    """`text` has ids such as `user-17` and ISO times."""
    import polars as pl  # Deferred, so that the parent process stays small.

    frame = palate.simulate(row_count // 150, 20_000, row_count).to_frame().lazy()
    if kind == "text":
        ids = {name: pl.format(f"{name}-{{}}", name) for name in ("user", "item")}
        frame = frame.with_columns(**ids, time=pl.from_epoch("time").cast(pl.Datetime("ms")))
    if kind == "parquet":
        frame.sink_parquet(path)
    else:
        frame.sink_csv(path)


def measure_palate(data: str) -> tuple[int, float, float, int, float]:
    """Return the row count, wall and CPU seconds, added peak bytes, and seconds to merge a batch of 1%."""
    read = palate.read  # Triggers the lazy import before the baseline is taken.
    baseline_bytes = get_peak_bytes()
    ratings, read_seconds, cpu_seconds = time_read(read, data)
    added_bytes = get_peak_bytes() - baseline_bytes
    frame = ratings.to_frame().gather_every(100)
    batch = read(frame.with_columns(item=frame["item"].shuffle(0)))
    model = palate.fit(ratings, "mean")  # Updating this model costs little besides the merge.
    _, merge_seconds = time_call(model.update, batch)
    return len(ratings), read_seconds, cpu_seconds, added_bytes, merge_seconds


def measure_pandas(path: str) -> tuple[float, float]:
    """Return the wall and CPU seconds to parse only: no id encoding, date parsing or validation."""
    import pandas as pd

    read = pd.read_parquet if path.endswith(".parquet") else pd.read_csv
    return time_read(read, path)[1:]


def print_measurements(label: str, data: str, include_pandas: bool) -> None:
    row_count, read_seconds, cpu_seconds, added_bytes, merge_seconds = run_in_subprocess(measure_palate, data)
    line = f"{label}: {row_count:,} rows in {read_seconds:.2f} s"
    if include_pandas:
        pandas_seconds, pandas_cpu_seconds = run_in_subprocess(measure_pandas, data)
        line += f", {read_seconds / pandas_seconds:.2f} of pandas' time"
        line += f" and {cpu_seconds / pandas_cpu_seconds:.2f} of its CPU time"
    print(f"{line}; {added_bytes / row_count:.0f} bytes per row; 1% merged in {merge_seconds:.2f} s")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", nargs="*", metavar="DATA")
    parser.add_argument("--rows", nargs="*", type=int, default=[], help="sizes of simulated files")
    parser.add_argument("--kinds", nargs="+", choices=FILE_KINDS, default=FILE_KINDS)
    arguments = parser.parse_args()
    print(describe_machine())
    for data in arguments.data:
        print_measurements(data, data, include_pandas=False)
    with tempfile.TemporaryDirectory() as directory:
        for kind in arguments.kinds:
            path = Path(directory, "ratings.parquet" if kind == "parquet" else "ratings.csv")
            for row_count in arguments.rows:
                run_in_subprocess(write_simulated_file, path, row_count, kind)
                print_measurements(kind, str(path), include_pandas=True)


if __name__ == "__main__":
    main()
