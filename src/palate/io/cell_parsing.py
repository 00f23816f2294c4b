"""Parsing of table cells as numbers and as ids."""

import numpy as np
import polars as pl

from palate.data.id_map import IdMap, cast_ids_to_string, normalize_ids, try_cast_ids_to_integer
from palate.exceptions import DataFormatError
from palate.io.cell_escaping import FORMATTED_INTEGER_PATTERN, is_missing, unescape_formula
from palate.io.table import Table, find_first_true
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.formatting import truncate_repr
from palate.utils.options import format_option

_INTEGER = r"^-?[0-9]+$"
_DOT_GROUPED_INTEGER = r"^[1-9][0-9]{0,2}(?:\.[0-9]{3})+$"
_ROUNDED_NUMBER = r"^[1-9]\.[0-9]+E\+(?:1[1-9]|[2-9][0-9])$"  # as a spreadsheet shows a long number


def get_text_column(table: Table, column: str) -> pl.Series:
    """Return `column` as trimmed strings."""
    values = table.frame[column]
    if values.dtype.is_nested():
        raise DataFormatError(
            f"{table.name}: the column {column!r} holds lists. Give it one value on each row."
        )
    return normalize_ids(values).cast(pl.String).str.strip_chars()


def get_year_text(table: Table, column: str) -> pl.Series:
    """Return `column` as text, with 1994 for the `1,994` or `1.994E+03` of a spreadsheet's number formats."""
    return get_text_column(table, column).str.replace(r"^([12])[,.\s]([0-9]{3})(?:[eE]\+0?3)?$", "$1$2")


def parse_numbers(text: pl.Series) -> pl.Series:
    """Return float64 values, with null for a non-numeric cell. A comma is a decimal separator."""
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    return text.str.normalize("NFKC").str.replace_many([",", "−"], [".", "-"]).cast(pl.Float64, strict=False)


def remove_digit_grouping(text: pl.Series, *, is_quantity: bool) -> pl.Series:
    """Remove the thousands separators of numbers, where the column shows that they are not decimal marks.

    With `is_quantity`, so does `1,200` beside `7`: a number format gives decimals to all cells, or else drops
    trailing zeros.
    """

    def has_match(pattern: str) -> bool:
        return bool(text.str.contains(pattern).any())

    def has_decimals(mark: str) -> bool:
        return has_match(
            rf"{mark}(?:[0-9]{{1,2}}|[0-9]{{4,}})$|^-?(?:0|[0-9]{{4,}})?{mark}|[^0-9-][0-9]{{3}}{mark}[0-9]+$"
        )

    for mark, other_mark in ((r"[\s'’]", None), (",", r"\."), (r"\.", ",")):
        is_grouped = text.str.contains(rf"^-?[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+(?:[.,][0-9]+)?$")
        if not is_grouped.any():
            continue
        if other_mark is None or has_match(rf"{mark}[0-9]{{3}}[.,]"):
            is_separator = True
        else:
            has_padded_group = is_quantity and has_match(rf"{mark}[0-9]{{2}}0$") and has_match(_INTEGER)
            is_separator = not has_decimals(mark) and (has_decimals(other_mark) or has_padded_group)
        if is_separator:
            text = text.str.replace_all(mark, "").zip_with(is_grouped.fill_null(False), text)
    return text


def has_ambiguous_commas(text: pl.Series) -> bool:
    """Return whether `text` has commas, all of which may mark thousands as well as decimals."""
    cells = text.filter(text.str.contains(",", literal=True))
    return len(cells) > 0 and bool(cells.str.contains(r"^-?[1-9][0-9]{0,2},[0-9]{3}$").all())


