"""`palate.evaluate`: the metrics of one model, or of another system's output, on test data."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.data.validation import check_scale
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT, estimate_mean
from palate.evaluation.external_output import (
    ExternalOutput,
    align_lists,
    align_predictions,
    read_external_output,
)
from palate.evaluation.leakage import (
    drop_training_rows,
    find_training_rows,
    get_order_column,
    is_random_split,
)
from palate.evaluation.model_lists import (
    ScorerName,
    describe_scorer_choice,
    generate_model_lists,
    generate_popularity_lists,
    select_scorer_name,
)
from palate.evaluation.ranking_metrics import (
    USER_METRICS,
    RankedLists,
    build_metric_table,
    parse_cutoffs,
    score_lists,
)
from palate.evaluation.rating_metrics import (
    compute_calibration_table,
    compute_rating_metrics,
    is_within_interval,
)
from palate.evaluation.references import (
    AgainstOption,
    System,
    SystemSource,
    can_predict_ratings,
    check_reference_model,
    check_reference_path,
    fit_reference,
    generate_reference_lists,
    is_model_name,
    label_references,
    predict_reference,
)
from palate.evaluation.result import Evaluation
from palate.evaluation.rmse_differences import compute_rmse_differences, sum_squared_errors_by_user
from palate.evaluation.targets import RelevanceOption, Targets, build_targets
from palate.exceptions import DataFormatError, InvalidParameterError, PalateError, attribute_errors_to
from palate.ingest.pairs import COLD_START_STATUSES, compute_cold_start_status, encode_ratings
from palate.ingest.reader import read, read_batch
from palate.model import Model, load
from palate.models.fit_options import validate_thread_count
from palate.parameters import ColumnsOption, DataSource, Feedback, ReadOptions, ScaleOption
from palate.ranking.filters import are_repeats_common
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import Array
from palate.utils.files import PathLike
from palate.utils.forking import check_fork_safety
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.progress import log_info, warn


def evaluate(
    model: Model | DataSource,
    test: DataSource,
    *,
    allow_seen: bool = False,
    ranking: bool = False,
    n: int | Iterable[int] = 10,
    relevant: RelevanceOption | None = None,
    repeats: bool | None = None,
    by: ScorerName | None = None,
    train: Model | DataSource | None = None,
    against: AgainstOption | None = None,
    threads: int | None = None,
    items: DataSource | None = None,
    users: DataSource | None = None,
    columns: ColumnsOption | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    scale: ScaleOption | None = None,
    feedback: Feedback | None = None,
    target: str | None = None,
) -> Evaluation:
    """Compute rating or ranking metrics on `test`, which is any input of `palate.read`.

    The keywords from `items` on are those of `palate.read`.

    Args:
        model: A model, a model file, or a file or frame of `user,item,prediction`, `user,rank,item` or
            `user,item,score`.
        allow_seen: Also score training rows, which overstate the quality.
        ranking: Also compute top-`n` metrics. Implied without ratings to predict, and by `relevant`,
            `repeats` and `by`.
        n: One cutoff, or several.
        relevant: `liked`, the default for ratings, or `all` test items.
        repeats: Whether a user's training items may be listed and relevant. By default, as in `recommend`.
        by: The model's ranking: `default`, `watch` or `rating`. By default, `watch` on a random split.
        train: For a file or frame: its training data, or a model of them.
        against: Other systems to score on the same rows, each with a paired difference: one, a list, or a
            dict by label. Each is like `model`, or the name of a model to fit, such as `ease`.
    """
    check_fork_safety()
    cutoffs = parse_cutoffs(n)
    threads = validate_thread_count(threads)
    ranking = ranking or any(option is not None for option in (relevant, repeats, by))
    options = ReadOptions(
        items=items,
        users=users,
        columns=columns,
        separator=separator,
        encoding=encoding,
        scale=scale,
        feedback=feedback,
        target=target,
    )
    reference_sources = label_references(against)
    model = _load_if_model(model)
    with attribute_errors_to("against"):
        reference_sources = {label: _load_if_model(source) for label, source in reference_sources.items()}
    _check_source_options(model, by, train)
    if train is None:
        sources = [model, *reference_sources.values()]
        train = next((source for source in sources if isinstance(source, Model)), None)
    train = _read_training_data(train, options)
    test_source = test
    test, seen_count = _read_test_data(test_source, train, options, allow_seen)
    with attribute_errors_to("model"):
        system = model if isinstance(model, Model) else read_external_output(model, test, separator, encoding)
    if can_predict_ratings(system) and test.values is None and train is None and feedback is None:
        with suppress(PalateError):  # Constant ratings are read as events. A true log stays one.
            test = read(test_source, **options | {"feedback": "explicit"})
    with attribute_errors_to("against"):
        references = _load_references(reference_sources, train, test, options, allow_seen, threads)

    result = Evaluation(seen=seen_count)
    if can_predict_ratings(system) and isinstance(test, Ratings):
        result = _evaluate_ratings(result, system, references, train, test)
        if not ranking and all(map(can_predict_ratings, references.values())):
            return result

    if repeats is None:
        repeats = train is not None and are_repeats_common(train)
    targets = build_targets(train, test, relevant=relevant, repeats=repeats)
    _report_targets(targets, test, allow_seen)
    protocol: dict[str, Any] = {"relevant": targets.relevant, "repeats": repeats}
    list_length = cutoffs[-1]
    if isinstance(system, ExternalOutput):
        model_lists, counts = align_lists(system, targets)
        result = replace(result, counts=result.counts | counts)
    else:
        protocol["by"] = select_scorer_name(system, by, is_random_split(system.ratings, test))
        if by is None and protocol["by"] == "watch":
            log_info(f"{describe_scorer_choice(system)} {format_option('by', 'default')} overrides that.")
        model_lists = generate_model_lists(system, protocol["by"], targets, list_length, threads)
    lists = {"model": model_lists}
    if train is not None:
        ranker = system.ranker if isinstance(system, Model) else TopNRanker(train)
        lists["popularity"] = generate_popularity_lists(ranker, targets, list_length, threads)
    for label, reference in references.items():
        lists[label] = generate_reference_lists(reference, targets, test, list_length, threads)
    return _add_ranking_metrics(replace(result, protocol=protocol), targets, lists, cutoffs)


def _is_model_file(source: object) -> TypeGuard[PathLike]:
    """Return whether `source` is a path to load as a model. A damaged model must not be read as a table."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.suffix == ".palate":
        return True
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"  # A 64-bit header length, then the JSON header.


