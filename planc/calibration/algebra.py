"""Linear algebra for fitting: products whose bits do not depend on the thread count, and regularised inverses."""

import operator
from functools import reduce

import numpy as np
from scipy.linalg import lapack

from planc.base.arrays import Array
from planc.base.parallel import in_parallel

MIN_PARALLEL_MACS = 1e8
MAX_BLOCKS, MIN_BLOCK_ROWS, GRAM_BLOCKS = 8, 64, 4
EVEN_SHARE = 1.0
"""Of the mean variance, added to each feature's own, so that a channel that rarely fires gets no wild weight."""


def multiply(left: Array, right: Array, out: Array | None = None) -> Array:
    """Return `left @ right`, computed on all cores in blocks of rows that do not depend on their number."""
    row_count = left.shape[-2]
    if left.size * right.shape[-1] < MIN_PARALLEL_MACS:
        return np.asarray(np.matmul(left, right, out=out))
    result = np.empty((*left.shape[:-1], right.shape[-1]), np.result_type(left, right)) if out is None else out
    step = max(-(-row_count // MAX_BLOCKS), MIN_BLOCK_ROWS)
    blocks = (slice(start, start + step) for start in range(0, row_count, step))
    list(in_parallel(lambda rows: np.matmul(left[..., rows, :], right, out=result[..., rows, :]), blocks))
    return result


def compute_gram(rows: Array) -> Array:
    """Return `rows.T @ rows` for one matrix, with the same bits at any thread count."""
    if rows.size * rows.shape[1] < 2 * MIN_PARALLEL_MACS:
        return np.asarray(rows.T @ rows)
    # numpy halves the work for a matrix times its own transpose, so the sum over rows is split, and not the result.
    return reduce(operator.iadd, in_parallel(lambda part: part.T @ part, np.array_split(rows, GRAM_BLOCKS)))


def ridge(covariance: Array, strength: float) -> Array:
    """What to add to the diagonal of […, d, d]."""
    variance = np.maximum(np.diagonal(covariance, axis1=-2, axis2=-1), 0)
    penalty: Array = strength * (variance + EVEN_SHARE * variance.mean(axis=-1, keepdims=True)) + 1e-12
    return penalty.astype(np.float32)


def inverse(covariance: Array, penalty: Array) -> Array:
    """(covariance + diag(penalty))⁻¹, for one matrix or a stack of them."""
    size = covariance.shape[-1]
    scale = 1 / np.sqrt(np.maximum(np.diagonal(covariance, axis1=-2, axis2=-1), 0) + penalty)
    matrix: Array = covariance * scale[..., :, None]
    matrix *= scale[..., None, :]
    matrix[..., np.arange(size), np.arange(size)] = 1
    if matrix.size == size * size:
        factor, failed = lapack.spotrf(matrix.reshape(size, size).T, lower=True)
        if not failed:
            lower = lapack.spotri(factor, lower=True, overwrite_c=True)[0]
            matrix = (lower + np.tril(lower, -1).T).reshape(matrix.shape)
        else:
            matrix = np.linalg.pinv(matrix, hermitian=True)
    else:
        matrix = np.linalg.inv(matrix)
    matrix *= scale[..., :, None]
    result: Array = np.multiply(matrix, scale[..., None, :], out=matrix)
    return result
