"""Finding the layers that cause most of the quantization loss, with few runs of the model."""

from collections.abc import Callable

import numpy as np

from planc.base.arrays import Array
from planc.base.progress import progress

NEGLIGIBLE_FRACTION = 0.3
"""If one half of a range has less than this fraction of the range's loss, the other half gets the rest unmeasured."""


def bisect_sensitivities(layer_count: int, measure_loss: Callable[[range], float], probe_count: int) -> Array:
    """Return each layer's proxy loss. A few layers cause most of it, so the worst range is halved repeatedly.

    `measure_loss` quantizes only the layers in a range, and returns infinity if that fails.
    """
    losses, measured_count = {range(layer_count): np.inf if layer_count > 1 else 0.0}, 0
    for _ in progress(range(layer_count - 1), "probing int8"):
        worst = max((each for each in losses if len(each) > 1), key=losses.__getitem__)
        if measured_count >= probe_count and np.isfinite(losses[worst]):
            break
        if measured_count >= 2 * probe_count:
            break
        total, first, second = losses.pop(worst), worst[: len(worst) // 2], worst[len(worst) // 2 :]
        losses[first] = measure_loss(first)
        is_inferred = losses[first] < NEGLIGIBLE_FRACTION * total < np.inf
        losses[second] = total - losses[first] if is_inferred else measure_loss(second)
        measured_count += 2 - is_inferred
    sensitivities = np.zeros(layer_count)
    for layers, loss in losses.items():
        sensitivities[layers.start : layers.stop] = max(loss, 0) / len(layers)
    return sensitivities
