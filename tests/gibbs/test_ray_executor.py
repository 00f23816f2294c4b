"""Real fits on Ray."""

import ipaddress
import os
import socket
import sys
from contextlib import contextmanager

import psutil
import pytest

import palate
from palate.gibbs import checkpoint
from palate.utils.progress import Reporter, use_reporter
from palate.utils.ray_connection import restrict_to_loopback
from palate.utils.ray_map import map_on_cluster
from palate.utils.ray_workers import ClusterError

OPTIONS = {"sweeps": 30, "lists": False, "threads": 2}
requires_ray = pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for this Python")


class WorkerKillingReporter(Reporter):
    """At sweep 12, records Ray's processes and socket addresses, and kills one actor."""

    def __init__(self):
        self.initial_processes = set(psutil.Process().children(recursive=True))
        self.sweeps = 0

    @contextmanager
    def track_progress(self, label, total, unit):
        yield self.advance

    def advance(self, steps):
        self.sweeps += steps
        if steps == 1 and self.sweeps == 12:
            self.ray_processes = set(psutil.Process().children(recursive=True)) - self.initial_processes
            connections = [
                connection
                for process in (*self.ray_processes, psutil.Process())
                for connection in process.net_connections("tcp")
            ]
            self.addresses = {
                endpoint.ip
                for connection in connections
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            }
            self.workers = [
                process for process in self.ray_processes if "ray::Shard" in " ".join(process.cmdline())
            ]
            self.proxy = os.environ.get("http_proxy")
            self.workers[0].kill()


@requires_ray
def test_local_cluster_uses_loopback_survives_killed_actor_and_matches_threads(tmp_path):
    ratings = palate.simulate(1500, 300, 150_000)
    with use_reporter(reporter := WorkerKillingReporter()):
        palate.fit(ratings, cluster="local", out=tmp_path / "ray", **OPTIONS)
    palate.fit(ratings, out=tmp_path / "threads", **OPTIONS)
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "threads").read_bytes()
    assert len(reporter.workers) == 2
    assert reporter.proxy == os.environ.get("http_proxy")
    assert reporter.addresses and all(
        ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in reporter.addresses
    )
    surviving_processes = psutil.wait_procs(reporter.ray_processes, timeout=10)[1]
    assert [
        process.cmdline() for process in surviving_processes if process.status() != psutil.STATUS_ZOMBIE
    ] == []


class NodeStoppingReporter(Reporter):
    """Stops one node after each of the sweeps `stop_sweeps`, counted over all attempts."""

    def __init__(self, cluster, stop_sweeps):
        self.cluster = cluster
        self.stop_sweeps = stop_sweeps
        self.sweep_count = 0
        self.messages = []

    def log_info(self, message):
        self.messages.append(message)

    @contextmanager
    def track_progress(self, label, total, unit):
        yield self.advance

    def advance(self, steps):
        self.sweep_count += steps == 1
        if steps == 1 and self.sweep_count in self.stop_sweeps:
            self.cluster.remove_node(next(iter(self.cluster.worker_nodes)), allow_graceful=False)


@pytest.fixture
def two_node_cluster():
    """A head node without CPUs and two nodes of one CPU, on loopback."""
    import ray
    from ray.cluster_utils import Cluster

    with restrict_to_loopback(ray):
        cluster = Cluster(enable_token_auth=False)
        try:
            health_checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
            cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=health_checks)
            for _ in range(2):
                cluster.add_node(num_cpus=1)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@requires_ray
def test_fit_continues_without_a_node_and_leaves_checkpoint_without_any(
    two_node_cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_OVERHEAD_FRACTION", 1e9)
    ratings = palate.simulate(1500, 300, 150_000)
    with (
        use_reporter(reporter := NodeStoppingReporter(two_node_cluster, {11, 20})),
        pytest.raises(ClusterError, match=r"no free CPU.*continues from .*ray\.checkpoint"),
    ):
        palate.fit(ratings, cluster="auto", out=tmp_path / "ray", **OPTIONS)
    assert {"Ray workers: 2.", "Ray workers: 1.", "Resuming after sweep 11."} <= set(reporter.messages)
    palate.fit(ratings, out=tmp_path / "ray", resume=True, **OPTIONS)
    palate.fit(ratings, out=tmp_path / "threads", **OPTIONS)
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "threads").read_bytes()


@requires_ray
def test_map_on_cluster_keeps_order_and_repeats_tasks_of_killed_worker(tmp_path):
    marker_path = tmp_path / "killed"

    def create_function(thread_count):
        def square(value):
            if value == 5 and not marker_path.exists():
                marker_path.touch()
                os._exit(1)
            return value * value

        return square

    assert list(map_on_cluster(create_function, range(9), "local", 2)) == [
        value * value for value in range(9)
    ]
    assert marker_path.exists()


def test_fit_raises_for_unreachable_or_malformed_cluster_address(train_test_split):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
        with pytest.raises(palate.PalateError, match=f"Cannot reach a Ray cluster at {address}"):
            palate.fit(train_test_split[0], cluster=address, **OPTIONS)
        server_socket.listen()  # The port now accepts connections, but never responds.
        with pytest.raises(palate.PalateError, match="Cannot reach a Ray cluster"):
            palate.fit(train_test_split[0], cluster=address, **OPTIONS)
    with pytest.raises(palate.PalateError, match="takes local, auto or HOST:PORT"):
        palate.fit(train_test_split[0], cluster="locl", **OPTIONS)
