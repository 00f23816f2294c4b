"""The `year` filter."""

import re

from palate.exceptions import InvalidParameterError
from palate.parameters import YearOption

_MAX_YEAR = 9999


def parse_year_range(years: YearOption) -> tuple[int, int]:
    """Return inclusive bounds from 1999, a pair, or text such as `1990-1999`, `1990s`, `2010-` or `-1959`."""
    if isinstance(years, range) and len(years) and years.step == 1:
        text = f"{years[0]}-{years[-1]}"
    elif isinstance(years, list | tuple) and len(years) == 2:
        text = "-".join("" if bound is None else str(bound) for bound in years)
    else:
        text = str(years)
    text = re.sub(r"\s", "", text)
    if re.fullmatch(r"[0-9]{4}", text):
        return int(text), int(text)
    if re.fullmatch(r"[0-9]{3}0s", text):
        return int(text[:4]), int(text[:4]) + 9
    bounds = re.fullmatch(r"([0-9]{4})?(?:[-–:]|\.\.|to)([0-9]{4})?", text)
    if bounds and any(bounds.groups()):
        first_year = int(bounds[1] or 0)
        last_year = int(bounds[2] or _MAX_YEAR)
        if first_year <= last_year:
            return first_year, last_year
    raise InvalidParameterError(
        "year", f"The years {years!r} are not understood. Write them like 1999, 1990-1999 or 2010-."
    )
