"""The sampler's kernels, compared with NumPy reference implementations."""

from itertools import chain, pairwise

import numpy as np
import pytest
from numpy import float32

from palate.gibbs.backend import Conditionals, SideSummary, TimeConditionals
from palate.gibbs.config import ITEMS, USERS, SamplerConfig
from palate.gibbs.cpu.backend import CPUBackend
from palate.gibbs.cpu.block import Block, BlockInput
from palate.gibbs.cpu.executor import ThreadExecutor
from palate.gibbs.cpu.factor_kernels import fill_normal, make_row_batches, pack_rows
from palate.gibbs.cpu.partition import build_rating_blocks
from palate.gibbs.cpu.row_sampling import sample_block
from palate.gibbs.cpu.row_state import RowState
from palate.gibbs.cpu.shard import Operation, freeze_arrays
from palate.gibbs.cpu.summation import PartialSum, compute_total, merge_partial_sums
from palate.gibbs.cpu.time_bins import assign_time_bins, link_binned_blocks
from palate.gibbs.cpu.time_effects import TOTAL_EFFECT, BlockTimeEffects, TimeDesign
from palate.gibbs.interaction_embedding import compute_interaction_embedding
from palate.gibbs.posterior_mean import LowRankPosteriorMean
from palate.utils.arrays import allocate_aligned
from palate.utils.parallel import open_thread_pool

USER_COUNT = 40
ITEM_COUNT = 720


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def interactions(rng):
    """Users, items, ratings and minutes. Users have 0 to 706 ratings, to cover both kinds of batch."""
    pairs = [
        (user, item)
        for user in range(USER_COUNT)
        for item in rng.permutation(ITEM_COUNT)[: 18 * user + user % 7]
    ]
    user, item = rng.permutation(np.array(pairs, np.int32)).T
    return (
        user,
        item,
        rng.integers(-8, 9, len(user)).astype(float32) / 4,
        rng.integers(0, 500, len(user), np.int32),
    )


@pytest.fixture
def pool():
    with open_thread_pool(3) as pool:
        yield pool


def make_time_design(bins, drift_covariates=0, entity_groups=()):
    """Return a design with one shared effect, whose groups are the bins."""
    bin_count = len(bins.rows)
    offsets = np.cumsum([0, *(groups.max() + 1 for groups in entity_groups)])
    return TimeDesign(
        bins.first_bin,
        bins.indptr,
        bins.rows,
        np.zeros(bin_count, float32) + drift_covariates,
        np.arange(bin_count, dtype=np.int32)[None],
        np.array(entity_groups, np.int32).reshape(-1, bin_count),
        offsets,
        np.arange(offsets[-1]),
    )


def bin_both_sides(interactions, pool):
    """Return each side's `BinnedSide` and each rating's bin."""
    user, item, rating, minutes = interactions
    sides = [assign_time_bins(rows, minutes, (100,), 0, pool) for rows in (user, item)]
    for (side, _), (_, other_bin_indices) in sides, sides[::-1]:
        link_binned_blocks(side, other_bin_indices, rating, 0.0, 1.0, pool)
    return sides


def pack_bfloat16(values, factors):
    table = allocate_aligned(values.shape, np.uint16)
    pack_rows(values, factors, table)
    return table


def unpack_bfloat16(table):
    return (table.astype(np.uint32) << 16).view(float32)


def round_to_bfloat16(values):
    return unpack_bfloat16(
        pack_bfloat16(np.ascontiguousarray(values, float32), np.ones(len(values), float32))
    )


def generate_noise(key, stream, size):
    noise = np.empty(size, float32)
    fill_normal(np.uint64(key), stream, noise)
    return noise


def test_pack_rows_rounds_to_eight_significant_bits(rng):
    values, factors = rng.standard_normal((50, 32), float32), rng.random(50, float32)
    assert unpack_bfloat16(pack_bfloat16(values, factors)) == pytest.approx(
        values * factors[:, None], rel=2**-8
    )


