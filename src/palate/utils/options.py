"""Option names in messages, spelled for the interface that the caller uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type OptionFormatter = Callable[[str, object], str]


def format_python_keyword(name: str, value: object) -> str:
    """Return `min_ratings=` for a value of None, and otherwise `min_ratings=5`."""
    return f"{name}=" if value is None else f"{name}={value!r}"


def format_command_flag(name: str, value: object) -> str:
    """Return `--min-ratings`, `--min-ratings 5`, `--refit` for True or `--no-refit` for False."""
    import shlex

    flag = name.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    if value is None or value is True:
        return f"--{flag}"
    text = shlex.quote(str(value))
    # A separate argument that starts with a hyphen would look like another flag.
    return f"--{flag}={text}" if text.startswith("-") else f"--{flag} {text}"


_active_formatter: ContextVar[OptionFormatter] = ContextVar("option_formatter", default=format_python_keyword)


def format_option(name: str, value: object = None) -> str:
    """Spell the Python keyword `name`, optionally with a `value`, for the active interface."""
    return _active_formatter.get()(name, value)


@contextmanager
def use_option_formatter(formatter: OptionFormatter) -> Iterator[None]:
    token = _active_formatter.set(formatter)
    try:
        yield
    finally:
        _active_formatter.reset(token)
