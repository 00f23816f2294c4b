"""Holds the served model, and reloads it when its file changes."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from palate.data.ratings import Ratings
from palate.exceptions import PalateError
from palate.model import Model, load
from palate.server.responses import NoteCollector
from palate.utils.files import PathLike
from palate.utils.progress import use_reporter

logger = logging.getLogger("palate.server")

POLL_INTERVAL_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 60


class ModelReloader:
    """Replaces `model` only with a loaded, warmed-up model. A request must use one value of `model`."""

    def __init__(self, source: Model | PathLike) -> None:
        self._path: Path | None = None
        self._file_signature: tuple[int, ...] = ()
        self._last_logged_error: str | None = None
        if isinstance(source, Model):
            self.model = source
        else:
            self._path = Path(source).expanduser().absolute()
            self._file_signature = _read_file_signature(self._path)
            self.model = load(source)
        _warm_up_model(self.model)

    @contextmanager
    def watch_file(self) -> Iterator[None]:
        """Poll the model's file, if it has one, in a background thread for the duration of the block."""
        stop_event = threading.Event()
        if self._path is not None:
            threading.Thread(target=self._poll_file, args=(self._path, stop_event), daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def _poll_file(self, path: Path, stop_event: threading.Event) -> None:
        next_retry_time = math.inf
        retry_delay = POLL_INTERVAL_SECONDS
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            signature = _read_file_signature(path)
            if signature != self._file_signature:
                self._file_signature = signature
                self._last_logged_error = None
                retry_delay = POLL_INTERVAL_SECONDS
            elif time.monotonic() < next_retry_time:
                continue
            if self._reload_model(path):
                next_retry_time = math.inf
            else:
                # The failure may be transient, such as a lack of memory or of file descriptors.
                retry_delay = min(2 * retry_delay, MAX_RETRY_DELAY_SECONDS)
                next_retry_time = time.monotonic() + retry_delay

    def _reload_model(self, path: Path) -> bool:
        """Return whether the model at `path` is now served."""
        try:
            model = load(path)
            _warm_up_model(model)
        except Exception as error:  # After any failure, the old model must stay in service.
            is_input_error = isinstance(error, PalateError)
            message = str(error) if is_input_error else f"{path} failed with {type(error).__name__}."
            if message != self._last_logged_error:
                self._last_logged_error = message
                logger.error("Still serving the old model, and retrying. %s", message)
            return False
        self.model = model
        logger.info("Now serving the new %s: %s.", path, model.ratings.describe())
        return True


def _read_file_signature(path: Path) -> tuple[int, ...]:
    """Return a value that changes when `path` is replaced or modified. It is empty if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _warm_up_model(model: Model) -> None:
    """Trigger every lazy index and import, so that no request waits for one."""
    user_id = model.ratings.users.external_ids[0]
    item_id = model.ratings.items.external_ids[0]
    max_rating = model.ratings.scale.high if isinstance(model.ratings, Ratings) else None
    with use_reporter(NoteCollector()):
        if model.capabilities.predictor is not None:
            model.predict([(user_id, item_id)], at_least=max_rating)
        model.recommend(user_id)
        model.recommend(user_id, history=[item_id])
        model.recommend(ratings=[{"item": item_id, "rating": max_rating}], why=True)
        model.similar(item_id, 1)
        model.search("warm")
        if model.details["titles"]:
            model.match({"warm": None})
