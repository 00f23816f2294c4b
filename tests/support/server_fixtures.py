"""Fitted models and a server process, for the tests of the API and of the web page."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

import palate

HTML_INJECTION = "</script><img src=x onerror=alert(1)>"
YEARS_BY_TITLE = {
    "Harbour Lights, The (1996)": 1996,
    "Señor Winter (2004)": 2004,
    "Twin Peaks of Salt (1971)": 1971,
    "Twin Peaks of Salt (2011)": 2011,
    f"{HTML_INJECTION} (1985)": 1985,
}
LETTERBOXD_EXPORT = """Date,Name,Year,Letterboxd URI,Rating
2024-03-09,The Harbour Lights,1996,https://boxd.it/a,4.5
2024-03-10,Senor Winter,2004,https://boxd.it/b,1
2024-03-11,A Film Nobody Made,1999,https://boxd.it/c,3
"""


@cache
def get_model_with_titles():
    """Return a model whose five most rated items have the titles in `YEARS_BY_TITLE`."""
    ratings = palate.simulate(users=200, items=120, ratings=6000)
    popular_indices = (-ratings.item_counts).argsort(kind="stable")[: len(YEARS_BY_TITLE)]
    catalogue = ratings.catalogue.with_columns(
        ratings.catalogue["title"].scatter(popular_indices, list(YEARS_BY_TITLE)),
        ratings.catalogue["year"].scatter(popular_indices, pl.Series(list(YEARS_BY_TITLE.values()))),
    )
    return palate.fit(replace(ratings, catalogue=catalogue), rank=8, sweeps=20)


@cache
def get_event_model():
    """Return a model of a shop's log, whose catalogue has a title, a category, a brand and a price."""
    return palate.fit(palate.simulate_events(users=120, items=80, events=3000))


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} seconds."
        time.sleep(0.02)
    return result


class ServerProcess(NamedTuple):
    url: str
    process: subprocess.Popen
    log_path: Path


@contextmanager
def start_server(model_path, *options, env=None):
    """Run `palate serve` on a free loopback port for the duration of the block."""
    log_path = model_path.with_suffix(".log")
    command = [sys.executable, "-m", "palate", "serve", model_path, "--port", "0", *options]
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, env=env) as process,
    ):
        try:
            wait_until(lambda: "http://" in log_path.read_text("utf-8") or process.poll() is not None)
            assert process.poll() is None, log_path.read_text("utf-8")
            yield ServerProcess(re.search(r"http://\S+", log_path.read_text("utf-8"))[0], process, log_path)
        finally:
            process.terminate()
