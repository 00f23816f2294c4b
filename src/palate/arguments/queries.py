"""The `user`, `ratings` and `history` keywords, as a `Query`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from palate.arguments.limits import collect_values, is_collection
from palate.catalog.catalog import Catalog, Match
from palate.exceptions import InvalidParameterError, attribute_errors_to
from palate.models.base import Query, UserHistory
from palate.models.relevance import RatingOpinions
from palate.parameters import MAX_GROUP_SIZE, DataSource, ExternalId, IdSource, ScaleOption
from palate.ranking.filters import NO_ITEMS
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import UNKNOWN_INDEX, IndexArray
from palate.utils.options import format_option
from palate.utils.progress import log_info, warn

_MAX_UNMATCHED_EXAMPLES = 3


@dataclass(frozen=True, eq=False)
class QueryParser:
    ranker: TopNRanker
    catalog: Catalog
    get_opinions: Callable[[], RatingOpinions | None]  # Returns None for an event log.

    def parse_query(
        self,
        user: ExternalId | None,
        ratings: DataSource | None,
        history: IdSource | None,
        scale: ScaleOption | None,
        encoding: str | None,
        *,
        trending: bool = False,
    ) -> tuple[Query, IndexArray]:
        """Return the query, and the items that `ratings` or `history` mark as seen but not as positive."""
        _check_query_keywords(user, ratings, history, trending)
        if ratings is not None:
            return self._build_matched_query(match_ratings(self.catalog, ratings, scale, encoding))
        if scale is not None or (encoding is not None and history is None):
            parameter = "encoding" if scale is None else "scale"
            raise InvalidParameterError(
                parameter,
                f"{format_option(parameter)} describes the file of {format_option('ratings')}. Leave it out.",
            )
        with attribute_errors_to("user"):
            user_index = UNKNOWN_INDEX if user is None else self.catalog.ratings.users.get_index(user)
        query = self.ranker.build_query(user_index)
        return (query, NO_ITEMS) if history is None else self._extend_query(query, history, encoding)

    def parse_queries(
        self,
        users: list[ExternalId],
        ratings: DataSource | None,
        history: IdSource | None,
        scale: ScaleOption | None,
        encoding: str | None,
        *,
        trending: bool = False,
    ) -> list[tuple[Query, IndexArray]]:
        """Return the result of `parse_query` for each of `users`, and then for each export in `ratings`."""
        exports = _list_exports(ratings)
        if len(users) + len(exports) <= 1:
            user, export = next(iter(users), None), next(iter(exports), None)
            return [self.parse_query(user, export, history, scale, encoding, trending=trending)]
        if history is not None:
            raise InvalidParameterError(
                "history", f"{format_option('history')} is one user's session, and cannot extend a group."
            )
        user_options = (None, None) if exports else (scale, encoding)  # Rejected if they describe nothing.
        return [
            *(self.parse_query(user, None, None, *user_options, trending=trending) for user in users),
            *(self.parse_query(None, export, None, scale, encoding, trending=trending) for export in exports),
        ]

    def _build_matched_query(self, match: Match) -> tuple[Query, IndexArray]:
        _report_match(match)
        has_ratings = self.catalog.ratings.feedback == "explicit"
        is_positive = np.ones(len(match.ratings), bool) if has_ratings else ~match.is_disliked
        item_indices = match.item_indices[is_positive]
        ratings = match.ratings if has_ratings else np.ones(len(item_indices), np.float32)
        timestamps = None if match.timestamps is None else match.timestamps[is_positive]
        order = slice(None) if timestamps is None else np.lexsort((match.rows[is_positive], timestamps))
        history = UserHistory(
            item_indices[order],
            ratings[order] if has_ratings else None,
            None if timestamps is None else timestamps[order],
            is_ordered=timestamps is not None,
        )
        seen_items = np.append(match.seen_item_indices, match.item_indices[~is_positive])
        return Query(UNKNOWN_INDEX, item_indices, ratings, lambda: history), seen_items

    def _extend_query(self, query: Query, source: IdSource, encoding: str | None) -> tuple[Query, IndexArray]:
        """For a model of ratings, an item of `source` that the user has not rated counts as just liked."""
        from palate.arguments.histories import extend_history, read_history  # Imports the table readers.

        with attribute_errors_to("history"):
            events, seen_items = read_history(source, self.catalog.ratings, encoding)
        if len(events.item_indices) == 0:  # Not a session, which another network would rank.
            return query, seen_items
        item_indices = np.union1d(query.item_indices, events.item_indices).astype(np.int32)
        earlier_columns = np.searchsorted(item_indices, query.item_indices)
        event_columns = np.searchsorted(item_indices, events.item_indices)
        opinions = self.get_opinions()
        if opinions is None:
            values = np.bincount(event_columns, minlength=len(item_indices)).astype(np.float32)
            values[earlier_columns] += query.ratings
        else:
            values = np.full(len(item_indices), opinions.min_relevant_rating, np.float32)
            values[earlier_columns] = query.ratings
            events = events._replace(ratings=values[event_columns])

        def load_history() -> UserHistory:
            return extend_history(query.history, events)

        extended = Query(query.user_index, item_indices, values, load_history, is_session=True)
        return extended, seen_items


def list_users(user: ExternalId | Sequence[ExternalId] | None) -> list[ExternalId]:
    """Return the distinct ids of `user`, which is one id or a list of them."""
    if user is None:
        return []
    users = collect_values("user", user, MAX_GROUP_SIZE)
    if any(member is None or is_collection(member) for member in users):
        raise InvalidParameterError("user", f"{format_option('user')} takes an id, or a flat list of ids.")
    return list({str(member): member for member in users}.values())


def _list_exports(ratings: DataSource | None) -> list[DataSource]:
    """Return one entry for each person. A list of rows is one person's ratings."""
    if isinstance(ratings, list | tuple) and ratings and all(map(_is_whole_export, ratings)):
        return collect_values("ratings", ratings, MAX_GROUP_SIZE)
    return [] if ratings is None else [ratings]


