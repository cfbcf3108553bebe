"""Layers in branches, loops and local functions are pruned like any others."""

import numpy as np
import onnx
import pytest

import planc
from planc.coupling import rewrite
from planc.graph.load import load
from planc.graph.save import to_proto
from planc.graph.trace import trace_at
from planc.graph.weights import Cut
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session
from tests.subgraphs import BLOCKS, FORMS, branching, by_rate, looping, scanning
from tests.support import build, prune, uniform, widths


def answers(model, **given):
    session = Session(getattr(model, "model", model))
    return session.run(random_feeds(session.inputs, {}) | {name: np.asarray(value) for name, value in given.items()})


@pytest.mark.parametrize("name", FORMS)
def test_the_flat_view_is_nested_again_as_it_was(name):
    model = FORMS[name]()
    graph = trace_at(load(model).graph, None).graph
    assert not any(node.has_subgraph for node in graph.nodes)
    assert to_proto(graph.written, graph.store) == model
    onnx.checker.check_model(again := to_proto(graph.proto, graph.store), full_check=True)
    for flag in [{"flag": False}, {"flag": True}] if len(model.graph.input) > 1 else [{}]:
        np.testing.assert_equal(answers(again, **flag), answers(model, **flag))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("mode", ["remove", "zero"])
def test_every_hidden_layer_is_cut(name, mode):
    model = FORMS[name]()
    result = prune(model, mode=mode)
    assert [value.name for value in result.model.graph.input] == [value.name for value in model.graph.input]
    if mode == "remove":
        assert set(widths(model).values()) == {32, 4}
        assert set(widths(result).values()) == {16, 4}


@pytest.mark.parametrize("name", FORMS)
def test_channels_that_nothing_reads_go_without_changing_the_answer_on_any_branch(name):
    model = FORMS[name]()
    for tensor in (tensor for tensor in model.graph.initializer if 32 in tensor.dims):
        values = onnx.numpy_helper.to_array(tensor).copy()
        for axis in np.flatnonzero(np.array(values.shape) == 32):
            values.swapaxes(0, axis)[1::2] = 0
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    result = prune(model)
    for flag in [{"flag": False}, {"flag": True}] if len(model.graph.input) > 1 else [{}]:
        np.testing.assert_allclose(answers(result, **flag)[0], answers(model, **flag)[0], atol=1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_a_plan_with_only_a_version_changes_no_byte(name, tmp_path):
    result = planc.apply({"version": 1}, model := FORMS[name](), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == result.model == model


def test_a_weight_that_both_branches_read_is_cut_once():
    result = prune(branching(other=""))
    assert sorted(tuple(tensor.dims) for tensor in result.model.graph.initializer) == [(8, 16), (16, 4)]
    assert (result.before.params, result.after.params) == (8 * 32 + 32 * 4, 8 * 16 + 16 * 4)


@pytest.mark.parametrize("branch", ["up", "up2"])
def test_a_wrong_cut_is_caught_on_either_branch(monkeypatch, branch):
    model = branching()
    wrong = onnx.numpy_helper.to_array(next(each for each in model.graph.initializer if each.name == branch))

    def cut(source, keep, **options):
        shift = int(np.array_equal(source.array(), wrong))
        return Cut(source, {axis: np.roll(mask, shift) for axis, mask in keep.items()}, **options)

    monkeypatch.setattr(rewrite, "Cut", cut)
    with pytest.raises(planc.CheckError, match="differs"):
        planc.apply(uniform(0.5), model)


def test_a_branch_for_another_size_is_cut_as_far_as_it_runs():
    model, shapes = by_rate(), {"x": (1, 8, 2)}
    result = prune(model, shapes=shapes)
    assert widths(result, shapes) == {"a": 16, "b": 16, "p": 4, "c": 16, "d": 32, "q": 4}
    assert "cannot run at this input size" in planc.explain(model, shapes=shapes).fixed["d"][0].text
    for rate, length in ((16, 2), (8, 1)):
        feeds = {"x": np.ones((1, 8, length), np.float32), "rate": np.array(rate)}
        assert Session(result.model).run(feeds)[0].shape == (1, 4)


def test_a_state_that_grows_with_each_trip_keeps_its_width_free():
    body = """s = MatMul(x, $up[8,32])
    all = Loop(#3, , s) <body = b (int64 i, bool go, float[?,32] v) => (bool on, float[?,32] w) {
        on = Identity(go)
        m = MatMul(v, $mix[32,32])
        w = Concat<axis=0>(v, m) }>
    y = MatMul(all, $down[32,4])"""
    result = prune(build("(float[1,8] x) => (float[8,4] y)", body))
    assert widths(result) == {"s": 16, "m": 16, "y": 4}


def test_a_state_that_the_model_returns_stays_whole():
    model = looping()
    model.graph.output.append(onnx.helper.make_tensor_value_info("last", onnx.TensorProto.FLOAT, [2, 32]))
    assert "output of the model" in planc.explain(model).fixed["m"][0].text


def test_a_function_with_its_own_weight_holds_it_once():
    kernel = ",".join(map(str, np.random.default_rng(0).normal(0, 0.2, 32 * 32).round(3)))
    mix = f"""<domain: "custom", opset_import: ["" : 17]> Mix (v) => (o) {{
        k = Constant<value = float[32,32] {{{kernel}}}>() m = MatMul(v, k) o = Add(m, v) }}"""
    body = "a = MatMul(x, $up[8,32])\nb = custom.Mix(a)\nc = custom.Mix(b)\ny = MatMul(c, $down[32,4])"
    model = build("(float[2,8] x) => (float[2,4] y)", body, functions=mix + BLOCKS)
    for tensor in [model.functions[0].node[0].attribute[0].t]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)))
    result = prune(model)
    assert sorted(tuple(tensor.dims) for tensor in result.model.graph.initializer) == [(8, 16), (16, 4), (16, 16)]


