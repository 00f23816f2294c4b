"""The `ModelFamily` of `mf` and `bayes`: a matrix factorization, and for `bayes` the ranker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, cast

from palate.data.ratings import Ratings
from palate.models.base import Component, Components, FactorMatrices, FitOptions
from palate.models.content.components import (
    add_new_items,
    fit_content_components,
    load_content_components,
    update_content_components,
)
from palate.models.embeddings import Embeddings
from palate.models.factorization.corrected_predictor import build_predictor
from palate.models.factorization.model import FactorizationModel
from palate.models.family import Capabilities, FitContext, FitResult, Sections
from palate.models.hybrid.components import (
    ITEM_ITEM_SECTION,
    build_ranking_scorers,
    fit_ranking_components,
    get_item_item,
    load_ranking_components,
    update_ranking_components,
)
from palate.models.hybrid.relevance_weighted import RelevanceWeightedScorer
from palate.models.rating_scorer import RatingScorer
from palate.models.similarity import EmbeddingSimilarity
from palate.utils.progress import log_info

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_PREDICTOR = "predictor"
_FULL_MODEL_NAME = "bayes"  # Adds side features, time effects and the ranker.


def fit_components(
    names: Sequence[str], ratings: Ratings, options: FitOptions, context: FitContext
) -> Iterator[FitResult]:
    for name in names:
        start_time = perf_counter()
        components: dict[str, Component] = {_PREDICTOR: _fit_predictor(name, ratings, options, context)}
        seconds = perf_counter() - start_time
        if options.lists and name == _FULL_MODEL_NAME:
            components |= fit_ranking_components(ratings, options) | fit_content_components(ratings)
        yield FitResult(components, seconds)


def update_components(
    name: str,
    components: Components,
    before: Ratings,
    change: InteractionsChange[Ratings],
    options: FitOptions,
) -> Components:
    from palate.models.factorization.incremental import update_factorization

    predictor = _get_predictor(components)
    updated: dict[str, Component] = {}
    if ITEM_ITEM_SECTION in components:
        updated |= update_ranking_components(components, before, change, options)
        updated |= update_content_components(components, before, change)
    updated_predictor = update_factorization(predictor, before, change)
    if updated_predictor is None:
        log_info("Refitting the model, because a large share of its ratings changed since the last fit.")
        updated_predictor = _fit_predictor(name, change.ratings, options, FitContext())
    updated[_PREDICTOR] = updated_predictor
    return updated


def load_components(sections: Sections, ratings: Ratings) -> Components:
    components: dict[str, Component] = {
        _PREDICTOR: FactorizationModel.from_tensors(sections.get(_PREDICTOR, {}), ratings)
    }
    if ITEM_ITEM_SECTION in sections:
        components |= load_ranking_components(sections, ratings) | load_content_components(sections, ratings)
    return components


def build_capabilities(components: Components, ratings: Ratings) -> Capabilities:
    predictor = _get_predictor(components)

    def get_factor_matrices() -> FactorMatrices | None:
        matrices = predictor.get_factor_matrices()
        return None if matrices is None else FactorMatrices(*matrices)

    rating_scorer = RatingScorer(ratings, predictor, get_factor_matrices)
    embeddings = predictor.get_item_embeddings()
    has_embeddings = embeddings.any()  # All factors are zero if the data has no latent structure.
    capabilities = Capabilities(
        scorer=rating_scorer,
        cold_start_scorer=RelevanceWeightedScorer(ratings, predictor),
        rating_scorer=rating_scorer,
        negated_rating_scorer=rating_scorer.negate_scores(),
        predictor=build_predictor(predictor, ratings),
        similarity=EmbeddingSimilarity(embeddings) if has_embeddings else None,
        compute_item_embeddings=lambda: embeddings if has_embeddings else None,
        compute_embeddings=lambda: _compute_rating_embeddings(predictor),
        learning_curve=predictor.learning_curve,
    )
    if ITEM_ITEM_SECTION not in components:
        return capabilities
    scorers = build_ranking_scorers(components, ratings, predictor, get_factor_matrices)
    capabilities = replace(
        capabilities,
        scorer=scorers.default,
        cold_start_scorer=scorers.cold_start,
        interaction_scorer=scorers.timeless,
        item_item=get_item_item(components),
    )
    return add_new_items(capabilities, components, ratings)


def _fit_predictor(
    name: str, ratings: Ratings, options: FitOptions, context: FitContext
) -> FactorizationModel:
    from palate.models.factorization.training import fit_factorization

    is_full_model = name == _FULL_MODEL_NAME
    return fit_factorization(
        ratings, options, is_full_model, context.validation_data, context.used_checkpoints
    )


def _compute_rating_embeddings(predictor: FactorizationModel) -> Embeddings:
    """The calibration is left out, since it is not bilinear."""
    matrices = replace(predictor, calibration=None).get_factor_matrices()
    assert matrices is not None
    return Embeddings(*matrices[:2])


def _get_predictor(components: Components) -> FactorizationModel:
    return cast("FactorizationModel", components[_PREDICTOR])