def _is_whole_export(entry: object) -> bool:
    if isinstance(entry, Mapping):
        return bool(entry) and not entry.keys() & {"rating", "title", "item"}
    if isinstance(entry, list | tuple):
        return bool(entry) and all(isinstance(row, Mapping | list | tuple) for row in entry)
    if isinstance(entry, str):
        return Path(entry).suffix[1:].isalnum() or Path(entry).exists()
    return isinstance(entry, os.PathLike | bytes | Match) or hasattr(entry, "columns")


def _check_query_keywords(
    user: ExternalId | None, ratings: DataSource | None, history: IdSource | None, trending: bool
) -> None:
    has_user_or_history = user is not None or history is not None
    if trending and (has_user_or_history or ratings is not None):
        raise InvalidParameterError(
            "trending", f"{format_option('trending', True)} is a list for nobody in particular. Name no user."
        )
    if not trending and has_user_or_history == (ratings is not None):
        raise InvalidParameterError(
            "user",
            f"Identify the user with exactly one of {format_option('user')} and {format_option('ratings')}, "
            f"or with {format_option('history')}, which may also extend {format_option('user')}.",
        )


def match_ratings(
    catalog: Catalog, ratings: DataSource, scale: ScaleOption | None, encoding: str | None
) -> Match:
    if isinstance(ratings, Match):
        if ratings.catalog.ratings is not catalog.ratings or scale is not None:
            raise InvalidParameterError(
                "ratings", "These ratings were matched for another model or scale. Match them again."
            )
        return ratings
    from palate.catalog.user_exports import read_export  # A known user's list imports no table reader.

    with attribute_errors_to("ratings"):
        export = read_export(ratings, encoding)
        if export.rows.is_empty() and not export.watchlist.is_empty():
            raise InvalidParameterError(
                "ratings",
                f"This {export.site} export has no ratings, so it looks like a watchlist. To rank its "
                f"items, give it to recommend as {format_option('only')}, with your ratings as "
                f"{format_option('ratings')}. If you have watched them, use {format_option('seen')}.",
            )
        return catalog.match(export, scale)


def _report_match(match: Match) -> None:
    if match.row_count and match.row_count == len(match.unmatched):
        title, *_, reason = match.unmatched.row(0)
        raise InvalidParameterError(
            "ratings",
            f"{match.summary} The first, {title!r}, is {reason}. "
            "Check the titles with `palate search`, or use a model whose catalogue has them.",
        )
    if len(match.unmatched):
        warn(f"{match.summary} {_format_unmatched(match)}")
    elif match.row_count:
        log_info(match.summary)
    if len(match.item_indices) == 0:
        log_info("There are no ratings to go by, so this is for a new user.")


def _format_unmatched(match: Match) -> str:
    titles = match.unmatched["title"]
    examples = ", ".join(f"{title!r:.80}" for title in titles.head(_MAX_UNMATCHED_EXAMPLES))
    remaining_count = len(titles) - _MAX_UNMATCHED_EXAMPLES
    ending = f" and {remaining_count:,} more." if remaining_count > 0 else "."
    return f"Not matched: {examples}{ending}"
