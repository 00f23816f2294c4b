"""The schemas of known data sets, and the aliases of each column name."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from palate.io.archives import InputFile, strip_compression_suffix
from palate.io.table import CsvDialect


def _expand_id_aliases(nouns: str) -> tuple[str, ...]:
    return tuple(
        noun + suffix for suffix in ("id", "", "ids", "no", "number", "idx", "key") for noun in nouns.split()
    )


# Aliases are in order of precedence.
USER_ALIASES = (
    *_expand_id_aliases(
        "user customer cust reviewer rater member person viewer reader client account player critic"
    ),
    *["uid", "users", "username", "profilename", "reviewername"],
    *_expand_id_aliases("visitor shopper buyer listener subscriber learner"),
    *["usercode", "customercode", "customername"],
)
TITLE_ALIASES = (
    "title",
    "movietitle",
    "booktitle",
    "filmtitle",
    "itemtitle",
    "primarytitle",
    "name",
    "itemname",
    "moviename",
    "productname",
    "producttitle",
)
ITEM_ALIASES = (
    *_expand_id_aliases(
        "item movie film product book anime business song track game joke recipe article show"
    ),
    *[
        "parentasin",
        "asin",
        "isbn",
        "sku",
        "iid",
        "items",
        "stockcode",
        "productcode",
        "itemcode",
        "articlecode",
        "skuid",
        "imdbid",
        "tconst",
    ],
)
# These name the item only if nothing else does: beside a track, an artist is an attribute.
_FALLBACK_ITEM_ALIASES = (
    *["productname", "itemname", "trackname", "songname", "songtitle", "itemdescription"],
    *_expand_id_aliases("video episode content post course listing app venue poi album artist"),
    *["artistname", "upc", "ean", "barcode"],
)
SESSION_ALIASES = (
    *_expand_id_aliases("session usersession invoice basket visit receipt"),
    *["orderid", "transactionid", "cartid", "transactionno"],
)
POSITION_ALIASES = ("position", "pos", "sequence", "seq", "sequencenumber", "step", "eventorder")
# A position if the column holds integers and there are no times, and otherwise a session.
ORDER_ALIASES = ("order", "ordernumber", "orderno")
EVENT_ALIASES = (
    *["event", "eventtype", "eventname", "action", "actiontype", "interaction", "interactiontype"],
    *["behavior", "behaviortype", "behaviour", "behaviourtype", "activity", "activitytype"],
)
WEIGHT_ALIASES = (
    *["quantity", "qty", "quantityordered", "orderquantity", "units", "weight", "count", "counts"],
    *["plays", "playcount", "listens", "listencount", "clicks", "views", "viewcount", "purchases"],
    *["eventvalue", "duration", "playtime", "watchtime", "dwelltime", "hoursplayed", "amount"],
)
RATING_ALIASES = (
    "rating",
    "ratings",
    "bookrating",
    "userrating",
    "yourrating",
    "myrating",
    "stars",
    "starrating",
    "overall",
    "score",
    "reviewscore",
    "rate",
    "grade",
    "vote",
    "value",
)
TIME_ALIASES = (
    "timestamp",
    "unixreviewtime",
    "unixtime",
    "unixtimestamp",
    "ratingtimestamp",
    "datetime",
    "ratedat",
    "ratedon",
    "daterated",
    "ratingdate",
    "reviewdate",
    "date",
    "time",
    "ts",
    "tstamp",
    "timestampms",
    "reviewtime",
    "createdat",
    "created",
    "updatedat",
    "when",
    *["eventtime", "eventtimestamp", "eventdate", "invoicedate", "orderdate", "ordertime", "purchasedate"],
    *["transactiondate", "playedat", "viewedat", "purchasedat"],
)
GENRE_ALIASES = ("genres", "genre", "class", "categories", "category")
YEAR_ALIASES = (
    "year",
    "releaseyear",
    "yearofpublication",
    "originalpublicationyear",
    "publicationyear",
    "startyear",
    "yearpublished",
    "releasedate",
    "released",
    "publicationdate",
)

COLUMN_ALIASES = {
    "user": USER_ALIASES,
    "item": (*ITEM_ALIASES, *TITLE_ALIASES[:5], *_FALLBACK_ITEM_ALIASES),
    "rating": RATING_ALIASES,
    "time": TIME_ALIASES,
    "title": TITLE_ALIASES,
    "genres": GENRE_ALIASES,
    "year": YEAR_ALIASES,
    "imdb": ("imdb", "imdbid", "tconst"),
    "tmdb": ("tmdb", "tmdbid"),
    "goodreads": ("goodreadsbookid", "goodreadsid", "goodreads"),
    "isbn": ("isbn", "isbn10", "isbn13"),
    "author": ("author", "authors", "bookauthor"),
    "tag": ("tag", "tags"),
}
KNOWN_HEADERS = frozenset(name for names in COLUMN_ALIASES.values() for name in names) | {"id"}
# These are not among KNOWN_HEADERS, since words such as `action` and `order` also occur in data rows.
LOG_ALIASES = {
    "position": POSITION_ALIASES,
    "session": SESSION_ALIASES,
    "event": EVENT_ALIASES,
    "weight": WEIGHT_ALIASES,
}

_TABLE_SUFFIX = r"\.(?:csv|tsv|txt|dat|parquet|feather|arrow|xlsx?|jsonl?)"
_UTF8_BOM_AS_LATIN_1 = "\xef\xbb\xbf"
_GENRES_100K = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)
GENRE_FLAG_PREFIX = "genre:"

MOVIELENS_CITATION = (
    "F. M. Harper and J. A. Konstan, The MovieLens Datasets: History and Context, ACM TiiS 5(4), 2015."
)
_MOVIE_TWEETINGS_CITATION = (
    "S. Dooms, T. De Pessemier and L. Martens, MovieTweetings: a Movie Rating Dataset Collected From "
    "Twitter, CrowdRec at RecSys, 2013."
)


@dataclass(frozen=True)
class FileSpec:
    """One kind of file in a data set."""

    name_pattern: str  # A regular expression for the lowercase base name.
    dialect: CsvDialect = field(default_factory=CsvDialect)

    def filter_files(self, files: list[InputFile]) -> list[InputFile]:
        return [file for file in files if re.fullmatch(self.name_pattern, file.base_name)]


ANY_FILE = FileSpec(".*")
type SideTableKind = Literal["items", "links", "users", "tags"]


def _make_headerless_spec(
    name_pattern: str, columns: str, separator: str | None = None, encoding: str | None = None
) -> FileSpec:
    """Return the spec of a file with no header, whose `columns` are separated by spaces."""
    return FileSpec(name_pattern, CsvDialect(separator, encoding, tuple(columns.split())))


@dataclass(frozen=True)
class DatasetSchema:
    name: str | None = None
    ratings: FileSpec = FileSpec(
        r"(?:.*[-_ ])?(?:ratings?|reviews|interactions)" + _TABLE_SUFFIX + r"|u\.data|.*\.inter"
    )
    # Detection patterns: the path and the first lines of the ratings, and a sibling's name and first lines.
    path_pattern: str = ""
    prefix_pattern: str = ""
    sibling_patterns: tuple[str, str] | None = None
    items: FileSpec | None = FileSpec(
        r"(?:items?|catalog(?:ue)?|movies?|films|books|products)" + _TABLE_SUFFIX
    )
    users: FileSpec | None = FileSpec(r"(?:users?|user[-_]features|customers)" + _TABLE_SUFFIX)
    # Any other user table may hold personal data, so it is read only if the caller names it.
    includes_users: bool = False
    tags: FileSpec | None = FileSpec("tags" + _TABLE_SUFFIX)
    links: FileSpec | None = FileSpec("links" + _TABLE_SUFFIX)
    # long: one rating per row; wide: a user-item matrix; the others are in `ingest.special_formats`.
    layout: Literal["long", "wide", "netflix", "jester"] = "long"
    missing_sentinel: float | None = None  # The value that means "consumed, but not rated".
    sentinel_requires_one_based_scale: bool = False  # Whether it is a sentinel only if ratings start at 1.
    has_imdb_item_ids: bool = False
    citation: str | None = None

    def get_file_spec(self, kind: SideTableKind) -> FileSpec | None:
        return {"items": self.items, "links": self.links, "users": self.users, "tags": self.tags}[kind]


GENERIC_SCHEMA = DatasetSchema()

_DAT_SCHEMA = DatasetSchema(
    ratings=FileSpec(r"ratings\.dat|r[1-5ab]\.(?:train|test)"),
    items=_make_headerless_spec(r"(?:movies|items)\.dat", "item title genres", "::"),
    users=None,
    tags=_make_headerless_spec(r"tags\.dat", "user item tag time", "::"),
)
_ML_1M = replace(
    _DAT_SCHEMA,
    name="MovieLens 1M",
    items=_make_headerless_spec(r"movies\.dat", "item title genres", "::", "latin-1"),
    users=_make_headerless_spec(r"users\.dat", "user gender age occupation postcode", "::", "latin-1"),
    includes_users=True,
    citation=MOVIELENS_CITATION,
)
_RECBOLE = DatasetSchema(
    "RecBole",
    FileSpec(r".*\.inter"),
    items=FileSpec(r".*\.item"),
    users=FileSpec(r".*\.user"),
    includes_users=True,
)
_BACKSLASH_ESCAPED_DIALECT = CsvDialect(encoding="latin-1", escape="\\")
_BOOK_CROSSING = DatasetSchema(
    "Book-Crossing",
    FileSpec(r".*\.csv", _BACKSLASH_ESCAPED_DIALECT),
    items=FileSpec("bx[-_]books" + _TABLE_SUFFIX, _BACKSLASH_ESCAPED_DIALECT),
    users=FileSpec("bx[-_]users" + _TABLE_SUFFIX, _BACKSLASH_ESCAPED_DIALECT),
    includes_users=True,
    missing_sentinel=0,
)
_ML_100K_ITEM_COLUMNS = (
    "item",
    "title",
    "released",
    "",  # The date of the video release, which is always blank.
    "url",
    *(GENRE_FLAG_PREFIX + genre for genre in _GENRES_100K.split()),
)

# Detection takes the first schema whose patterns all match.
DATASET_SCHEMAS = (
    DatasetSchema(
        "MovieLens 100K",
        FileSpec(r"u\.data|u[1-5ab]\.(?:base|test)"),
        items=FileSpec(r"u\.item", CsvDialect("|", "latin-1", _ML_100K_ITEM_COLUMNS)),
        users=_make_headerless_spec(r"u\.user", "user age gender occupation postcode", "|", "latin-1"),
        includes_users=True,
        citation=MOVIELENS_CITATION,
    ),
    replace(_ML_1M, sibling_patterns=(r"users\.dat", r"\d+\W+[FM]\W+\d")),
    replace(_ML_1M, path_pattern=r"ml-1m(?:\b|_)[^/]*/[^/]*$"),
    replace(
        _DAT_SCHEMA,
        name="MovieTweetings",
        prefix_pattern=r"\d\W+0\d{6}\W",
        has_imdb_item_ids=True,
        citation=_MOVIE_TWEETINGS_CITATION,
    ),
    replace(
        _DAT_SCHEMA, name="MovieLens 10M", path_pattern=r"ml-10m[^/]*/[^/]*$", citation=MOVIELENS_CITATION
    ),
    replace(_DAT_SCHEMA, prefix_pattern="::"),
    DatasetSchema(
        "MovieLens",
        prefix_pattern="^userId,movieId,",
        sibling_patterns=(r"links\.csv", "imdbId"),
        citation=MOVIELENS_CITATION,
    ),
    DatasetSchema(
        "Netflix Prize",
        _make_headerless_spec(r".*", "user rating time"),
        prefix_pattern=r'\A(?:.*\n\s*\n)?\W*\d+:["\s,;]*[\r\n]["\s]*\d+"?[,;:\t ]',
        items=FileSpec(
            "movie_titles" + _TABLE_SUFFIX,
            CsvDialect(None, "latin-1", ("item", "year", "title"), unquoted_last_column=True),
        ),
        layout="netflix",
    ),
    replace(_BOOK_CROSSING, path_pattern=r"bx[-_]book[-_]ratings\.csv$"),
    replace(_BOOK_CROSSING, prefix_pattern=r'\A"User-ID";"ISBN";"Book-Rating"'),
    replace(_BOOK_CROSSING, ratings=FileSpec(".*"), prefix_pattern=r"(?i)\bbook.?rating\b"),
    DatasetSchema(
        "Anime",
        FileSpec(".*"),
        prefix_pattern=r"(?i)\banime.?id\b",
        items=FileSpec("anime" + _TABLE_SUFFIX),
        missing_sentinel=-1,
    ),
    replace(_RECBOLE, path_pattern=r"book-crossing[^/]*$", missing_sentinel=0),
    replace(_RECBOLE, missing_sentinel=-1, sentinel_requires_one_based_scale=True),
)
JESTER_SCHEMA = DatasetSchema(
    "Jester", layout="jester", missing_sentinel=99, items=None, users=None, tags=None, links=None
)
RATING_MATRIX_SCHEMA = DatasetSchema("rating matrix", layout="wide")

# Files that together hold one set of ratings.
SHARD_PATTERNS = (r"combined_data_\d\.txt", r"mv_\d{7}\.txt", r"jester-data-\d\..*", r"part[-.]\d.*")


def detect_schema(ratings_path: str, file_prefix: str, sibling_files: list[InputFile]) -> DatasetSchema:
    """Return the matching schema. `file_prefix` is the start of the ratings file, or its column names."""
    path = strip_compression_suffix(ratings_path.replace("\\", "/").lower())
    file_prefix = file_prefix.removeprefix(_UTF8_BOM_AS_LATIN_1)
    for schema in DATASET_SCHEMAS:
        if (
            re.fullmatch(schema.ratings.name_pattern, path.rpartition("/")[2])
            and re.search(schema.path_pattern, path)
            and re.search(schema.prefix_pattern, file_prefix)
            and (
                schema.sibling_patterns is None or _has_matching_file(sibling_files, *schema.sibling_patterns)
            )
        ):
            return schema
    return GENERIC_SCHEMA


def _has_matching_file(files: list[InputFile], name_pattern: str, prefix_pattern: str) -> bool:
    return any(re.search(prefix_pattern, file.prefix) for file in FileSpec(name_pattern).filter_files(files))


def resolve_dialect(
    file: InputFile, file_spec: FileSpec, separator: str | None, encoding: str | None
) -> CsvDialect:
    """Return the dialect of `file_spec`, overridden by `separator`, `encoding` and the content of `file`."""
    dialect = file_spec.dialect
    if not encoding:
        encoding = None if file.prefix.startswith(_UTF8_BOM_AS_LATIN_1) else dialect.encoding
    if not separator:
        has_default_separator = dialect.separator is not None and dialect.separator in file.prefix
        separator = dialect.separator if has_default_separator else None
    return replace(dialect, separator=separator, encoding=encoding)


def get_side_file_spec(source: object, kind: SideTableKind, schema: DatasetSchema) -> FileSpec:
    """Return the spec of a side table. A file that the caller names may belong to another schema."""
    if not isinstance(source, InputFile):
        return ANY_FILE
    # Several data sets have a movies.dat, and only the ratings beside it can show that it is in Latin-1.
    preferred_schemas = (_DAT_SCHEMA, GENERIC_SCHEMA) if schema is GENERIC_SCHEMA else (schema, _DAT_SCHEMA)
    for candidate in (*preferred_schemas, *DATASET_SCHEMAS):
        file_spec = candidate.get_file_spec(kind)
        if file_spec is not None and file_spec.filter_files([source]):
            return file_spec
    return ANY_FILE
