"""Parsing of dates and times in common formats to Unix seconds and nanoseconds."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError
from palate.io.array_buffer import ArrayBuffer
from palate.io.cell_escaping import is_missing
from palate.io.cell_parsing import get_text_column, parse_numbers
from palate.io.table import Table, find_first_true
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray, TimestampArray
from palate.utils.formatting import truncate_repr
from palate.utils.options import format_option

DATE_ORDERS = ("dmy", "mdy")
_MIN_TIMESTAMP = -62_135_596_800  # the year 1
_MAX_TIMESTAMP = 253_402_300_799  # the year 9999
_MAX_UNIX_SECONDS = 10**11  # A larger number is in a smaller unit.
_SECONDS_PER_DAY = 86_400
_UNIX_EPOCH_SERIAL_DAY = 25_569  # from a spreadsheet's day 0 to 1970
_LIKELY_SERIAL_DAY_RANGE = 29_221, 54_789  # 1980 to 2050
_COMPACT_DATE_RANGE = 19_000_101, 21_001_231
_VALID_SERIAL_DAY_RANGE = 18_264, 73_051  # 1950 to 2100, once the column is known to hold serial days
MAX_DAY_NUMBER = 99_999_999
_MISSING_SENTINELS = (0, -1)
_YEAR_1000_TIMESTAMP = -30_610_224_000
_UNITS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_8601 = re.compile(r"\d{4}-\d\d-\d\d(?:([ T])\d\d:\d\d:\d\d(\.\d{3}|\.\d{6})?(Z| UTC|[-+][\d:]+)?)?")
_FRACTION_OF_SECOND = r"(?::[0-9]{2}:[0-9]{2}[.,]([0-9]+))|^[0-9]{1,11}[.,]([0-9]+)$"
_TIME_OF_DAY = (
    r"(?:t|\b)(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9])(?:[.,][0-9]+)?)?"
    r"\s*(?:(?<meridiem>[ap])\.?m\.?)?\s*(?:z|utc|gmt)?"
    r"\s*(?:(?<sign>[-+])(?<hours>[01][0-9]):?(?<minutes>[0-5][0-9])?)?"
)
_GROUPED_DIGITS = r"^[0-9]{1,3}(?:[,.\s][0-9]{3}){2,}$"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_IGNORED_WORDS = r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b"
_YEAR = "[0-9]{4}"
_DAY_OR_MONTH = "[0-9]{1,2}"
_MONTH_ABBREVIATION = "[a-z]{3}"
_UNAMBIGUOUS_PATTERN_BY_FORMAT = {
    "%Y %m %d": f"{_YEAR} {_DAY_OR_MONTH} {_DAY_OR_MONTH}",
    "%Y %b %d": f"{_YEAR} {_MONTH_ABBREVIATION} {_DAY_OR_MONTH}",
    "%d %b %Y": f"{_DAY_OR_MONTH} {_MONTH_ABBREVIATION} {_YEAR}",
    "%b %d %Y": f"{_MONTH_ABBREVIATION} {_DAY_OR_MONTH} {_YEAR}",
    "%d %b %y": f"{_DAY_OR_MONTH} {_MONTH_ABBREVIATION} [0-9]{{2}}",
    "%b %d %y": f"{_MONTH_ABBREVIATION} {_DAY_OR_MONTH} [0-9]{{2}}",
}
_AMBIGUOUS_PATTERN_BY_YEAR_FORMAT = {
    "%Y": f"{_DAY_OR_MONTH} {_DAY_OR_MONTH} {_YEAR}",
    "%y": f"{_DAY_OR_MONTH} {_DAY_OR_MONTH} [0-9]{{2}}",
}


@dataclass
class TimestampParser:
    """Parses a column block by block. The order of 03/04/2020 is resolved at the end, from all rows."""

    order: str | None = None
    _timestamps: ArrayBuffer = field(default_factory=lambda: ArrayBuffer(np.int64))
    _fraction_blocks: list[tuple[int, Array]] = field(default_factory=list)  # first row, and nanoseconds
    _has_day_numbers: bool = False
    _month_first_blocks: list[tuple[int, TimestampArray]] = field(default_factory=list)
    # The location and text of the first date that is valid only in that order.
    _evidence_by_order: dict[str, str] = field(default_factory=dict)
    _ambiguous_cell: str | None = None
    _has_dates: bool = False
    _block_origins: list[tuple[int, Table]] = field(default_factory=list)  # first row, and line numbers
    _day_candidates: list[tuple[Array, Array]] = field(default_factory=list)  # row indices, and numbers

    def add(self, table: Table, column: str) -> None:
        seconds = self._parse_block(table, column)
        first_row = len(self._timestamps)
        self._timestamps.append(seconds)
        self._block_origins.append((first_row, replace(table, frame=pl.DataFrame())))
        if table.frame[column].dtype.is_temporal() or seconds.min(initial=_MAX_TIMESTAMP) > MAX_DAY_NUMBER:
            return
        indices = np.flatnonzero((seconds <= MAX_DAY_NUMBER) & (seconds != MISSING_TIMESTAMP))
        if len(indices):
            cells = table.frame[column].gather(indices)
            if not cells.dtype.is_numeric():
                cells = parse_numbers(get_text_column(replace(table, frame=cells.to_frame()), column))
            numbers = cells.cast(pl.Float64).to_numpy()
            is_number = ~np.isnan(numbers)
            self._day_candidates.append((first_row + indices[is_number], numbers[is_number]))

    def get_timestamps(self) -> TimestampArray:
        """Return Unix seconds for all added rows, with `MISSING_TIMESTAMP` for missing cells."""
        timestamps = self._timestamps.get_array()
        if self.order is None and len(self._evidence_by_order) == 2:
            raise DataFormatError(
                f"{self._evidence_by_order['dmy']} has the day first, "
                f"but {self._evidence_by_order['mdy']} has the month first. "
                "Write all dates like 2020-04-03."
            )
        order = self.order or next(iter(self._evidence_by_order), None)
        if order is None and self._ambiguous_cell:
            raise DataFormatError(
                f"{self._ambiguous_cell} may have the day or the month first, and no other date settles it. "
                f"Say which with {format_option('columns', 'time:dmy')} "
                f"or {format_option('columns', 'time:mdy')}."
            )
        for other_order, evidence in self._evidence_by_order.items():
            if other_order != order:
                raise DataFormatError(
                    f"{evidence} is not a date in the order {order}. Check {format_option('columns')}.",
                    parameter="columns",
                )
        if order == "mdy":
            for start, block in self._month_first_blocks:
                timestamps[start : start + len(block)] = block
        if self._day_candidates:
            self._convert_day_numbers(timestamps)
        return timestamps

    def get_nanoseconds(self) -> IndexArray | None:
        """Return the fraction of each second, or None if all are zero. Call `get_timestamps` first."""
        if not self._fraction_blocks:
            return None
        nanoseconds = np.zeros(len(self._timestamps), np.int32)
        for start, block in self._fraction_blocks:
            nanoseconds[start : start + len(block)] = block
        if self._has_day_numbers:  # Their fractions are of a day, and are already in the seconds.
            for indices, _ in self._day_candidates:
                nanoseconds[indices] = 0
        return nanoseconds if nanoseconds.any() else None

    def _record_fractions(self, nanoseconds: pl.Series | None) -> None:
        if nanoseconds is not None and (nanoseconds > 0).any():
            block = nanoseconds.fill_null(0).cast(pl.Int32).to_numpy()
            self._fraction_blocks.append((len(self._timestamps), block))

    def _convert_day_numbers(self, timestamps: TimestampArray) -> None:
        """Convert serial days (45360) or compact dates (20240309) in `timestamps`, in place.

        The majority of the column decides its format, so one invalid cell cannot change the others.
        """
        indices, numbers = map(np.concatenate, zip(*self._day_candidates, strict=True))
        is_sentinel = np.isin(numbers, _MISSING_SENTINELS)
        is_present = timestamps != MISSING_TIMESTAMP
        date_count = np.count_nonzero(is_present) - np.count_nonzero(is_sentinel)
        values = pl.Series(numbers)
        serial_count = values.is_between(*_LIKELY_SERIAL_DAY_RANGE).sum()
        compact_count = values.is_between(*_COMPACT_DATE_RANGE).sum()
        if self._has_dates:
            seconds = _parse_serial_days(values).fill_null(_parse_compact_dates(values))
        elif 2 * serial_count >= date_count and serial_count > compact_count:
            seconds = _parse_serial_days(values)
        elif 2 * compact_count >= date_count and compact_count > serial_count:
            seconds = _parse_compact_dates(values)
        else:
            # Among Unix times a sentinel is missing. In a counter that starts from 0 it is a value.
            if 2 * np.count_nonzero(timestamps > MAX_DAY_NUMBER) > date_count:
                timestamps[indices[is_sentinel]] = MISSING_TIMESTAMP
            return
        self._has_day_numbers = True
        is_invalid = np.zeros_like(is_present) if self._has_dates else is_present
        is_invalid[indices] = seconds.is_null().to_numpy() & ~is_sentinel
        if is_invalid.any():
            row = int(is_invalid.argmax())
            first_row, table = next(origin for origin in reversed(self._block_origins) if origin[0] <= row)
            raise _make_invalid_time_error(table.format_location(row - first_row), timestamps[row])
        timestamps[indices] = seconds.fill_null(MISSING_TIMESTAMP).to_numpy()

    def _parse_block(self, table: Table, column: str) -> TimestampArray:
        values = table.frame[column]
        if values.dtype == pl.String and (datetimes := _parse_iso_dates(values)) is not None:
            values = datetimes
        if values.dtype in (pl.Date, pl.Datetime):
            self._has_dates = True
            seconds = self._split_datetimes(values)
        elif values.dtype == pl.Int64 and _is_within(values, _MIN_TIMESTAMP, _MAX_UNIX_SECONDS):
            return _fill_missing_times(values)
        elif values.dtype.is_integer() or values.dtype.is_float():
            values = values.fill_nan(None) if values.dtype.is_float() else values
            seconds = _convert_to_seconds(values)
            self._record_fractions(_compute_nanoseconds(values))
        else:
            values = get_text_column(table, column)
            seconds = self._parse_text(table, values)
        if not seconds.has_nulls() and _is_within(seconds, _MIN_TIMESTAMP, _MAX_TIMESTAMP):
            return seconds.to_numpy()
        invalid_rows = (
            (~seconds.is_between(_MIN_TIMESTAMP, _MAX_TIMESTAMP)).fill_null(values.is_not_null()).arg_true()
        )
        if values.dtype == pl.String:
            invalid_rows = invalid_rows.filter(~is_missing(values.gather(invalid_rows)))
        if len(invalid_rows):
            row = invalid_rows[0]
            cell = values[row] if values.dtype == pl.String else values.to_physical()[row]
            raise _make_invalid_time_error(table.format_location(row), cell)
        return _fill_missing_times(seconds)

    def _split_datetimes(self, values: pl.Series) -> pl.Series:
        """Return the Unix seconds of dates or datetimes, and record their fractions."""
        if not isinstance(values.dtype, pl.Datetime):
            return values.dt.epoch("s")
        units_per_second = _UNITS_PER_SECOND[values.dtype.time_unit]
        units = values.to_physical().fill_null(0).to_numpy()
        seconds = units // units_per_second
        fractions = units - seconds * units_per_second
        if fractions.any():
            self._record_fractions(pl.Series(fractions * (10**9 // units_per_second)))
        return pl.Series(seconds).set(values.is_null(), None) if values.has_nulls() else pl.Series(seconds)

    def _parse_text(self, table: Table, text: pl.Series) -> pl.Series:
        if (datetimes := _parse_iso_dates(text)) is not None:
            self._has_dates = True
            return self._split_datetimes(datetimes)
        integers = text.cast(pl.Int64, strict=False)
        seconds = _convert_to_seconds(integers)
        if integers.null_count() == text.null_count():
            self._record_fractions(_compute_nanoseconds(integers))
            return seconds
        is_grouped = text.str.contains(_GROUPED_DIGITS).fill_null(False)
        if is_grouped.any():
            text = text.str.replace_all(r"\D", "").zip_with(is_grouped, text)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        # The text has the exact digits, which a float would round, even up to the next second.
        whole_parts = (
            text.str.replace(r"[.,][0-9]*$", "").cast(pl.Int64, strict=False) if numbers.count() else integers
        )
        whole_parts = whole_parts.fill_null(numbers.cast(pl.Int64, strict=False))
        seconds = _convert_to_seconds(whole_parts)
        fractions = [_extract_nanoseconds(text), _compute_nanoseconds(whole_parts)]
        if found := [fraction for fraction in fractions if fraction is not None]:
            self._record_fractions(found[0].fill_null(found[-1]))
        date_strings = text.filter(seconds.is_null()).unique(maintain_order=True)
        date_strings = date_strings.filter(~is_missing(date_strings))
        if date_strings.is_empty():
            return seconds
        self._has_dates = True
        day_first, month_first = _parse_free_form_dates(date_strings)
        self._record_order_evidence(table, text, date_strings, day_first, month_first)

        def expand_to_rows(dates: pl.Series) -> pl.Series:
            return seconds.fill_null(text.replace_strict(date_strings, dates, default=None))

        if not day_first.equals(month_first):
            first_row = len(self._timestamps)
            month_first_seconds = expand_to_rows(month_first).fill_null(MISSING_TIMESTAMP).to_numpy()
            self._month_first_blocks.append((first_row, month_first_seconds))
        return expand_to_rows(day_first.fill_null(month_first))

    def _record_order_evidence(
        self,
        table: Table,
        text: pl.Series,
        date_strings: pl.Series,
        day_first: pl.Series,
        month_first: pl.Series,
    ) -> None:
        """Record the first of `date_strings` that requires each date order, and the first ambiguous one."""

        def describe_cell(index: int) -> str:
            cell = date_strings[index]
            row = (text == cell).arg_true()[0]
            return f"{table.format_location(row)}: {truncate_repr(cell)}"

        for order, seconds, other_seconds in (
            ("dmy", day_first, month_first),
            ("mdy", month_first, day_first),
        ):
            index = find_first_true(seconds.is_not_null() & other_seconds.is_null())
            if index is not None:
                self._evidence_by_order.setdefault(order, describe_cell(index))
        # Dotted dates are day-first by convention.
        has_dots = date_strings.str.contains(r"^[0-9]+\. ?[0-9]+\.")
        index = find_first_true((day_first != month_first) & ~has_dots)
        if index is not None and self._ambiguous_cell is None:
            self._ambiguous_cell = describe_cell(index)


def read_timestamps(table: Table, column: str, order: str | None = None) -> TimestampArray:
    parser = TimestampParser(order)
    parser.add(table, column)
    return parser.get_timestamps()


def read_time_series(table: Table, column: str, order: str | None = None) -> pl.Series:
    """Return Unix seconds, with null for a missing time."""
    return pl.Series(read_timestamps(table, column, order)).replace(MISSING_TIMESTAMP, None)


def parse_instant(value: object, date_order: str | None = None) -> tuple[int, int]:
    """Return the Unix seconds and the nanoseconds of one date, time or number, read like a cell."""
    parser = TimestampParser(date_order)
    parser.add(Table("the value", pl.DataFrame({"time": [str(value)]}), range(0)), "time")
    seconds = int(parser.get_timestamps()[0])
    nanoseconds = parser.get_nanoseconds()
    return seconds, 0 if nanoseconds is None else int(nanoseconds[0])


def format_date_range(timestamps: TimestampArray | None) -> str:
    """Return the summary line's clause `; dated 2020-03-13 to 2020-05-18`, or "" without times."""
    if timestamps is None or (latest := timestamps.max(initial=MISSING_TIMESTAMP)) == MISSING_TIMESTAMP:
        return ""
    earliest = timestamps.min(where=timestamps != MISSING_TIMESTAMP, initial=latest)
    first_date, last_date = np.array([earliest, latest], "datetime64[s]").astype("datetime64[D]")
    return f"; dated {first_date}" if first_date == last_date else f"; dated {first_date} to {last_date}"