def test_fill_normal_streams_are_standardized_and_uncorrelated():
    streams = np.array([generate_noise(key, stream, 100_000) for key in (1, 2) for stream in (0, 1)])
    assert streams.mean(1) == pytest.approx([0] * 4, abs=0.01)
    assert np.cov([*streams, np.roll(streams[0], 1)]) == pytest.approx(np.eye(5), abs=0.015)


def test_build_rating_blocks_sorts_stably_and_standardizes(rng, pool):
    user, item = rng.integers(0, 900, (2, 200_000), np.int32)
    rating = rng.integers(-8, 9, len(user)).astype(float32) / 4
    blocks = build_rating_blocks(user, item, rating, 1.0, 2.0, pool)
    order = np.argsort(user, kind="stable")
    assert len(blocks) > 1
    assert np.array_equal(np.concatenate([np.diff(block.indptr) for block in blocks]), np.bincount(user))
    assert np.array_equal(
        np.concatenate([block.indices[: block.indptr[-1]] for block in blocks]), item[order]
    )
    values = np.concatenate([block.values[: block.indptr[-1]] for block in blocks])
    assert np.array_equal(values, (rating[order] - 1) / 2)


@pytest.mark.parametrize(("max_bin_count", "bin_width"), [(10**6, 10), (50_000, 10**8), (1, 10**9)])
def test_assign_time_bins_returns_distinct_row_period_pairs(rng, pool, max_bin_count, bin_width):
    user = (3000 * rng.random(90_000) ** 3).astype(np.int32)  # Rows for both sorting algorithms.
    minutes = rng.integers(0, 2**30, len(user), np.int32)
    side, bin_indices = assign_time_bins(user, minutes, (10, 10**8, 10**9), max_bin_count, pool)
    distinct, expected_indices = np.unique(
        user.astype(np.int64) << 32 | minutes // bin_width * bin_width, return_inverse=True
    )
    rows = np.concatenate(
        [bins.rows + block.first_row for bins, block in zip(side.bins, side.blocks, strict=True)]
    )
    assert len(side.blocks) > 1
    assert np.array_equal(rows, distinct >> 32)
    assert np.array_equal(np.concatenate([bins.start_minutes for bins in side.bins]), distinct & 0xFFFFFFFF)
    assert np.array_equal(bin_indices, expected_indices)


