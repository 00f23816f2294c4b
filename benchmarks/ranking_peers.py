"""Top-N baselines: EASE, implicit's item-kNN and ALS, popularity, and the user's own history."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
import polars as pl
from grid_search import GridPoint, descend_coordinates
from internals import UNKNOWN_INDEX, compute_min_relevant_rating
from scipy import linalg, sparse

import palate
from palate import Interactions

TOP_N = 10
MAX_VALIDATION_USERS = 5000
MIN_TRIAL_COUNT = 3
USER_BATCH_SIZE = 1000

type ParameterGrid = Mapping[str, Sequence[Any]]
# Maps a task and hyperparameters to item indices of shape (user_count, n), padded with UNKNOWN_INDEX.
type RecommendFunction = Callable[..., np.ndarray]


@dataclass(frozen=True)
class TopNTask:
    """The lists to make. It holds no test rows.

    Attributes:
        repeats: Whether a list may have items of the user's history.
        is_input_only: A mask of the rows of `train` that are part of a history, but are not fitted on.
    """

    train: Interactions
    user_indices: np.ndarray
    n: int = TOP_N
    repeats: bool = False
    is_input_only: np.ndarray | None = None

    @cached_property
    def histories(self) -> sparse.csr_array:
        """The binary matrix of all rows, for `user_indices`."""
        return self.build_matrix(np.ones(len(self.train), bool))[self.user_indices]

    def get_history_mask(self, relevant_only: bool) -> np.ndarray:
        if relevant_only:
            return self.train.values >= compute_min_relevant_rating(self.train)
        return np.ones(len(self.train), bool)

    def get_training_mask(self, relevant_only: bool = False) -> np.ndarray:
        mask = self.get_history_mask(relevant_only)
        return mask if self.is_input_only is None else mask & ~self.is_input_only

    def build_matrix(self, mask: np.ndarray) -> sparse.csr_array:
        """Return the binary users x items matrix of the rows in `mask`."""
        train = self.train
        coordinates = (train.user_indices[mask], train.item_indices[mask])
        shape = (len(train.users), len(train.items))
        return sparse.csr_array((np.ones(mask.sum(), np.float32), coordinates), shape).sign()

    def decode_lists(self, top_items: np.ndarray) -> pl.DataFrame:
        """Return the result of a `RecommendFunction` as `user, rank, item`."""
        rows, columns = np.nonzero(top_items != UNKNOWN_INDEX)
        return pl.DataFrame(
            {
                "user": self.train.users.decode(self.user_indices[rows]),
                "rank": columns + 1,
                "item": self.train.items.decode(top_items[rows, columns]),
            }
        )

    def evaluate_lists(self, lists: pl.DataFrame | Path, test: Interactions) -> dict[str, Any]:
        return palate.evaluate(lists, test, train=self.train, n=self.n, repeats=self.repeats).to_dict()


class Peer(NamedTuple):
    recommend: RecommendFunction
    grid: ParameterGrid


class SearchResult(NamedTuple):
    parameters: dict[str, Any]
    trial_count: int
    has_converged: bool


def find_test_users(train: Interactions, test: Interactions) -> np.ndarray:
    """Return the ascending indices in `train` of the users with rows in both sets."""
    user_indices = train.users.encode(test.users.external_ids)[test.user_counts > 0]
    return np.intersect1d(user_indices, np.flatnonzero(train.user_counts)).astype(np.int32)


def recommend_with_ease(
    task: TopNTask, regularization: float, relevant_only: bool = False, max_item_count: int | None = None
) -> np.ndarray:
    """EASE (Steck, 2019), dense and exact, over the `max_item_count` most frequent items."""
    interactions = task.build_matrix(task.get_training_mask(relevant_only))
    item_counts = interactions.sum(axis=0)
    item_indices = _sort_by_count(item_counts)[:max_item_count]
    interactions = interactions[:, item_indices]
    if interactions.shape[0] < len(item_indices):
        # The Woodbury identity gives the same inverse from the smaller user-user Gram matrix.
        user_inverse = _invert_regularized(interactions @ interactions.T, regularization)
        precision = interactions.T @ (user_inverse @ interactions) / -regularization
        precision[np.diag_indices_from(precision)] += 1 / regularization
    else:
        precision = _invert_regularized(interactions.T @ interactions, regularization)
    weights = np.ascontiguousarray(precision / -precision.diagonal())
    np.fill_diagonal(weights, 0)
    inputs = task.build_matrix(task.get_history_mask(relevant_only))[task.user_indices][:, item_indices]
    histories = task.histories[:, item_indices]
    batches = []
    for start in range(0, len(task.user_indices), USER_BATCH_SIZE):
        rows = slice(start, start + USER_BATCH_SIZE)
        scores = inputs[rows] @ weights
        # A user with no inputs gets the popular items.
        scores += 1e-9 * item_counts[item_indices]
        if not task.repeats:
            scores[histories[rows].nonzero()] = -np.inf
        top_columns = np.argpartition(-scores, task.n)[:, : task.n]
        order = np.argsort(-np.take_along_axis(scores, top_columns, axis=1))
        batches.append(np.take_along_axis(top_columns, order, axis=1))
    return item_indices[np.concatenate(batches)]


def recommend_with_als(task: TopNTask, **parameters: Any) -> np.ndarray:
    return run_implicit("als", task, **parameters)["items"]


def recommend_with_item_knn(task: TopNTask, **parameters: Any) -> np.ndarray:
    """A user with too few neighbors gets popular items after them."""
    top_items = run_implicit("item-knn", task, **parameters)["items"]
    return _fill_lists(task, top_items, _sort_by_popularity(task, None))


def recommend_popular(task: TopNTask, days: int | None) -> np.ndarray:
    """Rank by the number of rows in the last `days` of training, or in all of it."""
    empty_lists = np.full((len(task.user_indices), task.n), UNKNOWN_INDEX)
    return _fill_lists(task, empty_lists, _sort_by_popularity(task, days))


def recommend_own_history(task: TopNTask) -> np.ndarray:
    """List only the user's own items: the most frequent first, and of those the most recent."""
    order = task.train.sequence_order
    events = pl.DataFrame({"user": task.train.user_indices[order], "item": task.train.item_indices[order]})
    lists = (
        events.with_row_index()
        .filter(pl.col("user").is_in(task.user_indices))
        .group_by("user", "item")
        .agg(pl.len(), pl.col("index").max())
        .sort("len", "index", descending=True)
        .with_columns(column=pl.int_range(pl.len()).over("user"))
        .filter(pl.col("column") < task.n)
    )
    top_items = np.full((len(task.user_indices), task.n), UNKNOWN_INDEX)
    top_items[np.searchsorted(task.user_indices, lists["user"]), lists["column"]] = lists["item"]
    return top_items


