"""The `ModelFamily` of the item-to-item baselines: `item-knn` and `ease`."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, cast

from palate.data.interactions import Interactions
from palate.models.base import Components, FitOptions
from palate.models.family import Capabilities, FitContext, FitResult, Sections
from palate.models.neighborhood.weights import ItemWeights, ItemWeightScorer
from palate.models.popularity import PopularityScorer
from palate.models.refitting import is_refit_due
from palate.models.trending import Trend, fit_trend, update_trend

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_WEIGHTS = "item_weights"
_TREND = "trend"


def fit_components(
    names: Sequence[str], ratings: Interactions, options: FitOptions, context: FitContext
) -> Iterator[FitResult]:
    from palate.models.neighborhood.training import fit_item_weights  # It imports Numba.

    for name in names:
        start_time = perf_counter()
        weights = fit_item_weights(name, ratings, options.threads)
        yield FitResult({_WEIGHTS: weights, _TREND: fit_trend(ratings)}, perf_counter() - start_time)


def update_components(
    name: str, components: Components, before: Interactions, change: InteractionsChange, options: FitOptions
) -> Components:
    """Between refits, new events change the histories and the trend, and not the weights."""
    weights = cast("ItemWeights", components[_WEIGHTS])
    if is_refit_due(weights.fitted_row_count, change):
        from palate.models.neighborhood.training import fit_item_weights

        weights = fit_item_weights(name, change.ratings, options.threads)
    else:
        weights = weights.extend_items(len(change.ratings.items))
    return {_WEIGHTS: weights, _TREND: update_trend(cast("Trend", components[_TREND]), change)}


def load_components(sections: Sections, ratings: Interactions) -> Components:
    return {
        _WEIGHTS: ItemWeights.from_tensors(sections.get(_WEIGHTS, {}), ratings),
        _TREND: Trend.from_tensors(sections.get(_TREND, {}), ratings),
    }


def build_capabilities(components: Components, ratings: Interactions) -> Capabilities:
    return Capabilities(
        scorer=ItemWeightScorer(ratings, cast("ItemWeights", components[_WEIGHTS])),
        cold_start_scorer=PopularityScorer(ratings, cast("Trend", components[_TREND]).scores),
    )
