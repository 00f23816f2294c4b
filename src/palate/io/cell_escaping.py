"""Apostrophe escaping of CSV cells that a spreadsheet would evaluate, or that the reader would normalize."""

import polars as pl

MISSING_VALUE_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat", "\\n", "-", "?")

# Integers as pandas, R, readr and spreadsheets write them: 7.0, 1e+05, 3e3 and 1,994.
FORMATTED_INTEGER_PATTERN = (
    r"(?:-?(?:0|[1-9][0-9]*)\.0+|[1-9](?:\.[0-9]+)?[eE]\+[0-9]{2}|[1-9][0-9]*e[3-9]"
    r"|[1-9][0-9]{0,2}(?:[,\u00a0\u202f][0-9]{3})+)"
)

_FORMULA = r"^'*(?:\s*[=+\-@＝＋－＠]|[\t\r])"
_NEGATIVE_NUMBER = r"^-[0-9]+(?:\.[0-9]+)?$"
_MISSING_VALUE = "|".join(map(pl.escape_regex, MISSING_VALUE_MARKERS[1:]))
_ALTERED_BY_READER = rf"^'*(?:\s|{FORMATTED_INTEGER_PATTERN}$|(?i:{_MISSING_VALUE})$)|\s'*$"


def escape_formula(text: pl.Series, is_id: bool) -> pl.Series:
    """Prefix unsafe cells with an apostrophe. An id with trailing whitespace also gets one as a suffix."""
    indices = _needs_escaping(text, is_id).arg_true()
    escaped = "'" + text.gather(indices)
    if is_id:
        escaped = escaped.str.replace(r"(\s'*)$", "$1'")
    return _replace_at(text, indices, escaped)


def unescape_formula(text: pl.Series, is_id: bool) -> pl.Series:
    """Invert `escape_formula` exactly."""
    indices = text.str.starts_with("'").arg_true()
    indices = indices.filter(_needs_escaping(text.gather(indices).str.slice(1), is_id))
    unescaped = text.gather(indices).str.slice(1)
    if is_id:
        unescaped = unescaped.str.replace(r"(\s'*)'$", "$1")
    return _replace_at(text, indices, unescaped)


def is_missing(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().is_in(MISSING_VALUE_MARKERS).fill_null(True)


def _needs_escaping(text: pl.Series, is_id: bool) -> pl.Series:
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NEGATIVE_NUMBER)
    return is_formula | text.str.contains(_ALTERED_BY_READER) if is_id else is_formula


def _replace_at(text: pl.Series, indices: pl.Series, values: pl.Series) -> pl.Series:
    return text.clone().scatter(indices, values) if len(indices) else text
