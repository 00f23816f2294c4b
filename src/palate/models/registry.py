"""The models that users can name. This module imports no library, so `palate --help` can use it.

To add a model, write a module that implements `ModelFamily` and add a `ModelSpec` for it.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

if TYPE_CHECKING:
    from palate.models.family import ModelFamily


class ModelSpec(NamedTuple):
    """One entry of the registry.

    Attributes:
        family_module: The module that fits, updates and loads the model. It is imported on first use.
        formula: What the model computes for user u and item i, as the report shows it.
        feedback: The kinds of data that the model accepts: "explicit" (ratings), "implicit" (event logs).
        save_priority: Of the models that `run` compares, it saves the first with the highest priority.
        has_checkpoint: Whether a long fit saves its state, and so needs a checkpoint path of its own.
    """

    name: str
    family_module: str
    formula: str
    feedback: tuple[str, ...] = ("explicit",)
    save_priority: int = 0
    has_checkpoint: bool = False
    accepts_penalty: bool = False
    uses_user_features: bool = False
    is_baseline: bool = False
    depends_on_item: bool = True
    is_random: bool = False

    @property
    def predicts_ratings(self) -> bool:
        """Whether the model is one that `run` compares by rating error. The others are for ranking."""
        return "implicit" not in self.feedback

    def import_family(self) -> ModelFamily:
        return cast("ModelFamily", import_module(self.family_module))


_BIAS = "palate.models.families.bias"
_FACTORIZATION = "palate.models.families.factorization"
_POPULARITY = "palate.models.families.popularity"
_NEIGHBORHOOD = "palate.models.families.neighborhood"
_ANY_FEEDBACK = ("explicit", "implicit")

_SPECS = (
    ModelSpec(
        "random",
        _BIAS,
        "a training rating drawn at random, so each value comes as often as it was given.",
        save_priority=10,
        is_baseline=True,
        depends_on_item=False,
        is_random=True,
    ),
    ModelSpec(
        "mean",
        _BIAS,
        "μ, the mean of the training ratings.",
        save_priority=20,
        is_baseline=True,
        depends_on_item=False,
    ),
    ModelSpec(
        "item",
        _BIAS,
        "μ + b(i), where b(i) is the mean of r − μ over the item's ratings.",
        save_priority=30,
        is_baseline=True,
    ),
    ModelSpec(
        "item-user",
        _BIAS,
        "μ + b(i) + b(u), where b(u) is the mean of r − μ − b(i) over the user's ratings.",
        save_priority=40,
        is_baseline=True,
    ),
    ModelSpec(
        "item-user-time",
        _BIAS,
        "μ + b(i) + b(u) + b(t), where t is the 30-day months since the item's first rating.",
        save_priority=50,
        is_baseline=True,
    ),
    ModelSpec(
        "item-user-time-genre",
        _BIAS,
        "μ + b(i) + b(u) + b(t) + b(g), where g is the item's combination of genres.",
        save_priority=60,
        is_baseline=True,
    ),
    ModelSpec(
        "regularised",
        _BIAS,
        "μ + b(i) + b(u), where each effect is its sum of residuals over n + λ, not over n.",
        save_priority=70,
        is_baseline=True,
        accepts_penalty=True,
    ),
    ModelSpec(
        "mf",
        _FACTORIZATION,
        "μ + b(i) + b(u) + U(u) · V(i), with latent factors U and V, averaged over a Gibbs sampler's draws.",
        save_priority=80,
        has_checkpoint=True,
    ),
    ModelSpec(
        "bayes",
        _FACTORIZATION,
        "as `mf`, but each vector's prior follows from what the user rated, who rated the item, and any "
        "features; noise differs by user and item; and times add effects.",
        save_priority=90,
        has_checkpoint=True,
        uses_user_features=True,
    ),
    ModelSpec(
        "popular",
        _POPULARITY,
        "the item's number of events.",
        _ANY_FEEDBACK,
        save_priority=1,
        is_baseline=True,
    ),
    ModelSpec(
        "trending",
        _POPULARITY,
        "the item's number of events, each halved per half-life of age; the half-life best predicts the "
        "latest training events.",
        _ANY_FEEDBACK,
        save_priority=2,
        is_baseline=True,
    ),
    ModelSpec(
        "repeat",
        _POPULARITY,
        "the user's own events of the item, with the same kind of decay; then `trending`.",
        _ANY_FEEDBACK,
        save_priority=3,
        is_baseline=True,
    ),
    ModelSpec(
        "item-knn",
        _NEIGHBORHOOD,
        "the sum of the item's cosine similarities to the user's items, over each item's nearest neighbours.",
        _ANY_FEEDBACK,
        save_priority=4,
        is_baseline=True,
    ),
    ModelSpec(
        "ease",
        _NEIGHBORHOOD,
        "the sum of ridge regression weights from the user's items to the item.",
        _ANY_FEEDBACK,
        save_priority=5,
        is_baseline=True,
    ),
    ModelSpec(
        "hybrid",
        "palate.models.families.hybrid",
        "a neural network's probability that the user takes the item, from item-to-item signals, trends and "
        "repeats.",
        _ANY_FEEDBACK,
        save_priority=85,
        has_checkpoint=True,
        uses_user_features=True,
    ),
)

DEFAULT_RATING_MODEL = "bayes"
DEFAULT_RANKING_MODEL = "hybrid"
MODEL_SPECS = {spec.name: spec for spec in _SPECS}
MODEL_NAMES = tuple(MODEL_SPECS)
RATING_MODEL_NAMES = tuple(spec.name for spec in _SPECS if spec.predicts_ratings)
RANKING_MODEL_NAMES = tuple(spec.name for spec in _SPECS if not spec.predicts_ratings)


def get_default_model_name(feedback: str) -> str:
    return DEFAULT_RATING_MODEL if feedback == "explicit" else DEFAULT_RANKING_MODEL


def get_compared_names(feedback: str) -> tuple[str, ...]:
    """Return the models that `run` compares by default."""
    return RATING_MODEL_NAMES if feedback == "explicit" else RANKING_MODEL_NAMES


def select_model_to_save(names: Iterable[str]) -> str:
    return max(names, key=lambda name: MODEL_SPECS[name].save_priority)
