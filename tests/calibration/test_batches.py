"""What the layers are observed and fitted on."""

import numpy as np
import pytest

from planc.calibration.batches import TOKENS_PER_RUN, Batches
from planc.calibration.stages import Stages
from planc.calibration.statistics import Observation
from planc.coupling.analysis import analyse
from planc.data.dataset import from_arrays
from planc.graph.load import load
from planc.graph.trace import trace_at
from tests.support import build
from tests.transformers import texts, transformer

LENGTHS = np.random.default_rng(0).integers(3, 40, 64).tolist()


def observed_mean(model, arrays):
    traced = trace_at(load(model).graph, {"input_ids": (1, 48)})
    observation = Observation(analyse(traced).coupling, from_arrays(arrays, traced.graph.inputs))
    return np.concatenate([each.inputs.mean for each in observation.layers.values()])


@pytest.mark.parametrize("length", ["T", 48])
def test_padding_is_never_observed(length):
    model, arrays = transformer(length=length, blocks=1), texts(LENGTHS, 48)
    other_padding = arrays | {"input_ids": np.where(arrays["attention_mask"], arrays["input_ids"], 7)}
    np.testing.assert_allclose(observed_mean(model, arrays), observed_mean(model, other_padding), atol=1e-5)


def test_texts_are_batched_by_length_and_the_first_batches_hold_all_lengths():
    graph = load(transformer(blocks=1)).graph
    batches = Batches(graph, from_arrays(texts(LENGTHS * 4, 48), graph.inputs))
    masks = [batches[index]["attention_mask"] for index in range(len(batches))]
    assert sum(map(np.sum, masks)) == 4 * sum(LENGTHS) > 0.95 * sum(mask.size for mask in masks)
    assert max(mask.size for mask in masks) <= TOKENS_PER_RUN
    assert np.ptp([mask.shape[1] for mask in masks[:8]]) > 20


def test_stages_do_not_hold_outputs_that_nobody_wants():
    model = build(
        "(float[N,4] x) => (float[N,4] present, float[N,4] y)",
        "present = MatMul(x, $a[4,4])\nhidden = Relu(present)\ny = MatMul(hidden, $b[4,4])",
    )
    assert Stages(trace_at(load(model).graph, None), [2, 3], [[], ["y"]]).live == [["hidden"], ["y"]]


@pytest.mark.parametrize(
    ("output", "body", "is_mirrored"),
    [
        ("float[N,6,1,1]", "c = Conv(x, $w[6,3,1,1])\nr = Relu(c)\ny = GlobalAveragePool(r)", True),
        ("float[N,1,8,8]", "c = Conv(x, $w[1,3,1,1])\ny = Sigmoid(c)", True),
        ("float[N,6]", "f = Flatten(x)\ny = MatMul(f, $w[192,6])", False),
        ("float[N,6,1,6]", "c = Conv(x, $w[6,3,8,3])\ny = Relu(c)", False),
    ],
    ids=["pooled", "mask", "chiral classes", "chiral sequence"],
)
def test_pictures_are_mirrored_only_if_the_answers_stay(output, body, is_mirrored):
    graph = load(build(f"(float[N,3,8,8] x) => ({output} y)", body)).graph
    pictures = np.random.default_rng(0).normal(size=(32, 3, 8, 8)).astype(np.float32)
    batches = Batches(graph, from_arrays({"x": pictures}, graph.inputs))
    assert len(batches) == batches.originals * (1 + is_mirrored)
    if is_mirrored:
        np.testing.assert_array_equal(batches[batches.originals]["x"], batches[0]["x"][..., ::-1])
