"""The contributions of a user's history to a prediction or a recommendation."""

import numpy as np
import polars as pl

from palate.catalog.catalog import Catalog
from palate.data.ratings import Scale
from palate.models.base import Query, RatingPredictor
from palate.models.relevance import RatingOpinions
from palate.models.scorer import Scorer
from palate.ranking.filters import NO_ITEMS
from palate.ranking.groups import Member
from palate.utils.arrays import IndexArray

_MAX_EXPLAINING_ITEM_COUNT = 3


def explain_prediction(
    predictor: RatingPredictor, catalog: Catalog, query: Query, item_index: int, scale: Scale | None
) -> pl.DataFrame:
    """Return terms that sum to the last row: the prediction, clipped to `scale` unless that is None."""
    item_indices = np.array([item_index], np.int32)
    attribution = predictor.compute_contributions(query, item_indices)
    mean = predictor.predict_for_query(query, item_indices).mean[0]
    prediction = mean if scale is None else np.clip(mean, scale.low, scale.high)
    other_terms = {"time": attribution.time[0], "remainder": attribution.remainder[0]}
    if prediction != mean:
        other_terms["clipping"] = prediction - mean
    order = np.argsort(-np.abs(attribution.per_rating[0]), kind="stable")
    rating_rows = catalog.get_ids_and_titles(query.item_indices[order]).with_columns(
        part=pl.Series(["rating"] * len(order), dtype=pl.String),
        rating=query.ratings[order],
        effect=attribution.per_rating[0, order].astype(np.float32),
    )
    frames = [
        _build_term_rows({"baseline": attribution.baseline[0]}),
        rating_rows,
        _build_term_rows(other_terms),
        _build_term_rows({"prediction": prediction}).hstack(catalog.get_ids_and_titles(item_indices)),
    ]
    return pl.concat(frames, how="diagonal").select("part", "item", "title", "rating", "effect")


def explain_score(scorer: Scorer, catalog: Catalog, query: Query, item_index: int) -> pl.DataFrame:
    """Return terms that sum to the last row, the score of a model that predicts no ratings."""
    item_indices = np.array([item_index], np.int32)
    items = scorer.score_items(query, item_indices)
    contributions = np.zeros(len(query.item_indices), np.float32)
    if scorer.explainer is not None and not query.is_empty:
        contributions = scorer.explainer.compute_contributions(query, items)[0].astype(np.float32)
    order = np.argsort(-np.abs(contributions), kind="stable")
    ratings = pl.Series(query.ratings[order])
    history_rows = catalog.get_ids_and_titles(query.item_indices[order]).with_columns(
        part=pl.Series([catalog.ratings.row_noun] * len(order), dtype=pl.String),
        rating=ratings if catalog.ratings.feedback == "explicit" else ratings.clear(len(order)),
        effect=contributions[order],
    )
    frames = [
        _build_term_rows({"baseline": items.scores[0] - contributions.sum()}),
        history_rows,
        _build_term_rows({"score": items.scores[0]}).hstack(catalog.get_ids_and_titles(item_indices)),
    ]
    return pl.concat(frames, how="diagonal").select("part", "item", "title", "rating", "effect")


def find_explaining_items(
    members: list[Member],
    item_indices: IndexArray,
    opinions: RatingOpinions | None,
    predictor: RatingPredictor | None,
) -> list[IndexArray]:
    """Return the explaining items of each of `item_indices`. For a group, they are each member's first."""
    lists_by_member = [_find_member_items(member, item_indices, opinions, predictor) for member in members]
    if len(members) == 1:
        return lists_by_member[0]
    return [
        np.unique(np.concatenate([items[:1] for items in row])) for row in zip(*lists_by_member, strict=True)
    ]


def _find_member_items(
    member: Member,
    item_indices: IndexArray,
    opinions: RatingOpinions | None,
    predictor: RatingPredictor | None,
) -> list[IndexArray]:
    """Return, for each of `item_indices`, the history items that raise its score most, in descending order.

    With `opinions`, a disliked item is never one of them. With `predictor`, neither is a rating that
    lowers the predicted rating.
    """
    scorer, query = member
    if scorer.explainer is None or query.is_empty or len(item_indices) == 0:
        return [NO_ITEMS] * len(item_indices)
    contributions = scorer.explainer.compute_contributions(query, member.score_items(item_indices))
    if opinions is not None:
        contributions = np.where(opinions.is_disliked(query.ratings), 0, contributions)
    if predictor is not None:
        effects = predictor.compute_contributions(query, item_indices).per_rating
        contributions = np.where((effects < 0) & ~np.isnan(query.ratings), 0, contributions)
    top_columns = np.argsort(-contributions, axis=1, kind="stable")[:, :_MAX_EXPLAINING_ITEM_COUNT]
    return [
        query.item_indices[columns[row[columns] > 0]]
        for row, columns in zip(contributions, top_columns, strict=True)
    ]


def _build_term_rows(terms: dict[str, float]) -> pl.DataFrame:
    return pl.DataFrame({"part": list(terms), "effect": np.array(list(terms.values()), np.float32)})
