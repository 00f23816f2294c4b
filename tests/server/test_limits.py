"""Timeouts, resource limits and recovery, on servers that these tests start on loopback."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import psutil
import pytest
from fastapi.testclient import TestClient
from server_fixtures import LETTERBOXD_EXPORT, get_model_with_titles, start_server, wait_until

import palate
from palate.server import body_limits, model_calls, model_reloader, runner
from palate.server.app import create_app
from palate.utils.options import format_option
from palate.utils.progress import warn

BASE_URL = "http://127.0.0.1"
LIMITED_SERVER_SCRIPT = """
import resource, sys
import palate
from palate.server import connections

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
connections.HEADER_TIMEOUT_SECONDS = 2
palate.serve(sys.argv[1], port=0)
"""
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX limits and signals")


@pytest.fixture
def model_path(tmp_path):
    get_model_with_titles().save(tmp_path / "model.palate")
    return tmp_path / "model.palate"


@contextmanager
def start_limited_server(model_path):
    """Yield the address of a server with 128 file descriptors and a header timeout of 2 seconds."""
    with subprocess.Popen([sys.executable, "-c", LIMITED_SERVER_SCRIPT, model_path]) as process:
        try:
            get_sockets = psutil.Process(process.pid).net_connections
            yield wait_until(lambda: [entry.laddr for entry in get_sockets() if entry.status == "LISTEN"])[0]
        finally:
            process.kill()


def read_until_closed(connection):
    response = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            response += chunk
    return response


def make_async_client():
    return httpx2.AsyncClient(
        transport=httpx2.ASGITransport(create_app(get_model_with_titles())), base_url=BASE_URL
    )


@posix_only
def test_idle_connections_are_evicted_and_time_out(model_path):
    with start_limited_server(model_path) as address, ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(150)]
        connections[-1].sendall(b"GET /health HTTP/1.1\r\nHost: loc")
        assert httpx2.get(f"{BASE_URL}:{address.port}/health", trust_env=False).status_code == 200
        assert {read_until_closed(connection) for connection in connections} == {b""}

        connection = stack.enter_context(socket.create_connection(address, timeout=30))
        with suppress(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"x" * 600_000)
        assert b"headers exceed" in read_until_closed(connection)


def test_stalled_body_times_out_and_releases_the_buffer(monkeypatch):
    monkeypatch.setattr(body_limits, "BODY_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(body_limits, "MAX_BUFFERED_BYTES", 150_000)
    large_body = b'{"user": 3}'.ljust(100_000)

    async def send_requests():
        is_buffered = asyncio.Event()

        async def stream_stalled_body():
            yield large_body
            is_buffered.set()
            await asyncio.sleep(60)

        async with make_async_client() as client:

            async def post_for_status(content):
                headers = {"content-type": "application/json"}
                return (await client.post("/recommend", content=content, headers=headers)).status_code

            stalled_request = asyncio.create_task(post_for_status(stream_stalled_body()))
            await is_buffered.wait()
            assert await post_for_status(large_body) == 503
            assert await post_for_status(large_body.strip()) == 200
            assert await stalled_request == 408
            assert await post_for_status(large_body) == 200

    asyncio.run(send_requests())


def test_imports_run_one_at_a_time(monkeypatch):
    events = []

    def record_import(model, upload):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return {}

    async def send_requests():
        async with make_async_client() as client:
            await asyncio.gather(*(client.post("/import", content=LETTERBOXD_EXPORT) for _ in range(3)))

    monkeypatch.setattr(model_calls, "import_export_file", record_import)
    asyncio.run(send_requests())
    assert events == ["start", "end"] * 3


@pytest.mark.filterwarnings("error::palate.DataWarning")
@pytest.mark.parametrize("item_count", [5, 500], ids=["event loop", "worker thread"])
def test_notes_and_errors_name_json_fields(monkeypatch, item_count):
    def fake_recommend(model, worst=False, **options):
        if worst:
            raise palate.InvalidParameterError("worst", f"Give {format_option('scale', (1, 10))}.")
        warn(f"Lower {format_option('min_ratings')}.")
        return []

    client = TestClient(create_app(get_model_with_titles()), base_url=BASE_URL)
    monkeypatch.setattr(palate.Model, "recommend", fake_recommend)
    url = f"/recommend?user=3&n={item_count}"
    assert client.get(url).json()["notes"] == ["Lower `min_ratings`."]
    assert client.get(f"{url}&worst=true").json()["detail"] == 'worst: Give "scale": [1, 10].'


def test_failed_reload_is_retried(model_path, monkeypatch):
    errors = [MemoryError()]

    def load_after_one_failure(path):
        if errors:
            raise errors.pop()
        return palate.load(path)

    with TestClient(create_app(model_path), base_url=BASE_URL) as client:
        monkeypatch.setattr(model_reloader, "load", load_after_one_failure)
        palate.fit(get_model_with_titles().ratings, "item", out=model_path)
        wait_until(lambda: client.get("/model").json()["model"] == "item")
    assert not errors


@posix_only
def test_workers_release_the_port_when_the_supervisor_is_killed(model_path):
    with start_server(model_path, "--workers", "2") as server:
        assert httpx2.get(f"{server.url}/health", trust_env=False, timeout=60).status_code == 200
        workers = psutil.Process(server.process.pid).children()
        server.process.kill()

        def is_port_free():
            with suppress(OSError), socket.create_server(("127.0.0.1", httpx2.URL(server.url).port)):
                return True

        try:
            assert wait_until(is_port_free)
        finally:
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets two sockets bind one address")
@pytest.mark.parametrize("worker_count", [1, 2])
def test_server_exits_if_its_port_is_taken_during_startup(cli, model_path, monkeypatch, worker_count):
    with socket.socket() as other_server:
        other_server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        other_server.bind(("127.0.0.1", 0))

        def take_port_and_load(path):
            other_server.listen()
            return palate.load(path)

        monkeypatch.setattr(model_reloader, "load", take_port_and_load)
        monkeypatch.setattr(runner, "load", take_port_and_load)
        result = cli("serve", model_path, "--port", other_server.getsockname()[1], "--workers", worker_count)
    assert result.status == 2
    assert "Address already in use" in result.err
