"""The server as a process: startup, model reloading and shutdown."""

import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from subprocess import TimeoutExpired

import httpx2
import psutil
import pytest
from server_fixtures import get_model_with_titles, start_server, wait_until

import palate

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")


@pytest.fixture
def model_path(tmp_path):
    get_model_with_titles().save(tmp_path / "m.palate")
    return tmp_path / "m.palate"


def make_client(server, **options):
    return httpx2.Client(base_url=server.url, trust_env=False, timeout=60, **options)


def test_server_reloads_valid_model_and_ignores_corrupt_file(model_path):
    stop_event = threading.Event()

    def send_requests():
        statuses = []
        with make_client(server) as client:
            while not stop_event.wait(0.002):
                statuses.append(client.get("/recommend?user=3").status_code)
        return statuses

    with start_server(model_path) as server, make_client(server) as client, ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_requests)
        try:
            model_path.write_bytes(model_path.read_bytes()[:-100])
            wait_until(lambda: "Still serving the old model" in server.log_path.read_text())
            assert client.get("/model").json()["model"] == "bayes"
            model_path.unlink()
            palate.fit(get_model_with_titles().ratings, "item", out=model_path)
            wait_until(lambda: client.get("/model").json()["model"] == "item")
        finally:
            stop_event.set()
        assert set(future.result()) == {200}


def test_server_listens_on_loopback_and_logs_no_request_data(model_path):
    token = "a-long-secret"
    with start_server(model_path, env=os.environ | {"PALATE_TOKEN": token}) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}
        with make_client(server, headers={"authorization": f"Bearer {token}"}) as client:
            ratings = [{"title": "Señor Winter", "rating": 4.5}, {"title": "Private", "rating": 1}]
            assert client.post("/recommend", json={"ratings": ratings}).json()["notes"]
            assert client.get("/recommend?user=private").json()["notes"]
            assert client.get("/similar?item=private").status_code == 404
            assert client.get("/model", headers={"authorization": "Bearer private"}).status_code == 401
    assert server.log_path.read_text().splitlines() == [f"Serving at {server.url} (Ctrl-C stops it)"]


def test_openapi_schema_documents_response_to_overlong_url(model_path):
    with start_server(model_path) as server, make_client(server) as client:
        documented_responses = client.get("/openapi.json").json()["paths"]["/recommend"]["get"]["responses"]
        with closing(HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)) as connection:
            connection.request("GET", "/recommend?user=3" + "&exclude=1" * 7000)  # too long for httpx2
            response = connection.getresponse()
    assert response.status == 400
    assert {response.headers.get_content_type(), "application/json"} == documented_responses["400"][
        "content"
    ].keys()


@posix_only
@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_waits_for_request_in_flight(model_path, workers):
    body = json.dumps({"user": 3}).encode()
    headers = "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with start_server(model_path, "--workers", workers) as server:
        address = "127.0.0.1", httpx2.URL(server.url).port

        def try_connect():
            with suppress(ConnectionError):
                return socket.create_connection(address, timeout=60)

        with wait_until(try_connect) as connection, connection.makefile("rb") as response:
            connection.sendall(
                f"{headers}Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            )
            assert response.readline().startswith(b"HTTP/1.1 100")
            children = psutil.Process(server.process.pid).children()
            server.process.terminate()
            with pytest.raises(TimeoutExpired):
                server.process.wait(1)
            connection.sendall(body)
            assert len(json.loads(response.read().rpartition(b"\r\n\r\n")[2])["items"]) == 10
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(map(_is_alive, children)))


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_serve_exits_with_2_and_names_the_startup_error(cli, model_path, monkeypatch):
    monkeypatch.delenv("PALATE_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        for arguments, expected_message in [
            ([model_path, "--allow-host", "films.test"], "PALATE_TOKEN"),
            ([model_path, "--port", occupied_socket.getsockname()[1]], "Choose another --port"),
            (["absent.palate", "--port", 0], "absent.palate"),
            (["absent.palate", "--port", 0, "--workers", 2], "absent.palate"),
        ]:
            result = cli("serve", *arguments)
            assert result.status == 2 and expected_message in result.err
