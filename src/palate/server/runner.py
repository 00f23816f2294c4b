"""Server startup and graceful shutdown."""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from palate.exceptions import PalateError
from palate.model import Model, load
from palate.utils.files import PathLike
from palate.utils.options import format_option
from palate.utils.parallel import single_threaded_blas
from palate.utils.progress import log_info
from palate.utils.validation import validate_integer

if TYPE_CHECKING:
    from fastapi import FastAPI

SHUTDOWN_TIMEOUT_SECONDS = 30
_MAX_WORKERS = 256
_MAX_PORT = 65_535
_METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SERVER_PACKAGES = ("fastapi", "uvicorn", "httptools", "prometheus_client")

_LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"timestamped": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "timestamped"}},
    "loggers": {
        "palate.server": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
    },
}


def serve(
    model: Model | PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_host: Iterable[str] = (),
    workers: int = 1,
) -> None:
    """Serve a JSON API and a web page, until Ctrl-C or SIGTERM.

    Args:
        model: A model, or its file. When the file is replaced, the server reloads it.
        host: Any address but loopback needs a secret in the environment variable `PALATE_TOKEN`.
        port: 0 selects a free port.
        allow_host: Additional hostnames to accept, such as that of a proxy. They require the token.
        workers: The number of server processes, each with its own copy of the model.
    """
    if not all(map(find_spec, _SERVER_PACKAGES)):
        raise PalateError('Serving needs the `serve` extra. Install it with: pip install "palate[serve]"')
    # These need the optional `serve` extra, so they are imported after the check.
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    from palate.server.app import create_app
    from palate.server.connections import LimitedHttpProtocol
    from palate.server.security import AccessPolicy

    workers = validate_integer("workers", workers, 1, _MAX_WORKERS)
    allow_host = [allow_host] if isinstance(allow_host, str) else list(allow_host)
    AccessPolicy.from_options(host, allow_host)  # Validates both before the port is bound.
    port = validate_integer("port", port, 0, _MAX_PORT)
    app_factory = _create_worker_app if workers > 1 else create_app
    with _bind_socket(host, port) as listener, _handle_stop_signals():
        config = uvicorn.Config(
            partial(app_factory, model, host=host, allow_host=allow_host),
            factory=True,
            workers=workers,
            http=LimitedHttpProtocol,
            ws="none",
            access_log=False,  # URLs contain user ids and search terms.
            proxy_headers=False,
            server_header=False,
            log_config=_LOGGING_CONFIG,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=120,
        )
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        if workers > 1:
            if not isinstance(model, Model):
                load(model)  # Reports an invalid file once, instead of once per worker.
            _start_listening(listener, config.backlog)
            log_info(f"Starting {workers} workers at {url} (Ctrl-C stops them)")
            with _share_worker_metrics():
                Multiprocess(config, sockets=[listener]).run()
            return
        config.load()
        _start_listening(listener, config.backlog)
        log_info(f"Serving at {url} (Ctrl-C stops it)")
        with single_threaded_blas:
            uvicorn.Server(config).run([listener])


def _create_worker_app(model: Model | PathLike, *, host: str, allow_host: Iterable[str]) -> FastAPI:
    from palate.server.app import create_app

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    app = create_app(model, host=host, allow_host=allow_host)
    # A request's matrix products are small, and idle BLAS threads would spin on the cores that others need.
    threadpool_limits(1, user_api="blas")
    return app


@contextmanager
def _share_worker_metrics() -> Iterator[None]:
    """Give the workers that start within the block one directory for their counters, unless one is set."""
    if _METRICS_DIRECTORY_VARIABLE in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="palate-metrics-") as directory:
        os.environ[_METRICS_DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[_METRICS_DIRECTORY_VARIABLE]


def _exit_with_parent() -> None:
    """Stop this worker when the supervisor exits. After SIGKILL, nothing else would release the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def _start_listening(listener: socket.socket, backlog: int) -> None:
    """With SO_REUSEADDR, two starting servers can both bind a port. Only `listen` then fails."""
    with _translate_socket_errors(*listener.getsockname()[:2]):
        listener.listen(backlog)


@contextmanager
def _translate_socket_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", error)
        raise PalateError(
            f"Cannot listen on {host}, port {port}: {cause}. "
            f"Choose another {format_option('port')} or {format_option('host')}."
        ) from error


@contextmanager
def _bind_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Bind before the model loads, to fail early. Listening starts only after the warm-up."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        if os.name != "nt":  # On Windows, SO_REUSEADDR would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _translate_socket_errors(host, port):
            listener.bind((host, port))
        yield listener


@contextmanager
def _handle_stop_signals() -> Iterator[None]:
    """Treat SIGINT and SIGTERM as a normal exit. Uvicorn re-raises them after its graceful shutdown."""
    with suppress(KeyboardInterrupt):
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
