"""Convert a table of one user's ratings, in any supported format, to an `Export`."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import polars as pl

from palate.catalog.export_formats import (
    FILMTIPSET,
    GOODREADS,
    HALF_STAR_SCALE,
    TEN_POINT_SCALE,
    TMDB,
    TRAKT,
    ExportFormat,
    detect_format,
)
from palate.data.id_map import cast_ids_to_string, try_cast_ids_to_integer
from palate.data.ratings import Scale
from palate.datasets.schemas import (
    COLUMN_ALIASES,
    ITEM_ALIASES,
    RATING_ALIASES,
    TIME_ALIASES,
    TITLE_ALIASES,
    USER_ALIASES,
    YEAR_ALIASES,
)
from palate.exceptions import DataFormatError
from palate.io.cell_parsing import (
    get_text_column,
    get_year_text,
    parse_imdb_or_tmdb_ids,
    parse_numbers,
    read_ids,
    read_numbers,
)
from palate.io.csv_sniffer import normalize_header
from palate.io.table import TOTAL_ROW_PATTERN, Table
from palate.io.timestamp_parsing import read_time_series
from palate.utils.progress import log_info

_MAX_ROW_COUNT = 200_000
EXPORT_SCHEMA = pl.Schema(
    dict.fromkeys(("title", "original_title", "item", "author", "isbn"), pl.String())
    | dict.fromkeys(("year", "imdb", "tmdb", "goodreads", "time"), pl.Int64())
    | {"rating": pl.Float64(), "is_non_film": pl.Boolean()}  # A null rating means seen.
)
_HEADERS_BY_FIELD = {
    "title": TITLE_ALIASES,
    "original_title": ("originaltitle",),
    "item": (*(name for name in ITEM_ALIASES if name not in COLUMN_ALIASES["imdb"]), "id"),
    "author": COLUMN_ALIASES["author"],
    "isbn": COLUMN_ALIASES["isbn"],
    "year": ("originalpublicationyear", *YEAR_ALIASES),
    "imdb": ("const", *COLUMN_ALIASES["imdb"]),
    "tmdb": COLUMN_ALIASES["tmdb"],
    "goodreads": COLUMN_ALIASES["goodreads"],
    # Beside one of the first four, a column named `rating` is the site's average.
    "rating": ("yourrating", "yourated", "myrating", "userrating", *RATING_ALIASES, "rating10"),
}
HEADER_NAMES = frozenset(name for names in _HEADERS_BY_FIELD.values() for name in names)
# By precedence within a row: the date of watching or reading, of rating, and of adding to a list.
_TIME_HEADERS = (
    *("watcheddate", "watchedat", "lastwatchedat", "dateread", "votedate"),
    *TIME_ALIASES,
    "dateadded",
)
_IDENTIFYING_FIELDS = ("title", "item", "imdb", "tmdb", "isbn", "goodreads")
_ID_OR_TITLE_HEADERS = ("movie", "film", "book", "anime", "show", "game", "song", "track", "recipe")
# IMDb translates its types, so an allowlist is the safe test. Film catalogs also list mini-series.
_IMDB_FILM_TYPE = (
    r"(?i)movie|film|pel[ií]cula|feature|documentar|short|court|corto|curta|mini|sp[eé][cz]ial|^v[ií]d[eé]o$"
    r"|फ.?िल्म|मूवी|शॉर्ट|मिनी|स्पेशल|^वीडियो$|фильм|映画|电影|電影|영화"
)
_NON_FILM_TYPE = r"(?i)^(?:tv[ _]?)?(?:show|series|season|episode)?s?$"
_WATCHED_FILE_NAME = re.compile(r"watched|history|diary|^films\.", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Export:
    """One user's parsed ratings. Both frames have the columns of `EXPORT_SCHEMA`.

    Attributes:
        rows: The items that the user rated or saw. The last row for an item takes precedence.
        format_location: Formats the file and line of an index into `rows`, for error messages.
        site: None unless the ratings are in a site's format.
        scale: The rating scale, if the format defines one.
        watchlist: The items that the user only plans to see.
    """

    rows: pl.DataFrame
    format_location: Callable[[int], str]
    site: str | None = None
    scale: Scale | None = None
    watchlist: pl.DataFrame = field(default_factory=EXPORT_SCHEMA.to_frame)


def parse_export_table(table: Table) -> Export:
    check_row_count(table.frame.height, table.name)
    export_format = detect_table_format(table)
    if export_format is TRAKT:
        table = _flatten_trakt_records(table)
    elif export_format is FILMTIPSET:
        table = _split_filmtipset_dates(table)
    columns = _find_columns(table, export_format)
    _check_columns(table, columns, export_format)
    if "rating" in columns:
        table = _drop_total_row(table, columns["rating"])
    if export_format is None:
        _check_shifted_ratings(table, columns)

    values = {name: _read_field(table, name, column, export_format) for name, column in columns.items()}
    values["is_non_film"] = _detect_non_films(table, has_site_ids=bool({"imdb", "tmdb"} & columns.keys()))
    values["time"] = _read_dates(table, columns.values())
    scale = None if export_format is None else export_format.scale
    if "rating" in columns:
        values["rating"], scale = _normalize_ratings(
            table, columns["rating"], values["rating"], export_format
        )
    if "item" in columns and columns["item"] == columns.get("title") and table.has_header:
        # Among titles, "300" and "1917" are titles too.
        is_numeric = values["item"].str.contains(r"^\d+$").fill_null(False)
        values["item"] = values["item"].set(is_numeric, None)
    rows = build_rows(values, table.frame.height)
    if export_format is None:
        return Export(rows, table.format_location, scale=scale)

    is_planned = _detect_watchlist_rows(table, rows, export_format, has_rating_column="rating" in columns)
    history = table.filter_rows(~is_planned)
    return Export(
        rows.filter(~is_planned), history.format_location, export_format.site, scale, rows.filter(is_planned)
    )


def build_rows(values: dict[str, pl.Series], row_count: int) -> pl.DataFrame:
    """Return a frame with the columns of `EXPORT_SCHEMA`, null where `values` has none."""
    columns = []
    for name, dtype in EXPORT_SCHEMA.items():
        if name in values:
            columns.append(values[name].cast(dtype, strict=False).alias(name))
        else:
            columns.append(pl.Series(name, dtype=dtype).clear(row_count))
    return pl.DataFrame(columns)


def detect_table_format(table: Table) -> ExportFormat | None:
    return detect_format(_list_field_names(pl.Struct(table.frame.schema)))


def check_row_count(row_count: int, source_name: str, parameter: str | None = None) -> None:
    if row_count > _MAX_ROW_COUNT:
        raise DataFormatError(
            f"{source_name} has {row_count:,} rows, and one user may have {_MAX_ROW_COUNT:,}. "
            "Check the file.",
            parameter=parameter,
        )


def _list_field_names(dtype: object) -> list[str]:
    if not isinstance(dtype, pl.Struct):
        return []
    return [name for child in dtype.fields for name in (child.name, *_list_field_names(child.dtype))]


def _flatten_trakt_records(table: Table) -> Table:
    """Lift the fields of each record's `movie` or `show` object to columns."""
    records = []
    for record in table.frame.iter_rows(named=True):
        movie = record.get("movie")
        media = movie or record.get("show")
        media = media if isinstance(media, dict) else {}
        ids = media.get("ids")
        # A season or an episode carries the ids of its whole show.
        if not isinstance(ids, dict) or record.get("season") or record.get("episode"):
            ids = {}
        flat_record = {name: media.get(name) for name in ("title", "year")}
        flat_record |= {name: ids.get(name) for name in ("imdb", "tmdb")}
        flat_record["type"] = "movie" if movie else "show"
        records.append(flat_record)
    frame = pl.DataFrame(records, infer_schema_length=None)
    other_columns = table.frame.select(pl.col("^(?:rating|rated_at|watched_at|last_watched_at)$"))
    return replace(table, frame=frame.hstack(other_columns.get_columns()))


