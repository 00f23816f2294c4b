"""Read item metadata from an item table, or from columns of the ratings table."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions
from palate.data.side_tables import overlay_tables
from palate.data.source import LossNote
from palate.datasets.schemas import COLUMN_ALIASES, GENRE_FLAG_PREFIX, ITEM_ALIASES, TITLE_ALIASES
from palate.exceptions import DataFormatError
from palate.ingest.item_attributes import (
    METADATA_FIELDS,
    align_attribute_names,
    find_catalog_attribute_columns,
    order_catalog_columns,
    parse_attribute,
)
from palate.ingest.side_table_parsing import align_side_table, append_notes, read_normalized_text
from palate.io.cell_parsing import (
    align_ids,
    get_text_column,
    get_year_text,
    parse_imdb_or_tmdb_ids,
    parse_numbers,
    read_ids,
)
from palate.io.csv_sniffer import normalize_header
from palate.io.table import Table, TableReader
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import truncate_repr

_MISSING_GENRE_LABELS = ("", "(no genres listed)", "unknown")
_TITLE_YEAR_PATTERN = r"\((1[0-9]{3}|2[01][0-9]{2})(?:[-–][0-9 ]*)?\)(?:\s*\(V\))?$"
_ID_HEADER_PATTERN = r"(?:^|[\W_])(?i:id|key|code|no|number)$|[a-z](?:Id|ID)$"


def add_item_table(
    ratings: Interactions, reader: TableReader, known: Interactions | None = None
) -> Interactions:
    """Add an item table. `known` is the training data of the model that `ratings` are for."""
    preview = reader.preview
    if preview.has_header:
        columns = {"item": preview.find_column(*ITEM_ALIASES[:-2], "id", *COLUMN_ALIASES["item"])}
        columns |= {field: preview.find_column(*COLUMN_ALIASES[field]) for field in METADATA_FIELDS}
        columns["year"] = columns["year"] or _find_year_column(preview)
        if known is not None and known.catalogue is not None and "genres" not in known.catalogue:
            known_names = map(normalize_header, known.catalogue.columns)
            if normalize_header(columns["genres"] or "genres") in known_names:
                columns["genres"] = None  # It updates the model's attribute of that name.
        item_ids = ratings.items if known is None else known.items.extend(ratings.items.external_ids)
        columns["item"] = _select_item_column(reader, columns, item_ids)
    else:
        columns = dict(zip(("item", "title", "genres", "year"), preview.frame.columns, strict=False))
    if columns["item"] is None:
        raise DataFormatError(
            f"{preview.name} has no item column. Give it the header item,title,genres,year."
        )
    genre_flags = [column for column in preview.frame.columns if column.startswith(GENRE_FLAG_PREFIX)]
    column_mapping = {role: column for role, column in columns.items() if column}
    # A category serves as the genres, and also keeps its own name.
    used_columns = [column for column in column_mapping.values() if normalize_header(column) != "category"]
    attribute_columns = find_catalog_attribute_columns(preview, [*used_columns, *genre_flags])
    table = reader.read_all(dict.fromkeys([*column_mapping.values(), *genre_flags, *attribute_columns]))
    return _add_item_metadata(ratings, table, column_mapping, genre_flags, known, attribute_columns)


def add_imdb_ids(ratings: Interactions) -> Interactions:
    """Copy the item ids to the `imdb` column, for a data set whose item ids are IMDb ids."""
    if ratings.catalogue is None:
        return ratings
    return replace(
        ratings,
        catalogue=ratings.catalogue.with_columns(imdb=parse_imdb_or_tmdb_ids(ratings.items.external_ids)),
    )


def find_inline_metadata_columns(preview: Table, item_column: str) -> dict[str, str]:
    """Return the column of each metadata field, if the ratings were joined to their item table."""
    aliases_by_field = {
        "title": COLUMN_ALIASES["title"][:5],
        "genres": COLUMN_ALIASES["genres"][:2],
        "year": COLUMN_ALIASES["year"],
    }
    candidates = {field: preview.find_column(*aliases) for field, aliases in aliases_by_field.items()}
    if preview.find_column("text", "reviewtext", "review"):  # The title is then that of the review.
        del candidates["title"]
    columns = {
        field: column
        for field, column in candidates.items()
        if column and (column == item_column or _is_constant_per_item(preview, item_column, column))
    }
    return {"item": item_column, **columns} if "title" in columns or "genres" in columns else {}


def add_inline_metadata(
    ratings: Interactions, preview: Table, metadata: pl.DataFrame, known: Interactions | None
) -> Interactions:
    """Add `metadata`, whose columns are named by field and were read from the table of `preview`."""
    table = replace(preview, frame=metadata, line_numbers=range(0), notes=())
    item_ids = read_ids(table, "item")
    first_rows = metadata.filter(item_ids.is_first_distinct() & item_ids.is_not_null())
    column_mapping = {name: name for name in metadata.columns}
    return _add_item_metadata(ratings, replace(table, frame=first_rows), column_mapping, known=known)


def _is_constant_per_item(preview: Table, item_column: str, column: str) -> bool:
    """Return whether most later rows of an item repeat the value of `column` in its first row."""
    if pl.Object in (preview.frame[item_column].dtype, preview.frame[column].dtype):
        return True
    pairs = preview.frame[item_column, column].drop_nulls()
    return 2 * pairs.n_unique() <= len(pairs) + pairs[item_column].n_unique()


def _find_year_column(preview: Table) -> str | None:
    columns = [
        name for name in preview.frame.columns if re.search(r"(?:^|[\W_])(?i:year)(?:$|[\W_])|Year", name)
    ]
    return columns[0] if len(columns) == 1 else None


def _select_item_column(reader: TableReader, columns: dict[str, str | None], item_ids: IdMap) -> str | None:
    """Return `columns["item"]`, unless another column that could hold ids matches far more of `item_ids`."""
    preview = reader.preview
    default_column = columns["item"]
    is_title = default_column is not None and normalize_header(default_column) in TITLE_ALIASES
    candidates = [name for name in preview.frame.columns if re.search(_ID_HEADER_PATTERN, name)]
    if not candidates and (default_column is None or is_title):
        candidates = preview.frame.columns[:1]
    candidates = [name for name in candidates if name not in columns.values()]
    if not candidates and not is_title:
        return default_column
    table = reader.read_all(filter(None, [default_column, *candidates]))
    match_counts = {}
    for column in table.frame:
        if not column.dtype.is_nested():
            external_ids = align_ids(get_text_column(table, column.name), item_ids)
            match_counts[column.name] = len(np.setdiff1d(item_ids.encode(external_ids), [UNKNOWN_INDEX]))
    named_count = match_counts.pop(default_column, 0) if default_column else 0
    best_count = max(match_counts.values(), default=0)
    best_columns = [name for name, count in match_counts.items() if count == best_count]
    if best_count > 2 * named_count and len(best_columns) == 1:
        return best_columns[0]
    if is_title and not named_count and (best_count or item_ids.external_ids.dtype.is_integer()):
        return None
    return default_column


def _add_item_metadata(
    ratings: Interactions,
    table: Table,
    columns: dict[str, str],
    genre_flags: Sequence[str] = (),
    known: Interactions | None = None,
    attribute_columns: Sequence[str] = (),
) -> Interactions:
    """Add `table` to the catalogue. Existing values take precedence, and then the first row of an item."""
    known_items = None if known is None else known.items
    external_ids = read_ids(table, columns["item"], known_items)
    if known is None and ratings.items.external_ids.dtype.is_integer():
        external_ids = align_ids(external_ids, ratings.items)
    metadata = parse_metadata(table, columns, genre_flags)
    # A row with no item, such as one of units, is skipped and must not decide the type of a column.
    attributes = [
        parse_attribute(
            replace(table, frame=table.frame[name].set(external_ids.is_null(), None).to_frame()), name
        )
        for name in attribute_columns
    ]
    attribute_table = pl.DataFrame(attributes)  # A blank column stays, as an update may fill it.
    metadata = pl.DataFrame([*metadata, *align_attribute_names(attribute_table, known)])
    if not any(column.count() for column in metadata):
        return ratings
    items, metadata, notes = align_side_table(
        ratings.items, external_ids, metadata, table.name, "item", known_items
    )
    if known is None:
        notes += _describe_unlisted_items(ratings, external_ids, table.name)
    catalogue = overlay_tables(metadata, ratings.catalogue, len(items))
    catalogue = None if catalogue is None else order_catalog_columns(catalogue)
    return append_notes(replace(ratings, items=items, catalogue=catalogue), *table.notes, *notes)


def _describe_unlisted_items(ratings: Interactions, external_ids: pl.Series, table_name: str) -> list[str]:
    """Return a note if `external_ids` has some rated items but not all. `align_side_table` reports none."""
    rated_indices = np.flatnonzero(ratings.item_counts)
    missing_indices = np.setdiff1d(rated_indices, ratings.items.encode(external_ids))
    if len(missing_indices) in (0, len(rated_indices)):
        return []
    example = truncate_repr(ratings.items.external_ids[int(missing_indices[0])])
    description = "rated items" if ratings.feedback == "explicit" else "items with events"
    counts = f"{len(missing_indices):,} of {len(rated_indices):,} {description}"
    return [LossNote(f"{table_name} lacks {counts}, such as {example}.")]


def parse_metadata(table: Table, columns: dict[str, str], genre_flags: Sequence[str] = ()) -> pl.DataFrame:
    """Return the METADATA_FIELDS that have any value. `columns` has the column of each field."""
    metadata = {}
    if "title" in columns:
        metadata["title"] = read_normalized_text(table, columns["title"])
    if "genres" in columns or genre_flags:
        metadata["genres"] = _parse_genres(table, columns.get("genres"), genre_flags)
    years = [metadata["title"].str.extract(_TITLE_YEAR_PATTERN)] if "title" in metadata else []
    if "year" in columns:
        # Precedence: a year column, then the year in the title, then a release date.
        cells = get_year_text(table, columns["year"])
        column_years = cells.str.extract(r"\b(1[0-9]{3}|2[01][0-9]{2})\b")
        years.insert(0 if "year" in normalize_header(columns["year"]) else 1, column_years)
    if years:
        metadata["year"] = years[0].fill_null(years[-1]).cast(pl.Int32)
    for site in ("imdb", "tmdb", "goodreads"):
        if site in columns:
            metadata[site] = parse_imdb_or_tmdb_ids(get_text_column(table, columns[site]))
    for name in ("isbn", "author"):
        column = columns.get(name)
        if column and column != columns["item"] and not table.frame[column].dtype.is_nested():
            metadata[name] = read_normalized_text(table, column)
    return pl.DataFrame({name: values for name, values in metadata.items() if values.count()})


def _parse_genres(table: Table, column: str | None, genre_flags: Sequence[str]) -> pl.Series:
    if column is None:
        flagged_genres = [
            pl.when(pl.col(flag) == 1).then(pl.lit(flag.removeprefix(GENRE_FLAG_PREFIX)))
            for flag in genre_flags
        ]
        numbers = pl.DataFrame([parse_numbers(get_text_column(table, flag)) for flag in genre_flags])
        genre_lists = numbers.select(pl.concat_list(flagged_genres)).to_series()
    elif table.frame[column].dtype == pl.List(pl.String):
        genre_lists = table.frame[column]
    else:
        text = read_normalized_text(table, column).str.replace(r"^\[(.*)\]$", "$1")
        delimiters = ["|", ",", ";"]
        if column.lower().endswith("seq"):  # RecBole's `token_seq` type.
            delimiters.append(" ")
        used_delimiters = (
            delimiter for delimiter in delimiters if text.str.contains(delimiter, literal=True).any()
        )
        genre_lists = text.str.split(next(used_delimiters, "|"))
    genre = pl.element().str.strip_chars(" '\"")
    genre_lists = genre_lists.list.eval(genre.filter(~genre.is_in(_MISSING_GENRE_LABELS))).list.unique(
        maintain_order=True
    )
    return (
        genre_lists.to_frame("genres").select(pl.when(pl.first().list.len() > 0).then(pl.first())).to_series()
    )
