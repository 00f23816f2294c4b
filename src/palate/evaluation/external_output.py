"""Reads another system's output, predictions or lists, and aligns it with the test data."""

import os
from dataclasses import dataclass

import numpy as np
import polars as pl

from palate.data.id_map import IdMap
from palate.data.interactions import Interactions
from palate.data.source import ReadDefaults
from palate.datasets.schemas import ANY_FILE, COLUMN_ALIASES
from palate.evaluation.ranking_metrics import RankedLists
from palate.evaluation.targets import Targets
from palate.exceptions import DataFormatError
from palate.ingest.column_mapping import ColumnSpec
from palate.ingest.table_options import TableOptions
from palate.io.cell_parsing import read_ids, read_numbers
from palate.io.readers import resolve_table_source
from palate.io.table import Table
from palate.parameters import DataSource
from palate.utils.arrays import UNKNOWN_INDEX, FloatArray
from palate.utils.formatting import format_count, truncate_repr
from palate.utils.progress import log_info, warn

_VALUE_ALIASES = {
    "rank": ("rank", "ranking", "position", "pos"),
    "prediction": ("prediction", "predicted", "pred", "predictedrating", "predrating", "est", "estimate"),
    "score": ("score", "scores", "relevance"),
}
_HEADER_HINT = (
    "Its first line must name the columns: user,item,prediction or user,rank,item or user,item,score."
)


@dataclass(frozen=True, eq=False)
class ExternalOutput:
    """The rows of a file, with the columns user, item and any of rank, prediction and score."""

    table: Table
    columns: dict[str, str]  # By role.

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def has_predictions(self) -> bool:
        """Whether the rows are rating predictions. With a rank, they are lists."""
        return "prediction" in self.columns and "rank" not in self.columns

    def read_ids(self, role: str, known_ids: IdMap) -> pl.Series:
        return read_ids(self.table, self.columns[role], known_ids)

    def read_values(self, role: str) -> pl.Series:
        return pl.Series(read_numbers(self.table, self.columns[role], role), nan_to_null=True)


def read_external_output(
    data: DataSource, test: Interactions, separator: str | None, encoding: str | None
) -> ExternalOutput:
    """Read `data`. The test file's `separator`, `encoding` and id headers apply only where they fit."""
    test_headers = {} if test.source.read_defaults is None else test.source.read_defaults.column_names
    id_headers: dict[str, str] = {
        role: test_headers[role] for role in ("user", "item") if role in test_headers
    }
    defaults = ReadDefaults(separator=separator, encoding=encoding, column_count=3, column_names=id_headers)
    options = TableOptions(ColumnSpec(), None, None, defaults, isinstance(data, str | os.PathLike))
    reader = options.open_table(resolve_table_source(data), ANY_FILE, 2)
    columns = _map_columns(reader.preview, id_headers)
    table = reader.read_all(columns.values())
    if table.frame.is_empty():
        raise DataFormatError(f"{table.name} has no rows to evaluate. Check the file.")
    for note in table.notes:
        log_info(note)
    return ExternalOutput(table, columns)


def align_predictions(
    output: ExternalOutput, test: Interactions, train: Interactions | None
) -> tuple[FloatArray, dict[str, int]]:
    """Return a prediction for each test row, and counts. The mean training rating fills the gaps."""
    rows = pl.DataFrame(
        {
            "user": test.users.encode(output.read_ids("user", test.users)),
            "item": test.items.encode(output.read_ids("item", test.items)),
            "prediction": output.read_values("prediction"),
        }
    )
    test_pairs = pl.DataFrame({"user": test.user_indices, "item": test.item_indices})
    matched = rows.drop_nulls().join(test_pairs, ["user", "item"], "semi", maintain_order="left")
    if matched.is_empty():
        raise DataFormatError(
            f"{output.name} has no prediction for any pair of {test.source.name}. Check that the ids agree."
        )
    distinct = matched.unique(["user", "item"], keep="last", maintain_order=True)
    predictions = test_pairs.join(distinct, ["user", "item"], "left", maintain_order="left")["prediction"]
    counts = {
        "missing_predictions": predictions.null_count(),
        "duplicate_predictions": len(matched) - len(distinct),
        "unused_rows": len(rows) - len(matched),
    }
    if train is None or train.values is None:
        source = "the mean prediction"
        fallback = float(distinct["prediction"].to_numpy().mean())
    else:
        source = "the mean training rating"
        fallback = float(train.values.mean(dtype=np.float64))
    if count := counts["missing_predictions"]:
        warn(
            f"{output.name} has no prediction for {format_count(count, 'test row')}. "
            f"Used {source}, {fallback:.4g}."
        )
    if count := counts["duplicate_predictions"]:
        warn(f"{output.name} repeats {format_count(count, 'pair')}. Used the last prediction of each.")
    if count := counts["unused_rows"]:
        log_info(f"{output.name}: {format_count(count, 'row')} had no prediction for a test pair.")
    return predictions.fill_null(fallback).to_numpy(), counts


