"""Compare ISBNs and author names, independently of their formatting."""

import re

import polars as pl

from palate.catalog.title_normalization import normalize_words

_AUTHOR_SEPARATOR = re.compile(r"[,;&|/]| and ")
_NAME_SUFFIXES = frozenset(("jr", "sr", "phd", "md"))


def parse_isbn_keys(isbns: pl.Series) -> pl.Series:
    """Return the ISBN-13 without its check digit, which an ISBN-10 shares. Other text gives null."""
    digits = isbns.cast(pl.String).str.replace_all(r'\.0$|[="\s-]', "")
    long_keys = digits.str.extract(r"^(97[89][0-9]{9})[0-9]$").cast(pl.Int64)
    # A spreadsheet drops up to three leading zeros.
    short_keys = digits.str.extract(r"^([0-9]{6,9})[0-9Xx]$").cast(pl.Int64) + 978 * 10**9
    return long_keys.fill_null(short_keys)


def have_common_author(first_authors: str, second_authors: str) -> bool:
    """Return whether two lists of names share an author."""
    second_names = _split_names(second_authors)
    return any(_is_same_name(name, other) for name in _split_names(first_authors) for other in second_names)


def _split_names(authors: str) -> list[list[str]]:
    names = []
    for name in _AUTHOR_SEPARATOR.split(authors):
        words = [word for word in normalize_words(name.partition("(")[0]) if word not in _NAME_SUFFIXES]
        if any(len(word) > 1 for word in words):  # Not the initials of "Roe, A. B."
            names.append(words)
    return names


def _is_same_name(first: list[str], second: list[str]) -> bool:
    """Surnames must be equal, and so must first initials where both names have one."""
    if sorted(first) == sorted(second):
        return True
    lacks_given_name = min(len(first), len(second)) == 1
    return first[-1] == second[-1] and (lacks_given_name or first[0][0] == second[0][0])
