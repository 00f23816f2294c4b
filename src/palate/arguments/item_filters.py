"""The filter keywords of `recommend` and `similar`, as an `ItemFilter`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from palate.arguments.conditions import ConditionParser, normalize_name
from palate.arguments.item_references import is_path_list
from palate.arguments.limits import collect_values
from palate.arguments.years import parse_year_range
from palate.catalog.catalog import Catalog
from palate.data.id_map import cast_ids_to_string
from palate.exceptions import InvalidParameterError
from palate.parameters import ConditionOption, ExternalId, GenreOption, IdSource, YearOption
from palate.ranking.filters import ItemFilter
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.progress import warn
from palate.utils.sparse import build_csr_matrix
from palate.utils.validation import validate_integer

if TYPE_CHECKING:
    from palate.arguments.item_lists import ItemList

_MAX_GENRE_COUNT = 1000
_MAX_LISTED_GENRE_COUNT = 60


@dataclass(frozen=True, eq=False)
class ItemFilterParser:
    catalog: Catalog
    conditions: ConditionParser

    def build_eligible_mask(
        self,
        genre: GenreOption | None,
        year: YearOption | None,
        min_ratings: int | None,
        exclude: IdSource | None,
        only: IdSource | None,
        encoding: str | None,
        where: ConditionOption | None,
    ) -> Array | None:
        """Return the mask of the items that pass every filter, or None if there is no filter."""
        masks = self.conditions.build_masks(where)
        genres = [] if genre is None else collect_values("genre", genre, _MAX_GENRE_COUNT)
        if genres:
            masks.append(
                self._build_mask(np.concatenate([self._find_genre_items(str(name)) for name in genres]))
            )
        if year is not None:
            first_year, last_year = parse_year_range(year)
            masks.append((self._years >= first_year) & (self._years <= last_year))
        if min_ratings is not None:
            masks.append(
                self.catalog.ratings.item_counts >= validate_integer("min_ratings", min_ratings, 0, 2**62)
            )
        if exclude is not None:
            masks.append(~self._build_mask(self._read_known_items(exclude, "exclude", encoding)))
        if only is not None:
            masks.append(self._build_mask(self._read_known_items(only, "only", encoding)))
        return np.logical_and.reduce(masks) if masks else None

    def read_seen_items(self, seen: IdSource, users: list[ExternalId], encoding: str | None) -> IndexArray:
        """Return the items of `seen` that apply to any of `users`, which is empty for a cold-start user."""
        items = self._read_items(seen, "seen", encoding)
        if items.users is not None and users:
            user_ids = [cast_ids_to_string(pl.Series([user]))[0] for user in users]
            rows = np.flatnonzero(items.users.is_in(user_ids).to_numpy())
            items = items._replace(item_indices=items.item_indices[rows], labels=items.labels.gather(rows))
        elif items.users is not None and items.users.n_unique() > 1:
            raise InvalidParameterError(
                "seen",
                f"{format_option('seen')} holds several users, and {format_option('user')} names none. "
                "Give it items alone.",
            )
        return _select_known_items(items, "seen")

    def build_batch_filter(
        self, eligible: Array | None, seen: IdSource | None, encoding: str | None
    ) -> ItemFilter:
        """Return the filter for all users. Items of `seen` without a user are excluded for every user."""
        if seen is None:
            return ItemFilter(eligible)
        items = self._read_items(seen, "seen", encoding)
        if items.users is None:
            return ItemFilter(eligible, _select_known_items(items, "seen"))
        ratings = self.catalog.ratings
        user_indices = ratings.users.encode(items.users)
        item_indices = items.item_indices
        is_known = (user_indices != UNKNOWN_INDEX) & (item_indices != UNKNOWN_INDEX)
        if not is_known.all():
            unknown_pairs = format_count(int((~is_known).sum()), "pair")
            warn(f"{format_option('seen')}: the model does not know {unknown_pairs}.")
        user_indices = user_indices[is_known]
        counts = np.bincount(user_indices, minlength=len(ratings.users))
        return ItemFilter(
            eligible, excluded_by_user=build_csr_matrix(user_indices, item_indices[is_known], counts)
        )

    def _read_known_items(self, source: Any, option: str, encoding: str | None) -> IndexArray:
        """Return the items of `source`. Several paths give the union of their files."""
        from palate.ingest.id_lists import is_table

        parts = []
        for entry in collect_values(option, source) if is_path_list(source) else [source]:
            items = self._read_items(entry, option, encoding)
            parts.append(
                _select_known_items(items, option, requires_match=option == "only" and is_table(entry))
            )
        return np.concatenate(parts)

    def _read_items(self, source: Any, option: str, encoding: str | None) -> ItemList:
        from palate.arguments.item_lists import read_item_list  # An unfiltered list imports no table reader.

        return read_item_list(self.catalog, source, option, encoding)

    def _build_mask(self, item_indices: Array) -> Array:
        mask = np.zeros(len(self.catalog.ratings.items), bool)
        mask[item_indices] = True
        return mask

    def _find_genre_items(self, name: str) -> Array:
        key = normalize_name(name)
        matches = [items for genre, items in self._items_by_genre.items() if normalize_name(genre) == key]
        if not matches:
            choices = ", ".join(sorted(self._items_by_genre)[:_MAX_LISTED_GENRE_COUNT])
            raise InvalidParameterError("genre", f"There is no genre called {name!r}. Choose from {choices}.")
        return np.concatenate(matches)

    @cached_property
    def _items_by_genre(self) -> dict[str, Array]:
        genres = self._get_required_column("genres", "genre")
        rows = genres.to_frame().with_row_index().explode("genres").drop_nulls()
        return {name: group["index"].to_numpy() for (name,), group in rows.group_by("genres")}

    @cached_property
    def _years(self) -> Array:
        return self._get_required_column("year", "year").fill_null(-1).to_numpy()

    def _get_required_column(self, name: str, option: str) -> pl.Series:
        column = self.catalog.get_column(name)
        if column is None:
            raise InvalidParameterError(
                option,
                f"The model's items have no {name}, so it cannot filter by that. "
                f"Fit it with a catalogue ({format_option('items')}) that has a column `{name}`.",
            )
        return column


def _select_known_items(items: ItemList, option: str, *, requires_match: bool = False) -> IndexArray:
    """Warn about unknown ids. An exclusion also covers every item that an ambiguous row may refer to."""
    is_unknown = items.item_indices == UNKNOWN_INDEX
    if is_unknown.any() and not items.has_titles:
        example = items.labels[int(is_unknown.argmax())]
        if requires_match and is_unknown.all():
            raise InvalidParameterError(
                option,
                f"{format_option(option)} has no item that the model knows. Is {example!r} an item's id?",
            )
        unknown_ids = format_count(int(is_unknown.sum()), "id")
        warn(f"{format_option(option)}: the model does not know {unknown_ids}, such as {example!r}.")
    known_items = items.item_indices[~is_unknown]
    return known_items if option == "only" else np.append(known_items, items.ambiguous_items)
