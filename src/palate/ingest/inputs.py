"""Resolve a data set name, a path or a frame to open tables and their schema."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from palate.data.source import Source
from palate.datasets import movielens
from palate.datasets.schemas import (
    GENERIC_SCHEMA,
    JESTER_SCHEMA,
    MOVIELENS_CITATION,
    RATING_MATRIX_SCHEMA,
    DatasetSchema,
    detect_schema,
)
from palate.exceptions import DataFormatError, PalateError
from palate.ingest.column_mapping import RATING_ROLES
from palate.ingest.discovery import DatasetFiles, find_dataset_files
from palate.ingest.matrices import is_rating_matrix
from palate.ingest.special_formats import concatenate_netflix_files, is_jester_matrix
from palate.ingest.table_options import TableOptions
from palate.io.table import Table, TableReader
from palate.parameters import DataSource


@dataclass(frozen=True)
class OpenDataset:
    """A data set of which only the first rows of the first table have been read."""

    source: Source
    schema: DatasetSchema
    files: DatasetFiles | None  # None for a frame.
    preview: Table  # Of the first table.
    readers: Iterator[TableReader]  # One per table, each opened when the iterator reaches it.


def open_dataset(data: DataSource, options: TableOptions) -> OpenDataset:
    source, location = _locate_dataset(data)
    files = location if isinstance(location, DatasetFiles) else None
    schema = GENERIC_SCHEMA if files is None else files.schema
    table_sources: Iterable[DataSource]
    if files is None:
        table_sources = [location]
    elif schema.layout == "netflix":
        table_sources = concatenate_netflix_files(files.rating_files)
    else:
        table_sources = files.rating_files
    readers = (options.open_table(table, schema.ratings, len(RATING_ROLES)) for table in table_sources)
    first_reader = next(readers)
    preview = first_reader.preview
    refined_schema = _refine_schema(schema, preview, options)
    return OpenDataset(source, refined_schema, files, preview, chain([first_reader], readers))


def _locate_dataset(data: DataSource) -> tuple[Source, DatasetFiles | DataSource]:
    """Return the provenance of `data`, and its files or its frame."""
    if not isinstance(data, str | os.PathLike):
        return Source("the frame"), data
    if data == "sample":
        return Source("sample", MOVIELENS_CITATION), movielens.load_sample()
    name = os.fspath(data)
    if data in movielens.MD5_BY_NAME and not _is_local_dataset(name):
        return Source(name, MOVIELENS_CITATION), find_dataset_files(movielens.fetch_dataset(name))
    is_bare_name = name.replace("-", "").replace("_", "").isalnum()
    if is_bare_name and not os.path.lexists(name):
        raise DataFormatError(
            f"There is no file or data set called {name}. The names are {', '.join(movielens.DATASET_NAMES)}."
        )
    files = find_dataset_files(name)
    return Source(name, files.schema.citation), files


def _is_local_dataset(name: str) -> bool:
    """Return whether a directory such as `ml-1m` holds the extracted data set, and not a run's output."""
    try:
        return Path(name).exists() and find_dataset_files(name).schema is not GENERIC_SCHEMA
    except PalateError:
        return False


def _refine_schema(schema: DatasetSchema, preview: Table, options: TableOptions) -> DatasetSchema:
    """Detect the schemas that only the parsed rows reveal."""
    if schema is GENERIC_SCHEMA:
        if not options.column_spec.names and is_jester_matrix(preview):
            schema = JESTER_SCHEMA
        else:
            schema = detect_schema("", ",".join(preview.frame.columns), [])
    if schema.layout == "long" and is_rating_matrix(preview, options.column_spec):
        return RATING_MATRIX_SCHEMA
    return schema
