"""Near-duplicate detection on sample sketches, in O(n log n) time.

A distance threshold alone would merge dense or low-dimensional data, whose nearest neighbours are close by chance.
Samples are linked only on evidence that independent samples do not give:

- an isolated cluster: a node of the single-linkage tree that is far tighter than its distance to all other samples;
- a sequence: a run of samples whose nearest neighbours are also their neighbours in storage order, as in a video.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from planc.base.arrays import Array
from planc.data.neighbours import compute_distances, compute_spanning_tree

# Distances are fractions of the typical distance: this quantile of the distances of random pairs.
TYPICAL_QUANTILE = 0.75
MAX_LINK_DISTANCE = 0.35
MIN_ISOLATION_RATIO = 2.0
FALSE_CLUSTER_RATE = 0.01
"""The expected number of clusters that independent samples form by chance. It sets the ratio in few dimensions."""
LARGE_CLUSTER_FRACTION, MAX_LARGE_CLUSTER_SPREAD = 1 / 16, 0.12
"""A cluster with this fraction of the samples may be a class, so all its pairs must be close, not only its links."""
MAX_SEQUENCE_STEP = 0.5
MAX_SEQUENCE_LAG = 3
SEQUENCE_WINDOW, MIN_SEQUENCE_LINKS = 12, 9
MIN_SEQUENCE_DIMENSION = 3.0
"""In fewer dimensions, a sorted table looks like a sequence."""
LONG_SEQUENCE_FRACTION = 1 / 8
ANCHOR_DISTANCE, ANCHORS_PER_SEGMENT = 0.6, 6
"""A segment of a long sequence moves this distance this many times, so few of its samples are near its ends."""
STATISTICS_SAMPLE_COUNT = 4096


def find_duplicate_groups(sketches: Array, known_ids: Array | None = None) -> Array:
    """Return an id for each row of `sketches` that is equal for near-duplicates, and for equal `known_ids`.

    The rows are in storage order. `sketches` is float32, and may be overwritten.
    """
    points = _standardize_columns(sketches)
    count = len(points)
    if count < 2 or not points.shape[1]:
        return np.zeros(count, np.intp)
    first, second = np.random.RandomState(0).randint(count, size=(2, STATISTICS_SAMPLE_COUNT))
    distances = compute_distances(points, np.stack([first, second])[:, first != second])
    points /= np.quantile(distances, TYPICAL_QUANTILE) or distances.max() or 1
    edges, lengths = compute_spanning_tree(points)
    dimension = _estimate_dimension(points, edges[:, lengths > 0])
    leaders = np.arange(count) if known_ids is None else find_group_leaders(known_ids)
    links = np.hstack([_link_isolated_clusters(points, edges, lengths, dimension), [np.arange(count), leaders]])
    if dimension < MIN_SEQUENCE_DIMENSION:
        return _label_components(count, links)
    steps = _link_sequences(points, edges)
    # A cut moves to the start of a known group, which would otherwise bridge it.
    is_cut = np.isin(steps[1], leaders[_find_segment_starts(points, _label_components(count, steps))])
    return _label_components(count, np.hstack([links, steps[:, ~is_cut]]))


def find_group_leaders(group_ids: Array) -> Array:
    """Return, for each sample, the index of the first sample of its group."""
    _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    leaders: Array = first_indices[inverse]
    return leaders


def _standardize_columns(sketches: Array) -> Array:
    """Drop constant columns and scale the others to unit variance, so that no column's unit dominates."""
    is_varying = sketches.min(axis=0) < sketches.max(axis=0)
    points = sketches if is_varying.all() else sketches.compress(is_varying, axis=1)
    for column in points.T:
        values = column.astype(np.float64)
        column[:] = (values - values.mean()) / (values.std() or 1)
    return points


