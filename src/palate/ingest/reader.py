"""Read ratings or events from a file, a directory, an archive, a frame or a data set name.

The pipeline is `inputs` (open the tables), `blocks` (convert them to long format), `builder` (parse the
blocks into arrays, then validate and deduplicate) and `side_information` (add metadata, features and tags).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Unpack

import polars as pl

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings, Scale, parse_scale
from palate.data.source import LossNote, ReadDefaults
from palate.data.validation import check_within_scale
from palate.datasets.schemas import ANY_FILE, GENERIC_SCHEMA
from palate.datasets.synthetic import simulate
from palate.datasets.synthetic_events import simulate_events
from palate.ingest.blocks import iter_interaction_blocks
from palate.ingest.builder import InteractionsBuilder, create_empty_batch
from palate.ingest.column_mapping import PAIR_ROLES, describe_column_mapping
from palate.ingest.feedback import (
    apply_target,
    check_unread_ratings,
    convert_feedback,
    map_interaction_columns,
    resolve_feedback,
)
from palate.ingest.inputs import OpenDataset, open_dataset
from palate.ingest.item_attributes import add_log_attributes
from palate.ingest.item_metadata import add_inline_metadata
from palate.ingest.read_defaults import record_columns
from palate.ingest.row_metadata import attach_row_metadata
from palate.ingest.side_information import add_side_information, report_unread_user_table
from palate.ingest.table_options import TableOptions
from palate.io.cell_parsing import read_ids
from palate.io.readers import resolve_table_source
from palate.io.timestamp_parsing import format_date_range, read_time_series
from palate.parameters import ColumnsOption, DataSource, Feedback, ReadOptions, ScaleOption
from palate.utils.forking import check_fork_safety
from palate.utils.progress import log_info, warn

_SIMULATOR_BY_NAME: dict[str, Callable[[], Interactions]] = {
    "simulated": simulate,
    "simulated-events": simulate_events,
}


def read(
    data: DataSource,
    *,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: Scale | ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> Interactions:
    """Read a data set name, a file, a directory, an archive, or a Polars, pandas or Arrow frame.

    Returns `Ratings` if the table has ratings that differ, and otherwise an event log.

    Args:
        items: Item metadata, `item[,title,genres,year]`, instead of the catalogue beside the ratings.
        users: User features, `user,...`. Without it, only the user table of a known data set is read.
        columns: The column mapping: `"item,user,rating"` by position, or `{"user": "who"}` by name.
        separator: The column separator of the ratings file. By default it is detected.
        encoding: The encoding of the files, if it is not UTF-8.
        scale: The lowest and highest rating, such as `(1, 5)`. By default, the range of the ratings.
        feedback: `implicit` reads every row as an event and ignores ratings; `explicit` requires ratings.
        target: The event type to predict, such as `purchase`. By default, every type.
    """
    options = ReadOptions(
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        feedback=feedback,
        target=target,
    )
    return _read_interactions(data, None, options, scale)


def read_batch(data: DataSource | None, known: Interactions, **options: Unpack[ReadOptions]) -> Interactions:
    """Read an update, test ratings or a holdout for a model whose training data is `known`.

    Unlike `read`, this reads no file beside `data`, spells ids as `known` does, defaults to the columns,
    separator and encoding of `known`, and returns empty ratings for a table with no rows. Ratings are checked
    only against `scale`, if it is provided: the caller checks them against the model's scale. The feedback
    and the target are those of `known`. With no `data`, the batch holds only `items` and `users`.
    """
    return _read_interactions(data, known, options, options.get("scale"))


def read_pairs(
    data: DataSource,
    known: Interactions | None = None,
    *,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> pl.DataFrame:
    """Return the columns user, item and, if there is one, time (Unix seconds), with every input row in order.

    With `known`, the training data of a model, ids and defaults follow it as in `read_batch`.
    """
    if isinstance(data, Interactions):
        return (
            replace(data, nanoseconds=None)
            .to_frame()
            .select(pl.selectors.by_name(*PAIR_ROLES, "time", require_all=False))
        )
    options = ReadOptions(columns=columns, separator=separator, encoding=encoding)
    table_options = TableOptions.from_read_options(data, known, options)
    reader = table_options.open_table(resolve_table_source(data), ANY_FILE, len(PAIR_ROLES))
    column_mapping = table_options.map_columns(reader.preview, PAIR_ROLES)
    table = reader.read_all(column_mapping.values())
    id_maps = {} if known is None else {"user": known.users, "item": known.items}
    pairs = pl.DataFrame(
        {role: read_ids(table, column_mapping[role], id_maps.get(role)) for role in PAIR_ROLES}
    )
    _report_notes(table.notes)
    if "time" not in column_mapping:
        return pairs
    date_order = table_options.column_spec.date_order
    return pairs.with_columns(time=read_time_series(table, column_mapping["time"], date_order))


def _read_interactions(
    data: DataSource,
    known: Interactions | None,
    options: ReadOptions,
    scale_option: Scale | ScaleOption | None,
) -> Interactions:
    check_fork_safety()
    table_options = TableOptions.from_read_options(data, known, options)
    scale = None if scale_option is None else parse_scale(scale_option)
    feedback = resolve_feedback(options.get("feedback"), options.get("target"), scale is not None, known)
    if data is None and known is not None:
        data = create_empty_batch(known, scale)
    schema = GENERIC_SCHEMA
    files = None
    attributes = None
    format_summary = ""
    if isinstance(data, Interactions):
        result = _apply_scale(convert_feedback(data, feedback), scale)
    elif isinstance(data, str) and data in _SIMULATOR_BY_NAME:
        result = _apply_scale(convert_feedback(_SIMULATOR_BY_NAME[data](), feedback), scale)
    else:
        dataset = open_dataset(data, table_options)
        result, attributes, format_summary = _parse_dataset(dataset, table_options, scale, feedback, known)
        files = dataset.files
        if files is not None:
            schema = dataset.schema
            if known is not None and files.is_single_file:
                files = replace(files, sibling_files=[])

    result = apply_target(result, options.get("target"), known)
    side_options = table_options.derive_side_table_options()
    inline_catalog = None if isinstance(data, Interactions) else result.catalogue
    if inline_catalog is not None:  # Read the item tables apart from it, as a split rebuilds it.
        result = replace(result, catalogue=inline_catalog.clear(len(inline_catalog)))
    result, side_table_names = add_side_information(result, files, schema, options, side_options, known)
    if isinstance(data, Interactions):
        result = result if options.get("items") is None else result.freeze_catalog()
    else:
        result = attach_row_metadata(result, inline_catalog, has_named_table=options.get("items") is not None)
    if attributes is not None or side_table_names:
        result = add_log_attributes(result, attributes, known)
    if known is not None:  # A batch keeps the model's spelling of its attributes.
        result = result.freeze_catalog()

    if isinstance(data, Interactions):
        _report_notes(result.source.notes[len(data.source.notes) :])
    else:
        side_summary = f"; with {', '.join(side_table_names)}" if side_table_names else ""
        date_range = format_date_range(result.timestamps)
        log_info(
            f"{result.source.name}: {result.describe()}{format_summary}{_describe_feedback(result)}"
            f"{date_range}{side_summary}."
        )
        _report_notes(result.source.notes)
    if options.get("users") is None and files is not None:
        report_unread_user_table(files, schema)
    return result


def _describe_feedback(data: Interactions) -> str:
    """Return the summary line's clause for a log. For ratings, `describe` already gives their scale."""
    if data.feedback == "explicit":
        return ""
    target = "" if data.target_event is None else f", with target {data.target_event}"
    return f"; implicit feedback{target}{'' if data.is_ordered else ', in no order'}"


