"""The public `palate.split`, which reads its input first."""

import re

from palate.data.interactions import Interactions
from palate.data.splitting import Instant, split_interactions
from palate.exceptions import DataFormatError, InvalidParameterError
from palate.ingest.reader import read
from palate.io.timestamp_parsing import MAX_DAY_NUMBER, parse_instant
from palate.parameters import ColumnsOption, CutoffOption, DataSource, Feedback, ScaleOption, SplitMethod
from palate.utils.arrays import MISSING_TIMESTAMP
from palate.utils.options import format_option


def split(
    ratings: DataSource,
    method: SplitMethod = "random",
    test: float = 0.1,
    seed: int = 0,
    *,
    cutoff: CutoffOption | None = None,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> tuple[Interactions, Interactions]:
    """Return the training and the test set of ratings or a log, with about the fraction `test` in the latter.

    `stratified` samples within each rating value, `per-user` samples within each user, `time` tests on all
    rows after one instant (`cutoff`, if it is given), `last` on each user's last event or basket, and
    `capstone` is the HarvardX course's split, whose seed is fixed. Random splits of a log draw whole pairs.
    `ratings` and the other keyword-only parameters are those of `palate.read`.
    """
    data = read(
        ratings,
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        scale=scale,
        feedback=feedback,
        target=target,
    )
    return split_interactions(data, method, test, seed, parse_cutoff(cutoff, data))


def parse_cutoff(cutoff: CutoffOption | None, data: Interactions) -> Instant | None:
    """Read `cutoff` like a time of `data`. A date alone is midnight UTC at the start of that day."""
    if cutoff is None:
        return None
    has_counter_times = data.timestamps is not None and data.timestamps.max(initial=0) <= MAX_DAY_NUMBER
    if has_counter_times and re.fullmatch(r"[0-9]{1,7}", str(cutoff)):  # It is not a spreadsheet's day.
        return Instant(int(str(cutoff)))
    defaults = data.source.read_defaults
    try:
        instant = Instant(*parse_instant(cutoff, None if defaults is None else defaults.date_order))
    except DataFormatError:
        instant = Instant(MISSING_TIMESTAMP)
    if instant.seconds == MISSING_TIMESTAMP:
        raise InvalidParameterError(
            "cutoff",
            f"{format_option('cutoff')} must be an unambiguous date or time, not {cutoff!r}. "
            "Write it like 2020-04-03 or 2020-04-03T18:30:00.",
        )
    return instant