@pytest.mark.parametrize("boundaries", [(0, 1, 13), (0, 5, 5, 6, 13), (0, 3, 8, 12, 13)])
def test_total_has_same_bits_for_any_division_into_shards(rng, boundaries):
    terms = rng.standard_normal((13, 500), float32)
    leaves = [PartialSum(index, 1, (term,)) for index, term in enumerate(terms)]
    shards = [merge_partial_sums(leaves[start:stop]) for start, stop in pairwise(boundaries)]
    (total,) = compute_total(chain.from_iterable(shards))
    assert np.array_equal(total, compute_total(leaves)[0])
    assert total == pytest.approx(terms.sum(0), abs=1e-5)


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("temperature", [0, 1])
def test_sample_block_matches_reference_gibbs_steps(interactions, rng, pool, width, temperature):
    user, item, rating, _ = interactions
    (user_side, bin_indices), (item_side, item_bin_indices) = bin_both_sides(interactions, pool)
    (block,), (bins,), (item_bins,) = user_side.blocks, user_side.bins, item_side.bins
    user_effect, drift = round_to_bfloat16(rng.standard_normal((2, len(bins.rows)), float32)).astype(float32)
    item_effect = round_to_bfloat16(rng.standard_normal((1, len(item_bins.rows)), float32))[0].astype(float32)
    items, factors, prior_means = (
        rng.standard_normal((n, width), float32) / 4 for n in (ITEM_COUNT, USER_COUNT, USER_COUNT)
    )
    items[:, 0] = 1
    table = pack_bfloat16(items, 0.5 + rng.random(ITEM_COUNT, float32))
    prior_scales, weight = 0.5 + rng.random((2, USER_COUNT), float32)
    precision, variational_variance = 5 + rng.random(width, float32), rng.random(width, float32) / 100
    noise_precision = float32(1.5)
    relaxation = float32(-0.5)
    key = np.uint64(7)
    conditionals = Conditionals(
        variational_variance,
        variational_variance,
        0,
        width - 4,
        precision,
        noise_precision,
        float32(0),
        relaxation,
        float32(temperature),
        float32(1),
        key,
    )
    zeros = (
        *np.zeros((2, USER_COUNT), float32),
        allocate_aligned(factors.shape),
        allocate_aligned(factors.shape, np.uint16),
    )
    state = RowState(factors.copy(), prior_means, prior_scales, weight, *zeros)
    user_table, item_table = (np.zeros((len(side.rows), 4), np.uint16) for side in (bins, item_bins))
    design = freeze_arrays(make_time_design(bins, drift))
    time_effects = BlockTimeEffects(design, block.rows, (len(bins.rows),), user_table, item_table)
    BlockTimeEffects(make_time_design(item_bins), slice(0, ITEM_COUNT), (), item_table, user_table)
    user_table[:, TOTAL_EFFECT] = user_effect.view(np.uint32) >> 16
    item_table[:, TOTAL_EFFECT] = item_effect.view(np.uint32) >> 16
    sample_block(
        freeze_arrays(block),
        make_row_batches(np.diff(block.indptr)),
        state,
        np.pad(table, ((0, 1), (0, 0))),
        conditionals,
        time_effects,
        True,
    )

    expected_bin_sums = np.zeros((len(bins.rows), 2))
    for row in range(1, USER_COUNT):
        positions = np.flatnonzero(user == row)
        design = unpack_bfloat16(table)[item[positions]]
        row_factors = factors[row].astype(float)
        noise = generate_noise(key, row, width)
        design[:, -4:] *= drift[bin_indices[positions], None]
        design = round_to_bfloat16(design)
        row_noise_precision = noise_precision * weight[row]
        prior_precision = precision * prior_scales[row]
        residual = (
            rating[positions] - user_effect[bin_indices[positions]] - item_effect[item_bin_indices[positions]]
        ) * design[:, 0] - design @ row_factors
        for k in range(width):
            variance = 1 / (
                prior_precision[k]
                + row_noise_precision
                * (design[:, k] @ design[:, k] + len(positions) * variational_variance[k])
            )
            mean = variance * (
                prior_precision[k] * prior_means[row, k]
                + row_noise_precision * design[:, k] @ (residual + design[:, k] * row_factors[k])
            )
            new = (
                mean
                + relaxation * (row_factors[k] - mean)
                + np.sqrt(temperature * (1 - relaxation**2) * variance) * noise[k]
            )
            residual -= design[:, k] * (new - row_factors[k])
            row_factors[k] = new
            assert state.factor_sums[row, k] == pytest.approx(mean, abs=1e-4)
        assert state.factors[row] == pytest.approx(row_factors, abs=1e-4)
        np.add.at(
            expected_bin_sums,
            bin_indices[positions],
            row_noise_precision * np.column_stack([residual * design[:, 0], design[:, 0] ** 2]),
        )
    assert time_effects.sum_shared_effect(0) == pytest.approx(expected_bin_sums, abs=2e-3)
    assert np.array_equal(state.factors[0], factors[0])
    assert np.array_equal(state.packed_factors[1:], pack_bfloat16(state.factors, np.sqrt(weight))[1:])


