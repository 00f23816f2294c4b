"""Writes a command's result as a text table, CSV, JSON or Parquet, to standard output or a file."""

import io
import json
import sys
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import get_terminal_size
from typing import Any, BinaryIO

import polars as pl

from palate.cli.terminal import escape_control_characters
from palate.cli.text_tables import format_table
from palate.exceptions import InvalidParameterError
from palate.io.writers import infer_table_format, write_table
from palate.utils.files import check_output_file, open_atomic

_ROWS_PER_TABLE = 10_000


class OutputWriter:
    """The destination of a result. The constructor validates the path, so create it before any work."""

    def __init__(self, format: str | None, path: Path | None, input_paths: Iterable[object] = ()) -> None:
        if str(path) == "-":
            path = None
        if path is None:
            default_format = "table" if sys.stdout.isatty() else "csv"
        else:
            default_format = infer_table_format(path)
        if format and default_format == "parquet":
            raise InvalidParameterError(
                "format", f"--format {format} conflicts with the Parquet file {path}. Omit --format."
            )
        self.format = format or default_format
        self.path = None if path is None else check_output_file(path, input_paths)

    def write_rows(self, rows: pl.DataFrame | Iterable[pl.DataFrame]) -> None:
        """Write one frame, or stream a sequence of frames with the same schema."""
        frames = [rows] if isinstance(rows, pl.DataFrame) else rows
        if self.format == "table":
            is_terminal = self.path is None and sys.stdout.isatty()
            max_width = get_terminal_size().columns if is_terminal else None
            self.write_text(format_table(page, max_width) for page in _iter_pages(frames))
            return
        if self.format == "csv":
            frames = map(_join_list_columns, frames)
        with self._open_stream() as stream:
            write_table(frames, stream, self.format)

    def write_json(self, record: dict[str, Any]) -> None:
        self.write_text([json.dumps(record, indent=2), "\n"])

    def write_text(self, chunks: Iterable[str]) -> None:
        with self._open_stream() as stream:
            for chunk in chunks:
                stream.write(chunk.encode())

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        if self.path is not None:
            with open_atomic(self.path) as file:
                yield file
        elif sys.stdout.isatty():
            yield _EscapingStream(sys.stdout.buffer)
        else:
            yield sys.stdout.buffer


class _EscapingStream(io.RawIOBase):
    """Forwards complete lines to a terminal, with control characters escaped."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._incomplete_line = b""

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        chunk = bytes(data)
        lines, newline, self._incomplete_line = (self._incomplete_line + chunk).rpartition(b"\n")
        self._stream.write(escape_control_characters(lines.decode()).encode() + newline)
        self._stream.flush()
        return len(chunk)


def _iter_pages(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    for frame in frames:
        if frame.is_empty():
            yield frame  # Its header is still printed.
        else:
            yield from frame.iter_slices(_ROWS_PER_TABLE)


def _join_list_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col(pl.List(pl.String)).list.join("; "))
