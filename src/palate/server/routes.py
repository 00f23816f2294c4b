"""The routes of the API. Each `name` is an operation id in `/openapi.json`, so it must not change."""

import json
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool

from palate.model import Model
from palate.server import model_calls, request_schemas, response_schemas
from palate.server.metrics import ServerMetrics
from palate.server.model_reloader import ModelReloader
from palate.server.query_binding import register_query_route
from palate.server.responses import Payload, build_response, make_json_response
from palate.utils.arrays import UNKNOWN_INDEX

# Small requests run on the event loop, since threads that contend for the GIL only delay each other.
# Larger ones run in a worker thread, so that they block no other request.
_MAX_INLINE_ROWS = 300
_MAX_INLINE_GROUP_SIZE = 3
_ITEM_REFERENCE_FIELDS = ("item", "candidates", "only", "exclude")  # These take titles as well as ids.
_UPLOAD_REQUEST_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


def add_routes(app: FastAPI, reloader: ModelReloader, metrics: ServerMetrics) -> None:
    count_fallback = metrics.fallbacks.inc

    async def run_in_thread[RequestT](
        model_call: Callable[[Model, RequestT], Payload], request: RequestT
    ) -> Response:
        compute_payload = partial(model_call, reloader.model, request)
        return await run_in_threadpool(build_response, compute_payload, count_fallback)

    async def dispatch_by_size[RequestT: request_schemas.RequestSchema](
        model_call: Callable[[Model, RequestT], Payload], request: RequestT
    ) -> Response:
        model = reloader.model
        if _can_run_inline(model, request):
            return build_response(partial(model_call, model, request), count_fallback)
        return await run_in_thread(model_call, request)

    # Routes are matched in order, so the most frequent come first.
    @register_query_route(
        app, "/recommend", name="recommend_for_user", response_model=response_schemas.Recommendations
    )
    async def get_recommendations(query: request_schemas.UserQuery) -> Response:
        """Top-N recommendations for a user or a session. An unknown user gets popular items, and a note."""
        return await dispatch_by_size(model_calls.recommend_items, query)

    @app.post("/recommend", name="recommend", response_model=response_schemas.Recommendations)
    async def post_recommendations(body: request_schemas.ListRequest) -> Response:
        """Top-N recommendations for a known `user`, a session's `history`, or a new user's `ratings`."""
        return await dispatch_by_size(model_calls.recommend_items, body)

    @app.post("/rerank", name="rerank", response_model=response_schemas.Reranking)
    async def post_reranking(body: request_schemas.RerankRequest) -> Response:
        """Every candidate once, best first. Unknown candidates come last, with `known` false."""
        return await dispatch_by_size(model_calls.rerank_candidates, body)

    @register_query_route(app, "/predict", name="predict", response_model=response_schemas.Prediction)
    async def get_prediction(query: request_schemas.PairQuery) -> Response:
        """The predicted rating of one item by one user."""
        predictions = model_calls.predict_pairs(reloader.model, [query], query.at_least)
        return make_json_response(predictions.write_json()[1:-1])  # The only row, without array brackets.

    @app.post("/predict", name="predict_batch", response_model=response_schemas.Predictions)
    async def post_predictions(body: request_schemas.Batch) -> Response:
        """One prediction for each pair, in order."""
        return await dispatch_by_size(model_calls.predict_batch, body)

    @register_query_route(app, "/similar", name="similar", response_model=response_schemas.Neighbours)
    async def get_similar_items(query: request_schemas.SimilarQuery) -> Response:
        """The items most similar to `item`, or those that are bought with it."""
        return await dispatch_by_size(model_calls.find_similar_items, query)

    @app.post("/similar", name="similar_among", response_model=response_schemas.Neighbours)
    async def post_similar_items(body: request_schemas.SimilarRequest) -> Response:
        """The same as `GET /similar`, with filters that are too long for a URL."""
        return await dispatch_by_size(model_calls.find_similar_items, body)

    @register_query_route(
        app, "/explain", name="explain_for_user", response_model=response_schemas.Explanation
    )
    async def get_explanation(query: request_schemas.ExplainQuery) -> Response:
        """The contribution of each of a known user's ratings to a prediction."""
        return await dispatch_by_size(model_calls.explain_prediction, query)

    @app.post("/explain", name="explain", response_model=response_schemas.Explanation)
    async def post_explanation(body: request_schemas.ExplainRequest) -> Response:
        """The contributions to a prediction, for a known `user` or for a new user with these `ratings`."""
        return await dispatch_by_size(model_calls.explain_prediction, body)

    @register_query_route(app, "/audience", name="audience", response_model=response_schemas.Audience)
    async def get_audience(query: request_schemas.AudienceQuery) -> Response:
        """The users most likely to want one item."""
        return await run_in_thread(model_calls.find_audience, query)

    @register_query_route(app, "/search", name="search", response_model=response_schemas.Titles)
    async def get_search_results(query: request_schemas.SearchQuery) -> Response:
        """Items by title, tolerating typos."""
        return await run_in_thread(model_calls.search_titles, query)

    @register_query_route(app, "/starters", name="starters", response_model=response_schemas.Titles)
    async def get_onboarding_items(query: request_schemas.StartersQuery) -> Response:
        """Popular, diverse items for a new user to rate."""
        return await run_in_thread(model_calls.list_onboarding_items, query)

    @app.post("/match", name="match", response_model=response_schemas.Match)
    async def post_match(body: request_schemas.Typed) -> Response:
        """Match ratings to the model's items, by id or title."""
        return await run_in_thread(model_calls.match_ratings, body)

    @app.post(
        "/import",
        name="import_ratings",
        response_model=response_schemas.Match,
        openapi_extra={"requestBody": _UPLOAD_REQUEST_BODY},
    )
    async def post_import(request: Request) -> Response:
        """Match a Letterboxd, IMDb or MovieLens export, or a file of titles and ratings, sent as the body."""
        return await run_in_thread(model_calls.import_export_file, await request.body())

    @app.post(
        "/watchlist/import",
        name="import_watchlist",
        response_model=response_schemas.Match,
        openapi_extra={"requestBody": _UPLOAD_REQUEST_BODY},
    )
    async def post_watchlist_import(request: Request) -> Response:
        """Match an export's watchlist, sent as the body. Pass the ids on as `only` or `candidates`."""
        return await run_in_thread(model_calls.import_watchlist_file, await request.body())

    @app.get("/model", name="model_details", response_model=response_schemas.About)
    def get_model_details() -> Response:
        """The model's training data and fit options, and the request limits."""
        return make_json_response(json.dumps(model_calls.describe_model(reloader.model)))

    @app.get(
        "/metrics",
        name="metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
    )
    def get_metrics() -> Response:
        """Requests, latency, fallbacks, reloads and the model's age, in Prometheus's text format."""
        text = metrics.render_text(reloader.model, reloader.modified_time)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health", name="health", response_model=response_schemas.Health)
    async def get_health() -> Response:
        """The only route that needs no token."""
        return make_json_response('{"status":"ok"}')


def _can_run_inline(model: Model, request: request_schemas.RequestSchema) -> bool:
    """Return whether `request` involves few rows and needs no title search."""
    fields = vars(request)
    row_count = fields.get("n", 0) + sum(len(value) for value in fields.values() if isinstance(value, list))
    if row_count > _MAX_INLINE_ROWS:
        return False
    if isinstance(fields.get("user"), list) and len(fields["user"]) > _MAX_INLINE_GROUP_SIZE:
        return False
    if fields.get("by") == "basket" and model.ratings.feedback == "explicit":  # May build its index.
        return False
    if any(isinstance(row, list) or row.title is not None for row in fields.get("ratings") or ()):
        return False
    for name in _ITEM_REFERENCE_FIELDS:
        value = fields.get(name) or []
        for reference in value if isinstance(value, list) else [value]:
            if isinstance(reference, str) and model.ratings.items.get_index(reference) == UNKNOWN_INDEX:
                return False
    return True
