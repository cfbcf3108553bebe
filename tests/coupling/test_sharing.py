"""Stored tensors with several readers, and those that are listed as inputs."""

import numpy as np
import onnx
import pytest

import planc
from planc.graph.edit import without_listed_weights
from planc.graph.load import load
from planc.runtime.session import Session
from tests.subgraphs import kernels, pyramid
from tests.support import build, norm, operand, prune, uniform, widths


def listed(model, *names):
    tensors = [tensor for tensor in model.graph.initializer if not names or tensor.name in names]
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in tensors
    )
    return model


def inputs(model):
    return [value.name for value in model.graph.input]


def test_a_head_on_several_levels_is_cut_once():
    result = prune(pyramid())
    assert kernels(result) == [(4, 16, 1, 1), (16, 3, 1, 1), (16, 3, 1, 1), (16, 16, 3, 3)]


def test_one_use_that_must_stay_whole_holds_the_others():
    model = pyramid()
    model.graph.output.append(onnx.helper.make_tensor_value_info("r1", onnx.TensorProto.FLOAT, ["N", 32, 4, 4]))
    assert kernels(prune(model)) == [(4, 32, 1, 1), (16, 3, 1, 1), (16, 3, 1, 1), (32, 16, 3, 3)]


@pytest.mark.parametrize("head", ["t = Transpose(table)\ny = MatMul(r, t)", "y = Gemm<transB=1>(r, table)"])
def test_a_table_that_is_also_the_last_layer_stays_one_tensor(head):
    body = f"e = Gather($table[50,32], ids)\nh = MatMul(e, $mix[32,32])\nr = Relu(h)\n{head}"
    assert kernels(prune(build("(int64[3] ids) => (float[3,50] y)", body))) == [(16, 16), (50, 16)]


def test_equal_vectors_part():
    body = "a = Gemm(x, $wa[8,32], $b[32])\nc = Gemm(a, $wc[32,32], $b[32])\ny = Gemm(c, $wy[32,4])"
    result = prune(build("(float[1,8] x) => (float[1,4] y)", body), layers={"c": 0.25})
    assert [len(operand(result.model, name, 2)) for name in "ac"] == [16, 24]


def test_listed_weights_leave_the_inputs_of_a_pruned_model():
    body = f"""a = Conv(x, $wa[16,3,1,1], $ba[16])
    n = BatchNormalization(a, {norm("n", 16)})
    p = ReduceMean<keepdims=0>(n, #[2,3])
    m = MatMul(p, $wm[16,4])
    y = Add(m, $bm[4])"""
    model = build("(float[1,3,4,4] x) => (float[1,4] y)", body)
    listed(model, *(tensor.name for tensor in model.graph.initializer if not tensor.name.startswith("ints")))
    assert inputs(prune(model).model) == ["x"]
    assert planc.apply({"version": 1}, model).model == model
    assert inputs((graph := without_listed_weights(load(model).graph)).proto) == ["x"]
    assert without_listed_weights(graph) is graph


@pytest.mark.parametrize(("shape", "names"), [("1,32", ["style"]), ("32", ["style"]), ("1,32", [])])
def test_another_input_with_a_default_keeps_its_shape(shape, names):
    body = f"a = MatMul(x, $wa[8,32])\ns = Add(a, $style[{shape}])\nb = MatMul(s, $wb[32,32])\ny = MatMul(b, $wy[32,4])"
    model = listed(build("(float[1,8] x) => (float[1,4] y)", body), *names)
    result = planc.apply(uniform(0.5), model)
    assert inputs(result.model) == ["x", "style"]
    assert widths(result) == {"a": 32, "b": 16, "y": 4}
    assert "with a default value" in planc.explain(model).fixed["a"][0].text
    style = np.ones([int(size) for size in shape.split(",")], np.float32)
    assert Session(result.model).run({"x": np.zeros((1, 8), np.float32), "style": style})[0].any()
