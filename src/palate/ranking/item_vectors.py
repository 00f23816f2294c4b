"""The vectors by which `diversity` compares items."""

import numpy as np
import polars as pl

from palate.data.interactions import Interactions
from palate.models.similarity import normalize_rows
from palate.utils.arrays import FloatArray
from palate.utils.sparse import CSRMatrix, build_csr_matrix

_USER_SKETCH_WIDTH = 128
_GENRE_SKETCH_WIDTH = 32
_GENRE_SCALE = 0.6  # Genre cosines vary more than the others, and would dominate their sum.


def build_item_vectors(data: Interactions, embeddings: FloatArray | None) -> FloatArray:
    """Return vectors whose dot product sums the cosines of two items' users, embeddings and genres."""
    parts = [_sketch_sets(data.user_item_matrix, len(data.items), _USER_SKETCH_WIDTH)]
    if embeddings is not None:
        parts.append(normalize_rows(embeddings))
    if data.catalogue is not None and "genres" in data.catalogue:
        pairs = data.catalogue.select("genres").with_row_index().explode("genres").drop_nulls()
        item_indices, genre_indices = pairs.select("index", pl.col("genres").rank("dense")).to_numpy().T
        items_by_genre = build_csr_matrix(genre_indices, item_indices, np.bincount(genre_indices))
        parts.append(_GENRE_SCALE * _sketch_sets(items_by_genre, len(data.items), _GENRE_SKETCH_WIDTH))
    return np.hstack(parts)


def _sketch_sets(items_by_member: CSRMatrix, item_count: int, width: int) -> FloatArray:
    """Return a count sketch of each item's set of members, as a unit vector. Cosines are approximate."""
    member_count = len(items_by_member.indptr) - 1
    signs = np.random.default_rng(0).choice([-1.0, 1.0], member_count)
    sums = np.empty((width, item_count), np.float32)
    for bucket in range(width):  # One bucket's entries fit in the CPU cache.
        members = np.arange(bucket, member_count, width)
        offsets, lengths = items_by_member.gather_rows(members)
        weights = np.repeat(signs[members], lengths)
        sums[bucket] = np.bincount(items_by_member.indices[offsets], weights, item_count)
    return normalize_rows(np.ascontiguousarray(sums.T))
