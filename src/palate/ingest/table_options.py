"""The options that decide how a table is opened and how its columns are mapped to roles."""

import os
from dataclasses import dataclass, replace

from palate.data.interactions import Interactions
from palate.data.source import ReadDefaults
from palate.datasets.schemas import KNOWN_HEADERS, FileSpec, resolve_dialect
from palate.ingest.column_mapping import ColumnSpec, parse_columns
from palate.ingest.read_defaults import resolve_columns, select_encoding, select_separator
from palate.io.archives import InputFile
from palate.io.readers import open_table_reader
from palate.io.table import CsvDialect, Table, TableReader
from palate.parameters import DataSource, ReadOptions


@dataclass(frozen=True)
class TableOptions:
    """The caller's `columns`, `separator` and `encoding`, with a model's `defaults` as the fallback."""

    column_spec: ColumnSpec
    separator: str | None
    encoding: str | None
    defaults: ReadDefaults | None
    is_file: bool

    @classmethod
    def from_read_options(
        cls, data: DataSource, known: Interactions | None, options: ReadOptions
    ) -> TableOptions:
        defaults = None if known is None else known.source.read_defaults
        column_spec = parse_columns(options.get("columns"))
        if defaults is not None and column_spec.date_order is None:
            column_spec = replace(column_spec, date_order=defaults.date_order)
        is_file = isinstance(data, str | os.PathLike)
        return cls(column_spec, options.get("separator"), options.get("encoding"), defaults, is_file)

    def derive_side_table_options(self) -> TableOptions:
        """Return the options for a side table, which shares the encoding but not the separator."""
        defaults = None if self.defaults is None else ReadDefaults(encoding=self.defaults.encoding)
        return replace(self, separator=None, defaults=defaults)

    def open_table(self, source: DataSource, file_spec: FileSpec, min_column_count: int) -> TableReader:
        """Open `source`, which is an `InputFile` or a frame."""
        defaults = self.defaults or ReadDefaults()
        dialect = CsvDialect()
        if isinstance(source, InputFile):
            separator = self.separator or select_separator(source, defaults)
            encoding = self.encoding or select_encoding(source, defaults)
            dialect = resolve_dialect(source, file_spec, separator, encoding)
        header_names = {*KNOWN_HEADERS, *self.column_spec.names, *defaults.column_names.values()}
        return open_table_reader(source, header_names, dialect, min_column_count)

    def map_columns(
        self, preview: Table, required_roles: tuple[str, ...], optional_roles: tuple[str, ...] = ("time",)
    ) -> dict[str, str]:
        """Return the column name of each required role, and of each optional role that has a column."""
        return resolve_columns(
            preview, self.column_spec, required_roles, optional_roles, self.defaults, self.is_file
        )
