"""Load-test a server over loopback, with the load generator on the same machine.

    python benchmarks/serving.py films.palate                 all runs
    python benchmarks/serving.py films.palate top-n --workers 2

top-n: top-10 lists for users drawn at random, between two runs of the empty route /health.
cold-start: a list for a cold-start user who sends 200 ratings.
slots: the latency of each route and list control, on one connection.
mixed: every kind of request, with the model's file replaced midway.

cold-start and mixed need a model of ratings.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile
from pathlib import Path

import numpy as np
from harness import TableRow, create_parser, describe_machine, format_markdown_table
from load_generator import LoadResult, Server, build_get_request, build_post_request, run_server

import palate
from palate import Interactions

COLD_START_RATING_COUNT = 200
MEMORY_SAMPLE_COUNT = 10
CANDIDATE_COUNT = 1000


class RequestGenerator:
    """Samples users uniformly, and items in proportion to their popularity."""

    def __init__(self, ratings: Interactions) -> None:
        self._rng = np.random.default_rng(0)
        self._frame = ratings.to_frame()
        self._user_ids = self._frame["user"].unique(maintain_order=True).to_list()
        self._item_ids = ratings.items.external_ids
        self._condition = _choose_condition(ratings)
        if ratings.catalogue is not None and "title" in ratings.catalogue:
            self._titles = ratings.catalogue["title"].drop_nulls().to_list()
        else:
            self._titles = self._frame["item"].unique(maintain_order=True).cast(str).to_list()

    def build_top_n_request(self) -> bytes:
        return build_get_request("/recommend", user=self._sample_user())

    def build_cold_start_request(self) -> bytes:
        row_indices = self._rng.integers(len(self._frame), size=20 * COLD_START_RATING_COUNT)
        ratings = self._frame[row_indices].select("item", "rating").unique("item", maintain_order=True)
        return build_post_request("/recommend", {"ratings": ratings.head(COLD_START_RATING_COUNT).to_dicts()})

    def build_mixed_request(self) -> bytes:
        mixture: list[tuple[float, Callable[[], bytes]]] = [
            (0.60, self.build_top_n_request),
            (0.20, lambda: build_get_request("/predict", **self._sample_pair())),
            (
                0.05,
                lambda: build_post_request("/predict", {"pairs": [self._sample_pair() for _ in range(50)]}),
            ),
            (0.05, lambda: build_get_request("/similar", item=self._sample_item())),
            (0.04, self.build_cold_start_request),
            (0.02, lambda: build_get_request("/explain", **self._sample_pair())),
            (0.02, lambda: build_get_request("/recommend", user=self._sample_user(), why=True, details=True)),
            (0.02, lambda: build_get_request("/search", q=self._sample_title()[:8])),
        ]
        probabilities, builders = zip(*mixture, strict=True)
        return builders[self._rng.choice(len(builders), p=probabilities)]()

    def list_slot_builders(self) -> dict[str, Callable[[], bytes]]:
        def build_list_request(**fields: object) -> bytes:
            return build_post_request("/recommend", {"user": self._sample_user(), **fields})

        return {
            "Top 10": build_list_request,
            "A session of 5": lambda: build_list_request(user=None, history=self._sample_items(5)),
            "A user and a session of 5": lambda: build_list_request(history=self._sample_items(5)),
            "Trending": lambda: build_list_request(user=None, trending=True),
            "A group of 2": lambda: build_list_request(user=[self._sample_user(), self._sample_user()]),
            "`where`": lambda: build_list_request(where=self._condition),
            "`boost`": lambda: build_list_request(boost=f"{self._condition}:1.5"),
            "`diversity` 0.5": lambda: build_list_request(diversity=0.5),
            "`novelty` 0.5": lambda: build_list_request(novelty=0.5),
            "Similar to 3 items": lambda: build_post_request("/similar", {"item": self._sample_items(3)}),
            "Bought with 3 items": lambda: build_post_request(
                "/similar", {"item": self._sample_items(3), "by": "basket"}
            ),
            f"Re-ranking {CANDIDATE_COUNT:,} candidates": self._build_rerank_request,
            "An audience": lambda: build_get_request("/audience", item=self._sample_item()),
            "`/metrics`": lambda: build_get_request("/metrics"),
        }

    def _build_rerank_request(self) -> bytes:
        rows = self._rng.permutation(len(self._item_ids))[:CANDIDATE_COUNT]
        candidates = self._item_ids.gather(rows).to_list()
        return build_post_request("/rerank", {"user": self._sample_user(), "candidates": candidates})

    def _sample_items(self, count: int) -> list[object]:
        return [self._sample_item() for _ in range(count)]

    def _sample_user(self) -> object:
        return self._user_ids[self._rng.integers(len(self._user_ids))]

    def _sample_item(self) -> object:
        return self._frame["item"][int(self._rng.integers(len(self._frame)))]

    def _sample_title(self) -> str:
        return self._titles[self._rng.integers(len(self._titles))]

    def _sample_pair(self) -> dict[str, object]:
        return {"user": self._sample_user(), "item": self._sample_item()}


def _choose_condition(data: Interactions) -> str:
    """Return a comparison that half of the items pass, or all but one if there is no numeric column."""
    for column in [] if data.catalogue is None else data.catalogue.get_columns():
        if column.dtype.is_numeric() and column.count():
            return f"{column.name}<={column.median()!s}"
    return f"item!={data.items.external_ids[0]}"


@dataclass
class LoadTest:
    server: Server
    served_path: Path
    generator: RequestGenerator
    arguments: argparse.Namespace
    rows: list[TableRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run_top_n(self) -> None:
        requests = [self.generator.build_top_n_request() for _ in range(50_000)]
        health_requests = [build_get_request("/health")]
        connection_count = self.arguments.connections
        health_result = self._send_for_duration(health_requests, 0.2, connection_count)
        result = self._send_for_duration(requests, 1, connection_count)
        health_result += self._send_for_duration(health_requests, 0.2, connection_count)
        self._add_row("Empty route", health_result, connection_count)
        self._add_row("Top-10 lists", result, connection_count)
        ratio = result.requests_per_second / health_result.requests_per_second
        self.notes.append(f"Top-10 throughput is {ratio:.2f} of the empty route's.")

    def run_cold_start(self) -> None:
        requests = [self.generator.build_cold_start_request() for _ in range(500)]
        for connection_count in (1, self.arguments.connections):
            result = self._send_for_duration(requests, 0.5, connection_count)
            self._add_row(
                f"A cold-start user with {COLD_START_RATING_COUNT} ratings", result, connection_count
            )

    def run_slots(self) -> None:
        for name, build_request in self.generator.list_slot_builders().items():
            self.server.send_requests([build_request()], 1)  # Builds any lazy index.
            result = self._send_for_duration([build_request() for _ in range(200)], 0.2, 1)
            self._add_row(name, result, 1)

    def run_mixed(self) -> None:
        request_count = self.arguments.requests
        requests = cycle([self.generator.build_mixed_request() for _ in range(min(request_count, 20_000))])
        result = LoadResult()
        memory_samples = []
        for stage in range(MEMORY_SAMPLE_COUNT):
            if stage == MEMORY_SAMPLE_COUNT // 2:
                temporary_path = self.served_path.with_suffix(".new")
                shutil.copy(self.arguments.model, temporary_path)
                temporary_path.replace(self.served_path)
            stage_requests = islice(requests, request_count // MEMORY_SAMPLE_COUNT)
            result += self.server.send_requests(stage_requests, self.arguments.connections)
            memory_samples.append(f"{self.server.get_resident_bytes() / 1e6:,.0f}")
        reload_count = self.server.log_path.read_text().count("Now serving the new")
        self._add_row("Mixed, model replaced midway", result, self.arguments.connections)
        self.notes.append(f"MB after each tenth of the mixed run: {', '.join(memory_samples)}.")
        self.notes.append(f"Models reloaded: {reload_count}.")

    def _send_for_duration(self, requests: list[bytes], fraction: float, connection_count: int) -> LoadResult:
        """Send `requests` in a cycle, for `fraction` of --seconds."""
        deadline = time.perf_counter() + fraction * self.arguments.seconds
        pending_requests = takewhile(lambda _: time.perf_counter() < deadline, cycle(requests))
        return self.server.send_requests(pending_requests, connection_count)

    def _add_row(self, name: str, result: LoadResult, connection_count: int) -> None:
        self.rows.append(
            {
                "Run": name,
                "Connections": connection_count,
                "Requests": f"{len(result.latencies):,}",
                "Errors": result.error_count,
                "Requests/s": f"{result.requests_per_second:,.0f}",
                "p50 ms": f"{1000 * result.get_latency_quantile(0.5):.1f}",
                "p99 ms": f"{1000 * result.get_latency_quantile(0.99):.1f}",
            }
        )


RUNS = {
    "top-n": LoadTest.run_top_n,
    "cold-start": LoadTest.run_cold_start,
    "slots": LoadTest.run_slots,
    "mixed": LoadTest.run_mixed,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model file; a copy is served")
    parser.add_argument("runs", metavar="RUN", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        help="the duration of top-n and of cold-start; each row of slots takes a fifth",
    )
    parser.add_argument("--requests", type=int, default=100_000, help="the request count of mixed")
    arguments = parser.parse_intermixed_args()
    if unknown_runs := set(arguments.runs) - set(RUNS):
        parser.error(f"unknown run: {unknown_runs.pop()}")

    model = palate.load(arguments.model)
    generator = RequestGenerator(model.ratings)
    with tempfile.TemporaryDirectory() as directory:
        served_path = Path(shutil.copy(arguments.model, directory))
        with run_server(served_path, arguments.workers) as server:
            time.sleep(2 * (arguments.workers - 1))  # The port opens with the first worker.
            load_test = LoadTest(server, served_path, generator, arguments)
            for name in arguments.runs:
                RUNS[name](load_test)
    print(f"{model!r}. {describe_machine()}. Workers: {arguments.workers}.\n")
    print(format_markdown_table(load_test.rows), end="\n\n")
    print("\n".join(load_test.notes))


if __name__ == "__main__":
    main()
