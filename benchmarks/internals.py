"""The only module here that imports from Palate's internal packages: what no public call offers."""

import palate
from palate.data.splitting import SPLIT_METHODS, split_by_holdout
from palate.models.relevance import RelevanceThreshold
from palate.utils.arrays import MISSING_TIMESTAMP, UNKNOWN_INDEX
from palate.utils.files import check_output_directory
from palate.utils.progress import Reporter, use_reporter

__all__ = [
    "MISSING_TIMESTAMP",
    "SPLIT_METHODS",
    "UNKNOWN_INDEX",
    "Reporter",
    "check_output_directory",
    "compute_min_relevant_rating",
    "split_by_holdout",
    "use_reporter",
]


def compute_min_relevant_rating(train: palate.Ratings) -> float:
    return RelevanceThreshold.from_ratings(train.values).min_relevant_rating
