import threading
from contextlib import nullcontext

import polars.selectors as cs
import pytest

import palate
from palate.utils.progress import Reporter, use_reporter


@pytest.mark.parametrize("feedback", ["explicit", "implicit"])
def test_run_gives_the_same_results_with_and_without_a_background_thread(feedback, tmp_path):
    data = palate.simulate(150, 60, 3000)
    if feedback == "implicit":
        data = palate.simulate_events(users=100, items=60, events=2000)
    models = "bayes" if feedback == "explicit" else "hybrid"
    sequential, concurrent = (
        palate.run(data, models=models, effort="quick", threads=threads, out=tmp_path / str(threads))
        for threads in (1, 2)
    )
    assert concurrent.files["model"].read_bytes() == sequential.files["model"].read_bytes()
    assert concurrent.findings == sequential.findings
    assert list(concurrent.tables) == list(sequential.tables)
    without_seconds = cs.exclude("seconds")
    expected_table = sequential.tables["comparison"].select(without_seconds)
    assert concurrent.tables["comparison"].select(without_seconds).equals(expected_table)


class BackgroundCountingReporter(Reporter):
    """Counts the background fit's sweeps, and interrupts the main thread once they start."""

    def __init__(self):
        self.background_started = threading.Event()
        self.background_sweep_count = 0

    def track_progress(self, label, total, unit):
        return nullcontext(self.advance_progress)

    def advance_progress(self, increment):
        if threading.current_thread() is threading.main_thread():
            assert self.background_started.wait(300)
            raise KeyboardInterrupt
        self.background_sweep_count += increment
        self.background_started.set()


def test_interruption_stops_the_background_fit():
    reporter = BackgroundCountingReporter()
    threads_before = set(threading.enumerate())
    with use_reporter(reporter), pytest.raises(KeyboardInterrupt):
        palate.run(palate.simulate(50, 30, 600), models="mf", sweeps=100_000, threads=2)
    assert reporter.background_started.is_set()
    assert reporter.background_sweep_count < 100_000
    assert set(threading.enumerate()) <= threads_before
