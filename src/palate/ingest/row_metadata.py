"""Item metadata in the rows of a log or of ratings, kept per row so that a split sees only its own values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions
from palate.data.pair_keys import count_indices
from palate.data.side_tables import align_rows_to_indices, overlay_tables
from palate.ingest.item_attributes import (
    METADATA_FIELDS,
    add_log_attributes,
    order_catalog_columns,
    parse_attribute,
)
from palate.ingest.item_metadata import parse_metadata
from palate.io.cell_parsing import get_text_column
from palate.io.csv_sniffer import normalize_header
from palate.io.table import Table
from palate.utils.arrays import IndexArray

_MIN_AGREEMENT = 0.5


@dataclass(frozen=True, eq=False)
class RowMetadata:
    """Implements `data.interactions.CatalogBuilder`.

    Attributes:
        records: The distinct combinations of unparsed cells of each item. `metadata_indices` refer to them.
        field_columns: Those of `title`, `genres` and `year` that `records` has.
        listed_items: The ids of the rows of `listed_catalog`, which holds what item tables supplied.
    """

    records: Table
    field_columns: tuple[str, ...]
    attribute_columns: tuple[str, ...]
    listed_items: IdMap | None = None
    listed_catalog: pl.DataFrame | None = None

    def build_catalog(self, rows: Interactions) -> pl.DataFrame | None:
        catalog = None
        if self.listed_items is not None and self.listed_catalog is not None:
            item_indices = rows.items.encode(self.listed_items.external_ids)
            catalog = align_rows_to_indices(self.listed_catalog, item_indices, len(rows.items))
        catalog = overlay_tables(catalog, self._select_fields(rows), len(rows.items))
        if catalog is not None:
            empty_fields = [name for name in METADATA_FIELDS if name in catalog and not catalog[name].count()]
            catalog = order_catalog_columns(catalog.drop(empty_fields))
        rows = replace(rows, catalogue=catalog if catalog is not None and catalog.width else None)
        return add_log_attributes(rows, self.select_attributes(rows), None).catalogue

    def select_attributes(self, rows: Interactions) -> pl.DataFrame | None:
        """Return one row of attributes per item of `rows`.

        A price or a stock flag is the latest. Any other attribute is the commonest value, and is left out
        if most rows of an item disagree with it.
        """
        if not self.attribute_columns:
            return None
        usage = self._summarize_records(rows)
        attributes: list[pl.Series] = []
        for column in self.attribute_columns:
            counts = (
                usage.with_columns(value=self.records.frame[column].gather(usage["record"]))
                .drop_nulls()
                .group_by("item", "value")
                .agg(pl.col("recency").max(), pl.col("count").sum())
            )
            cells = replace(self.records, frame=counts["value"].to_frame(column))
            counts = counts.with_columns(value=parse_attribute(cells, column)).drop_nulls()
            is_changeable = re.search("price|stock", normalize_header(column))
            ranked = counts.sort(["recency"] if is_changeable else ["count", "recency"], descending=True)
            best = ranked.unique("item", keep="first")
            agreeing_count = int(best["count"].sum()) - len(best)
            later_count = int(counts["count"].sum()) - len(best)
            if len(best) and (is_changeable or agreeing_count >= _MIN_AGREEMENT * later_count):
                values = best["value"].to_frame(column)
                attributes.extend(align_rows_to_indices(values, best["item"].to_numpy(), len(rows.items)))
        return pl.DataFrame(attributes) if attributes else None

    def _summarize_records(self, rows: Interactions) -> pl.DataFrame:
        """Return each record that `rows` use, with its item, its row count and the rank of its latest row."""
        record_indices = rows.metadata_indices
        assert record_indices is not None
        record_count = len(self.records.frame)
        order_keys = rows.positions if rows.timestamps is None else rows.compute_time_keys()
        is_latest = np.ones(len(rows), bool)
        latest_keys = np.full(record_count, np.iinfo(np.int64).min)
        if order_keys is not None:
            np.maximum.at(latest_keys, record_indices, order_keys)
            is_latest = order_keys == latest_keys[record_indices]
        last_rows = np.zeros(record_count, np.intp)
        np.maximum.at(last_rows, record_indices[is_latest], np.flatnonzero(is_latest))
        counts = count_indices(record_indices, record_count)
        records = np.flatnonzero(counts)
        records = records[np.lexsort((last_rows[records], latest_keys[records]))]
        usage = {"record": records, "item": rows.item_indices[last_rows[records]], "count": counts[records]}
        return pl.DataFrame(usage).with_row_index("recency")

    def _select_fields(self, rows: Interactions) -> pl.DataFrame | None:
        """Return the title, the genres and the year in the first row of each item."""
        if not self.field_columns:
            return None
        assert rows.metadata_indices is not None
        first_rows = pl.Series(rows.item_indices).arg_unique().to_numpy()
        records = replace(self.records, frame=self.records.frame[rows.metadata_indices[first_rows]])
        metadata = parse_metadata(records, {name: name for name in self.field_columns})
        return align_rows_to_indices(metadata, rows.item_indices[first_rows], len(rows.items))


def attach_row_metadata(
    data: Interactions, inline_catalog: pl.DataFrame | None, *, has_named_table: bool
) -> Interactions:
    """Record the catalogue of `data`, which is from item tables, and lay `inline_catalog` over it.

    If the caller named the item table, it replaces the titles, genres and years in the rows.
    """
    metadata = data.catalog_builder
    if not isinstance(metadata, RowMetadata):
        return data
    metadata = replace(metadata, listed_items=data.items, listed_catalog=data.catalogue)
    if has_named_table:
        return replace(data, catalog_builder=replace(metadata, field_columns=()))
    catalog = overlay_tables(data.catalogue, inline_catalog, len(data.items))
    return replace(data, catalogue=catalog, catalog_builder=metadata)


class RowMetadataCollector:
    """Stores the cells that describe items as categories, a block at a time."""

    def __init__(self) -> None:
        self._categorical = pl.Categorical(pl.Categories.random())
        self._blocks: list[pl.DataFrame] = []
        self._table: Table | None = None
        self._attribute_dtypes: dict[str, pl.DataType] = {}

    def add_block(
        self, table: Table, column_by_field: dict[str, str], attribute_columns: Iterable[str]
    ) -> None:
        # A field is stored under its own name, which no attribute has.
        cells = [
            _format_field(table, column).alias(name)
            for name, column in column_by_field.items()
            if name != "item"
        ]
        for column in attribute_columns:
            cells.append(table.frame[column].cast(pl.String))
            if cells[-1].count() or column not in self._attribute_dtypes:
                self._attribute_dtypes[column] = table.frame[column].dtype
        # A column of nulls takes no memory, and keeps the row count of a block with no such cells.
        placeholder = pl.Series("item", dtype=pl.Null).extend_constant(None, len(table.frame))
        self._blocks.append(
            pl.DataFrame([placeholder, *(column.cast(self._categorical) for column in cells)])
        )
        if cells:
            self._table = replace(table, frame=pl.DataFrame())

    def build(self, item_indices: IndexArray) -> tuple[IndexArray | None, RowMetadata | None]:
        """Return the record of each added row, and the records. Both are None if no block had such cells."""
        if self._table is None:
            return None, None
        cells = pl.concat(self._blocks, how="diagonal").drop("item")
        self._blocks.clear()
        record_indices = item_indices + 1  # Also non-negative for UNKNOWN_INDEX.
        for column in cells:
            record_indices = _refine_groups(record_indices, column.to_physical())
        row_by_record = np.zeros(record_indices.max(initial=-1) + 1, np.intp)
        row_by_record[record_indices] = np.arange(len(record_indices), dtype=np.int32)
        records = pl.DataFrame([self._restore_dtype(column.gather(row_by_record)) for column in cells])
        table = replace(self._table, frame=records, line_numbers=range(0))
        fields = tuple(name for name in records.columns if name not in self._attribute_dtypes)
        return record_indices, RowMetadata(table, fields, tuple(self._attribute_dtypes))

    def _restore_dtype(self, categories: pl.Series) -> pl.Series:
        text = categories.cast(pl.String)
        dtype = self._attribute_dtypes.get(text.name, pl.String())
        if dtype == pl.Boolean:
            return text == "true"
        return text.cast(dtype, strict=False) if dtype.is_numeric() else text


def _refine_groups(group_indices: IndexArray, categories: pl.Series) -> IndexArray:
    """Split the groups whose rows differ in `categories`, in place. Constant groups need no sort."""
    codes = categories.cast(pl.Int32).fill_null(-1).to_numpy()
    group_count = int(group_indices.max(initial=-1)) + 1
    code_by_group = np.zeros(group_count, np.int32)
    code_by_group[group_indices] = codes
    moved_rows = np.flatnonzero(code_by_group[group_indices] != codes)
    keys = (group_indices[moved_rows].astype(np.int64) << 32) + codes[moved_rows]
    group_indices[moved_rows] = pl.Series(keys).rank("dense").to_numpy() + group_count - 1
    return group_indices


def _format_field(table: Table, column: str) -> pl.Series:
    if table.frame[column].dtype == pl.List(pl.String):
        return table.frame[column].list.join("|") + "|"  # With one `|`, no comma counts as a separator.
    return get_text_column(table, column) if table.is_typed else table.frame[column]
