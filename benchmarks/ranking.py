"""Palate's lists beside tuned peers and simple baselines, with times. All items are ranked.

    python benchmarks/ranking.py next-item amazon-beauty.zip --published --lists SASRec=sasrec.csv
    python benchmarks/ranking.py top-n gowalla.zip --systems palate,item-knn
    python benchmarks/ranking.py future ml-10m.zip --test 0.01 --yardstick 7.9
    python benchmarks/ranking.py future-repeats online-retail.zip

next-item: each user's last event is the test set. With --published, no model is fitted on the second
last event, which is only an input to the list: for Palate, `recommend(user, history=[item])`.
top-n: DATA is a directory or ZIP with train.csv and test.csv. Lists have 20 items.
future: the latest rows are the test set. Only new items are relevant, and of ratings only the liked.
future-repeats: the same split. Every later item is relevant, and lists may repeat the history.

Users with no training rows are left out. `palate.evaluate` scores every list.
Seconds: for Palate's models, the whole `fit` command. For the others, the last fit and its lists, from
rows in memory. A peer's search for hyperparameters, on a cut of the training rows, is timed apart.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import polars as pl
import ranking_peers
from harness import (
    PALATE_COMMAND,
    TableRow,
    add_effort_option,
    add_subset_option,
    create_parser,
    describe_machine,
    format_markdown_table,
    run_process,
    time_call,
)
from ranking_peers import PEERS, TopNTask
from ranking_protocols import PROTOCOLS, Protocol, prepare_split

import palate
from palate import Interactions

SYSTEMS = ("palate", *PEERS, "trending", "repeat", "popularity", "history")
POPULARITY_WINDOWS = {"all time": None, "30 days": 30, "7 days": 7}
WARMUP_ROW_COUNT = 100_000
# If the test users are a smaller fraction of all users, single lists take less time than every user's.
MIN_BATCH_USER_FRACTION = 0.05


@dataclass(frozen=True)
class Result:
    system: str  # One of SYSTEMS, or "file".
    label: str
    metrics: dict[str, Any]
    seconds: float | None
    notes: str = ""


@dataclass(frozen=True)
class Experiment:
    arguments: argparse.Namespace
    protocol: Protocol
    split_directory: Path
    temporary_directory: Path

    @cached_property
    def train(self) -> Interactions:
        return palate.read(self.split_directory / "train.csv")

    @cached_property
    def test(self) -> Interactions:
        return palate.read(self.split_directory / "test.csv")

    @cached_property
    def task(self) -> TopNTask:
        is_input_only = None
        if self.arguments.published:
            user_counts = self.train.user_counts
            last_offsets = np.cumsum(user_counts)[user_counts > 1] - 1
            is_input_only = np.zeros(len(self.train), bool)
            is_input_only[self.train.sequence_order[last_offsets]] = True
        user_indices = ranking_peers.find_test_users(self.train, self.test)
        return TopNTask(self.train, user_indices, self.protocol.n, self.protocol.repeats, is_input_only)

    @cached_property
    def validation_split(self) -> tuple[Interactions, Interactions]:
        return self.protocol.split_rows(self.train, self.arguments.test)

    @cached_property
    def fit_path(self) -> Path:
        """The file that Palate's models are fitted on."""
        if self.task.is_input_only is None:
            return self.split_directory / "train.csv"
        path = self.temporary_directory / "train.csv"
        self.train.to_frame().filter(~self.task.is_input_only).write_csv(path)
        return path

    def run_fit_command(self, data_path: Path, model_name: str | None) -> Path:
        model_path = self.temporary_directory / "model.palate"
        command = [*PALATE_COMMAND, "fit", data_path, "--out", model_path, "--quiet"]
        command += ["--effort", self.arguments.effort]
        if model_name is not None:
            command += ["--model", model_name]
        run_process(command)
        return model_path

    def warm_up_caches(self, model_name: str | None) -> None:
        """Fit on some whole histories, so that the timed fit compiles no kernels."""
        is_sampled = np.random.default_rng(0).random(len(self.train.users)) < (
            WARMUP_ROW_COUNT / len(self.train)
        )
        path = self.temporary_directory / "warmup.csv"
        self.train.select_rows(is_sampled[self.train.user_indices]).to_frame().write_csv(path)
        self.run_fit_command(path, model_name)

    def recommend_with_model(self, model: palate.Model, uses_inputs: bool) -> pl.DataFrame:
        """Without `uses_inputs`, the input-only events are only excluded from the lists."""
        task = self.task
        options: dict[str, Any] = {"n": task.n, "repeats": task.repeats}
        user_ids = self.train.users.decode(task.user_indices)
        history_by_user = {}
        if task.is_input_only is not None:
            inputs = self.train.to_frame().filter(task.is_input_only).select("user", "item")
            # An item that the model does not know is neither an input nor a candidate.
            inputs = inputs.filter(pl.col("item").is_in(model.ratings.items.external_ids.implode()))
            if uses_inputs:
                history_by_user = {user_id: [item_id] for user_id, item_id in inputs.rows()}
            else:
                options["seen"] = inputs
        if not history_by_user and len(user_ids) >= MIN_BATCH_USER_FRACTION * len(self.train.users):
            lists = model.recommend_all(**options).select("user", "rank", "item")
            return lists.filter(pl.col("user").is_in(user_ids.implode()))
        lists_by_user = [
            model.recommend(user_id, history=history_by_user.get(user_id), **options)["rank", "item"]
            for user_id in user_ids
        ]
        row_users = np.repeat(np.arange(len(user_ids)), [len(top_n) for top_n in lists_by_user])
        return pl.concat(lists_by_user).insert_column(0, user_ids.gather(row_users).alias("user"))

    def evaluate_indices(self, top_items: np.ndarray) -> dict[str, Any]:
        return self.task.evaluate_lists(self.task.decode_lists(top_items), self.test)


