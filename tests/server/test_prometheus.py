"""`GET /metrics`."""

import os
import time

import httpx2
import psutil
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from server_fixtures import get_model_with_titles, start_server, wait_until

from palate.server.app import create_app

BASE_URL = "http://127.0.0.1"


@pytest.fixture
def model_path(tmp_path):
    get_model_with_titles().save(tmp_path / "m.palate")
    return tmp_path / "m.palate"


def read_metric(client, name, **labels):
    """Return the sum of the samples of `name` that have these `labels`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())


def test_metrics_count_requests_and_fallbacks_without_request_data():
    client = TestClient(create_app(get_model_with_titles()), base_url=BASE_URL)
    for query in "user=3", "user=private", "history=private", "trending=true", "user=3&n=0":
        client.get(f"/recommend?{query}")
    client.get("/private")
    client.request("PRIVATE", "/recommend")
    labels = {"method": "GET", "route": "/recommend"}
    assert read_metric(client, "palate_requests_total", **labels, status="200") == 4
    assert read_metric(client, "palate_requests_total", **labels, status="422") == 1
    assert read_metric(client, "palate_requests_total", route="other", status="404") == 1
    assert read_metric(client, "palate_request_duration_seconds_count", **labels) == 5
    assert read_metric(client, "palate_fallbacks_total") == 2
    assert "private" not in client.get("/metrics").text.lower()


def test_metrics_count_reloads_and_give_model_age(model_path):
    day_seconds = 86_400
    os.utime(model_path, (0, time.time() - day_seconds))
    content = model_path.read_bytes()
    with TestClient(create_app(model_path), base_url=BASE_URL) as client:
        model_path.write_bytes(content[:-100])
        wait_until(lambda: read_metric(client, "palate_model_reloads_total", result="failure"))
        assert read_metric(client, "palate_model_age_seconds") >= day_seconds
        model_path.write_bytes(content)
        wait_until(lambda: read_metric(client, "palate_model_reloads_total", result="success"))
        assert read_metric(client, "palate_model_age_seconds") < day_seconds
        assert read_metric(client, "palate_newest_event_age_seconds") > 0


@pytest.mark.skipif(os.name == "nt", reason="A terminated server cannot remove its directory on Windows")
def test_metrics_sum_over_workers_and_leave_no_files(model_path, tmp_path):
    with (
        start_server(model_path, "--workers", "2", env=os.environ | {"TMPDIR": str(tmp_path)}) as server,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        request_count = 0
        worker_ids = set()

        def reach_both_workers():
            nonlocal request_count
            with httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as connection:
                connection.get("/recommend?user=nobody")
                request_count += 1
                for worker in psutil.Process(server.process.pid).children():
                    if any(entry.status == "ESTABLISHED" for entry in worker.net_connections()):
                        worker_ids.add(worker.pid)
            return len(worker_ids) == 2

        wait_until(reach_both_workers)
        assert read_metric(client, "palate_requests_total", route="/recommend") == request_count
        assert read_metric(client, "palate_fallbacks_total") == request_count
    assert list(tmp_path.glob("palate-metrics-*")) == []
