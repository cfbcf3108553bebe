"""Small models written as ONNX text, and checks that every pruned model must pass."""

import re
from collections import Counter

import numpy as np
import onnx
import scipy.ndimage
from onnx import numpy_helper

import planc
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session

_WEIGHT = re.compile(r"\$([\w.]+)\[([\d, ]*)\]")
_INTEGERS = re.compile(r"#\[([-\d, ]*)\]|#(-?\d+)")


def build(signature, body, opset=18, seed=0, functions="", **values):
    """A model from ONNX text, in which `$w[8,3,1,1]` is a random weight, `#[1,-1]` and `#0` are integer constants,
    and each node is named after its first output. `values` sets weights by name."""
    tensors = {}

    def weight(match):
        name, shape = match[1], tuple(int(size) for size in match[2].split(",") if size.strip())
        generator = np.random.default_rng([seed, *name.encode()])
        scale = np.sqrt(2 / np.prod(shape[1:] if len(shape) > 2 else shape[:1])) if len(shape) > 1 else 0.5
        drawn = generator.uniform(0.5, 1.5, shape) if "var" in name else generator.normal(0, scale, shape)
        given = np.asarray(values.get(name, drawn))
        tensors.setdefault(
            name, np.broadcast_to(given.astype(np.float32) if given.dtype in (float, int) else given, shape)
        )
        return f'"{name}"'

    def integers(match):
        name = f"ints{len(tensors)}"
        tensors[name] = np.array(int(match[2]) if match[2] else [int(item) for item in match[1].split(",")], np.int64)
        return name

    text = _INTEGERS.sub(integers, _WEIGHT.sub(weight, body))
    imports = f'"" : {opset}' + (', "custom" : 1' if "custom." in text else "")
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g {signature} {{ {text} }} {functions}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in tensors.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def norm(name, channels):
    """The four operands of a BatchNormalization."""
    return ", ".join(f"${name}_{part}[{channels}]" for part in ("scale", "shift", "mean", "var"))


def uniform(ratio, **fields):
    return {"version": 1, "allocation": {"kind": "uniform", "ratio": ratio}, "align": 1, "recover": "none", **fields}


def prune(model, plan=0.5, shapes=None, **fields):
    """Apply with verification against the masked original, then the full checker and the preview's counts."""
    plan = uniform(plan, **fields) if isinstance(plan, float) else plan
    result = planc.apply(plan, model, shapes=shapes)
    assert result.difference is not None
    onnx.checker.check_model(result.model, full_check=True)
    assert planc.report(model, plan=plan, shapes=shapes).totals == planc.report(result.model, shapes=shapes).totals
    return result


def widths(model, shapes=None):
    model = getattr(model, "model", model)
    return {
        layer.name: layer.figures.width for layer in planc.report(model, shapes=shapes).layers if layer.figures.width
    }


def run(model, shapes=None, seed=0):
    session = Session(getattr(model, "model", model), threads=1)
    return session.run(random_feeds(session.inputs, shapes or {}, seed))[0]


def operand(model, node, port):
    name = find(model, node).input[port]
    return numpy_helper.to_array(next(tensor for tensor in model.graph.initializer if tensor.name == name))


def find(model, name):
    return next(node for node in model.graph.node if node.name == name)


def attribute(model, node, key):
    return onnx.helper.get_node_attr_value(find(model, node), key)


def kept(result, layer):
    parts = [[int(bound) for bound in part.split("-")] for part in result.lock.kept[layer].split(",")]
    return [index for part in parts for index in range(part[0], part[-1] + 1)]


def chain(*sizes, **values):
    """Convolutions c1, c2, … with ReLU between them. The last is the output, so it stays whole."""
    lines, previous = [], "x"
    for index, (inputs, outputs) in enumerate(zip((3, *sizes), sizes, strict=False), 1):
        lines.append(
            f"c{index} = Conv<pads=[1,1,1,1]>({previous}, $w{index}[{outputs},{inputs},3,3], $b{index}[{outputs}])"
        )
        lines.append(f"{(previous := f'r{index}')} = Relu(c{index})")
    signature = f"(float[N,3,8,8] x) => (float[N,{sizes[-1]},8,8] c{len(sizes)})"
    return build(signature, "\n".join(lines[:-1]), **values)


def replay(model, data=None, shapes=None, **sections):
    """Apply a lock with these sections, as if a search had chosen them. Its preview must have the same structure."""
    plan = {"version": 1, "use": ["channels", "depth", "positions"], "recover": "none"}
    lock = planc.apply(plan, model, data=data, shapes=shapes).lock.model_dump(mode="json", exclude_unset=True)
    lock |= {"agreement": None, **sections}
    result = planc.apply(lock, model, data=data, shapes=shapes)
    onnx.checker.check_model(result.model, full_check=True)
    assert planc.report(model, plan=lock, shapes=shapes).totals == result.after
    assert [list(each.graph.input) for each in (model, result.model)] == [list(model.graph.input)] * 2
    assert list(result.model.graph.output) == list(model.graph.output)
    return result


def pictures(count, size=(16, 16), seed=0):
    """Smooth ones, since a lower resolution would lose all of white noise."""
    coarse = np.random.default_rng(seed).normal(size=(count, 3, 3, 3))
    return {"x": scipy.ndimage.zoom(coarse, (1, 1, size[0] / 3, size[1] / 3), order=1).astype(np.float32)}


def relative_error(result, model, feeds):
    expected, found = (Session(getattr(each, "model", each)).run_samples(feeds)[0] for each in (model, result))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def operators_of(result):
    return Counter(node.op_type for node in getattr(result, "model", result).graph.node)
