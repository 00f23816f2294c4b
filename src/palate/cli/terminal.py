"""Notes and progress bars on standard error, and escaping of untrusted text for a terminal."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from palate.utils.progress import ProgressCallback, Reporter, use_reporter

if TYPE_CHECKING:
    from rich.progress import Progress

# C0 and C1 control characters except newline, line separators, and bidirectional formatting characters.
_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace control characters other than newline by JSON escapes, which a terminal does not interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_single_line(text: str) -> str:
    """Escape control characters, and replace newlines by spaces."""
    return escape_control_characters(text).replace("\n", " ")


def progress(quiet: bool = False) -> AbstractContextManager[None]:
    """Inside this block, notes and progress bars go to standard error, as they do for the command."""
    return use_reporter(Reporter() if quiet else _TerminalReporter())


class _TerminalReporter(Reporter):
    def __init__(self) -> None:
        self._lock = threading.Lock()  # `run` reports from two threads.

    def log_info(self, message: str) -> None:
        # While bars are drawn, Rich redirects sys.stderr and keeps them below this line.
        sys.stderr.write(escape_control_characters(message) + "\n")

    def track_progress(
        self, label: str, total: int | None, unit: str
    ) -> AbstractContextManager[ProgressCallback]:
        if sys.stderr.isatty():
            return self._show_progress_bar(label, total, unit)
        return super().track_progress(label, total, unit)

    @contextmanager
    def _show_progress_bar(self, label: str, total: int | None, unit: str) -> Iterator[ProgressCallback]:
        with self._lock:
            display = self._display
            task_id = display.add_task(escape_single_line(label), total=total, unit=unit)
        try:
            with self._lock:
                display.start()
            yield lambda step_count: display.advance(task_id, step_count)
        finally:
            with self._lock:
                display.remove_task(task_id)
                if not display.task_ids:
                    display.stop()

    @cached_property
    def _display(self) -> Progress:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(
                "{task.completed:,.0f}/{task.total:,.0f} {task.fields[unit]}",
                "{task.completed:,.0f} {task.fields[unit]}",
                markup=False,
            ),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=Console(stderr=True, markup=False, emoji=False, highlight=False),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
