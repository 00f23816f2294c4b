"""Adapts a command function to Typer: expands its option groups, and sets up reporting."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, dataclass_transform

import typer

from palate.cli.terminal import progress
from palate.utils.options import format_command_flag, use_option_formatter

EXIT_BROKEN_PIPE = 141

Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No notes and no progress bars.")]

_COMMON_PARAMETERS = (
    Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context),
    Parameter("quiet", Parameter.KEYWORD_ONLY, annotation=Quiet, default=False),
)


@dataclass_transform(kw_only_default=True)
class OptionGroup:
    """Options that several commands share. A command parameter of this type becomes one option per field.

    Declare each option as an annotated attribute with a default. Dataclasses would add 4% to `--help`.
    """

    def __init__(self, **values: Any) -> None:
        for name in inspect.get_annotations(type(self)):
            setattr(self, name, values.get(name, getattr(self, name)))

    def to_keywords(self) -> dict[str, Any]:
        """Return the options that have a value, as keywords of the Python call."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def get_paths(self) -> list[Path]:
        lists = [value if isinstance(value, list) else [value] for value in vars(self).values()]
        return [value for values in lists for value in values if isinstance(value, Path)]


def bind_command(function: Callable[..., None]) -> Callable[..., None]:
    """Return a Typer callback for `function`, with its `OptionGroup` parameters flattened and `--quiet`."""
    group_types: dict[str, type[OptionGroup]] = {}
    parameters: list[Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
            group_types[name] = parameter.annotation
            parameters.extend(_get_group_parameters(parameter.annotation))
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    parameters.extend(_COMMON_PARAMETERS)

    @wraps(function)
    def invoke_command(context: typer.Context, quiet: bool, **values: Any) -> None:
        _limit_polars_threads(values.get("threads"))
        groups = {
            name: group_type(**{option: values.pop(option) for option in inspect.get_annotations(group_type)})
            for name, group_type in group_types.items()
        }
        try:
            with progress(quiet or context.obj["quiet"]), use_option_formatter(format_command_flag):
                function(**values, **groups)
            sys.stdout.flush()
        except BrokenPipeError:
            raise typer.Exit(EXIT_BROKEN_PIPE) from None

    vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke_command


def _get_group_parameters(group_type: type[OptionGroup]) -> list[Parameter]:
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=getattr(group_type, name))
        for name, annotation in inspect.get_annotations(group_type).items()
    ]


def _limit_polars_threads(thread_count: int | None) -> None:
    """Polars reads the variable only once, on import."""
    if thread_count is not None and thread_count > 0:
        os.environ.setdefault("POLARS_MAX_THREADS", str(min(thread_count, os.cpu_count() or 1)))
