"""`popular`, `trending`, `repeat`, `item-knn` and `ease`, against NumPy references and planted structure."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import palate
from palate.models import refitting
from palate.models.neighborhood import ease, item_knn
from palate.models.neighborhood.matrices import build_training_matrices
from palate.utils.tensor_file import CorruptFileError
from palate.utils.top_k import select_top_keys, unpack_keys

NAMES = ("popular", "trending", "repeat", "item-knn", "ease")
START_TIME = 1_600_000_000
DAY = 86_400
QUANTIZATION_STEP = 2**-14


def make_log(row_count=3000, seed=0):
    """150 users in 4 groups, each of which prefers 20 of the 80 items."""
    rng = np.random.default_rng(seed)
    users = rng.integers(150, size=row_count)
    preferred_items = users % 4 * 20 + (20 * rng.random(row_count) ** 2).astype(int)
    return pl.DataFrame(
        {
            "user": users,
            "item": np.where(rng.random(row_count) < 0.9, preferred_items, rng.integers(80, size=row_count)),
            "time": START_TIME + rng.integers(100, size=row_count) * DAY,
            "event": rng.choice(["view", "purchase"], row_count, p=[0.7, 0.3]),
        }
    )


def make_shifting_log():
    """Item `old` has the most events, and `new` has replaced it in the last 4 of each user's 12 steps."""
    rows = [
        (user, f"rare{user}" if (user + step) % 3 == 0 else "old" if step < 8 else "new", step)
        for user in range(40)
        for step in range(12)
    ]
    return pl.DataFrame(rows, ["user", "item", "position"], orient="row")


def convert_positions_to_times(frame):
    return frame.with_columns(time=START_TIME + pl.col("position") * DAY).drop("position")


def build_dense_matrices(data):
    sources = np.zeros((len(data.users), len(data.items)))
    targets = sources.copy()
    sources[data.user_indices, data.item_indices] = 1
    rows = slice(None) if data.is_target is None else data.is_target
    targets[data.user_indices[rows], data.item_indices[rows]] = 1
    return sources, targets


def get_weights(model):
    items = np.arange(len(model.ratings.items), dtype=np.int32)
    return model.components["item_weights"].get_submatrix(items, items)


def compute_reference_ease(data):
    sources, targets = build_dense_matrices(data)
    penalty = ease.compute_penalty(build_training_matrices(data))
    item_count = sources.shape[1]
    weights = np.zeros((item_count, item_count))
    for target in range(item_count):
        is_other = np.arange(item_count) != target
        features = sources[:, is_other]
        gram_matrix = features.T @ features + penalty * np.eye(item_count - 1)
        weights[is_other, target] = np.linalg.solve(gram_matrix, features.T @ targets[:, target])
    return weights


def assert_batch_equals_single_lists(model, **options):
    lists = model.recommend_all(**options)
    for user in range(0, 150, 13):
        assert lists.filter(user=user).equals(model.recommend(user, **options))


@pytest.fixture
def small_ease_blocks(monkeypatch):
    monkeypatch.setattr(ease, "MAX_DENSE_ITEM_COUNT", 10)
    monkeypatch.setattr(ease, "CLUSTER_SIZE", 12)
    monkeypatch.setattr(ease, "BLOCK_SIZE", 50)
    monkeypatch.setattr(ease, "NEIGHBOR_COUNT", 40)


@pytest.mark.parametrize(
    ("target", "expected"), [(None, [("x", 3), ("y", 2)]), ("buy", [("y", 2), ("x", 1)])]
)
def test_popular_counts_target_events(target, expected):
    log = pl.DataFrame({"user": list("aabbc"), "item": list("xxxyy"), "event": ["view"] * 2 + ["buy"] * 3})
    model = palate.fit(palate.read(log, target=target), "popular")
    assert model.recommend("unknown")["item", "score"].rows() == expected


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, convert_positions_to_times])
@pytest.mark.parametrize("name", NAMES)
def test_unknown_user_gets_the_trend_except_from_popular(name, convert):
    model = palate.fit(convert(make_shifting_log()), name)
    assert model.recommend("unknown")["item"][0] == ("old" if name == "popular" else "new")


