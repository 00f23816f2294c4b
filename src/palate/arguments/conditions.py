"""The `where`, `boost` and `cap` keywords. Their text is parsed as data, and never run."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import polars as pl

from palate.catalog.catalog import Catalog
from palate.exceptions import InvalidParameterError
from palate.parameters import MAX_CONDITION_COUNT, ConditionOption
from palate.ranking.controls import Cap
from palate.utils.arrays import UNKNOWN_INDEX, Array, FloatArray, IndexArray
from palate.utils.formatting import truncate_repr
from palate.utils.options import format_option
from palate.utils.progress import log_info

_COMPARISON = re.compile(r"([^<>=!~]+)(<=|>=|!=|==|!~|=|<|>|~)\s*+([^<>=].*)", re.DOTALL)
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BOOLEAN_SPELLINGS = (("true", "yes", "1"), ("false", "no", "0"))
_MAX_TEXT_LENGTH = 1000
_MAX_FACTOR = 1e6
_MAX_COMBINED_FACTOR = 1e18  # Keeps a boosted score finite in float32.
_MAX_LISTED_COLUMN_COUNT = 40
_MAX_CAP = 10**9
_CACHE_SIZE = 64


type _Comparison = Callable[[pl.Series, Any], pl.Series]


class _ComparisonError(Exception):
    """A column cannot be compared with a value. The message continues "The column NAME"."""


@dataclass(frozen=True, eq=False)
class ConditionParser:
    catalog: Catalog
    _text_columns: dict[str, pl.Series] = field(default_factory=dict)  # Lowercase copies, by column name.

    def build_masks(self, where: ConditionOption | None) -> list[Array]:
        """Return a read-only mask of the items for each comparison."""
        return [self._get_mask("where", text) for text in _list_texts("where", where)]

    def build_factors(self, boost: ConditionOption | None) -> FloatArray | None:
        """Return the product of the boosts that match each item, or None without a boost."""
        texts = _list_texts("boost", boost)
        if not texts:
            return None
        factors = np.ones(len(self.catalog.ratings.items))
        for text in texts:
            comparison, _, factor_text = text.rpartition(":")
            factor = _parse_number(factor_text)
            if not comparison or factor is None or not 1 / _MAX_FACTOR <= factor <= _MAX_FACTOR:
                raise _make_error(
                    "boost",
                    text,
                    f"End it with a colon and a factor from {1 / _MAX_FACTOR:f} to {_MAX_FACTOR:.0f}, "
                    "as in brand=acme:1.5.",
                )
            factors *= np.where(self._get_mask("boost", comparison), factor, 1)
        return factors.clip(1 / _MAX_COMBINED_FACTOR, _MAX_COMBINED_FACTOR).astype(np.float32)

    def build_caps(self, cap: ConditionOption | None) -> list[Cap]:
        caps = []
        for text in _list_texts("cap", cap):
            column_text, _, limit_text = text.rpartition(":")
            limit = _parse_number(limit_text)
            if not column_text or limit is None or not limit.is_integer() or not 1 <= limit <= _MAX_CAP:
                raise _make_error("cap", text, "Give a column, a colon and a count from 1, as in brand:2.")
            name = self._find_column_name("cap", text, column_text)
            if self._columns[name].dtype == pl.List:
                raise _make_error("cap", text, f"An item has several {name}. Name a column with one value.")
            caps.append(Cap(self._get_value_indices(name), int(limit)))
        return caps

    def _get_mask(self, option: str, text: str) -> Array:
        mask = self._get_cached_mask(option, text)
        if not mask.any():  # Often a misspelled value.
            log_info(f"{format_option(option)}: no item matches {truncate_repr(text)}.")
        return mask

    @cached_property
    def _get_cached_mask(self) -> Callable[[str, str], Array]:
        return lru_cache(_CACHE_SIZE)(self._build_mask)

    @cached_property
    def _get_value_indices(self) -> Callable[[str], IndexArray]:
        return lru_cache(_CACHE_SIZE)(self._encode_values)

    @cached_property
    def _columns(self) -> dict[str, pl.Series]:
        data = self.catalog.ratings
        attributes = [] if data.catalogue is None else data.catalogue.get_columns()
        return {"item": data.items.external_ids} | {column.name: column for column in attributes}

    def _build_mask(self, option: str, text: str) -> Array:
        parts = _COMPARISON.fullmatch(text.strip())
        if parts is None:
            raise _make_error(
                option,
                text,
                "Write one comparison, such as price<20 or brand=acme, with =, !=, <, <=, >, >=, ~ or !~. "
                + self._describe_columns(),
            )
        column_text, symbol, value_text = parts.groups()
        name = self._find_column_name(option, text, column_text)
        try:
            matches = [
                self._compare(name, symbol, value) for value in self._list_values(name, symbol, value_text)
            ]
        except _ComparisonError as error:
            raise _make_error(option, text, f"The column {name!r} {error}") from None
        mask: Array = reduce(operator.or_, [match.fill_null(False).to_numpy() for match in matches])
        mask = ~mask if symbol.startswith("!") else mask
        mask.flags.writeable = False
        return mask

    def _list_values(self, name: str, symbol: str, text: str) -> list[str]:
        """Split `text` at `|`, unless it is quoted or is itself a value of the column."""
        value = _remove_quotes(text)
        is_quoted = value != text.strip() and text.strip()[0] not in value
        if symbol in _ORDERINGS or "|" not in text or is_quoted:
            return [value]
        texts = self._get_text_column(name)
        if texts.dtype == pl.String and (texts == value.lower()).any():
            return [value]
        values = [_remove_quotes(part) for part in text.split("|")]
        if not all(values):
            raise _ComparisonError("is compared with an empty alternative. Write them like acme|zenith.")
        return values

    def _compare(self, name: str, symbol: str, value: str) -> pl.Series:
        """Return which items match. A negated `symbol` is treated as its positive form."""
        column = self._columns[name]
        if column.count() == 0:  # The type of an empty column is arbitrary.
            return column.is_not_null()
        if symbol.endswith("~"):
            texts = self._get_text_column(name)
            texts = texts.list.join("\n") if texts.dtype == pl.List else texts
            return texts.str.contains(value.lower(), literal=True)
        if column.dtype.is_numeric():
            return _compare_numbers(column, _ORDERINGS.get(symbol, operator.eq), value)
        if symbol in _ORDERINGS:
            return _compare_text_order(self._get_text_column(name), _ORDERINGS[symbol], value.lower())
        return _compare_text_equality(self._get_text_column(name), column.dtype == pl.Boolean, value.lower())

    def _encode_values(self, name: str) -> IndexArray:
        ranks = self._get_text_column(name).replace("", None).rank("dense")
        return ranks.cast(pl.Int32).fill_null(UNKNOWN_INDEX).to_numpy()

    def _get_text_column(self, name: str) -> pl.Series:
        if name not in self._text_columns:
            column = self._columns[name]
            if column.dtype == pl.List:
                self._text_columns[name] = column.list.eval(pl.element().cast(pl.String).str.to_lowercase())
            else:
                self._text_columns[name] = column.cast(pl.String).str.strip_chars().str.to_lowercase()
        return self._text_columns[name]

    def _find_column_name(self, option: str, text: str, column_text: str) -> str:
        column_text = _remove_quotes(column_text)
        if column_text in self._columns:
            return column_text
        for name in self._columns:
            if normalize_name(name) == normalize_name(column_text):
                return name
        cause = f"The items have no column {truncate_repr(column_text)}."
        raise _make_error(option, text, f"{cause} {self._describe_columns()}")

    def _describe_columns(self) -> str:
        return f"The columns are {', '.join(list(self._columns)[:_MAX_LISTED_COLUMN_COUNT])}."


def _compare_numbers(column: pl.Series, compare: _Comparison, value: str) -> pl.Series:
    number = _parse_number(value)
    if number is None:
        raise _ComparisonError(
            f"holds numbers, and {truncate_repr(value)} is not one. Give one comparison each."
        )
    if column.dtype.is_float():
        return compare(column.fill_nan(None), pl.Series([number]).cast(column.dtype))
    if _INTEGER.fullmatch(value):  # A float would round a long id.
        return compare(column.cast(pl.Int128), pl.Series([int(value)], dtype=pl.Int128))
    return compare(column.cast(pl.Float64), number)


def _compare_text_equality(texts: pl.Series, is_boolean: bool, value: str) -> pl.Series:
    if texts.dtype == pl.List:
        return texts.list.contains(value)
    spellings = next((words for words in _BOOLEAN_SPELLINGS if value in words), None)
    if is_boolean and spellings is None:
        raise _ComparisonError("holds true or false.")
    if spellings is not None and (is_boolean or not value.isdecimal()):
        return texts.is_in(spellings)
    return texts == value


def _compare_text_order(texts: pl.Series, compare: _Comparison, value: str) -> pl.Series:
    """Compare the cells that hold an ISO date or a number."""
    if texts.dtype == pl.String:
        if _ISO_DATE.match(value) and texts.str.contains(f"^{_ISO_DATE.pattern}").any():
            return compare(texts.str.extract(r"^(\d{4}-.*)").str.head(len(value)), value)
        numbers = texts.cast(pl.Float64, strict=False).fill_nan(None)
        if (number := _parse_number(value)) is not None and numbers.count():
            return compare(numbers, number)
    raise _ComparisonError("holds text. Compare it with =, !=, ~ or !~.")


def _list_texts(option: str, value: Any) -> list[str]:
    if value is None:
        return []
    texts = value if isinstance(value, list | tuple) else [value]
    if len(texts) > MAX_CONDITION_COUNT:
        raise InvalidParameterError(
            option, f"{format_option(option)} has {len(texts):,} entries. The limit is {MAX_CONDITION_COUNT}."
        )
    for text in texts:
        if not isinstance(text, str) or len(text) > _MAX_TEXT_LENGTH:
            raise _make_error(option, text, f"Give text of up to {_MAX_TEXT_LENGTH:,} characters.")
    return [text.encode(errors="replace").decode() for text in texts]  # Polars rejects lone surrogates.


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _remove_quotes(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def normalize_name(name: str) -> str:
    """Return the key by which a column or a genre is found, whatever its case and separators."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _make_error(option: str, text: object, advice: str) -> InvalidParameterError:
    return InvalidParameterError(
        option, f"{format_option(option)} cannot use {truncate_repr(text)}. {advice}"
    )
