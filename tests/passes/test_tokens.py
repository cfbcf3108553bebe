"""Tokens merge wherever a graph treats them all alike."""

import numpy as np
import onnx
import pytest

from planc.data.dataset import from_arrays
from planc.formats.tokens import Tokens
from planc.graph.load import load
from planc.graph.save import open_session
from planc.graph.trace import trace_at
from planc.measure.counts import count
from planc.passes import tokens
from planc.passes.positions.samples import trace_smallest_sample
from planc.passes.readout import hoist_readouts
from tests.support import chain
from tests.transformers import ATTENTION, texts, transformer

LENGTH = 40
SECTION = Tokens(kept={"b0_up": 0.7, "b1_up": 0.6})


def traced(model):
    return trace_at(load(model).graph, {"input_ids": (1, LENGTH)})


def answer(model, feeds):
    return open_session(model.graph.proto, model.graph.store, threads=1).run(feeds)[0]


@pytest.mark.parametrize(
    ("attention", "end"),
    [*((each, "class token") for each in ATTENTION), ("added mask", "last token"), ("fused", "sequence")],
)
def test_merging_equal_tokens_changes_nothing(attention, end):
    """Without positions, a text of five words has five kinds of token, and each must still count as often."""
    model = hoist_readouts(traced(transformer(attention, end, position_table=0.0)))
    merged = tokens.with_fewer_tokens(model, SECTION)
    assert merged["b1_up"] == (1, 17, 96)
    feeds = texts([LENGTH, LENGTH] if attention == "no mask" or end == "last token" else [LENGTH, 23, 5], words=7)
    expected, found = answer(model, feeds), answer(merged, feeds)
    real = feeds["attention_mask"] == 1 if end == "sequence" else ...
    np.testing.assert_allclose(found[real], expected[real], atol=2e-4)


@pytest.mark.parametrize(("attention", "end"), [("added mask", "sequence"), ("fused", "class token")])
def test_a_result_depends_on_neither_padding_nor_other_samples(attention, end):
    merged = tokens.with_fewer_tokens(traced(transformer(attention, end)), SECTION)
    lengths = [45, 1, 2, 9, 14, 30]
    feeds = texts(lengths, width=48)
    for row, (length, together) in enumerate(zip(lengths, answer(merged, feeds), strict=True)):
        [alone] = answer(merged, {name: array[row : row + 1, :length] for name, array in feeds.items()})
        np.testing.assert_allclose(together[: len(alone)], alone, atol=2e-4)


@pytest.mark.parametrize(("length", "expected"), [(48, 21), (LENGTH, 17), (25, 17), (12, 12)])
def test_no_sequence_is_merged_below_the_confirmed_length(length, expected):
    model = traced(transformer(end="sequence"))
    smallest = trace_smallest_sample(model, from_arrays(texts([48, LENGTH, 45]), model.graph.inputs))
    [confirmed_length] = {each["tokens"].confirmed_length for each in tokens.options(model, smallest)}
    merged = tokens.with_fewer_tokens(model, SECTION.model_copy(update={"confirmed_length": confirmed_length}))
    assert trace_at(merged.graph, {"input_ids": (1, length)})["b1_up"][1] == expected


def test_constant_reshape_targets_follow():
    feeds = texts([LENGTH, 20, 31])
    fixed, free = (tokens.with_fewer_tokens(traced(transformer(length=each)), SECTION) for each in (LENGTH, "T"))
    np.testing.assert_allclose(answer(fixed, feeds), answer(free, feeds), atol=2e-4)


def test_options_go_from_mild_to_deep():
    model = traced(transformer(blocks=6, end="sequence"))
    results = [tokens.with_fewer_tokens(model, each["tokens"]) for each in tokens.options(model)]
    shares = [count(each).totals.macs / count(model).totals.macs for each in results]
    assert len(shares) >= 8
    assert shares[0] > 0.85
    assert shares[-1] < 0.45
    assert tokens.why_not(model) == ""
    assert not any(each.rejected or each.observed for each in results)
    assert {node.domain for node in results[-1].graph.proto.graph.node} == {""}
    assert results[-1].graph.proto.graph.output == model.graph.proto.graph.output


def test_places_that_are_gone_are_skipped():
    model = traced(transformer())
    assert tokens.with_fewer_tokens(model, Tokens(kept={"gone": 0.5})) is model
    assert tokens.with_fewer_tokens(model, Tokens(kept={"gone": 0.5, "b1_up": 0.5}))["b2_k"] == (1, 20, 64)


def test_an_output_in_the_middle_keeps_every_position():
    model = transformer()
    model.graph.output.append(onnx.helper.make_tensor_value_info("b1_end", 1, ["N", "T", 64]))
    merged = tokens.with_fewer_tokens(traced(model), Tokens(kept={"b0_up": 0.5}))
    assert (merged["b1_k"], merged["b1_end"]) == ((1, 20, 64), (1, LENGTH, 64))


@pytest.mark.parametrize("attention", ["added mask", "fused"])
def test_a_causal_mask_rules_merging_out(attention):
    model = traced(transformer(attention, mask="causal"))
    assert tokens.options(model) == []
    assert "needs every token in its place" in tokens.why_not(model)


def test_a_convolutional_network_has_no_tokens():
    model = trace_at(load(chain(8, 4)).graph, None)
    assert (tokens.options(model), tokens.describe(model)) == ([], "")
    assert "no attention" in tokens.why_not(model)
