"""The Look-up section: a search box over the items."""

import polars as pl

from palate.report.statistics import make_display_titles
from palate.report.study import Section

_MAX_SEARCHABLE_ITEMS = 60_000  # About 3 MB of HTML.


def build_section(items: pl.DataFrame, number_columns: list[str], introduction: str = "") -> Section:
    """`items` has `item`, `number_columns` and an optional `title`, in descending order of popularity."""
    searchable_items = items.head(_MAX_SEARCHABLE_ITEMS)
    search_table = searchable_items.select(pl.col("item").cast(pl.String), *number_columns)
    omissions = []
    if "title" in items:
        search_table.insert_column(0, make_display_titles(searchable_items))
    else:
        omissions.append("No catalogue provides titles, so items are searched by id.")
    if searchable_items.height < items.height:
        omissions.append(
            f"Only the {_MAX_SEARCHABLE_ITEMS:,} most popular of {items.height:,} items are in the page. "
            "See the table “per_item” for the rest."
        )
    return Section("Look-up", introduction, search_table=search_table, omissions=omissions)