def _estimate_dimension(points: Array, edges: Array) -> float:
    """Return the dimension in which the directions of `edges` would have their mean squared cosine, if random."""
    first, second = edges[:, :: -(-edges.shape[1] // STATISTICS_SAMPLE_COUNT)]
    directions = (points[first] - points[second]).astype(np.float64)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    count = len(directions)
    mean_squared_cosine = (np.square(directions.T @ directions).sum() - count) / max(count * (count - 1), 1)
    return float(1 / max(mean_squared_cosine, 1 / points.shape[1]))


def _find_resolution(points: Array) -> float:
    """Return the smallest step in any column. Discrete rows that are equal are no closer than this."""
    return min(float(np.diff(np.unique(column)).min(initial=np.inf)) for column in points.T)


def _link_isolated_clusters(points: Array, edges: Array, lengths: Array, dimension: float) -> Array:
    """Return the edges inside isolated clusters. `edges` is the spanning tree, sorted by `lengths`.

    Among independent samples, a cluster is `ratio` times tighter than its surroundings with probability about
    ratio ** -dimension, whatever the local density.
    """
    count, resolution = len(points), _find_resolution(points)
    ratio = max(MIN_ISOLATION_RATIO, (count / FALSE_CLUSTER_RATE) ** (1 / dimension))
    cluster_of, members = list(range(count)), [[index] for index in range(count)]
    longest_link, leaders = [resolution] * count, np.arange(count)
    for first, second, length in zip(*edges.tolist(), lengths.tolist(), strict=True):
        smaller, larger = sorted((cluster_of[first], cluster_of[second]), key=lambda cluster: len(members[cluster]))
        for cluster in (smaller, larger):
            indices = members[cluster]
            is_isolated = len(indices) > 1 and longest_link[cluster] <= min(MAX_LINK_DISTANCE, length / ratio)
            if is_isolated and not _may_be_class(points, indices):
                leaders[indices] = indices[0]
        for index in members[smaller]:
            cluster_of[index] = larger
        members[larger] += members[smaller]
        members[smaller], longest_link[larger] = [], max(length, resolution)
    return np.stack([np.arange(count), leaders])


def _may_be_class(points: Array, indices: list[int]) -> bool:
    if len(indices) <= max(LARGE_CLUSTER_FRACTION * len(points), 2):
        return False
    return bool(np.sqrt(2 * points[indices].var(axis=0).sum()) > MAX_LARGE_CLUSTER_SPREAD)


def _link_sequences(points: Array, edges: Array) -> Array:
    """Return the pairs (i, i + 1) that are close, and lie in a window where most samples link to a predecessor."""
    count = len(points)
    max_lag = int(np.clip(count // 64, 1, MAX_SEQUENCE_LAG))
    has_predecessor = np.zeros(count)
    has_predecessor[edges.max(axis=0)[np.abs(edges[0] - edges[1]) <= max_lag]] = 1
    window = np.ones(SEQUENCE_WINDOW)
    is_sequential = np.convolve(has_predecessor, window) >= MIN_SEQUENCE_LINKS
    indices = np.flatnonzero(np.convolve(is_sequential, window, "valid")[:-1])
    steps = np.stack([indices, indices + 1])
    return steps[:, compute_distances(points, steps) <= MAX_SEQUENCE_STEP]


def _find_segment_starts(points: Array, sequence_ids: Array) -> list[int]:
    """Return the indices at which to cut the sequences that hold much of the data.

    One long recording would otherwise be one group, however many unrelated scenes it passes through.
    """
    starts = []
    for sequence_id in np.flatnonzero(np.bincount(sequence_ids) > LONG_SEQUENCE_FRACTION * len(points)):
        first_index, *indices = np.flatnonzero(sequence_ids == sequence_id).tolist()
        anchors = [first_index]
        for index in indices:
            if np.linalg.norm(points[index] - points[anchors[-1]]) >= ANCHOR_DISTANCE:
                anchors.append(index)
        starts += anchors[ANCHORS_PER_SEGMENT:-ANCHORS_PER_SEGMENT:ANCHORS_PER_SEGMENT]
    return starts


def _label_components(count: int, links: Array) -> Array:
    graph = coo_array((np.ones(links.shape[1], bool), (links[0], links[1])), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.intp)
