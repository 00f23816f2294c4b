"""One task of a half-sweep: sample the factors of one block's rows."""

import threading

import numpy as np

from palate.gibbs.backend import Conditionals
from palate.gibbs.cpu.factor_kernels import (
    WORKSPACE_PLANE_COUNT,
    RowBatches,
    compute_scratch_size,
    make_index_vectors,
    sample_rows,
)
from palate.gibbs.cpu.partition import RatingBlock
from palate.gibbs.cpu.row_state import RowState
from palate.gibbs.cpu.time_effects import BlockTimeEffects
from palate.utils.arrays import Array, FloatArray, allocate_aligned, make_read_only
from palate.utils.simd import LANES

_EMPTY = np.zeros(0, np.float32)
_thread_local = threading.local()


def sample_block(
    block: RatingBlock,
    batches: RowBatches,
    state: RowState,
    other_packed_factors: Array,
    conditionals: Conditionals,
    time_effects: BlockTimeEffects | None,
    needs_bin_sums: bool,
) -> Array:
    """Update `state`, which holds the rows of `block`, and return `FactorStatistics.column_sums`."""
    width = state.factors.shape[1]
    entry_count = len(block.values)
    scratch_size = compute_scratch_size(batches, width)
    workspace_size = WORKSPACE_PLANE_COUNT * (width + LANES) * LANES
    buffer = _get_scratch_buffer(workspace_size + scratch_size + (5 * entry_count if time_effects else 0))
    workspace = buffer[:workspace_size].reshape(WORKSPACE_PLANE_COUNT, -1)
    scratch = buffer[workspace_size:][:scratch_size]
    indices = block.indices
    targets = block.values
    drift_covariates = residuals = weights = _EMPTY
    if time_effects:
        entry_arrays = buffer[workspace_size + scratch_size :].reshape(5, entry_count)
        other_rows = entry_arrays[0].view(np.int32)
        targets, drift_covariates = entry_arrays[1:3]
        time_effects.subtract_effects(block, other_rows, targets, drift_covariates, scratch=entry_arrays[3])
        indices = make_read_only(other_rows)
        targets = make_read_only(targets)
        if needs_bin_sums:
            residuals, weights = entry_arrays[3:]

    column_sums = np.empty((3, width))
    sample_rows(
        block.first_row,
        batches,
        block.indptr,
        indices,
        targets,
        drift_covariates,
        state,
        other_packed_factors.view(np.float32),
        conditionals,
        scratch,
        workspace,
        residuals,
        weights,
        make_index_vectors(width),
        column_sums,
    )
    if time_effects and needs_bin_sums:
        time_effects.sum_residuals(residuals, weights, state.noise_weights, conditionals.noise_precision)
    return column_sums


def _get_scratch_buffer(size: int) -> FloatArray:
    """Each thread reuses one buffer, as page faults on new memory would cost as much as the sampling."""
    if len(getattr(_thread_local, "buffer", ())) < size:
        _thread_local.buffer = allocate_aligned((size,))
    return _thread_local.buffer[:size]
