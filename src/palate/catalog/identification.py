"""Resolve each row of an export to an item, from its ids, title, year and author.

A wrong match is worse than none, so an ambiguous or conflicting row stays unmatched.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from palate.catalog.books import have_common_author, parse_isbn_keys
from palate.catalog.item_lookup import ItemLookup
from palate.catalog.title_index import TitleHit
from palate.catalog.title_normalization import VariantType, split_year
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray

if TYPE_CHECKING:  # Importing the file readers would slow down start-up.
    from palate.catalog.export_tables import Export

NEWER_THAN_CATALOG_REASON = "newer than the catalogue"
_NOT_FOUND_REASON = "not in the catalogue"
_EXTERNAL_ID_NAMES = ("imdb", "tmdb", "goodreads", "isbn")
_MAX_NEAR_SEARCHES = 2000  # Each scans many titles, and an export may have 200,000 rows.

type Entry = dict[str, Any]  # An export's row, as `_parse_entry` returns it.


class Identification(NamedTuple):
    item_indices: IndexArray  # One for each row, or UNKNOWN_INDEX.
    reason_by_row: dict[int, str]  # Why each unmatched row has no item.
    candidate_indices: IndexArray  # Items that the unmatched rows may refer to.


class _RowResult(NamedTuple):
    """With no `reason`, `items` holds the one match. Otherwise it holds the candidates."""

    items: list[int]
    reason: str | None = None


class _IdIndex(NamedTuple):
    id_by_item: Array  # 0 where an item has none.
    sorted_items: IndexArray  # By id, then by descending rating count.
    sorted_ids: Array


@dataclass(frozen=True, eq=False)
class ItemResolver:
    catalog: ItemLookup

    def identify_rows(self, export: Export) -> Identification:
        rows = export.rows
        # In a site's export, the `item` column has the site's numbering and only confirms a title.
        uses_model_ids = export.site is None
        title_index = self.catalog.title_index
        item_ids = rows["item"]
        if uses_model_ids and title_index is None and item_ids.null_count() == len(rows):
            item_ids = rows["title"]
        id_items = np.full(len(rows), UNKNOWN_INDEX, np.int32)
        if item_ids.null_count() < len(rows):
            id_items = self.catalog.ratings.items.encode(item_ids)
        items_by_id_name = self._look_up_external_ids(rows)

        needs_resolution = rows["title"].is_not_null().to_numpy() & (title_index is not None)
        for external_items in items_by_id_name.values():
            needs_resolution |= external_items != UNKNOWN_INDEX
        item_indices = np.where(~needs_resolution & uses_model_ids, id_items, UNKNOWN_INDEX).astype(np.int32)
        reason_by_row = dict.fromkeys(
            np.flatnonzero(item_indices == UNKNOWN_INDEX).tolist(), _NOT_FOUND_REASON
        )
        candidates: list[int] = []
        near_search_count = 0
        entries = rows.rows(named=True) if needs_resolution.any() else []
        for row in np.flatnonzero(needs_resolution).tolist():
            entry = _parse_entry(entries[row])
            item_by_id_name = {
                name: int(external_items[row]) for name, external_items in items_by_id_name.items()
            }
            result = self._resolve_entry(entry, item_by_id_name, int(id_items[row]), uses_model_ids)
            if result.reason == _NOT_FOUND_REASON and near_search_count < _MAX_NEAR_SEARCHES:
                near_search_count += 1
                result = self._find_near_titles(entry)
            if result.reason is None:
                item_indices[row] = result.items[0]
                del reason_by_row[row]
            else:
                reason_by_row[row] = result.reason
                candidates += result.items
        return Identification(item_indices, reason_by_row, np.array(candidates, np.int32))

    def _resolve_entry(
        self, entry: Entry, item_by_id_name: dict[str, int], id_item: int, uses_model_ids: bool
    ) -> _RowResult:
        for id_name, item in item_by_id_name.items():
            if item != UNKNOWN_INDEX and self._is_id_match_consistent(entry, id_name, item):
                return _RowResult([item])
        if entry["is_non_film"]:
            return _RowResult([], "not a film")
        result = self._resolve_title(entry, id_item, uses_model_ids)
        imdb_item = item_by_id_name.get("imdb", UNKNOWN_INDEX)
        if imdb_item != UNKNOWN_INDEX and result.reason is not None:
            return self._reject_with_candidates("in conflict with its IMDb id, which is that of", [imdb_item])
        return result

    def _is_id_match_consistent(self, entry: Entry, id_name: str, item: int) -> bool:
        """Return whether the rest of `entry` is compatible with the `item` that has its `id_name`."""
        if id_name in ("goodreads", "isbn"):
            # Editions differ in title, language and year, so either the title or the author suffices.
            return self._compare_titles(entry, item) is not False or bool(self._compare_authors(entry, item))
        if id_name == "tmdb":
            # TMDB numbers series and films separately, so one id can belong to one of each.
            if entry["is_non_film"] or self._compare_ids(entry, "imdb", item) is False:
                return False
            return self._compare_titles(entry, item) is not False
        same_tmdb_id = self._compare_ids(entry, "tmdb", item)
        same_title = same_tmdb_id or self._compare_titles(entry, item)
        if same_title or same_tmdb_id is False:
            return bool(same_title)
        return same_title is None or self._may_be_translation(entry, item)

    def _may_be_translation(self, entry: Entry, item: int) -> bool:
        """A different title may be a translation, unless the year differs too or it names another item."""
        title_index = self.catalog.title_index
        assert title_index is not None
        if (title_index.compute_year_gap(item, entry["year"]) or 0) > 1:
            return False
        return not title_index.select_best_items(title_index.find_hits(entry["titles"][-1]), entry["year"])

    def _resolve_title(self, entry: Entry, id_item: int, uses_model_ids: bool) -> _RowResult:
        title_index = self.catalog.title_index
        if title_index is None or not entry["titles"]:
            if uses_model_ids and id_item != UNKNOWN_INDEX:
                return _RowResult([id_item])
            return _RowResult([], _NOT_FOUND_REASON)
        year = entry["year"]
        hits = [hit for title in entry["titles"] for hit in title_index.find_hits(title)]
        hits = [hit for hit in hits if not self._is_contradicted(entry, hit.item_index)]
        items = title_index.select_best_items(hits, year)
        if not items and entry["author"]:
            # The year may be that of another edition.
            same_author_hits = [
                TitleHit(hit.item_index, min(hit.variant_type, VariantType.NO_ARTICLE))
                for hit in hits
                if self._compare_authors(entry, hit.item_index)
            ]
            items = title_index.select_best_items(same_author_hits, None)
        if id_item != UNKNOWN_INDEX:
            items = self._apply_item_id(entry, id_item, hits, items, uses_model_ids)
        if len(items) == 1:
            return _RowResult(items)
        if items:
            return self._reject_with_candidates("ambiguous:", items)
        if title_index.is_newer_than_catalog(year):
            return _RowResult([], NEWER_THAN_CATALOG_REASON)
        if hits and not year:
            return self._reject_with_candidates(
                "unsure: give the year, if this is", [hit.item_index for hit in hits]
            )
        return _RowResult([], _NOT_FOUND_REASON)

    def _apply_item_id(
        self, entry: Entry, id_item: int, hits: list[TitleHit], title_items: list[int], uses_model_ids: bool
    ) -> list[int]:
        """Combine `id_item`, which has the row's `item` id, with the `title_items` that match its title."""
        title_index = self.catalog.title_index
        assert title_index is not None
        if entry["item"] == entry["title"]:  # One text, which is an id and may be a title too.
            return list(dict.fromkeys([id_item, *title_items]))
        is_hit = any(hit.item_index == id_item for hit in hits)
        if is_hit and (title_index.compute_year_gap(id_item, entry["year"]) or 0) <= 1:
            return [id_item]
        if uses_model_ids and not title_items and self._compare_titles(entry, id_item) is not False:
            return [id_item]
        return title_items

    def _find_near_titles(self, entry: Entry) -> _RowResult:
        title_index = self.catalog.title_index
        if title_index is None:
            return _RowResult([], _NOT_FOUND_REASON)
        items = [
            item for title in entry["titles"] for item in title_index.find_near_items(title, entry["year"])
        ]
        items = [item for item in items if not self._is_contradicted(entry, item)]
        if not items:
            return _RowResult([], _NOT_FOUND_REASON)
        return self._reject_with_candidates("unsure: a near title is", items)

    def _reject_with_candidates(self, reason: str, items: list[int]) -> _RowResult:
        items = list(dict.fromkeys(items))
        return _RowResult(items, f"{reason} {self.catalog.format_items(items, '; ')}")

    def _is_contradicted(self, entry: Entry, item: int) -> bool:
        """Other ids prove nothing by differing: TMDB replaces its ids, and each edition has an ISBN."""
        return self._compare_ids(entry, "imdb", item) is False or self._compare_authors(entry, item) is False

    # Each comparison returns None if the row or the item lacks the value.

    def _compare_ids(self, entry: Entry, id_name: str, item: int) -> bool | None:
        if not entry[id_name] or id_name not in self._id_indexes:
            return None
        item_id = int(self._id_indexes[id_name].id_by_item[item])
        return item_id == entry[id_name] if item_id else None

    def _compare_titles(self, entry: Entry, item: int) -> bool | None:
        title_index = self.catalog.title_index
        if title_index is None or not entry["titles"] or not title_index.has_title(item):
            return None
        return any(title_index.is_similar(item, title) for title in entry["titles"])

    def _compare_authors(self, entry: Entry, item: int) -> bool | None:
        authors = self.catalog.get_column("author") if entry["author"] else None
        if authors is None or not authors[item]:
            return None
        return have_common_author(entry["author"], authors[item])

    def _look_up_external_ids(self, rows: pl.DataFrame) -> dict[str, IndexArray]:
        """Return each row's item index, for each kind of id that both `rows` and the catalog have."""
        items_by_id_name = {}
        for name in _EXTERNAL_ID_NAMES:
            if rows[name].null_count() == len(rows):
                continue
            index = self._isbn_index if name == "isbn" else self._id_indexes.get(name)
            if index is None:
                continue
            id_column = parse_isbn_keys(rows[name]) if name == "isbn" else rows[name]
            row_ids = id_column.fill_null(0).to_numpy()
            items = index.sorted_items.take(np.searchsorted(index.sorted_ids, row_ids), mode="clip")
            is_found = (row_ids != 0) & (index.id_by_item[items] == row_ids)
            items_by_id_name[name] = np.where(is_found, items, UNKNOWN_INDEX)
        return items_by_id_name

    @cached_property
    def _id_indexes(self) -> dict[str, _IdIndex]:
        columns = {name: self.catalog.get_column(name) for name in ("imdb", "tmdb", "goodreads")}
        return {name: self._build_id_index(ids) for name, ids in columns.items() if ids is not None}

    @cached_property
    def _isbn_index(self) -> _IdIndex:
        """Without an `isbn` column, the item ids themselves may be ISBNs."""
        isbns = self.catalog.get_column("isbn")
        if isbns is None:
            isbns = self.catalog.ratings.items.external_ids
        return self._build_id_index(parse_isbn_keys(isbns))

    def _build_id_index(self, ids: pl.Series) -> _IdIndex:
        id_by_item = ids.fill_null(0).to_numpy()
        sorted_items = np.lexsort((-self.catalog.ratings.item_counts, id_by_item)).astype(np.int32)
        return _IdIndex(id_by_item, sorted_items, id_by_item[sorted_items])


def _parse_entry(row: Entry) -> Entry:
    """Add `titles`, the title and original title without years, and take a missing year from the title."""
    titles = [split_year(row[field])[0] for field in ("title", "original_title") if row[field] is not None]
    return row | {"titles": titles, "year": row["year"] or split_year(row["title"])[1]}
