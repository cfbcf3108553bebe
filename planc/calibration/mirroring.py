"""Whether mirrored pictures are further samples. A mirrored cat is a cat, but mirrored writing is no writing."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.graph.model import Graph
from planc.graph.save import open_session
from planc.graph.trace import Shape
from planc.measure.outputs import by_sample
from planc.runtime.session import Feeds, Session

SAMPLES = 24
HARMLESS = 0.25
"""Of the squared distance between the answers to two pictures: how far mirroring may move the answer to one."""
MIN_ELEMENTS = 3 * 8 * 8

Profiles = dict[str, list[Array]]
"""For each output of one sample: what lies along each of its axes."""


def harmless_mirror_axis(graph: Graph, sizes: Mapping[str, Shape], runs: Iterable[Feeds]) -> int | None:
    """The width axis of the input, if the model answers alike to its first `runs` and to their mirror images."""
    if (axis := _width_axis(list(sizes.values()))) is None:
        return None
    session = open_session(graph.proto, graph.store, threads=1, place=graph.place)
    [(batch, *_)] = sizes.values()
    found = in_parallel(partial(_both_ways, session, axis), islice(runs, -(-SAMPLES // batch)))
    plain, mirrored = zip(*(pair for pairs in found for pair in pairs), strict=True)
    # Masks and boxes move with the picture, so one axis along which an output stays is enough.
    for name, profiles in plain[0].items():
        # An axis of one entry sums everything up, and would hide any change.
        axes = [at for at, profile in enumerate(profiles) if len(profile) != 1] or [0]
        by_axis = ([[each[name][at] for each in side] for side in (plain, mirrored)] for at in axes)
        if not any(_are_alike(*sides) for sides in by_axis):
            return None
    return axis


def _width_axis(shapes: list[Shape]) -> int | None:
    """Only colour pictures are tried: one channel may be a spectrogram."""
    if len(shapes) != 1 or len(shape := shapes[0]) != 4 or prod(shape[1:]) < MIN_ELEMENTS:
        return None
    return 3 if shape[1] == 3 else 2 if shape[3] == 3 else None


def _both_ways(session: Session, axis: int, feeds: Feeds) -> list[tuple[Profiles, Profiles]]:
    [(name, pictures)] = feeds.items()
    plain, mirrored = (
        [
            {output: _profiles(array) for output, array in sample.items()}
            for sample in by_sample(session.outputs, session.run({name: each}), len(pictures))
        ]
        for each in (pictures, np.flip(pictures, axis).copy())
    )
    return list(zip(plain, mirrored, strict=True))


def _profiles(array: Array) -> list[Array]:
    """For each axis, the sum over the others."""
    values = np.atleast_1d(array).astype(float)
    others = tuple(range(1, values.ndim))
    return [np.moveaxis(values, axis, 0).sum(axis=others) for axis in range(values.ndim)]


def _are_alike(plain: list[Array], mirrored: list[Array]) -> bool:
    if len({each.shape for each in (*plain, *mirrored)}) > 1:  # The axis counts what was found.
        return False
    old, new = np.stack(plain), np.stack(mirrored)
    return bool(np.square(new - old).mean(axis=0).sum() <= HARMLESS * 2 * old.var(axis=0).sum())
