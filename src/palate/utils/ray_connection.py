"""Connect to a Ray cluster, or start a private one on this machine."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from palate.exceptions import InvalidParameterError
from palate.utils.options import format_option

_TIMEOUT_SECONDS = 3
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # Ray's head node serves gRPC.
_HTTP2_SETTINGS_FRAME_TYPE = b"\x04"
_LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds Ray to loopback, on every platform.
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray 2.61 queries cloud metadata services even then, and has no option against it. An invalid proxy
    # makes those requests fail before they connect.
    "http_proxy": "none://none",
    "no_proxy": "127.0.0.1,localhost",
}


@contextmanager
def connect_to_ray(address: str, cpu_count: int) -> Iterator[Any]:
    """Yield the connected `ray` module. The address `auto` reuses an open connection, and leaves it open."""
    if address not in ("local", "auto"):
        _check_cluster_reachable(address)
    try:
        import ray
    except ImportError as error:
        hint = "On Python 3.14, install it with: pip install 'palate[ray]'"
        raise InvalidParameterError("cluster", f"{format_option('cluster')} needs Ray. {hint}") from error
    if ray.is_initialized():
        if address != "auto":
            hint = f"Pass {format_option('cluster', 'auto')} to use that connection."
            raise InvalidParameterError("cluster", f"This program is already connected to Ray. {hint}")
        yield ray
        return
    try:
        try:
            if address == "local":
                with restrict_to_loopback(ray):
                    ray.init(
                        "local", num_cpus=cpu_count, num_gpus=0, include_dashboard=False, **_LOGGING_OPTIONS
                    )
            else:
                ray.init(address, **_LOGGING_OPTIONS)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InvalidParameterError(
                "cluster", f"Cannot use the Ray cluster {address}: {error}"
            ) from error
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def restrict_to_loopback(ray: Any) -> Iterator[None]:
    """Ray processes that start in this block listen on loopback only, and contact no other host."""
    # Ray reads its loopback variable into this private constant on import, and while the constant is true,
    # ray.init replaces a node address of 127.0.0.1 with the external one. There is no public setting.
    constants = ray._private.ray_constants
    was_cluster_enabled = constants.ENABLE_RAY_CLUSTER
    previous_values = {name: os.environ[name] for name in _LOCAL_CLUSTER_ENVIRONMENT if name in os.environ}
    os.environ.update(_LOCAL_CLUSTER_ENVIRONMENT)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_cluster_enabled
        for name in _LOCAL_CLUSTER_ENVIRONMENT:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def _parse_address(address: str) -> tuple[str, int]:
    message = f"{format_option('cluster')} takes local, auto or HOST:PORT, not {address!r}."
    try:
        url = urlsplit(f"//{address}")
        port = url.port
    except ValueError:
        raise InvalidParameterError("cluster", message) from None
    if not url.hostname or not port or url.path:
        raise InvalidParameterError("cluster", message)
    return url.hostname, port


def _check_cluster_reachable(address: str) -> None:
    """Fail within seconds if no gRPC server listens at `address`. Ray itself would retry for minutes."""
    try:
        with socket.create_connection(_parse_address(address), _TIMEOUT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0") == "0":
                connection.sendall(_HTTP2_PREFACE)
                frame_header = connection.recv(9)
                if frame_header[3:4] != _HTTP2_SETTINGS_FRAME_TYPE:
                    raise OSError("another service listens on that port, and Ray's default port is 6379")
    except OSError as error:
        raise InvalidParameterError(
            "cluster",
            f"Cannot reach a Ray cluster at {address}: {error.strerror or error}. "
            f"Start one with `ray start --head`, or use {format_option('cluster', 'local')}.",
        ) from error
