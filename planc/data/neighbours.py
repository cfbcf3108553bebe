"""An approximate Euclidean minimum spanning tree, from the leaves of random projection trees."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree

from planc.base.arrays import Array

TREE_COUNT = 8
LEAF_SIZE = 128
CHUNK_SIZE = 2**12
"""The number of points or pairs that are processed at once."""


def compute_distances(points: Array, pairs: Array) -> Array:
    """Return the distance of each pair of point indices in `pairs`, of shape [2, pair count]."""
    chunks = np.split(pairs, range(CHUNK_SIZE, pairs.shape[1], CHUNK_SIZE), axis=1)
    return np.concatenate([np.linalg.norm(points[first] - points[second], axis=1) for first, second in chunks])


def compute_spanning_tree(points: Array) -> tuple[Array, Array]:
    """Return the edges, of shape [2, edge count], and their lengths, in ascending order of length."""
    count, generator = len(points), np.random.RandomState(0)
    leaf_size = min(LEAF_SIZE, count)
    # Neighbouring leaves share a point, which keeps the graph connected.
    starts = np.minimum(np.arange(0, count - 1, leaf_size - 1), count - leaf_size)
    candidates = []
    for _ in range(TREE_COUNT if count > leaf_size else 1):
        leaves = _order_by_projection_tree(points, generator)[starts[:, None] + np.arange(leaf_size)]
        chunks = np.array_split(leaves, -(-leaves.size // CHUNK_SIZE))
        candidates += [_span_leaves(points, chunk) for chunk in chunks]
    unordered = np.hstack(candidates)
    edges = np.stack(np.divmod(np.unique(unordered.min(axis=0) * count + unordered.max(axis=0)), count))
    lengths = compute_distances(points, edges)
    order = np.argsort(lengths, kind="stable")
    # Ranks from 1 are the weights, since SciPy takes a weight of 0 for a missing edge.
    graph = coo_array((np.arange(1.0, len(order) + 1), (edges[0, order], edges[1, order])), shape=(count, count))
    selected = order[np.sort(minimum_spanning_tree(graph.tocsr()).data).astype(np.intp) - 1]
    return edges[:, selected], lengths[selected]


def _order_by_projection_tree(points: Array, generator: np.random.RandomState) -> Array:
    """Return the point indices in the leaf order of a tree that splits at the median of random projections."""
    count = len(points)
    depth = max(int(np.ceil(np.log2(count / LEAF_SIZE))), 0) + 1
    projections = generator.standard_normal((depth, points.shape[1])).astype(np.float32) @ points.T
    order = np.arange(count)
    for level, projection in enumerate(projections):
        order = order[np.lexsort((projection[order], (np.arange(count) << level) // count))]
    return order


def _span_leaves(points: Array, leaves: Array) -> Array:
    """Return the edges of each leaf's minimum spanning tree, by Prim's algorithm on all leaves at once."""
    vectors = points[leaves]
    vectors -= vectors[:, :1].copy()
    squared = vectors @ vectors.swapaxes(1, 2)
    norms = squared.diagonal(axis1=1, axis2=2).copy()
    squared *= -2
    squared += norms[:, :, None]
    squared += norms[:, None, :]
    rows, newest = np.arange(len(leaves)), np.zeros(len(leaves), np.intp)
    best, parents = np.full(leaves.shape, np.inf, np.float32), np.zeros(leaves.shape, np.intp)
    is_outside = np.ones(leaves.shape, bool)
    for _ in range(leaves.shape[1] - 1):
        is_outside[rows, newest], best[rows, newest] = False, np.inf
        distances = squared[rows, newest]
        is_closer = is_outside & (distances < best)
        np.copyto(best, distances, where=is_closer)
        np.copyto(parents, newest[:, None], where=is_closer)
        newest = best.argmin(axis=1)
    return np.stack([leaves[:, 1:].ravel(), np.take_along_axis(leaves, parents, axis=1)[:, 1:].ravel()])
