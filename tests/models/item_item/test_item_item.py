"""The item-item model's kernels and linear algebra, compared with dense NumPy references."""

import numpy as np
import pytest

import palate
from palate.models.item_item import ease, random_walk
from palate.models.item_item.interaction_index import InteractionIndex, compute_target_scales, counting_sort
from palate.models.item_item.training import fit_item_item
from palate.utils.sparse import compute_indptr

HEAD_SIZE = 48


@pytest.fixture(scope="module")
def ratings():
    return palate.simulate(users=150, items=110, ratings=3000)


@pytest.fixture(scope="module")
def model(ratings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ease, "_MIN_PAIR_USER_COUNT", 10)
        return fit_item_item(ratings, HEAD_SIZE, threads=2)


@pytest.fixture(scope="module")
def index(ratings, model):
    return InteractionIndex(ratings, model.ease.item_indices)


@pytest.fixture(scope="module")
def interactions(ratings, index):
    """The dense binary matrix of users by item positions."""
    matrix = np.zeros((len(ratings.users), len(ratings.items)))
    matrix[ratings.user_indices, ratings.item_indices] = 1
    return matrix[:, index.item_by_position]


def test_counting_sort_is_stable():
    keys, values = np.random.default_rng(0).integers(0, 30, (2, 200), np.int32)
    sorted_values = counting_sort(keys, values, compute_indptr(np.bincount(keys, minlength=40)))
    assert np.array_equal(sorted_values, values[np.argsort(keys, kind="stable")])


def test_ease_weights_equal_weighted_ridge_regression_per_item(model, index, interactions):
    item_pairs = model.ease.item_pairs
    assert item_pairs.shape == (2, HEAD_SIZE // 4)
    pair_features = interactions[:, item_pairs[0]] * interactions[:, item_pairs[1]]
    design = np.hstack([interactions[:, :HEAD_SIZE], pair_features])
    user_counts = interactions.sum(1)
    user_weights = user_counts**ease._USER_WEIGHT_EXPONENT
    gram = design.T * (user_weights / np.average(user_weights, weights=user_counts)) @ design
    regularized_gram = gram + np.diag(ease._compute_regularization(index, len(gram)))
    expected = np.zeros((len(gram), HEAD_SIZE))
    for item in range(HEAD_SIZE):
        is_input = np.append(np.arange(HEAD_SIZE) != item, (item_pairs != item).all(axis=0))
        input_gram = regularized_gram[np.ix_(is_input, is_input)]
        expected[is_input, item] = np.linalg.solve(input_gram, gram[is_input, item])
    expected *= compute_target_scales(index.relative_popularity[:HEAD_SIZE])

    step = model.ease.quantization_step
    actual = model.ease.weights * float(step)
    rows, columns, overflows = model.ease.overflow_weights.T
    actual[rows, columns] += overflows
    assert actual[:HEAD_SIZE] == pytest.approx(expected[:HEAD_SIZE], abs=step)
    max_weight = 127 * step
    assert actual[HEAD_SIZE:] == pytest.approx(expected[HEAD_SIZE:].clip(-max_weight, max_weight), abs=step)


@pytest.mark.parametrize("neighbor_count", [5, 200])
def test_random_walk_keeps_largest_transition_probabilities(neighbor_count, index, interactions):
    item_count = interactions.shape[1]
    path_sums = interactions.T / interactions.sum(1) @ interactions
    expected = path_sums / (interactions.sum(0)[:, None] + random_walk._PRIOR_USER_COUNT)
    expected[:HEAD_SIZE, :HEAD_SIZE] = 0
    np.fill_diagonal(expected, 0)
    neighbors, probabilities = random_walk._find_top_neighbors(index, slice(0, item_count), neighbor_count)
    assert probabilities[:, :item_count] == pytest.approx(-np.sort(-expected)[:, :neighbor_count], abs=1e-6)
    expected_at_neighbors = np.take_along_axis(expected, neighbors, 1) * (probabilities > 0)
    assert probabilities == pytest.approx(expected_at_neighbors, abs=1e-6)


def test_contributions_sum_to_scores(model, ratings):
    all_items = np.arange(len(ratings.items), dtype=np.int32)
    for user in np.argsort(ratings.user_counts)[[0, 70, -1]]:
        history = np.sort(ratings.item_indices[ratings.user_indices == user])
        contribution_sums = model.compute_contributions(history, all_items).sum(1)
        expected = contribution_sums.clip(0) + model.popularity / (1 + len(history) ** 2)
        assert model.compute_scores(history) == pytest.approx(expected, abs=1e-5)


def test_model_size_is_linear_in_item_count():
    ratings = palate.simulate(users=3000, items=20_000, ratings=60_000)
    tensors = fit_item_item(ratings, 256, threads=2).to_tensors()
    assert sum(tensor.nbytes for tensor in tensors.values()) < 256 * 320 + 140 * 20_000