def test_trending_equals_popular_without_an_order():
    log = make_shifting_log().drop("position")
    assert palate.fit(log, "trending").recommend_all().equals(palate.fit(log, "popular").recommend_all())


def test_timestamp_far_in_the_future_does_not_hide_the_trend():
    outlier = pl.DataFrame({"user": [0], "item": ["typo"], "time": [START_TIME + 20_000 * DAY]})
    log = pl.concat([convert_positions_to_times(make_shifting_log()), outlier])
    assert palate.fit(log, "trending").recommend("unknown")["item"][0] == "new"


@pytest.mark.parametrize("name", NAMES[1:])
def test_update_moves_the_trend_without_a_refit(name, monkeypatch, tmp_path):
    monkeypatch.setattr(refitting, "MIN_INCREMENTAL_ROW_COUNT", 0)
    model = palate.fit(convert_positions_to_times(make_shifting_log()), name)
    batch = pl.DataFrame({"user": range(20), "item": "newest", "time": START_TIME + 60 * DAY})
    model.update(batch, out=tmp_path / "model")
    updated = palate.load(tmp_path / "model")
    assert updated.components["trend"].fitted_row_count == len(model.ratings)
    assert updated.recommend("unknown")["item"][0] == "newest"
    assert updated.recommend_all().filter(user=0).equals(updated.recommend(0))


@pytest.mark.parametrize("name", NAMES)
def test_forget_gives_the_parameters_of_a_fit_without_the_user(name, monkeypatch):
    monkeypatch.setattr(refitting, "MIN_INCREMENTAL_ROW_COUNT", 0)
    updated = palate.fit(make_log(), name).update(forget=[7])
    for section, component in palate.fit(updated.ratings, name).components.items():
        np.testing.assert_equal(updated.components[section].to_tensors(), component.to_tensors())


@pytest.mark.parametrize(("later_items", "expected"), [("yyy", ["y", "x"]), ("xxy", ["x", "y"])])
def test_repeat_learns_whether_recency_or_frequency_predicts(later_items, expected):
    last_item = expected[0]
    rows = [
        (user, f"{item}{user}", position)
        for user in range(20)
        for position, item in enumerate("xxxxxx" + later_items + last_item)
    ]
    model = palate.fit(pl.DataFrame(rows, ["user", "item", "position"], orient="row"), "repeat")
    items = model.recommend(history=["x3"] * 6 + ["y3"] * 3, repeats=True)["item"].to_list()
    assert items[:2] == [f"{item}3" for item in expected]


def test_repeat_without_repeats_follows_trending():
    repeat, trending = (palate.fit(make_log(), name) for name in ("repeat", "trending"))
    assert repeat.recommend(3, repeats=False)["item"].equals(trending.recommend(3, repeats=False)["item"])


@pytest.mark.parametrize("target", [None, "purchase"])
def test_item_knn_keeps_the_largest_shrunk_cosines(target, monkeypatch):
    monkeypatch.setattr(item_knn, "NEIGHBOR_COUNT", 5)
    data = palate.read(make_log(), target=target)
    sources, targets = build_dense_matrices(data)
    norms = np.sqrt(np.outer(sources.sum(axis=0), targets.sum(axis=0)))
    cosines = sources.T @ targets / (norms + item_knn.SHRINKAGE)
    np.fill_diagonal(cosines, 0)
    weights = get_weights(palate.fit(data, "item-knn"))
    ranks = np.argsort(np.argsort(-cosines, axis=0, kind="stable"), axis=0)
    expected = np.where(ranks < 5, cosines, 0)
    expected /= np.sqrt(1 + expected.sum(axis=1, keepdims=True))
    assert weights == pytest.approx(expected, abs=2 * QUANTIZATION_STEP)


