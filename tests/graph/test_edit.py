import numpy as np
import onnx
import pytest

from planc.base.errors import InputError
from planc.graph import weights
from planc.graph.edit import Editor
from planc.graph.load import load
from planc.graph.opsets import raise_opset
from planc.graph.save import to_proto
from planc.runtime.session import Session
from tests.support import build, run

X = np.array([1, -2, 3, -4], np.float32)


def answer(graph):
    model = to_proto(graph.proto, graph.store)
    onnx.checker.check_model(model, full_check=True)
    return Session(model).run({"x": X})[0].tolist()


def test_a_node_with_several_outputs_is_inserted():
    graph = load(build("(float[4] x) => (float[4] y)", "y = Neg(x)")).graph
    editor, node = Editor(graph), graph.producer["y"]
    first, second = editor.insert_many(node, "Split", ["x"], 2, num_outputs=2)
    editor.set_input(node, 0, editor.insert(node, "Concat", [second, first], axis=0))
    assert answer(editor.finish()) == [-3, 4, -1, 2]


def test_nodes_behind_a_renamed_output_produce_the_old_name():
    graph = load(build("(float[4] x) => (float[4] y)", "y = Neg(x)")).graph
    editor, node = Editor(graph), graph.producer["y"]
    positive = editor.insert_after(node, "Relu", [editor.rename_output(node)])
    editor.insert_after(node, "Add", [positive, "x"], output="y")
    assert answer(editor.finish()) == [1, 0, 3, 0]


def test_rerouting_reaches_into_subgraphs_and_spares_added_nodes():
    body = """a = Identity(x)
    top = ReduceMax<keepdims=0>(a)
    c = Cast<to=9>(top)
    y = If(c) <then_branch = t () => (float[4] p) { p = Neg(a) }, else_branch = e () => (float[4] q) { q = Abs(a) }>"""
    model = build("(float[4] x) => (float[4] y)", body)
    graph = load(onnx.shape_inference.infer_shapes(model)).graph
    editor = Editor(graph)
    editor.reroute("a", editor.insert_after(graph.producer["a"], "Relu", ["a"]))
    editor.forget_shapes()
    assert answer(edited := editor.finish()) == [-1, 0, -3, 0]
    assert graph.proto.graph.value_info
    assert not edited.proto.graph.value_info


def test_a_raised_opset_keeps_the_answer_the_weights_and_the_metadata():
    body = """c = Conv(x, $w[64,8,1,1])
    u = Unsqueeze<axes=[0]>(c)
    y = ReduceMean<axes=[0,3,4], keepdims=0>(u)"""
    model = build("(float[N,8,2,2] x) => (float[N,64] y)", body, opset=11)
    model.graph.node[0].metadata_props.add(key="scope", value="stem")
    graph = raise_opset(load(model).graph, 18)
    raised = to_proto(graph.proto, graph.store)
    onnx.checker.check_model(raised, full_check=True)
    assert graph.opset == 18
    assert graph.producer["c"].proto == model.graph.node[0]
    np.testing.assert_allclose(run(raised), run(model), rtol=1e-6)
    assert raise_opset(graph, 13) is graph


def test_an_opset_that_cannot_be_raised_names_a_way_out():
    scan = 'y = Scan<num_scan_inputs=1, body=step(float[4] row) => (float[4] out) {out = Relu(row)}>("", x)'
    graph = load(build("(float[1,3,4] x) => (float[1,3,4] y)", scan, opset=8)).graph
    with pytest.raises(InputError, match="Export it again at opset 13"):
        raise_opset(graph, 13)


def test_a_huge_constant_waits_in_a_file(monkeypatch):
    monkeypatch.setattr(weights, "SPILLED_BYTES", 4096)
    graph = load(build("(float[4] x) => (float[N] y)", "y = MatMul(x, $w[4,512])")).graph
    editor, values = Editor(graph), np.arange(2048, dtype=np.float32).reshape(512, 4).T
    editor.set_constant(graph.producer["y"], 1, values)
    edited = editor.finish()
    assert isinstance(edited.weight("w"), weights.Mapped)
    assert answer(edited) == (X @ values).tolist()
