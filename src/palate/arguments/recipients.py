"""The user or the group that one list is for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import polars as pl

from palate.arguments.scorers import RankingMethod
from palate.models.base import Query
from palate.parameters import ExternalId
from palate.ranking.filters import ItemFilter
from palate.ranking.groups import DislikePredictor, GroupScorer, Member
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import UNKNOWN_INDEX, Array, IndexArray
from palate.utils.progress import report_fallback


@dataclass(frozen=True, eq=False)
class Recipients:
    """One query for each of `users`, and then one for each export or anonymous session."""

    ranker: TopNRanker
    method: RankingMethod
    users: list[ExternalId]
    queries: Sequence[Query]
    seen_items: IndexArray  # Excluded even with repeats.

    @property
    def is_group(self) -> bool:
        return len(self.queries) > 1

    @property
    def members(self) -> list[Member]:
        return [Member(self.method.get_scorer(query), query) for query in self.queries]

    def combine_members(self, dislikes: DislikePredictor | None) -> Member:
        """Return the scorer and the query of the list."""
        members = self.members
        if not self.is_group:
            return members[0]
        if self.method.is_by_rating:  # A cold-start scorer has another unit.
            members = [Member(self.method.scorer, query) for query in self.queries]
        scorer = GroupScorer(self.ranker, members, self.method.is_by_rating, dislikes)
        return Member(scorer, self.ranker.build_query(UNKNOWN_INDEX))

    def build_filter(self, eligible: Array | None, exclude_history: bool) -> ItemFilter:
        item_filter = ItemFilter(eligible, self.seen_items, exclude_history=exclude_history)
        if not self.is_group:
            return item_filter
        parts = [item_filter.get_excluded_items(query, self.ranker.ratings) for query in self.queries]
        return ItemFilter(eligible, np.concatenate(parts))

    def build_user_column(self, row_count: int) -> pl.Series:
        """Return a known user's id, an unknown user's id as text, or else nulls."""
        user_index = self.queries[0].user_index
        if not self.is_group and user_index != UNKNOWN_INDEX:
            return self.ranker.ratings.users.external_ids.new_from_index(user_index, row_count)
        user_id = None
        if self.users and not self.is_group:
            user_id = str(self.users[0]).encode(errors="replace").decode()  # Polars rejects lone surrogates.
        return pl.Series([user_id] * row_count, dtype=pl.String)

    def report_fallbacks(self, has_predictor: bool, has_history: bool) -> None:
        """Report each user or session about which the model knows nothing."""
        for user, query in zip_longest(self.users, self.queries):
            if not query.is_empty or (user is None and not has_history):
                continue
            cause = f"The model has no {self.ranker.ratings.row_noun}s by user {user}"
            if user is None:
                cause = "The history has no item that the model knows"
            result = "popular, well-liked items" if has_predictor else "popular items"
            if self.method.is_by_rating and self.method.cold_start_scorer is self.method.scorer:
                result = "the predictions for a new user"
            report_fallback(f"{cause}, so these are {result}.")
