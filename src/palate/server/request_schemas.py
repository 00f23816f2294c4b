"""Request schemas and limits. Where the library takes a file or a list, a request can hold only the list.

The class names of request bodies and of their parts appear in `/openapi.json`, so they must not change.
"""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    WithJsonSchema,
    model_validator,
)

from palate.parameters import (
    MAX_BASKET_SIZE,
    MAX_CANDIDATE_COUNT,
    MAX_CONDITION_COUNT,
    MAX_GROUP_SIZE,
    MAX_HISTORY_LENGTH,
    RankingOption,
    SimilarityOption,
)

MAX_BODY_BYTES = 8 << 20
MAX_DECOMPRESSED_BYTES = 32 << 20
MAX_PAIRS = 10_000
MAX_RATINGS = 20_000
MAX_IDS = 100_000
MAX_N = 1_000
MAX_TEXT_LENGTH = 1_000
MAX_SEARCH_LENGTH = 200
LIMITS = {
    "body": MAX_BODY_BYTES,
    "pairs": MAX_PAIRS,
    "ratings": MAX_RATINGS,
    "history": MAX_HISTORY_LENGTH,
    "candidates": MAX_CANDIDATE_COUNT,
    "ids": MAX_IDS,
    "n": MAX_N,
}
# The branches of a field that takes one value or several. They are omitted from the field of an error.
UNION_TAGS = _ONE, _MANY = "<one>", "<many>"


def _validate_id(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int:
        return value if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, str) and 0 < len(value) <= MAX_TEXT_LENGTH:
        value.encode()  # Raises a ValueError for a lone surrogate, which JSON can encode.
        return value
    raise ValueError(f"An id is an integer, or a string of 1 to {MAX_TEXT_LENGTH:,} characters")


_ID_SCHEMA = {
    "anyOf": [{"type": "integer"}, {"type": "string", "minLength": 1, "maxLength": MAX_TEXT_LENGTH}]
}

# One validator for both types, so that an error names the field and not a branch of the union.
Id = Annotated[int | str, PlainValidator(_validate_id), WithJsonSchema(_ID_SCHEMA)]
IdList = Annotated[list[Id], Field(max_length=MAX_IDS, fail_fast=True)]
Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]
Rating = Annotated[float, Field(ge=-1e38, le=1e38)]
ItemCount = Annotated[int, Field(ge=1, le=MAX_N, description="The number of items.")]
ItemReference = Annotated[Id, Field(description="An id or a title.")]
RatingThreshold = Annotated[
    Rating | None, Field(description="Adds `chance`: the probability of at least this rating.")
]
IncludeMetadata = Annotated[
    bool, Field(description="Adds each item's `year` and `genres`, where they are known.")
]
Timestamp = Annotated[int, Field(ge=-(10**10), le=10**11, description="Unix seconds.")]
Repeats = Annotated[
    bool | None, Field(description="Whether a user's own items count. See `/model` for the default.")
]

_BY_LIST_TYPE = Discriminator(lambda value: _MANY if isinstance(value, list) else _ONE)
Users = Annotated[
    Annotated[Id, Tag(_ONE)]
    | Annotated[list[Id], Field(min_length=1, max_length=MAX_GROUP_SIZE), Tag(_MANY)],
    _BY_LIST_TYPE,
    Field(description="A user's id. Several users get one list, as a group."),
]
ItemReferences = Annotated[
    Annotated[Id, Tag(_ONE)]
    | Annotated[list[Id], Field(min_length=1, max_length=MAX_BASKET_SIZE), Tag(_MANY)],
    _BY_LIST_TYPE,
    Field(description="An id or a title, or several."),
]
Conditions = Annotated[
    Annotated[Text, Tag(_ONE)] | Annotated[list[Text], Field(max_length=MAX_CONDITION_COUNT), Tag(_MANY)],
    _BY_LIST_TYPE,
]
Where = Annotated[Conditions, Field(description="Comparisons on catalogue columns, such as `price<20`.")]
Boost = Annotated[Conditions, Field(description="Comparisons with a factor, such as `brand=acme:1.5`.")]
Caps = Annotated[
    Conditions, Field(description="The most items with one value of a column, such as `brand:2`.")
]


class RequestSchema(BaseModel):
    # Unknown fields are rejected, since a misspelled filter would otherwise be ignored.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def to_keywords(self) -> dict[str, Any]:
        """Return the non-default fields as keywords of a `Model` method. `details` is the server's own."""
        keywords = self.model_dump(exclude_defaults=True)
        keywords.pop("details", None)
        return keywords


class Pair(RequestSchema):
    user: Id
    item: Id
    time: Timestamp | None = None


class PairQuery(Pair):
    at_least: RatingThreshold = None


class Batch(RequestSchema):
    pairs: Annotated[list[Pair], Field(min_length=1, max_length=MAX_PAIRS, fail_fast=True)]
    at_least: RatingThreshold = None


