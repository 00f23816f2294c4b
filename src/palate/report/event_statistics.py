"""Per-user, per-item and per-session statistics of an event log."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.report.pseudonyms import make_user_labels
from palate.report.statistics import gather_item_metadata
from palate.utils.arrays import MISSING_TIMESTAMP


@dataclass(frozen=True, eq=False)
class EventStatistics:
    """Descriptive statistics of `log`, each computed on first use."""

    log: Interactions

    @cached_property
    def user_labels(self) -> pl.Series:
        return make_user_labels(self.log)

    @cached_property
    def users(self) -> pl.DataFrame:
        """The columns `user`, `events` and distinct `items`, for each user with an event."""
        columns = {
            "user": self.user_labels,
            "events": self.log.user_counts.astype(np.int64),
            "items": np.diff(self.log.user_item_matrix.indptr).astype(np.int64),
        }
        return pl.DataFrame(columns).filter(pl.col("events") > 0)

    @cached_property
    def items(self) -> pl.DataFrame:
        """The columns `item`, any `title`, `events` and distinct `users`, by descending event count."""
        log = self.log
        counts = log.item_counts.astype(np.int64)
        item_indices = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        user_counts = np.bincount(log.user_item_matrix.indices, minlength=len(log.items))
        titles = [column for column in gather_item_metadata(log, item_indices) if column.name == "title"]
        items = pl.DataFrame([log.items.external_ids.gather(item_indices).alias("item"), *titles])
        return items.with_columns(events=counts[item_indices], users=user_counts[item_indices])

    @cached_property
    def times(self) -> pl.Series:
        """The UTC time of each event that has one."""
        timestamps = self.log.timestamps
        if timestamps is None:
            timestamps = np.empty(0, np.int64)
        return pl.from_epoch(pl.Series("time", timestamps[timestamps != MISSING_TIMESTAMP]))

    @cached_property
    def event_types(self) -> pl.DataFrame | None:
        """The `events`, their `share`, and the distinct `users` and `items` of each `event` type."""
        log = self.log
        if log.event_types is None:
            return None
        rows = pl.DataFrame({"event": log.event_types, "users": log.user_indices, "items": log.item_indices})
        table = rows.group_by("event").agg(
            pl.len().alias("events"),
            (pl.len() / len(log)).alias("share"),
            pl.col("users", "items").n_unique(),
        )
        table = table.sort("events", "event", descending=[True, False])
        return table.with_columns(event=pl.Series(log.event_type_names).gather(table["event"]))

    @cached_property
    def sessions(self) -> pl.DataFrame | None:
        """The `user` index, `events` and distinct `items` of each session. Session ids are omitted."""
        log = self.log
        if log.session_indices is None:
            return None
        rows = pl.DataFrame(
            {"session": log.session_indices, "user": log.user_indices, "item": log.item_indices}
        )
        sessions = rows.group_by("session").agg(pl.first("user"), events=pl.len(), items=pl.n_unique("item"))
        return sessions.drop("session")

    @property
    def pair_count(self) -> int:
        return len(self.log.user_item_matrix.indices)
