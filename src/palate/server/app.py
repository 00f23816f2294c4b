"""The API, the web page and their middleware, as one ASGI application."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute

from palate import __version__
from palate.model import Model
from palate.server.body_limits import BodyLimitMiddleware
from palate.server.metrics import MetricsMiddleware, ServerMetrics
from palate.server.model_reloader import ModelReloader
from palate.server.response_schemas import ERROR_RESPONSES
from palate.server.responses import add_exception_handlers
from palate.server.routes import add_routes
from palate.server.security import AccessPolicy, SecurityMiddleware
from palate.utils.files import PathLike

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def create_app(
    model: Model | PathLike, *, host: str = "127.0.0.1", allow_host: Iterable[str] = ()
) -> FastAPI:
    """Return the application that `serve` runs, for another ASGI server that will listen on `host`."""
    policy = AccessPolicy.from_options(host, allow_host)
    metrics = ServerMetrics()
    reloader = ModelReloader(model, metrics)

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with reloader.watch_file():
            yield

    app = FastAPI(
        title="Palate",
        summary="Predict ratings and recommend items.",
        version=__version__,
        lifespan=manage_lifespan,
        responses=ERROR_RESPONSES,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # These would record request data.
    )
    add_routes(app, reloader, metrics)
    api_routes = {route.path for route in app.routes if isinstance(route, APIRoute)}
    for path in _STATIC_DIRECTORY.iterdir():
        if path.suffix in _MEDIA_TYPES:
            _add_static_route(app, path)
    add_exception_handlers(app)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(SecurityMiddleware, policy=policy)
    app.add_middleware(MetricsMiddleware, metrics=metrics, routes=api_routes)
    if policy.token:
        _add_security_schemes(app.openapi())
    return app


def _add_static_route(app: FastAPI, path: Path) -> None:
    """Serve `path` from memory at a fixed URL, so that no request is ever converted to a file path."""
    content = path.read_bytes()

    async def send_file(request: object) -> Response:
        return Response(content, media_type=_MEDIA_TYPES[path.suffix])

    url = "/" if path.name == "index.html" else f"/static/{path.name}"
    app.add_route(url, send_file, include_in_schema=False)


def _add_security_schemes(openapi_schema: dict[str, Any]) -> None:
    schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    openapi_schema["components"]["securitySchemes"] = schemes
    openapi_schema["security"] = [{name: []} for name in schemes]
    openapi_schema["paths"]["/health"]["get"]["security"] = []
