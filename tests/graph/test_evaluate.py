"""planc's own kernels for constants, against onnx's reference evaluator."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from planc.graph.evaluate import _KERNELS, NotEvaluableError, evaluate
from planc.graph.model import Node

OPSET = 21
_generator = np.random.default_rng(0)
X, Y = _generator.normal(0, 3, (2, 2, 4, 6)).astype(np.float32)
CODES = _generator.integers(-100, 100, (2, 4, 6), np.int8)
SIGNED, DIVISORS = np.array([7, -7, 7, -7, 6]), np.array([2, 2, -2, -2, 3])


def ints(*values):
    return np.array(values, np.int64)


UNARY = "Abs Ceil Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Neg Reciprocal Relu Sigmoid Softmax Tanh"
CASES = [
    *((op, [X], {}) for op in (*UNARY.split(), "Transpose", "Clip")),
    *((op, [X, Y[0]], {}) for op in ("Add", "Div", "Equal", "Greater", "Less", "Mul", "Sub")),
    *((op, [X, Y, Y[0]], {}) for op in ("Max", "Min", "Sum")),
    *((op, [X > 0, Y > 0], {}) for op in ("And", "Or")),
    ("Not", [X > 0], {}),
    ("Sqrt", [np.abs(X)], {}),
    ("Where", [X > 0, X, Y[0]], {}),
    ("Cast", [X], {"to": TensorProto.INT64}),
    ("CastLike", [X, np.float16(0)], {}),
    ("Clip", [X, None, np.float32(1)], {}),
    ("Clip", [SIGNED, np.int64(0)], {}),
    ("Concat", [X, Y], {"axis": -2}),
    ("ConstantOfShape", [ints(2, 3)], {}),
    ("ConstantOfShape", [ints(2)], {"value": numpy_helper.from_array(ints(5))}),
    ("DequantizeLinear", [CODES, np.float32(0.5), np.int8(3)], {}),
    ("DequantizeLinear", [CODES, X[0, 0], CODES[0, 0]], {"axis": -1}),
    ("DequantizeLinear", [CODES, X[:, :2]], {"block_size": 2}),
    ("Div", [SIGNED, DIVISORS], {}),
    ("Expand", [X[:, :1], ints(3, 1, 4, 1)], {}),
    ("Gather", [X, ints(-1, 0)], {"axis": 2}),
    ("Gather", [SIGNED, np.int64(1)], {}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("HardSigmoid", [X], {"alpha": 0.1, "beta": 0.4}),
    ("LeakyRelu", [X], {"alpha": 0.3}),
    ("Mod", [SIGNED, DIVISORS], {}),
    ("Mod", [X, Y], {"fmod": 1}),
    ("Pow", [X, np.int64(3)], {}),
    ("Range", [np.int64(9), np.int64(1), np.int64(-3)], {}),
    ("Range", [np.float32(0), np.float32(1), np.float32(0.25)], {}),
    ("Reshape", [X, ints(0, -1, 3)], {}),
    ("Reshape", [X[:0], ints(4, 0)], {"allowzero": 1}),
    ("Slice", [X, ints(1), ints(2**62)], {}),
    ("Slice", [X, ints(-1, 1), ints(-(2**62), 3), ints(-1, 1), ints(-2, 1)], {}),
    ("Softmax", [X], {"axis": 1}),
    ("Softmax", [np.array([[0, 1], [-200, -201]], np.float32)], {}),
    ("Squeeze", [X[:1, :1]], {}),
    ("Squeeze", [X[:1, :1], ints(-2)], {}),
    ("Transpose", [X], {"perm": [1, 2, 0]}),
    ("Unsqueeze", [X, ints(0, -1)], {}),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_kernel_agrees_with_the_reference(op, inputs, attributes):
    arrays = [None if value is None else np.asarray(value) for value in inputs]
    names = ["" if value is None else f"x{at}" for at, value in enumerate(arrays)]
    node = helper.make_node(op, names, ["y"], **attributes)
    feeds = {name: value for name, value in zip(names, arrays, strict=True) if name}
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    graph = helper.make_graph([node], "one", typed, [helper.make_empty_tensor_value_info("y")])
    (expected,) = ReferenceEvaluator(graph, opsets={"": OPSET}).run(None, feeds)
    (found,) = evaluate(Node(node), arrays, {"": OPSET})
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_every_kernel_has_a_case():
    assert {op for op, _, _ in CASES} == set(_KERNELS)


def test_operands_that_do_not_fit_cannot_be_evaluated():
    with pytest.raises(NotEvaluableError):
        evaluate(Node(helper.make_node("Reshape", ["x", "shape"], ["y"])), [X, ints(5)], {"": OPSET})
