"""Exact rewrites of what keeps a runtime off its fast kernels, in float and in int8.

- A mean over height and width becomes a global pooling.
- A hard swish, however it is spelled, becomes HardSigmoid and Mul, which fuse into a convolution.
- Constant scales and shifts next to a layer fold into its weights.
- Zero padding before a convolution becomes its `pads`.
- Weights leave the list of inputs, where the runtime cannot prepare them.
"""

import numpy as np

from planc.base.arrays import Array
from planc.graph.activations import response_curves
from planc.graph.edit import Editor, without_listed_weights
from planc.graph.layers import Layer, is_batch_norm
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import batch_norm_affine, channel_vector, from_end, output_bias
from planc.graph.trace import Traced, trace
from planc.graph.weights import along
from planc.measure.work import is_spatial_mean
from planc.passes.context import CompilationState, Context, Section
from planc.passes.fuse import rewrite_until_stable, set_parameters

_GRID = np.concatenate([np.linspace(-8, 8, 129), [-1e3, -50, 50, 1e3]])
_HARD_SWISH = _GRID * np.clip(_GRID / 6 + 0.5, 0, 1)

Affine = tuple[Array, Array]
"""A gain and an offset for each channel."""


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # The plan alone says whether the result is to be deployed as it is.


def apply(context: Context, state: CompilationState) -> CompilationState:
    return state.exactly(streamline(state.model)) if context.plan.deploys else state


def streamline(traced: Traced) -> Traced:
    if (graph := without_listed_weights(traced.graph)) is not traced.graph:
        traced = trace(graph, traced.sizes)
    return rewrite_until_stable(traced, (_pool_means, _gate_hard_swishes, _fold_pads, _fold_after, _fold_before))


def _pool_means(editor: Editor, traced: Traced, _: dict[str, Layer]) -> bool:
    means = [
        node
        for node in traced.graph.nodes
        if is_spatial_mean(traced, node) and node.output not in traced.known and traced.dtype(node.output) == np.float32
    ]
    for node in means:
        if node.get("keepdims", 1):
            editor.replace(node, "GlobalAveragePool", node.inputs[:1])
        else:
            editor.replace(node, "Flatten", [editor.insert(node, "GlobalAveragePool", node.inputs[:1])])
    return bool(means)


def _gate_hard_swishes(editor: Editor, traced: Traced, _: dict[str, Layer]) -> bool:
    graph, changed = traced.graph, False
    for node in graph.nodes:
        if node.op not in ("HardSwish", "Mul") or node.output in traced.known:
            continue
        if traced.dtype(node.output) != np.float32 or any(
            _made_by(traced, name, "HardSigmoid") for name in node.inputs
        ):
            continue
        for name in (name for name in node.inputs if name not in traced.known and traced[name] == traced[node.output]):
            curve = response_curves(traced, name, _GRID).get(node.output)
            if curve is not None and curve[-1] and np.allclose(curve, (gain := curve[-1] / _GRID[-1]) * _HARD_SWISH):
                operands = [name, editor.insert(node, "HardSigmoid", [name], alpha=1 / 6, beta=0.5)]
                if not np.isclose(gain, 1):
                    factor = editor.constant(np.array(gain, np.float32), f"{node.output}_gain")
                    operands = [editor.insert(node, "Mul", operands), factor]
                editor.replace(node, "Mul", operands)
                changed = True
                break
    return changed


def _made_by(traced: Traced, name: str, op: str) -> Node | None:
    node = traced.graph.producer.get(name)
    return node if node and node.op == op else None


