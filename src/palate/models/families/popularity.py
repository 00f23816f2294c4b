"""The `ModelFamily` of the count baselines: `popular`, `trending` and `repeat`."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, cast

from palate.data.interactions import Interactions
from palate.models.base import Component, Components, FitOptions
from palate.models.family import Capabilities, FitContext, FitResult, Sections
from palate.models.popularity import PopularityScorer, count_target_events
from palate.models.refitting import is_refit_due
from palate.models.repeat import RepeatScorer, RepeatWeights, fit_repeat_weights
from palate.models.trending import Trend, fit_trend, update_trend

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_TREND = "trend"
_REPEAT = "repeat"


def fit_components(
    names: Sequence[str], ratings: Interactions, options: FitOptions, context: FitContext
) -> Iterator[FitResult]:
    for name in names:
        start_time = perf_counter()
        components: dict[str, Component] = {
            _TREND: _fit_popular(ratings) if name == "popular" else fit_trend(ratings)
        }
        if name == "repeat":
            components[_REPEAT] = fit_repeat_weights(ratings)
        yield FitResult(components, perf_counter() - start_time)


def update_components(
    name: str, components: Components, before: Interactions, change: InteractionsChange, options: FitOptions
) -> Components:
    if name == "popular":
        return {_TREND: _fit_popular(change.ratings)}
    updated = {**components, _TREND: update_trend(cast("Trend", components[_TREND]), change)}
    weights = cast("RepeatWeights | None", components.get(_REPEAT))
    if weights is not None and is_refit_due(weights.fitted_row_count, change):
        updated[_REPEAT] = fit_repeat_weights(change.ratings)
    return updated


def load_components(sections: Sections, ratings: Interactions) -> Components:
    components: dict[str, Component] = {_TREND: Trend.from_tensors(sections.get(_TREND, {}), ratings)}
    if sections.get(_REPEAT):
        components[_REPEAT] = RepeatWeights.from_tensors(sections[_REPEAT])
    return components


def build_capabilities(components: Components, ratings: Interactions) -> Capabilities:
    trend = cast("Trend", components[_TREND])
    trend_scorer = PopularityScorer(ratings, trend.scores)
    weights = cast("RepeatWeights | None", components.get(_REPEAT))
    scorer = trend_scorer if weights is None else RepeatScorer(ratings, weights, trend.scores)
    return Capabilities(scorer=scorer, cold_start_scorer=trend_scorer)


def _fit_popular(data: Interactions) -> Trend:
    return Trend(count_target_events(data), None, len(data))