def _split_filmtipset_dates(table: Table) -> Table:
    """Realign the rows in which a comma, not a semicolon, separates the date from the title."""
    if table.frame.width != 4:
        return table
    date, title, imdb, score = (pl.nth(index).cast(pl.String) for index in range(4))
    title_prefix = date.str.extract(r"^[\d-]+,(.*)$")
    is_shifted = title_prefix.is_not_null() & score.is_null()
    full_title = pl.concat_str(title_prefix, title, separator="; ", ignore_nulls=True)
    frame = table.frame.select(
        title=pl.when(is_shifted).then(title_prefix).otherwise(full_title),
        imdb=pl.when(is_shifted).then(title).otherwise(imdb),
        score=pl.when(is_shifted).then(imdb).otherwise(score),
        votedate=date.str.extract(r"^([\d-]+)"),
    )
    return replace(table, frame=frame)


def _find_columns(table: Table, export_format: ExportFormat | None) -> dict[str, str]:
    """Map fields of `EXPORT_SCHEMA` to the columns of `table` that hold them."""
    if not table.has_header:
        return _find_columns_by_position(table.frame)
    columns = {
        name: column for name, headers in _HEADERS_BY_FIELD.items() if (column := table.find_column(*headers))
    }
    if export_format is GOODREADS and (book_id_column := table.find_column("bookid")):
        columns["goodreads"] = book_id_column
    if "title" not in columns and (column := table.find_column(*_ID_OR_TITLE_HEADERS)):
        holds_ids = column == columns["item"] and try_cast_ids_to_integer(read_ids(table, column)) is not None
        if not holds_ids:
            columns["title"] = column
    return columns