def measure_model(experiment: Experiment, system: str) -> Iterator[Result]:
    is_default_model = system == "palate"
    model_name = None if is_default_model else system
    if not experiment.arguments.no_warmup:
        experiment.warm_up_caches(model_name)
    model_path, seconds = time_call(experiment.run_fit_command, experiment.fit_path, model_name)
    model = palate.load(model_path)
    lists, list_seconds = time_call(experiment.recommend_with_model, model, uses_inputs=is_default_model)
    label = f"Palate, {experiment.arguments.effort} effort" if is_default_model else f"Palate's `{system}`"
    notes = f"lists in {list_seconds:.1f} s; a file of {model_path.stat().st_size / 1e6:.1f} MB"
    yield Result(system, label, experiment.task.evaluate_lists(lists, experiment.test), seconds, notes)


def measure_peer(experiment: Experiment, system: str) -> Iterator[Result]:
    arguments = experiment.arguments
    peer = PEERS[system]
    label = {"ease": "EASE", "item-knn": "implicit's item-kNN", "als": "implicit's ALS"}[system]
    item_count = len(experiment.train.items)
    if system == "ease" and item_count > arguments.ease_items:
        peer = peer._replace(recommend=partial(peer.recommend, max_item_count=arguments.ease_items))
        label += f", restricted to the top {arguments.ease_items:,} of {item_count:,} items"
    search, search_seconds = time_call(
        ranking_peers.tune_parameters,
        peer,
        *experiment.validation_split,
        experiment.task,
        arguments.search_seconds,
    )
    top_items, seconds = time_call(peer.recommend, experiment.task, **search.parameters)
    notes = ", ".join(f"{name}={value}" for name, value in search.parameters.items())
    notes += f"; best of {search.trial_count} trials in {search_seconds:.0f} s"
    if not search.has_converged:
        notes += ", stopped by the time limit"
    yield Result(system, label, experiment.evaluate_indices(top_items), seconds, notes)


def measure_popularity(experiment: Experiment, system: str) -> Iterator[Result]:
    for window, days in POPULARITY_WINDOWS.items():
        if days is None or experiment.train.timestamps is not None:
            top_items, seconds = time_call(ranking_peers.recommend_popular, experiment.task, days)
            yield Result(system, f"Popularity, {window}", experiment.evaluate_indices(top_items), seconds)


def measure_own_history(experiment: Experiment, system: str) -> Iterator[Result]:
    if experiment.protocol.repeats:
        top_items, seconds = time_call(ranking_peers.recommend_own_history, experiment.task)
        yield Result(system, "Own history", experiment.evaluate_indices(top_items), seconds)


def measure_list_file(experiment: Experiment, label: str, path: Path) -> Result:
    """A JSON file beside `path`, as runners/sasrec.py writes, gives the CPU seconds and the notes."""
    summary_path = path.with_suffix(".json")
    summary = json.loads(summary_path.read_text(encoding="utf-8")) if summary_path.exists() else {}
    notes = ", ".join(f"{name}={value}" for name, value in summary.items())
    metrics = experiment.task.evaluate_lists(path, experiment.test)
    return Result("file", label, metrics, summary.get("cpu_seconds"), notes)


MEASURES = (
    dict.fromkeys(("palate", "trending", "repeat"), measure_model)
    | dict.fromkeys(PEERS, measure_peer)
    | {"popularity": measure_popularity, "history": measure_own_history}
)


