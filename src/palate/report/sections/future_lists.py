"""Top-N quality of a rating model on the latest ratings, beside the `trending` baseline."""

from palate.data import splitting
from palate.data.ratings import Ratings
from palate.evaluation.comparison import FoldResult
from palate.evaluation.confidence import MIN_INTERVAL_USER_COUNT
from palate.evaluation.ranking_comparison import score_rankers
from palate.evaluation.targets import build_targets
from palate.exceptions import PalateError
from palate.model import Model
from palate.models.registry import DEFAULT_RATING_MODEL
from palate.report.formatting import format_number
from palate.report.model_inspection import TRENDING_MODEL
from palate.report.sections import ranker_comparison
from palate.report.sections.recommendations import MAX_EVALUATED_USERS
from palate.report.study import Section
from palate.training import fit_models
from palate.utils.progress import Reporter, log_info, use_reporter

_TITLE = "Future"
_TEST_FRACTION = 0.1
_TOO_FEW_USERS = f"under {MIN_INTERVAL_USER_COUNT} users with earlier ratings like a new item in that period"


def build_section(ratings: Ratings, seed: int, threads: int | None) -> Section:
    """Split `ratings` by time, and evaluate a quick fit of the default model."""
    if ratings.timestamps is None:
        return _make_omitted_section("the ratings have no times")
    try:
        with use_reporter(Reporter()):  # Its warnings would read as if they were about the main split.
            train, test = splitting.split_interactions(ratings, "time", _TEST_FRACTION, seed)
    except PalateError:
        return _make_omitted_section("the ratings cannot be split by time")
    if not _has_enough_users(train, test):
        return _make_omitted_section(_TOO_FEW_USERS)
    log_info(
        f"Fitting {DEFAULT_RATING_MODEL} quickly on the earlier ratings, to test its lists on the latest."
    )
    (model,) = fit_models(train, [DEFAULT_RATING_MODEL], effort="quick", seed=seed, threads=threads)
    introduction = (
        "Lists are used to choose what comes next. So the latest tenth of the ratings is held out here, and "
        f"{DEFAULT_RATING_MODEL} is fitted once more on the rest, at the effort “quick”."
    )
    return _compare_with_trending(model, test, introduction, seed, threads)


def build_section_from_fold(fold: FoldResult, seed: int, threads: int | None) -> Section:
    """Evaluate the default model of `fold`, which is already split by time."""
    if not _has_enough_users(fold.train, fold.test):
        return _make_omitted_section(_TOO_FEW_USERS)
    introduction = "The test ratings of this report all come after the training ratings."
    return _compare_with_trending(fold.models[DEFAULT_RATING_MODEL], fold.test, introduction, seed, threads)


def _make_omitted_section(reason: str) -> Section:
    return Section(_TITLE, omissions=[f"Lists are not tested on the latest ratings: {reason}."])


def _has_enough_users(train: Ratings, test: Ratings) -> bool:
    try:
        return len(build_targets(train, test).known_users) >= MIN_INTERVAL_USER_COUNT
    except PalateError:  # No test rating is liked.
        return False


def _compare_with_trending(
    model: Model, test: Ratings, introduction: str, seed: int, threads: int | None
) -> Section:
    (trending,) = fit_models(model.ratings, [TRENDING_MODEL], seed=seed, threads=threads)
    models = {model.name: model, trending.name: trending}
    comparison = score_rankers(
        model.ratings, test, models, max_user_count=MAX_EVALUATED_USERS, seed=seed, threads=threads
    )
    ndcg_by_model = dict(comparison.table.select("model", "ndcg").rows())
    finding = (
        f"On the latest ratings, lists from `{model.name}` score an nDCG of "
        f"{format_number(ndcg_by_model[model.name])}, against {format_number(ndcg_by_model[trending.name])} "
        f"for `{trending.name}`."
    )
    better_name, worse_name = comparison.ranked_names
    if ndcg_by_model[better_name] > ndcg_by_model[worse_name]:
        gain = ranker_comparison.describe_gain(comparison, better_name, worse_name)
        finding += f" `{better_name}` leads by {gain}."
    report_items = [
        ranker_comparison.tabulate_metrics(comparison, "future_quality"),
        ranker_comparison.plot_ndcg(comparison, "future_ndcg"),
    ]
    return Section(_TITLE, introduction, report_items, [finding], list(comparison.last_fold.notes))
