"""Keywords that are true or false."""

from numbers import Integral

import numpy as np

from palate.exceptions import InvalidParameterError
from palate.utils.formatting import truncate_repr


def check_flags(**flags: object) -> None:
    """Accept None, a boolean, 0 or 1. Any other value is refused, since the text "false" is truthy."""
    for parameter, value in flags.items():
        if value is not None and not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
            raise InvalidParameterError(
                parameter, f"{parameter} must be True or False, not {truncate_repr(value)}."
            )
