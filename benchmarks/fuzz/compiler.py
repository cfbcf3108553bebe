"""Mutated models, plans and locks."""

import json
import random
from functools import cache
from pathlib import Path

import onnx

from benchmarks.fuzz.mutations import NUMBERS, mutated_bytes, mutated_document, run
from tests.compiler.test_random_graphs import random_model, random_plan
from tests.passes.test_branches import module
from tests.support import chain

OPS = ["Add", "Concat", "Conv", "ConvTranspose", "Gather", "Gemm", "MatMul", "Reshape", "Shape", "Slice", "Split"]
OPS += ["Expand", "Pad", "Tile", "Identity", "Constant", "BatchNormalization", "Einsum", "Resize", "If", "Nonsense"]


def mutated_model(model: onnx.ModelProto, draw: random.Random) -> bytes:
    graph = (model := onnx.ModelProto.FromString(model.SerializeToString())).graph
    node, tensor = draw.choice(graph.node), draw.choice(graph.initializer)
    names = ["", "x", tensor.name, *(other.output[0] for other in graph.node)]
    match draw.randrange(10):
        case 0:
            node.op_type = draw.choice(OPS)
        case 1:
            node.input[draw.randrange(len(node.input))] = draw.choice(names)
        case 2:
            draw.choice([node.input, node.output, graph.node]).pop()
        case 3 if node.attribute:
            attribute = draw.choice(node.attribute)
            value = draw.choice([draw.choice(NUMBERS), draw.choices(NUMBERS, k=draw.choice([1, 2, 4])), "text", 0.5])
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
        case 4:
            tensor.dims[:] = draw.choice([tensor.dims[::-1], [*tensor.dims, 1], [draw.choice(NUMBERS)]])
        case 5:
            tensor.data_type = draw.randrange(30)
        case 6:
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.flat[0] = draw.choice(
                NUMBERS if values.dtype.kind == "i" else [float("nan"), float("inf"), -1, 1e38]
            )
            tensor.raw_data = values.tobytes()
        case 7:
            model.opset_import[0].version = draw.choice([*NUMBERS, *range(7, 30)])
        case 8:
            draw.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = draw.choice(NUMBERS)
        case _:
            return mutated_bytes(model.SerializeToString(), draw)
    return model.SerializeToString()


@cache
def models() -> list[onnx.ModelProto]:
    small = [model for model in map(random_model, range(120)) if len(model.graph.node) < 22]
    return [*small, chain(16, 16, 4), module()]


def trial(seed: int, folder: Path) -> str:
    draw = random.Random(seed)
    model, plan = draw.choice(models()), random_plan(seed) | {"layers": {"*": 0.5}}
    paths = model_path, plan_path, output = [folder / name for name in ("model.onnx", "plan.json", "out.onnx")]
    model_path.write_bytes(model.SerializeToString())
    plan_path.write_text(json.dumps(plan))
    apply = ["apply", str(plan_path), str(model_path), "-o", str(output)]
    if (target := draw.random()) < 0.7:
        model_path.write_bytes(mutated_model(model, draw))
    else:
        if target > 0.95 and run([*apply, "--no-verify"])[0] == 0:
            (folder / "out.lock.json").replace(plan_path)
        plan_path.write_bytes(mutated_document(plan_path.read_text(), draw))
    output.write_bytes(models()[-1].SerializeToString())  # An earlier model, which only a whole result may replace.
    before = [path.read_bytes() for path in paths]
    others = [
        ["report", str(model_path), "--plan", str(plan_path)],
        ["explain", str(model_path)],
        ["init", str(model_path)],
    ]
    arguments = draw.choice([apply, apply, apply, draw.choice(others)])
    status, message = run(arguments)
    wrote = status == 0 and arguments is apply
    assert [path.read_bytes() for path in paths][: 2 if wrote else 3] == before[: 2 if wrote else 3], "a file changed"
    assert not list(folder.glob(".planc*")), "a scratch file was left"
    assert "fault in planc" not in message, message
    return f"exit {status}"
