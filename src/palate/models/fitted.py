"""A fitted model as data: what a model file holds, and what an update replaces."""

from dataclasses import dataclass, field
from typing import Any

from palate.data.interactions import Interactions
from palate.models.base import Components
from palate.models.registry import MODEL_SPECS, ModelSpec


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    name: str
    ratings: Interactions  # The training data.
    components: Components
    clip: bool
    fit_metadata: dict[str, Any]
    update_count: int = field(default=0, kw_only=True)  # The updates that changed the data since the fit.

    @property
    def spec(self) -> ModelSpec:
        return MODEL_SPECS[self.name]
