"""A model's constants, addressed by the nodes that read them.

The names of initializers depend on the values that passes wrote, but those of node outputs only on the structure.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import write
from planc.graph.trace import Traced, trace

Operands = Mapping[str, Array]
"""The values of constants, by `get_operand_key`."""


def get_operand_key(node: Node, port: int) -> str:
    return f"{next(filter(None, node.outputs), '')}:{port}"


def find_operands(model: Traced) -> dict[str, tuple[Node, int]]:
    """Return each constant input of a node that depends on the model's inputs. Quantized constants stay quantized."""
    return {get_operand_key(*operand): operand for operand in _iterate_operands(model)}


def _iterate_operands(model: Traced) -> Iterator[tuple[Node, int]]:
    dequantized: set[str] = set()
    for node in model.graph.nodes:
        is_constant = model.is_constant(node.output)
        if is_constant and (has(node.op, Trait.QUANTIZES) or not dequantized.isdisjoint(node.inputs)):
            dequantized.update(node.outputs)
        elif is_constant:
            continue
        for port, name in enumerate(node.inputs):
            if model.is_constant(name) and name not in dequantized:
                yield node, port


def read_changed_operands(model: Traced, base: Traced) -> dict[str, Array]:
    """Return the constants of `model` that `base` has too, with the same shape and other values."""
    base_operands, changed = find_operands(base), {}
    for key, (node, port) in find_operands(model).items():
        if key in base_operands:
            values, base_values = model.value(node.inputs[port]), base.value(base_operands[key][0].inputs[port])
            if values is None or base_values is None or values.shape != base_values.shape:
                continue
            if values.tobytes() != base_values.tobytes():
                changed[key] = values
    return changed


def write_operands(model: Traced, operands: Operands) -> Traced:
    """Raise KeyError for a key that `model` lacks, and ValueError for values of another size."""
    editor, known = Editor(model.graph), find_operands(model)
    for key, values in sorted(operands.items()):  # The order of the initializers follows this one.
        node, port = known[key]
        if shape := model[name := node.inputs[port]]:
            write(editor, model, node, port, np.reshape(values, shape))
        else:
            editor.set_constant(node, port, np.asarray(values, model.dtype(name)).reshape(()))
    return trace(editor.finish(), model.sizes) if operands else model
