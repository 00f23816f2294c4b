"""Top-N quality and speed, and how closely fold-in, updates and explanations match a full fit.

    python benchmarks/lists.py quality ml-100k
    python benchmarks/lists.py speed ml-10m --split capstone
    python benchmarks/lists.py titles ml-latest-small --queries movietweetings-100k.zip

strangers: fold-in of cold-start users with their whole history. short-history: with 0 to 20 ratings.
update: one update with new users and items. drip: 30 consecutive updates.
explain: the size of an explanation's parts. titles: the accuracy of title matching.

`--model FILE` keeps the fit of all training rows between runs.
"""

import argparse
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import polars as pl
import ranking_peers
from harness import (
    TableRow,
    add_effort_option,
    create_parser,
    describe_machine,
    format_markdown_table,
    measure_command_seconds,
    repeat_run,
    time_call,
)
from ranking_peers import PEERS, TOP_N, TopNTask
from splits import add_split_arguments, load_split

import palate
from palate import Ratings

MAX_WITHHELD_USERS = 2000
UPDATE_COUNT = 30
COLD_START_RATING_COUNT = 200


@dataclass(frozen=True)
class Experiment:
    arguments: argparse.Namespace
    train: Ratings
    test: Ratings
    temporary_directory: Path

    def fit_model(self, ratings: Ratings, **options: Any) -> palate.Model:
        return palate.fit(ratings, effort=self.arguments.effort, **options)

    def fit_without_users(self, user_indices: np.ndarray) -> palate.Model:
        return self.fit_model(self.train.select_rows(~np.isin(self.train.user_indices, user_indices)))

    @cached_property
    def model_path(self) -> Path:
        path = self.arguments.model or self.temporary_directory / "model.palate"
        if not path.exists():
            self.fit_model(self.train).save(path)
        return path

    @cached_property
    def model(self) -> palate.Model:
        """The fit of all training rows."""
        model = palate.load(self.model_path)
        has_same_items = model.ratings.items.external_ids.equals(self.train.items.external_ids)
        if not has_same_items or not np.array_equal(model.ratings.user_counts, self.train.user_counts):
            raise palate.PalateError(f"{self.model_path} was fitted on other rows. Pass another --model.")
        return model

    @cached_property
    def reference_seconds(self) -> float | None:
        """Y. It is measured on this split, unless it is provided or no other library may run."""
        if self.arguments.yardstick or not self.arguments.peers:
            return self.arguments.yardstick
        return peers.time_reference_fit(self.train, self.test)

    def format_seconds(self, seconds: float) -> TableRow:
        row: TableRow = {"result": f"{seconds:.2f} s"}
        if self.reference_seconds:
            row["in Y"] = f"{seconds / self.reference_seconds:.2f}"
        return row

    def sample_users(self, max_count: int) -> np.ndarray:
        """Return the sorted indices of a tenth of the training users, or of `max_count` if that is fewer."""
        user_indices = np.flatnonzero(self.train.user_counts)
        sample_size = min(max_count, len(user_indices) // 10)
        return np.sort(np.random.default_rng(0).choice(user_indices, sample_size, replace=False))

    def get_histories(self, ratings: Ratings, user_indices: np.ndarray) -> dict[Any, pl.DataFrame]:
        """Return each user's `item, rating` rows, by user id."""
        user_ids = self.train.users.decode(user_indices)
        frame = ratings.to_frame().filter(pl.col("user").is_in(user_ids.implode()))
        groups = frame.group_by("user", maintain_order=True)
        return {user_id: history.select("item", "rating") for (user_id,), history in groups}

    def compute_ndcg(self, recommendations: Iterable[pl.DataFrame], test: Ratings) -> float:
        lists = pl.concat(recommendations).select("user", "rank", "item")
        return palate.evaluate(lists, test, train=self.train, n=TOP_N).to_dict()["ndcg"]

    def select_test_rows(self, user_indices: np.ndarray, item_indices: np.ndarray | None = None) -> Ratings:
        """Return the test ratings by any of these users or of any of these items."""
        frame = self.test.to_frame()
        mask = np.isin(self.train.users.encode(frame["user"]), user_indices)
        if item_indices is not None:
            mask |= np.isin(self.train.items.encode(frame["item"]), item_indices)
        return self.test.select_rows(mask)


def measure_quality(experiment: Experiment) -> Iterator[TableRow]:
    def format_row(name: str, metrics: dict[str, Any], parameters: object = "") -> TableRow:
        row: TableRow = {"ranking": name}
        row |= {key: f"{metrics[key]:.4f}" for key in ("ndcg", "recall", "precision")}
        row |= {key: f"{metrics[key] or 0:.1%}" for key in ("coverage", "disliked")}
        return row | {"users": metrics["users"], "parameters": parameters}

    for metrics in palate.evaluate(experiment.model, experiment.test, ranking=True).ranking.to_dicts():
        yield format_row(metrics["ranking"], metrics)
    task = TopNTask(experiment.train, ranking_peers.find_test_users(experiment.train, experiment.test))
    for name in experiment.arguments.peers:
        search = ranking_peers.tune_parameters(PEERS[name], *palate.split(experiment.train, seed=1), task)
        lists = task.decode_lists(PEERS[name].recommend(task, **search.parameters))
        yield format_row(name, task.evaluate_lists(lists, experiment.test), search.parameters)


def measure_speed(experiment: Experiment) -> Iterator[TableRow]:
    palate.fit(palate.simulate(), sweeps=6).recommend_all()  # Compiles or loads the kernels.
    yield from _measure_ranker_cost(experiment)
    yield _measure_batch_speed(experiment)
    yield from _measure_latencies(experiment)


def _measure_ranker_cost(experiment: Experiment) -> Iterator[TableRow]:
    """Take the difference between fits with and without it. One sweep keeps the shared part short."""
    seconds = {}
    file_sizes = {}
    path = experiment.temporary_directory / "one-sweep.palate"
    for lists in (False, True):
        fit = partial(time_call, experiment.fit_model, experiment.train, sweeps=1, lists=lists)
        model, seconds[lists] = repeat_run(fit, 3)
        model.save(path)
        file_sizes[lists] = path.stat().st_size
    fit_seconds = seconds[True] - seconds[False]
    yield {"measure": "Fitting the ranker"} | experiment.format_seconds(fit_seconds)
    yield {
        "measure": "Its size in the file",
        "result": f"{(file_sizes[True] - file_sizes[False]) / 1e6:.1f} MB",
    }


def _measure_batch_speed(experiment: Experiment) -> TableRow:
    def time_export() -> tuple[None, float]:
        model = palate.load(experiment.model_path)  # A new instance has nothing cached.
        return time_call(model.recommend_all, out=experiment.temporary_directory / "lists.parquet")

    _, seconds = repeat_run(time_export, 3)
    row: TableRow = {"measure": "Every user's top-N, to Parquet"} | experiment.format_seconds(seconds)
    if "als" in experiment.arguments.peers:
        task = TopNTask(experiment.train, np.flatnonzero(experiment.train.user_counts))
        als_run = ranking_peers.run_implicit("als", task, is_timed=True, factors=128, iterations=2)
        als_seconds = als_run["seconds"]
        row["comparison"] = f"{seconds / als_seconds:.2f} of implicit's {als_seconds:.2f} s"
    return row


def _measure_latencies(experiment: Experiment) -> Iterator[TableRow]:
    model = experiment.model
    train = experiment.train
    user_ids = train.users.decode(experiment.sample_users(500)).to_list()
    yield {"measure": "One user's top-N", "result": _measure_latency(model.recommend, user_ids)}

    items = pl.DataFrame({"item": train.items.external_ids})
    if model.details["titles"]:
        items = items.with_columns(train.catalogue["title"])
    rng = np.random.default_rng(0)
    popularity = train.item_counts / len(train)
    rating_count = min(COLD_START_RATING_COUNT, np.count_nonzero(popularity))
    histories = []
    for _ in range(50):
        item_indices = rng.choice(len(items), rating_count, replace=False, p=popularity)
        histories.append(items[item_indices].with_columns(rating=rng.choice(train.values, rating_count)))
    for column in items.columns:
        queries = [dict(history.select(column, "rating").drop_nulls().rows()) for history in histories]
        latency = _measure_latency(lambda ratings: model.recommend(ratings=ratings), queries)
        yield {"measure": f"A cold-start user's {rating_count} ratings, by {column}", "result": latency}

    history_path = experiment.temporary_directory / "history.csv"
    histories[0].select(items.columns[-1], "rating").write_csv(history_path)
    for flag, value in ("--user", user_ids[0]), ("--ratings", history_path):
        seconds = measure_command_seconds("recommend", experiment.model_path, flag, str(value), max_repeats=5)
        yield {"measure": f"The command, with {flag}", "result": f"{seconds:.2f} s"}


def _measure_latency(function: Callable[[Any], object], queries: list[Any]) -> str:
    function(queries[0])  # Warm-up.
    latencies_ms = [1000 * time_call(function, query)[1] for query in queries]
    return f"{statistics.median(latencies_ms):.2f} ms; p95 {np.quantile(latencies_ms, 0.95):.2f} ms"


def measure_fold_in(experiment: Experiment) -> Iterator[TableRow]:
    """Withhold users from training, then fold them in from their training ratings."""
    user_indices = experiment.sample_users(MAX_WITHHELD_USERS)
    reduced_model = experiment.fit_without_users(user_indices)
    test = experiment.select_test_rows(user_indices)
    test_histories = experiment.get_histories(test, user_indices)
    fold_in_lists = []
    fold_in_predictions = []
    for user_id, history in experiment.get_histories(experiment.train, user_indices).items():
        match = reduced_model.match(history)
        user = pl.lit(user_id, test.users.external_ids.dtype)
        fold_in_lists.append(reduced_model.recommend(ratings=match).with_columns(user=user))
        if user_id in test_histories:
            item_ids = test_histories[user_id]["item"].to_list()
            scored_items = reduced_model.recommend(ratings=match, only=item_ids, n=len(item_ids), by="rating")
            fold_in_predictions.append(scored_items.select("item", "prediction", user=user))
    # Fold-in has no timestamps, so neither model receives those of the test ratings.
    frame = test.to_frame().join(pl.concat(fold_in_predictions), on=["user", "item"])
    full_predictions = experiment.model.predict(frame["user", "item"])["prediction"]
    full_lists = [
        experiment.model.recommend(user_id) for user_id in experiment.train.users.decode(user_indices)
    ]
    for name, predictions, recommendations in (
        ("in the training set", full_predictions, full_lists),
        ("folded in", frame["prediction"], fold_in_lists),
    ):
        rmse = ((predictions - frame["rating"]) ** 2).mean() ** 0.5
        ndcg = experiment.compute_ndcg(recommendations, test)
        yield {"users": f"{len(user_indices):,} {name}", "rmse": f"{rmse:.4f}", "ndcg": f"{ndcg:.4f}"}


def measure_short_histories(experiment: Experiment) -> Iterator[TableRow]:
    """Fold in withheld users from a few random ratings. With none, they get the popularity fallback."""
    user_indices = experiment.sample_users(MAX_WITHHELD_USERS)
    reduced_model = experiment.fit_without_users(user_indices)
    test = experiment.select_test_rows(user_indices)
    histories = experiment.get_histories(experiment.train, user_indices)
    for rating_count in (0, 1, 3, 5, 10, 20):
        recommendations = []
        for seed, (user_id, history) in enumerate(histories.items()):
            sample = history.sample(min(rating_count, len(history)), seed=seed)
            top_n = reduced_model.recommend(ratings=sample, seen=history["item"].to_list())
            recommendations.append(top_n.with_columns(user=pl.lit(user_id)))
        yield {"ratings": rating_count, "ndcg": f"{experiment.compute_ndcg(recommendations, test):.4f}"}


def measure_update(experiment: Experiment) -> Iterator[TableRow]:
    """Withhold users with 0.5% of the rows, and items with as many, then add them in one update."""
    train = experiment.train
    rng = np.random.default_rng(0)

    def sample_indices(rating_counts: np.ndarray) -> np.ndarray:
        indices = rng.permutation(np.flatnonzero(rating_counts))
        sample_size = np.searchsorted(np.cumsum(rating_counts[indices]), len(train) / 200) + 1
        return indices[:sample_size]

    user_indices = sample_indices(train.user_counts)
    item_indices = sample_indices(train.item_counts)
    is_withheld = np.isin(train.user_indices, user_indices) | np.isin(train.item_indices, item_indices)
    batch = train.select_rows(is_withheld).to_frame()
    test = experiment.select_test_rows(user_indices, item_indices)
    palate.fit(palate.simulate(), sweeps=6)  # Compiles or loads the kernels.
    # A refit has more rows, so this is a lower bound on its time.
    initial_model, fit_seconds = time_call(experiment.fit_model, train.select_rows(~is_withheld))
    updated_model, update_seconds = repeat_run(lambda: time_call(initial_model.update, batch), 3)
    initial_rmse = palate.evaluate(initial_model, test).rmse
    updated_rmse = palate.evaluate(updated_model, test).rmse
    refit_rmse = palate.evaluate(experiment.model, test).rmse
    yield {
        "new rows": f"{is_withheld.mean():.2%}",
        "update, s": f"{update_seconds:.2f}",
        "fit, s": f"{fit_seconds:.1f}",
        "ratio": f"{update_seconds / fit_seconds:.3f}",
        "rmse: initial, updated, refit": f"{initial_rmse:.4f}, {updated_rmse:.4f}, {refit_rmse:.4f}",
        "fraction of the gain": f"{(initial_rmse - updated_rmse) / (initial_rmse - refit_rmse):.1%}",
    }


def measure_consecutive_updates(experiment: Experiment) -> Iterator[TableRow]:
    """Add the last tenth of the training rows in batches: by time, else in file order, or shuffled."""
    train = experiment.train
    order = np.arange(len(train)) if train.timestamps is None else np.argsort(train.timestamps, kind="stable")
    if experiment.arguments.shuffle:
        order = np.random.default_rng(0).permutation(order)
    initial_rows, update_rows = np.split(order, [len(train) * 9 // 10])
    initial_model = experiment.fit_model(train.select_rows(np.sort(initial_rows)))
    updated_model = initial_model
    frame = train.to_frame()
    for batch_rows in np.array_split(update_rows, UPDATE_COUNT):
        updated_model = updated_model.update(frame[batch_rows])
    models = {"initial": initial_model, f"{UPDATE_COUNT} updates": updated_model, "refit": experiment.model}
    for name, model in models.items():
        result = palate.evaluate(model, experiment.test, ranking=model is not initial_model)
        ndcg = "" if result.ranking is None else f"{result.ranking['ndcg'][0]:.4f}"
        yield {"model": name, "rmse": f"{result.rmse:.4f}", "ndcg": ndcg}


def measure_explanations(experiment: Experiment) -> Iterator[TableRow]:
    """Measure the absolute contribution of each kind of part, in rating units, over 500 test pairs."""
    known_pairs = experiment.model.predict(experiment.test).filter(basis="both")
    pairs = known_pairs.sample(min(500, len(known_pairs)), seed=0)
    contributions = pl.concat(
        experiment.model.explain(item_id, user_id).group_by("part").agg(pl.col("effect").sum().abs())
        for user_id, item_id in pairs["user", "item"].rows()
    )
    for part in ("rating", "remainder"):
        effects = contributions.filter(part=part)["effect"]
        summary = {"median": effects.median(), "mean": effects.mean(), "p95": effects.quantile(0.95)}
        yield {"part": part} | {name: f"{value:.3f}" for name, value in summary.items()}


def measure_title_matching(experiment: Experiment) -> Iterator[TableRow]:
    """Match another catalog's titles to this one's by text alone. IMDb ids are the ground truth."""
    queries = palate.read(experiment.arguments.queries).catalogue["title", "imdb"].drop_nulls()
    train = experiment.train
    imdb_by_item = dict(zip(train.items.external_ids, train.catalogue["imdb"], strict=True))
    known_imdb_ids = set(imdb_by_item.values())
    model = palate.fit(train, "mean")
    counts = dict.fromkeys(["correct", "missed", "correctly unmatched", "incorrect"], 0)
    for title, imdb_id in queries.rows():
        with warnings.catch_warnings(action="ignore", category=palate.DataWarning):
            matched = model.match(pl.DataFrame({"title": [title], "rating": train.values[:1]})).matched
        if matched.is_empty():
            outcome = "missed" if imdb_id in known_imdb_ids else "correctly unmatched"
        elif (matched_imdb_id := imdb_by_item[matched["item"][0]]) == imdb_id:
            outcome = "correct"
        else:
            outcome = "incorrect"
            print(f"{title} [{imdb_id}] matched {matched['title'][0]} [{matched_imdb_id}]", file=sys.stderr)
        counts[outcome] += 1
    yield {outcome: f"{count:,}" for outcome, count in counts.items()}


MEASURES = {
    "quality": measure_quality,
    "speed": measure_speed,
    "strangers": measure_fold_in,
    "short-history": measure_short_histories,
    "update": measure_update,
    "drip": measure_consecutive_updates,
    "explain": measure_explanations,
    "titles": measure_title_matching,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("measure", choices=MEASURES)
    add_split_arguments(parser)
    add_effort_option(parser)
    parser.add_argument("--model", type=Path, metavar="FILE", help="the full fit; created if it is missing")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="with no value, run no other library",
    )
    parser.add_argument("--yardstick", type=float, metavar="SECONDS", help="speed: Y, as measured earlier")
    parser.add_argument("--shuffle", action="store_true", help="drip: a random tenth, instead of the last")
    parser.add_argument("--queries", metavar="DATA", help="titles: the data set whose titles are looked up")
    arguments = parser.parse_args()
    train, test = load_split(arguments)
    with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as directory:
        experiment = Experiment(arguments, train, test, Path(directory))
        table = format_markdown_table(MEASURES[arguments.measure](experiment))
    print(f"{describe_machine()}\n\n{table}")


if __name__ == "__main__":
    main()
