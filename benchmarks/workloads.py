"""The shapes of the simulated data sets, and each feature as a Python call, a command and a request.

Only the public API is used, so that a workload runs against any version of Palate that has its feature.
"""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from load_generator import build_get_request, build_post_request

import palate

SAMPLE_COUNT = 21
SAMPLES_FILE_NAME = "samples.json"
DEFAULT_MODEL = "model"


class Shape(NamedTuple):
    user_count: int
    item_count: int
    row_count: int
    is_event_log: bool = False
    has_hub_item: bool = False  # Half of the users rated one item.

    @property
    def row_noun(self) -> str:
        return "events" if self.is_event_log else "ratings"


SHAPES = {
    "1k": Shape(60, 100, 1_000),
    "100k": Shape(1_500, 4_000, 100_000),
    "1m": Shape(8_000, 6_000, 1_000_000),
    "10m": Shape(70_000, 11_000, 10_000_000),
    "100m": Shape(480_000, 18_000, 100_000_000),
    "wide": Shape(2_000_000, 1_000_000, 20_000_000),
    "hub": Shape(2_000_000, 20_000, 10_000_000, has_hub_item=True),
    "events-1k": Shape(80, 100, 1_000, is_event_log=True),
    "events-100k": Shape(5_000, 3_000, 100_000, is_event_log=True),
    "events-1m": Shape(40_000, 15_000, 1_000_000, is_event_log=True),
    "events-10m": Shape(200_000, 50_000, 10_000_000, is_event_log=True),
}


class Sample(NamedTuple):
    """The arguments of one query. Each repeat takes another sample, so no result can come from a cache."""

    users: list[Any]  # Two ids.
    items: list[Any]  # Five ids.
    candidates: list[Any]
    new_items: list[Any]
    export: list[dict[str, Any]]  # A cold-start user's titles and ratings.
    search_text: str
    condition: str
    pairs: list[dict[str, Any]]

    @property
    def user(self) -> Any:
        return self.users[0]

    @property
    def item(self) -> Any:
        return self.items[0]

    @property
    def cap(self) -> str:
        """At most two items with one value in the column of `condition`."""
        return re.sub(r"[<>].*", ":2", self.condition)