def _require_fields(*names: str) -> list[Any]:
    """Return, for each of `names`, a JSON Schema that requires that field to be non-null."""
    return [{"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in names]


class Rated(RequestSchema):
    """One rating, by `item` or by `title`. A null `rating` marks the item as seen but not rated."""

    model_config = ConfigDict(json_schema_extra={"anyOf": _require_fields("item", "title")})

    item: Id | None = None
    title: Text | None = None
    year: Annotated[int, Field(ge=0, le=9999)] | None = None
    rating: Rating | None
    time: Timestamp | None = None

    @model_validator(mode="after")
    def _validate_item_or_title(self) -> Self:
        if self.item is None and self.title is None:
            raise ValueError("Give an `item` or a `title`")
        return self


def _validate_scale(scale: list[float]) -> list[float]:
    if scale[0] >= scale[1]:
        raise ValueError("Give the lowest rating and then the highest, as in [1, 10]")
    return scale


RatingList = Annotated[list[Rated], Field(max_length=MAX_RATINGS, fail_fast=True)]


def _classify_ratings(value: Any) -> str:
    return _MANY if isinstance(value, list) and value and isinstance(value[0], list) else _ONE


GroupRatings = Annotated[
    Annotated[RatingList, Tag(_ONE)]
    | Annotated[
        list[Annotated[RatingList, Field(min_length=1)]],
        Field(min_length=1, max_length=MAX_GROUP_SIZE, fail_fast=True),
        Tag(_MANY),
    ],
    Discriminator(_classify_ratings),
    Field(description="A new user's ratings, or one list of ratings for each member of a group."),
]
Scale = Annotated[
    Annotated[list[Rating], Field(min_length=2, max_length=2), AfterValidator(_validate_scale)] | None,
    Field(description="The lowest and highest of `ratings`, if they are not on the model's scale."),
]


class Typed(RequestSchema):
    ratings: RatingList
    scale: Scale = None


class Event(RequestSchema):
    """One event of a session."""

    item: Id
    time: Timestamp | None = None
    event: Annotated[Text | None, Field(description="One of the model's `event_types`.")] = None


def _wrap_item_id(value: Any) -> Any:
    return value if isinstance(value, dict) else {"item": value}


EventList = Annotated[
    list[Annotated[Event, BeforeValidator(_wrap_item_id, json_schema_input_type=Event | Id)]],
    Field(max_length=MAX_HISTORY_LENGTH, fail_fast=True, description="Item ids or events, oldest first."),
]
HistoryIds = Annotated[
    list[Id],
    Field(max_length=MAX_HISTORY_LENGTH, description="A session's items, oldest first. Extends `user`."),
]
Candidates = Annotated[
    list[Id], Field(max_length=MAX_CANDIDATE_COUNT, fail_fast=True, description="Ids or titles.")
]
_USER_FIELDS = ("user", "history", "ratings")


class UserOrGroup(RequestSchema):
    """A known `user`, a session's `history`, both, or the `ratings` of a new user; or a group of users."""

    model_config = ConfigDict(json_schema_extra={"anyOf": _require_fields(*_USER_FIELDS)})

    user: Users | None = None
    history: EventList | None = None
    ratings: GroupRatings | None = None
    scale: Scale = None

    @model_validator(mode="after")
    def _validate_user_fields(self) -> Self:
        has_user = any(getattr(self, name) is not None for name in _USER_FIELDS)
        if has_user == getattr(self, "trending", False) or None not in (self.history, self.ratings):
            raise ValueError("Give `user` or `ratings`, or a `history` with or without `user`")
        return self


class ItemListOptions(RequestSchema):
    n: ItemCount = 10
    details: IncludeMetadata = False
    genre: Annotated[list[Text], Field(max_length=100)] = []
    year: Annotated[
        Annotated[str, Field(pattern=r"^([0-9]{4}(-([0-9]{4})?)?|-[0-9]{4}|[0-9]{3}0s)$")] | None,
        Field(description="A year or a range: `1994`, `1990s`, `1990-1999`, `1990-` or `-1999`."),
    ] = None
    min_ratings: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    exclude: IdList = []
    where: Where = []


class RankingOptions(ItemListOptions):
    by: RankingOption | None = None
    worst: bool = False
    boost: Boost = []
    cap: Caps = []
    diversity: Annotated[float, Field(ge=0, le=1, description="Higher values list less alike items.")] = 0
    novelty: Annotated[float, Field(ge=0, le=1, description="Higher values list less popular items.")] = 0
    repeats: Repeats = None
    trending: Annotated[bool, Field(description="A list for nobody in particular, in place of a user.")] = (
        False
    )
    why: Annotated[bool, Field(description="Adds `because`: the user's items that contributed most.")] = False


class UserQuery(RankingOptions):
    user: Users | None = None
    history: HistoryIds = []


class ListRequest(RankingOptions, UserOrGroup):
    model_config = ConfigDict(
        json_schema_extra={
            "oneOf": [
                {"anyOf": _require_fields(*_USER_FIELDS)},
                {"required": ["trending"], "properties": {"trending": {"const": True}}},
            ]
        }
    )

    seen: Annotated[IdList | None, Field(description="Items already watched or bought.")] = None
    only: Annotated[IdList | None, Field(description="Rank only these ids or titles.")] = None


class RerankRequest(UserOrGroup):
    candidates: Candidates
    by: RankingOption | None = None
    where: Where = []
    boost: Boost = []


class SimilarQuery(ItemListOptions):
    item: ItemReferences
    by: Annotated[SimilarityOption, Field(description="`basket` lists what is bought with `item`.")] = (
        "similarity"
    )


class SimilarRequest(SimilarQuery):
    only: IdList | None = None


class AudienceQuery(RequestSchema):
    item: ItemReference
    n: Annotated[ItemCount, Field(description="The number of users.")] = 10
    repeats: Repeats = None


class ExplainQuery(RequestSchema):
    item: ItemReference
    user: Id


class ExplainRequest(UserOrGroup):
    item: ItemReference
    user: Id | None = None
    ratings: RatingList | None = None


class SearchQuery(RequestSchema):
    q: Annotated[
        str, Field(min_length=1, max_length=MAX_SEARCH_LENGTH, description="All or part of a title.")
    ]
    n: ItemCount = 10


class StartersQuery(RequestSchema):
    n: ItemCount = 24
