"""The `Model` call behind each route: a validated request in, a JSON payload out.

Request fields have the names of the Python keywords, so a new option needs only a field in its schema.
"""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import polars as pl

from palate.catalog.catalog import Match
from palate.data.id_map import gather_columns
from palate.exceptions import DataFormatError
from palate.io.archives import list_files, translate_read_errors
from palate.model import Model
from palate.server import request_schemas
from palate.server.item_type import infer_item_type
from palate.server.request_schemas import LIMITS, MAX_DECOMPRESSED_BYTES
from palate.server.responses import Payload, map_errors_to_field
from palate.server.watchlists import read_watchlist

_CHUNK_BYTES = 1 << 20
_ZIP_SIGNATURE = "PK\x03\x04"


def predict_pairs(
    model: Model, pairs: Sequence[request_schemas.Pair], at_least: float | None
) -> pl.DataFrame:
    rows: list[tuple[Any, ...]]
    if any(pair.time is not None for pair in pairs):
        rows = [(pair.user, pair.item, pair.time) for pair in pairs]
    else:
        rows = [(pair.user, pair.item) for pair in pairs]
    with map_errors_to_field("pairs", ["at_least"]):
        return model.predict(rows, at_least=at_least)


def predict_batch(model: Model, request: request_schemas.Batch) -> Payload:
    return {"predictions": predict_pairs(model, request.pairs, request.at_least)}


def recommend_items(model: Model, request: request_schemas.RankingOptions) -> Payload:
    items = _call_method(model.recommend, request)
    return {"items": _add_item_metadata(model, items) if request.details else items}


def find_similar_items(model: Model, request: request_schemas.SimilarQuery) -> Payload:
    items = _call_method(model.similar, request)
    return {"items": _add_item_metadata(model, items) if request.details else items}


def rerank_candidates(model: Model, request: request_schemas.RerankRequest) -> Payload:
    return {"items": _call_method(model.rerank, request)}


def find_audience(model: Model, request: request_schemas.AudienceQuery) -> Payload:
    return {"users": _call_method(model.audience, request)}


def explain_prediction(model: Model, request: request_schemas.RequestSchema) -> Payload:
    return {"parts": _call_method(model.explain, request)}


def search_titles(model: Model, request: request_schemas.SearchQuery) -> Payload:
    with map_errors_to_field("q", ["n"]):
        items = model.search(request.q, request.n)
    return {"items": _add_item_metadata(model, items["item", "title"])}


def list_onboarding_items(model: Model, request: request_schemas.StartersQuery) -> Payload:
    items = model.starters(request.n)
    return {"items": _add_item_metadata(model, items["item", "title"])}


def match_ratings(model: Model, request: request_schemas.Typed) -> Payload:
    ratings = request.model_dump()["ratings"]
    with map_errors_to_field("ratings", request.model_fields_set):
        return _build_match_payload(model.match(ratings, scale=request.scale))


def import_export_file(model: Model, upload: bytes) -> Payload:
    with map_errors_to_field("body"):
        _check_decompressed_size(upload)
        return _build_match_payload(model.match(upload))


def import_watchlist_file(model: Model, upload: bytes) -> Payload:
    with map_errors_to_field("body"):
        _check_decompressed_size(upload)
        return _build_match_payload(model.catalog.match(read_watchlist(upload), None))


def describe_model(model: Model) -> Payload:
    """Return `model.details`, the values that the genre and year filters can take, and the request limits."""
    metadata = model.ratings.catalogue
    genres = []
    year_range = None
    if metadata is not None and "genres" in metadata:
        genres = sorted(metadata["genres"].explode().drop_nulls().unique())
    if metadata is not None and "year" in metadata and metadata["year"].count() > 0:
        year_range = [metadata["year"].min(), metadata["year"].max()]
    item_type = infer_item_type(metadata, genres)
    return model.details | {"item_type": item_type, "genres": genres, "years": year_range, "limits": LIMITS}


def _call_method(method: Callable[..., pl.DataFrame], request: request_schemas.RequestSchema) -> pl.DataFrame:
    keywords = request.to_keywords()
    # The readers that parse `ratings` are shared with other calls, so their errors name no parameter.
    with map_errors_to_field("ratings" if "ratings" in keywords else "request", {*keywords, "user"}):
        return method(**keywords)


def _add_item_metadata(model: Model, items: pl.DataFrame) -> pl.DataFrame:
    """Append the columns `year` and `genres`, where the model has them."""
    metadata = model.ratings.catalogue
    if metadata is None:
        return items
    columns = (metadata[name] for name in ("year", "genres") if name in metadata)
    item_indices = model.ratings.items.encode(items["item"])
    return items.hstack(gather_columns(columns, item_indices))


def _build_match_payload(match: Match) -> Payload:
    return {
        "matched": pl.concat([match.matched[match.chronological_order], match.watched], how="diagonal"),
        "unmatched": match.unmatched,
        "summary": match.summary,
    }


def _check_decompressed_size(upload: bytes) -> None:
    """The library's own decompression limit is sized for whole data sets, which is too much for a request."""
    for total_bytes in accumulate(_iter_decompressed_sizes(upload)):
        if total_bytes > MAX_DECOMPRESSED_BYTES:
            raise DataFormatError(
                f"The upload decompresses to over {MAX_DECOMPRESSED_BYTES >> 20} MB. Send only the ratings."
            )


def _iter_decompressed_sizes(upload: bytes) -> Iterator[int]:
    for file in list_files(upload):
        yield from map(len, file.iter_chunks(_CHUNK_BYTES))
        if file.prefix.startswith(_ZIP_SIGNATURE):  # An Excel workbook is itself a ZIP archive.
            with translate_read_errors(file.name), zipfile.ZipFile(file.opener()) as workbook:
                yield sum(entry.file_size for entry in workbook.infolist())
