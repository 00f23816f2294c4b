"""The lists that a model serves to the users of an evaluation."""

from typing import Literal, get_args

import numpy as np

from palate.arguments.scorers import select_scorer
from palate.evaluation.ranking_metrics import RankedLists
from palate.evaluation.targets import Targets
from palate.model import Model
from palate.models.popularity import PopularityScorer
from palate.models.scorer import Scorer
from palate.parameters import RankingOption
from palate.ranking.filters import NO_ITEMS, ItemFilter
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import UNKNOWN_INDEX
from palate.utils.validation import validate_choice

type ScorerName = Literal["default"] | RankingOption


def select_scorer_name(model: Model, by: ScorerName | None, is_random_split: bool) -> ScorerName:
    """Return `by`, or else the ranking that suits the split: a random split does not test the future."""
    if by is not None:
        validate_choice("by", by, ("default", *get_args(RankingOption)))
        return by
    scorer = model.capabilities.interaction_scorer
    has_alternative = scorer is not None and scorer is not model.capabilities.scorer
    return "watch" if is_random_split and has_alternative else "default"


def describe_scorer_choice(model: Model) -> str:
    return (
        f"Most test rows are not later than the training data, so `{model.name}` is evaluated by `watch`, "
        "its ranking without regard to time."
    )


def generate_model_lists(
    model: Model, by: ScorerName, targets: Targets, n: int, threads: int | None
) -> RankedLists:
    """Return what `Model.recommend` returns for each evaluated user."""
    scorer = select_scorer(model.capabilities, None if by == "default" else by, worst=False)
    cold_start_scorer = model.capabilities.cold_start_scorer if by == "default" else None
    return _generate_lists(model.ranker, scorer, cold_start_scorer or scorer, targets, n, threads)


def generate_popularity_lists(
    ranker: TopNRanker, targets: Targets, n: int, threads: int | None
) -> RankedLists:
    scorer = PopularityScorer(ranker.ratings)
    return _generate_lists(ranker, scorer, scorer, targets, n, threads)


def _generate_lists(
    ranker: TopNRanker,
    scorer: Scorer,
    cold_start_scorer: Scorer,
    targets: Targets,
    n: int,
    threads: int | None,
) -> RankedLists:
    item_filter = ItemFilter(exclude_history=not targets.repeats)
    parts = [RankedLists(NO_ITEMS, NO_ITEMS, NO_ITEMS)]
    if len(targets.known_users):
        blocks = ranker.iter_top_n(scorer, targets.known_users, n, item_filter, threads)
        parts += [RankedLists(block.user_indices, block.ranks, block.items.item_indices) for block in blocks]
    if new_user_count := len(targets.new_users):
        query = ranker.build_query(UNKNOWN_INDEX)
        items = ranker.select_top_n(cold_start_scorer, query, n, item_filter).item_indices
        ranks = np.tile(np.arange(1, len(items) + 1), new_user_count)
        parts.append(RankedLists(targets.new_users.repeat(len(items)), ranks, np.tile(items, new_user_count)))
    return RankedLists(*(np.concatenate(columns, dtype=np.int32) for columns in zip(*parts, strict=True)))