class Inputs:
    """The files that `workload_data.py` wrote to `directory`, each read on first use."""

    def __init__(self, directory: Path, effort: str) -> None:
        self.directory = directory
        self.effort = effort

    @cached_property
    def samples(self) -> list[Sample]:
        rows = json.loads((self.directory / SAMPLES_FILE_NAME).read_text(encoding="utf-8"))
        return [Sample(*row) for row in rows]

    @cached_property
    def pairs(self) -> list[dict[str, str]]:
        with (self.directory / "pairs.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    @cached_property
    def train(self) -> palate.Interactions:
        return palate.read(self.directory / "train.csv", items=self.directory / "items.csv")

    @cached_property
    def test(self) -> palate.Interactions:
        return palate.read(self.directory / "test.csv")


class Context(NamedTuple):
    inputs: Inputs
    sample: Sample
    model: Any = None  # In a Python call, the loaded model that the feature names.


@dataclass(frozen=True)
class Feature:
    label: str  # For the summary tables, in Markdown.
    call: Callable[[Context], object] | None = None
    build_command: Callable[[Context], list[str]] | None = None
    build_request: Callable[[Context], bytes] | None = None
    model_name: str | None = DEFAULT_MODEL  # The stem of the model file that it reads.
    preloaded_inputs: tuple[str, ...] = ()  # Attributes of `Inputs` that are read before `call` is timed.
    row_noun: str | None = None  # Set if only "ratings" or only "events" have the feature.
    is_query: bool = False
    is_optional: bool = False  # It takes long, so large data sets have it only on request.

    def supports(self, shape: Shape) -> bool:
        return self.row_noun in (None, shape.row_noun)


def define_job(
    label: str,
    command: str | None,
    call: Callable[[Context], object] | None,
    *preloaded_inputs: str,
    **fields: Any,
) -> Feature:
    """Return a feature that processes whole files. `command` may contain `{effort}`."""

    def build_command(context: Context) -> list[str]:
        return str(command).format(effort=context.inputs.effort).split()

    return Feature(
        label, call, build_command if command else None, None, preloaded_inputs=preloaded_inputs, **fields
    )


def define_query(
    label: str,
    method: str,
    build_keywords: Callable[[Context], dict[str, Any]],
    model_name: str = DEFAULT_MODEL,
    row_noun: str | None = None,
) -> Feature:
    """Return a feature whose method, command and route share a name and the same keywords."""

    def call(context: Context) -> object:
        return getattr(context.model, method)(**build_keywords(context))

    def build_command(context: Context) -> list[str]:
        arguments = format_arguments(build_keywords(context), context.inputs.directory)
        return [method, f"{model_name}.palate", *arguments]

    def build_request(context: Context) -> bytes:
        keywords = build_keywords(context)
        if method == "search":
            return build_get_request("/search", q=keywords["text"])
        if method in ("audience", "starters"):
            return build_get_request(f"/{method}", **keywords)
        return build_post_request(f"/{method}", keywords)

    has_command = method not in ("starters", "match")
    return Feature(
        label,
        call,
        build_command if has_command else None,
        build_request if model_name == DEFAULT_MODEL else None,
        model_name,
        row_noun=row_noun,
        is_query=True,
    )


def define_list_query(label: str, row_noun: str | None = None, **keywords: Any) -> Feature:
    """Return `recommend` for a known user, with constant `keywords`."""
    return define_query(label, "recommend", lambda c: {"user": c.sample.user} | keywords, row_noun=row_noun)


def define_baseline(model_name: str, row_noun: str) -> dict[str, Feature]:
    """Return the fit of a model other than the default, and a list from it."""
    path = f"{model_name}.palate"
    fit = define_job(
        f"`fit --model {model_name}`",
        f"fit {_DATA_ARGUMENTS} --model {model_name} --effort {{effort}} --out {path}",
        None,
        model_name=None,
        row_noun=row_noun,
        is_optional=True,
    )
    recommend = define_query(
        f"`recommend`, from `{model_name}`",
        "recommend",
        lambda c: {"user": c.sample.user},
        model_name,
        row_noun,
    )
    return {f"fit-{model_name}": fit, f"recommend-{model_name}": replace(recommend, is_optional=True)}


def format_arguments(keywords: dict[str, Any], directory: Path) -> list[str]:
    """Return `keywords` as a command's arguments. Tables are written to CSV files in `directory`."""
    arguments = []
    for name, value in keywords.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{option}" if value else f"--no-{option}")
            continue
        values = value if isinstance(value, list) else [value]
        if name in _FILE_KEYWORDS:
            values = [write_rows(values, directory / f"argument_{name}.csv")]
        prefix = "" if name in _POSITIONAL_KEYWORDS else f"--{option}="
        arguments.extend(f"{prefix}{element}" for element in values)
    return arguments


def write_rows(values: list[Any], path: Path) -> Path:
    """Write dicts as rows, and other values as the column `item`."""
    rows = [value if isinstance(value, dict) else {"item": value} for value in values]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


_FILE_KEYWORDS = ("candidates", "history", "only", "pairs", "ratings")
_POSITIONAL_KEYWORDS = ("candidates", "item", "pairs", "text")
_DATA_ARGUMENTS = "train.csv --items items.csv"

_JOBS = {
    "help": define_job("`--help`", "--help", None, model_name=None),
    "read": define_job(
        "`read`", None, lambda _: palate.read("train.csv", items="items.csv"), model_name=None
    ),
    "split": define_job(
        "`split`",
        f"split {_DATA_ARGUMENTS} --out out",
        lambda c: palate.split(c.inputs.train),
        "train",
        model_name=None,
    ),
    "explore": define_job(
        "`explore`",
        f"explore {_DATA_ARGUMENTS} --out out",
        lambda c: palate.explore(c.inputs.train, out="out"),
        "train",
        model_name=None,
    ),
    "fit": define_job(
        "`fit`",
        f"fit {_DATA_ARGUMENTS} --effort {{effort}} --out model.palate",
        lambda c: palate.fit(c.inputs.train, effort=c.inputs.effort, out="model.palate"),
        "train",
        model_name=None,
    ),
    "run": define_job(
        "`run`",
        f"run {_DATA_ARGUMENTS} --effort {{effort}} --out out",
        lambda c: palate.run(c.inputs.train, effort=c.inputs.effort, out="out"),
        "train",
        model_name=None,
        is_optional=True,
    ),
    "predict": define_job(
        "`predict`, a tenth as many pairs",
        "predict model.palate test.csv",
        lambda c: c.model.predict(c.inputs.test),
        "test",
        row_noun="ratings",
    ),
    "evaluate": define_job(
        "`evaluate`",
        "evaluate model.palate test.csv",
        lambda c: palate.evaluate(c.model, c.inputs.test),
        "test",
        row_noun="ratings",
    ),
    "ranking": define_job(
        "`evaluate --ranking`",
        "evaluate model.palate test.csv --ranking",
        lambda c: palate.evaluate(c.model, c.inputs.test, ranking=True),
        "test",
    ),
    "against": define_job(
        "`evaluate --against` a file",
        "evaluate model.palate test.csv --against predictions.csv",
        lambda c: palate.evaluate(c.model, c.inputs.test, against="predictions.csv"),
        "test",
        row_noun="ratings",
    ),
    "external-predictions": define_job(
        "`evaluate`, a file of predictions",
        "evaluate predictions.csv test.csv",
        lambda c: palate.evaluate("predictions.csv", c.inputs.test),
        "test",
        model_name=None,
        row_noun="ratings",
    ),
    "external-lists": define_job(
        "`evaluate`, a file of lists",
        "evaluate lists.csv test.csv --train model.palate",
        lambda c: palate.evaluate("lists.csv", c.inputs.test, train=c.model),
        "test",
    ),
    "all": define_job(
        "`recommend --all`",
        "recommend model.palate --all --out lists.parquet",
        lambda c: c.model.recommend_all(out="lists.parquet"),
    ),
    "all-controls": define_job(
        "`recommend --all`, with `--diversity`",
        "recommend model.palate --all --diversity 0.5 --out lists.parquet",
        lambda c: c.model.recommend_all(diversity=0.5, out="lists.parquet"),
        is_optional=True,
    ),
    "export": define_job("`export`", "export model.palate --out out", lambda c: c.model.export("out")),
    "save": define_job("`save`", None, lambda c: c.model.save("updated.palate")),
    "update": define_job(
        "`update`, with 1% more rows",
        "update model.palate batch.csv --out updated.palate",
        lambda c: c.model.update("batch.csv"),
    ),
    "add-items": define_job(
        "`update --items`",
        "update model.palate --items added_items.csv --out updated.palate",
        lambda c: c.model.update(items="added_items.csv"),
    ),
    "forget": define_job(
        "`update --forget`, 2 users",
        "update model.palate --forget forget.txt --out updated.palate",
        lambda c: c.model.update(forget="forget.txt"),
    ),
}

_QUERIES = {
    "load": Feature(
        "`load`, `info`",
        lambda _: palate.load("model.palate"),
        lambda _: ["info", "model.palate"],
        lambda _: build_get_request("/model"),
        is_query=True,
    ),
    "predict-one": define_query(
        "`predict`, one pair", "predict", lambda c: {"pairs": c.sample.pairs}, row_noun="ratings"
    ),
    "predict-batch": define_query(
        "`predict`, up to 10,000 pairs", "predict", lambda c: {"pairs": c.inputs.pairs}, row_noun="ratings"
    ),
    "recommend": define_list_query("`recommend`"),
    "why": define_list_query("`why`", why=True),
    "by-rating": define_list_query("`by=rating`", "ratings", by="rating"),
    "no-repeats": define_list_query("`repeats=False`", "events", repeats=False),
    "filters": define_list_query(
        "`genre`, `year`, `min_ratings`", "ratings", genre=["Comedy"], year="1980-", min_ratings=3
    ),
    "where": define_query(
        "`where`", "recommend", lambda c: {"user": c.sample.user, "where": c.sample.condition}
    ),
    "boost": define_query(
        "`boost`", "recommend", lambda c: {"user": c.sample.user, "boost": f"{c.sample.condition}:1.5"}
    ),
    "cap": define_query("`cap`", "recommend", lambda c: {"user": c.sample.user, "cap": c.sample.cap}),
    "diversity": define_list_query("`diversity`", diversity=0.5),
    "novelty": define_list_query("`novelty`", novelty=0.5),
    "new-items": define_query(
        "`only` the new items", "recommend", lambda c: {"user": c.sample.user, "only": c.sample.new_items}
    ),
    "trending": define_query("`trending`", "recommend", lambda _: {"trending": True}),
    "session": define_query("A session of 5 items", "recommend", lambda c: {"history": c.sample.items}),
    "user-session": define_query(
        "A user and a session", "recommend", lambda c: {"user": c.sample.user, "history": c.sample.items}
    ),
    "cold-start": define_query(
        "A cold-start user, up to 200 titles", "recommend", lambda c: {"ratings": c.sample.export}
    ),
    "group": define_query("A group of 2", "recommend", lambda c: {"user": c.sample.users}),
    "rerank": define_query(
        "`rerank`, up to 1,000 items",
        "rerank",
        lambda c: {"candidates": c.sample.candidates, "user": c.sample.user},
    ),
    "similar": define_query("`similar`", "similar", lambda c: {"item": c.sample.item}),
    "basket": define_query(
        "Bought with 3 items", "similar", lambda c: {"item": c.sample.items[:3], "by": "basket"}
    ),
    "audience": define_query("`audience`", "audience", lambda c: {"item": c.sample.item}),
    "explain": define_query("`explain`", "explain", lambda c: {"item": c.sample.item, "user": c.sample.user}),
    "search": define_query("`search`", "search", lambda c: {"text": c.sample.search_text}),
    "match": define_query("`match`, up to 200 titles", "match", lambda c: {"ratings": c.sample.export}),
    "starters": define_query("`starters`", "starters", lambda _: {}),
    "metrics": Feature("`/metrics`", build_request=lambda _: build_get_request("/metrics"), is_query=True),
}

FEATURES = (
    _JOBS
    | _QUERIES
    | define_baseline("regularised", "ratings")
    | define_baseline("mf", "ratings")
    | define_baseline("trending", "events")
    | define_baseline("repeat", "events")
    | define_baseline("item-knn", "events")
    | define_baseline("ease", "events")
)
