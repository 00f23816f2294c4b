"""Item metadata in the rows themselves must reach training only from training rows."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate
from palate.data.splitting import make_folds, split_by_holdout

pytestmark = pytest.mark.filterwarnings("ignore::palate.DataWarning")
LOG_METHODS = ["random", "per-user", "time", "last"]
CASES = [
    *(("implicit", method) for method in LOG_METHODS),
    *(("explicit", method) for method in [*LOG_METHODS, "stratified", "capstone"]),
]


def make_rows(feedback):
    generator = np.random.default_rng(0)
    items = np.append(generator.integers(12, size=190), np.arange(12, 22))
    frame = pl.DataFrame({"user": generator.integers(25, size=200), "item": items})
    frame = frame.with_columns(
        time=1_600_000_000 + pl.int_range(200),
        price=pl.int_range(200) + 0.5,
        brand=pl.format("brand {}", pl.col("item") % 3),
        title=pl.format("Title {}", "item"),
        genres=pl.format("Genre {}", pl.col("item") % 4),
    )
    return frame.with_columns(rating=generator.integers(1, 6, 200)) if feedback == "explicit" else frame


def get_catalog(data):
    return data.catalogue.with_columns(item=data.items.external_ids).sort("item")


def assert_catalog_is_from_own_rows(train, frame, **options):
    training_rows = frame.filter(pl.col("time").is_in(train.to_frame()["time"].implode()))
    assert_frame_equal(get_catalog(train), get_catalog(palate.read(training_rows, **options)))


@pytest.mark.parametrize(("feedback", "method"), CASES)
def test_training_catalog_is_that_of_the_training_rows(feedback, method):
    frame = make_rows(feedback)
    train, _ = palate.split(frame, method, 0.3)
    assert_catalog_is_from_own_rows(train, frame)
    for train, _ in make_folds(palate.read(frame), 2, method):
        assert_catalog_is_from_own_rows(train, frame)


def test_holdout_rows_supply_no_attributes():
    frame = make_rows("implicit")
    train, _ = split_by_holdout(palate.read(frame), palate.read(frame.tail(50)))
    assert_catalog_is_from_own_rows(train, frame)


def test_test_rows_change_no_value_or_type_in_the_model(tmp_path):
    frame = make_rows("implicit").with_columns(pl.col("price").cast(pl.String))
    is_late = pl.col("time") > 1_600_000_100
    changed = frame.with_columns(
        pl.when(is_late).then(pl.lit("sold out")).otherwise(name).alias(name) for name in ("price", "brand")
    )
    for rows, name in ((frame, "first.palate"), (changed, "second.palate")):
        rows.write_csv(tmp_path / "log.csv")
        train, _ = palate.split(tmp_path / "log.csv", "time", cutoff=1_600_000_100)
        palate.fit(train, "popular", out=tmp_path / name)
    first, second = (palate.load(tmp_path / name).ratings for name in ("first.palate", "second.palate"))
    assert first.catalogue["price"].max() == 100.5
    assert_frame_equal(first.catalogue, second.catalogue)


@pytest.mark.parametrize("is_named", [False, True])
def test_item_table_stays_whole(tmp_path, is_named):
    frame = make_rows("implicit")
    frame.write_csv(tmp_path / "log.csv")
    items = pl.DataFrame({"item": [0, 21, 99], "title": ["A", "B", "C"], "price": [1000.0, None, 7.0]})
    items.write_csv(tmp_path / "items.csv")
    train, _ = palate.split(tmp_path / "log.csv", "time", items=items if is_named else None)
    catalog = get_catalog(train).filter(pl.col("item").is_in([0, 20, 21, 99]))
    first_title = "A" if is_named else "Title 0"
    assert catalog["item", "title", "price"].rows() == [(0, first_title, 1000), (21, "B", None), (99, "C", 7)]


def test_update_after_split_brings_the_later_prices():
    frame = make_rows("implicit")
    train, test = palate.split(frame, "time", 0.3)
    updated = palate.fit(train, "popular").update(test)
    assert_frame_equal(get_catalog(updated.ratings), get_catalog(palate.read(frame)))
