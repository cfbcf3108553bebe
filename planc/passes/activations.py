"""Smooth activations such as SiLU, GELU and hard swish become ReLU, which runtimes fuse into the layer before it.

They are recognized by their values, however the graph spells them. Only training recovers from the change.
"""

from dataclasses import replace

import numpy as np

from planc.base.errors import InputError, nearest
from planc.graph.activations import response_curves
from planc.graph.edit import Editor
from planc.graph.layers import find_layers, following_batch_norm
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, Section

GRID = np.linspace(-12, 12, 49, dtype=np.float32)
MAX_DEVIATION, MAX_TAIL_DEVIATION = 0.5, 0.01
"""From ReLU: anywhere on the grid, and at its two ends."""


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # Only the distillation chain weighs this.


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.choices.activations:
        return state
    activations = find_activations(state.model)
    for name in set(state.choices.activations) - activations.keys():
        cause = f"{name!r} is not a layer with a smooth activation"
        raise InputError(f"{context.request.place}: activations", cause, nearest(name, activations))
    return replace(
        state, model=replace_activations(state.model, [activations[name] for name in state.choices.activations])
    )


def find_activations(model: Traced) -> dict[str, tuple[str, str]]:
    """Return, by the name of the layer before it, the input and the output of each replaceable activation."""
    activations = {}
    for layer in (layer for layer in find_layers(model) if layer.plain):
        source = layer.node.output
        while node := _find_affine_successor(model, source):
            source = node
        with np.errstate(all="ignore"):
            curves = response_curves(model, source, GRID.astype(model.dtype(source)))
        for name, curve in curves.items():
            deviation = np.abs(curve.astype(np.float32) - GRID.clip(0))
            if 0 < deviation.max() <= MAX_DEVIATION and deviation[[0, -1]].max() <= MAX_TAIL_DEVIATION:
                activations[layer.name] = source, name
                break
    return activations


def _find_affine_successor(model: Traced, name: str) -> str | None:
    """Return the output of the BatchNorm, bias or scale that alone reads `name`."""
    user = model.graph.only_user(name)
    if user and user.op in ("Add", "Mul") and any(map(model.is_constant, user.inputs)):
        return user.output
    return user.output if user and following_batch_norm(model.graph, name) else None


def replace_activations(model: Traced, activations: list[tuple[str, str]]) -> Traced:
    editor = Editor(model.graph)
    for source, output in activations:
        editor.replace(model.graph.producer[output], "Relu", [source])
    return trace(editor.finish(), model.sizes)
