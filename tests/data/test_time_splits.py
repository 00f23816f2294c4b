"""A time split partitions the rows first, and deduplicates pairs afterwards."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import palate
from palate.data.splitting import make_folds

START = 1_700_000_000


def make_event_log(row_count=400):
    generator = np.random.default_rng(0)
    bounds = {"user": 20, "item": 20, "rating": 5, "time": 40}
    events = pl.DataFrame({name: generator.integers(0, bound, row_count) for name, bound in bounds.items()})
    return events.with_columns(pl.col("time") + START)


@pytest.mark.parametrize("use_folds", [False, True])
def test_time_split_trains_on_events_up_to_cutoff(use_folds):
    events = make_event_log()
    ratings = palate.read(events)
    for train, test in make_folds(ratings, 3, "time") if use_folds else [palate.split(ratings, "time", 0.3)]:
        past = events.filter(pl.col("time") <= train.timestamps.max())
        assert train.to_frame().equals(palate.read(past).to_frame())
        period = events.filter(pl.col("time") <= test.timestamps.max())
        new_pairs = period.join(past, on=["user", "item"], how="anti", maintain_order="left")
        assert test.to_frame().equals(palate.read(new_pairs).to_frame())


def test_time_split_keeps_earlier_rating_scale_and_tag():
    rows = [
        ("a", "x", 2, START),
        ("a", "x", 1, START + 1),
        ("a", "x", 5, START + 2),
        ("b", "x", 4, START + 3),
    ]
    tags = pl.DataFrame({"user": np.int32([0]), "item": np.int32([0]), "tag": "early", "time": START})
    train, test = palate.split(replace(palate.read(rows), tags=tags), "time", 0.5)
    assert train.to_frame().rows() == [rows[1]] and test.to_frame().rows() == [rows[3]]
    assert train.scale.high == 1 and train.tags.equals(tags)


def test_time_split_does_not_restore_pairs_removed_by_earlier_split():
    train, test = palate.split(make_event_log(), test=0.5)
    for part in palate.split(train, "time", 0.3):
        assert part.to_frame().join(test.to_frame(), on=["user", "item"]).is_empty()


@pytest.mark.parametrize("method", ["time", "last"])
def test_item_described_only_by_test_rows_is_not_in_training(method):
    log = pl.DataFrame(
        {
            "user": [1, 2, 1, 2, 1],
            "item": ["a", "b", "b", "a", "c"],
            "time": [f"2024-01-0{day}" for day in range(1, 6)],
            "brand": ["x", "y", "y", "x", "x"],
        }
    )
    train, _ = palate.split(log, method, test=0.2)
    assert sorted(train.items.external_ids) == ["a", "b"]

    catalogue = pl.DataFrame({"item": ["a", "b", "c"], "title": ["A", "B", "C"]})
    train, _ = palate.split(palate.read(log, items=catalogue), method, test=0.2)
    assert sorted(train.items.external_ids) == ["a", "b", "c"]
