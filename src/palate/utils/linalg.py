"""Products of tall matrices, and Cholesky solvers. No result depends on the thread count."""

import numpy as np

from palate.utils.arrays import Array, FloatArray
from palate.utils.parallel import ThreadPool, make_batch_slices, single_threaded_blas

_TRANSPOSE_ROW_COUNT = 64


def make_row_slices(row_count: int) -> list[slice]:
    """Split `row_count` rows into batches of 1,024 to 4,096 rows, aiming at eight batches."""
    batch_size = min(max(row_count // 8 + 1, 1024), 4096)
    return make_batch_slices(row_count, batch_size)


def compute_inner_product(
    left: FloatArray, right: FloatArray, pool: ThreadPool, weights: FloatArray | None = None
) -> Array:
    """Return `left.T @ diag(weights) @ right`. The products of the batches are summed in float64."""

    def multiply_batch(rows: slice) -> FloatArray:
        if weights is None:
            return left[rows].T @ right[rows]
        if left is not right:
            return left[rows].T @ (right[rows] * weights[rows, None])
        scaled = left[rows] * np.sqrt(weights[rows, None])
        return scaled.T @ scaled  # NumPy halves the work when both operands are the same array.

    batch_products = pool.map(multiply_batch, make_row_slices(len(left)))
    return sum(batch_products, np.zeros((left.shape[1], right.shape[1])))


def multiply_matrices(
    left: FloatArray, right: Array, pool: ThreadPool, out: FloatArray | None = None
) -> FloatArray:
    """Return `left @ right` in float32, for a tall `left` and a small `right`."""
    result = np.empty((len(left), right.shape[1]), np.float32) if out is None else out
    right = right.astype(np.float32)
    pool.map(lambda rows: np.matmul(left[rows], right, out=result[rows]), make_row_slices(len(left)))
    return result


def invert_positive_definite(lower_triangle: FloatArray, pool: ThreadPool) -> FloatArray:
    """Return the full inverse, overwriting `lower_triangle`. Its upper triangle is ignored.

    Raises:
        LinAlgError: The matrix is not positive definite in float32.
    """
    from scipy.linalg import lapack  # Slow to import, and the other functions do not need it.

    with single_threaded_blas:  # SciPy has its own BLAS, which may have loaded after the pool set limits.
        cholesky_factor, status = lapack.spotrf(lower_triangle.T, overwrite_a=True)
        _check_lapack_status("spotrf", status)
        upper_inverse, status = lapack.spotri(cholesky_factor, overwrite_c=True)
        _check_lapack_status("spotri", status)
    inverse = upper_inverse.T

    def fill_upper_triangle(rows: slice) -> None:
        inverse[rows, rows.stop :] = inverse[rows.stop :, rows].T
        inverse[rows, rows] += np.tril(inverse[rows, rows], -1).T

    pool.map(fill_upper_triangle, make_batch_slices(len(inverse), _TRANSPOSE_ROW_COUNT))
    return inverse


def solve_positive_definite(lower_triangle: FloatArray, right_hand_sides: FloatArray) -> FloatArray:
    """Return one solution per row of `right_hand_sides`. Both arguments are overwritten.

    Raises:
        LinAlgError: The matrix is not positive definite in float32.
    """
    from scipy.linalg import lapack

    with single_threaded_blas:
        _, solutions, status = lapack.sposv(
            lower_triangle.T, right_hand_sides.T, overwrite_a=True, overwrite_b=True
        )
    _check_lapack_status("sposv", status)
    return solutions.T


def _check_lapack_status(routine: str, status: int) -> None:
    if status != 0:
        raise np.linalg.LinAlgError(f"LAPACK {routine} returned {status}")
