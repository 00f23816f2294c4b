"""Count co-occurrences and transitions, and keep each item's strongest edges."""

from typing import NamedTuple

import numpy as np

from palate.models.reranker.histories import Histories, expand_ranges
from palate.models.reranker.item_graph import (
    ADJACENT,
    BACKWARD,
    COSINE,
    FORWARD,
    RANDOM_WALK,
    RETRIEVAL,
    ItemGraph,
    encode_edge_weights,
)
from palate.models.reranker.signals import UserIndex
from palate.utils.arrays import Array, FloatArray, IndexArray
from palate.utils.jit import kernel
from palate.utils.parallel import ThreadPool, make_batch_slices
from palate.utils.sparse import compute_indptr
from palate.utils.top_k import INDEX_MASK, select_top_keys

TRANSITION_DECAY = 0.75
TRANSITION_WEIGHTS = (TRANSITION_DECAY ** np.arange(12)).astype(np.float32)  # By distance, from 1.
_JOB_COUNT = 64
_MAX_ITEMS_PER_JOB = 4096


class GraphConfig(NamedTuple):
    max_edge_count: int  # Per item.
    radius: int  # Co-occurrence is counted within this many events, which bounds the cost of a long history.
    max_posting_count: int  # Per item. The events of a more popular item are sampled.


def build_user_index(log: Histories, item_counts: Array) -> UserIndex:
    posting_indptr = compute_indptr(item_counts)
    postings = np.empty(len(log.item_indices), np.int32)
    items = np.require(log.item_indices, requirements=["C", "W"])
    _fill_postings(items, posting_indptr.copy(), postings)
    return UserIndex(log.indptr.copy(), items, log.rows, posting_indptr, postings)


def sample_postings(index: UserIndex, max_posting_count: int) -> UserIndex:
    """Keep evenly spaced postings of the items that have more than `max_posting_count`."""
    counts = np.diff(index.posting_indptr)
    kept_counts = np.minimum(counts, max_posting_count)
    ranks = expand_ranges(np.zeros_like(kept_counts), kept_counts)
    strides = counts / np.maximum(kept_counts, 1)
    offsets = np.repeat(index.posting_indptr[:-1], kept_counts) + (
        ranks * np.repeat(strides, kept_counts)
    ).astype(np.int64)
    return index._replace(posting_indptr=compute_indptr(kept_counts), postings=index.postings[offsets])