def _load_if_model(source: SystemSource) -> SystemSource:
    return load(source) if _is_model_file(source) else source


def _load_references(
    sources: Mapping[str, SystemSource],
    train: Interactions | None,
    test: Interactions,
    options: ReadOptions,
    allow_seen: bool,
    threads: int | None,
) -> dict[str, System]:
    references: dict[str, System] = {}
    # Files come first, so that a bad one fails before any fit.
    for label, source in sorted(sources.items(), key=lambda entry: is_model_name(entry[1])):
        if isinstance(source, Model):
            assert train is not None
            check_reference_model(label, source, train, test, allow_seen)
            references[label] = source
        elif is_model_name(source):
            references[label] = fit_reference(str(source), train, test, threads)
        else:
            check_reference_path(source)
            references[label] = read_external_output(source, test, options["separator"], options["encoding"])
    return {label: references[label] for label in sources}


def _check_source_options(model: SystemSource, by: ScorerName | None, train: object) -> None:
    if isinstance(model, Model) and train is not None:
        raise InvalidParameterError(
            "train", f"A model holds its own training data. Leave {format_option('train')} out."
        )
    if not isinstance(model, Model) and by is not None:
        raise InvalidParameterError(
            "by", f"{format_option('by')} selects a model's ranking, and a table has only one. Leave it out."
        )


def _read_training_data(train: Model | DataSource | None, options: ReadOptions) -> Interactions | None:
    if train is None:
        return None
    with attribute_errors_to("train"):
        train = _load_if_model(train)
        data = train.ratings if isinstance(train, Model) else read(train, **options)
    if len(data) == 0:
        raise DataFormatError(f"{data.source.name} has no training rows. Check the file.", parameter="train")
    return data


def _read_test_data(
    source: DataSource, train: Interactions | None, options: ReadOptions, allow_seen: bool
) -> tuple[Interactions, int]:
    """Return the rows to score, and the number of test rows that are training rows."""
    test = read(source, **options) if train is None else read_batch(source, train, **options)
    if len(test) == 0:
        raise DataFormatError(
            f"{test.source.name} holds no {test.row_noun}s to evaluate on. Check the file.", parameter="test"
        )
    if train is None:
        return test, 0
    if isinstance(train, Ratings) and isinstance(test, Ratings):
        check_scale(train, test)
    is_training_row = find_training_rows(train, test)
    seen_count = int(is_training_row.sum())
    if allow_seen:
        return test, seen_count
    if seen_count == len(test):
        raise InvalidParameterError(
            "test",
            f"The model was fitted on every row of {test.source.name}, so its metrics would be inflated. "
            f"Test on other rows (from `split`, or from `run` with {format_option('refit', False)}), "
            f"or add {format_option('allow_seen', True)}.",
        )
    return drop_training_rows(test, is_training_row), seen_count


