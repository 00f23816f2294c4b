"""The report's queries about models, answered from the registry and the models' capabilities."""

from palate.evaluation.comparison import FoldResult
from palate.model import Model
from palate.models.bias.model import BiasModel
from palate.models.registry import DEFAULT_RATING_MODEL, MODEL_SPECS
from palate.utils.arrays import FloatArray

POPULARITY_MODEL = "popular"
TRENDING_MODEL = "trending"


def is_baseline(model_name: str) -> bool:
    return MODEL_SPECS[model_name].is_baseline


def is_random_baseline(model_name: str) -> bool:
    return MODEL_SPECS[model_name].is_random


def can_rank_items(model_name: str) -> bool:
    """Return whether the model's predictions depend on the item."""
    return MODEL_SPECS[model_name].depends_on_item


def get_default_model(fold: FoldResult) -> Model | None:
    """Return the model whose calibration, top-N quality and embeddings are reported, if it was fitted."""
    return fold.models.get(DEFAULT_RATING_MODEL)


def get_bias_models(fold: FoldResult) -> dict[str, BiasModel]:
    bias_models = {name: model.capabilities.bias_model for name, model in fold.models.items()}
    return {name: bias_model for name, bias_model in bias_models.items() if bias_model is not None}


def get_regularized_bias_model(fold: FoldResult) -> BiasModel | None:
    return next(
        (model for name, model in get_bias_models(fold).items() if MODEL_SPECS[name].accepts_penalty), None
    )


def find_largest_bias_model(fold: FoldResult) -> BiasModel | None:
    """Return the first baseline with the most bias terms, or None if none has a term."""
    candidates = [bias_model for bias_model in get_bias_models(fold).values() if bias_model.terms]
    return max(candidates, key=lambda bias_model: len(bias_model.terms), default=None)


def predict_unclipped(model: Model, fold: FoldResult) -> FloatArray:
    """Predict the test rows without clipping to the rating scale."""
    return model.predictor.predict(fold.user_indices, fold.item_indices, fold.test.timestamps).mean
