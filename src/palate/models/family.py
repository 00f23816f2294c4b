"""The interface between the registry and a family of models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from palate.models.base import Components, FitOptions, ItemSimilarity, RatingPredictor
from palate.models.scorer import Scorer
from palate.utils.arrays import Array, FloatArray

if TYPE_CHECKING:
    from palate.data.interactions import Interactions
    from palate.data.merge import InteractionsChange
    from palate.data.ratings import Ratings
    from palate.models.bias.model import BiasModel
    from palate.models.item_item.model import ItemItemModel

type Sections = Mapping[str, dict[str, Array]]  # The tensors of each component, by section name.


@dataclass(frozen=True, eq=False)
class Capabilities:
    """What a fitted model can do. Only `scorer` is required."""

    scorer: Scorer  # The default ranking.
    cold_start_scorer: Scorer | None = None  # Replaces `scorer` for an empty history.
    interaction_scorer: Scorer | None = None  # For `by="watch"`.
    rating_scorer: Scorer | None = None  # For `by="rating"`.
    negated_rating_scorer: Scorer | None = None  # For `worst=True`.
    predictor: RatingPredictor | None = None
    similarity: ItemSimilarity | None = None  # None selects co-occurrence.
    item_embeddings: FloatArray | None = None  # Shape (item_count, rank).
    # Diagnostics for the report.
    bias_model: BiasModel | None = None
    item_item: ItemItemModel | None = None
    learning_curve: Array | None = None  # Rows of sweep, training RMSE and validation RMSE.


class FitContext(NamedTuple):
    """Inputs of a fit that never affect the fitted values."""

    validation_data: Ratings | None = None  # Only for the learning curve.
    used_checkpoints: set[Path] | None = None  # Receives the checkpoint paths, for the caller to delete.


class FitResult(NamedTuple):
    components: Components
    seconds: float


class ModelFamily(Protocol):
    """The functions of a `ModelSpec.family_module`. Only fitting and updating may import Numba.

    A family whose models accept only explicit feedback always receives `Ratings`.
    """

    def fit_components(
        self, names: Sequence[str], ratings: Interactions, options: FitOptions, context: FitContext
    ) -> Iterator[FitResult]:
        """Yield one result per name, in order. The models may share work."""

    def update_components(
        self,
        name: str,
        components: Components,
        before: Interactions,
        change: InteractionsChange,
        options: FitOptions,
    ) -> Components:
        """Return components for `change.ratings`. `options` are those of the original fit."""

    def load_components(self, sections: Sections, ratings: Interactions) -> Components:
        """Invert each component's `to_tensors`. Shapes and indices must be validated."""

    def build_capabilities(self, components: Components, ratings: Interactions) -> Capabilities: ...
