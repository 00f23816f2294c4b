"""Every user's list with boosts, diversity, novelty or caps equals the single lists."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal


@pytest.mark.parametrize("model_name", ["bayes", "regularised"])
@pytest.mark.parametrize(
    "controls",
    [
        {"boost": ["item<40:2", "item>100:0.5"]},
        {"boost": "item<40:2", "where": "item>50"},
        {"cap": "year:1", "boost": "item>110:100", "seen": [1, 2, 3]},
        {"diversity": 0.5, "novelty": 0.5, "repeats": True},
        {"diversity": 1, "boost": "item<40:2", "only": [1, 2, 60], "seen": [2]},
    ],
)
def test_batch_lists_with_controls_equal_single_lists(get_fitted_model, model_name, controls):
    model = get_fitted_model(model_name)
    user_ids = model.ratings.users.external_ids.head(20)
    expected = pl.concat(model.recommend(user_id, n=5, **controls) for user_id in user_ids)
    actual = model.recommend_all(5, **controls).filter(pl.col("user").is_in(user_ids.implode()))
    assert_frame_equal(actual, expected, rel_tol=1e-4)
