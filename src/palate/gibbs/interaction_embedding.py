"""A truncated SVD of the binary interaction matrix, used as features for the factor priors.

It supplies the implicit feedback of SVD++ (Koren 2008). Nearly all of that signal lies in the leading
singular vectors, and a regression on those needs no pass over the ratings.
"""

import numpy as np

from palate.gibbs.backend import GibbsBackend
from palate.gibbs.config import ITEMS, USERS
from palate.utils.arrays import Array

# Exponents of a row's rating count.
_DAMPING = -0.25  # Otherwise the most popular items dominate every component.
_NORMALIZATION = -0.5


def compute_interaction_embedding(backend: GibbsBackend, iteration_count: int, key: np.uint64) -> None:
    """Run randomized subspace iteration (Halko, Martinsson and Tropp 2011) on the back end's embedding."""
    backend.initialize_embedding(ITEMS, key)
    for _ in range(iteration_count):
        backend.multiply_embedding(USERS, _DAMPING, _NORMALIZATION)
        backend.multiply_embedding(ITEMS, _NORMALIZATION, _DAMPING)
        eigenvalues, eigenvectors = np.linalg.eigh(backend.compute_embedding_gram(ITEMS))
        backend.transform_embedding(ITEMS, eigenvectors * _compute_inverse_sqrt(eigenvalues))
    backend.multiply_embedding(USERS, _DAMPING, _NORMALIZATION)

    user_gram = backend.compute_embedding_gram(USERS)
    eigenvalues, user_transform = _compute_principal_axes(user_gram, backend.sides[USERS].row_count)
    backend.transform_embedding(USERS, user_transform)
    backend.store_implicit_factors(ITEMS, _DAMPING, user_transform)

    backend.multiply_embedding(ITEMS, 0, _NORMALIZATION)
    whitening = _compute_inverse_sqrt(eigenvalues)[:, None]
    item_gram = backend.compute_embedding_gram(ITEMS) * whitening * whitening.T
    _, item_transform = _compute_principal_axes(item_gram, backend.sides[ITEMS].row_count)
    backend.transform_embedding(ITEMS, whitening * item_transform)


def _compute_principal_axes(gram_matrix: Array, row_count: int) -> tuple[Array, Array]:
    """Return the eigenvalues, and a scaled rotation that gives the rows a mean squared norm of 1.

    The prior can then learn the relevance of each axis.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    return eigenvalues, eigenvectors / np.sqrt(eigenvalues.sum() / row_count)


def _compute_inverse_sqrt(eigenvalues: Array) -> Array:
    """Regularized, so that components at the level of rounding error are not amplified."""
    return (np.maximum(eigenvalues, 0) + 1e-6 * eigenvalues.max()) ** -0.5
