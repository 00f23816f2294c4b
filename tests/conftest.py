import subprocess
import sys
from functools import cache
from typing import NamedTuple

import pytest
from hypothesis import settings

import palate

pytest_plugins = ["browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def train_test_split():
    """Simulated training and test ratings, with times and a catalogue."""
    return palate.split(palate.simulate(users=200, items=120, ratings=8000), test=0.2)


@pytest.fixture(scope="session")
def get_fitted_model(train_test_split):
    """The model of a given name, fitted once to the training part."""
    return cache(lambda name: palate.fit(train_test_split[0], name, rank=8, sweeps=40))


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run the command in this process, in a temporary directory."""
    from palate.cli.app import run_command

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["palate", *map(str, arguments)])
        monkeypatch.setenv("POLARS_MAX_THREADS", "2")
        capfd.readouterr()
        return CommandResult(run_command(), *capfd.readouterr())

    return run


@pytest.fixture
def spawn(tmp_path):
    """Start the command as a process of its own, in a temporary directory."""
    processes = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path} | options
        processes.append(subprocess.Popen([sys.executable, "-m", "palate", *map(str, arguments)], **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
