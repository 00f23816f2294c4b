"""A streaming parser for delimited text.

Each block of lines takes the fastest path that applies. In a large file, Numba kernels parse regular rows
to typed columns. Polars parses unsigned numbers directly to numeric columns, and well-formed CSV to strings.
From the first irregular block (a stray quote, a multi-line cell) the `csv` module takes over, as it keeps
exact line numbers.
"""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError, InvalidParameterError
from palate.io.archives import InputFile
from palate.io.csv_sniffer import PLACEHOLDER_DELIMITER, SEPARATORS, Row, make_csv_dialect, normalize_line
from palate.io.table import ColumnTypes, RowBlock, find_first_true
from palate.utils.options import format_option
from palate.utils.parallel import make_batch_slices

MAX_LINE_BYTES = 2**20
_BLOCK_BYTES = 2**22
_MIN_TOKENIZER_BYTES = 5 * 10**7  # In a smaller file, importing Numba takes longer than it saves.
_SCAN_BATCH_BYTES = 2**16  # fits in the CPU cache
_CSV_MODULE_BLOCK_CELLS = 2**20


def iter_text_blocks(
    file: InputFile, encoding: str | None, block_size: int = _BLOCK_BYTES
) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of complete LF-terminated lines as UTF-8, each with its line count."""
    decoder = io.IncrementalNewlineDecoder(_make_decoder(encoding), translate=True)
    partial_line = b""
    lines_read = 0
    for chunk, next_chunk in pairwise(chain(file.iter_chunks(block_size), [b""])):
        is_final = not next_chunk
        try:
            if encoding is None and chunk.isascii() and b"\r" not in chunk and decoder.getstate() == (b"", 0):
                block = partial_line + chunk
            else:
                text = decoder.decode(chunk, final=is_final)
                if not lines_read and not partial_line:
                    text = text.removeprefix("\ufeff")
                block = partial_line + text.encode()
        except UnicodeError as error:
            line_offset = chunk[: getattr(error, "start", 0)].count(b"\n")
            raise _make_decoding_error(file, lines_read + line_offset + 1, encoding) from error
        if (nul_offset := block.find(0)) >= 0:
            line_number = lines_read + block.count(b"\n", 0, nul_offset) + 1
            raise _make_decoding_error(file, line_number, encoding, " Or else remove its NUL characters.")
        if is_final and block and not block.endswith(b"\n"):
            block += b"\n"
        if (long_line_offset := _find_long_line(block)) is not None:
            line_number = lines_read + block.count(b"\n", 0, long_line_offset) + 1
            raise DataFormatError(
                f"{file.name}, line {line_number:,}: the line is over the limit of 1 MB. "
                "Check that this is a table."
            )
        end = block.rfind(b"\n") + 1
        partial_line = block[end:]
        block = block[:end]
        if block:
            line_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            lines_read += line_count
            yield block, line_count


def _make_decoder(encoding: str | None) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding or "utf-8")  # Rejects codecs that are not text encodings.
        return codecs.getincrementaldecoder(encoding or "utf-8")()
    except (LookupError, ValueError) as error:
        raise InvalidParameterError(
            "encoding", f"There is no encoding called {encoding!r}. Try utf-8 or cp1252."
        ) from error


def _make_decoding_error(
    file: InputFile, line_number: int, encoding: str | None, hint: str = ""
) -> DataFormatError:
    return DataFormatError(
        f"{file.name}, line {line_number:,}: this is not {encoding or 'UTF-8'} text. "
        f"Name its encoding, as in {format_option('encoding', 'cp1252')} (Excel's CSV), "
        f"latin-1 or utf-16 (Excel's Unicode text).{hint}"
    )


def _find_long_line(block: bytes) -> int | None:
    """Return the byte offset of the first line longer than `MAX_LINE_BYTES`, or None."""
    start = 0
    while start + MAX_LINE_BYTES < len(block):
        end = block.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            return start
        start = end + 1
    return None


@dataclass(frozen=True)
class CsvParser:
    """Parses the data rows of a file whose layout is known."""

    file: InputFile
    encoding: str | None
    separator: str
    column_names: list[str]
    skip_line_count: int  # the preamble and the header
    escape: str | None = None
    unquoted_last_column: bool = False  # whether the last column may contain the separator, unquoted

    def iter_row_blocks(self, column_types: ColumnTypes) -> Iterator[RowBlock]:
        """Yield the requested columns, in the requested type if that is lossless and else as strings."""
        blocks = _prefetch_blocks(self._iter_typed_blocks(column_types))
        line_number = self.skip_line_count + 1
        for block, line_count, frame in blocks:
            if frame is None:
                frame = self._parse_string_block(block, line_count, line_number, column_types)
            if frame is None:
                remaining_blocks = chain([block], (later_block for later_block, _, _ in blocks))
                yield from self._parse_with_csv_module(remaining_blocks, line_number, list(column_types))
                return
            yield frame, range(line_number, line_number + line_count)
            line_number += line_count

    @property
    def _dialect(self) -> type[csv.Dialect]:
        return make_csv_dialect(self.separator, self.escape)

    def _iter_data_blocks(self, column_count: int) -> Iterator[tuple[bytes, int]]:
        # Wide tables get smaller blocks: a blank line is one byte in the file and a full row in memory.
        block_size = _BLOCK_BYTES * 8 // max(column_count, 8)
        skip_count = self.skip_line_count
        for block, line_count in iter_text_blocks(self.file, self.encoding, block_size):
            if skip_count == 0:
                yield block, line_count
            elif skip_count < line_count:
                yield block.split(b"\n", skip_count)[-1], line_count - skip_count
            skip_count = max(skip_count - line_count, 0)

    def _iter_typed_blocks(
        self, column_types: ColumnTypes
    ) -> Iterator[tuple[bytes, int, pl.DataFrame | None]]:
        """Yield each block with its line count and its typed columns, or None to parse it as text."""
        can_tokenize = self.separator in SEPARATORS and set(column_types.values()) != {pl.String}
        stored_bytes = 0 if self.file.path is None else self.file.path.stat().st_size
        read_bytes = 0
        tokenizer = None
        for block, line_count in _prefetch_blocks(self._iter_data_blocks(len(column_types))):
            read_bytes += len(block)
            if tokenizer is None and can_tokenize and max(stored_bytes, read_bytes) >= _MIN_TOKENIZER_BYTES:
                from palate.io.csv_tokenizer import BlockTokenizer

                tokenizer = BlockTokenizer(self.separator, self.column_names, column_types)
            if tokenizer is None:
                frame = self._parse_numeric_block(block, line_count, column_types)
            elif self._is_regular(block) and not (self.separator == "::" and b'"' in block):
                frame = tokenizer.parse_block(block, line_count)
            else:
                frame = None
            yield block, line_count, frame

    def _parse_numeric_block(
        self, block: bytes, line_count: int, column_types: ColumnTypes
    ) -> pl.DataFrame | None:
        """Return None unless every row is complete and contains only unsigned numbers."""
        if (
            self.unquoted_last_column
            or pl.String in column_types.values()
            or self.separator not in SEPARATORS
        ):
            return None
        stride = len(self.separator)  # `::` is parsed as two colons around an empty cell.
        last_index = stride * (len(self.column_names) - 1)
        if _count_separators_if_numeric(block, self.separator) != line_count * last_index:
            return None
        indices = {name: stride * self.column_names.index(name) for name in column_types}
        type_by_index = {last_index: pl.Float64} | {
            index: pl.Float64 if column_types[name] == pl.Float64 else pl.Int64
            for name, index in indices.items()
        }
        frame = _parse_with_polars(block, self.separator[0], None, last_index + 1, type_by_index)
        # If no row is too short, the separator count proves that none is too long.
        if frame is None or frame[str(last_index)].count() != line_count:
            return None
        return pl.DataFrame({name: frame[str(index)] for name, index in indices.items()})

    def _parse_string_block(
        self, block: bytes, line_count: int, first_line_number: int, columns: Iterable[str]
    ) -> pl.DataFrame | None:
        """Return None unless each line is one well-formed row."""
        if not self._is_regular(block):
            return None
        if self._dialect.delimiter == PLACEHOLDER_DELIMITER:
            block = block.replace(self.separator.encode(), PLACEHOLDER_DELIMITER.encode())
        indices = {name: self.column_names.index(name) for name in columns}
        overflow_index = len(self.column_names)  # An extra column detects rows that are too long.
        quote = None if self._dialect.quoting == csv.QUOTE_NONE else '"'
        type_by_index = dict.fromkeys([*indices.values(), overflow_index], pl.String)
        frame = _parse_with_polars(block, self._dialect.delimiter, quote, overflow_index + 1, type_by_index)
        if frame is None or len(frame) != line_count:
            return None
        overflow = frame[str(overflow_index)]
        if overflow.null_count() < line_count:
            row = find_first_true(overflow.str.strip_chars() != "")
            if row is not None:
                raise self._make_extra_columns_error(first_line_number + row)
        return pl.DataFrame({name: frame[str(index)] for name, index in indices.items()})

    def _is_regular(self, block: bytes) -> bool:
        """Return whether `block` is free of escapes, padding spaces, stray quotes and multi-line cells."""
        if self.unquoted_last_column or (self.escape and self.escape.encode() in block):
            return False
        if self.separator == " " and any(padding in b"\n" + block for padding in (b"  ", b"\n ", b"\t")):
            return False
        if b'"' not in block or self._dialect.quoting == csv.QUOTE_NONE:
            return True
        terminators = rf"\x{ord(self.separator):02x}\n"
        well_formed_pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"{terminators}]*)[{terminators}])*\z'
        return bool(pl.Series([block.decode()]).str.contains(well_formed_pattern).item())

    def _parse_with_csv_module(
        self, blocks: Iterable[bytes], line_number: int, columns: list[str]
    ) -> Iterator[RowBlock]:
        record_lines: list[str] = []  # the physical lines of the current record

        def iter_lines() -> Iterator[str]:
            for block in blocks:
                for line in io.StringIO(block.decode()):
                    record_lines.append(normalize_line(line, self.separator))
                    yield record_lines[-1]

        rows: list[Row] = []
        line_numbers: list[int] = []
        column_count = len(self.column_names)
        dialect = self._dialect
        try:
            for row in self._split_records(iter_lines(), dialect):
                if len(record_lines) > 1:  # Raises for an unclosed quote, which would absorb later rows.
                    next(csv.reader(record_lines, dialect, strict=True))
                if len(row) > column_count and any(map(str.strip, row[column_count:])):
                    raise self._make_extra_columns_error(line_number)
                if row:
                    rows.append(row)
                    line_numbers.append(line_number)
                line_number += len(record_lines)
                record_lines.clear()
                if len(rows) * min(column_count, 100) >= _CSV_MODULE_BLOCK_CELLS:
                    yield self._build_row_block(rows, line_numbers, columns)
                    rows = []
                    line_numbers = []
        except csv.Error as error:
            raise DataFormatError(
                f"{self.file.name}, line {line_number:,}: a quote is never closed, or a cell is too long "
                f"({error}). Fix the line."
            ) from error
        if rows:
            yield self._build_row_block(rows, line_numbers, columns)

    def _build_row_block(self, rows: list[Row], line_numbers: list[int], columns: list[str]) -> RowBlock:
        cells_by_column = {}
        for name in columns:
            index = self.column_names.index(name)
            cells_by_column[name] = [(row[index] or None) if index < len(row) else None for row in rows]
        frame = pl.DataFrame(cells_by_column, dict.fromkeys(columns, pl.String))
        return frame, np.array(line_numbers, np.uint32)

    def _split_records(self, lines: Iterator[str], dialect: type[csv.Dialect]) -> Iterator[Row]:
        if not self.unquoted_last_column:
            return csv.reader(lines, dialect)
        max_splits = len(self.column_names) - 1
        return (line.rstrip("\n" + dialect.delimiter).split(dialect.delimiter, max_splits) for line in lines)

    def _make_extra_columns_error(self, line_number: int) -> DataFormatError:
        return DataFormatError(
            f"{self.file.name}, line {line_number:,}: there are more than the {len(self.column_names)} "
            f"columns expected. Quote any cell that contains {self.separator!r}, "
            f"or give {format_option('separator')}."
        )


def _count_separators_if_numeric(block: bytes, separator: str) -> int | None:
    """Return the number of separator bytes, or None unless all cells are unsigned with no leading zero."""
    padded_block = np.frombuffer(b"".join((b"\n", block, b"\n")), np.uint8)
    separator_count = 0
    for batch in make_batch_slices(len(block), _SCAN_BATCH_BYTES):
        window = padded_block[batch.start : batch.stop + 2]  # with one byte of context on each side
        is_digit = window - np.uint8(ord("0")) < 10
        is_separator = window == ord(separator[0])
        is_boundary = is_separator | (window == ord("\n"))
        is_invalid = ~(is_digit | is_boundary | (window == ord(".")))[1:-1]
        is_invalid |= is_boundary[:-2] & (window[1:-1] == ord("0")) & is_digit[2:]
        if separator == " ":
            is_invalid |= is_separator[1:-1] & is_boundary[:-2]
        elif separator == "::":
            is_invalid |= is_separator[1:-1] & (is_separator[:-2] == is_separator[2:])
        if is_invalid.any():
            return None
        separator_count += int(np.count_nonzero(is_separator[1:-1]))
    return separator_count


def _parse_with_polars(
    block: bytes, separator: str, quote: str | None, column_count: int, type_by_index: Mapping[int, Any]
) -> pl.DataFrame | None:
    """Return the columns in `type_by_index`, each named by its index, or None on a parse error."""
    # Without a header, Polars would take the column count from the first row.
    header = separator.join(f"c{index}" for index in range(column_count)) + "\n"
    with suppress(pl.exceptions.PolarsError):
        return (
            pl.scan_csv(
                header.encode() + block,
                separator=separator,
                quote_char=quote,
                schema={f"c{index}": type_by_index.get(index, pl.String) for index in range(column_count)},
                truncate_ragged_lines=True,
            )
            .select(**{str(index): pl.col(f"c{index}") for index in type_by_index})
            .collect()
        )
    return None


def _prefetch_blocks(blocks: Iterator[Any]) -> Iterator[Any]:
    """Produce the next block on another thread while the caller processes the current one."""
    # Errors raised on the thread need the caller's option formatter.
    read_next_block = partial(copy_context().run, lambda: next(blocks, None))
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(read_next_block)
        while (block := future.result()) is not None:
            future = executor.submit(read_next_block)
            yield block
