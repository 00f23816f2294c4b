"""Finds each new item's nearest items with events, by the cosine of TF-IDF vectors of the catalogue."""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from palate.data.interactions import Interactions
from palate.models.content.neighbors import MAX_SIMILARITY_CODE, ContentNeighbors
from palate.utils.arrays import Array
from palate.utils.parallel import make_batch_slices
from palate.utils.sparse import CSRMatrix, argsort_descending, compute_indptr

_ID_COLUMNS = ("imdb", "tmdb", "goodreads", "isbn")
# Chinese and Japanese have no spaces, so each of their characters is a term.
_WORD_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}--\p{Hiragana}--\p{Katakana}]+"
_MAX_TEXT_LENGTH = 1000
_QUANTILE_COUNTS = (3, 8)
_MAX_NEIGHBOR_COUNT = 20
_MIN_NEIGHBOR_COUNT = 5
_ENTRY_BUDGET = 200_000  # With many new items, each has fewer neighbors.
_MIN_POSTING_COUNT = 16
_PRODUCT_BUDGET = 30_000_000  # With many new items, each term retrieves fewer items.
_PRODUCTS_PER_BATCH = 2_000_000


def fit_content_neighbors(data: Interactions) -> ContentNeighbors | None:
    """Return None if no new item shares a term with an item that has events."""
    assert data.catalogue is not None
    documents = _build_documents(data.catalogue)
    vectors = _compute_tfidf_vectors(documents)
    if vectors.nnz == 0:
        return None
    new_items = np.flatnonzero(data.item_counts == 0)
    # By descending count, so that ties go to the more popular item.
    known_items = argsort_descending(data.item_counts)[: len(data.items) - len(new_items)]
    queries = vectors[new_items]
    posting_count = max(_PRODUCT_BUDGET // max(queries.nnz, 1), _MIN_POSTING_COUNT)
    postings = _truncate_rows(vectors[known_items].T.tocsr(), posting_count)
    neighbor_count = min(max(_ENTRY_BUDGET // len(new_items), _MIN_NEIGHBOR_COUNT), _MAX_NEIGHBOR_COUNT)
    batch_size = max(_PRODUCTS_PER_BATCH * len(new_items) // max(queries.nnz * posting_count, 1), 1)
    batches = [
        _truncate_rows(queries[rows] @ postings, neighbor_count)
        for rows in make_batch_slices(len(new_items), batch_size)
    ]
    row_lengths = np.zeros(len(data.items), np.int64)
    row_lengths[new_items] = np.concatenate([np.diff(batch.indptr) for batch in batches])
    if not row_lengths.any():
        return None
    neighbors = known_items[np.concatenate([batch.indices for batch in batches])]
    codes = _quantize_weights(np.concatenate([batch.data for batch in batches]))
    return ContentNeighbors(CSRMatrix(compute_indptr(row_lengths), neighbors, codes))


def _build_documents(catalogue: pl.DataFrame) -> pl.Series:
    """Return each item's terms, separated by spaces: its words, and a term for each other attribute."""
    terms = []
    for index, (name, dtype) in enumerate(catalogue.schema.items()):
        if name in _ID_COLUMNS:
            continue
        column = pl.nth(index)
        if dtype.is_numeric():
            quantile = (column.rank("min") - 1) / column.count()
            terms += [
                pl.format(f"{index}/{count}={{}}", (quantile * count).floor()) for count in _QUANTILE_COUNTS
            ]
        elif dtype == pl.List:
            terms.append(_extract_words(column.cast(pl.List(pl.String)).list.join(" ")))
        elif dtype == pl.String:
            terms.append(_extract_words(column))
        else:
            terms.append(pl.format(f"{index}={{}}", column.cast(pl.String)))
    if not terms:
        return pl.Series(dtype=pl.String)
    return catalogue.select(pl.concat_str(terms, separator=" ", ignore_nulls=True)).to_series().fill_null("")


def _extract_words(text: pl.Expr) -> pl.Expr:
    normalized = text.str.head(_MAX_TEXT_LENGTH).str.normalize("NFKC").str.to_lowercase()
    return normalized.str.extract_all(_WORD_PATTERN).list.join(" ")


def _compute_tfidf_vectors(documents: pl.Series) -> csr_array:
    """Return unit rows of binary counts times the smoothed IDF. Importing scikit-learn for it takes 0.7 s."""
    term_lists = documents.str.extract_all(r"\S+").list.unique()
    row_lengths = term_lists.list.len().to_numpy()
    terms = term_lists.filter(row_lengths > 0).explode()
    vocabulary = pl.Enum(terms.unique().sort())
    columns = terms.cast(vocabulary).to_physical().to_numpy().astype(np.int32)
    idf = np.log((1 + len(documents)) / (1 + np.bincount(columns))) + 1
    vectors = csr_array((idf[columns], columns, compute_indptr(row_lengths)), (len(documents), len(idf)))
    vectors.sort_indices()  # The terms of a document come in no fixed order, which would vary the rounding.
    vectors.data /= np.repeat(np.sqrt(vectors.power(2).sum(axis=1)), row_lengths)
    return vectors.astype(np.float32)


def _quantize_weights(weights: Array) -> Array:
    return np.rint(weights * MAX_SIMILARITY_CODE).clip(1, MAX_SIMILARITY_CODE).astype(np.uint8)


def _truncate_rows(matrix: csr_array, max_length: int) -> csr_array:
    """Keep each row's largest `max_length` weights, quantized. Ties go to the lowest columns."""
    row_lengths = np.diff(matrix.indptr)
    # Sorting packed keys of row, descending weight and column is faster than a lexsort.
    column_bits = int(matrix.shape[1]).bit_length()
    keys = np.repeat(np.arange(len(row_lengths), dtype=np.int64) << 8, row_lengths)
    keys |= MAX_SIMILARITY_CODE - _quantize_weights(matrix.data)
    keys <<= column_bits
    keys |= matrix.indices
    keys.sort()
    keys = keys[np.arange(len(keys)) - np.repeat(matrix.indptr[:-1], row_lengths) < max_length]
    weights = (1 - (keys >> column_bits & 0xFF) / MAX_SIMILARITY_CODE).astype(np.float32)
    indptr = compute_indptr(np.minimum(row_lengths, max_length))
    return csr_array((weights, keys & ((1 << column_bits) - 1), indptr), matrix.shape)