def read_numbers(table: Table, column: str, value_name: str = "rating", *, is_mapped: bool = False) -> Array:
    """Return finite float64 values, with NaN for missing cells.

    Args:
        value_name: What errors call a cell.
        is_mapped: Whether the `columns` option can select another column, which errors then suggest.
    """
    values = table.frame[column]
    is_castable = values.dtype.is_numeric() or values.dtype in (pl.Boolean, pl.String)
    numbers = values.cast(pl.Float64, strict=False) if is_castable else None
    if numbers is None or numbers.null_count() > values.null_count():
        values = get_text_column(table, column)
        digits = remove_digit_grouping(values, is_quantity=False)
        numbers = parse_numbers(digits)
        _check_ambiguous_commas(table, digits, numbers, max_small_value=0 if value_name == "weight" else 20)
        unparsed_rows = numbers.is_null().arg_true()
        invalid_rows = unparsed_rows.filter(~is_missing(values.gather(unparsed_rows)))
        if len(invalid_rows):
            row = invalid_rows[0]
            hint = f", or say with {format_option('columns')} which column is which" if is_mapped else ""
            raise DataFormatError(
                f"{table.format_location(row)}: the {value_name} {truncate_repr(values[row])} "
                f"is not a number. Fix it{hint}."
            )
    floats = numbers.to_numpy()
    is_infinite = np.isinf(floats)
    if is_infinite.any():
        row = int(is_infinite.argmax())
        raise DataFormatError(
            f"{table.format_location(row)}: the {value_name} {truncate_repr(values[row])} "
            "is not finite. Fix it."
        )
    return floats


def _check_ambiguous_commas(
    table: Table, text: pl.Series, numbers: pl.Series, max_small_value: float
) -> None:
    """Raise if commas are ambiguous: `2,125` is a decimal among `3` and `4,5`, but unclear among `870`."""
    has_comma = text.str.contains(",", literal=True).fill_null(False)
    if has_ambiguous_commas(text) and (numbers.filter(~has_comma).abs() > max_small_value).any():
        row = has_comma.arg_true()[0]
        raise DataFormatError(
            f"{table.format_location(row)}: the comma in {truncate_repr(text[row])} "
            "may mark thousands or decimals. Write numbers with no thousands separator "
            "and with a decimal point."
        )


def read_typed_ids(table: Table, column: str) -> pl.Series:
    """Return the ids of a typed column, converted by `normalize_ids`. An empty string becomes null."""
    values = table.frame[column]
    if values.dtype.is_float():
        max_exact_integer = 2**24 if values.dtype == pl.Float32 else 2**53
        row = find_first_true(values.fill_nan(None).abs() > max_exact_integer)
        if row is not None:
            raise DataFormatError(
                f"{table.format_location(row)}: the id {values[row]!r} is a float too large to be exact. "
                f"Load the column {column!r} as integers or text."
            )
    ids = normalize_ids(values)
    return ids.replace("", None) if ids.dtype == pl.String else ids


def parse_text_ids(ids: pl.Series, name: str, known_ids: IdMap | None = None) -> pl.Series:
    """Return integer ids if the conversion is lossless, and otherwise strings. A missing id is null.

    `NA` is a missing id, and `7.0` or `1e+05` an integer, only in a column of integers. If a model's
    `known_ids` are strings, numbers and known ids keep their spelling. `name` is the file, for errors.
    """
    if ids.dtype != pl.String:
        return ids
    if known_ids is not None and known_ids.external_ids.dtype.is_integer():
        ids = ids.set(is_missing(ids), None)
    if (integer_ids := try_cast_ids_to_integer(ids)) is not None:
        return integer_ids
    ids = ids.str.strip_chars().replace("", None)
    non_integers = ids.filter(~ids.str.contains(_INTEGER)).unique(maintain_order=True)
    is_missing_marker = is_missing(non_integers)
    is_float_spelling = non_integers.str.contains(f"^{FORMATTED_INTEGER_PATTERN}$")
    if (
        len(non_integers)
        and (is_missing_marker | is_float_spelling).all()
        and (is_float_spelling.any() or ids.str.contains(_INTEGER).any())
    ):
        rounded_ids = non_integers.filter(non_integers.str.contains(_ROUNDED_NUMBER))
        if len(rounded_ids):
            raise DataFormatError(
                f"{name}: the id {rounded_ids[0]!r} has lost digits, as a spreadsheet rounds long numbers. "
                "Export the file again with its ids as text."
            )
        replacements = _compute_integer_replacements(non_integers, is_float_spelling, ids)
        if known_ids is not None and known_ids.external_ids.dtype == pl.String:
            replacements = non_integers.zip_with(
                is_float_spelling | pl.Series(known_ids.encode(non_integers) != UNKNOWN_INDEX), replacements
            )
        ids = ids.replace(non_integers, replacements)
    ids = unescape_formula(ids, is_id=True)
    integer_ids = try_cast_ids_to_integer(ids)
    return ids if integer_ids is None else integer_ids


