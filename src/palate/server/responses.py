"""JSON responses: results with their notes, and errors with the field at fault."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import polars as pl
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from palate.exceptions import PalateError, UnknownItemError
from palate.server.request_schemas import MAX_BODY_BYTES, UNION_TAGS
from palate.utils.progress import Reporter, use_reporter

BODY_TOO_LARGE_MESSAGE = f"The limit is {MAX_BODY_BYTES >> 20} MB. Send a smaller request."

# The members of a JSON object. A data frame is serialized as an array of row objects.
type Payload = dict[str, Any]


class NoteCollector(Reporter):
    """Collects the library's notes. They quote ids and titles, so they go to the client, never to the log."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.is_fallback = False

    def log_info(self, message: str) -> None:
        self.messages.append(message)

    def report_fallback(self, message: str) -> None:
        self.is_fallback = True
        self.log_info(message)


def build_response(compute_payload: Callable[[], Payload], on_fallback: Callable[[], None]) -> Response:
    """Call `compute_payload`, and serialize its result together with the `notes` that it emitted."""
    collector = NoteCollector()
    with use_reporter(collector):
        payload = compute_payload() | {"notes": collector.messages}
    if collector.is_fallback:
        on_fallback()
    members = (f'"{key}":{_serialize_value(value)}' for key, value in payload.items())
    return make_json_response("{" + ",".join(members) + "}")


def make_json_response(serialized_json: str) -> Response:
    return Response(serialized_json, media_type="application/json")


def _serialize_value(value: object) -> str:
    return value.write_json() if isinstance(value, pl.DataFrame) else json.dumps(value)


def format_json_field(name: str, value: object) -> str:
    """Return `name` in backticks for a `value` of None, and otherwise a JSON member: `"scale": [1, 10]`."""
    if value is None:
        return f"`{name}`"
    return f'"{name}": {json.dumps(value, ensure_ascii=False, default=str)}'


class ApiError(Exception):
    """A rejected request. `field` names the field or header at fault."""

    def __init__(
        self, status_code: int, field: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.field = field
        self.headers = headers

    def to_response(self) -> JSONResponse:
        field = _replace_surrogates(self.field)
        message = _replace_surrogates(str(self))
        return JSONResponse({"field": field, "detail": f"{field}: {message}"}, self.status_code, self.headers)


def _replace_surrogates(text: str) -> str:
    """Errors may quote the request, whose JSON can contain lone surrogates that UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


@contextmanager
def map_errors_to_field(default_field: str, request_fields: Collection[str] = ()) -> Iterator[None]:
    """Convert a `PalateError` to an `ApiError`.

    The field is the error's `parameter` if that is one of `request_fields`, and otherwise `default_field`.
    """
    try:
        yield
    except PalateError as error:
        status_code = 404 if isinstance(error, UnknownItemError) else 422
        field = default_field
        if error.parameter is not None and error.parameter in request_fields:
            field = error.parameter
        raise ApiError(status_code, field, str(error)) from error


def add_exception_handlers(app: FastAPI) -> None:
    """Give FastAPI's own errors the JSON form of `ApiError`."""

    @app.exception_handler(ApiError)
    async def handle_api_error(request: Request, error: ApiError) -> JSONResponse:
        return error.to_response()

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        if first_error["type"] == "json_invalid" or isinstance(error.body, bytes):
            message = "Send JSON, with the header Content-Type: application/json."
            return ApiError(422, "body", message).to_response()
        location, *field_path = first_error["loc"]
        field = ".".join(str(part) for part in field_path if part not in UNION_TAGS) or location
        message = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        return ApiError(422, field, f"{message}.").to_response()

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> JSONResponse:
        field = {404: "path", 405: "method"}.get(error.status_code, "body")
        message = f"{error.detail}. See /openapi.json."
        return ApiError(error.status_code, field, message, error.headers).to_response()