def _find_columns_by_position(frame: pl.DataFrame) -> dict[str, str]:
    """With no header, lines are `title or id,rating` or `title,year,rating`, and never `user,item,rating`."""
    if frame.width == 2:
        key_column, rating_column = frame.columns
        return {"title": key_column, "item": key_column, "rating": rating_column}
    if frame.width == 3 and cast_ids_to_string(frame[:, 1]).str.contains(r"^(?:18|19|20)\d\d$").all():
        return dict(zip(("title", "year", "rating"), frame.columns, strict=True))
    return {}


def _check_columns(table: Table, columns: dict[str, str], export_format: ExportFormat | None) -> None:
    if not columns.keys() & _IDENTIFYING_FIELDS or not ("rating" in columns or export_format):
        raise DataFormatError(
            f"{table.name} needs a header that names a title (or item) column and a rating column, such as "
            f"title,year,rating. Its columns are {', '.join(table.frame.columns[:12])}."
        )
    user_column = table.find_column(*USER_ALIASES)
    if user_column is not None and table.frame[user_column].n_unique() > 1:
        raise DataFormatError(
            f"{table.name} holds the ratings of several users, in the column {user_column!r}. "
            "Give one person's ratings."
        )


def _drop_total_row(table: Table, rating_column: str) -> Table:
    """Drop a last row that is labeled as a total and holds the sum of the ratings."""
    row_count = len(table.frame)
    if table.is_typed or row_count < 3 or not re.match(TOTAL_ROW_PATTERN, table.frame[-1, 0] or ""):
        return table
    ratings = parse_numbers(table.frame[rating_column]).fill_null(0)
    if not math.isclose(ratings[-1], ratings.head(-1).sum()):
        return table
    return table.filter_rows(pl.int_range(row_count, eager=True) < row_count - 1)


def _check_shifted_ratings(table: Table, columns: dict[str, str]) -> None:
    """Reject a row that lacks a cell, so that its rating is in the preceding year or id column."""
    rating_index = table.frame.columns.index(columns["rating"])
    if table.is_typed or rating_index == 0:
        return
    previous_column = table.frame.columns[rating_index - 1]
    if previous_column not in (columns.get(name) for name in ("year", "imdb", "tmdb", "isbn")):
        return
    is_small = parse_numbers(table.frame[previous_column]) <= TEN_POINT_SCALE.high
    shifted_rows = (is_small & table.frame[columns["rating"]].is_null()).arg_true()
    if len(shifted_rows):
        row = shifted_rows[0]
        raise DataFormatError(
            f"{table.format_location(row)}: the column {previous_column!r} holds "
            f"{table.frame[row, previous_column]} and the rating is empty, so a cell is missing. "
            "Add a separator before the rating."
        )