def run_experiment(experiment: Experiment) -> Iterator[Result]:
    for system in experiment.arguments.systems:
        yield from MEASURES[system](experiment, system)
    for label, path in experiment.arguments.lists:
        yield measure_list_file(experiment, label, path)


def format_results(
    results: list[Result], protocol: Protocol, reference_seconds: float | None
) -> Iterator[TableRow]:
    """The ratios are to the best popularity on the test rows, and to the user's own history."""
    baseline_ndcgs = {
        heading: max((result.metrics["ndcg"] for result in results if result.system == system), default=0)
        for heading, system in (("over best popularity", "popularity"), ("over own history", "history"))
    }
    recall_heading = f"{protocol.recall_metric.replace('_', ' ')}@{protocol.n}"
    for result in results:
        ndcg = result.metrics["ndcg"]
        row: TableRow = {
            "system": result.label,
            f"nDCG@{protocol.n}": f"{ndcg:.4f}",
            recall_heading: f"{result.metrics[protocol.recall_metric]:.4f}",
        }
        row |= {heading: f"{ndcg / baseline:.2f}" for heading, baseline in baseline_ndcgs.items() if baseline}
        row["seconds"] = "" if result.seconds is None else f"{result.seconds:.1f}"
        if reference_seconds:
            row["in Y"] = "" if result.seconds is None else f"{result.seconds / reference_seconds:.2f}"
        yield row | {"notes": result.notes}


def parse_list_file(text: str) -> tuple[str, Path]:
    label, _, path = text.partition("=")
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"expected NAME=FILE with an existing file, not {text!r}")
    return label, Path(path)


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("protocol", choices=PROTOCOLS)
    parser.add_argument("data", metavar="DATA", type=Path, nargs="+", help="files, directories or ZIPs")
    parser.add_argument("--published", action="store_true", help="next-item: fit on all but the last two")
    parser.add_argument(
        "--test",
        type=float,
        default=0.1,
        metavar="FRACTION",
        help="the test rows of a split by time, and the peers' validation rows (default: %(default)s)",
    )
    parser.add_argument("--columns", help="the column mapping of DATA, as for `palate fit`")
    add_subset_option(parser, "--systems", SYSTEMS)
    add_effort_option(parser)
    parser.add_argument("--no-warmup", action="store_true", help="the Numba cache is already filled")
    parser.add_argument(
        "--lists",
        type=parse_list_file,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="also score this file of user,rank,item",
    )
    parser.add_argument(
        "--search-seconds",
        type=float,
        default=15,
        metavar="SECONDS",
        help=f"start no trial of a peer after this, beyond the first {ranking_peers.MIN_TRIAL_COUNT} "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--ease-items",
        type=int,
        default=12_500,
        metavar="N",
        help="restrict dense EASE to the most frequent items (default: %(default)s)",
    )
    reference = parser.add_mutually_exclusive_group()
    reference.add_argument("--yardstick", type=float, metavar="SECONDS", help="Y, as measured earlier")
    reference.add_argument("--yardstick-data", metavar="DATA", help="MovieLens 10M, to measure Y on")
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path(__file__).parent / ".splits",
        metavar="DIR",
        help="where prepared splits are kept (default: benchmarks/.splits)",
    )
    arguments = parser.parse_args()
    if arguments.published and arguments.protocol != "next-item":
        parser.error("--published applies only to next-item")
    if arguments.lists and len(arguments.data) > 1:
        parser.error("--lists needs a single DATA")
    for path in arguments.data:
        if not path.exists():
            parser.error(f"{path} does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    warnings.simplefilter("once", palate.DataWarning)
    protocol = PROTOCOLS[arguments.protocol]
    reference_seconds = arguments.yardstick
    if arguments.yardstick_data:
        reference_split = palate.split(palate.read(arguments.yardstick_data), "capstone")
        reference_seconds = peers.time_reference_fit(*reference_split)
    for data in arguments.data:
        split_directory = prepare_split(protocol, data, arguments.test, arguments.columns, arguments.scratch)
        results = []
        with tempfile.TemporaryDirectory(prefix="palate-benchmark-") as directory:
            experiment = Experiment(arguments, protocol, split_directory, Path(directory))
            for result in run_experiment(experiment):
                print(f"{result.label}: nDCG {result.metrics['ndcg']:.4f}", file=sys.stderr)
                results.append(result)
        heading = f"{data.stem}, {arguments.protocol}{', published protocol' if arguments.published else ''}"
        heading += f": {len(experiment.train):,} training rows"
        if results:
            heading += f", {results[0].metrics['users']:,} test users"
        heading += f". {describe_machine()}."
        if reference_seconds:
            heading += f" Y is {reference_seconds:.1f} s."
        table = format_markdown_table(format_results(results, protocol, reference_seconds))
        print(f"{heading}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
