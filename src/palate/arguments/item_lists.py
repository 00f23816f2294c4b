"""The items of `candidates`, `only`, `exclude` and `seen`: ids, titles, or a site's export."""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from palate.arguments.limits import MAX_VALUE_COUNT, check_length, collect_values
from palate.catalog.catalog import Catalog
from palate.catalog.export_tables import Export, build_rows
from palate.catalog.user_exports import is_export, read_export
from palate.datasets.schemas import COLUMN_ALIASES, TITLE_ALIASES, YEAR_ALIASES
from palate.exceptions import InvalidParameterError, attribute_errors_to
from palate.ingest.id_lists import is_table, read_id_list, read_id_table
from palate.io.cell_parsing import get_text_column
from palate.ranking.filters import NO_ITEMS
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.options import format_option
from palate.utils.progress import warn

_ID_HEADERS = (*(name for name in COLUMN_ALIASES["item"] if name not in TITLE_ALIASES), "id", "ids")
_WATCHLIST_OPTIONS = ("only", "candidates")  # These take an export's watchlist, if it has one.


class ItemList(NamedTuple):
    item_indices: IndexArray  # One for each row, or UNKNOWN_INDEX.
    labels: pl.Series  # Each row's id or title, as text.
    ambiguous_items: IndexArray = NO_ITEMS  # Items that the unknown rows may refer to.
    users: pl.Series | None = None  # Only for `seen`.
    has_titles: bool = False  # Whether `labels` are titles, and not ids.


def read_item_list(
    catalog: Catalog, source: Any, option: str, encoding: str | None, limit: int = MAX_VALUE_COUNT
) -> ItemList:
    """The elements of a list are never opened as paths, since they may come from an HTTP request."""
    with attribute_errors_to(option):
        if option == "exclude" and isinstance(source, str):  # An id or title. A file is named by a `Path`.
            is_id = catalog.ratings.items.get_index(source) != UNKNOWN_INDEX
            source = [source] if is_id or not is_export(source) else source
        export = _read_titled_rows(catalog, source, option, encoding)
        if export is not None:
            check_length(option, export.rows, limit)
            return _identify_export(catalog, export, option)
        if not is_table(source):
            source = collect_values(option, source, limit)
        rows = read_id_list(
            source, catalog.ratings, option, "item", allow_pairs=option == "seen", encoding=encoding
        )
        check_length(option, rows, limit)
        return _identify_labels(catalog, rows["item"])._replace(users=rows.get_column("user", default=None))


def _read_titled_rows(catalog: Catalog, source: Any, option: str, encoding: str | None) -> Export | None:
    """Return a site's export, or a table with titles and no ids. Return None for any other `source`."""
    if is_export(source):
        export = read_export(source)
        if export.rows.is_empty() or (option in _WATCHLIST_OPTIONS and not export.watchlist.is_empty()):
            return replace(export, rows=export.watchlist)
        return export
    # A pipe can be read only once.
    is_file = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file()
    if option == "seen" or catalog.get_column("title") is None or not (is_file or hasattr(source, "columns")):
        return None
    table = read_id_table(source, {*TITLE_ALIASES, *_ID_HEADERS}, None, encoding)
    title_column = table.find_column(*TITLE_ALIASES) if table.has_header else None
    if title_column is None or table.find_column(*_ID_HEADERS):
        return None
    values = {"title": get_text_column(table, title_column)}
    if year_column := table.find_column(*YEAR_ALIASES):
        values["year"] = get_text_column(table, year_column).str.extract(r"\b([12][0-9]{3})\b")
    return Export(build_rows(values, table.frame.height).drop_nulls("title"), table.format_location)


def _identify_export(catalog: Catalog, export: Export, option: str) -> ItemList:
    item_indices, reason_by_row, ambiguous_items = catalog.identify(export)
    title = pl.coalesce("title", "item", pl.col("imdb").cast(pl.String), pl.col("tmdb").cast(pl.String))
    labels = export.rows.select(pl.coalesce(pl.format("{} ({})", title, "year"), title)).to_series()
    if reason_by_row:
        label = "The candidates" if option == "candidates" else format_option(option)  # Not a flag.
        source = f" of the {export.site} export" if export.site else ""
        row_count = format_count(len(item_indices), "row")
        example = truncate_repr(labels[min(reason_by_row)])
        matched_count = len(item_indices) - len(reason_by_row)
        message = f"{label}: matched {matched_count:,} of {row_count}{source}. Not matched: {example}"
        message += f" and {len(reason_by_row) - 1:,} more." if len(reason_by_row) > 1 else "."
        if option == "only" and len(reason_by_row) == len(item_indices):
            raise InvalidParameterError(option, f"{message} Use a model whose catalogue has these titles.")
        warn(message)
    return ItemList(item_indices, labels, ambiguous_items, has_titles=True)


def _identify_labels(catalog: Catalog, labels: pl.Series) -> ItemList:
    """Take each label as an id, and otherwise as a title. A whole number is only an id."""
    if labels.is_empty():
        return ItemList(NO_ITEMS, labels.cast(pl.String))
    item_indices = catalog.ratings.items.encode(labels)
    unknown_rows = np.flatnonzero(item_indices == UNKNOWN_INDEX)
    ambiguous_items: list[int] = []
    ambiguous_title = None
    find_by_title = cache(partial(catalog.find_by_title, allow_partial=False))  # Pairs repeat their items.
    for row, label in zip(unknown_rows.tolist(), labels.gather(unknown_rows), strict=True):
        matches = [] if label.isdecimal() else find_by_title(label)
        if len(matches) == 1:
            item_indices[row] = matches[0]
        elif matches:
            ambiguous_items += matches
            ambiguous_title = label
    if ambiguous_title is not None:
        warn(f"Several items are called {truncate_repr(ambiguous_title)}. Give the year or the id of one.")
    return ItemList(item_indices, labels, np.array(ambiguous_items, np.int32))
