"""Read a table of tags."""

from dataclasses import replace

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.data.source import LossNote
from palate.datasets.schemas import COLUMN_ALIASES
from palate.exceptions import DataFormatError
from palate.ingest.side_table_parsing import append_notes, read_normalized_text
from palate.io.cell_parsing import read_ids
from palate.io.table import TableReader
from palate.io.timestamp_parsing import read_time_series
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import format_count


def add_tag_table(
    ratings: Interactions, reader: TableReader, known: Interactions | None = None
) -> Interactions:
    """Replace the tags of `ratings`. `known` is the training data of the model that they are for."""
    user_column, item_column, tag_column, time_column = (
        reader.preview.find_column(*COLUMN_ALIASES[role]) for role in ("user", "item", "tag", "time")
    )
    if item_column is None or tag_column is None:
        raise DataFormatError(
            f"{reader.preview.name} has no item or no tag column. Give it the header user,item,tag,time."
        )
    table = reader.read_all(filter(None, (user_column, item_column, tag_column, time_column)))
    row_count = len(table.frame)
    known_users = None if known is None else known.users
    known_items = None if known is None else known.items
    if user_column:
        user_indices = ratings.users.encode(read_ids(table, user_column, known_users))
    else:
        user_indices = np.full(row_count, UNKNOWN_INDEX, np.int32)
    item_indices = ratings.items.encode(read_ids(table, item_column, known_items))
    texts = read_normalized_text(table, tag_column)
    times = (
        read_time_series(table, time_column) if time_column else pl.Series(dtype=pl.Int64).clear(row_count)
    )
    tags = pl.DataFrame({"user": user_indices, "item": item_indices, "tag": texts, "time": times})
    tags = tags.filter(pl.col("item") != UNKNOWN_INDEX, pl.col("tag").is_not_null())
    if skipped_count := row_count - len(tags):
        message = (
            f"Skipped {format_count(skipped_count, 'tag')} with no text or no known item in {table.name}."
        )
        ratings = append_notes(ratings, LossNote(message))
    return replace(ratings, tags=tags if len(tags) else None)
