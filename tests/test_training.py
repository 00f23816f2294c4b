"""What `fit` learns, which options it rejects, and how a model is displayed."""

import subprocess
import sys

import polars as pl
import pytest

import palate
from palate.utils.memory import require_memory


@pytest.fixture(scope="module")
def two_clusters():
    """Even users like items 0 to 3 and odd users 4 to 7. Each has one liked and one disliked item hidden."""
    hidden = {
        user: (user // 2 % 4 + 4 * (user % 2), user // 8 % 4 + 4 * (1 - user % 2)) for user in range(64)
    }
    rows = [(u, i, 5 if i // 4 == u % 2 else 1) for u in hidden for i in range(8) if i not in hidden[u]]
    return pl.DataFrame(rows, ["user", "item", "rating"], orient="row"), hidden


@pytest.mark.parametrize("name", ["mf", "bayes"])
def test_user_clusters_get_their_own_items(two_clusters, name):
    ratings, hidden = two_clusters
    model = palate.fit(ratings, name)
    assert dict(model.recommend_all(n=1)["user", "item"].rows()) == {u: pair[0] for u, pair in hidden.items()}
    cold_start = model.recommend(ratings={4: 5, 5: 5, 0: 1})["item"].to_list()
    assert sorted(cold_start[:2]) == [6, 7] and not {0, 4, 5} & set(cold_start)


def test_richer_models_have_lower_rmse(train_test_split, get_fitted_model):
    names = ["random", "mean", "item", "regularised", "bayes"]
    errors = [palate.evaluate(get_fitted_model(name), train_test_split[1]).rmse for name in names]
    assert errors == sorted(errors, reverse=True)


def test_an_item_that_only_the_catalogue_lists_counts_as_unknown():
    ratings = pl.DataFrame({"user": ["a", "b"], "item": ["x", "y"], "rating": [4, 2]})
    model = palate.fit(ratings, "item", items=pl.DataFrame({"item": list("xyz"), "title": list("XYZ")}))
    assert model.predict([("a", "z")])["basis"].to_list() == ["user"]


def test_no_clip_lets_predictions_leave_the_scale():
    ratings = pl.DataFrame({"user": list("aabc"), "item": list("xyxz"), "rating": [5, 5, 1, 5]})
    predictions = [
        palate.fit(ratings, "item-user", clip=clip).predict([("a", "z")]) for clip in (True, False)
    ]
    assert [rows["prediction"][0] for rows in predictions] == [5, 6]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "svd"}, "no model called 'svd'.*bayes"),
        ({"effort": "fast"}, "no effort called 'fast'"),
        ({"rank": 0}, "rank must be"),
        ({"rank": 10**6}, "rank must be a whole number from 1 to 1,024"),
        ({"sweeps": 2.5}, "sweeps must be"),
        ({"threads": -1}, "threads must be"),
        ({"seed": -1}, "seed must be"),
        ({"penalty": 3}, "Only `regularised`"),
        ({"model": "regularised", "penalty": float("nan")}, "penalty must be"),
        ({"resume": True}, "nothing to resume"),
    ],
)
def test_fit_validates_options_before_reading_data(options, cause):
    with pytest.raises(palate.PalateError, match=cause):
        palate.fit("no-such-file.csv", **options)


def test_require_memory_raises_above_available_memory():
    with pytest.raises(palate.PalateError, match="needs about 1,000,000.0 GB.*Lower it"):
        require_memory(1e15, "This fit", "Lower it.")


def test_results_show_as_text_in_a_notebook(train_test_split, tmp_path):
    train_test_split[0].to_frame().write_csv(tmp_path / "a&b.csv")
    model = palate.fit(tmp_path / "a&b.csv", "item")
    assert "a&amp;b.csv" in model._repr_html_()
    assert "6,400 ratings" in repr(model)
    result = palate.evaluate(model, train_test_split[1])
    assert str(round(result.rmse, 5)) in result._repr_html_()
    assert result.to_pandas()["n"].tolist() == [len(train_test_split[1])]


def test_loading_and_listing_is_silent_and_needs_no_numba(get_fitted_model, tmp_path):
    get_fitted_model("bayes").save(tmp_path / "model")
    script = "import palate, sys; palate.load('model').recommend(3); assert 'numba' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
