"""Add the side tables to ratings: item metadata, links to other sites, user features and tags."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from palate.data.interactions import Interactions
from palate.data.source import LossNote
from palate.datasets.schemas import DatasetSchema, SideTableKind, get_side_file_spec
from palate.exceptions import PalateError
from palate.ingest.discovery import DatasetFiles
from palate.ingest.item_metadata import add_imdb_ids, add_item_table
from palate.ingest.side_table_parsing import append_notes
from palate.ingest.table_options import TableOptions
from palate.ingest.tag_tables import add_tag_table
from palate.ingest.user_tables import add_user_table
from palate.io.archives import InputFile
from palate.io.readers import resolve_table_source
from palate.io.table import TableReader
from palate.parameters import DataSource, ReadOptions
from palate.utils.options import format_option
from palate.utils.progress import log_info

type SideTableLoader = Callable[[Interactions, TableReader, Interactions | None], Interactions]
_MIN_COLUMN_COUNT = 2


def add_side_information(
    ratings: Interactions,
    files: DatasetFiles | None,
    schema: DatasetSchema,
    options: ReadOptions,
    table_options: TableOptions,
    known: Interactions | None,
) -> tuple[Interactions, list[str]]:
    """Return `ratings` with its side tables, and the names of the tables that were used.

    An unreadable table raises if the caller provided it. If it was discovered in `files`, it is skipped.
    """
    items = options.get("items")
    users = options.get("users")
    if items is not None:
        ratings = replace(ratings, catalogue=None)
    steps: list[tuple[SideTableKind, SideTableLoader, DataSource | None]] = [
        ("items", add_item_table, items),
        ("links", add_item_table, None),
        ("users", partial(add_user_table, is_requested=users is not None), users),
        ("tags", add_tag_table, None),
    ]
    table_names = []
    for kind, add_table, provided_source in steps:
        if kind == "links" and (items is not None or ratings.catalogue is None):
            continue
        if provided_source is None:
            source = _discover_side_file(files, schema, kind)
        else:
            source = resolve_table_source(provided_source)
        if source is None:
            continue
        table_name = source.base_name if isinstance(source, InputFile) else f"a frame of {kind}"
        try:
            reader = table_options.open_table(
                source, get_side_file_spec(source, kind, schema), _MIN_COLUMN_COUNT
            )
            ratings = add_table(ratings, reader, known)
        except PalateError as error:
            if provided_source is not None:
                raise
            message = f"Left out the {kind} beside the ratings, as {table_name} could not be read."
            ratings = append_notes(ratings, LossNote(message, hint=str(error)))
        else:
            table_names.append(table_name)
        if isinstance(source, InputFile) and source.path and source.path not in ratings.source.files:
            input_paths = (*ratings.source.files, source.path)
            ratings = replace(ratings, source=replace(ratings.source, files=input_paths))
    if schema.has_imdb_item_ids:
        ratings = add_imdb_ids(ratings)
    return ratings, table_names


def report_unread_user_table(files: DatasetFiles, schema: DatasetSchema) -> None:
    user_file = None if schema.includes_users else files.find_side_file(schema.users)
    if user_file is not None and not user_file.is_archive_member:
        option = format_option("users", user_file.name)
        log_info(f"Did not read {user_file.name}. To use it as user features, add {option}.")


def _discover_side_file(
    files: DatasetFiles | None, schema: DatasetSchema, kind: SideTableKind
) -> InputFile | None:
    if files is None or (kind == "users" and not schema.includes_users):
        return None
    return files.find_side_file(schema.get_file_spec(kind))
