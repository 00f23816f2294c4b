"""Fit the two-stage ranker: signals on a part of the log, the network on the rest, then signals on all."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from palate.models.item_item.model import ItemItemModel
from palate.models.reranker.config import LARGE_EVENT_COUNT, choose_config, choose_weighting
from palate.models.reranker.examples import build_examples, concatenate_examples
from palate.models.reranker.features import FeatureExtractor
from palate.models.reranker.histories import Histories
from palate.models.reranker.holdout import (
    Fold,
    QueryRanges,
    hold_out_last_baskets,
    hold_out_random_events,
    hold_out_time_windows,
    plan_time_windows,
)
from palate.models.reranker.item_statistics import infer_reference_item_count
from palate.models.reranker.kernels import NumbaBackend
from palate.models.reranker.model import Reranker
from palate.models.reranker.network import RankingNetwork
from palate.models.reranker.network_training import TrainingSet, fit_network
from palate.models.reranker.signal_training import SignalFitter, TrainingLog
from palate.parameters import Effort
from palate.utils.arrays import Array
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.progress import track_progress

type EASEFitter = Callable[[Histories], ItemItemModel]

_MIN_TRAINING_QUERY_COUNT = 200
_BATCH_QUERY_COUNT = 256
_SIGNAL_REFIT_SHARE = 0.03  # An update fits the signals again once this share of the events is new.
_ALWAYS_REFIT_EVENT_COUNT = 200_000


def fit_reranker(
    log: TrainingLog,
    ease: ItemItemModel | None,
    fit_ease: EASEFitter,
    effort: Effort,
    seed: int,
    pool: ThreadPool,
) -> Reranker:
    """If `ease` is given, it is a signal, and `fit_ease` fits the same to the part that is not held out."""
    histories = log.histories
    config = choose_config(effort, histories, len(log), log.item_count, log.active_item_count)
    generator = np.random.default_rng(seed)
    trend_scales: tuple[float, ...] = ()
    first_timestamp = 0
    if histories.timestamps is not None:
        windows, trend_scales = plan_time_windows(histories.timestamps, config.cutoff_count)
        folds = hold_out_time_windows(
            histories, windows, config.query_count, config.session_query_count, generator
        )
        first_timestamp = int(histories.timestamps.min())
    elif histories.is_ordered:
        folds = [hold_out_last_baskets(histories, config.query_count, generator)]
    else:
        folds = [hold_out_random_events(histories, config.query_count // 3, generator)]
    weighting = choose_weighting(histories, config.window_length, trend_scales)
    # User neighbors added nothing to trends or to EASE, and are slow on a large log.
    uses_user_index = not trend_scales and ease is None and len(log) <= LARGE_EVENT_COUNT
    fitter = SignalFitter(
        log, weighting, trend_scales, uses_user_index, log.active_item_count, config, seed, pool
    )

    network = session_network = None
    with track_progress("Fitting the ranker", 2, "steps") as advance_progress:
        if max(map(_count_queries, _group_queries(folds))) >= _MIN_TRAINING_QUERY_COUNT:
            network, session_network = _fit_networks(fitter, folds, None if ease is None else fit_ease)
        advance_progress(1)
        signals = fitter.fit_signals(None, ease)
        advance_progress(1)
    extractor = FeatureExtractor(
        weighting, signals, fitter.compute_statistics(None), log.is_repeat is not None
    )
    return Reranker(
        extractor,
        network,
        session_network,
        config.candidate_count,
        trend_scales,
        first_timestamp,
        len(log),
        len(log),
    )


def update_reranker(
    reranker: Reranker,
    log: TrainingLog,
    previous_event_counts: Array,
    ease: ItemItemModel | None,
    is_extension: bool,
    effort: Effort,
    seed: int,
    pool: ThreadPool,
) -> Reranker:
    """Keep the networks. The item statistics always follow `log`, and the other signals once they are stale.

    Args:
        previous_event_counts: The `event_counts` of the log before the update.
        is_extension: Whether `log` has all earlier events, with the same item indices.
    """
    extractor = reranker.extractor
    # The features depend on the graph's sizes, the rank and the reference item count, which are kept.
    config = choose_config(
        effort, log.histories, reranker.network_event_count, log.item_count, log.active_item_count
    )
    fitter = SignalFitter(
        log,
        extractor.weighting,
        reranker.trend_scales,
        extractor.signals.user_index is not None,
        infer_reference_item_count(extractor.statistics, previous_event_counts),
        config._replace(rank=extractor.signals.embeddings.directions.shape[1]),
        seed,
        pool,
    )
    is_stale = len(log) > (1 + _SIGNAL_REFIT_SHARE) * reranker.signal_event_count
    if is_extension and len(log) == previous_event_counts.sum():
        signals = fitter.extend_signals(extractor.signals, ease)
    elif is_extension and not is_stale and len(log) > _ALWAYS_REFIT_EVENT_COUNT:
        signals = fitter.connect_isolated_items(fitter.extend_signals(extractor.signals, ease))
    else:
        signals = fitter.fit_signals(None, ease)
        reranker = replace(reranker, signal_event_count=len(log))
    return replace(
        reranker, extractor=replace(extractor, signals=signals, statistics=fitter.compute_statistics(None))
    )


def _fit_networks(
    fitter: SignalFitter, folds: list[Fold], fit_ease: EASEFitter | None
) -> tuple[RankingNetwork | None, RankingNetwork | None]:
    """Return the main and the session network.

    The collaborative signals are fitted once, at the earliest cutoff. Fitting them at each gained nothing.
    """
    log = fitter.log
    histories = log.histories
    is_known = histories.lags >= np.repeat(histories.indptr[1:] - folds[0].known_stops, histories.lengths)
    ease = None if fit_ease is None else fit_ease(histories.select_events(is_known))
    signals = fitter.fit_signals(is_known, ease)
    backend = NumbaBackend(ease)
    extractors = [
        FeatureExtractor(fitter.weighting, signals, statistics, log.is_repeat is not None)
        for statistics in fitter.pool.map(fitter.compute_statistics, folds)
    ]

    def fit_to_queries(queries_by_fold: list[QueryRanges]) -> RankingNetwork | None:
        if _count_queries(queries_by_fold) < _MIN_TRAINING_QUERY_COUNT:
            return None
        jobs = []
        for extractor, queries in zip(extractors, queries_by_fold, strict=True):
            # Batches of similar lengths need little padding.
            by_length = np.argsort(queries.cuts - queries.starts, kind="stable")
            batches = make_batch_slices(len(by_length), _BATCH_QUERY_COUNT)
            jobs += [(extractor, queries.select_rows(by_length[rows])) for rows in batches]

        def run_job(number: int) -> TrainingSet | None:
            extractor, queries = jobs[number]
            generator = np.random.default_rng([fitter.seed, number])
            candidate_count = fitter.config.candidate_count
            return build_examples(
                extractor, backend, histories, log.is_target, queries, candidate_count, generator
            )

        parts = [part for part in fitter.pool.map(run_job, range(len(jobs))) if part is not None]
        if sum(len(part.labels) for part in parts) < _MIN_TRAINING_QUERY_COUNT:
            return None
        return fit_network(concatenate_examples(parts), fitter.config.network, fitter.seed, fitter.pool)

    main_queries, session_queries = _group_queries(folds)
    return fit_to_queries(main_queries), fit_to_queries(session_queries)


def _group_queries(folds: list[Fold]) -> tuple[list[QueryRanges], list[QueryRanges]]:
    """Return the main and the session queries of each fold."""
    session_queries = [fold.session_queries for fold in folds if fold.session_queries is not None]
    return [fold.queries for fold in folds], session_queries


def _count_queries(queries_by_fold: list[QueryRanges]) -> int:
    return sum(len(queries.starts) for queries in queries_by_fold)
