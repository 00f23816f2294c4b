"""Fits in concurrent threads, and models in child processes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import palate
from palate.utils.parallel import open_thread_pool

POOL_SCRIPT = """
import multiprocessing, sys
import polars, palate

path, start_method, load_time = sys.argv[1:]
model = palate.load(path) if load_time == "import" else None

def count_recommendations(user):
    return len((model or palate.load(path)).recommend(user, n=3, min_ratings=2))

if __name__ == "__main__":
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        try:
            print(pool.apply_async(count_recommendations, [3]).get(60))
        except palate.PalateError as error:
            print(error)
"""
LATE_IMPORT_SCRIPT = """
import numpy
from threadpoolctl import threadpool_info
from palate.utils.parallel import open_thread_pool

with open_thread_pool(1):
    import scipy.linalg
    with open_thread_pool(1):
        print({library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"})
"""


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_blas_limit_lasts_until_the_last_overlapping_pool_exits():
    with threadpool_limits(2, user_api="blas"):
        first_pool = open_thread_pool(1)
        first_pool.__enter__()
        with open_thread_pool(1):
            first_pool.__exit__(None, None, None)
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {2}


def test_blas_limit_covers_a_library_that_is_loaded_later():
    output = subprocess.check_output([sys.executable, "-c", LATE_IMPORT_SCRIPT], text=True, timeout=120)
    assert output.strip() == "{1}"


def test_concurrent_fits_equal_a_serial_fit(train_test_split):
    def fit_and_predict(_):
        model = palate.fit(train_test_split[0], rank=32, sweeps=10, lists=False)
        return model.predict(train_test_split[1])["prediction"]

    expected = fit_and_predict(None)
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(4) as executor:
        for predictions in list(executor.map(fit_and_predict, range(8))):
            np.testing.assert_array_equal(predictions, expected)
        assert get_blas_thread_counts() == {2}


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and thread names in /proc")
@pytest.mark.parametrize(
    ("start_method", "load_time", "expected"),
    [
        ("fork", "import", 'get_context("spawn")'),
        ("forkserver", "import", 'get_context("spawn")'),
        ("spawn", "import", "3\n"),
        ("fork", "call", "3\n"),
    ],
)
def test_process_pool_returns_result_or_fork_error(
    train_test_split, tmp_path, start_method, load_time, expected
):
    model_path = tmp_path / "model.palate"
    palate.fit(train_test_split[0], "item", lists=False, out=model_path)
    script_path = tmp_path / "script.py"
    script_path.write_text(POOL_SCRIPT)
    command = [sys.executable, script_path, model_path, start_method, load_time]
    assert expected in subprocess.check_output(command, text=True, timeout=120)