def fit_item_graph(index: UserIndex, is_ordered: bool, config: GraphConfig, pool: ThreadPool) -> ItemGraph:
    item_counts = np.maximum(np.diff(index.posting_indptr), 1).astype(np.float32)
    item_count = len(item_counts)
    lengths = np.diff(index.history_indptr)
    length_discounts = np.maximum(lengths, 1) ** -0.5
    user_weights = (length_discounts / np.average(length_discounts, weights=lengths)).astype(np.float32)
    # An event has about as many co-occurrences as its history is long, but few transitions.
    transition_share = 0.3 * max(1, len(index.event_items) / np.count_nonzero(lengths) / 10) * is_ordered
    neighbor_discounts = item_counts**-0.4
    channel_count = ADJACENT + 1 if is_ordered else COSINE + 1

    def fit_rows(rows: slice) -> tuple[Array, IndexArray, Array]:
        shape = rows.stop - rows.start, config.max_edge_count
        keys = np.empty(shape, np.int64)
        counts = np.zeros((*shape, ADJACENT + 1), np.float32)
        scratch = (
            np.zeros((item_count, 8), np.float32),
            np.empty(item_count + 1, np.int32),
            np.empty(item_count, np.float32),
        )
        _count_edges(
            index,
            rows.start,
            user_weights,
            neighbor_discounts,
            transition_share,
            config.radius,
            config.max_posting_count,
            scratch,
            keys,
            counts,
        )
        is_edge = keys > 0
        edge_counts = is_edge.sum(axis=1)
        neighbors = (INDEX_MASK - (keys[is_edge] & INDEX_MASK)).astype(np.int32)
        weights = _normalize_counts(
            counts[is_edge], np.repeat(item_counts[rows], edge_counts), item_counts[neighbors]
        )
        weights[:, RETRIEVAL] = weights[:, RANDOM_WALK] + 2 * transition_share * (
            weights[:, FORWARD] + 0.5 * weights[:, BACKWARD]
        )
        return edge_counts, neighbors, encode_edge_weights(weights[:, :channel_count])

    job_size = min(item_count // _JOB_COUNT + 1, _MAX_ITEMS_PER_JOB)
    results = pool.map(fit_rows, make_batch_slices(item_count, job_size))
    edge_counts, neighbors, codes = (np.concatenate(parts) for parts in zip(*results, strict=True))
    return ItemGraph(compute_indptr(edge_counts), neighbors, codes)


def _normalize_counts(
    counts: FloatArray, source_counts: FloatArray, neighbor_counts: FloatArray
) -> FloatArray:
    """Discount the popularity of both ends of each edge, in place."""
    ratios = source_counts / neighbor_counts
    counts[:, RANDOM_WALK] *= ratios**0.4 / source_counts
    counts[:, COSINE] *= np.sqrt(ratios) / source_counts
    counts[:, FORWARD : BACKWARD + 1] *= (ratios**0.3 / source_counts)[:, None]
    counts[:, ADJACENT] /= source_counts + 3
    return counts


@kernel
def _fill_postings(items: IndexArray, next_offsets: Array, postings: IndexArray) -> None:
    for event in range(len(items)):
        item = np.uint32(items[event])
        postings[next_offsets[item]] = event
        next_offsets[item] += 1


@kernel
def _count_edges(
    index: UserIndex,
    first_item: int,
    user_weights: FloatArray,
    neighbor_discounts: FloatArray,
    transition_share: float,
    radius: int,
    max_posting_count: int,
    scratch: tuple[FloatArray, IndexArray, FloatArray],
    keys: Array,
    counts: FloatArray,
) -> None:
    """Fill a row of `keys` with each item's strongest neighbors, and `counts` with their raw channels."""
    history_indptr, event_items, event_users, posting_indptr, postings = index
    sums, touched, touched_scores = scratch
    for row in range(len(keys)):
        item = first_item + row
        touched_count = int(np.int64(0))  # A literal would compile the callee twice.
        posting_count = posting_indptr[item + 1] - posting_indptr[item]
        sample_size = min(posting_count, max_posting_count)
        stride = posting_count / max(sample_size, 1)
        for sample in range(sample_size):
            event = postings[posting_indptr[item] + int(sample * stride)]
            user = event_users[event]
            weight = user_weights[user]
            start = max(history_indptr[user], min(event - radius, history_indptr[user + 1] - 2 * radius - 1))
            stop = min(history_indptr[user + 1], start + 2 * radius + 1)
            for other in range(np.uint64(start), np.uint64(stop)):
                neighbor = np.uint32(event_items[other])
                touched[np.uint64(touched_count)] = neighbor
                touched_count += sums[neighbor, COSINE] == 0
                sums[neighbor, RANDOM_WALK] += weight
                sums[neighbor, COSINE] += np.float32(1)
            if transition_share > 0:
                for gap in range(min(len(TRANSITION_WEIGHTS), stop - event - 1)):
                    sums[event_items[event + 1 + gap], FORWARD] += TRANSITION_WEIGHTS[gap]
                for gap in range(min(len(TRANSITION_WEIGHTS), event - start)):
                    sums[event_items[event - 1 - gap], BACKWARD] += TRANSITION_WEIGHTS[gap]
                if event + 1 < stop:
                    sums[event_items[event + 1], ADJACENT] += 1

        for entry in range(touched_count):
            neighbor = np.uint32(touched[entry])
            transitions = sums[neighbor, FORWARD] + np.float32(0.5) * sums[neighbor, BACKWARD]
            strength = sums[neighbor, RANDOM_WALK] + np.float32(transition_share) * transitions
            touched_scores[entry] = strength * neighbor_discounts[neighbor] * (neighbor != item)
        select_top_keys(touched, touched_scores, touched_count, keys[row])
        for slot in range(keys.shape[1]):
            if keys[row, slot] > 0:
                for channel in range(counts.shape[2]):
                    counts[row, slot, channel] = (
                        stride * sums[INDEX_MASK - (keys[row, slot] & INDEX_MASK), channel]
                    )
        for entry in range(touched_count):
            for channel in range(8):
                sums[np.uint32(touched[entry]), channel] = 0
