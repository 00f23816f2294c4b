"""Item attributes such as brand and price, from the other columns of a catalogue or of the log itself."""

import re
from collections.abc import Collection
from dataclasses import replace

import polars as pl

from palate.data.id_map import try_cast_ids_to_integer
from palate.data.interactions import Interactions
from palate.data.side_tables import overlay_tables
from palate.datasets.schemas import USER_ALIASES
from palate.ingest.side_table_parsing import read_normalized_text
from palate.io.cell_escaping import is_missing
from palate.io.cell_parsing import has_ambiguous_commas, parse_numbers, remove_digit_grouping
from palate.io.csv_sniffer import normalize_header
from palate.io.table import Table

METADATA_FIELDS = ("title", "genres", "year", "imdb", "tmdb", "goodreads", "isbn", "author")
# A log also describes users and orders, so only these names count as attributes of the item. Values
# cannot decide that: an item with one buyer also has one address.
_LOG_ATTRIBUTE_PATTERN = (
    r"(?:item|product|article|unit|list|retail|main|sub)?"
    r"(?:brand|price|category|description|manufacturer|publisher|department|aisle|colou?r|material|artist|album)"
    r"(?:id|code|name|path|\d)?|(?:item|product|article)(?:name|type|group|line|size|weight)|instock"
)
_DESCRIPTION_PATTERN = r"(?:item|product|article)?(?:name|description)"
_PERSONAL_PATTERN = (
    r"email|creditcard|cardn(?:o|umber)|^(?:billing|customer|user|buyer)(?:address|country|city|phone)"
)
_ERROR_VALUE_PATTERN = r"^(?:#(?:DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)|-?(?i:inf|infinity))$"
_CURRENCY_PATTERN = r"^[$€£¥₹]\s*|\s*[$€£¥₹]$"


def find_attribute_columns(preview: Table, column_mapping: dict[str, str]) -> list[str]:
    """Return the columns of a log or of ratings whose names describe the item."""
    columns = [
        name
        for name in _find_scalar_columns(preview, column_mapping.values())
        if re.fullmatch(_LOG_ATTRIBUTE_PATTERN, normalize_header(name))
    ]
    # Beside a rating, a description is usually the review.
    return [
        name for name in columns if "rating" not in column_mapping or normalize_header(name) != "description"
    ]


def find_catalog_attribute_columns(preview: Table, used_columns: Collection[str]) -> list[str]:
    """Return the other columns of a catalogue, except for links, row indices and personal data."""

    def is_attribute(column: pl.Series) -> bool:
        name = normalize_header(column.name)
        if (
            re.fullmatch(r"\d*|unnamed\d+|index", name)
            or name in USER_ALIASES
            or re.search(_PERSONAL_PATTERN, name)
        ):
            return False
        return not (column.dtype == pl.String and column.str.contains("^https?://").any())

    return [name for name in _find_scalar_columns(preview, used_columns) if is_attribute(preview.frame[name])]


def _find_scalar_columns(preview: Table, used_columns: Collection[str]) -> list[str]:
    return [
        name
        for name, dtype in preview.frame.schema.items()
        if preview.has_header
        and name not in (*used_columns, *METADATA_FIELDS, "item")
        and not (dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Duration))
    ]


def parse_attribute(table: Table, column: str) -> pl.Series:
    """Return `column` as Int64, Float64 or Boolean if every value is one, and otherwise as text."""
    values = table.frame[column]
    if values.dtype == pl.Boolean:
        return values
    if values.dtype.is_float() or values.dtype.is_decimal():
        return (
            (values.cast(pl.String) if values.dtype == pl.Float32 else values).cast(pl.Float64).fill_nan(None)
        )
    text = read_normalized_text(table, column)
    if table.is_typed and not values.dtype.is_integer():
        return text
    cells = text.set(is_missing(text), None)
    long_integers = cells.str.replace(r"^([0-9]{16,})\.0+$", "$1")  # Too long for a float.
    if (integers := try_cast_ids_to_integer(long_integers)) is not None:
        return integers
    if cells.str.to_lowercase().is_in(["true", "false"]).all():
        return cells.str.to_lowercase() == "true"
    cells = cells.set(cells.str.contains(_ERROR_VALUE_PATTERN), None)
    digits = remove_digit_grouping(cells.str.replace_all(_CURRENCY_PATTERN, ""), is_quantity=True)
    if has_ambiguous_commas(digits):
        return text
    numbers = parse_numbers(digits)
    is_code = digits.str.contains(r"^0[0-9]|^[0-9]{16}").any()  # A float would lose digits of it.
    return numbers if numbers.is_finite().sum() == cells.count() > 0 and not is_code else text


def align_attribute_names(attributes: pl.DataFrame, known: Interactions | None) -> pl.DataFrame:
    """Spell column names as the catalogue of `known` does, so that `Price` updates `price`."""
    if known is None or known.catalogue is None:
        return attributes
    known_names = {
        normalize_header(name): name for name in known.catalogue.columns if name not in METADATA_FIELDS
    }
    for name in attributes.columns:
        known_name = known_names.get(normalize_header(name), name)
        if name not in known.catalogue and known_name not in attributes:
            attributes = attributes.rename({name: known_name})
    return attributes


def add_log_attributes(
    data: Interactions, attributes: pl.DataFrame | None, known: Interactions | None
) -> Interactions:
    """Fill the gaps of the catalogue from `attributes`, and use descriptions as titles if it has none."""
    catalogue = data.catalogue
    if attributes is not None:
        attributes = align_attribute_names(align_attribute_names(attributes, data), known)
        merged = overlay_tables(attributes, catalogue, len(data.items))
        catalogue = None if merged is None else order_catalog_columns(merged)
    if catalogue is None or "title" in catalogue:
        return data if catalogue is data.catalogue else replace(data, catalogue=catalogue)
    for column in catalogue:
        if column.dtype == pl.String and re.fullmatch(_DESCRIPTION_PATTERN, normalize_header(column.name)):
            if not _has_own_titles(known, column.name):
                catalogue = order_catalog_columns(catalogue.with_columns(title=column))
            break
    return replace(data, catalogue=catalogue)


def _has_own_titles(known: Interactions | None, description_column: str) -> bool:
    """Return whether `known` has titles that are not copies of its descriptions."""
    if known is None or known.catalogue is None or "title" not in known.catalogue:
        return False
    catalogue = known.catalogue
    return description_column not in catalogue or not catalogue["title"].equals(catalogue[description_column])


def order_catalog_columns(catalogue: pl.DataFrame) -> pl.DataFrame:
    """Put METADATA_FIELDS first, and then the attributes."""
    names = [name for name in METADATA_FIELDS if name in catalogue]
    return pl.DataFrame([catalogue[name] for name in dict.fromkeys([*names, *catalogue.columns])])
