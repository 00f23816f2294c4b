"""The `ModelFamily` of `hybrid`: on an event log, the two-stage ranker; on ratings, the same as `bayes`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, cast

import numpy as np

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.models.base import Components, FitOptions
from palate.models.content.components import (
    add_new_items,
    fill_new_item_vectors,
    fit_content_components,
    load_content_components,
    update_content_components,
)
from palate.models.embeddings import compute_affinity_embeddings
from palate.models.families import factorization
from palate.models.family import Capabilities, FitContext, FitResult, Sections
from palate.models.hybrid.components import (
    build_ranking_scorers,
    fit_ranking_components,
    get_item_item,
    get_reranker,
    load_ranking_components,
    update_ranking_components,
)
from palate.models.popularity import PopularityScorer
from palate.models.similarity import normalize_rows
from palate.models.trending import Trend, fit_trend, update_trend
from palate.utils.arrays import FloatArray

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_TREND = "trend"
_RATING_MODEL_NAME = "bayes"


def fit_components(
    names: Sequence[str], data: Interactions, options: FitOptions, context: FitContext
) -> Iterator[FitResult]:
    for _ in names:
        start_time = perf_counter()
        components = _fit_model(data, options, context)
        yield FitResult(components, perf_counter() - start_time)


def _fit_model(data: Interactions, options: FitOptions, context: FitContext) -> Components:
    if isinstance(data, Ratings):
        (result,) = factorization.fit_components(
            [_RATING_MODEL_NAME], data, replace(options, lists=True), context
        )
        return result.components
    return fit_ranking_components(data, options) | {_TREND: fit_trend(data)} | fit_content_components(data)


def update_components(
    name: str, components: Components, before: Interactions, change: InteractionsChange, options: FitOptions
) -> Components:
    if isinstance(before, Ratings):
        ratings_change = cast("InteractionsChange[Ratings]", change)
        return factorization.update_components(
            _RATING_MODEL_NAME, components, before, ratings_change, options
        )
    trend = update_trend(cast("Trend", components[_TREND]), change)
    content = update_content_components(components, before, change)
    return update_ranking_components(components, before, change, options) | {_TREND: trend} | content


def load_components(sections: Sections, data: Interactions) -> Components:
    if isinstance(data, Ratings):
        return factorization.load_components(sections, data)
    trend = Trend.from_tensors(sections.get(_TREND, {}), data)
    return load_ranking_components(sections, data) | {_TREND: trend} | load_content_components(sections, data)


def build_capabilities(components: Components, data: Interactions) -> Capabilities:
    if isinstance(data, Ratings):
        return factorization.build_capabilities(components, data)
    scorers = build_ranking_scorers(components, data)
    capabilities = Capabilities(
        scorer=scorers.default,
        cold_start_scorer=PopularityScorer(data, cast("Trend", components[_TREND]).scores),
        interaction_scorer=scorers.timeless,
        item_item=get_item_item(components),
    )
    capabilities = add_new_items(capabilities, components, data)
    reranker = get_reranker(components)
    if reranker is None:
        return capabilities

    def compute_item_embeddings() -> FloatArray:
        directions = reranker.extractor.signals.embeddings.directions
        return fill_new_item_vectors(normalize_rows(directions.astype(np.float32)), components)

    return replace(
        capabilities,
        compute_item_embeddings=compute_item_embeddings,
        compute_embeddings=lambda: compute_affinity_embeddings(data, compute_item_embeddings()),
    )
