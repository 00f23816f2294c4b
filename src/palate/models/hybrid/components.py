"""The components with which `bayes` and `hybrid` rank: the item-item model and the two-stage ranker."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from palate.data.interactions import Interactions
from palate.models.base import Component, Components, FactorMatrices, FitOptions, RatingPredictor
from palate.models.hybrid.relevance_weighted import RelevanceWeightedScorer
from palate.models.hybrid.two_stage import TwoStageScorer
from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.model import Reranker
from palate.models.scorer import Scorer
from palate.utils.arrays import Array

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

ITEM_ITEM_SECTION = "watch"
_RERANKER_SECTION = "ranker"


class RankingScorers(NamedTuple):
    default: Scorer
    timeless: Scorer  # Disregards time and order.
    cold_start: Scorer


def fit_ranking_components(data: Interactions, options: FitOptions) -> dict[str, Component]:
    from palate.models.hybrid.training import fit_two_stage
    from palate.models.item_item.training import MAX_HEAD_SIZE_BY_EFFORT, fit_item_item

    item_item = fit_item_item(data, MAX_HEAD_SIZE_BY_EFFORT[options.effort], options.threads)
    return _name_components(item_item, fit_two_stage(data, item_item, options))


def update_ranking_components(
    components: Components, before: Interactions, change: InteractionsChange, options: FitOptions
) -> dict[str, Component]:
    from palate.models.hybrid.training import update_two_stage
    from palate.models.item_item.training import update_item_item

    item_item = update_item_item(
        get_item_item(components), before, change.ratings, change.previous_item_indices
    )
    reranker = get_reranker(components)
    if reranker is not None:
        reranker = update_two_stage(reranker, before, change, item_item, options)
    return _name_components(item_item, reranker)


def load_ranking_components(
    sections: Mapping[str, dict[str, Array]], data: Interactions
) -> dict[str, Component]:
    item_item = ItemItemModel.from_tensors(sections.get(ITEM_ITEM_SECTION, {}), data)
    reranker = None
    if _RERANKER_SECTION in sections:
        reranker = Reranker.from_tensors(sections[_RERANKER_SECTION], len(data.items), item_item)
    return _name_components(item_item, reranker)


def build_ranking_scorers(
    components: Components,
    data: Interactions,
    predictor: RatingPredictor | None = None,
    get_factor_matrices: Callable[[], FactorMatrices | None] = lambda: None,
) -> RankingScorers:
    """Without a two-stage ranker, as in format 1, the item-item model ranks alone."""
    fixed_blend = RelevanceWeightedScorer(data, predictor, get_item_item(components), get_factor_matrices)
    reranker = get_reranker(components)
    if reranker is None:
        return RankingScorers(fixed_blend, fixed_blend, fixed_blend)
    two_stage = TwoStageScorer(reranker, fixed_blend)
    if not reranker.extractor.weighting.is_ordered:
        has_learned = reranker.network is not None or reranker.extractor.has_repeats
        scorer = two_stage if has_learned else fixed_blend
        return RankingScorers(scorer, scorer, fixed_blend)
    cold_start = fixed_blend
    if reranker.trend_scales:
        cold_start = replace(fixed_blend, cold_start_scores=reranker.extractor.statistics.prior)
    return RankingScorers(two_stage, fixed_blend, cold_start)


def get_item_item(components: Components) -> ItemItemModel:
    return cast("ItemItemModel", components[ITEM_ITEM_SECTION])


def get_reranker(components: Components) -> Reranker | None:
    return cast("Reranker | None", components.get(_RERANKER_SECTION))


def _name_components(item_item: ItemItemModel, reranker: Reranker | None) -> dict[str, Component]:
    components: dict[str, Component] = {ITEM_ITEM_SECTION: item_item}
    if reranker is not None:
        components[_RERANKER_SECTION] = reranker
    return components
