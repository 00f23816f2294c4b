"""The systems that `palate.evaluate` compares with: model names, models, or other systems' output."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from palate.data.interactions import Interactions
from palate.data.ratings import Ratings
from palate.evaluation.external_output import ExternalOutput, align_lists, align_predictions
from palate.evaluation.leakage import find_training_rows, hide_times, infer_split_method, is_random_split
from palate.evaluation.model_lists import generate_model_lists, select_scorer_name
from palate.evaluation.ranking_metrics import RankedLists
from palate.evaluation.targets import Targets, build_targets
from palate.exceptions import InvalidParameterError
from palate.model import Model
from palate.models.registry import MODEL_NAMES, MODEL_SPECS, get_compared_names
from palate.parameters import DataSource
from palate.training import fit_models
from palate.utils.arrays import UNKNOWN_INDEX, FloatArray
from palate.utils.formatting import format_count
from palate.utils.options import format_option
from palate.utils.progress import log_info, warn

type SystemSource = Model | DataSource
type AgainstOption = SystemSource | Sequence[SystemSource] | Mapping[str, SystemSource]
type System = Model | ExternalOutput

_RESERVED_LABELS = ("model", "popularity", "user", "rows")


def label_references(against: AgainstOption | None) -> dict[str, SystemSource]:
    """Return each system by a distinct label: its key, its path as given, or its model name."""
    if against is None:
        return {}
    if isinstance(against, Mapping):
        labeled_sources = [(str(label), source) for label, source in against.items()]
    else:
        sources = against if isinstance(against, list | tuple) else [against]
        labeled_sources = [(_get_default_label(source), source) for source in sources]
    references: dict[str, SystemSource] = {}
    for label, source in labeled_sources:
        while label in references or label in _RESERVED_LABELS:
            label += "'"
        references[label] = source
    return references


def is_model_name(source: SystemSource) -> bool:
    return isinstance(source, str) and source in MODEL_NAMES


def fit_reference(name: str, train: Interactions | None, test: Interactions, threads: int | None) -> Model:
    """Fit the model `name` as `palate.run` would under the split of `train` and `test`."""
    if train is None:
        raise InvalidParameterError(
            "train", f"`{name}` must be fitted to the training data. Add {format_option('train')}."
        )
    if train.feedback not in MODEL_SPECS[name].feedback:
        raise InvalidParameterError(
            "against",
            f"`{name}` predicts ratings, and {train.source.name} is an event log. "
            f"Choose from {', '.join(get_compared_names(train.feedback))}.",
        )
    log_info(f"Fitting {name} to {format_count(len(train), train.row_noun)}.")
    (model,) = fit_models(hide_times(train, infer_split_method(train, test)), [name], threads=threads)
    return model


def check_reference_path(source: DataSource) -> None:
    """A bare word that names no file is more likely a misspelled model name."""
    if isinstance(source, str) and re.fullmatch(r"\w[\w-]*", source) and not Path(source).exists():
        raise InvalidParameterError(
            "against", f"There is no file or model called {source!r}. Choose from {', '.join(MODEL_NAMES)}."
        )


def check_reference_model(
    label: str, model: Model, train: Interactions, test: Interactions, allow_seen: bool
) -> None:
    """Reject a model that was fitted on test rows, and warn of one with other training data."""
    seen_count = int(find_training_rows(model.ratings, test).sum())
    if seen_count and not allow_seen:
        raise InvalidParameterError(
            "against",
            f"{label} was fitted on {format_count(seen_count, 'test row')}, so its metrics would be "
            f"inflated. Fit it to the training data alone, or add {format_option('allow_seen', True)}.",
        )
    if len(model.ratings) != len(train):
        warn(f"{label} was fitted on {len(model.ratings):,} rows, but the training data has {len(train):,}.")


def can_predict_ratings(system: System) -> bool:
    if isinstance(system, ExternalOutput):
        return system.has_predictions
    return system.capabilities.predictor is not None


def predict_reference(system: System, train: Interactions | None, test: Ratings) -> FloatArray:
    if isinstance(system, ExternalOutput):
        return align_predictions(system, test, train)[0]
    return system.predict_intervals(*system.encode(test), test.timestamps).mean


def generate_reference_lists(
    system: System, targets: Targets, test: Interactions, n: int, threads: int | None
) -> RankedLists:
    """Return the lists of `system`, in the indices of `targets`."""
    if isinstance(system, ExternalOutput):
        return align_lists(system, targets)[0]
    # The model may index the same ids in another order.
    model_targets = build_targets(system.ratings, test, relevant=targets.relevant, repeats=targets.repeats)
    scorer_name = select_scorer_name(system, None, is_random_split(system.ratings, test))
    lists = generate_model_lists(system, scorer_name, model_targets, n, threads)
    item_ids = model_targets.items.external_ids
    user_indices = targets.users.encode(model_targets.users.external_ids)[lists.user_indices]
    item_indices = targets.items.extend(item_ids).encode(item_ids)[lists.item_indices]
    is_test_user = user_indices != UNKNOWN_INDEX
    return RankedLists(user_indices[is_test_user], lists.ranks[is_test_user], item_indices[is_test_user])


def _get_default_label(source: SystemSource) -> str:
    if isinstance(source, Model):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "table"
