"""Parsing that the item, user and tag tables share."""

from dataclasses import replace

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions, has_metadata
from palate.data.side_tables import align_rows_to_indices
from palate.data.source import LossNote
from palate.io.cell_escaping import unescape_formula
from palate.io.cell_parsing import get_text_column
from palate.io.table import TOTAL_ROW_PATTERN, Table
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.formatting import format_count


def append_notes(ratings: Interactions, *notes: str) -> Interactions:
    return replace(ratings, source=replace(ratings.source, notes=(*ratings.source.notes, *notes)))


def align_side_table(
    id_map: IdMap,
    external_ids: pl.Series,
    frame: pl.DataFrame,
    table_name: str,
    role: str,
    known_ids: IdMap | None,
) -> tuple[IdMap, pl.DataFrame, list[str]]:
    """Return `id_map` extended by the new `external_ids`, `frame` with one row per index, and notes."""
    has_values = pl.Series(has_metadata(frame))
    external_ids = external_ids.filter(has_values)
    frame = frame.filter(has_values)
    ends_with_total = (
        external_ids.dtype == pl.String and external_ids.tail(1).str.contains(TOTAL_ROW_PATTERN).any()
    )
    if ends_with_total and id_map.get_index(external_ids[-1]) == UNKNOWN_INDEX:
        external_ids = external_ids.scatter(len(external_ids) - 1, None)
    extended_id_map = id_map.extend(external_ids)
    indices = extended_id_map.encode(external_ids)
    notes: list[str] = []
    if skipped_count := len(indices) - len(np.unique(indices[indices != UNKNOWN_INDEX])):
        notes.append(
            LossNote(
                f"Skipped {format_count(skipped_count, 'row')} "
                f"with a missing or repeated {role} in {table_name}."
            )
        )
    if known_ids is None and not ((indices != UNKNOWN_INDEX) & (indices < len(id_map))).any():
        notes.append(
            LossNote(f"No {role} in {table_name} has a rating here. Ids must be spelt alike: 007 is not 7.")
        )
    return extended_id_map, align_rows_to_indices(frame, indices, len(extended_id_map)), notes


def read_normalized_text(table: Table, column: str) -> pl.Series:
    """Return `column` as NFC-normalized text, with null for a missing value."""
    text = get_text_column(table, column).replace("", None)
    # Normalization is slow, and ASCII needs none.
    non_ascii_rows = (text.str.len_bytes() > text.str.len_chars()).arg_true()
    text = text.scatter(
        non_ascii_rows, text.gather(non_ascii_rows).str.normalize("NFC").str.replace_all("\u00a0", " ")
    )
    return (
        text if table.is_typed else unescape_formula(text.replace(["NA", "NULL", "\\N"], None), is_id=False)
    )
