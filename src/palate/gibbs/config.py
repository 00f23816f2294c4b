"""The settings of one run of the sampler."""

from dataclasses import dataclass

USERS = 0  # Indices into every per-side list.
ITEMS = 1


@dataclass(frozen=True)
class SamplerConfig:
    rank: int  # Factor columns per side, including the bias column and the constant column.
    sweeps: int
    burn_in_sweeps: int
    temperature: float  # 1 samples the posterior; lower values converge sooner; 0 is variational Bayes.
    relaxation: float  # Adler's (1981) over-relaxation parameter in (-1, 0]; 0 is a plain Gibbs step.
    stored_rank: int  # Latent factors in the fitted model.
    sweeps_per_average: int  # Samples that are averaged before they are merged into the posterior mean.
    prior_update_interval: int  # Sweeps between samples of the prior means, after burn-in.
    relevance_interval: int = 1  # Sweeps between updates of the features' relevance, after burn-in.
    scale_interval: int = 6  # Sweeps between samples of the precision scales; each costs a Gram matrix.
    coefficient_relaxation: float = -0.5  # Like `relaxation`, for the coefficients of the prior means.
    time_effect_interval: int = 1  # Sweeps between samples of the time effects.
    embedding_size: int = 0  # Columns of the interaction embedding; 0 disables it.
    embedding_iterations: int = 1
    noise_degrees_of_freedom: float = 0  # Of each row's noise weight; 0 disables the weights.
    scale_degrees_of_freedom: float = 0  # Of each row's prior precision scale; 0 disables the scales.
    drift_rank: int = 0  # Columns that model the change of a user's factors over time.

    @property
    def width(self) -> int:
        """`rank` rounded up to a multiple of 32, as the kernels process whole cache lines of bfloat16."""
        return (self.rank + 31) // 32 * 32

    @property
    def latent_columns(self) -> slice:
        return slice(2, min(self.rank, self.width - self.drift_rank))

    @property
    def drift_columns(self) -> slice:
        return slice(self.width - self.drift_rank, self.width)

    @property
    def averaged_columns(self) -> list[tuple[slice, int]]:
        """The latent and the drift columns, each with the maximum rank of its posterior mean."""
        return [(self.latent_columns, self.stored_rank), (self.drift_columns, 2 * self.drift_rank)]