def _parse_dataset(
    dataset: OpenDataset,
    options: TableOptions,
    scale: Scale | None,
    feedback: Feedback | None,
    known: Interactions | None,
) -> tuple[Interactions, pl.DataFrame | None, str]:
    """Return the data, its items' attributes, and the summary line's text on the schema and the columns."""
    preview = dataset.preview
    column_mapping: dict[str, str] = {}
    notes: list[str] = []
    if dataset.schema.layout == "long":
        column_mapping = map_interaction_columns(preview, options, feedback)
        notes = [] if feedback else check_unread_ratings(preview, column_mapping, options)
    builder = InteractionsBuilder(dataset.source.name, options.column_spec.date_order, feedback, known)
    for block in iter_interaction_blocks(dataset, options, feedback, builder.id_dtypes):
        builder.add_block(block)
    data, attributes = builder.build(scale, dataset.schema)

    rating_files = [] if dataset.files is None else dataset.files.rating_files
    source = replace(
        dataset.source,
        notes=(*preview.notes, *notes, *builder.notes),
        files=tuple(dict.fromkeys(file.path for file in rating_files if file.path)),
        is_scale_provided=scale is not None,
    )
    details = [f"{dataset.schema.name} layout"] if dataset.schema.name else []
    if column_mapping:
        unused_roles = ("rating",) if data.feedback == "implicit" else ("session", "event", "weight")
        column_mapping = {role: column for role, column in column_mapping.items() if role not in unused_roles}
        defaults = ReadDefaults(dataset.files is not None, options.separator, options.encoding)
        source = replace(
            source, read_defaults=record_columns(defaults, preview, column_mapping, options.column_spec)
        )
        details += describe_column_mapping(preview, column_mapping, options.column_spec)
    data = replace(data, source=source)
    if builder.metadata_blocks:
        metadata = pl.concat(builder.metadata_blocks, how="vertical_relaxed")
        data = add_inline_metadata(data, preview, metadata, known)
    return data, attributes, f" ({', '.join(details)})" if details else ""


def _apply_scale(ratings: Interactions, scale: Scale | None) -> Interactions:
    if scale is None or not isinstance(ratings, Ratings):
        return ratings
    check_within_scale(ratings.values, scale, lambda row: f"{ratings.source.name}, row {row + 1:,}")
    if ratings.superseded is not None:
        earlier_ratings = ratings.superseded["values"].to_numpy()
        check_within_scale(earlier_ratings, scale, lambda _: f"{ratings.source.name}, a repeated pair")
    return replace(ratings, scale=scale, source=replace(ratings.source, is_scale_provided=True))


def _report_notes(notes: Sequence[str]) -> None:
    for note in notes:
        if isinstance(note, LossNote):
            warn(f"{note} {note.hint}".rstrip())
        else:
            log_info(note)
