"""Convert tables of any layout to blocks in long format, with one interaction per row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from palate.ingest.column_mapping import RATING_ROLES
from palate.ingest.feedback import map_interaction_columns
from palate.ingest.inputs import OpenDataset
from palate.ingest.item_attributes import find_attribute_columns
from palate.ingest.item_metadata import find_inline_metadata_columns
from palate.ingest.matrices import unpivot_matrices
from palate.ingest.special_formats import iter_jester_blocks, iter_netflix_blocks
from palate.ingest.table_options import TableOptions
from palate.io.table import ColumnTypes, Table, TableReader
from palate.parameters import Feedback

_DTYPE_BY_ROLE: dict[str, Any] = {
    "rating": pl.Float64,
    "time": pl.Datetime,
    "position": pl.Int64,
    "weight": pl.Int64,  # Otherwise text, as `1.200` may be 1200.
}


@dataclass(frozen=True)
class InteractionBlock:
    table: Table
    column_mapping: dict[str, str]  # The column name of each role.
    metadata_columns: dict[str, str] = field(default_factory=dict)  # The same for inline item metadata.
    attribute_columns: tuple[str, ...] = ()


def iter_interaction_blocks(
    dataset: OpenDataset, options: TableOptions, feedback: Feedback | None, id_dtypes: ColumnTypes
) -> Iterator[InteractionBlock]:
    """`id_dtypes` has the Categorical type to request for each role that holds ids."""
    match dataset.schema.layout:
        case "long":
            for reader in dataset.readers:
                yield from _iter_long_blocks(reader, options, feedback, {**_DTYPE_BY_ROLE, **id_dtypes})
        case "wide":
            for table, column_mapping in unpivot_matrices(dataset.readers):
                if feedback == "implicit":  # In a matrix of counts, zero is no event.
                    table = table.filter_rows(table.frame["rating"] != 0)
                yield InteractionBlock(table, column_mapping)
        case "netflix":
            for reader in dataset.readers:
                for table in iter_netflix_blocks(reader):
                    yield InteractionBlock(table, {role: role for role in (*RATING_ROLES, "time")})
        case "jester":
            for table in iter_jester_blocks(list(dataset.readers)):
                yield InteractionBlock(table, {role: role for role in RATING_ROLES})


def _iter_long_blocks(
    reader: TableReader, options: TableOptions, feedback: Feedback | None, dtype_by_role: ColumnTypes
) -> Iterator[InteractionBlock]:
    column_mapping = map_interaction_columns(reader.preview, options, feedback)
    metadata_columns = find_inline_metadata_columns(reader.preview, column_mapping["item"])
    dtypes = {column: dtype_by_role[role] for role, column in column_mapping.items()}
    dtypes |= {column: pl.String for role, column in metadata_columns.items() if role != "item"}
    attribute_columns = tuple(find_attribute_columns(reader.preview, column_mapping))
    dtypes |= dict.fromkeys(attribute_columns, pl.String)
    for table in reader.iter_blocks(dtypes):
        yield InteractionBlock(table, column_mapping, metadata_columns, attribute_columns)
