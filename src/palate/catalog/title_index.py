"""Exact, fuzzy and keyword lookup of items by title."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from palate.catalog.title_normalization import (
    MAIN_TITLE_PATTERN,
    MAX_TITLE_LENGTH,
    VariantType,
    generate_variants,
    split_year,
)
from palate.utils.arrays import Array, IndexArray

_MIN_SUGGESTION_SCORE = 70  # Of 100.
_MIN_MISSPELLING_SCORE = 88  # Of 100, for a title that is probably the same.
_MAX_FUZZY_CANDIDATE_COUNT = 200
_MAX_NEAR_YEAR_GAP = 2
_SEARCHABLE_YEARS = range(1880, 2100)
_STOP_WORDS = frozenset(("the", "a", "an", "and", "of", "vol", "part", "episode", "chapter"))
# These rank after a year gap of 0 or 1.
_PARTIAL_TITLE_COST = 2
_UNKNOWN_YEAR_COST = 3


class TitleHit(NamedTuple):
    item_index: int
    variant_type: int


class _Variants(NamedTuple):
    """Parallel lists with one entry for each variant of each title."""

    item_indices: list[int]
    types: list[int]
    texts: list[str]


class _YearVariants(NamedTuple):
    """Parallel lists with one entry for each full or alternative title of one year."""

    item_indices: list[int]
    texts: list[str]
    keyword_sets: list[frozenset[str]]


class TitleIndex:
    """An index of the titles in `metadata`, which has one row per item. `rating_counts` breaks ties."""

    def __init__(self, metadata: pl.DataFrame, rating_counts: Array) -> None:
        titles_and_years = [split_year(title) for title in metadata["title"].to_list()]
        self._titles = [title for title, _ in titles_and_years]
        title_years = pl.Series([year for _, year in titles_and_years], dtype=pl.Int32)
        # The year column may hold the release year in one country, so both years count. 0 is unknown.
        column_years = metadata.get_column("year", default=title_years)
        self._years = np.stack(
            [years.fill_null(0).to_numpy() for years in (title_years, column_years)], axis=1
        )
        self._rating_counts = rating_counts
        self._max_year = int(self._years.max(initial=0))

    def find_hits(self, title: str) -> list[TitleHit]:
        """Return every item that shares a variant with `title`, which has no year."""
        item_indices, variant_types, _ = self._variants
        last_row_by_key, previous_rows = self._hash_chains
        hits = []
        for query_type, text in generate_variants(title):
            row = last_row_by_key.get(_make_key(text), -1)
            while row >= 0:
                # "The Batman" matches "Batman" only if the year agrees.
                is_article_dropped = query_type == VariantType.NO_ARTICLE
                hit_type = VariantType.PARTIAL if is_article_dropped else max(query_type, variant_types[row])
                hits.append(TitleHit(item_indices[row], hit_type))
                row = previous_rows[row]
        return hits

    def select_best_items(self, hits: Sequence[TitleHit], year: int | None) -> list[int]:
        """Return the items of lowest match cost, most rated first. Several mean an ambiguous title."""
        costs = [
            (cost, hit.item_index)
            for hit in hits
            if (cost := self._compute_match_cost(hit, year)) is not None
        ]
        if not costs:
            return []
        min_cost, _ = min(costs)
        return self._sort_by_popularity({item for cost, item in costs if cost == min_cost})

    def compute_year_gap(self, item_index: int, year: int | None) -> int | None:
        """Return the distance from `year` to the item's nearest year, or None if either is unknown."""
        if not year:
            return None
        gaps = [abs(item_year - year) for item_year in self._years[item_index].tolist() if item_year]
        return min(gaps, default=None)

    def is_newer_than_catalog(self, year: int | None) -> bool:
        return year is not None and 0 < self._max_year < year

    def has_title(self, item_index: int) -> bool:
        return bool(self._titles[item_index])

    def is_similar(self, item_index: int, title: str) -> bool:
        """Return whether `title` may be the item's title: equal, shortened, extended or misspelled."""
        from rapidfuzz import fuzz

        if title == self._titles[item_index]:
            return True
        item_texts = [text for _, text in generate_variants(self._titles[item_index], split_subtitle=True)]
        return any(
            _make_key(text) == _make_key(item_text)
            or fuzz.ratio(text, item_text) >= _MIN_MISSPELLING_SCORE
            or _is_nested(_get_keywords(text), _get_keywords(item_text))
            for _, text in generate_variants(title, split_subtitle=True)
            for item_text in item_texts
        )

    def find_near_items(self, title: str, year: int | None) -> list[int]:
        """Return the items that `title` and `year` probably refer to, though too loosely for a match."""
        from rapidfuzz import fuzz, process

        _, query = generate_variants(title)[0]
        if year is None:
            item_indices, _, texts = self._variants
            near_items = set()
        else:
            item_indices, texts, keyword_sets = self._variants_by_year.get(year, _YearVariants([], [], []))
            near_items = self._find_near_hits(title, year)
            keywords = _get_keywords(query)
            for item, item_keywords in zip(item_indices, keyword_sets, strict=True):
                if _is_nested(keywords, item_keywords):
                    near_items.add(item)
        misspellings = process.extract(query, texts, scorer=fuzz.ratio, score_cutoff=_MIN_MISSPELLING_SCORE)
        for text, _, row in misspellings:
            # Sequels differ by one character, but are not misspellings of each other.
            if re.findall(r"\d+", text) == re.findall(r"\d+", query):
                near_items.add(item_indices[row])
        return self._sort_by_popularity(near_items)

    def search(self, text: str, n: int) -> IndexArray:
        """Return up to `n` items whose titles contain the words of `text`, or else the fuzzy matches."""
        title, year = split_year(text[:MAX_TITLE_LENGTH])
        queries = [variant for _, variant in generate_variants(title) if variant]
        if not queries:
            return np.empty(0, np.int32)
        words = queries[0].split()
        items = self._search_keywords(words, year)
        ends_with_year = len(words) > 1 and words[-1].isdecimal() and int(words[-1]) in _SEARCHABLE_YEARS
        if not items and year is None and ends_with_year:
            items = self._search_keywords(words[:-1], int(words[-1]))
        if not items:
            items = self._search_fuzzy(queries[-1])
        return np.array(items[:n], np.int32)

    def _compute_match_cost(self, hit: TitleHit, year: int | None) -> tuple[int, int] | None:
        """Return a sort key that is lower for a better match, or None if `hit` does not match `year`."""
        year_gap = self.compute_year_gap(hit.item_index, year)
        if hit.variant_type == VariantType.PARTIAL:
            return (_PARTIAL_TITLE_COST, 0) if year_gap == 0 else None
        if year_gap is None:
            is_match = year is None or hit.variant_type < VariantType.NO_ARTICLE
            return (_UNKNOWN_YEAR_COST, hit.variant_type) if is_match else None
        is_match = year_gap == 0 or (year_gap == 1 and not self.is_newer_than_catalog(year))
        return (year_gap, hit.variant_type) if is_match else None

    def _find_near_hits(self, title: str, year: int) -> set[int]:
        """Return the items with `title` and a near year, or with its main title and the same year."""
        items = set()
        for item, _ in self.find_hits(title):
            year_gap = self.compute_year_gap(item, year)
            if year_gap is None or year_gap <= _MAX_NEAR_YEAR_GAP:
                items.add(item)
        if main_title := MAIN_TITLE_PATTERN.match(title):
            for item, variant_type in self.find_hits(main_title[1]):
                if variant_type != VariantType.PARTIAL and self.compute_year_gap(item, year) == 0:
                    items.add(item)
        return items

    def _sort_by_popularity(self, item_indices: set[int]) -> list[int]:
        return sorted(item_indices, key=lambda item: (-self._rating_counts[item], item))

    def _search_keywords(self, words: list[str], year: int | None) -> list[int]:
        """Match `words` as word prefixes. Order by matching year, exact title and then rating count."""
        text = pl.col("text")
        is_exact = text.str.replace_all(" ", "", literal=True) == "".join(words)
        has_all_words = pl.all_horizontal(text.str.contains(f" {word}", literal=True) for word in set(words))
        rows = self._variant_table.filter(pl.col("type") <= VariantType.NO_ARTICLE)
        rows = rows.with_columns(is_exact=is_exact).filter(pl.col("is_exact") | has_all_words)
        items = rows["item"].to_numpy()
        has_other_year = (self._years[items] != (year or -1)).all(axis=1)
        order = np.lexsort((items, -self._rating_counts[items], ~rows["is_exact"].to_numpy(), has_other_year))
        return pl.Series(items[order]).unique(maintain_order=True).to_list()

    def _search_fuzzy(self, query: str) -> list[int]:
        """Order by edit similarity plus log rating count."""
        from rapidfuzz import fuzz, process

        candidates = process.extract(
            query,
            self._variants.texts,
            scorer=fuzz.ratio,
            score_cutoff=_MIN_SUGGESTION_SCORE,
            limit=_MAX_FUZZY_CANDIDATE_COUNT,
        )
        items = np.array([self._variants.item_indices[row] for _, _, row in candidates], np.int32)
        scores = np.array([score for _, score, _ in candidates]) + np.log1p(self._rating_counts[items])
        return list(dict.fromkeys(items[np.argsort(-scores, kind="stable")].tolist()))

    @cached_property
    def _variants(self) -> _Variants:
        item_indices = []
        types = []
        texts = []
        for item, title in enumerate(self._titles):
            for variant_type, text in generate_variants(title, split_subtitle=True):
                if text:
                    item_indices.append(item)
                    types.append(int(variant_type))
                    texts.append(text)
        return _Variants(item_indices, types, texts)

    @cached_property
    def _variants_by_year(self) -> dict[int, _YearVariants]:
        variants_by_year: dict[int, _YearVariants] = {}
        years_by_item = self._years.tolist()
        for item, variant_type, text in zip(*self._variants, strict=True):
            if variant_type > VariantType.ALTERNATIVE:
                continue
            for year in set(years_by_item[item]):
                if year not in variants_by_year:
                    variants_by_year[year] = _YearVariants([], [], [])
                item_indices, texts, keyword_sets = variants_by_year[year]
                item_indices.append(item)
                texts.append(text)
                keyword_sets.append(_get_keywords(text))
        return variants_by_year

    @cached_property
    def _variant_table(self) -> pl.DataFrame:
        """`_variants` as a frame, with a space before every word."""
        schema = {"item": pl.Int32, "type": pl.Int8, "text": pl.String}
        table = pl.DataFrame(list(self._variants), schema, orient="col")
        return table.with_columns(text=" " + pl.col("text"))

    @cached_property
    def _hash_chains(self) -> tuple[dict[str, int], list[int]]:
        """Each key's last row in `_variants`, and each row's previous row with the same key, or -1."""
        last_row_by_key: dict[str, int] = {}
        previous_rows = []
        for row, key in enumerate(map(_make_key, self._variants.texts)):
            previous_rows.append(last_row_by_key.get(key, -1))
            last_row_by_key[key] = row
        return last_row_by_key, previous_rows


def _get_keywords(text: str) -> frozenset[str]:
    return frozenset(text.split()) - _STOP_WORDS


def _is_nested(first: frozenset[str], second: frozenset[str]) -> bool:
    """Return whether one set of keywords contains the other. One keyword alone is in too many titles."""
    return (first <= second and len(first) > 1) or (second <= first and len(second) > 1)


def _make_key(text: str) -> str:
    """Remove spaces, so that "WALL-E" matches "Walle" and "Alien³" matches "Alien 3"."""
    return text.replace(" ", "")
