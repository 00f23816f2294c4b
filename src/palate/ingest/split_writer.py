"""Export of a train/test split, with its side information, as CSV files."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions, combine_time_columns, has_metadata
from palate.exceptions import InvalidParameterError
from palate.io.writers import BLOCK_ROWS, FrameOrBlocks, write_table
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.files import PathLike, check_output_directory, replace_together
from palate.utils.parallel import make_batch_slices

_AUTO_DISCOVERED_FILES = ("items.csv", "tags.csv")


def write_split(train: Interactions, test: Interactions, output_directory: PathLike) -> list[Path]:
    """Write `train.csv`, `test.csv` and any item metadata, user features and training tags, atomically."""
    optional_tables: dict[str, FrameOrBlocks | None] = {
        "train.csv": _iter_row_blocks(train),
        "test.csv": _iter_row_blocks(test),
        "items.csv": _build_metadata_table(train.items, train.catalogue, "item"),
        "users.csv": _build_metadata_table(train.users, train.user_features, "user"),
        "tags.csv": _build_tag_table(train),
    }
    tables = {name: table for name, table in optional_tables.items() if table is not None}
    directory = check_output_directory(output_directory, tables, train.source.files)
    for name in _AUTO_DISCOVERED_FILES:
        if name not in tables and (directory / name).exists() and (directory / "train.csv").exists():
            raise InvalidParameterError(
                "out",
                f"{directory / name} is left from other data, and would be read with the new train.csv. "
                "Remove it, or choose another output directory.",
            )
    with replace_together():
        for name, table in tables.items():
            write_table(table, directory / name)
    return [directory / name for name in tables]


def _iter_row_blocks(data: Interactions) -> Iterator[pl.DataFrame]:
    """Yield the positive rows and then the `seen_only` rows, marked so that they read back as such."""
    needs_weights = (
        data.seen_only is not None
        and data.values is None
        and data.weights is None
        and data.event_types is None
    )
    for rows in make_batch_slices(len(data), BLOCK_ROWS):
        block = data.to_frame(rows)
        yield block.with_columns(weight=1) if needs_weights else block
    if data.seen_only is None:
        return
    seen_only = data.seen_only
    nanoseconds = seen_only["nanoseconds"] if seen_only["nanoseconds"].count() else None
    seen_rows = seen_only.with_columns(
        user=data.users.external_ids.gather(seen_only["user"]),
        item=data.items.external_ids.gather(seen_only["item"]),
        rating=None,
        time=combine_time_columns(seen_only["time"], nanoseconds),
        position=pl.col("position").fill_null(0),
        session=None,
        event=pl.lit("removed"),
        weight=pl.col("weight").fill_null(0),
    )
    yield seen_rows.select(*data.to_frame(slice(0)).columns, *(["weight"] if needs_weights else []))


def _build_metadata_table(
    id_map: IdMap, metadata: pl.DataFrame | None, id_column: str
) -> pl.DataFrame | None:
    if metadata is None:
        return None
    table = pl.DataFrame([id_map.external_ids.alias(id_column), *metadata.drop(id_column, strict=False)])
    # Reading warns about rated items that a catalogue lacks, so their blank rows stay.
    return table if id_column == "item" else table.filter(has_metadata(metadata))


def _build_tag_table(ratings: Interactions) -> pl.DataFrame | None:
    if ratings.tags is None:
        return None
    user_ids = ratings.users.external_ids.gather(ratings.tags["user"].replace(UNKNOWN_INDEX, None))
    item_ids = ratings.items.external_ids.gather(ratings.tags["item"])
    return ratings.tags.with_columns(user=user_ids, item=item_ids)
