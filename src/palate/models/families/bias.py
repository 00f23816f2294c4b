"""The `ModelFamily` of the bias baselines."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from palate.data.ratings import Ratings
from palate.models.base import Components, FitOptions
from palate.models.bias.model import BiasModel
from palate.models.family import Capabilities, FitContext, FitResult, Sections
from palate.models.hybrid.relevance_weighted import RelevanceWeightedScorer
from palate.models.rating_scorer import RatingScorer
from palate.utils.progress import log_info

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_PREDICTOR = "predictor"


def fit_components(
    names: Sequence[str], ratings: Ratings, options: FitOptions, context: FitContext
) -> Iterator[FitResult]:
    """One trainer fits all of `names`, so a bias term that they share is fitted once."""
    from palate.models.bias.training import BiasTrainer  # Loading a model needs no training code.

    trainer = BiasTrainer(ratings)
    logged_terms: set[str] = set()
    for name in names:
        model = trainer.fit(name, options.penalty, options.seed)
        for term in sorted(model.skipped_terms.keys() - logged_terms):
            log_info(f"The {term} step is left out, as {model.skipped_terms[term]}.")
            logged_terms.add(term)
        yield FitResult({_PREDICTOR: model}, trainer.seconds)


def update_components(
    name: str,
    components: Components,
    before: Ratings,
    change: InteractionsChange[Ratings],
    options: FitOptions,
) -> Components:
    from palate.models.bias.training import update_bias_model

    return {_PREDICTOR: update_bias_model(cast("BiasModel", components[_PREDICTOR]), change.ratings)}


def load_components(sections: Sections, ratings: Ratings) -> Components:
    return {_PREDICTOR: BiasModel.from_tensors(sections.get(_PREDICTOR, {}), ratings)}


def build_capabilities(components: Components, ratings: Ratings) -> Capabilities:
    model = cast("BiasModel", components[_PREDICTOR])
    # A sum of bias terms orders the items identically for all users. A random draw does not.
    rating_scorer = RatingScorer(ratings, model, has_shared_order=model.name != "random")
    return Capabilities(
        scorer=rating_scorer,
        cold_start_scorer=RelevanceWeightedScorer(ratings, model),
        rating_scorer=rating_scorer,
        negated_rating_scorer=rating_scorer.negate_scores(),
        predictor=model,
        bias_model=model,
    )
