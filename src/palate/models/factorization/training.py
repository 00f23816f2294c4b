"""Fits `bayes` and `mf`: configure the sampler, prepare its inputs, run it and average its samples."""

import tempfile
from contextlib import ExitStack
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from palate import __version__
from palate.data.ratings import Ratings
from palate.gibbs.checkpoint import Checkpoint
from palate.gibbs.config import SamplerConfig
from palate.gibbs.cpu.backend import CPUBackend
from palate.gibbs.cpu.executor import ShardExecutor, ThreadExecutor
from palate.gibbs.cpu.ray_executor import open_ray_executor
from palate.gibbs.sampler import GibbsSampler
from palate.models.base import FitOptions
from palate.models.factorization.configuration import DatasetSize, estimate_memory_bytes, make_sampler_config
from palate.models.factorization.learning_curve import LearningCurveCallback
from palate.models.factorization.model import FactorizationModel
from palate.models.factorization.posterior import finalize_posterior
from palate.models.factorization.stacking import Corrections, fit_corrections
from palate.models.factorization.temporal_training import spans_multiple_days
from palate.models.factorization.training_data import TrainingData, prepare_training_data
from palate.utils.memory import require_memory
from palate.utils.options import format_option
from palate.utils.parallel import open_thread_pool
from palate.utils.progress import log_info, track_progress
from palate.utils.ray_workers import ClusterError, WorkerLostError


def fit_factorization(
    ratings: Ratings,
    options: FitOptions,
    use_extensions: bool,
    validation_data: Ratings | None = None,
    used_checkpoints: set[Path] | None = None,
) -> FactorizationModel:
    """Fit Bayesian matrix factorization by Gibbs sampling.

    Args:
        use_extensions: True fits `bayes`, with side features, implicit feedback and time effects. False fits
            `mf`.
        validation_data: Validation ratings for the learning curve. They do not affect the fit.
        used_checkpoints: Receives the paths of the checkpoint files, which the caller deletes.
    """
    size = DatasetSize(
        rating_count=len(ratings),
        user_count=int(ratings.user_indices.max()) + 1,
        item_count=int(ratings.item_indices.max()) + 1,
        use_time_effects=use_extensions and spans_multiple_days(ratings),
    )
    config = make_sampler_config(size, options, use_extensions)
    hint = f"Use a lower {format_option('rank')} or {format_option('effort')}, or a larger machine."
    holds_state = options.cluster in (None, "local")
    require_memory(estimate_memory_bytes(size, config, holds_state), f"A fit of rank {config.rank}", hint)
    corrections = Corrections()
    if use_extensions and options.effort == "best":
        pilot_options = FitOptions(seed=options.seed, threads=options.threads)
        fit_pilot = partial(fit_factorization, options=pilot_options, use_extensions=True)
        corrections = fit_corrections(
            ratings, fit_pilot, size.use_time_effects, options.seed, options.threads
        )
    checkpoint_paths = set() if used_checkpoints is None else used_checkpoints
    model = _run_sampler(
        ratings, config, options, use_extensions, size.use_time_effects, validation_data, checkpoint_paths
    )
    return corrections.attach_to_model(model, ratings)


def _run_sampler(
    ratings: Ratings,
    config: SamplerConfig,
    options: FitOptions,
    use_side_features: bool,
    use_time_effects: bool,
    validation_data: Ratings | None,
    checkpoint_paths: set[Path],
) -> FactorizationModel:
    model_name = "bayes" if use_side_features else "mf"
    with ExitStack() as stack:
        pool = stack.enter_context(open_thread_pool(options.threads))
        data, inputs = prepare_training_data(ratings, use_side_features, use_time_effects, pool)
        callback = None
        if validation_data is not None:
            callback = LearningCurveCallback(validation_data, ratings, data, config)
        fingerprint = partial(_compute_fingerprint, ratings, data, config, options.seed, model_name)
        checkpoint = Checkpoint(options.checkpoint, fingerprint, checkpoint_paths)
        executor: ShardExecutor
        if options.cluster is None:
            executor = ThreadExecutor(inputs, pool)
        else:
            executor = stack.enter_context(open_ray_executor(inputs, options.cluster, options.threads))
            if options.checkpoint is None:  # Recovery from a lost worker needs one.
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="palate-"))
                checkpoint = Checkpoint(Path(directory, "checkpoint"), fingerprint, set())
        del inputs  # On a cluster, this frees the driver's copy.
        backend = CPUBackend(executor, data.summaries, config)

        is_strict = options.resume
        while True:
            try:
                sampler = GibbsSampler(backend, config, options.seed, pool)
                checkpoint.restore(sampler, strict=is_strict)
                _run_sweeps(sampler, config, checkpoint, callback, f"Fitting {model_name}")
                model = finalize_posterior(sampler, data, config)
                break
            except WorkerLostError as error:  # A ClusterError ends repeated losses.
                log_info(f"{error} The fit continues from its last checkpoint, or else from the beginning.")
                is_strict = False
            except ClusterError as error:
                if options.checkpoint is None or checkpoint.saved_path is None:
                    raise
                hint = f"The same fit, on any cluster or one machine, continues from {checkpoint.saved_path}."
                raise ClusterError(f"{error} {hint}", parameter=error.parameter) from error
    if callback is None:
        return model
    return replace(model, learning_curve=np.array(callback.points).reshape(-1, 3))


def _run_sweeps(
    sampler: GibbsSampler,
    config: SamplerConfig,
    checkpoint: Checkpoint,
    callback: LearningCurveCallback | None,
    label: str,
) -> None:
    with track_progress(label, config.sweeps, "sweep") as advance_progress:
        advance_progress(int(sampler.state.completed_sweeps))
        while sampler.state.completed_sweeps < config.sweeps:
            sampler.run_sweep()
            checkpoint.save_if_due(sampler)
            if callback is not None:
                callback.on_sweep(sampler)
            advance_progress(1)


def _compute_fingerprint(
    ratings: Ratings, data: TrainingData, config: SamplerConfig, seed: int, model_name: str
) -> str:
    """Hash everything that determines the samples."""
    digest = xxhash.xxh3_128(f"{__version__} {astuple(config)} {seed} {model_name}".encode())
    arrays = [ratings.user_indices, ratings.item_indices, ratings.values, ratings.timestamps]
    for array in (*arrays, *data.side_features):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
