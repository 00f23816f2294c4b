"""The export formats of rating sites, and how each is detected from its column names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from palate.data.ratings import Scale
from palate.io.archives import InputFile
from palate.io.csv_sniffer import normalize_header

HALF_STAR_SCALE = Scale(0.5, 5)
TEN_POINT_SCALE = Scale(1, 10)
_MAX_HEADER_LINES = 5  # A spreadsheet may put a title, or its separator, above the header.


@dataclass(frozen=True)
class ExportFormat:
    """One site's format.

    Attributes:
        signatures: Sets of normalized column names. A table that has all of one set is in this format.
        watchlist_rule: Which rows the user only plans to watch: those without a rating, all rows
            of a file without a rating column, or those on the to-read shelf.
        history_patterns: Names of the files to read from an archive, highest priority first.
    """

    site: str
    scale: Scale
    signatures: tuple[set[str], ...]
    watchlist_rule: Literal["unrated_rows", "unrated_file", "shelf"]
    history_patterns: tuple[str, ...] = ()


LETTERBOXD = ExportFormat(
    "Letterboxd",
    HALF_STAR_SCALE,
    ({"letterboxduri"},),
    "unrated_file",
    (r"ratings\.csv", r"diary\.csv", r"watched\.csv"),
)
IMDB = ExportFormat(
    "IMDb",
    TEN_POINT_SCALE,
    ({"const", "yourrating"}, {"const", "yourated"}, {"const", "rating"}, {"const", "titletype"}),
    "unrated_rows",
)
TMDB = ExportFormat("TMDB", TEN_POINT_SCALE, ({"tmdbid", "type", "yourrating", "daterated"},), "unrated_rows")
MOVIELENS = ExportFormat(
    "MovieLens",
    HALF_STAR_SCALE,
    ({"movieid", "imdbid", "averagerating"},),
    "unrated_file",
    (r"movielens-ratings.*",),
)
TRAKT = ExportFormat(
    "Trakt",
    TEN_POINT_SCALE,
    ({"ids", "trakt"},),
    "unrated_file",
    (r"ratings.*\.json", r"watched-movies.*\.json"),
)
GOODREADS = ExportFormat(
    "Goodreads", Scale(1, 5), ({"myrating", "exclusiveshelf"}, {"myrating", "bookid", "author"}), "shelf"
)
FILMTIPSET = ExportFormat("Filmtipset", Scale(1, 5), ({"votedate", "movietitle", "score"},), "unrated_file")
_EXPORT_FORMATS = (LETTERBOXD, IMDB, TMDB, MOVIELENS, TRAKT, GOODREADS, FILMTIPSET)


def detect_format(column_names: Iterable[str]) -> ExportFormat | None:
    normalized_names = set(map(normalize_header, column_names))
    for export_format in _EXPORT_FORMATS:
        if any(signature <= normalized_names for signature in export_format.signatures):
            return export_format
    return None


def detect_file_format(file: InputFile) -> ExportFormat | None:
    """Detect the format from the first bytes of `file`, before its encoding and separator are known."""
    text = file.prefix.removeprefix("\xef\xbb\xbf").removeprefix("\xff\xfe")
    if text.lstrip().startswith(("[", "{")):
        return detect_format(re.findall(r'"(\w+)"\s*:', text))
    header_lines = text.splitlines()[:_MAX_HEADER_LINES]
    return detect_format(cell for line in header_lines for cell in re.split(r"[,;\t|]", line))