def align_ids(ids: pl.Series, known_ids: IdMap | None) -> pl.Series:
    """Return `ids` in the type and spelling of `known_ids`, so that `1.0` finds `1` and vice versa."""
    if known_ids is None or (ids.dtype.is_integer() and known_ids.external_ids.dtype.is_integer()):
        return ids
    texts = cast_ids_to_string(ids)
    if known_ids.external_ids.dtype.is_integer():
        texts = _normalize_numbers(texts)
        if (texts.str.contains(_INTEGER) | texts.str.contains(_DOT_GROUPED_INTEGER)).all():
            texts = texts.str.replace_all(".", "", literal=True)
        integers = try_cast_ids_to_integer(texts)
        return texts if integers is None else integers
    unknown_ids = texts.filter(known_ids.encode(texts) == UNKNOWN_INDEX).drop_nulls().unique()
    if unknown_ids.is_empty():
        return texts
    normalized = _normalize_numbers(known_ids.external_ids)
    is_unambiguous = normalized.is_unique()
    indices = IdMap(normalized.filter(is_unambiguous)).encode(_normalize_numbers(unknown_ids))
    is_matched = indices != UNKNOWN_INDEX
    return texts.replace(
        unknown_ids.filter(is_matched),
        known_ids.external_ids.filter(is_unambiguous).gather(indices[is_matched]),
    )


def _normalize_numbers(texts: pl.Series) -> pl.Series:
    """Return `texts` with integers such as `7.0` and `1e+05` as plain digits."""
    is_number = texts.str.contains(f"^{FORMATTED_INTEGER_PATTERN}$") & ~texts.str.contains(_ROUNDED_NUMBER)
    numbers = texts.filter(is_number).unique()
    return texts.replace(numbers, _convert_to_digits(numbers)) if len(numbers) else texts


def _convert_to_digits(texts: pl.Series) -> pl.Series:
    digits = texts.str.replace_all(r"\.0+$|[,\s]", "")
    expanded_exponents = texts.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False).cast(pl.String)
    return digits.zip_with(digits.str.contains(_INTEGER) | expanded_exponents.is_null(), expanded_exponents)


def _compute_integer_replacements(
    non_integers: pl.Series, is_float_spelling: pl.Series, ids: pl.Series
) -> pl.Series:
    """Return the digits for each of `non_integers`, or null for a missing-value marker.

    If both `7` and `7.0` occur they are distinct ids. `1e+05` is exempt: R writes 100000 both ways.
    """
    digits = _convert_to_digits(non_integers)
    is_ambiguous = is_float_spelling & ~non_integers.str.contains("+", literal=True)
    has_collision = digits.filter(is_ambiguous).is_in(ids.implode()).any()
    has_only_exponents = (
        non_integers.str.contains(r"^[0-9]+e[0-9]$").any() and not ids.str.contains(_INTEGER).any()
    )
    replacements = non_integers if has_collision or has_only_exponents else digits
    return replacements.clone().scatter(np.flatnonzero(~is_float_spelling.to_numpy()), None)


def parse_imdb_or_tmdb_ids(ids: pl.Series) -> pl.Series:
    """Return numeric IMDb or TMDB ids from `tt0012345`, `0012345` or `12345.0`."""
    return ids.cast(pl.String).str.extract(r"^(?:tt)?([0-9]+)(?:\.0)?$").cast(pl.Int64, strict=False)


def read_ids(table: Table, column: str, known_ids: IdMap | None = None) -> pl.Series:
    """Return a column of ids, spelled as a model's `known_ids` if those are provided."""
    ids = (
        read_typed_ids(table, column)
        if table.is_typed
        else parse_text_ids(table.frame[column], table.name, known_ids)
    )
    aligned = align_ids(ids, known_ids)
    # Predictions echo the caller's ids, so keep their type unless a spelling changed.
    has_new_type_only = aligned.dtype != ids.dtype and cast_ids_to_string(aligned).equals(
        cast_ids_to_string(ids)
    )
    return ids if has_new_type_only else aligned
