"""Items with no events are recommended from their catalogue entries."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import palate

KINDS = ["alarm clock", "tea towel", "garden spade", "目覚時計"]
ITEMS_PER_KIND = 12
NEW_ITEMS = [f"new{kind}" for kind in range(len(KINDS))]
NEW_CATALOGUE = pl.DataFrame({"item": NEW_ITEMS, "title": [kind.upper() for kind in KINDS]})


def fit_model(name):
    """User `u` mostly has items of kind `u % 4`."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(120):
        kind = user % len(KINDS)
        for variant in rng.choice(ITEMS_PER_KIND, 6, replace=False):
            rows.append((user, f"{kind}-{variant}", int(rng.integers(4, 6))))
        rows.append((user, f"{(kind + 1) % len(KINDS)}-{rng.integers(ITEMS_PER_KIND)}", 1))
    frame = pl.DataFrame(rows, ["user", "item", "rating"], orient="row")
    titles = [
        (f"{kind}-{variant}", f"{title} model{variant}")
        for kind, title in enumerate(KINDS)
        for variant in range(ITEMS_PER_KIND)
    ]
    catalogue = pl.DataFrame(titles, ["item", "title"], orient="row")
    if name == "hybrid":
        return palate.fit(frame.drop("rating"), items=catalogue)
    return palate.fit(frame, items=catalogue, rank=4, sweeps=12)


@pytest.fixture(scope="module", params=["hybrid", "bayes"])
def original(request):
    return fit_model(request.param)


@pytest.fixture(scope="module")
def model(original):
    return original.update(items=NEW_CATALOGUE)


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_new_item_is_listed_for_users_of_its_kind_with_reasons(model, kind):
    best = model.recommend(kind, only=NEW_ITEMS, why=True)
    assert len(best) == len(NEW_ITEMS)
    assert best["item"][0] == NEW_ITEMS[kind]
    assert [KINDS[kind] in title for title in best["because"][0]] == [True] * 3
    listed = model.recommend(kind)["item"].to_list()
    assert NEW_ITEMS[kind] in listed
    assert NEW_ITEMS[(kind + 2) % len(KINDS)] not in listed


def test_session_gets_new_item(model):
    assert model.recommend(history=["1-0", "1-1"], only=NEW_ITEMS)["item"][0] == "new1"


def test_score_does_not_depend_on_request(model):
    expected = model.recommend(0).filter(item="new0")["score"].item()
    assert model.recommend(0, only=NEW_ITEMS, n=1)["score"].item() == pytest.approx(expected)
    query = model.ranker.build_query(0)
    scores = model.capabilities.scorer.score_items(query, None).scores
    assert scores[model.catalog.find_item("new0")] == pytest.approx(expected)


def test_similar_relates_new_and_known_items(model):
    assert model.similar("new0", 5)["item"].str.starts_with("0-").all()
    assert "new2" in model.similar("2-3", ITEMS_PER_KIND)["item"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2},
        {"n": 100},
        {"repeats": True},
        {"only": NEW_ITEMS},
        {"exclude": ["new1", "0-0", "0-1"]},
        {"seen": pl.DataFrame({"user": [0], "item": ["new0"]})},
    ],
)
def test_batch_lists_equal_single_lists(model, options):
    batch = model.recommend_all(**options).filter(pl.col("user") < 8)
    single = pl.concat(model.recommend(user, **options) for user in range(8))
    assert_frame_equal(batch, single, rel_tol=1e-4)


def test_new_item_of_log_has_embedding_of_its_kind():
    model = fit_model("hybrid").update(items=NEW_CATALOGUE)
    vectors = model.capabilities.item_embeddings
    cosines = vectors[: -len(NEW_ITEMS)] @ vectors[model.catalog.find_item("new1")]
    assert model.ratings.items.external_ids[int(cosines.argmax())].startswith("1-")


def test_many_new_items_do_not_flood_lists(original):
    titles = [f"{KINDS[index % len(KINDS)]} model{index % 11}" for index in range(2000)]
    catalogue = pl.DataFrame({"item": [f"new{index}" for index in range(2000)], "title": titles})
    model = original.update(items=catalogue)
    assert_frame_equal(model.recommend(0, n=5).select("item"), original.recommend(0, n=5).select("item"))
    assert len(model.recommend(0, n=50, only=catalogue["item"].to_list())) == 50


def test_component_exists_only_while_items_are_new(original, model):
    assert "content" not in original.components
    batch = pl.DataFrame({"user": 0, "item": NEW_ITEMS, "rating": 5}).select(model.ratings.to_frame().columns)
    assert "content" not in model.update(batch).components
    assert model.update(forget=[0]).recommend(1, only=NEW_ITEMS)["item"][0] == "new1"


def test_saved_model_lists_new_items_without_numba_or_scikit_learn(model, tmp_path):
    model.save(tmp_path / "model")
    program = (
        "import sys, palate; items = palate.load(sys.argv[1]).recommend(0)['item'].to_list();"
        "print(items, {'numba', 'sklearn', 'scipy'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True)
    assert output.strip() == f"{model.recommend(0)['item'].to_list()} set()"


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_session_of_new_item_leads_to_items_of_its_kind(model, kind):
    listed = model.recommend(history=[NEW_ITEMS[kind]], n=5, why=True)
    assert listed["item"].str.starts_with(f"{kind}-").sum() >= 4
    assert set(listed["because"].explode().drop_nulls()) <= {KINDS[kind].upper()}


def test_session_of_undescribed_item_gets_popular_items(original):
    model = original.update(items=pl.DataFrame({"item": ["unrelated"], "title": ["Zither"]}))
    listed = model.recommend(history=["unrelated"], n=5)
    counts = model.ratings.item_counts
    assert (counts[model.ratings.items.encode(listed["item"])] >= np.median(counts)).all()
