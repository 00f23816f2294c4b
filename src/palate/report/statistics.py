"""Per-user, per-item and per-day statistics, from which most of the report's tables are aggregated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.models.bias.model import join_sorted_genres
from palate.report.binning import compute_group_sums
from palate.report.pseudonyms import make_user_labels
from palate.utils.arrays import MISSING_TIMESTAMP, Array, IndexArray

NO_GENRE_LABEL = "(no genre)"
METADATA_COLUMNS = ("title", "genres", "year")
SECONDS_PER_DAY = 86_400
_WEIGHTED_MEAN = (pl.col("mean") * pl.col("ratings")).sum() / pl.col("ratings").sum()


@dataclass(frozen=True, eq=False)
class RatingStatistics:
    """Descriptive statistics of `ratings`, each computed on first use."""

    ratings: Ratings

    @cached_property
    def user_labels(self) -> pl.Series:
        return make_user_labels(self.ratings)

    @cached_property
    def users(self) -> pl.DataFrame:
        """The columns `index`, `user`, `ratings`, `mean` and `sd`, for each user with a rating."""
        return self._summarize_entities("user", self.user_labels, self.ratings.user_indices)

    @cached_property
    def items(self) -> pl.DataFrame:
        """Like `users`, for items, followed by the available `METADATA_COLUMNS`."""
        items = self._summarize_entities("item", self.ratings.items.external_ids, self.ratings.item_indices)
        return items.hstack(gather_item_metadata(self.ratings, items["index"].to_numpy()))

    @cached_property
    def mean(self) -> float:
        return float(self.ratings.values.mean(dtype=np.float64))

    @cached_property
    def std(self) -> float:
        """The sample standard deviation, from the within-item and between-item sums of squares."""
        within_items = (pl.col("ratings") - 1) * pl.col("sd").fill_null(0) ** 2
        between_items = pl.col("ratings") * (pl.col("mean") - self.mean) ** 2
        sum_of_squares = self.items.select((within_items + between_items).sum()).item()
        return float(sum_of_squares / max(len(self.ratings) - 1, 1)) ** 0.5

    @cached_property
    def value_counts(self) -> pl.DataFrame:
        """Each distinct `rating`, ascending, and its count in `ratings`."""
        values, counts = np.unique(self.ratings.values, return_counts=True)
        return pl.DataFrame({"rating": widen_to_float64(values), "ratings": counts})

    @cached_property
    def timestamped_rows(self) -> Array | slice | None:
        """A mask or slice of the rows that have a timestamp, or None if there are none."""
        if self.ratings.timestamps is None:
            return None
        has_timestamp = self.ratings.timestamps != MISSING_TIMESTAMP
        if has_timestamp.all():
            return slice(None)
        return has_timestamp if has_timestamp.any() else None

    @property
    def timestamps(self) -> Array:
        """The Unix seconds of `timestamped_rows`."""
        if self.ratings.timestamps is None or self.timestamped_rows is None:
            return np.empty(0, np.int64)
        return self.ratings.timestamps[self.timestamped_rows]

    @cached_property
    def days(self) -> pl.DataFrame:
        """The columns `day` (since 1970), `ratings` and `mean`, per day with a rating. Needs timestamps."""
        day_offsets = self.timestamps // SECONDS_PER_DAY
        first_day = day_offsets.min()
        day_offsets -= first_day
        return compute_group_means(day_offsets, self.ratings.values[self.timestamped_rows], "day", first_day)

    @property
    def density(self) -> float:
        """The fraction of the user-item matrix that is observed."""
        return len(self.ratings) / (self.users.height * self.items.height)

    def select_most_rated_items(self, item_count: int) -> pl.DataFrame:
        return self.items.sort("ratings", descending=True, maintain_order=True).head(item_count)

    def find_user_rows(self, user_indices: Array) -> Array:
        """Return the row indices of all ratings by these users."""
        is_selected = np.zeros(len(self.ratings.users), bool)
        is_selected[user_indices] = True
        return np.flatnonzero(is_selected[self.ratings.user_indices])

    def _summarize_entities(self, entity: str, labels: pl.Series, indices: IndexArray) -> pl.DataFrame:
        group_sums = compute_group_sums(indices, self.ratings.values, len(labels))
        rated_indices = np.flatnonzero(group_sums[0])
        counts, sums, squared_sums = (column[rated_indices] for column in group_sums)
        degrees_of_freedom = np.where(counts > 1, counts - 1, np.nan)
        variances = (squared_sums - sums**2 / counts).clip(0) / degrees_of_freedom
        return pl.DataFrame(
            {
                "index": rated_indices,
                entity: labels.gather(rated_indices),
                "ratings": counts,
                "mean": sums / counts,
                "sd": pl.Series(np.sqrt(variances), nan_to_null=True),
            }
        )


@dataclass(frozen=True, eq=False)
class RatingTotals:
    """Statistics of the whole data, which is the union of the disjoint `parts`."""

    parts: Sequence[RatingStatistics]

    @property
    def rating_count(self) -> int:
        return sum(len(part.ratings) for part in self.parts)

    @cached_property
    def user_count(self) -> int:
        ratings = [part.ratings for part in self.parts]  # Their id maps may differ.
        user_ids = [part.users.external_ids.filter(part.user_counts > 0).cast(pl.String) for part in ratings]
        return pl.concat(user_ids).n_unique()

    @cached_property
    def items(self) -> pl.DataFrame:
        """The string `item`, `ratings`, `mean` and any `title`, by descending count."""
        items = pl.concat(
            [part.items.with_columns(pl.col("item").cast(pl.String)) for part in self.parts],
            how="diagonal_relaxed",
        )
        columns = [pl.col("ratings").sum(), _WEIGHTED_MEAN]
        if "title" in items:
            columns.append(pl.col("title").drop_nulls().first())
        if len(self.parts) > 1:
            items = items.group_by("item", maintain_order=True).agg(columns)
        return items.sort("ratings", descending=True, maintain_order=True)

    @property
    def mean(self) -> float:
        return float(self.items.select(_WEIGHTED_MEAN).item())

    @property
    def density(self) -> float:
        return self.rating_count / (self.user_count * self.items.height)


def compute_group_means(group_indices: Array, values: Array, key_column: str, first_key: int) -> pl.DataFrame:
    """Return the key (`first_key` + group index), `ratings` and `mean` of each non-empty group."""
    counts, sums, _ = compute_group_sums(group_indices, values, group_indices.max() + 1)
    groups = np.flatnonzero(counts)
    means = sums[groups] / counts[groups]
    return pl.DataFrame({key_column: groups + first_key, "ratings": counts[groups], "mean": means})


def aggregate_means(groups: pl.DataFrame, key_column: str) -> pl.DataFrame:
    """Merge the rows that share a key into `items` (their number), `ratings` and the weighted `mean`."""
    grouped = groups.drop_nulls(key_column).group_by(key_column)
    return grouped.agg(pl.len().alias("items"), pl.col("ratings").sum(), _WEIGHTED_MEAN).sort(key_column)


def gather_item_metadata(ratings: Interactions, item_indices: Array) -> list[pl.Series]:
    """Return the `METADATA_COLUMNS` that are not all null for these items. Genres are joined by `|`."""
    if ratings.catalogue is None:
        return []
    columns = []
    for name in METADATA_COLUMNS:
        if name not in ratings.catalogue:
            continue
        column = ratings.catalogue[name].gather(item_indices)
        if name == "genres":
            column = join_sorted_genres(column).replace("", None)
        if column.null_count() < len(column):
            columns.append(column)
    return columns


def make_item_table(ratings: Interactions, item_indices: Array) -> pl.DataFrame:
    """Return the `item` ids and, if the catalogue has a title for any of them, their `title`."""
    items = ratings.items.external_ids.gather(item_indices).alias("item").to_frame()
    for column in gather_item_metadata(ratings, item_indices):
        if column.name == "title":
            return items.with_columns(make_display_titles(items.with_columns(column)))
    return items


def make_display_titles(items: pl.DataFrame) -> pl.Series:
    """Return each item's title, or `Item ID` where it has none."""
    fallback_titles = "Item " + items["item"].cast(pl.String)
    titles = items["title"].fill_null(fallback_titles) if "title" in items else fallback_titles
    return titles.alias("title")


def widen_to_float64(values: Array) -> pl.Series:
    """Convert float32 `values` through their shortest decimal representation, so that 0.1 stays 0.1."""
    return pl.Series(values).cast(pl.String).cast(pl.Float64)
