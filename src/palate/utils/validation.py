"""Validation of parameter values. Bounds are inclusive."""

from collections.abc import Collection
from numbers import Integral, Real

from palate.exceptions import InvalidParameterError


def validate_choice(parameter: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidParameterError(
            parameter, f"There is no {parameter} called {value!r}. Choose from {', '.join(choices)}."
        )


def validate_integer(parameter: str, value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InvalidParameterError(
            parameter, f"{parameter} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}."
        )
    return int(value)


def validate_float(parameter: str, value: object, minimum: float, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InvalidParameterError(
            parameter, f"{parameter} must be a number from {minimum:g} to {maximum:g}, not {value!r}."
        )
    return float(value)
