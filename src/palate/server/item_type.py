"""Infer what a model's items are, so that the page offers only the imports that can match them."""

from typing import Literal

import polars as pl

type ItemType = Literal["film", "book", "item"]

_BOOK_COLUMNS = {"isbn", "goodreads", "author"}
_FILM_COLUMNS = {"imdb", "tmdb"}
_FILM_GENRES = {"comedy", "drama"}


def infer_item_type(metadata: pl.DataFrame | None, genres: list[str]) -> ItemType:
    if metadata is None:
        return "item"
    columns = {column.name for column in metadata if column.count() > 0}
    if columns & _FILM_COLUMNS:
        return "film"
    if columns & _BOOK_COLUMNS:
        return "book"
    if "title" not in columns:
        return "item"
    has_year_suffix = metadata["title"].drop_nulls().str.contains(r"\(\d{4}\)\s*$")
    if 2 * has_year_suffix.sum() > len(has_year_suffix) or _FILM_GENRES.issubset(map(str.lower, genres)):
        return "film"
    return "item"
