"""Format detection, and a `TableReader` for delimited text, Parquet, Feather, workbooks, JSON and frames."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from palate.exceptions import DataFormatError, InvalidParameterError, PalateError
from palate.io.archives import InputFile, list_files, may_be_table
from palate.io.cell_escaping import unescape_formula
from palate.io.csv_reader import CsvParser, iter_text_blocks
from palate.io.csv_sniffer import (
    PREVIEW_ROW_COUNT,
    Row,
    TableLayout,
    detect_layout,
    detect_separator,
    has_unnamed_index,
    normalize_header,
    parse_preview,
)
from palate.io.dataframes import convert_to_polars
from palate.io.excel import read_workbook
from palate.io.table import ColumnTypes, CsvDialect, RowBlock, Table, TableReader, drop_blank_rows
from palate.utils.formatting import format_count
from palate.utils.memory import require_memory
from palate.utils.options import format_option

MAX_COLUMNS = 2000
_BLOCK_ROWS = 2**19
_PREVIEW_BYTES = 2**16
_BYTES_PER_ROW = 24
_INDEX_COLUMN = "index"
_JSON_SCAN_BYTES = 2**22
_JSON_KEY = re.compile(rb'[{,]\s*("[^"]*")\s*:')
_POLARS_SELECTOR = re.compile(r"\^.*\$|\*", re.DOTALL)  # a name that Polars treats as a regex or wildcard
_GENERATED_COLUMN_NAME = re.compile(r"(?:column_?|field_?|[vxf])?\d+", re.IGNORECASE)
_R_HINT = 'In R, save the data frame with write.csv(ratings, "ratings.csv", row.names = FALSE).'
_UNSUPPORTED_FORMAT_BY_SIGNATURE = {
    r"RD[ABX][23]\r?\n|[BX]\n[\x00\x02\x03]\x00\x00|A\r?\n[23]\r?\n\d{6}\r?\n": ("an R data file", _R_HINT),
    r"FEA1\x00": ("a Feather version 1 file", "Save it as Feather version 2, Parquet or CSV."),
    r"SQLite format 3\x00": ("an SQLite database", "Export the table as CSV."),
    r"\x80[\x02-\x05]": ("a Python pickle", "Save the table as Parquet or CSV."),
    r"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": ("a 7z, RAR or LZ4 archive", "Extract it first."),
}
_SEPARATOR_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def read_table(
    source: Any,
    names: Collection[str] = (),
    *,
    separator: str | None = None,
    encoding: str | None = None,
    min_columns: int = 1,
    name: str = "the upload",
) -> Table:
    """Read a path, bytes, an `InputFile` or a frame into memory. Text is trimmed, and blank cells are null.

    Args:
        names: Column names by which the header is recognized.
        min_columns: The expected minimum column count, which guides separator detection.
        name: The label of a bytes `source` in messages.
    """
    source = resolve_table_source(source, name)
    table = open_table_reader(source, names, CsvDialect(separator, encoding), min_columns).read_all()
    if table.is_typed:
        return table
    columns = [
        unescape_formula(column.str.strip_chars(), is_id=True).replace("", None) for column in table.frame
    ]
    return replace(table, frame=pl.DataFrame(columns))


def resolve_table_source(source: Any, name: str = "the upload") -> Any:
    """Return the single `InputFile` of a path or bytes. Any other `source` is returned unchanged."""
    if not isinstance(source, str | os.PathLike | bytes):
        return source
    files = list_files(source, name)
    if len(files) > 1:
        files = list(filter(may_be_table, files))
    if len(files) != 1:
        display_name = name if isinstance(source, bytes) else source
        raise DataFormatError(f"{display_name} holds {format_count(len(files), 'table')}. Name one file.")
    return files[0]


def open_table_reader(
    source: Any, known_names: Collection[str], dialect: CsvDialect, min_columns: int
) -> TableReader:
    """Open an `InputFile`, whose format is detected from its content, or a frame. See `read_table`."""
    if not isinstance(source, InputFile):
        return _open_frame("the frame", convert_to_polars(source))
    normalized_names = set(map(normalize_header, known_names))
    prefix = source.prefix
    if prefix.startswith("PAR1"):
        scan_parquet = partial(pl.scan_parquet, glob=False, hive_partitioning=False)
        return _open_columnar_file(source, "Parquet", scan_parquet)
    if prefix.startswith("ARROW1\0\0"):
        scan_feather = partial(pl.scan_ipc, glob=False, hive_partitioning=False)
        return _open_columnar_file(source, "Feather", scan_feather)
    for signature, (description, hint) in _UNSUPPORTED_FORMAT_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            raise DataFormatError(f"{source.name} is {description}, which Palate does not read. {hint}")
    if prefix.startswith(("PK\x03\x04", "\xd0\xcf\x11\xe0")):
        return _open_workbook(source, normalized_names, dialect)
    if re.match(r'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"', prefix):
        return _open_json(source, dialect.encoding)
    return _open_delimited_text(source, normalized_names, dialect, min_columns)


def _open_delimited_text(
    file: InputFile, known_names: Collection[str], dialect: CsvDialect, min_columns: int
) -> TableReader:
    text = ""
    for block, _ in iter_text_blocks(file, dialect.encoding, _PREVIEW_BYTES):
        text += block.decode()
        if len(text) >= _PREVIEW_BYTES // 2:
            break
    if dialect.separator is None:
        separator = detect_separator(text, known_names, len(dialect.columns) or min_columns)
    else:
        separator = _parse_separator(dialect.separator)
    rows, line_offsets = parse_preview(text, separator, dialect.escape)
    layout = detect_layout(rows, known_names).apply_default_header(dialect.columns)
    skip_line_count = line_offsets[layout.first_data_row]
    if layout.is_header_in_file and has_unnamed_index(layout, rows, text, separator):
        layout = replace(layout, header=["", *(layout.header or ())], column_count=layout.column_count + 1)
    elif (
        separator == " " and layout.header and not layout.is_rectangular and len(rows) > layout.first_data_row
    ):
        raise DataFormatError(
            f"{file.name}, line {skip_line_count}: spaces separate the columns, and the header does not "
            f"match the rows. Remove the spaces from its names, or give {format_option('separator')}."
        )
    preview = _build_text_preview(file.name, rows, layout, [offset + 1 for offset in line_offsets], "line")
    has_quoted_last_column = re.search(f'{re.escape(separator)}".*"$', text, re.MULTILINE)
    parser = CsvParser(
        file,
        dialect.encoding,
        separator,
        preview.frame.columns,
        skip_line_count,
        dialect.escape,
        unquoted_last_column=(
            dialect.unquoted_last_column and not layout.known_name_count and not has_quoted_last_column
        ),
    )
    return TableReader(_drop_index_column(preview), parser.iter_row_blocks)


def _parse_separator(separator: object) -> str:
    """Validate a separator, and resolve a name such as `tab`."""
    if not isinstance(separator, str) or not separator or set(separator) & set('"\r\n\0'):
        raise InvalidParameterError(
            "separator",
            f"{separator!r} cannot separate columns. Give one such as {format_option('separator', ';')} "
            f"or {format_option('separator', 'tab')}.",
        )
    return _SEPARATOR_BY_NAME.get(separator.lower(), separator)


def _check_column_count(name: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise DataFormatError(
            f"{name} has {column_count:,} columns, over the limit of {MAX_COLUMNS:,}. Drop some."
        )


def _build_text_preview(
    name: str, rows: list[Row], layout: TableLayout, line_numbers: list[int], unit: str
) -> Table:
    if not any(map(any, rows)):
        raise DataFormatError(f"{name} is empty, or does not begin with a table. Check the file.")
    column_count = layout.column_count
    _check_column_count(name, column_count)
    header = layout.header or []
    index_columns = [_INDEX_COLUMN] if header[:1] == [""] else []
    has_header = not all(map(_GENERATED_COLUMN_NAME.fullmatch, header[len(index_columns) :]))
    if has_header:
        column_names = _make_unique_names(header)
    else:
        column_names = index_columns + _make_unique_names([""] * (column_count - len(index_columns)))
    padded_rows = [(row + [""] * column_count)[:column_count] for row in rows[layout.first_data_row :]]
    frame = pl.DataFrame(padded_rows, dict.fromkeys(column_names, pl.String), orient="row")
    skipped_count = sum(map(any, rows[: layout.preamble_row_count]))
    notes = (
        (f"Skipped {format_count(skipped_count, unit)} above the table in {name}.",) if skipped_count else ()
    )
    data_line_numbers = np.array(line_numbers[layout.first_data_row : len(rows)], int)
    return drop_blank_rows(Table(name, frame, data_line_numbers, has_header, unit=unit, notes=notes))


def _drop_index_column(preview: Table) -> Table:
    """Drop the index of R or pandas from a headerless table, whose columns are mapped by position."""
    if preview.has_header:
        return preview
    return replace(preview, frame=preview.frame.drop(_INDEX_COLUMN, strict=False))


def _make_unique_names(header: Row) -> list[str]:
    """Name a blank column by its one-based number, and append the number to a duplicate name."""
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        name = name or str(number)
        while name in names or _POLARS_SELECTOR.fullmatch(name):
            name = f"{name} (column {number})"
        names[name] = None
    return list(names)


def _iter_frame_blocks(
    frame: pl.DataFrame, first_row_number: int, column_types: ColumnTypes
) -> Iterator[RowBlock]:
    return _add_row_numbers(frame[list(column_types)].iter_slices(_BLOCK_ROWS), first_row_number)


def _add_row_numbers(frames: Iterable[pl.DataFrame], row_number: int) -> Iterator[RowBlock]:
    for frame in frames:
        yield frame, range(row_number, row_number + len(frame))
        row_number += len(frame)


def _build_typed_preview(name: str, frame: pl.DataFrame) -> Table:
    has_header = not all(map(_GENERATED_COLUMN_NAME.fullmatch, frame.columns))
    frame = frame.head(PREVIEW_ROW_COUNT)
    frame.columns = _make_unique_names(frame.columns if has_header else [""] * frame.width)
    return Table(name, frame, range(1, len(frame) + 1), has_header, is_typed=True, unit="row")


def _open_frame(name: str, frame: pl.DataFrame) -> TableReader:
    preview = _build_typed_preview(name, frame)
    frame = frame.clone()
    frame.columns = preview.frame.columns
    return TableReader(preview, partial(_iter_frame_blocks, frame, 1))


def _open_columnar_file(
    file: InputFile, format_name: str, scan_file: Callable[[Any], pl.LazyFrame]
) -> TableReader:
    with _translate_parse_errors(file, format_name):
        lazy_frame = scan_file(file.open_seekable())
        _check_column_count(file.name, len(lazy_frame.collect_schema()))
        # With run-length encoding, the file size does not bound the row count.
        row_count = lazy_frame.select(pl.len()).collect().item()
        operation = f"Reading the {row_count:,} rows of {file.name}"
        require_memory(_BYTES_PER_ROW * row_count, operation, "Use a subset.")
        preview = _build_typed_preview(file.name, lazy_frame.head(PREVIEW_ROW_COUNT).collect())

    def iter_row_blocks(column_types: ColumnTypes) -> Iterator[RowBlock]:
        columns = {name: pl.nth(preview.frame.columns.index(name)) for name in column_types}
        with _translate_parse_errors(file, format_name):
            yield from _add_row_numbers(
                lazy_frame.select(**columns).collect_batches(chunk_size=_BLOCK_ROWS), 1
            )

    return TableReader(preview, iter_row_blocks)


def _open_json(file: InputFile, encoding: str | None) -> TableReader:
    with _translate_parse_errors(file, "JSON"):
        text = io.TextIOWrapper(io.BytesIO(file.read_bytes()), encoding or "utf-8").read()
        content = text.lstrip("\ufeff \t\n").encode()
        # Every key becomes a column, so objects keyed by id would exhaust memory.
        if len(set(_JSON_KEY.findall(content, 0, _JSON_SCAN_BYTES))) > MAX_COLUMNS:
            raise DataFormatError(
                f"{file.name} has over the limit of {MAX_COLUMNS:,} different names. "
                'Give it a row for each rating, like {"user": 7, "item": 42, "rating": 4}.'
            )
        read_json = pl.read_json if content.startswith(b"[") else pl.read_ndjson
        return _open_frame(file.name, read_json(content, infer_schema_length=None))


def _open_workbook(file: InputFile, known_names: Collection[str], dialect: CsvDialect) -> TableReader:
    """Open the first visible sheet with the most known column names."""
    import fastexcel

    with _translate_parse_errors(file, "a workbook", fastexcel.FastExcelError):
        workbook = read_workbook(file)
        rows_by_title = {title: _get_preview_rows(frame) for title, frame in workbook.frames.items()}
        layouts = {title: detect_layout(rows, known_names) for title, rows in rows_by_title.items()}
        nonempty_titles = [title for title, rows in rows_by_title.items() if rows]
        visible_titles = [title for title in nonempty_titles if title not in workbook.hidden_titles]
        title = max(
            visible_titles or layouts,
            key=lambda title: (layouts[title].known_name_count, title in nonempty_titles),
        )
        # Without a known header, an unreadable sheet before this one is more likely to be the table.
        if layouts[title].known_name_count < 2:
            workbook.check_sheets_before(title)
    frame = workbook.frames[title]
    rows = rows_by_title[title]
    layout = layouts[title]
    if len(dialect.columns) == frame.width:
        layout = layout.apply_default_header(dialect.columns)
    preview = _build_text_preview(file.name, rows, layout, list(range(1, len(rows) + 1)), "row")
    other_sheet_count = len(nonempty_titles) + len(workbook.errors) - 1
    if other_sheet_count:
        other_sheets = format_count(other_sheet_count, "other sheet")
        note = f"Read the sheet {title!r} of {file.name}, and not its {other_sheets}."
        note += "".join(f" The sheet {name!r} is unreadable." for name in workbook.errors)
        preview = replace(preview, notes=(*preview.notes, note))
    frame.columns = preview.frame.columns
    iter_row_blocks = partial(_iter_frame_blocks, frame[layout.first_data_row :], layout.first_data_row + 1)
    return TableReader(_drop_index_column(preview), iter_row_blocks)


def _get_preview_rows(sheet: pl.DataFrame) -> list[Row]:
    return [[(cell or "").strip() for cell in row] for row in sheet.head(PREVIEW_ROW_COUNT).rows()]


@contextmanager
def _translate_parse_errors(
    file: InputFile, format_name: str, *extra_errors: type[Exception]
) -> Iterator[None]:
    parse_errors: tuple[type[BaseException], ...] = (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        OSError,
        ValueError,
        LookupError,
        *extra_errors,
    )
    try:
        yield
    except PalateError:
        raise
    except parse_errors as error:
        cause = str(error).partition("\n")[0][:200]
        raise DataFormatError(
            f"Cannot read {file.name} as {format_name}: {cause}. Save it again, or as CSV."
        ) from error
