"""The methods of `Model` that rank items or users."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import polars as pl

from palate.arguments.flags import check_flags
from palate.arguments.item_references import find_items, is_path_list
from palate.arguments.queries import list_users
from palate.arguments.recipients import Recipients
from palate.arguments.scorers import RankingMethod, parse_ranking_method, select_scorer
from palate.indexed_model import IndexedModel
from palate.models.base import Query
from palate.models.fit_options import validate_thread_count
from palate.models.scorer import ScoredItems, Scorer
from palate.models.selection import sort_and_truncate
from palate.parameters import (
    MAX_CANDIDATE_COUNT,
    ConditionOption,
    DataSource,
    ExternalId,
    GenreOption,
    IdSource,
    RankingOption,
    ScaleOption,
    SimilarityOption,
    YearOption,
)
from palate.ranking.audience import select_audience
from palate.ranking.controls import ListControls
from palate.ranking.explanation import find_explaining_items
from palate.ranking.frames import build_list_frame, build_rerank_frame
from palate.ranking.groups import DislikePredictor
from palate.ranking.top_n import MAX_LIST_LENGTH
from palate.utils.arrays import UNKNOWN_INDEX, Array
from palate.utils.files import PathLike, check_output_file
from palate.utils.forking import check_fork_safety
from palate.utils.options import format_option
from palate.utils.progress import log_info
from palate.utils.validation import validate_choice, validate_float, validate_integer


class Recommender(IndexedModel):
    """The base class of `Model`. Each control is a step before or after the model's `Scorer`."""

    def recommend(
        self,
        user: ExternalId | Sequence[ExternalId] | None = None,
        *,
        ratings: DataSource | None = None,
        history: IdSource | None = None,
        trending: bool = False,
        n: int = 10,
        by: RankingOption | None = None,
        worst: bool = False,
        repeats: bool | None = None,
        why: bool = False,
        genre: GenreOption | None = None,
        year: YearOption | None = None,
        min_ratings: int | None = None,
        exclude: IdSource | None = None,
        only: IdSource | None = None,
        seen: IdSource | None = None,
        where: ConditionOption | None = None,
        boost: ConditionOption | None = None,
        cap: ConditionOption | None = None,
        diversity: float = 0,
        novelty: float = 0,
        scale: ScaleOption | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Return the top `n` items for a known `user`, a session's `history`, or a new user's `ratings`.

        Several users, a list of exports, or both, are a group. It gets one list of items that no member has
        seen or is predicted to dislike.

        Args:
            ratings: An export, a file or frame of titles and ratings, or a dict from title or id to rating.
            history: Item ids, or a file or frame of `item[,time,event]`, oldest first. It extends `user`.
            trending: Return the list for nobody in particular, as an unknown user gets.
            repeats: Whether the user's own items may be listed. The default is `allows_repeats`.
            by: `rating` ranks by predicted rating alone.
            worst: List the lowest predicted ratings.
            why: Add `because`, the items of the history that raised each score most, and are not disliked.
            seen: Items, or pairs of user and item, to leave out.
            where: Comparisons on the catalogue's columns, such as `price<20`. All must hold.
            boost: Comparisons with a factor for the scores of the matching items, such as `brand=acme:1.5`.
            cap: Columns with the most items that may share one value, such as `brand:2`.
            diversity: From 0 to 1. Higher values make the list's items less alike.
            novelty: From 0 to 1. Higher values prefer less popular items.
            scale: The lowest and highest value of `ratings`.
            encoding: Of the files in `ratings`, `history`, `seen`, `only` and `exclude`.
        """
        check_fork_safety()
        n = validate_integer("n", n, 1, MAX_LIST_LENGTH)
        check_flags(trending=trending, worst=worst, repeats=repeats, why=why)
        method = parse_ranking_method(self.capabilities, by, worst)
        eligible = self._filter_parser.build_eligible_mask(
            genre, year, min_ratings, exclude, only, encoding, where
        )
        controls = self._parse_controls(boost, cap, diversity, novelty)
        has_id_list = seen is not None or only is not None or is_path_list(exclude)
        query_encoding = None if ratings is None and history is None and has_id_list else encoding
        recipients = self._parse_recipients(method, user, ratings, history, scale, query_encoding, trending)
        if seen is not None:
            seen_items = self._filter_parser.read_seen_items(seen, recipients.users, encoding)
            recipients = replace(recipients, seen_items=np.append(recipients.seen_items, seen_items))
        exclude_history = not repeats if recipients.is_group else self._should_exclude_history(repeats)
        item_filter = recipients.build_filter(eligible, exclude_history)
        dislikes = None if worst or not recipients.is_group else self._get_dislike_predictor()
        scorer, query = recipients.combine_members(dislikes)
        items = self.ranker.select_top_n(controls.wrap_scorer(self.ranker, scorer), query, n, item_filter)

        row_count = len(items.item_indices)
        if row_count < n:
            log_info(self._describe_short_list(items, eligible, dislikes is not None, bool(controls.caps)))
        user_ids = recipients.build_user_column(row_count)
        frame = self._build_list_frame(user_ids, np.arange(1, row_count + 1), items, worst)
        if not why:
            return frame
        # What lowers a prediction is mostly a dislike, so the lowest predictions are explained by those too.
        checks = (None, None) if worst else (self._opinions, self.capabilities.predictor)
        reasons = find_explaining_items(recipients.members, items.item_indices, *checks)
        titles = [self.catalog.get_display_names(indices) for indices in reasons]
        return frame.hstack([pl.Series("because", titles, pl.List(pl.String))])

    def recommend_all(
        self,
        n: int = 10,
        *,
        out: PathLike | None = None,
        by: RankingOption | None = None,
        worst: bool = False,
        repeats: bool | None = None,
        genre: GenreOption | None = None,
        year: YearOption | None = None,
        min_ratings: int | None = None,
        exclude: IdSource | None = None,
        only: IdSource | None = None,
        seen: IdSource | None = None,
        where: ConditionOption | None = None,
        boost: ConditionOption | None = None,
        cap: ConditionOption | None = None,
        diversity: float = 0,
        novelty: float = 0,
        encoding: str | None = None,
        threads: int | None = None,
        cluster: str | None = None,
    ) -> Any:
        """Return every user's list as one frame. With `out`, stream to CSV or Parquet and return None."""
        inputs: list[object] = [*self.ratings.source.files]
        for source in seen, only, exclude:
            inputs += source if isinstance(source, list | tuple) and is_path_list(source) else [source]
        path = None if out is None else check_output_file(out, inputs)
        frames = self.iter_recommendations(
            n,
            by=by,
            worst=worst,
            repeats=repeats,
            genre=genre,
            year=year,
            min_ratings=min_ratings,
            exclude=exclude,
            only=only,
            seen=seen,
            where=where,
            boost=boost,
            cap=cap,
            diversity=diversity,
            novelty=novelty,
            encoding=encoding,
            threads=threads,
            cluster=cluster,
        )
        if path is None:
            return pl.concat(frames)
        from palate.io.writers import write_table

        write_table(frames, path)
        return None

    def iter_recommendations(
        self,
        n: int = 10,
        *,
        by: RankingOption | None = None,
        worst: bool = False,
        repeats: bool | None = None,
        genre: GenreOption | None = None,
        year: YearOption | None = None,
        min_ratings: int | None = None,
        exclude: IdSource | None = None,
        only: IdSource | None = None,
        seen: IdSource | None = None,
        where: ConditionOption | None = None,
        boost: ConditionOption | None = None,
        cap: ConditionOption | None = None,
        diversity: float = 0,
        novelty: float = 0,
        encoding: str | None = None,
        threads: int | None = None,
        cluster: str | None = None,
    ) -> Iterator[pl.DataFrame]:
        """Yield every user's list, in blocks of users. The arguments are validated before the first block."""
        check_fork_safety()
        n = validate_integer("n", n, 1, MAX_LIST_LENGTH)
        check_flags(worst=worst, repeats=repeats)
        scorer = select_scorer(self.capabilities, by, worst)
        controls = self._parse_controls(boost, cap, diversity, novelty)
        threads = validate_thread_count(threads)
        eligible = self._filter_parser.build_eligible_mask(
            genre, year, min_ratings, exclude, only, encoding, where
        )
        item_filter = self._filter_parser.build_batch_filter(eligible, seen, encoding)
        item_filter = replace(item_filter, exclude_history=self._should_exclude_history(repeats))
        user_indices = np.flatnonzero(self.ratings.user_counts).astype(np.int32)
        if cluster is None:
            scorer = controls.wrap_scorer(self.ranker, scorer)
            blocks = self.ranker.iter_top_n(scorer, user_indices, n, item_filter, threads)
        else:
            from palate.cluster_lists import iter_top_n_on_cluster

            blocks = iter_top_n_on_cluster(
                self, by, worst, controls, user_indices, n, item_filter, cluster, threads
            )
        return (
            self._build_list_frame(
                self.ratings.users.decode(block.user_indices), block.ranks, block.items, worst
            )
            for block in blocks
        )

    def rerank(
        self,
        candidates: IdSource,
        user: ExternalId | Sequence[ExternalId] | None = None,
        *,
        ratings: DataSource | None = None,
        history: IdSource | None = None,
        by: RankingOption | None = None,
        where: ConditionOption | None = None,
        boost: ConditionOption | None = None,
        scale: ScaleOption | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Return every candidate once, best first: rank, item, title, score, known. Unknown items are last.

        Args:
            candidates: Ids or titles, a file or frame of them, or a watchlist export.
            where: Drop the candidates that fail these comparisons, and the unknown ones.
        """
        check_fork_safety()
        from palate.arguments.item_lists import read_item_list  # Imports the table readers.

        method = parse_ranking_method(self.capabilities, by, False)
        masks = self._filter_parser.conditions.build_masks(where)
        controls = self._parse_controls(boost)
        listed = read_item_list(self.catalog, candidates, "candidates", encoding, MAX_CANDIDATE_COUNT)
        query_encoding = None if ratings is None and history is None else encoding
        recipients = self._parse_recipients(method, user, ratings, history, scale, query_encoding)
        scorer, query = recipients.combine_members(None)
        is_known = listed.item_indices != UNKNOWN_INDEX
        item_indices = np.unique(listed.item_indices[is_known])
        for mask in masks:
            item_indices = item_indices[mask[item_indices]]
        items = ScoredItems(item_indices, np.empty(0, np.float32))
        if len(item_indices):
            items = controls.wrap_scorer(self.ranker, scorer).score_items(query, item_indices)
        items = sort_and_truncate(items, len(item_indices), self.ratings.item_counts)
        unknown_labels = listed.labels.clear()
        if not masks and not is_known.all():
            unknown_labels = listed.labels.filter(~is_known).unique(maintain_order=True)
        return build_rerank_frame(self.catalog, items, unknown_labels, listed.has_titles)

    def similar(
        self,
        item: ExternalId | Sequence[ExternalId],
        n: int = 10,
        *,
        by: SimilarityOption = "similarity",
        genre: GenreOption | None = None,
        year: YearOption | None = None,
        min_ratings: int | None = None,
        exclude: IdSource | None = None,
        only: IdSource | None = None,
        where: ConditionOption | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Return the `n` items most similar to `item`, which is an id, a title, or a list of them.

        Args:
            by: `basket` lists what is bought with them: in one session, or at one position or time.
        """
        check_fork_safety()
        n = validate_integer("n", n, 1, MAX_LIST_LENGTH)
        validate_choice("by", by, get_args(SimilarityOption))
        eligible = self._filter_parser.build_eligible_mask(
            genre, year, min_ratings, exclude, only, encoding, where
        )
        # A cart can hold a product that is newer than the model.
        item_indices = find_items(self.catalog, item, skip_unknown=by == "basket")
        finder = self._basket_finder if by == "basket" else self._neighbor_finder
        neighbors = finder.find_neighbors(item_indices, n, eligible)
        ranks = pl.Series("rank", np.arange(1, len(neighbors.item_indices) + 1))
        ids_and_titles = self.catalog.get_ids_and_titles(neighbors.item_indices)
        return pl.DataFrame([ranks, *ids_and_titles, pl.Series("score", neighbors.scores)])

    def audience(self, item: ExternalId, n: int = 10, *, repeats: bool | None = None) -> pl.DataFrame:
        """Return the `n` users most likely to want `item`: rank, user, and the item's score for that user.

        Args:
            repeats: Whether users who have the item may be listed. The default is `allows_repeats`.
        """
        check_fork_safety()
        n = validate_integer("n", n, 1, MAX_LIST_LENGTH)
        check_flags(repeats=repeats)
        (item_index,) = find_items(self.catalog, [item], skip_unknown=False)
        user_indices, scores = select_audience(
            self.ranker, self.capabilities, item_index, n, self._should_exclude_history(repeats)
        )
        ranks = np.arange(1, len(scores) + 1)
        return pl.DataFrame({"rank": ranks, "user": self.ratings.users.decode(user_indices), "score": scores})

    def _parse_controls(
        self,
        boost: ConditionOption | None,
        cap: ConditionOption | None = None,
        diversity: float = 0,
        novelty: float = 0,
    ) -> ListControls:
        diversity = validate_float("diversity", diversity, 0, 1)
        novelty = validate_float("novelty", novelty, 0, 1)
        conditions = self._filter_parser.conditions
        item_vectors = self._diversity_vectors if diversity else None
        return ListControls(
            conditions.build_factors(boost), diversity, novelty, item_vectors, conditions.build_caps(cap)
        )

    def _parse_recipients(
        self,
        method: RankingMethod,
        user: ExternalId | Sequence[ExternalId] | None,
        ratings: DataSource | None,
        history: IdSource | None,
        scale: ScaleOption | None,
        encoding: str | None,
        trending: bool = False,
    ) -> Recipients:
        users = list_users(user)
        parsed = self._query_parser.parse_queries(users, ratings, history, scale, encoding, trending=trending)
        queries, seen_items = zip(*parsed, strict=True)
        recipients = Recipients(self.ranker, method, users, queries, np.concatenate(seen_items))
        recipients.report_fallbacks(self.capabilities.predictor is not None, history is not None)
        return recipients

    def _get_dislike_predictor(self) -> DislikePredictor | None:
        if self.capabilities.predictor is None or self._opinions is None:
            return None
        return DislikePredictor(self.capabilities.predictor, self._opinions)

    def _describe_short_list(
        self, items: ScoredItems, eligible: Array | None, excludes_dislikes: bool, has_caps: bool
    ) -> str:
        row_count = len(items.item_indices)
        message = (
            f"Only {row_count:,} {'item qualifies' if row_count == 1 else 'items qualify'} for this list."
        )
        if eligible is None or np.count_nonzero(eligible) == row_count:
            return message
        omitted_items = np.setdiff1d(np.flatnonzero(eligible), items.item_indices)
        causes = ["already seen"]
        if excludes_dislikes:
            causes.append("a member's predicted dislike")
        if has_caps:
            causes.append(f"over {format_option('cap')}")
        listing = self.catalog.format_items(omitted_items.tolist(), "; ")
        return f"{message} Left out as {' or '.join(causes)}: {listing}."

    def _build_list_frame(
        self, user_ids: pl.Series, ranks: Array, items: ScoredItems, is_negated: bool
    ) -> pl.DataFrame:
        return build_list_frame(self.catalog, user_ids, ranks, items, self._clip_scale, is_negated)

    def _select_scorer(self, query: Query, by: RankingOption | None, worst: bool) -> Scorer:
        return parse_ranking_method(self.capabilities, by, worst).get_scorer(query)

    def _should_exclude_history(self, repeats: bool | None) -> bool:
        return not (self.allows_repeats if repeats is None else repeats)
