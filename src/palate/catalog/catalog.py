"""A model's item catalog: lookup by id or title, and matching of exports."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from palate.catalog.identification import Identification, ItemResolver
from palate.catalog.item_lookup import ItemLookup
from palate.catalog.matching import Match, match_export

if TYPE_CHECKING:  # Importing the file readers would slow down start-up.
    from palate.catalog.export_tables import Export


class Catalog(ItemLookup):
    def match(self, export: Export, scale: Any = None) -> Match:
        """Match the rows of `export` to items, and convert its ratings from `scale` to the model's."""
        return match_export(self._resolver, export, scale)

    def identify(self, export: Export) -> Identification:
        """Match the rows of `export` to items, ignoring its ratings."""
        return self._resolver.identify_rows(export)

    @cached_property
    def _resolver(self) -> ItemResolver:
        return ItemResolver(self)
