"""How the Gibbs sampler's time depends on threads, Ray, the data's size and shape, and compilation.

    python benchmarks/sampler.py threads ml-10m
    python benchmarks/sampler.py serial ml-10m
    python benchmarks/sampler.py cluster ml-10m --address local
    python benchmarks/sampler.py limits ml-10m
    python benchmarks/sampler.py size | skew | compilation

Each figure compares two consecutive runs. `size` and `skew` use simulated ratings.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
import polars as pl
import psutil
from harness import TableRow, create_parser, describe_machine, format_markdown_table, time_call
from internals import Reporter, use_reporter
from threadpoolctl import threadpool_limits

import palate

MIN_PARALLEL_TASK_COUNT = 4  # A parallel map of fewer tasks counts as serial.


def read_private_memory() -> int:
    """Return this process's resident bytes without mapped files, so without Ray's object store."""
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


class FitProfile(Reporter):
    """Records when each sweep ends, and the driver's traffic and memory by then."""

    def __init__(self) -> None:
        self.predictions = np.zeros(0)
        self.total_seconds = 0.0
        self.sweep_end_times: list[float] = []
        self.serialized_byte_count = 0
        self.driver_bytes: list[int] = []
        self.initial_memory_bytes = read_private_memory()
        self.memory_bytes: list[int] = []
        self.worker_memory_bytes: list[int] = []

    @contextmanager
    def track_progress(self, label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
        def record_sweep(step_count: int) -> None:
            self.sweep_end_times.append(time.perf_counter())
            self.driver_bytes.append(self.serialized_byte_count)
            self.memory_bytes.append(read_private_memory())

        yield record_sweep
        self.worker_memory_bytes = [
            process.memory_full_info().uss
            for process in psutil.process_iter(["name"])
            if process.info["name"].startswith("ray::") and process.info["name"] != "ray::IDLE"
        ]

    @property
    def sweep_durations(self) -> np.ndarray:
        return np.diff(self.sweep_end_times)


@contextmanager
def count_serialized_bytes(profile: FitProfile) -> Iterator[None]:
    """Count every argument and result that passes between this process and Ray."""
    from ray._private.serialization import SerializationContext

    serialize = SerializationContext.serialize
    deserialize = SerializationContext.deserialize_objects

    def count_sent(context: Any, value: Any) -> Any:
        serialized = serialize(context, value)
        profile.serialized_byte_count += serialized.total_bytes
        return serialized

    def count_received(context: Any, objects: list[Any], *args: Any, **kwargs: Any) -> Any:
        profile.serialized_byte_count += sum(len(data) for data, *_ in objects if data is not None)
        return deserialize(context, objects, *args, **kwargs)

    with patch.multiple(SerializationContext, serialize=count_sent, deserialize_objects=count_received):
        yield


def profile_fit(ratings: palate.Ratings, **options: Any) -> FitProfile:
    profile = FitProfile()
    with use_reporter(profile), ExitStack() as stack:
        if options.get("cluster"):
            stack.enter_context(count_serialized_bytes(profile))
        model, profile.total_seconds = time_call(palate.fit, ratings, lists=False, **options)
    rows = slice(None, None, len(ratings) // 10_000 + 1)
    profile.predictions = model.predict_intervals(ratings.user_indices[rows], ratings.item_indices[rows]).mean
    return profile


def profile_warm_fit(ratings: palate.Ratings, **options: Any) -> FitProfile:
    palate.fit(palate.simulate(300, 200, 10_000), sweeps=6, lists=False)  # Loads the kernels.
    return profile_fit(ratings, **options)


def profile_fit_in_new_process(ratings: palate.Ratings, **options: Any) -> FitProfile:
    """Memory that an earlier fit freed would hide a part of this fit's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(profile_warm_fit, replace(ratings), **options).result()


def profile_serial_share(ratings: palate.Ratings, **options: Any) -> TableRow:
    """Return the shares of a fit's CPU time that more threads cannot shorten. Linux only.

    A profiling timer samples a fit on one thread. Its signal handler is native code, which records whether
    the interrupted thread holds the GIL.
    """
    libc = ctypes.CDLL(None)
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    add_to_counter = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_uint64)(("eventfd_write", libc))
    counter = os.eventfd(0)
    sample_counts = np.zeros(
        (2, 2), int
    )  # By whether the code is parallel: all samples, and those with the GIL.

    @numba.cfunc("void(int32)")
    def record_sample(signal_number: int) -> None:
        add_to_counter(counter, 2 + (holds_gil() << 32))

    def collect_samples(is_parallel: bool) -> None:
        os.eventfd_write(counter, 1)  # Reading an empty counter would block.
        gil_count, doubled_count = divmod(os.eventfd_read(counter), 1 << 32)
        sample_counts[int(is_parallel)] += doubled_count // 2, gil_count

    def map_tasks(pool: object, function: Callable[[Any], Any], tasks: Iterable[Any]) -> list[Any]:
        tasks = list(tasks)
        collect_samples(False)
        results = [function(task) for task in tasks]
        collect_samples(len(tasks) >= MIN_PARALLEL_TASK_COUNT)
        return results

    libc.signal(signal.SIGPROF, ctypes.c_void_p(record_sample.address))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        with patch("palate.utils.parallel.ThreadPool.map", map_tasks):
            palate.fit(ratings, lists=False, threads=1, **options)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    collect_samples(False)
    os.close(counter)
    (serial_share, _), (_, gil_share) = sample_counts / sample_counts[:, 0].sum()
    return {
        "on one thread": f"{serial_share:.1%}",
        "in parallel tasks, with the GIL": f"{gil_share:.1%}",
        "total": f"{serial_share + gil_share:.1%}",
    }


def compare_cluster_with_threads(
    ratings: palate.Ratings, address: str = "local", cpu_count: int = 2, **options: Any
) -> TableRow:
    threaded = profile_fit_in_new_process(ratings, threads=2, **options)
    cluster = profile_fit_in_new_process(ratings, threads=cpu_count, cluster=address, **options)
    # The first sweep includes loading the kernels in each worker.
    threaded_sweep, cluster_sweep = (profile.sweep_durations[1:].mean() for profile in (threaded, cluster))
    threaded_memory, cluster_memory = (
        np.median(profile.memory_bytes) / 1e6 for profile in (threaded, cluster)
    )
    return {
        "two threads, s": f"{threaded.total_seconds:.2f}",
        "Ray with its start and stop, s": f"{cluster.total_seconds:.2f}",
        "ratio of the sweeps": f"{cluster_sweep / threaded_sweep:.2f}",
        "same result": np.array_equal(threaded.predictions, cluster.predictions),
        "driver's MB per sweep": f"{np.diff(cluster.driver_bytes).mean() / 1e6:.1f}",
        "memory before the fit, MB": f"{threaded.initial_memory_bytes / 1e6:.0f}",
        "with threads, MB": f"{threaded_memory:.0f}",
        "driver, MB": f"{cluster_memory:.0f}",
        "largest worker, MB": f"{max(cluster.worker_memory_bytes, default=0) / 1e6:.0f}",
    }


def compare_thread_counts(ratings: palate.Ratings, **options: Any) -> TableRow:
    serial_seconds = profile_fit(ratings, threads=1, **options).total_seconds
    parallel_seconds = profile_fit(ratings, threads=2, **options).total_seconds
    return {
        "one thread, s": f"{serial_seconds:.2f}",
        "two threads, s": f"{parallel_seconds:.2f}",
        "speedup": f"{serial_seconds / parallel_seconds:.2f}",
    }


def measure_thread_scaling(arguments: argparse.Namespace) -> Iterator[TableRow]:
    train, _ = palate.split(arguments.data)
    yield compare_thread_counts(train)


def measure_serial_share(arguments: argparse.Namespace) -> Iterator[TableRow]:
    train, _ = palate.split(arguments.data)
    yield profile_serial_share(train)


def measure_cluster_overhead(arguments: argparse.Namespace) -> Iterator[TableRow]:
    train, _ = palate.split(arguments.data)
    yield compare_cluster_with_threads(train, arguments.address, arguments.cpus)


def measure_hardware_limits(arguments: argparse.Namespace) -> Iterator[TableRow]:
    """Compare an `mf` sweep with its memory traffic at memcpy speed, and its arithmetic at BLAS speed."""
    train, _ = palate.split(arguments.data)
    rank = 64
    matrix_size = 2048
    sweep_seconds = np.median(profile_fit(train, model="mf", rank=rank, sweeps=30, threads=2).sweep_durations)
    buffers = np.ones((2, 2, 1 << 26), np.float32)
    matrices = np.ones((2, matrix_size, matrix_size), np.float32)
    with ThreadPoolExecutor(2) as executor, threadpool_limits(1, "blas"):

        def time_parallel_map(function: Callable[[np.ndarray], object], arrays: np.ndarray) -> float:
            return min(time_call(lambda: list(executor.map(function, arrays)))[1] for _ in range(5))

        copy_seconds = time_parallel_map(lambda pair: np.copyto(*pair), buffers)
        product_seconds = time_parallel_map(lambda matrix: matrix @ matrix.T.copy(), matrices)
    bytes_per_second = buffers.nbytes / copy_seconds
    multiply_adds_per_second = 2 * matrix_size**3 / product_seconds
    # A sweep visits each rating twice. A visit reads an index, a rating and a row of bfloat16, and does
    # 4.5 multiply-adds per column.
    visit_count = 2 * len(train)
    durations = {
        "one sweep": sweep_seconds,
        "its memory traffic": visit_count * (8 + 2 * rank) / bytes_per_second,
        "its arithmetic": visit_count * rank * 4.5 / multiply_adds_per_second,
    }
    for name, seconds in durations.items():
        yield {"measure": name, "ms": f"{1000 * seconds:.0f}", "of a sweep": f"{seconds / sweep_seconds:.0%}"}


def measure_size_scaling(arguments: argparse.Namespace) -> Iterator[TableRow]:
    def time_sweep(user_count: int, item_count: int, rating_count: int) -> float:
        ratings = replace(palate.simulate(user_count, item_count, rating_count), timestamps=None)
        return profile_fit(ratings, rank=64, sweeps=12).sweep_durations.mean()

    small_seconds = time_sweep(70_000, 10_700, 10_000_000)
    large_seconds = time_sweep(480_000, 18_000, 100_000_000)
    yield {
        "sweep of 10M, s": f"{small_seconds:.3f}",
        "sweep of 100M, s": f"{large_seconds:.3f}",
        "ratio": f"{large_seconds / small_seconds:.1f}",
    }


def measure_skewed_load(arguments: argparse.Namespace) -> Iterator[TableRow]:
    """Measure thread scaling with 2 million users, half of whom rated one item."""
    frame = palate.simulate(2_000_000, 20_000, 9_000_000).to_frame().drop("time")
    hub_ratings = frame.unique("user", maintain_order=True).gather_every(2)
    hub_ratings = hub_ratings.with_columns(item=pl.lit(-1, frame["item"].dtype))
    yield compare_thread_counts(palate.read(frame.vstack(hub_ratings)), sweeps=12)


def measure_compilation(arguments: argparse.Namespace) -> Iterator[TableRow]:
    """Run `palate fit simulated` with an empty Numba cache, then with the filled one."""
    for flags in ["--no-lists"], []:
        command = [sys.executable, "-m", "palate", "fit", "simulated", "--quiet", "--out", "model", *flags]
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            run_command = partial(subprocess.run, command, env=environment, cwd=directory, check=True)
            _, cold_seconds = time_call(run_command)
            _, warm_seconds = time_call(run_command)
        yield {"options": " ".join(flags), "compilation, s": f"{cold_seconds - warm_seconds:.1f}"}


CHECKS = {
    "threads": measure_thread_scaling,
    "serial": measure_serial_share,
    "cluster": measure_cluster_overhead,
    "limits": measure_hardware_limits,
    "size": measure_size_scaling,
    "skew": measure_skewed_load,
    "compilation": measure_compilation,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("data", metavar="DATA", nargs="?", default="simulated")
    parser.add_argument("--address", default="local", help="the address of the Ray cluster")
    parser.add_argument("--cpus", type=int, default=2, help="of the Ray cluster")
    arguments = parser.parse_args()
    palate.fit(palate.simulate(), sweeps=6, lists=False)  # Compiles or loads the kernels.
    print(f"{describe_machine()}\n\n{format_markdown_table(CHECKS[arguments.check](arguments))}")


if __name__ == "__main__":
    main()