def _make_invalid_time_error(location: str, cell: object) -> DataFormatError:
    return DataFormatError(
        f"{location}: the time {truncate_repr(cell)} is not a date. Write it like 2020-04-03, leave it "
        f"blank, or leave all times out with {format_option('columns', 'time=')}."
    )


def _fill_missing_times(seconds: pl.Series) -> TimestampArray:
    return (seconds.fill_null(MISSING_TIMESTAMP) if seconds.has_nulls() else seconds).to_numpy()


def _is_within(integers: pl.Series, low: int, high: int) -> bool:
    """Return whether all non-null `integers` lie from `low` to `high`."""
    values = (integers.drop_nulls() if integers.has_nulls() else integers).to_numpy()
    return bool(values.min(initial=low) == low and values.max(initial=high) == high)


def _convert_to_seconds(numbers: pl.Series) -> pl.Series:
    """Convert seconds, milliseconds, microseconds or nanoseconds, inferring the unit from the magnitude."""
    numbers = numbers.cast(pl.Int64, strict=False)
    for _ in range(3):
        if _is_within(numbers, -_MAX_UNIX_SECONDS, _MAX_UNIX_SECONDS):
            break
        too_large = ~numbers.is_between(-_MAX_UNIX_SECONDS, _MAX_UNIX_SECONDS)
        numbers = (numbers // 1000).zip_with(too_large.fill_null(False), numbers)
    return numbers


def _compute_nanoseconds(numbers: pl.Series) -> pl.Series | None:
    """Return what `_convert_to_seconds` drops from `numbers`, or None if they are whole seconds."""
    integers = numbers.cast(pl.Int64, strict=False)
    if numbers.dtype.is_integer() and _is_within(integers, -_MAX_UNIX_SECONDS, _MAX_UNIX_SECONDS):
        return None
    is_in_seconds = integers.is_between(-_MAX_UNIX_SECONDS, _MAX_UNIX_SECONDS)
    value = pl.col("integer")
    microseconds = ((pl.col("number") - value) * 10**6).round().clip(0, 10**6 - 1)  # a float64's precision
    nanoseconds = pl.when(is_in_seconds).then(microseconds.cast(pl.Int64, strict=False) * 1000)
    for units_per_second in (10**3, 10**6):
        is_in_unit = (value // units_per_second).abs() <= _MAX_UNIX_SECONDS
        nanoseconds = nanoseconds.when(is_in_unit).then(
            value % units_per_second * (10**9 // units_per_second)
        )  # type: ignore[assignment]
    frame = pl.DataFrame({"integer": integers, "number": numbers.cast(pl.Float64)})
    return frame.select(nanoseconds.otherwise(value % 10**9)).to_series()


def _extract_nanoseconds(text: pl.Series) -> pl.Series | None:
    """Return the decimals of the seconds in times of day and in Unix times, or None if no cell has any."""
    if not text.str.contains(r"[.,][0-9]").any():
        return None
    digits = text.str.extract(_FRACTION_OF_SECOND, 1).fill_null(text.str.extract(_FRACTION_OF_SECOND, 2))
    return digits.str.slice(0, 9).str.pad_end(9, "0").cast(pl.Int64)


def _parse_serial_days(numbers: pl.Series) -> pl.Series:
    """Return Unix seconds for a spreadsheet's day numbers, and null for other numbers."""
    days = numbers.set(~numbers.is_between(*_VALID_SERIAL_DAY_RANGE), None)
    return ((days - _UNIX_EPOCH_SERIAL_DAY) * _SECONDS_PER_DAY).round().cast(pl.Int64)


def _parse_compact_dates(numbers: pl.Series) -> pl.Series:
    """Return Unix seconds for dates such as 20200403, and null for other numbers."""
    digits = numbers.set(~numbers.is_between(*_COMPACT_DATE_RANGE), None).cast(pl.Int64)
    return digits.cast(pl.String).str.to_date("%Y%m%d", strict=False).dt.epoch("s")


def _parse_iso_dates(text: pl.Series) -> pl.Series | None:
    """Return datetimes if all cells share one ISO 8601 format, and otherwise None. A fast path."""
    first_match = _ISO_8601.fullmatch(str(text.drop_nulls().first()))
    if first_match is None:
        return None
    time_separator, fraction, zone = first_match.groups("")
    date_format = "%Y-%m-%d"
    if time_separator:
        date_format += f"{time_separator}%H:%M:%S"
    if fraction:
        date_format += f".%{len(fraction) - 1}f"
    date_format += zone if zone in ("", "Z", " UTC") else "%#z"
    datetimes = text.str.to_datetime(date_format, time_unit="us", strict=False, cache=False)
    # `%Y` also accepts a short year, but 03-04-20 is not in ISO 8601.
    has_full_years = _is_within(datetimes.to_physical(), _YEAR_1000_TIMESTAMP * 10**6, _MAX_TIMESTAMP * 10**6)
    return datetimes if has_full_years and datetimes.null_count() == text.null_count() else None


def _parse_free_form_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return Unix seconds for the day-first and for the month-first order, with null where invalid."""
    text = text.str.to_lowercase()
    time_of_day = (
        text.str.extract_groups(_TIME_OF_DAY)
        .struct.unnest()
        .select(_make_time_of_day_expression())
        .to_series()
    )
    date = (
        text.str.replace(_TIME_OF_DAY, " ")
        .str.replace_all(_IGNORED_WORDS, " ")
        .str.replace(_MONTH_NAME, " $1 ")
    )
    date = (
        date.str.replace(r"([0-9])(?:st|nd|rd|th)", "$1").str.replace_all(r"[\s,./-]+", " ").str.strip_chars()
    )

    def fill_from_formats(pattern_by_format: dict[str, str], seconds: pl.Series) -> pl.Series:
        for date_format, pattern in pattern_by_format.items():
            if (is_match := date.str.contains(f"^{pattern}$")).any():
                seconds = seconds.fill_null(_parse_with_format(date.set(~is_match, None), date_format))
        return seconds

    unambiguous_seconds = fill_from_formats(
        _UNAMBIGUOUS_PATTERN_BY_FORMAT, time_of_day.clear(len(time_of_day))
    )
    day_first, month_first = (
        fill_from_formats(
            {f"{start} {year}": pattern for year, pattern in _AMBIGUOUS_PATTERN_BY_YEAR_FORMAT.items()},
            unambiguous_seconds,
        )
        + time_of_day
        for start in ("%d %m", "%m %d")
    )
    return day_first, month_first


def _parse_with_format(text: pl.Series, date_format: str) -> pl.Series:
    return text.str.to_datetime(date_format, time_unit="ms", strict=False, cache=False).dt.epoch("s")


def _make_time_of_day_expression() -> pl.Expr:
    """Return the expression for seconds since midnight UTC, from the groups of `_TIME_OF_DAY`."""

    def get_component(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    pm_hours = 12 * (pl.col("meridiem") == "p").cast(pl.Int64)  # null for a 24-hour time
    hour = (get_component("hour") % 12 + pm_hours).fill_null(get_component("hour"))
    offset_sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    utc_offset = (3600 * get_component("hours") + 60 * get_component("minutes")) * offset_sign
    return 3600 * hour + 60 * get_component("minute") + get_component("second") - utc_offset
