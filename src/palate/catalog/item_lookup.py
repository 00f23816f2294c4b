"""Convert between item indices and the ids and titles that users see."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from palate.catalog.title_index import TitleHit, TitleIndex
from palate.catalog.title_normalization import VariantType, split_year
from palate.data.id_map import gather_columns
from palate.data.interactions import Interactions
from palate.exceptions import UnknownItemError
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray
from palate.utils.progress import log_info

_MAX_LISTED_ITEM_COUNT = 8


@dataclass(frozen=True, eq=False)
class ItemLookup:
    """The items of `ratings`, by id and by title. Indexes are built on first use."""

    ratings: Interactions

    @cached_property
    def title_index(self) -> TitleIndex | None:
        metadata = self.ratings.catalogue
        if metadata is None or "title" not in metadata:
            return None
        return TitleIndex(metadata, self.ratings.item_counts)

    def get_column(self, name: str) -> pl.Series | None:
        metadata = self.ratings.catalogue
        return None if metadata is None else metadata.get_column(name, default=None)

    def get_ids_and_titles(self, item_indices: IndexArray) -> pl.DataFrame:
        """Return the columns `item` and `title`."""
        return pl.DataFrame(gather_columns(self._ids_and_titles, item_indices))

    def get_display_names(self, item_indices: IndexArray) -> list[str]:
        """Return each item's title, or its id if it has none."""
        item_ids, titles = self.get_ids_and_titles(item_indices)
        return [
            str(item_id) if title is None else title for item_id, title in zip(item_ids, titles, strict=True)
        ]

    def format_items(self, item_indices: list[int], separator: str) -> str:
        """Format the first few items as `title [id 7]`, for a message."""
        listed_items = np.array(item_indices[:_MAX_LISTED_ITEM_COUNT], np.int32)
        item_ids = self.ratings.items.decode(listed_items)
        names = self.get_display_names(listed_items)
        entries = [f"{name} [id {item_id}]" for name, item_id in zip(names, item_ids, strict=True)]
        if len(item_indices) > len(listed_items):
            entries.append(f"and {len(item_indices) - len(listed_items):,} more")
        return separator.join(entries)

    def find_item(self, id_or_title: Any) -> int:
        """Return the index of the item with this id, or else of the only item with this title.

        Raises:
            UnknownItemError: If no item matches, or several do.
        """
        item_index = self.ratings.items.get_index(id_or_title)
        if item_index != UNKNOWN_INDEX:
            if isinstance(id_or_title, str):
                self._log_title_collision(id_or_title, item_index)
            return item_index
        if self.title_index is None:
            raise UnknownItemError(
                "item", f"The model has no item {id_or_title!r}, and no titles. Give an id that it knows."
            )
        matches = self._find_by_title(str(id_or_title))
        if len(matches) == 1:
            return matches[0]
        if matches:
            listing = self.format_items(matches, "\n  ")
            raise UnknownItemError(
                "item",
                f"Several items are called {id_or_title!r}. Give the year or the id of one:\n  {listing}",
            )
        suggestions = self.title_index.search(str(id_or_title), _MAX_LISTED_ITEM_COUNT).tolist()
        hint = "Check the spelling."
        if suggestions:
            hint = "Did you mean:\n  " + self.format_items(suggestions, "\n  ")
        raise UnknownItemError("item", f"No item has the id or the title {id_or_title!r}. {hint}")

    @cached_property
    def _ids_and_titles(self) -> pl.DataFrame:
        item_ids = self.ratings.items.external_ids
        titles = self.get_column("title")
        if titles is None:
            titles = pl.repeat(None, len(item_ids), dtype=pl.String, eager=True)
        return pl.DataFrame({"item": item_ids, "title": titles}).rechunk()

    def _find_by_title(self, text: str) -> list[int]:
        if self.title_index is None:
            return []
        title, year = split_year(text)
        hits = self.title_index.find_hits(title)
        if items := self.title_index.select_best_items(hits, year):
            return items
        # The caller sees which item was selected, so a partial title such as "Borat" is a safe fallback.
        relaxed_hits = [TitleHit(hit.item_index, VariantType.NO_ARTICLE) for hit in hits]
        return self.title_index.select_best_items(relaxed_hits, year)

    def _log_title_collision(self, item_id: str, item_index: int) -> None:
        """Log if `item_id` is also the title of other items."""
        # Scan first, since most ids are not titles and the title index is slow to build.
        titles = self._ids_and_titles["title"]
        if not (titles.str.starts_with(f"{item_id} (") | (titles == item_id)).any():
            return
        matches = self._find_by_title(item_id)
        if matches and item_index not in matches:
            listing = self.format_items(matches, "; ")
            log_info(f"Took {item_id} as an id. For {listing}, give its id or add its year.")
