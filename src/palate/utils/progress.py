"""Log messages, warnings and progress. The library is silent unless a caller installs a `Reporter`."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path

from palate.exceptions import DataWarning

ProgressCallback = Callable[[int], None]


class Reporter:
    """Logs to the `palate` logger and shows no progress. The terminal's reporter overrides both."""

    def log_info(self, message: str) -> None:
        logging.getLogger("palate").info(message)

    def warn(self, message: str) -> None:
        self.log_info(message)

    def report_fallback(self, message: str) -> None:
        self.log_info(message)

    def track_progress(
        self, label: str, total: int | None, unit: str
    ) -> AbstractContextManager[ProgressCallback]:
        return nullcontext(lambda increment: None)


class _LibraryReporter(Reporter):
    """The default for Python callers, who would not see data loss in a log line at INFO."""

    def warn(self, message: str) -> None:
        self.log_info(message)
        warnings.warn(
            message, DataWarning, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parents[1]),)
        )


_DEFAULT_REPORTER = _LibraryReporter()
_reporter: ContextVar[Reporter] = ContextVar("reporter", default=_DEFAULT_REPORTER)


@contextmanager
def use_reporter(reporter: Reporter) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def log_info(message: str) -> None:
    """Send an informational message to the active reporter."""
    _reporter.get().log_info(message)


def warn(message: str) -> None:
    """Report that part of the input was not used."""
    _reporter.get().warn(message)


def report_fallback(message: str) -> None:
    """Report that a user or history is unknown, so that the result is not personalized."""
    _reporter.get().report_fallback(message)


def track_progress(label: str, total: int | None, unit: str) -> AbstractContextManager[ProgressCallback]:
    """Track a task of `total` units. Call the yielded callback with each increment."""
    return _reporter.get().track_progress(label, total, unit)
