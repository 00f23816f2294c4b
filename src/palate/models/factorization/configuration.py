"""Derives the sampler's settings from the fit options and the size of the data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from palate.gibbs.config import SamplerConfig
from palate.gibbs.cpu.partition import ROW_COST
from palate.models.base import FitOptions


class DatasetSize(NamedTuple):
    rating_count: int
    user_count: int
    item_count: int
    use_time_effects: bool

    @property
    def row_count(self) -> int:
        return self.user_count + self.item_count

    @property
    def sweep_cost(self) -> int:
        """In ratings."""
        return self.rating_count + ROW_COST * self.row_count

    @property
    def ratings_per_row(self) -> float:
        """Bounds the number of factors that can be learned."""
        return self.rating_count / self.row_count


class _EffortPreset(NamedTuple):
    min_sweeps: int  # For large data.
    max_sweeps: int  # For small data.
    sweep_exponent: float  # In between, the sweeps follow this power of the inverse of a sweep's cost.
    ranks: tuple[int, int, int]  # For the intervals between _RATINGS_PER_ROW_THRESHOLDS.
    timed_sweep_fraction: float = 1  # With timestamps, `best` gains more from its residual network.


_EFFORT_PRESETS = {
    "quick": _EffortPreset(7, 50, 0.7, (32, 32, 32)),
    "default": _EffortPreset(36, 170, 0.55, (32, 32, 64)),
    "best": _EffortPreset(300, 2000, 0.7, (32, 64, 192), timed_sweep_fraction=0.6),
}
_RATINGS_PER_ROW_THRESHOLDS = (10, 50)
_LARGE_SWEEP_COST = 1e7
# On sparse data a longer chain lets the factors absorb the noise and the time effects, and predicts worse.
_MAX_SPARSE_SWEEPS = 200
_MIN_LONG_RUN_SWEEPS = 80  # From here on, the slowly changing parameters are updated less often.


def make_sampler_config(size: DatasetSize, options: FitOptions, use_extensions: bool) -> SamplerConfig:
    """`use_extensions` adds the interaction embedding, drift, and per-row noise and prior scales."""
    preset = _EFFORT_PRESETS[options.effort]
    sweep_budget = preset.min_sweeps * max(_LARGE_SWEEP_COST / size.sweep_cost, 1) ** preset.sweep_exponent
    if size.use_time_effects:
        sweep_budget *= preset.timed_sweep_fraction
    if size.ratings_per_row <= _RATINGS_PER_ROW_THRESHOLDS[0]:
        sweep_budget = min(sweep_budget, _MAX_SPARSE_SWEEPS)
    sweeps = options.sweeps or min(round(sweep_budget), preset.max_sweeps)
    default_rank = preset.ranks[np.searchsorted(_RATINGS_PER_ROW_THRESHOLDS, size.ratings_per_row)]
    rank = max(options.rank or default_rank, 3)
    # A short chain cannot average out its sampling noise, so it is tempered.
    temperature = float(np.interp(sweeps, (8, 12, 20, 28), (0, 0.3, 0.5, 1)))
    is_tempered = temperature < 1
    is_long = sweeps >= _MIN_LONG_RUN_SWEEPS
    is_small = size.sweep_cost < _LARGE_SWEEP_COST / 4
    config = SamplerConfig(
        rank=rank,
        sweeps=sweeps,
        burn_in_sweeps=sweeps - 1 if temperature == 0 else min(sweeps // 3, 5 + sweeps // 12),
        temperature=temperature,
        relaxation=-0.5 if is_tempered else -0.78,
        coefficient_relaxation=-0.5 if is_tempered else -0.8,
        stored_rank=rank + rank // 2,
        sweeps_per_average=max(12 if is_long else 8, sweeps // 50),
        # On small data the rows stay near their prior mean, whose coefficients then mix slowly.
        prior_update_interval=1 if is_tempered or is_small else 3,
        relevance_interval=12 if is_long else 1 if is_tempered else 6,
        scale_interval=12 if is_long else 6,
    )
    if not use_extensions:
        return config
    embedding_size = _choose_embedding_size(size, rank, sweeps)
    config = replace(config, embedding_size=embedding_size, embedding_iterations=1 if is_tempered else 3)
    if size.use_time_effects:
        time_effect_interval = 1 if is_small and not is_long else 3 if temperature == 0 else 2
        config = replace(config, drift_rank=4 if rank >= 8 else 0, time_effect_interval=time_effect_interval)
    if not is_tempered:
        config = replace(config, noise_degrees_of_freedom=25, scale_degrees_of_freedom=25)
    return config


def _choose_embedding_size(size: DatasetSize, rank: int, sweeps: int) -> int:
    """Return a multiple of 32, limited by the time budget and by the amount of data."""
    if sweeps < 6 or size.rating_count < 8000:
        return 0
    limit = min(4 * rank, 10 * sweeps, 64 + size.rating_count // 8000, size.user_count, size.item_count)
    return max(int(limit) // 32, 1) * 32


def estimate_memory_bytes(size: DatasetSize, config: SamplerConfig, holds_state: bool) -> int:
    """Count both rating matrices, the fitted model and, if `holds_state`, each row's state and features."""
    bytes_per_rating = 28 if size.use_time_effects else 16
    bytes_per_row = 6 * config.stored_rank + (150 if size.use_time_effects else 50)
    if holds_state:
        bytes_per_row += 14 * config.width + 8 * config.embedding_size
    return size.rating_count * bytes_per_rating + size.row_count * bytes_per_row
