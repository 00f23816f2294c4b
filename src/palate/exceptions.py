"""The exceptions and the warning that users see."""

from collections.abc import Iterator
from contextlib import contextmanager


class PalateError(ValueError):
    """Invalid input. The message names the file, the line, the cause and the fix, where there are any.

    Attributes:
        parameter: The Python keyword whose value is at fault, or None. The server returns it as the field.
    """

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class InvalidParameterError(PalateError):
    """The value of a keyword, flag or request field is invalid."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message, parameter=parameter)

    def __reduce__(self) -> tuple[type, tuple[str | None, str]]:
        return type(self), (self.parameter, str(self))


class UnknownItemError(InvalidParameterError):
    """An id or title matches no item of the model, or several."""


class DataFormatError(PalateError):
    """A file or data frame cannot be read."""


class ModelFileError(PalateError):
    """A model file or checkpoint is missing, damaged, of a newer format or in use by another writer."""


class DataWarning(UserWarning):
    """Part of the input was not used: dropped rows, unmatched titles or an unreadable side file."""


@contextmanager
def attribute_errors_to(parameter: str) -> Iterator[None]:
    """Set `parameter` on a `PalateError` from this block that names none."""
    try:
        yield
    except PalateError as error:
        if error.parameter is None:
            error.parameter = parameter
        raise