@pytest.mark.parametrize("target", [None, "purchase"])
def test_dense_ease_equals_one_ridge_regression_per_item(target):
    data = palate.read(make_log(), target=target)
    weights = get_weights(palate.fit(data, "ease"))
    assert weights == pytest.approx(compute_reference_ease(data), abs=QUANTIZATION_STEP)


@pytest.mark.parametrize("target", [None, "purchase"])
def test_sparse_ease_approximates_dense_ease(target, small_ease_blocks):
    data = palate.read(make_log(), target=target)
    weights = get_weights(palate.fit(data, "ease"))
    assert np.count_nonzero(weights) < 0.8 * weights.size
    assert np.corrcoef(weights.ravel(), compute_reference_ease(data).ravel())[0, 1] > 0.9


@pytest.mark.parametrize("n", [5, 100])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_batch_equals_single_lists(name, repeats, n, monkeypatch):
    monkeypatch.setattr(item_knn, "NEIGHBOR_COUNT", 2)  # So that items with a score of 0 fill the lists.
    model = palate.fit(palate.read(make_log(), target="purchase"), name)
    seen = make_log(500, seed=1)["user", "item"]
    assert_batch_equals_single_lists(model, n=n, repeats=repeats, exclude=[0, 21], seen=seen)


def test_sparse_ease_is_identical_at_any_thread_count_and_in_batches(small_ease_blocks, tmp_path):
    for threads in (1, 3):
        palate.fit(make_log(), "ease", threads=threads, out=tmp_path / str(threads))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()
    assert_batch_equals_single_lists(palate.load(tmp_path / "1"), n=70, repeats=False)


@pytest.mark.parametrize("name", ["repeat", "item-knn", "ease"])
def test_reasons_name_the_history_item_that_raises_the_score(name):
    rows = [(user, item) for user in range(12) for item in (["tea", "cup"] if user % 2 else ["pen", "ink"])]
    model = palate.fit(pl.DataFrame(rows, ["user", "item"], orient="row"), name)
    first = model.recommend(history=["tea"], repeats=name == "repeat", why=True).row(0, named=True)
    assert (first["item"], first["because"]) == ("tea" if name == "repeat" else "cup", ["tea"])


def test_single_lists_do_not_import_numba(tmp_path):
    paths = [tmp_path / name for name in NAMES]
    for path in paths:
        palate.fit(make_log(), path.name, out=path)
    script = (
        "import sys, palate\n"
        "for path in sys.argv[1:]: palate.load(path).recommend(3, why=True)\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *paths], check=True, timeout=120)


@pytest.mark.parametrize(
    ("section", "key", "corrupt"),
    [
        ("item_weights", "target_items", lambda array: array + 80),
        ("item_weights", "row_lengths", lambda array: array + 1),
        ("item_weights", "dense_weights", lambda array: np.zeros((81, 81), np.int16)),
        ("trend", "scores", lambda array: array[1:]),
        ("trend", "half_life", lambda array: np.zeros(1)),
    ],
)
def test_corrupt_tensors_are_rejected(section, key, corrupt):
    model = palate.fit(make_log(), "item-knn")
    component = model.components[section]
    tensors = component.to_tensors()
    with pytest.raises(CorruptFileError):
        type(component).from_tensors(tensors | {key: corrupt(tensors[key])}, model.ratings)


@pytest.mark.parametrize("k", [1, 7, 60])
def test_heap_selection_equals_a_stable_sort(k):
    scores = np.random.default_rng(0).integers(6, size=50).astype(np.float32)
    keys = np.empty((1, k), np.int64)
    select_top_keys(np.arange(50, dtype=np.int32), scores, 50, keys[0])
    indices, top_scores = unpack_keys(keys)
    expected = np.argsort(-scores, kind="stable")[: min(k, np.count_nonzero(scores))]
    assert indices[top_scores > 0].tolist() == expected.tolist()
