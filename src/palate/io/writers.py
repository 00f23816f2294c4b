"""Streaming table writers: JSON, Parquet, and CSV that round-trips and is safe from formula injection."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from palate.exceptions import PalateError
from palate.io.cell_escaping import escape_formula
from palate.utils.files import PathLike, open_atomic

FrameOrBlocks = pl.DataFrame | Iterable[pl.DataFrame]
BLOCK_ROWS = 2**19
_FORMAT_BY_SUFFIX = {".json": "json", ".parquet": "parquet"}
_UNSUPPORTED_SUFFIXES = {
    *(".xlsx", ".xls", ".ods", ".tsv", ".jsonl", ".ndjson", ".feather", ".arrow", ".rds", ".rdata"),
    *(".gz", ".zip", ".bz2", ".xz", ".zst"),
}


def write_csv(rows: FrameOrBlocks, stream: IO[bytes] | Any) -> None:
    """Write one header and then every block. Lists are joined with `|`."""
    for block_index, block in enumerate(_iter_blocks(rows)):
        block = pl.DataFrame([_prepare_csv_column(column) for column in block])
        # Polars would bypass Python's buffer, and replace BrokenPipeError with its own exception.
        for start in range(0, max(len(block), 1), BLOCK_ROWS):
            buffer = io.BytesIO()
            block.slice(start, BLOCK_ROWS).write_csv(buffer, include_header=block_index == 0 and start == 0)
            stream.write(buffer.getbuffer())


def write_json(rows: FrameOrBlocks, stream: IO[bytes]) -> None:
    """Write one JSON array with an object for each row."""
    is_first_block = True
    for block in _iter_blocks(rows):
        if len(block):
            stream.write(b"[" if is_first_block else b",\n")
            stream.write(block.write_json()[1:-1].encode())
            is_first_block = False
    stream.write(b"[]\n" if is_first_block else b"]\n")


def infer_table_format(path: PathLike) -> str:
    """Return `json` or `parquet` by the suffix of `path`, and `csv` unless it names an unsupported format."""
    suffix = Path(path).suffix
    if suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise PalateError(f"Palate does not write {suffix} files. Name a .csv, .parquet or .json file.")
    return _FORMAT_BY_SUFFIX.get(suffix.lower(), "csv")


def write_table(rows: FrameOrBlocks, destination: PathLike | IO[bytes], format: str | None = None) -> None:
    """Write `rows` a block at a time, to a stream or atomically to a path.

    `format` is `csv`, `json` or `parquet`. By default it follows the path's suffix, and is CSV for a stream.
    """
    if isinstance(destination, str | os.PathLike):
        format = format or infer_table_format(destination)
        with open_atomic(destination) as stream:
            write_table(rows, stream, format)
        return
    writers: dict[str, Callable[[FrameOrBlocks, IO[bytes]], None]] = {
        "csv": write_csv,
        "json": write_json,
        "parquet": _write_parquet,
    }
    writers[format or "csv"](rows, destination)


def _iter_blocks(rows: FrameOrBlocks) -> Iterator[pl.DataFrame]:
    return iter([rows] if isinstance(rows, pl.DataFrame) else rows)


def _prepare_csv_column(column: pl.Series) -> pl.Series:
    if column.dtype == pl.List:
        column = column.cast(pl.List(pl.String)).list.join("|")
    if column.dtype.base_type() in (pl.String, pl.Categorical, pl.Enum):
        column = escape_formula(column.cast(pl.String), is_id=column.name in ("user", "item"))
    return column.alias(escape_formula(pl.Series([column.name]), is_id=False)[0])


def _write_parquet(rows: FrameOrBlocks, stream: IO[bytes]) -> None:
    """Spool blocks to temporary files, as Polars cannot append to a Parquet file."""
    blocks = _iter_blocks(rows)
    first_block = next(blocks, pl.DataFrame())
    with tempfile.TemporaryDirectory() as directory:
        lazy_frames = [first_block.lazy()]
        for block_index, block in enumerate(blocks):
            block_path = Path(directory, str(block_index))
            block.write_ipc(block_path, compression="lz4")
            lazy_frames.append(pl.scan_ipc(block_path, glob=False))
        try:
            pl.concat(lazy_frames, how="vertical_relaxed", parallel=False).sink_parquet(stream)
        except pl.exceptions.ComputeError as error:  # how Polars reports a full disk
            raise OSError(str(error).partition("\n")[0]) from error
