"""The Method section: data source, split, formulas, metrics, limitations and the reproducing command."""

import os
from collections.abc import Mapping, Sequence
from datetime import date

from palate.data.interactions import Interactions
from palate.data.source import Source
from palate.models.registry import MODEL_SPECS
from palate.report.formatting import format_source_name, format_source_notes
from palate.report.study import Section

# Any other collection may be data, which the page must not reproduce.
_COLLECTION_OPTIONS = ("models", "columns", "scale")
_METRIC_DEFINITIONS = [
    "With e = prediction − rating, MSE is the mean of e², RMSE its square root, and MAE the mean of |e|.",
    "Seconds are for fitting the predictor alone, on small data while another fit shares the cores. "
    "The first fit after installing also compiles the sampler.",
    "nDCG, recall and precision count the liked test items in the top 10; nDCG discounts lower ranks.",
]
_RANKING_METRIC_DEFINITIONS = [
    "A user's targets are the distinct items of their test rows; with ratings, those that they liked. "
    "A listed target is a hit. Every item is a candidate, and each metric but coverage is a mean over users.",
    "Precision is hits over 10, and recall is hits over targets. "
    "The hit rate is the share of users with a hit.",
    "nDCG weights a hit at rank r by 1 / log₂(r + 1), and divides by the best possible sum. "
    "MRR is 1 / r for the first hit, or 0.",
    "Coverage is the share of all items that are in some list.",
    "Seconds are for fitting, on small data while another fit shares the cores.",
]
_EVENT_LIMITATIONS = [
    "A log records what people did with the items that they were shown, not what they would prefer.",
    "A missing event is not a dislike.",
]
_RANKING_LIMITATIONS = [
    "A listed item that the user never reached counts as a miss, which favours popular and familiar items.",
    "The intervals reflect the sampling of test users, not of training rows.",
]
_DATA_LIMITATIONS = [
    "People choose what they rate, so means describe those who chose an item, not everybody.",
    "A mean over a few ratings is mostly noise. Read each mean with its count.",
]
_MODEL_LIMITATIONS = [
    "Errors are measured on items that people chose to rate, and may be larger on others.",
    "The intervals reflect the sampling of test users, not of training rows.",
    "A recommended item that the user never rated counts as a miss, which favours popular items.",
]
_DESCRIPTION_BY_SPLIT = {
    "random": "Test rows were drawn at random.",
    "stratified": "Test rows were drawn at random within each rating value.",
    "per-user": "The same share of each user's rows was drawn for testing.",
    "time": "Test rows all come after the training rows in time.",
    "last": "The test rows are each user's last event or basket.",
    "capstone": "Test rows were drawn as in the HarvardX capstone, and hold no unknown user or item.",
    "holdout": "The test rows were given separately.",
}


def build_section(
    data: Interactions,
    command: str,
    split_name: str | None,
    model_names: Sequence[str] = (),
    fit_notes: Sequence[str] = (),
) -> Section:
    bullet_lists = {"Data": _describe_source(data.source, data.row_noun)}
    if split_name is not None:
        bullet_lists["Split and fitting"] = [_DESCRIPTION_BY_SPLIT[split_name], *fit_notes]
    limitations = list(_DATA_LIMITATIONS if data.feedback == "explicit" else _EVENT_LIMITATIONS)
    if model_names:
        predicts_ratings = any(MODEL_SPECS[name].predicts_ratings for name in model_names)
        heading = (
            "What each model predicts for user u and item i"
            if predicts_ratings
            else "What each model ranks by"
        )
        bullet_lists[heading] = [f"`{name}`: {MODEL_SPECS[name].formula}" for name in model_names]
        bullet_lists["Metrics"] = list(
            _METRIC_DEFINITIONS if predicts_ratings else _RANKING_METRIC_DEFINITIONS
        )
        limitations += _MODEL_LIMITATIONS if predicts_ratings else _RANKING_LIMITATIONS
        if split_name not in ("time", "holdout"):
            limitations.append(
                f"This split lets a model train on {data.row_noun}s that are later than those it predicts. "
                "A split by time is harder, and closer to production use."
            )
    bullet_lists["Limitations"] = limitations
    return Section("Method", bullet_lists=bullet_lists, command=command)


def describe_fitting(
    data: Interactions, split_name: str, saved_name: str, *, clip: bool, refit: bool
) -> list[str]:
    notes = []
    if MODEL_SPECS[saved_name].predicts_ratings:
        notes.append(f"Predictions are {'clipped' if clip else 'not clipped'} to the scale.")
    elif split_name == "last" and data.timestamps is not None:
        notes.append(
            "This split has no common present, so the evaluated models see each user's order, but no times."
        )
    elif split_name not in ("time", "last", "holdout") and data.is_ordered:
        notes.append(
            "Test rows lie between training rows, so the evaluated models see no times and no order."
        )
    saved_model = f"the fit of `{saved_name}` that was evaluated here"
    if refit:
        saved_model = f"`{saved_name}` refitted on all rows"
    return [*notes, f"Metrics come from fits on the training rows. The saved model is {saved_model}."]


def format_python_call(function_name: str, data: object, keywords: Mapping[str, object]) -> str:
    """Return the source code of a call. In-memory data appears as a variable name, and None is omitted."""
    arguments = [_format_argument("ratings", data)]
    arguments += [
        f"{name}={_format_argument(name, value)}" for name, value in keywords.items() if value is not None
    ]
    return f"palate.{function_name}({', '.join(arguments)})"


def _format_argument(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, date):
        return repr(value.isoformat())
    is_scalar = isinstance(value, str | int | float)
    is_option_collection = name in _COLLECTION_OPTIONS and isinstance(value, tuple | list | dict)
    return repr(value) if is_scalar or is_option_collection else name


def _describe_source(source: Source, row_noun: str) -> list[str]:
    if source.simulated:
        lines = [f"These {row_noun}s are simulated, and say nothing about real people."]
    else:
        lines = [f"Read from {format_source_name(source)}."]
    if source.citation:
        lines.append(source.citation)
    return lines + format_source_notes(source)
