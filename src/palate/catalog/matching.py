"""Convert one user's export to item indices and ratings on a model's scale."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from palate.catalog.identification import NEWER_THAN_CATALOG_REASON, ItemResolver
from palate.catalog.item_lookup import ItemLookup
from palate.data.id_map import cast_ids_to_string
from palate.data.ratings import Ratings, Scale, parse_scale
from palate.exceptions import InvalidParameterError
from palate.utils.arrays import (
    MISSING_TIMESTAMP,
    UNKNOWN_INDEX,
    Array,
    FloatArray,
    IndexArray,
    TimestampArray,
)
from palate.utils.formatting import format_count, format_html_table
from palate.utils.options import format_option

if TYPE_CHECKING:  # Importing the file readers would slow down start-up.
    from palate.catalog.export_tables import Export

_RELATIVE_SCALE_TOLERANCE = 1e-6  # A model's scale has been rounded to float32.
_STAR_SCALE = Scale(1, 5)  # Takes the role of the scale for a model of events, which has none.


@dataclass(frozen=True, eq=False, repr=False)
class Match:
    """One user's ratings, matched to a model's items."""

    catalog: ItemLookup
    item_indices: IndexArray  # Ascending.
    ratings: FloatArray  # On the model's scale. For a model of events, NaN where a row has none.
    timestamps: TimestampArray | None  # None unless some rating has a date.
    rows: Array  # Each rating's row in the export, which orders equal timestamps.
    seen_item_indices: IndexArray  # Seen but not rated, or candidates for an unmatched row.
    row_count: int
    unmatched: pl.DataFrame  # Columns title, year, rating (on `scale`) and reason.
    site: str | None
    scale: Scale | None  # Of the export. None if neither it nor the model has one.

    @property
    def chronological_order(self) -> Array:
        """The positions in `matched`, oldest first: by timestamp, and then by row."""
        if self.timestamps is None:
            return np.argsort(self.rows, kind="stable")
        return np.lexsort((self.rows, self.timestamps))

    @property
    def is_disliked(self) -> Array:
        """For a model of events, a mask of the ratings below half of the highest, which are not events."""
        max_rating = np.nanmax(self.ratings, initial=0) if self.scale is None else _STAR_SCALE.high
        return (self.ratings <= 0) | (self.ratings < max_rating / 2)

    @property
    def matched(self) -> pl.DataFrame:
        ratings = pl.Series("rating", self.ratings, nan_to_null=True)
        return self.catalog.get_ids_and_titles(self.item_indices).hstack([ratings])

    @property
    def watched(self) -> pl.DataFrame:
        return self.catalog.get_ids_and_titles(self.seen_item_indices)

    @property
    def newer(self) -> int:
        """The number of unmatched rows whose year is after every year in the catalog."""
        return self.unmatched["reason"].to_list().count(NEWER_THAN_CATALOG_REASON)

    @property
    def summary(self) -> str:
        text = f"Matched {self.row_count - len(self.unmatched):,} of {format_count(self.row_count, 'row')}"
        if self.site:
            text += f" of the {self.site} export"
        if newer_count := self.newer:
            verb = "is" if newer_count == 1 else "are"
            text += f"; {newer_count:,} {verb} {NEWER_THAN_CATALOG_REASON}"
        data = self.catalog.ratings
        if isinstance(data, Ratings) and self.scale != data.scale:
            text += f". Ratings of {self.scale} became {data.scale}"
        return f"{text}."

    def __repr__(self) -> str:
        return f"Match({self.summary})"

    def _repr_html_(self) -> str:
        return format_html_table("Match", {"summary": self.summary}) + self.unmatched._repr_html_()


def match_export(resolver: ItemResolver, export: Export, scale: Any) -> Match:
    """`scale` defaults to that of the export's site, and then to the model's."""
    data = resolver.catalog.ratings
    model_scale = data.scale if isinstance(data, Ratings) else None
    export_scale = (export.scale or model_scale) if scale is None else parse_scale(scale)
    if export_scale is None:
        ratings = export.rows["rating"].cast(pl.Float32).to_numpy()
    else:
        ratings = _rescale_ratings(export, export_scale, model_scale or _STAR_SCALE)
    item_by_row, reason_by_row, candidate_items = resolver.identify_rows(export)
    is_matched = item_by_row != UNKNOWN_INDEX
    is_unrated = np.isnan(ratings)
    # For a model of events, a row with no rating is an event too.
    rated_rows = np.flatnonzero(is_matched & ~is_unrated)
    unrated_rows = np.flatnonzero(is_matched & is_unrated & (model_scale is None))
    # Reversed, so that `np.unique` selects each item's last rating.
    rated_rows = np.append(unrated_rows, rated_rows)[::-1]
    rated_items, first_occurrences = np.unique(item_by_row[rated_rows], return_index=True)
    seen_items = np.setdiff1d(np.append(item_by_row[is_matched], candidate_items), rated_items)
    rows = rated_rows[first_occurrences]
    timestamps = export.rows["time"].fill_null(MISSING_TIMESTAMP).to_numpy()[rows]
    return Match(
        catalog=resolver.catalog,
        item_indices=rated_items,
        ratings=ratings[rows],
        timestamps=None if (timestamps == MISSING_TIMESTAMP).all() else timestamps,
        rows=rows,
        seen_item_indices=seen_items.astype(np.int32),
        row_count=len(item_by_row),
        unmatched=_build_unmatched_table(export, reason_by_row),
        site=export.site,
        scale=export_scale,
    )


def _rescale_ratings(export: Export, source: Scale, target: Scale) -> FloatArray:
    """Map each row's rating linearly from the `source` scale to `target`. An unrated row gives NaN."""
    ratings = export.rows["rating"].to_numpy()
    tolerance = _RELATIVE_SCALE_TOLERANCE * max(abs(source.low), abs(source.high))
    invalid_rows = np.flatnonzero((ratings < source.low - tolerance) | (ratings > source.high + tolerance))
    if len(invalid_rows):
        row = int(invalid_rows[0])
        raise InvalidParameterError(
            "ratings",
            f"{export.format_location(row)}: the rating {ratings[row]:g} is outside the scale {source}. "
            f"Correct it, or give your lowest and highest rating as {format_option('scale')}.",
        )
    if source != target:
        ratings = target.low + (ratings - source.low) * (target.high - target.low) / (
            source.high - source.low
        )
    return ratings.astype(np.float32)


def _build_unmatched_table(export: Export, reason_by_row: dict[int, str]) -> pl.DataFrame:
    """A row with no title shows its first id instead."""
    rows = export.rows[np.fromiter(reason_by_row, np.int64)]
    titles = rows["title"]
    if titles.has_nulls():
        external_ids = [cast_ids_to_string(rows[name]) for name in ("imdb", "tmdb", "isbn", "goodreads")]
        titles = rows.select(pl.coalesce("title", "item", *external_ids))["title"]
    reasons = pl.Series("reason", reason_by_row.values(), pl.String)
    return pl.DataFrame([titles, rows["year"], rows["rating"], reasons])
