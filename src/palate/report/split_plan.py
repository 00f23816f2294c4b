"""Which training and test sets `palate.run` evaluates."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from palate.data import splitting
from palate.data.interactions import Interactions
from palate.evaluation.leakage import hide_times
from palate.evaluation.targets import build_targets
from palate.exceptions import InvalidParameterError, PalateError
from palate.ingest.splitting import parse_cutoff
from palate.parameters import MAX_SEED, CutoffOption, SplitMethod
from palate.ranking.filters import are_repeats_common
from palate.utils.options import format_option
from palate.utils.progress import Reporter, log_info, use_reporter
from palate.utils.validation import validate_choice, validate_integer

_MAX_REPETITION_COUNT = 1_000
_LAST_REPETITION_PARTS = "All but the overall metrics and their differences"
_SEEDED_METHODS = ("random", "stratified", "per-user")


@dataclass(frozen=True)
class SplitPlan:
    """The resolved split options.

    Attributes:
        method: A `SplitMethod`, or `holdout`.
        seed_count: How often the split and the fits are repeated.
        fallback_note: Why `method` is not the usual default for the data.
    """

    method: str
    test_fraction: float
    cutoff: CutoffOption | None
    fold_count: int | None
    seed: int
    seed_count: int
    fallback_note: str = ""

    @property
    def seeds(self) -> list[int] | None:
        """The seed of each repetition. `seed` is last, since the report describes the last."""
        if self.seed_count == 1:
            return None
        return [(self.seed + offset) % (MAX_SEED + 1) for offset in reversed(range(self.seed_count))]

    @property
    def holds_out_pairs(self) -> bool:
        """Whether all rows of a user-item pair fall on one side, so that no test item is a repeat."""
        return self.method in _SEEDED_METHODS

    @property
    def repetition_noun(self) -> str:
        return "fold" if self.fold_count else "seed"

    def format_subtitle(self) -> str:
        repetition_count = self.fold_count or self.seed_count
        suffix = f", {repetition_count} {self.repetition_noun}s" if repetition_count > 1 else ""
        return f"Palate report: {self.method} split{suffix}"

    def describe_repetitions(self) -> str:
        """Return which repetitions the report describes, or nothing if there is only one."""
        if self.fold_count:
            return f"Over {self.fold_count} folds. {_LAST_REPETITION_PARTS} describe the last fold."
        if self.seed_count == 1:
            return ""
        varied = "split and fits" if self.method in _SEEDED_METHODS else "fits, on the same split"
        return (
            f"Over {self.seed_count} seeds, each with its own {varied}. "
            f"{_LAST_REPETITION_PARTS} describe seed {self.seed}."
        )

    def label_repetitions(self, by_fold: pl.DataFrame) -> pl.DataFrame:
        """Return `by_fold`, with a column `seed` in place of `fold` if the repetitions are seeds."""
        if self.seeds is None:
            return by_fold
        seeds = pl.Series("seed", self.seeds).gather(by_fold["fold"] - 1)
        return by_fold.drop("fold").insert_column(0, seeds).sort("seed", maintain_order=True)


def validate_split_options(
    split: SplitMethod | None,
    *,
    cutoff: CutoffOption | None,
    has_holdout: bool = False,
    fold_count: int | None = None,
    seed_count: int | None = None,
) -> None:
    """Reject invalid combinations, before any data is read."""
    if split is not None:
        validate_choice("split", split, splitting.SPLIT_METHODS)
    if has_holdout and (fold_count is not None or cutoff is not None or split not in (None, "random")):
        raise InvalidParameterError(
            "holdout",
            f"A holdout is already the test set. Omit {format_option('split')}, {format_option('cutoff')} "
            f"and {format_option('folds')}, or omit {format_option('holdout')}.",
        )
    if cutoff is not None and split not in (None, "time"):
        raise InvalidParameterError(
            "cutoff",
            f"Only a split by time has a cut-off. "
            f"Omit {format_option('split')} or {format_option('cutoff')}.",
        )
    if seed_count is not None:
        validate_integer("seeds", seed_count, 1, _MAX_REPETITION_COUNT)
    if fold_count is None:
        return
    validate_integer("folds", fold_count, 2, _MAX_REPETITION_COUNT)
    for name, value in (("cutoff", cutoff), ("seeds", seed_count)):
        if value is not None:
            raise InvalidParameterError(
                name,
                f"Folds define their own splits. Omit {format_option(name)} or {format_option('folds')}.",
            )


def select_default_method(data: Interactions, plan: SplitPlan) -> SplitPlan:
    """Return `plan` with the method that suits `data`.

    For a log, that is the first of `time`, `last` and `per-user` that leaves a known user with a target.
    """
    if plan.cutoff is not None:
        return replace(plan, method="time")
    if data.feedback == "explicit":
        return replace(plan, method="random")
    methods = ["time"] if data.timestamps is not None else []
    if data.is_ordered:
        methods.append("last")
    usable_method = next(
        (method for method in methods if _has_targets(data, replace(plan, method=method))), "per-user"
    )
    fallback_note = ""
    if methods and usable_method != methods[0]:
        fallback_note = (
            f"The split is `{usable_method}`, because `{methods[0]}` leaves no known user with a test event."
        )
        log_info(fallback_note)
    return replace(plan, method=usable_method, fallback_note=fallback_note)


def make_splits[D: Interactions](data: D, plan: SplitPlan, holdout: D | None = None) -> Iterator[tuple[D, D]]:
    """Yield the training and the test set of each fold or seed."""
    splits: Iterable[tuple[D, D]]
    if holdout is not None:
        splits = [splitting.split_by_holdout(data, holdout)] * plan.seed_count
    elif plan.fold_count:
        splits = splitting.make_folds(data, plan.fold_count, plan.method, plan.seed)
    elif plan.seeds is not None and plan.method in _SEEDED_METHODS:
        splits = (
            splitting.split_interactions(data, plan.method, plan.test_fraction, seed) for seed in plan.seeds
        )
    else:
        cutoff = parse_cutoff(plan.cutoff, data)
        split = splitting.split_interactions(data, plan.method, plan.test_fraction, plan.seed, cutoff)
        splits = [split] * plan.seed_count
    for train, test in splits:
        yield hide_times(train, plan.method), test


def _has_targets(data: Interactions, plan: SplitPlan) -> bool:
    # The real split repeats any message of this trial.
    with suppress(PalateError), use_reporter(Reporter()):
        splits = make_splits(data, replace(plan, seed_count=1))
        return all(
            len(build_targets(train, test, repeats=are_repeats_common(train)).known_users)
            for train, test in splits
        )
    return False
