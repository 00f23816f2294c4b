"""Normalize titles, so that articles, accents, numerals and alternative titles do not prevent a match."""

import re
from enum import IntEnum
from unicodedata import normalize

MAX_TITLE_LENGTH = 500
MAIN_TITLE_PATTERN = re.compile(r"(.+?)(?: or)?(?:: | - )")
_SUBTITLE_PATTERN = re.compile(r".+(?:: | - )(\S+ .+)$")
_ALTERNATIVE_TITLE_PATTERN = re.compile(r" \((?:a\.?k\.?a\.? )?([^()]+)\)")
_YEAR_PATTERN = re.compile(r"\(((?:18|19|20)[0-9]{2})(?:\s*[-–]\s*\d{0,4})?\)")

_ARTICLES = (
    "the|a|an|le|la|les|l'|il|lo|i|gli|el|los|las|der|die|das|det|den|de|het|o|os|as|un|une|una|ein|eine|en"
)
_TRAILING_ARTICLE_PATTERN = re.compile(rf", ({_ARTICLES})\s*(?=[:(]|$)")
# A subset of _ARTICLES, since "Die Hard" and "I Robot" begin with no article.
_OPTIONAL_LEADING_ARTICLES = ("the ", "a ", "an ", "le ", "la ", "les ", "il ", "el ")

_PUNCTUATION = [chr(code) for code in (*range(0xC0), *range(0x2000, 0x2070)) if not chr(code).isalnum()]
_COMBINING_ACCENTS = [chr(code) for code in range(0x300, 0x370)]
_CHARACTER_TRANSLATION = str.maketrans(
    dict.fromkeys(_PUNCTUATION, " ")
    | dict.fromkeys([*_COMBINING_ACCENTS, "'", "’"])
    | dict(zip("øæœßłđðþı&", ["o", "ae", "oe", "ss", "l", "d", "d", "th", "i", " and "], strict=True))
)
_CANONICAL_WORDS = {
    "ii": "2",
    "iii": "3",
    "iv": "4",
    "vi": "6",
    "vii": "7",
    "viii": "8",
    "volume": "vol",
    "versus": "vs",
}

_NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# These count as numerals only in a sequel's number.
_NUMERALS = {"i": "1", "v": "5", "ix": "9", "x": "10"} | dict(zip(_NUMBER_WORDS, "123456789", strict=True))
_NUMERAL = rf"\d{{1,2}}|[ivx]{{1,4}}|{'|'.join(_NUMERALS)}"
_SEQUEL_LABEL = r"(?:vol|volume|part|pt|episode|chapter)\.? "
_LABELED_NUMBER_PATTERN = re.compile(rf" {_SEQUEL_LABEL}({_NUMERAL})\b")
_NUMBER_BEFORE_SUBTITLE_PATTERN = re.compile(
    rf" (?:{_SEQUEL_LABEL})?(?:{_NUMERAL})(?=(?::| -) (?!{_SEQUEL_LABEL}))"
)


class VariantType(IntEnum):
    """How a variant was derived from a title. A lower value is stronger evidence of a match."""

    FULL = 0
    ALTERNATIVE = 1  # A title in parentheses.
    NO_ARTICLE = 2
    PARTIAL = 3  # The main title, the subtitle, or the title without a sequel's label or number.


def split_year(title: str | None) -> tuple[str, int | None]:
    """Split "Alien (1979)" into "Alien" and 1979."""
    title = (title or "").rstrip()
    start = title.rfind("(")
    year_match = _YEAR_PATTERN.fullmatch(title, max(start, 0))
    if year_match is None:
        return title, None
    return title[:start].rstrip(), int(year_match[1])


def generate_variants(title: str, *, split_subtitle: bool = False) -> list[tuple[VariantType, str]]:
    """Return the normalized variants of a `title` that has no year. The first is the full title."""
    text = normalize("NFKD", title[:MAX_TITLE_LENGTH]).lower()
    variants = [(VariantType.FULL, _normalize_title(text))]
    primary_title = text
    if " (" in text:
        if text.endswith(")"):
            primary_title = text.partition(" (")[0]
            variants.append((VariantType.FULL, _normalize_title(primary_title)))
        for alternative_title in _ALTERNATIVE_TITLE_PATTERN.findall(text):
            variants.append((VariantType.ALTERNATIVE, _normalize_title(alternative_title)))
    has_subtitle = ": " in primary_title or " - " in primary_title
    if split_subtitle and has_subtitle:
        for pattern in (MAIN_TITLE_PATTERN, _SUBTITLE_PATTERN):
            if part_match := pattern.match(primary_title):
                variants.append((VariantType.PARTIAL, _normalize_title(part_match[1])))
    unlabeled_title, label_count = _LABELED_NUMBER_PATTERN.subn(_format_sequel_number, primary_title)
    if label_count:
        variants.append((VariantType.PARTIAL, _normalize_title(unlabeled_title)))
    if has_subtitle:
        unnumbered_title, number_count = _NUMBER_BEFORE_SUBTITLE_PATTERN.subn("", primary_title)
        if number_count:
            variants.append((VariantType.PARTIAL, _normalize_title(unnumbered_title)))
    for variant_type, variant in tuple(variants):
        if variant.startswith(_OPTIONAL_LEADING_ARTICLES):
            variants.append((max(variant_type, VariantType.NO_ARTICLE), variant.partition(" ")[2]))
    return variants


def normalize_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without accents or punctuation."""
    return normalize("NFKD", text).lower().translate(_CHARACTER_TRANSLATION).split()


def _format_sequel_number(match: re.Match[str]) -> str:
    return f" {_NUMERALS.get(match[1], match[1])}"


def _normalize_title(text: str) -> str:
    """Move a trailing article to the front, and drop accents and punctuation, unless that leaves nothing."""
    if ", " in text:
        article = _TRAILING_ARTICLE_PATTERN.search(text)
        if article and "(" not in text[: article.start()]:
            text = f"{article[1]} {text[: article.start()]} {text[article.end() :]}"
    words = text.translate(_CHARACTER_TRANSLATION).split()
    return " ".join(map(_CANONICAL_WORDS.get, words, words, strict=True)) or text.strip()
