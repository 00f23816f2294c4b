"""Start `palate serve` on loopback, and send it requests over keep-alive connections."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

import psutil
from harness import PALATE_COMMAND

_HOST = "127.0.0.1"
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: (\d+)")


def build_get_request(path: str, **query: object) -> bytes:
    return f"GET {path}?{urlencode(query)} HTTP/1.1\r\nHost: {_HOST}\r\n\r\n".encode()


def build_post_request(path: str, content: object) -> bytes:
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    headers = f"POST {path} HTTP/1.1\r\nHost: {_HOST}\r\nContent-Type: application/json\r\n"
    return f"{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class LoadResult:
    latencies: list[float] = field(default_factory=list)
    status_counts: Counter[int] = field(default_factory=Counter)
    seconds: float = 0

    def __add__(self, other: LoadResult) -> LoadResult:
        return LoadResult(
            self.latencies + other.latencies,
            self.status_counts + other.status_counts,
            self.seconds + other.seconds,
        )

    @property
    def requests_per_second(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def error_count(self) -> int:
        return len(self.latencies) - self.status_counts[200]

    def get_latency_quantile(self, quantile: float) -> float:
        return sorted(self.latencies)[int(quantile * (len(self.latencies) - 1))]


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int
    log_path: Path

    def send_requests(self, requests: Iterable[bytes], connection_count: int = 1) -> LoadResult:
        """Each connection sends its next request as soon as it has the previous response."""
        result = LoadResult()
        pending_requests = iter(requests)

        async def run_connection() -> None:
            reader, writer = await asyncio.open_connection(_HOST, self.port)
            for request in pending_requests:
                start_time = time.perf_counter()
                writer.write(request)
                headers = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(_CONTENT_LENGTH_PATTERN.findall(headers)[0]))
                result.latencies.append(time.perf_counter() - start_time)
                result.status_counts[int(headers[9:12])] += 1
            writer.close()

        async def run_connections() -> None:
            start_time = time.perf_counter()
            await asyncio.gather(*(run_connection() for _ in range(connection_count)))
            result.seconds = time.perf_counter() - start_time

        asyncio.run(run_connections())
        return result

    def get_cpu_seconds(self) -> float:
        """Return the main process's user and system time, at the resolution of the clock tick."""
        cpu_times = self.process.cpu_times()
        return cpu_times.user + cpu_times.system

    def get_resident_bytes(self) -> int:
        """Return the sum over the main process and its workers."""
        return sum(process.memory_info().rss for process in [self.process, *self.process.children()])


@contextmanager
def run_server(
    model_path: Path, worker_count: int = 1, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [*PALATE_COMMAND, "serve", str(model_path), f"--port={port}", f"--workers={worker_count}"]
    with (
        tempfile.TemporaryDirectory() as directory,
        (log_path := Path(directory, "log")).open("wb") as stderr,
        subprocess.Popen(command, stderr=stderr, env=environment) as process,
    ):
        server = Server(psutil.Process(process.pid), port, log_path)
        try:
            while not _is_healthy(server):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{log_path.read_text()}")
                time.sleep(0.01)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with suppress(ConnectionError):
        return not server.send_requests([build_get_request("/health")]).error_count
    return False
