"""The `by` and `worst` keywords, as a `Scorer`."""

from typing import NamedTuple, get_args

from palate.exceptions import InvalidParameterError
from palate.models.base import Query
from palate.models.family import Capabilities
from palate.models.scorer import Scorer
from palate.parameters import RankingOption
from palate.utils.options import format_option


class RankingMethod(NamedTuple):
    scorer: Scorer
    cold_start_scorer: Scorer  # For an empty history.
    is_by_rating: bool  # Whether the scores are predicted ratings, or their negatives.
    is_negated: bool

    def get_scorer(self, query: Query) -> Scorer:
        return self.cold_start_scorer if query.is_empty else self.scorer


def parse_ranking_method(capabilities: Capabilities, by: RankingOption | None, worst: bool) -> RankingMethod:
    scorer = select_scorer(capabilities, by, worst)
    has_predictor = capabilities.predictor is not None
    cold_start_scorer = scorer
    if not worst and (by is None or not has_predictor):
        cold_start_scorer = capabilities.cold_start_scorer or scorer
    is_by_rating = worst or by == "rating" or (has_predictor and capabilities.interaction_scorer is None)
    return RankingMethod(scorer, cold_start_scorer, is_by_rating, worst)


def select_scorer(capabilities: Capabilities, by: RankingOption | None, worst: bool) -> Scorer:
    if by is not None and not (isinstance(by, str) and by in get_args(RankingOption)):
        choices = ", ".join(get_args(RankingOption))
        raise InvalidParameterError("by", f"There is no ranking called {by!r}. Choose from {choices}.")
    if by == "watch":
        if worst:
            raise InvalidParameterError(
                "worst",
                f"{format_option('worst', True)} lists the lowest predicted ratings. "
                f"Leave {format_option('by', 'watch')} out.",
            )
        if capabilities.predictor is None:
            return capabilities.interaction_scorer or capabilities.scorer
        if capabilities.interaction_scorer is None:
            raise InvalidParameterError(
                "by",
                f"This model ranks by rating alone. For {format_option('by', 'watch')}, "
                f"fit `bayes` without {format_option('lists', False)}.",
            )
        return capabilities.interaction_scorer
    if by is None and not worst:
        return capabilities.scorer
    scorer = capabilities.negated_rating_scorer if worst else capabilities.rating_scorer
    if scorer is None:
        parameter = "worst" if worst else "by"
        raise InvalidParameterError(
            parameter, f"This model predicts no ratings. Leave {format_option(parameter)} out."
        )
    return scorer