def align_lists(output: ExternalOutput, targets: Targets) -> tuple[RankedLists, dict[str, int]]:
    """Return the lists in the indices of `targets`, and counts. No defect of the file raises a metric."""
    user_ids = output.read_ids("user", targets.users)
    item_ids = output.read_ids("item", targets.items)
    user_indices = targets.users.encode(user_ids)
    item_indices = targets.items.extend(item_ids).encode(item_ids)
    role = next((role for role in ("rank", "score", "prediction") if role in output.columns), None)
    values = pl.Series(np.zeros(len(user_ids))) if role is None else output.read_values(role)
    if role == "rank" and (values < 0).any():
        row = (values < 0).arg_true()[0]
        raise DataFormatError(
            f"{output.table.format_location(row)}: the rank {values[row]:g} is negative. Fix it."
        )
    rows = pl.DataFrame({"user": user_indices, "item": item_indices, "value": values})
    is_complete = user_ids.is_not_null() & item_ids.is_not_null() & values.is_not_null()
    rows = rows.filter(is_complete, pl.col("user") != UNKNOWN_INDEX)
    if rows.is_empty():
        raise DataFormatError(f"{output.name} has no list for any test user. Check that the user ids agree.")

    is_scored = role in ("score", "prediction")
    rows = _rank_by_score(rows, targets) if is_scored else _rank_by_position(rows, has_ranks=role == "rank")
    # A duplicate keeps its rank as a miss, so the items after it do not move up.
    pair_keys = pl.col("user").cast(pl.Int64) * (1 << 32) + pl.col("item")
    distinct = rows.filter(pair_keys.is_first_distinct())
    lists = RankedLists(*(distinct[name].to_numpy() for name in ("user", "rank", "item")))

    has_list = np.bincount(lists.user_indices, minlength=len(targets.users)) > 0
    counts = {
        "missing_users": int(np.count_nonzero(~has_list[targets.known_users])),
        "missing_new_users": int(np.count_nonzero(~has_list[targets.new_users])),
        "duplicate_items": len(rows) - len(distinct),
        "incomplete_rows": int((~is_complete).sum()),
    }
    if count := counts["missing_users"]:
        warn(f"{output.name} has no list for {format_count(count, 'test user')}. Counted as misses.")
    if count := counts["missing_new_users"]:
        log_info(f"{output.name} has no list for {format_count(count, 'new user')}. Counted as misses there.")
    if count := counts["duplicate_items"]:
        warn(f"{output.name} has {format_count(count, 'duplicate item')} within lists. Counted as misses.")
    if count := counts["incomplete_rows"]:
        warn(f"{output.name}: skipped {format_count(count, 'row')} with an empty cell.")
    fits_test_pairs = len(distinct) <= len(targets.user_indices)
    if fits_test_pairs and UNKNOWN_INDEX not in targets.find_pairs(lists.user_indices, lists.item_indices):
        warn(
            f"{output.name} lists only test pairs. If no other items were ranked, the metrics are higher "
            "than they would be over all items."
        )
    return lists, counts


def _rank_by_score(rows: pl.DataFrame, targets: Targets) -> pl.DataFrame:
    """Put targets last among equal scores: files of candidates often have the target first."""
    pair_indices = targets.find_pairs(rows["user"].to_numpy(), rows["item"].to_numpy())
    rows = rows.with_columns(is_target=np.append(targets.is_relevant, False)[pair_indices])
    rows = rows.sort("user", "value", "is_target", descending=[False, True, False], maintain_order=True)
    return _number_rows(rows)


def _rank_by_position(rows: pl.DataFrame, has_ranks: bool) -> pl.DataFrame:
    """Number each list from 1. Equal ranks keep the order of the file, and a skipped rank stays empty."""
    rows = _number_rows(rows.sort("user", "value", maintain_order=True))
    if not has_ranks:
        return rows
    stated_ranks = pl.col("value").clip(upper_bound=1 << 40).cast(pl.Int64) + (pl.col("value").min() < 1)
    rows = rows.with_columns(gap=(stated_ranks - pl.col("rank")).clip(lower_bound=0))
    if not rows["gap"].cast(pl.Boolean).any():
        return rows
    log_info("Some lists skip ranks. The skipped ranks count as misses.")
    return rows.with_columns(pl.col("rank") + pl.col("gap").cum_max().over("user"))


def _number_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `rank` to `rows`, which are sorted by user."""
    user_indices = rows["user"].to_numpy()
    lengths = np.bincount(user_indices)
    starts = np.cumsum(lengths) - lengths
    return rows.with_columns(rank=np.arange(1, len(rows) + 1) - starts[user_indices])


def _map_columns(preview: Table, id_headers: dict[str, str]) -> dict[str, str]:
    if not preview.has_header:
        raise DataFormatError(f"{preview.name} is not a model, and has no header. {_HEADER_HINT}")
    aliases = {role: (*COLUMN_ALIASES[role], id_headers.get(role, role)) for role in ("user", "item")}
    columns = {
        role: column
        for role, names in (aliases | _VALUE_ALIASES).items()
        if (column := preview.find_column(*names))
    }
    if not set(columns) & set(_VALUE_ALIASES) and (column := preview.find_column(*COLUMN_ALIASES["rating"])):
        columns["prediction"] = column
    # Only a bare table of users and items is in list order: any other column might be the score.
    has_order = bool(set(columns) & set(_VALUE_ALIASES)) or preview.frame.width == 2
    if "user" not in columns or "item" not in columns or not has_order:
        names = ", ".join(map(truncate_repr, preview.frame.columns[:12]))
        raise DataFormatError(f"{preview.name} is not a model, and has the columns {names}. {_HEADER_HINT}")
    return columns