def _read_field(table: Table, name: str, column: str, export_format: ExportFormat | None) -> pl.Series:
    if name == "rating":
        return pl.Series(read_numbers(table, column, name)).fill_nan(None)
    if name == "year":
        return _read_years(table, column, strict=export_format is None)
    if name in ("imdb", "tmdb", "goodreads"):
        return parse_imdb_or_tmdb_ids(get_text_column(table, column))
    if name == "item":
        return cast_ids_to_string(read_ids(table, column))
    return get_text_column(table, column)


def _read_years(table: Table, column: str, *, strict: bool) -> pl.Series:
    """Take the first year of a range or a date. With `strict`, other text must be a number."""
    cells = get_year_text(table, column)
    years = cells.str.extract(r"\b([12][0-9]{3})\b")
    if not strict or "year" not in normalize_header(column):
        return years
    year_table = replace(table, frame=years.fill_null(cells).to_frame(column))
    return pl.Series(read_numbers(year_table, column, "year")).fill_nan(None)


def _read_dates(table: Table, used_columns: Collection[str]) -> pl.Series:
    """Return Unix seconds or null. Dates only order the ratings, so unreadable ones are not an error."""
    timestamps = pl.Series(dtype=pl.Int64).clear(table.frame.height)
    column_by_header = {
        normalize_header(name): name for name in table.frame.columns if name not in used_columns
    }
    for column in filter(None, map(column_by_header.get, dict.fromkeys(_TIME_HEADERS))):
        if not timestamps.has_nulls():
            break
        try:
            timestamps = timestamps.fill_null(read_time_series(table, column))
        except DataFormatError:
            log_info(f"{table.name}: the column {column!r} is not used. Write its dates like 2020-04-03.")
    return timestamps


def _normalize_ratings(
    table: Table, column: str, ratings: pl.Series, export_format: ExportFormat | None
) -> tuple[pl.Series, Scale | None]:
    """Return the ratings with the format's "not rated" marker as null, and their scale if it is known."""
    ten_point_column = table.find_column("rating10")
    if ten_point_column == column:
        return ratings, TEN_POINT_SCALE
    if ten_point_column is not None:  # Letterboxd's import format lets each row use either column.
        ten_point_ratings = pl.Series(read_numbers(table, ten_point_column)).fill_nan(None)
        return ratings.fill_null(ten_point_ratings / 2), HALF_STAR_SCALE
    if export_format is None:
        return ratings, None
    if export_format is TMDB:  # Its API accepts 0.5, which is below the site's lowest rating.
        ratings = ratings.replace(0.5, 1)
    return ratings.replace(0, None), export_format.scale


def _detect_non_films(table: Table, *, has_site_ids: bool) -> pl.Series:
    if column := table.find_column("titletype"):
        return ~get_text_column(table, column).str.contains(_IMDB_FILM_TYPE)
    if has_site_ids and (column := table.find_column("type", "mediatype")):
        return get_text_column(table, column).str.contains(_NON_FILM_TYPE)
    return pl.repeat(False, table.frame.height, eager=True)


def _detect_watchlist_rows(
    table: Table, rows: pl.DataFrame, export_format: ExportFormat, *, has_rating_column: bool
) -> pl.Series:
    is_unrated = rows["rating"].is_null()
    if export_format.watchlist_rule == "unrated_file":
        # Letterboxd's watched.csv and watchlist.csv have the same columns, so only the name differs.
        is_watched_file = _WATCHED_FILE_NAME.search(PurePath(table.name).name)
        has_watch_dates = table.find_column("watcheddate", "watchedat", "lastwatchedat")
        return is_unrated & (not (has_rating_column or is_watched_file or has_watch_dates))
    if export_format.watchlist_rule == "shelf" and (shelf_column := table.find_column("exclusiveshelf")):
        was_started = get_text_column(table, shelf_column).is_in(
            ["read", "currently-reading", "did-not-finish"]
        )
        return is_unrated & ~was_started.fill_null(False)
    return is_unrated