def run_implicit(
    model_name: str, task: TopNTask, relevant_only: bool = False, is_timed: bool = False, **parameters: Any
) -> dict[str, Any]:
    """Return the top-N `items`, and the `seconds` of implicit's batch `recommend` alone."""
    with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as directory:
        training_matrix = task.build_matrix(task.get_training_mask(relevant_only))
        sparse.save_npz(Path(directory, "training"), training_matrix, compressed=False)
        sparse.save_npz(Path(directory, "histories"), task.histories, compressed=False)
        np.savez(
            Path(directory, "task"),
            query_users=task.user_indices,
            n=task.n,
            repeats=task.repeats,
            has_inputs=task.is_input_only is not None,
            is_timed=is_timed,
        )
        script = peers.RUNNERS_DIRECTORY / "implicit_top_n.py"
        command = [peers.install_peer("implicit"), script, model_name, json.dumps(parameters)]
        subprocess.run(command, cwd=directory, check=True)
        with np.load(Path(directory, "recommendations.npz")) as result:
            return dict(result)


# A search starts at the center of each axis, and takes the axes in this order.
PEERS = {
    "ease": Peer(recommend_with_ease, {"regularization": [3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000]}),
    "item-knn": Peer(
        recommend_with_item_knn,
        {"weighting": ["tfidf", "cosine", "bm25"], "neighbors": [10, 30, 100, 300, 1000]},
    ),
    "als": Peer(
        recommend_with_als,
        {
            "alpha": [0.3, 1, 3, 10, 30, 100, 300],
            "regularization": [0.1, 1, 10, 30, 100, 300, 1000],
            "factors": [16, 32, 64, 128, 256],
        },
    ),
}


