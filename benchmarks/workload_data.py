"""Simulated input files for `features.py`, which runs this file as a child process.

Ratings have integer ids and a film catalogue. Event logs have text ids, sessions and a shop's catalogue.
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from workloads import SAMPLE_COUNT, SAMPLES_FILE_NAME, Sample, Shape

import palate

SEED = 1
NEW_ITEM_FRACTION = 0.02
MAX_NEW_ITEM_COUNT = 1_000
CANDIDATE_COUNT = 1_000
EXPORT_ROW_COUNT = 200
PAIR_COUNT = 10_000
LIST_LENGTH = 10


def simulate_tables(shape: Shape) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the training rows, a tenth as many test rows, and the catalog."""
    test_count = shape.row_count // 10
    if not shape.is_event_log:
        test_count = min(test_count, shape.user_count * shape.item_count - shape.row_count)
    simulate = palate.simulate_events if shape.is_event_log else palate.simulate
    data = simulate(shape.user_count, shape.item_count, shape.row_count + test_count, seed=SEED)
    rows = data.to_frame()
    catalog = data.catalogue.with_columns(pl.col(pl.List(pl.String)).list.join("|"))
    catalog.insert_column(0, data.items.external_ids.alias("item"))
    if shape.is_event_log:
        rows = rows.sort("time", maintain_order=True)
        rows = rows.with_columns(user=pl.format("u{}", "user"), item=pl.format("sku-{}", "item"))
        catalog = catalog.with_columns(item=pl.format("sku-{}", "item"))
        return rows.head(shape.row_count), rows.tail(test_count), catalog
    if shape.has_hub_item:
        rows = add_hub_item(rows)
    is_test_row = pl.int_range(pl.len()).shuffle(seed=SEED) < test_count
    return rows.filter(~is_test_row), rows.filter(is_test_row), catalog


def add_hub_item(rows: pl.DataFrame) -> pl.DataFrame:
    """Make every second user rate the most rated item."""
    hub_item = rows["item"].mode().min()
    user = pl.col("user")
    item = pl.col("item")
    has_rated_hub = (item == hub_item).any().over(user)
    is_reassigned = user.is_first_distinct() & (user % 2 == 0) & ~has_rated_hub
    return rows.with_columns(item=pl.when(is_reassigned).then(hub_item).otherwise(item))


def create_new_items(catalog: pl.DataFrame) -> pl.DataFrame:
    """Return variants of some catalog rows, with unused ids."""
    count = int(np.clip(NEW_ITEM_FRACTION * len(catalog), 1, MAX_NEW_ITEM_COUNT))
    item_ids = (pl.int_range(pl.len()) + len(catalog) + 1).cast(catalog["item"].dtype)
    return catalog.sample(count, seed=SEED).with_columns(item=item_ids, title="New " + pl.col("title"))


def draw_samples(
    train: pl.DataFrame, catalog: pl.DataFrame, new_item_ids: pl.Series, is_event_log: bool
) -> list[Sample]:
    """Draw users and items in proportion to their row counts, as requests to a live system are."""
    rng = np.random.default_rng(SEED)
    export_row_count = min(EXPORT_ROW_COUNT, len(catalog) // 4)
    samples = []
    for _ in range(SAMPLE_COUNT):
        rows = train[rng.integers(len(train), size=20 * EXPORT_ROW_COUNT)]
        item_ids = rows["item"].unique(maintain_order=True)
        export = item_ids.head(export_row_count).to_frame().join(catalog, on="item", maintain_order="left")
        export = export.select(pl.col("^(title|year)$"), rating=rng.integers(1, 6, len(export)))
        candidates = catalog["item"].gather(rng.permutation(len(catalog))[:CANDIDATE_COUNT])
        sample = Sample(
            users=rows["user"].unique(maintain_order=True).head(2).to_list(),
            items=item_ids.head(5).to_list(),
            candidates=candidates.to_list(),
            new_items=new_item_ids.to_list(),
            export=export.to_dicts(),
            search_text=" ".join(export["title"][0].lower().split()[:2]),
            condition=f"price<{rng.integers(10, 40)}" if is_event_log else f"year>{rng.integers(1980, 2005)}",
            pairs=rows["user", "item"].head(1).to_dicts(),
        )
        samples.append(sample)
    return samples


def write_external_outputs(train: pl.DataFrame, test: pl.DataFrame) -> None:
    """Write what another system might: popular items for each test user, and the items' mean ratings."""
    counts = train["item"].value_counts().sort("count", "item", descending=True)
    top_items = counts.head(LIST_LENGTH).select("item").with_row_index("rank", 1)
    test.select("user").unique(maintain_order=True).join(top_items, how="cross").write_csv("lists.csv")
    if "rating" in test:
        means = train.group_by("item").agg(prediction=pl.mean("rating"))
        test["user", "item"].join(means, on="item", maintain_order="left").write_csv("predictions.csv")


def write_inputs(shape: Shape) -> None:
    """Write every input file to the working directory. The samples come last, and mark it as complete."""
    train, test, catalog = simulate_tables(shape)
    train.write_csv("train.csv")
    test.write_csv("test.csv")
    batch_row_count = max(len(test) // 10, 1)
    batch = test.head(batch_row_count) if shape.is_event_log else test.sample(batch_row_count, seed=SEED)
    batch.write_csv("batch.csv")
    test["user", "item"].head(PAIR_COUNT).write_csv("pairs.csv")
    write_external_outputs(train, test)

    new_items = create_new_items(catalog)
    extended_catalog = pl.concat([catalog, new_items])
    extended_catalog.write_csv("items.csv")
    create_new_items(extended_catalog).write_csv("added_items.csv")

    samples = draw_samples(train, catalog, new_items["item"], shape.is_event_log)
    Path("forget.txt").write_text("".join(f"{user}\n" for user in samples[0].users), encoding="utf-8")
    Path(SAMPLES_FILE_NAME).write_text(json.dumps(samples), encoding="utf-8")


if __name__ == "__main__":
    write_inputs(Shape(*json.loads(sys.argv[1])))