def _fold_pads(editor: Editor, traced: Traced, layers: dict[str, Layer]) -> bool:
    changed = False
    for layer in layers.values():
        node, pad = layer.node, _made_by(traced, layer.data, "Pad")
        if not pad or node.op != "Conv" or node.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or pad.input(3):
            continue
        if pad.get("mode", "constant") != "constant" or not all(map(traced.is_constant, pad.reads[1:])):
            continue
        pads = np.reshape(pad.integers("pads", traced.value(pad.input(1))) or [-1, -1], (2, -1))
        zeros = not pad.get("value") and not (pad.input(2) and traced.floats(pad.input(2)).any())
        if zeros and pads.min() >= 0 and not pads[:, :2].any():
            editor.set_input(node, 0, pad.input(0))
            editor.set_attribute(node, "auto_pad", None)
            editor.set_attribute(node, "pads", (pads[:, 2:].ravel() + node.get("pads", 0)).tolist())
            changed = True
    return changed


def _fold_after(editor: Editor, traced: Traced, layers: dict[str, Layer]) -> bool:
    changed = False
    for name, layer in layers.items():
        axis = from_end(traced, name, layer.output_axis)
        gain, offset, last = np.ones(layer.width), output_bias(traced, layer), None
        while (user := traced.graph.only_user(name)) and (step := _affine(traced, user, name, axis, layer.width)):
            gain, offset, last, name = gain * step[0], offset * step[0] + step[1], user, user.output
        if last:
            filters = layer.to_filters(traced.floats(layer.weight)) * gain.reshape(layer.groups, -1, 1, 1)
            set_parameters(editor, traced, layer, layer.from_filters(filters), offset)
            editor.take_over(layer.node, last)
            changed = True
    return changed


def _fold_before(editor: Editor, traced: Traced, layers: dict[str, Layer]) -> bool:
    """Padding is not shifted, so before a padded layer one Add stays."""
    graph, changed = traced.graph, False
    for layer in layers.values():
        node, name, width, steps = layer.node, layer.data, layer.input_width, []
        axis, gain, offset = from_end(traced, name, layer.input_axis), np.ones(width), np.zeros(width)
        while (maker := graph.producer.get(name)) and graph.only_user(name):
            source = next((read for read in maker.inputs if read not in traced.known), "")
            if not (step := _affine(traced, maker, source, axis, width)):
                break
            gain, offset, name = gain * step[0], offset + gain * step[1], source
            steps.append(maker.op)
        padded = layer.transposed or any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME")
        shift_stays = padded and offset.any()
        if not steps or (shift_stays and (steps == ["Add"] or not gain.all())):
            continue
        filters, bias = layer.to_filters(traced.floats(layer.weight)), output_bias(traced, layer)
        if shift_stays:
            shift = offset / gain
            operand = along(shift, 0, -axis) if np.ptp(shift) else shift[0]
            constant = editor.constant(np.asarray(operand, traced.dtype(name)), f"{layer.name}.shift")
            name = editor.insert(node, "Add", [name, constant])
        else:
            response = np.einsum("goit,gi->go", filters, offset.reshape(layer.groups, -1))
            bias = bias + response.reshape(-1) * node.get("alpha", 1.0)
        set_parameters(editor, traced, layer, layer.from_filters(filters * gain.reshape(layer.groups, 1, -1, 1)), bias)
        editor.set_input(node, layer.data_port, name)
        changed = True
    return changed


def _affine(traced: Traced, node: Node, name: str, axis: int, width: int) -> Affine | None:
    """What a node does to each channel of `name`, if it only scales and shifts. `axis` counts from the end."""
    if not name or traced[node.output] != traced[name] or traced.dtype(name).itemsize < 4:
        return None
    if is_batch_norm(traced.graph, node):
        return batch_norm_affine(traced, node) if axis == from_end(traced, name, 1) else None
    ones, zeros = np.ones(width), np.zeros(width)
    if has(node.op, Trait.POINTWISE) and len(node.inputs) == 2:
        first = node.inputs[0] == name
        vector = channel_vector(traced, node.inputs[first], axis, width)
        if vector is None or not np.isfinite(vector).all():
            return None
        if node.op == "Div":
            return (1 / vector, zeros) if first and vector.all() else None
        difference = (ones, -vector) if first else (-ones, vector)
        return {"Add": (ones, vector), "Mul": (vector, zeros), "Sub": difference}.get(node.op)
    return None