def tune_parameters(
    peer: Peer, train: Interactions, validation: Interactions, task: TopNTask, max_seconds: float = math.inf
) -> SearchResult:
    """Maximize nDCG on `validation` by coordinate ascent, for lists like those of `task`.

    After MIN_TRIAL_COUNT trials, none starts later than `max_seconds`.
    """
    user_indices = np.random.default_rng(0).permutation(find_test_users(train, validation))
    user_indices = np.sort(user_indices[:MAX_VALIDATION_USERS])
    row_users = train.users.encode(validation.users.external_ids)[validation.user_indices]
    validation = validation.select_rows(np.isin(row_users, user_indices))
    validation_task = TopNTask(train, user_indices, task.n, task.repeats)
    grid = dict(peer.grid)
    if train.feedback == "explicit":
        grid["relevant_only"] = [True, False]
    deadline = time.perf_counter() + max_seconds
    ndcg_by_point: dict[GridPoint, float] = {}

    def get_parameters(point: GridPoint) -> dict[str, Any]:
        return {name: values[index] for (name, values), index in zip(grid.items(), point, strict=True)}

    def compute_loss(point: GridPoint) -> float:
        if point not in ndcg_by_point:
            if len(ndcg_by_point) >= MIN_TRIAL_COUNT and time.perf_counter() > deadline:
                raise TimeoutError
            parameters = get_parameters(point)
            lists = validation_task.decode_lists(peer.recommend(validation_task, **parameters))
            ndcg_by_point[point] = validation_task.evaluate_lists(lists, validation)["ndcg"]
            print(f"Validation nDCG {ndcg_by_point[point]:.4f} with {parameters}", file=sys.stderr)
        return -ndcg_by_point[point]

    axis_lengths = [len(values) for values in grid.values()]
    point = tuple((length - 1) // 2 for length in axis_lengths)
    has_converged = False
    with suppress(TimeoutError):
        while not has_converged:
            previous_point = point
            point = descend_coordinates(compute_loss, point, axis_lengths, steps=(1, -1))
            has_converged = point == previous_point
    best_point = max(ndcg_by_point, key=ndcg_by_point.__getitem__)
    return SearchResult(get_parameters(best_point), len(ndcg_by_point), has_converged)


def _sort_by_count(item_counts: np.ndarray) -> np.ndarray:
    """Return the indices of the items with a count above zero, most frequent first."""
    return np.argsort(-item_counts, kind="stable")[: np.count_nonzero(item_counts)]


def _sort_by_popularity(task: TopNTask, days: int | None) -> np.ndarray:
    train = task.train
    mask = task.get_training_mask()
    if days is not None:
        mask &= train.timestamps > train.timestamps.max() - days * peers.SECONDS_PER_DAY
    return _sort_by_count(np.bincount(train.item_indices[mask], minlength=len(train.items)))


def _fill_lists(task: TopNTask, top_items: np.ndarray, ranked_items: np.ndarray) -> np.ndarray:
    """Extend each short row of `top_items` with the first eligible `ranked_items`."""
    fallback_items = ranked_items.tolist()
    histories = np.split(task.histories.indices, task.histories.indptr[1:-1])
    for row in np.flatnonzero((top_items == UNKNOWN_INDEX).any(axis=1)):
        listed_items = [item for item in top_items[row].tolist() if item != UNKNOWN_INDEX]
        excluded_items = set(listed_items)
        if not task.repeats:
            excluded_items.update(histories[row].tolist())
        eligible_items = (item for item in fallback_items if item not in excluded_items)
        items = list(islice(chain(listed_items, eligible_items), task.n))
        top_items[row] = items + [UNKNOWN_INDEX] * (task.n - len(items))
    return top_items


def _invert_regularized(gram_matrix: sparse.sparray, regularization: float) -> np.ndarray:
    dense = gram_matrix.toarray(order="F")
    dense[np.diag_indices_from(dense)] += regularization
    cholesky_factor = linalg.cholesky(dense, overwrite_a=True)
    upper_triangle, _ = linalg.lapack.spotri(cholesky_factor, overwrite_c=True)
    return upper_triangle + np.triu(upper_triangle, 1).T
