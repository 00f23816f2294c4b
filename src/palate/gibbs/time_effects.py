"""The Gibbs step of a time effect: one random intercept per group of time bins, with a learned precision."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from palate.gibbs.backend import SideSummary
from palate.gibbs.priors import TemperedRNG
from palate.utils.arrays import Array, FloatArray
from palate.utils.jit import kernel

_INITIAL_PRECISION = 200.0


@dataclass(eq=False)
class TimeEffectState:
    """The hyperparameters of one side's time effects, the shared ones first, and the shared ones' values."""

    precisions: Array  # Per effect, of its zero-mean prior.
    posterior_variances: Array  # Per effect: the conditional variance of a value, averaged over ratings.
    shared_values: list[FloatArray]
    shared_value_sums: list[FloatArray]  # Conditional means, summed over the retained samples.

    @classmethod
    def create(cls, summary: SideSummary) -> Self:
        effect_count = len(summary.shared_group_counts) + summary.entity_effect_count
        return cls(
            precisions=np.full(effect_count, _INITIAL_PRECISION),
            posterior_variances=np.zeros(effect_count),
            shared_values=[np.zeros(count, np.float32) for count in summary.shared_group_counts],
            shared_value_sums=[np.zeros(count, np.float32) for count in summary.shared_group_counts],
        )

    @property
    def entity_effects(self) -> slice:
        return slice(len(self.shared_values), None)

    def sample_shared_effect(
        self, index: int, group_sums: Array, is_retained: bool, rng: TemperedRNG
    ) -> FloatArray:
        """Return the change of each group's value. `group_sums` are from `shift_shared_effect`."""
        steps = rng.generator.standard_normal(len(group_sums), np.float32)
        statistics = np.zeros(3)
        sample_group_values(
            group_sums.astype(np.float32),
            np.float32(self.precisions[index]),
            np.float32(rng.temperature),
            np.float32(is_retained),
            self.shared_values[index],
            self.shared_value_sums[index],
            steps,
            statistics,
        )
        self.update_precisions(index, statistics)
        return steps

    def update_precisions(self, effects: int | slice, statistics: Array) -> None:
        """Apply MacKay's (1992) fixed-point update, with a hyperprior that favors small effects."""
        effective_parameter_count, squared_norm, total_precision = statistics.T
        self.precisions[effects] = (effective_parameter_count + 1) / (squared_norm + 1e-4)
        self.posterior_variances[effects] = effective_parameter_count / total_precision


@kernel
def sample_group_values(
    group_sums: FloatArray,
    prior_precision: np.float32,
    temperature: np.float32,
    is_retained: np.float32,
    values: FloatArray,
    value_sums: FloatArray,
    steps: FloatArray,
    statistics: Array,
) -> None:
    """Sample `values`, and replace the standard normal noise in `steps` by their changes.

    `statistics` receives the effective parameter count, the means' squared norm and the total data precision.
    """
    effective_parameter_count = squared_norm = total_precision = 0.0
    for group in range(values.size):
        variance = np.float32(1) / (prior_precision + group_sums[group, 1])
        mean = (group_sums[group, 0] + group_sums[group, 1] * values[group]) * variance
        steps[group] = mean + np.sqrt(temperature * variance) * steps[group] - values[group]
        values[group] += steps[group]
        value_sums[group] += is_retained * mean
        effective_parameter_count += group_sums[group, 1] * variance
        squared_norm += mean * mean
        total_precision += group_sums[group, 1]
    statistics[0] = effective_parameter_count
    statistics[1] = squared_norm
    statistics[2] = total_precision
