"""Ranked items as the data frames that `Model` returns."""

import polars as pl

from palate.catalog.catalog import Catalog
from palate.data.ratings import Scale
from palate.models.scorer import ScoredItems
from palate.utils.arrays import Array, IndexArray


def build_list_frame(
    catalog: Catalog,
    user_ids: pl.Series,
    ranks: Array,
    items: ScoredItems,
    clip_scale: Scale | None,
    is_negated: bool,
) -> pl.DataFrame:
    """Return user, rank, item, title and score, with prediction and sd if `items` has predictions."""
    columns = [pl.Series("rank", ranks), *catalog.get_ids_and_titles(items.item_indices).get_columns()]
    scores = pl.Series("score", -items.scores if is_negated else items.scores)
    if items.predictions is None:
        columns.append(scores)
    else:
        mean, sd = items.predictions
        if clip_scale is not None:
            mean = mean.clip(clip_scale.low, clip_scale.high)
        columns += [pl.Series("prediction", mean), scores, pl.Series("sd", sd)]
    return user_ids.to_frame("user").hstack(columns)


def build_item_frame(catalog: Catalog, item_indices: IndexArray) -> pl.DataFrame:
    """Return item, title and ratings, which is the number of ratings or events."""
    counts = pl.Series("ratings", catalog.ratings.item_counts[item_indices])
    return catalog.get_ids_and_titles(item_indices).hstack([counts])
