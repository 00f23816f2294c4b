"""Ranking with a minimal scorer, histories, and the choice to exclude them."""

import numpy as np
import pytest

from palate.models.scorer import ScoredItems, Scorer
from palate.ranking.filters import ItemFilter


class IndexScorer(Scorer):
    def score_items(self, query, item_indices):
        return ScoredItems(item_indices, item_indices.astype(np.float32))


def test_scorer_without_capabilities_ranks_in_batches(get_fitted_model):
    model = get_fitted_model("mean")
    item_filter = ItemFilter(exclude_history=False)
    (block,) = model.ranker.iter_top_n(IndexScorer(), np.int32([0, 1]), 2, item_filter, None)
    last_index = len(model.ratings.items) - 1
    assert block.items.item_indices.tolist() == [last_index, last_index - 1] * 2
    assert block.items.predictions is None


@pytest.mark.parametrize("name", ["regularised", "mf", "bayes"])
def test_history_is_listed_if_not_excluded(name, get_fitted_model, monkeypatch):
    monkeypatch.setattr("palate.models.hybrid.relevance_weighted._MIN_KERNEL_USER_COUNT", 0)
    model = get_fitted_model(name)
    scorer = model.capabilities.scorer
    query = model.ranker.build_query(0)
    expected = np.argsort(-scorer.score_items(query, None).scores)[:40]
    assert np.isin(expected, query.item_indices).any()
    item_filter = ItemFilter(exclude_history=False)
    (block,) = model.ranker.iter_top_n(scorer, np.int32([0]), 40, item_filter, None)
    assert set(block.items.item_indices) == set(expected)
    assert set(model.ranker.select_top_n(scorer, query, 40, item_filter).item_indices) == set(expected)


def test_query_history_is_oldest_first(get_fitted_model):
    model = get_fitted_model("mean")
    history = model.ranker.build_query(0).history
    user_id = model.ratings.users.external_ids[0]
    expected = model.ratings.to_frame().filter(user=user_id).sort("time", maintain_order=True)
    assert model.ratings.items.decode(history.item_indices).to_list() == expected["item"].to_list()
    assert history.timestamps.tolist() == expected["time"].to_list()
