"""GET routes whose query string is bound to one Pydantic model.

FastAPI's own binding takes half as long as computing a top-N list.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, get_origin, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

type QueryHandler = Callable[[Any], Awaitable[Response]]


def register_query_route(
    app: FastAPI, path: str, *, name: str, response_model: type[BaseModel]
) -> Callable[[QueryHandler], None]:
    """Return a decorator for a handler whose only parameter, `query`, is annotated with its schema."""

    def register_handler(handler: QueryHandler) -> None:
        schema = get_type_hints(handler)["query"]
        list_fields = {
            key for key, field in schema.model_fields.items() if get_origin(field.annotation) is list
        }

        async def handle_request(request: Request) -> Response:
            return await handler(_parse_query(request, schema, list_fields))

        app.add_api_route(
            path,
            handle_request,
            name=name,
            description=handler.__doc__,
            response_model=response_model,
            openapi_extra={"parameters": _build_openapi_parameters(schema)},
        )

    return register_handler


def _parse_query(request: Request, schema: type[BaseModel], list_fields: set[str]) -> BaseModel:
    values_by_name = defaultdict(list)
    for name, value in request.query_params.multi_items():
        values_by_name[name].append(value)
    # A repeated scalar field stays a list, which validation then rejects.
    fields = {
        name: values if name in list_fields or len(values) > 1 else values[0]
        for name, values in values_by_name.items()
    }
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        details = [{**detail, "loc": ("query", *detail["loc"])} for detail in error.errors()]
        raise RequestValidationError(details) from None


def _build_openapi_parameters(schema: type[BaseModel]) -> list[dict[str, Any]]:
    json_schema = schema.model_json_schema()
    required_fields = json_schema.get("required", ())
    return [
        {"name": name, "in": "query", "required": name in required_fields, "schema": field_schema}
        for name, field_schema in json_schema["properties"].items()
    ]
