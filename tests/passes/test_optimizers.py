"""However attention is cut, the optimizers that users run next leave its results as they are."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.optimizer import optimize_model

import planc
from planc.formats.tokens import Tokens
from planc.runtime.session import Session
from tests.support import uniform
from tests.transformers import HEADS, WIDTH, texts, transformer

DATA = texts(np.random.default_rng(0).integers(12, 40, 48).tolist())
BUDGET = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.5}, "max_drop": 1}


def narrowed_heads(model):
    result = planc.apply(BUDGET, model, data=DATA)
    assert set(result.lock.narrowed) & result.lock.kept.keys()
    return result


def whole_heads(model):
    return planc.apply(uniform(0.5), model)


def hoisted_readout(model):
    return planc.apply(BUDGET | {"allocation": {"kind": "budget", "max_flops": 0.99}}, model)


def fewer_tokens(model):
    lock = planc.apply(uniform(0.0), model).lock
    result = planc.apply(lock.model_copy(update={"tokens": Tokens(kept={"b1_up": 0.5})}), model)
    assert result.after.macs < result.before.macs
    return result


@pytest.mark.parametrize(
    ("cut", "attention"),
    [
        *((cut, "added mask") for cut in (narrowed_heads, whole_heads, hoisted_readout, fewer_tokens)),
        (fewer_tokens, "no mask"),
    ],
)
def test_optimizers_keep_the_results(cut, attention, tmp_path):
    onnx.save(model := cut(transformer(attention)).model, path := tmp_path / "cut.onnx")
    feeds = texts([30, 12, 21], seed=1)
    [expected] = Session(model, optimize=False).run(feeds)
    optimized = [optimize_model(str(path), "bert", HEADS, WIDTH, opt_level=level).model for level in (0, 1)]
    assert any(node.op_type == "Attention" for each in optimized for node in each.graph.node)
    for each in (model, *optimized):
        session = Session(each)  # The optimizer drops an input that nothing reads.
        [found] = session.run({spec.name: feeds[spec.name] for spec in session.inputs})
        np.testing.assert_allclose(found, expected, atol=2e-4)
