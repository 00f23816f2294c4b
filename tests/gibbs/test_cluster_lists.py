"""`recommend --all` on Ray."""

import sys

import pytest

import palate


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for this Python")
def test_recommend_all_on_cluster_equals_threads():
    ratings = palate.simulate(6000, 150, 40_000)
    model = palate.fit(ratings, sweeps=4)
    options = {"n": 5, "min_ratings": 60, "seen": model.recommend_all(2).select("user", "item"), "threads": 2}
    options["novelty"] = 0.5
    assert model.recommend_all(cluster="local", **options).equals(model.recommend_all(**options))