def test_time_effect_at_zero_temperature_equals_shrunk_group_mean(interactions, rng, pool):
    (side, _), _ = bin_both_sides(interactions, pool)
    (bins,) = side.bins
    groups = bins.rows
    table = np.zeros((len(groups), 4), np.uint16)
    design = freeze_arrays(make_time_design(bins, entity_groups=[groups]))
    effects = BlockTimeEffects(design, slice(0, USER_COUNT), (len(groups),), table, table)
    residuals, weights = rng.random((2, bins.indptr[-1]), float32)
    effects.sum_residuals(residuals, weights, np.ones(USER_COUNT, float32), float32(1))
    bin_sums = effects.sum_shared_effect(0)
    expected = np.bincount(groups, bin_sums[:, 0]) / (np.bincount(groups, bin_sums[:, 1]) + 7)
    effects.sample_entity_effects(TimeConditionals(np.array([7.0]), 0.0, True, np.uint64(1)))
    state = effects.get_state()
    assert state["values"] == pytest.approx(expected, rel=1e-4)
    assert state["value_sums"] == pytest.approx(state["values"])
    assert state["totals"] == pytest.approx(expected[groups], rel=1e-4)
    assert unpack_bfloat16(state["packed_totals"]) == pytest.approx(expected[groups], rel=1 / 250)
    expected_sums = bin_sums[:, 0] - bin_sums[:, 1] * state["totals"]
    assert effects.sum_shared_effect(0)[:, 0] == pytest.approx(expected_sums, abs=1e-5)


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_user_embedding_equals_normalized_sum_of_implicit_item_factors(interactions, pool, has_timestamps):
    user, item, rating, _ = interactions
    inputs = []
    summaries = []
    for side, (binned, _) in enumerate(bin_both_sides(interactions, pool)):
        row_count = (USER_COUNT, ITEM_COUNT)[side]
        features = np.zeros((row_count, 0), float32)
        summaries.append(SideSummary(row_count, row_count, len(user), 0, len(binned.bins[0].rows)))
        if has_timestamps:
            inputs.append([BlockInput(binned.blocks[0], features, make_time_design(binned.bins[0]))])
        else:
            (block,) = build_rating_blocks(interactions[side], interactions[1 - side], rating, 0.0, 1.0, pool)
            inputs.append([BlockInput(block, features)])
    config = SamplerConfig(32, 2, 1, 1, 0, 48, 1, 1, embedding_size=32)
    executor = ThreadExecutor(inputs, pool)
    backend = CPUBackend(executor, summaries, config)
    backend.reset()
    compute_interaction_embedding(backend, 2, np.uint64(0))
    backend.build_features(USERS)
    # With identity coefficients, the prior mean is the embedding.
    coefficients = np.eye(34, 32, -2, float32)
    operations = [Operation(Block.set_prior_coefficients, (coefficients,)), Operation(Block.get_state, ())]
    (state,) = executor.map_blocks(USERS, operations)
    sums = np.zeros((USER_COUNT, 32))
    np.add.at(sums, user, backend.finalize_rows(ITEMS, [0, 0]).implicit_factors[item])
    expected = sums / np.sqrt(np.maximum(np.bincount(user), 1))[:, None]
    assert state["0.0.prior_mean"] == pytest.approx(expected, abs=0.01)
    assert np.mean(np.sum(expected**2, 1)) == pytest.approx(1, rel=0.01)


def test_posterior_mean_equals_weighted_mean_of_products_and_priors(rng):
    posterior_mean = LowRankPosteriorMean.create_empty(3, 12)
    means = [np.zeros((30, 0)), np.zeros((20, 0))]
    blocks = []
    for sweeps in (8, 8, 3):
        users, items, coefficients = (rng.standard_normal((n, 4)) for n in (30, 20, 3))
        variances = rng.random(4)
        blocks.append([users @ items.T, coefficients @ items.T, items * variances @ items.T])
        stacked = [np.hstack(pair) for pair in zip(means, (users, items), strict=True)]
        gram_matrices = [matrix.T * (1 + rng.random(len(matrix))) @ matrix for matrix in stacked]
        transforms = posterior_mean.merge_samples(gram_matrices, coefficients, variances, sweeps)
        means = [matrix @ transform for matrix, transform in zip(stacked, transforms, strict=True)]
    users, items = means
    left_factors = users, posterior_mean.prior_coefficients, items @ posterior_mean.prior_covariance
    for left_factor, products in zip(left_factors, zip(*blocks, strict=True), strict=True):
        assert left_factor @ items.T == pytest.approx(np.average(products, 0, (8, 8, 3)), abs=2e-3)
