"""Response schemas. Their class names appear in `/openapi.json`, so they must not change.

Polars serializes the rows directly, and the tests validate its output against these schemas.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_RANGE_LENGTH = Field(min_length=2, max_length=2)
ExternalId = Annotated[int | str, Field(description="An id.")]
StandardDeviation = Annotated[float, Field(description="The predictive standard deviation of the rating.")]


class ResponseSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ResponseWithNotes(ResponseSchema):
    notes: Annotated[list[str], Field(description="Messages for the client, such as about an unknown user.")]


class Health(ResponseSchema):
    status: Literal["ok"]


class About(ResponseSchema):
    model: str
    source: str
    simulated: bool
    feedback: Literal["explicit", "implicit"]
    ratings: Annotated[int, Field(description="The number of ratings or events.")]
    users: int
    items: int
    scale: Annotated[
        Annotated[list[float], _RANGE_LENGTH] | None, Field(description="Null for an event log.")
    ]
    event_types: list[str]
    target: Annotated[str | None, Field(description="The event type that is predicted; null for all.")]
    repeats: Annotated[bool, Field(description="The default of `repeats`.")]
    times: bool
    newest_event: Annotated[str | None, Field(description="The latest time in the data, in ISO 8601.")]
    titles: bool
    lists: Annotated[bool, Field(description="Whether the model can rank by interaction score.")]
    clip: bool
    options: dict[str, Any]
    updates: Annotated[int, Field(description="The number of updates since the fit.")]
    checksum: Annotated[str | None, Field(description="Identifies the contents of the model file.")]
    item_type: Annotated[Literal["film", "book", "item"], Field(description="Inferred from the catalogue.")]
    genres: list[str]
    years: Annotated[
        Annotated[list[int], _RANGE_LENGTH] | None, Field(description="The earliest and latest item year.")
    ]
    limits: Annotated[dict[str, int], Field(description="The size limits of one request.")]


class Prediction(ResponseSchema):
    user: ExternalId
    item: ExternalId
    prediction: float
    sd: StandardDeviation
    low: Annotated[float, Field(description="With `high`, a 90% interval.")]
    high: float
    basis: Annotated[Literal["both", "user", "item", "none"], Field(description="Which ids the model knew.")]
    chance: float | None = None


class Predictions(ResponseWithNotes):
    predictions: list[Prediction]


class Titled(ResponseSchema):
    item: ExternalId
    title: str | None
    year: int | None = None
    genres: list[str] | None = None


class Ranked(Titled):
    rank: int
    score: float


class Recommended(Ranked):
    user: ExternalId | None
    prediction: Annotated[float | None, Field(description="Absent, like `sd`, if the model only ranks.")] = (
        None
    )
    sd: StandardDeviation | None = None
    because: list[str] | None = None


class Recommendations(ResponseWithNotes):
    items: list[Recommended]


class Neighbours(ResponseWithNotes):
    items: list[Ranked]


class Titles(ResponseWithNotes):
    items: list[Titled]


class Part(ResponseSchema):
    part: Literal["baseline", "rating", "event", "time", "remainder", "clipping", "prediction", "score"]
    item: ExternalId | None
    title: str | None
    rating: float | None
    effect: float


class Explanation(ResponseWithNotes):
    parts: Annotated[
        list[Part],
        Field(description="The contributions, followed by their sum: the prediction or the score."),
    ]


class Matched(ResponseSchema):
    item: ExternalId
    title: str | None
    rating: Annotated[float | None, Field(description="On the model's scale; null if only seen.")]


class Unmatched(ResponseSchema):
    title: str | None
    year: int | None
    rating: float | None
    reason: str


class Match(ResponseWithNotes):
    matched: list[Matched]
    unmatched: list[Unmatched]
    summary: str


class Error(ResponseSchema):
    field: Annotated[str, Field(description="The field or header at fault, such as `ratings.3.rating`.")]
    detail: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": Error, "description": description}
    for status_code, description in {
        400: "The Host is not allowed, a proxy is used without a token, or the body cannot be read.",
        401: "The token is missing or invalid.",
        404: "The id or title matches no item, or several.",
        408: "The body timed out.",
        413: "The body is too large.",
        422: "A field is invalid.",
        503: "Too many large requests are in progress.",
    }.items()
}
# The HTTP parser sends its own response, before the application sees the request.
ERROR_RESPONSES[400]["description"] += " In plain text: the request is not HTTP, or its URL is over 64 kB."
ERROR_RESPONSES[400]["content"] = {"text/plain": {"schema": {"type": "string"}}}
