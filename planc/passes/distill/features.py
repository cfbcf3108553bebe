"""The inner tensors at which the student is matched to the teacher. They carry more signal than the outputs."""

from collections import defaultdict
from math import prod

from planc.graph.layers import find_layers
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.graph.weights import is_float

MAX_FEATURES = 3
MAX_FEATURE_CHANNELS = 4096


def select_features(model: Traced) -> dict[str, int]:
    """Return tensor names with their channel axes: the last map of each of the coarsest resolutions.

    A transformer has one resolution, so its features are evenly spaced along the residual stream.
    """
    by_resolution: dict[int, dict[str, int]] = defaultdict(dict)
    for name, axis in _find_channel_axes(model).items():
        shape = model[name] or ()
        if (position_count := prod(shape[1:]) // shape[axis]) > 1:
            by_resolution[position_count][name] = axis
    if len(by_resolution) == 1:
        [axes] = by_resolution.values()
        stream = [name for name in axes if any(user.op == "Add" for user in model.graph.users[name])] or list(axes)
        names = [stream[(len(stream) * part - 1) // MAX_FEATURES] for part in range(1, MAX_FEATURES + 1)]
        return {name: axes[name] for name in names}
    return dict(by_resolution[count].popitem() for count in sorted(by_resolution)[:MAX_FEATURES])


def _find_channel_axes(model: Traced) -> dict[str, int]:
    """Return the inputs of layers and of global pooling that have the samples on axis 0, in graph order."""
    graph, layers = model.graph, {layer.node: layer for layer in find_layers(model) if layer.affine}
    batch_size, axes = (next(iter(model.sizes.values())) or (0,))[0], {}
    for node in graph.nodes:
        layer, name = layers.get(node), node.input(0)
        is_pooling = has(node.op, Trait.POOLS_ALL) or (node.op == "ReduceMean" and model.rank(name) == 4)
        if not (is_pooling or (layer and layer.data == name and layer.width > 1)) or name not in graph.producer:
            continue
        shape, axis = model[name] or (), layer.input_axis if layer else 1
        is_batched = len(shape) in (3, 4) and shape[0] == batch_size and model.size(name)
        if is_batched and is_float(model.dtype(name)) and shape[axis] <= MAX_FEATURE_CHANNELS:
            axes[name] = axis
    return axes
