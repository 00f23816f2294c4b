"""Record how the training ratings were read, and apply that to later input for the same model."""

from dataclasses import replace

from palate.data.source import ReadDefaults
from palate.exceptions import PalateError
from palate.ingest.column_mapping import PAIR_ROLES, ColumnSpec, map_columns
from palate.io.archives import InputFile
from palate.io.csv_reader import iter_text_blocks
from palate.io.csv_sniffer import SEPARATORS
from palate.io.table import Table


def record_columns(
    defaults: ReadDefaults, preview: Table, column_mapping: dict[str, str], column_spec: ColumnSpec
) -> ReadDefaults:
    """Return `defaults` with the `column_mapping` that `column_spec` gave for the table `preview`."""
    indices = {role: preview.frame.columns.index(column) for role, column in column_mapping.items()}
    return replace(
        defaults,
        column_count=preview.frame.width,
        column_indices=indices if defaults.is_file or not preview.has_header else {},
        column_names=column_mapping if preview.has_header else {},
        ignores_time=column_spec.headers_by_role.get("time") == "",
        date_order=column_spec.date_order,
    )


def select_encoding(file: InputFile, defaults: ReadDefaults) -> str | None:
    """Return the training file's encoding, unless `file` is valid UTF-8."""
    if defaults.encoding is None:
        return None
    try:
        for _ in iter_text_blocks(file, None):
            pass
    except PalateError:
        return defaults.encoding
    return None


def select_separator(file: InputFile, defaults: ReadDefaults) -> str | None:
    """Return the training file's separator, if the first line of `file` uses it."""
    if defaults.separator is None:
        return None
    separator_count = file.prefix.partition("\n")[0].count(defaults.separator)
    if defaults.separator in SEPARATORS and separator_count != defaults.column_count - 1:
        return None  # It may be part of a cell, and detection covers these separators.
    return defaults.separator if separator_count else None


def resolve_columns(
    preview: Table,
    column_spec: ColumnSpec,
    required_roles: tuple[str, ...],
    optional_roles: tuple[str, ...],
    defaults: ReadDefaults | None,
    is_file: bool,
) -> dict[str, str]:
    """Return the column of each role: from `column_spec`, or else from `defaults`, or else by detection."""

    def map_with(spec: ColumnSpec) -> dict[str, str]:
        return map_columns(preview, spec, required_roles, optional_roles)

    if defaults is None or column_spec.listed or column_spec.headers_by_role:
        return map_with(column_spec)
    columns = preview.frame.columns
    time_override = {"time": ""} if defaults.ignores_time else {}
    if preview.has_header:
        matches = {role: preview.find_column(name) for role, name in defaults.column_names.items()}
        headers_by_role = {
            role: name
            for role, name in matches.items()
            if name and role in (*required_roles, *optional_roles)
        }
        headers_by_role = headers_by_role if set(required_roles) <= set(headers_by_role) else {}
        return map_with(ColumnSpec(headers_by_role=headers_by_role | time_override))
    indices = defaults.column_indices
    has_same_width = len(columns) == defaults.column_count
    # The order of a table with a header says nothing about a table of another width.
    if not indices or is_file != defaults.is_file or (defaults.column_names and not has_same_width):
        return map_with(column_spec)
    headers_by_role = {role: columns[index] for role, index in indices.items() if index < len(columns)}
    has_default_order = [indices.get(role) for role in ("user", "item", "rating")] == [0, 1, 2]
    if set(required_roles) <= set(headers_by_role) and (
        has_same_width or (required_roles != PAIR_ROLES and not has_default_order)
    ):
        return map_with(ColumnSpec(headers_by_role=headers_by_role))
    column_mapping = map_with(column_spec)
    if indices["item"] < indices["user"]:
        column_mapping |= {"user": column_mapping["item"], "item": column_mapping["user"]}
    return column_mapping
