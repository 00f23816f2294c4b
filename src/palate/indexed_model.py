"""A fitted model with the indexes and argument parsers that its queries share, each built on first use."""

from functools import cached_property

from palate.arguments.conditions import ConditionParser
from palate.arguments.item_filters import ItemFilterParser
from palate.arguments.queries import QueryParser
from palate.catalog.catalog import Catalog
from palate.data.ratings import Ratings, Scale
from palate.models.family import Capabilities
from palate.models.fitted import FittedModel
from palate.models.item_item.model import ItemItemModel
from palate.models.relevance import RatingOpinions, RelevanceThreshold
from palate.models.similarity import create_cooccurrence_similarity
from palate.ranking.baskets import BasketSimilarity, build_baskets
from palate.ranking.filters import are_repeats_common
from palate.ranking.item_vectors import build_item_vectors
from palate.ranking.similarity import NeighborFinder
from palate.ranking.top_n import TopNRanker
from palate.utils.arrays import FloatArray


class IndexedModel(FittedModel):
    @cached_property
    def capabilities(self) -> Capabilities:
        return self.spec.import_family().build_capabilities(self.components, self.ratings)

    @cached_property
    def ranker(self) -> TopNRanker:
        return TopNRanker(self.ratings)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.ratings)

    @property
    def item_item(self) -> ItemItemModel | None:
        return self.capabilities.item_item

    @property
    def allows_repeats(self) -> bool:
        """The default of `repeats`: True for an event log in which repeats are common."""
        return are_repeats_common(self.ratings)

    @property
    def _ranks_by_interactions(self) -> bool:
        return self.capabilities.interaction_scorer is not None or self.capabilities.predictor is None

    @property
    def _clip_scale(self) -> Scale | None:
        return self.ratings.scale if self.clip and isinstance(self.ratings, Ratings) else None

    @cached_property
    def _opinions(self) -> RatingOpinions | None:
        if not isinstance(self.ratings, Ratings):
            return None
        threshold = None if self.item_item is None else self.item_item.relevance_threshold
        threshold = threshold or RelevanceThreshold.from_ratings(self.ratings.values)
        return RatingOpinions(self.ratings.scale, threshold.min_relevant_rating)

    @property
    def _query_parser(self) -> QueryParser:
        return QueryParser(self.ranker, self.catalog, lambda: self._opinions)

    @cached_property
    def _filter_parser(self) -> ItemFilterParser:
        return ItemFilterParser(self.catalog, ConditionParser(self.catalog))

    @cached_property
    def _neighbor_finder(self) -> NeighborFinder:
        similarity = self.capabilities.similarity or create_cooccurrence_similarity(self.ratings)
        return NeighborFinder(self.ranker, similarity)

    @cached_property
    def _basket_finder(self) -> NeighborFinder:
        baskets = build_baskets(self.ratings)
        return NeighborFinder(self.ranker, BasketSimilarity.from_baskets(baskets, len(self.ratings.items)))

    @cached_property
    def _diversity_vectors(self) -> FloatArray:
        return build_item_vectors(self.ratings, self.capabilities.item_embeddings)
