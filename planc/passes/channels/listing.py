"""Between a mask over units and the kept channels that a lock lists."""

from collections.abc import Mapping

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError, nearest
from planc.coupling.ranges import format_ranges
from planc.coupling.solver import FIXED, Coupling


def kept_channels(coupling: Coupling, keep: Array) -> dict[str, str]:
    """As few layers as name every removed unit."""
    listed, unlisted = {}, ~keep
    for layer in coupling.layers:
        if (units := coupling.outputs_of(layer)) is not None and unlisted[units].any():
            unlisted[units] = False
            listed[layer.name] = format_ranges(keep[units])
    return listed


def replayed_mask(coupling: Coupling, kept: Mapping[str, str], place: str) -> Array:
    layers = {layer.name: layer for layer in coupling.layers}
    keep, wanted = coupling.keep_all(), {}
    for name, ranges in kept.items():
        if name not in layers:
            raise InputError(f"{place}: kept.{name}", "the model has no such layer", nearest(name, layers))
        units = coupling.outputs_of(layers[name])
        mask = np.zeros(layers[name].width, bool)
        for part in ranges.split(","):
            first, last = int(part.partition("-")[0]), int(part.rpartition("-")[2])
            if units is None or not first <= last < len(mask):
                raise _edited(place, name)
            mask[first : last + 1] = True
        assert units is not None
        keep[units[~mask]] = False
        wanted[name] = (units, mask)
    keep[FIXED] = True
    for name, (units, mask) in wanted.items():
        if not np.array_equal(keep[units], mask):
            raise _edited(place, name)
    if not all(keep[units].any() for units in coupling.distinct_axes()):
        raise _edited(place, "*")
    return keep


def _edited(place: str, name: str) -> InputError:
    cause = "these channels do not fit the layer, or those that are coupled to it"
    return InputError(f"{place}: kept.{name}", cause, "Apply the plan again to get a new lock.")
