"""The content component of `bayes` and `hybrid`. A model has one only if it has described new items."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from palate.data.interactions import Interactions, has_metadata
from palate.models.base import Component, Components
from palate.models.content.affinity import ContentAffinity
from palate.models.content.neighbors import ContentNeighbors
from palate.models.content.scorer import NewItemScorer
from palate.models.content.sessions import NewItemSessionScorer
from palate.models.content.similarity import NewItemSimilarity
from palate.models.family import Capabilities, Sections
from palate.models.scorer import Scorer
from palate.models.similarity import create_cooccurrence_similarity, normalize_rows
from palate.utils.arrays import FloatArray
from palate.utils.parallel import make_batch_slices

if TYPE_CHECKING:
    from palate.data.merge import InteractionsChange

_SECTION = "content"
_NEW_ITEMS_PER_BATCH = 256


def fit_content_components(data: Interactions) -> dict[str, Component]:
    is_new = data.item_counts == 0
    if data.catalogue is None or not is_new.any() or not has_metadata(data.catalogue)[is_new].any():
        return {}
    from palate.models.content.training import fit_content_neighbors

    neighbors = fit_content_neighbors(data)
    return {} if neighbors is None else {_SECTION: neighbors}


def update_content_components(
    components: Components, before: Interactions, change: InteractionsChange
) -> dict[str, Component]:
    """Keep the component if the items, their metadata and the set of new items are all unchanged."""
    data = change.ratings
    is_unchanged = (
        _SECTION in components
        and not change.removed_count
        and data.items.external_ids.equals(before.items.external_ids)
        and ((data.item_counts == 0) == (before.item_counts == 0)).all()
        and data.catalogue is not None
        and before.catalogue is not None
        and data.catalogue.equals(before.catalogue)
    )
    return {_SECTION: components[_SECTION]} if is_unchanged else fit_content_components(data)


def load_content_components(sections: Sections, data: Interactions) -> dict[str, Component]:
    if _SECTION not in sections:
        return {}
    return {_SECTION: ContentNeighbors.from_tensors(sections[_SECTION], data)}


def fill_new_item_vectors(vectors: FloatArray, components: Components) -> FloatArray:
    """Return the unit `vectors`, where a new item has the direction of its neighbors' weighted sum."""
    if _SECTION not in components:
        return vectors
    neighbors = cast("ContentNeighbors", components[_SECTION])
    matrix = neighbors.matrix
    vectors = vectors.copy()
    new_items = np.flatnonzero(neighbors.is_new)
    for batch in make_batch_slices(len(new_items), _NEW_ITEMS_PER_BATCH):
        offsets, lengths = matrix.gather_rows(new_items[batch])
        terms = vectors[matrix.indices[offsets]] * neighbors.weights[offsets, None]
        vectors[new_items[batch]] = normalize_rows(np.add.reduceat(terms, np.cumsum(lengths) - lengths))
    return vectors


def add_new_items(capabilities: Capabilities, components: Components, data: Interactions) -> Capabilities:
    """Return `capabilities` with rankers and a similarity that score new items by their content."""
    if _SECTION not in components:
        return capabilities
    neighbors = cast("ContentNeighbors", components[_SECTION])
    affinity = ContentAffinity(neighbors, data)

    def wrap_scorer(scorer: Scorer) -> Scorer:
        return NewItemSessionScorer(NewItemScorer(scorer, affinity, capabilities.predictor), neighbors)

    similarity = capabilities.similarity or create_cooccurrence_similarity(data)
    return replace(
        capabilities,
        scorer=wrap_scorer(capabilities.scorer),
        cold_start_scorer=capabilities.cold_start_scorer and wrap_scorer(capabilities.cold_start_scorer),
        interaction_scorer=capabilities.interaction_scorer and wrap_scorer(capabilities.interaction_scorer),
        similarity=NewItemSimilarity(similarity, neighbors, data),
    )