def _report_targets(targets: Targets, test: Interactions, allow_seen: bool) -> None:
    for note in targets.describe_counts():
        log_info(note)
    train = targets.train
    if train is None:
        threshold_note = ", items rated at least the median test rating are relevant"
        log_info(
            f"Without {format_option('train')}, every test user counts as known"
            f"{threshold_note if targets.relevant == 'liked' else ''}, and there is no popularity baseline."
        )
        return
    unevaluated_count = int(np.count_nonzero(test.user_counts)) - len(targets.evaluated_users)
    if targets.relevant == "liked" and unevaluated_count:
        log_info(
            f"Left out: {format_count(unevaluated_count, 'user')} with no liked test item. "
            f"With {format_option('relevant', 'all')}, every test item is a target."
        )
    if len(targets.known_users) == 0:
        warn("No user of the training data has a relevant test item, so the ranking metrics are empty.")
    elif len(targets.known_users) < MIN_INTERVAL_USER_COUNT:
        log_info(f"No intervals: they need {MIN_INTERVAL_USER_COUNT} test users who have training rows.")
    repeated_count = targets.counts["repeated_targets"]
    if targets.repeats and repeated_count and not allow_seen and get_order_column(train, test) is None:
        warn(
            f"The training data has the pairs of {format_count(repeated_count, 'target')}. "
            "With no times or positions, repeats cannot be told from rows that the model was fitted on, "
            f"which would inflate the metrics. If they are repeats, add {format_option('allow_seen', True)}."
        )


def _evaluate_ratings(
    result: Evaluation,
    system: System,
    references: Mapping[str, System],
    train: Interactions | None,
    test: Ratings,
) -> Evaluation:
    if isinstance(system, ExternalOutput):
        predictions, counts = align_predictions(system, test, train)
        result = replace(result, counts=counts)
    else:
        intervals = system.predict_intervals(*system.encode(test), test.timestamps)
        predictions = intervals.mean
        result = replace(
            result,
            coverage=float(is_within_interval(test.values, intervals).mean()),
            calibration=compute_calibration_table(test.values, intervals),
        )
    result = _add_rating_metrics(result, train, test, predictions)
    reference_predictions = {
        label: predict_reference(reference, train, test)
        for label, reference in references.items()
        if can_predict_ratings(reference)
    }
    if not reference_predictions:
        return result
    squared_errors = sum_squared_errors_by_user(test, {"model": predictions} | reference_predictions)
    differences = compute_rmse_differences(squared_errors, ["model", *reference_predictions], seed=0)
    errors = pl.DataFrame(
        {"against": label} | compute_rating_metrics(test.values, predicted)
        for label, predicted in reference_predictions.items()
    )
    gains = differences.filter(model="model").select("gain", "low", "high")
    return replace(result, rmse_differences=errors.drop("n").hstack(gains))


def _add_rating_metrics(
    result: Evaluation, train: Interactions | None, test: Ratings, predictions: Array
) -> Evaluation:
    result = replace(result, **compute_rating_metrics(test.values, predictions))
    if train is None:
        return result
    statuses = compute_cold_start_status(train, *encode_ratings(test, train))
    status_rows = []
    for status in np.flatnonzero(np.bincount(statuses))[::-1]:
        has_status = statuses == status
        status_metrics = compute_rating_metrics(test.values[has_status], predictions[has_status])
        status_rows.append({"basis": COLD_START_STATUSES[status], **status_metrics})
    return replace(result, by_basis=pl.DataFrame(status_rows))


def _add_ranking_metrics(
    result: Evaluation, targets: Targets, lists: dict[str, RankedLists], cutoffs: list[int]
) -> Evaluation:
    rows: dict[str, list[dict[str, Any]]] = {
        "ranking": [],
        "intervals": [],
        "differences": [],
        "by_group": [],
    }
    for k in cutoffs:
        user_metrics = {}
        for name in lists:
            scores = score_lists(targets, lists[name], k)
            key = {"ranking": name, "k": k}
            user_metrics[name] = scores.by_user.metrics
            rows["ranking"].append(key | scores.summary)
            rows["by_group"] += [key | row for row in scores.summarize_groups()]
            rows["intervals"] += [
                key | {"metric": metric} | estimate._asdict() for metric, estimate in scores.estimates.items()
            ]
        model_metrics = user_metrics.pop("model")
        for name, metric in product(user_metrics, USER_METRICS):
            gains = model_metrics[metric] - user_metrics[name][metric]
            gain, low, high = estimate_mean(gains, minimum=-1.0)
            rows["differences"].append(
                {"against": name, "k": k, "metric": metric, "gain": gain, "low": low, "high": high}
            )
    tables: dict[str, Any] = {name: build_metric_table(rows[name]) for name in rows if rows[name]}
    return replace(result, **tables, counts=targets.counts | result.counts)