def test_the_nodes_of_a_subgraph_may_be_out_of_order():
    model = branching()
    for branch in model.graph.node[0].attribute:
        branch.g.node.reverse()
    assert set(widths(planc.apply(uniform(0.5), model)).values()) == {16, 4}


def test_a_kernel_that_a_branch_for_another_size_shares_stays_whole_and_says_why():
    model = by_rate()
    for node in model.graph.node[1].attribute[1].g.node:
        node.input[:] = [{"wc": "wa", "wq": "wp"}.get(name, name) for name in node.input]
    [reason] = planc.explain(model, shapes={"x": (1, 8, 2)}).fixed["b"]
    assert str(reason) == "y: If has a branch that cannot run at this input size; choose another with --shape"


@pytest.mark.parametrize(("last", "cause"), [("custom.F0(v)", "calls itself"), ("Relu(v)", "limit of 500,000 nodes")])
def test_functions_that_have_no_end_are_refused(last, cause):
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]>'
    doubling = (f"{header} F{at} (v) => (o) {{ m = custom.F{at + 1}(v) o = custom.F{at + 1}(m) }}" for at in range(30))
    functions = f"{' '.join(doubling)} {header} F30 (v) => (o) {{ o = {last} }}"
    with pytest.raises(planc.InputError, match=cause):
        planc.report(build("(float[2] x) => (float[2] y)", "y = custom.F0(x)", functions=functions))


@pytest.mark.parametrize("key", ["num_scan_inputs", "scan_output_axes"])
def test_a_scan_whose_attributes_do_not_fit_is_an_input_error(key):
    model = scanning()
    wrong = next(each for each in model.graph.node[2].attribute if each.name == key)
    wrong.CopyFrom(onnx.helper.make_attribute(key, 5 if key == "num_scan_inputs" else [0, 1, 2]))
    with pytest.raises(planc.InputError):
        planc.apply(uniform(0.5), model)
