"""Layers that are not plain: ONNX Runtime's fused ones, recurrences, tables, Einsum weights and DeformConv."""

import numpy as np
import pytest

import planc
from planc.graph.load import load
from planc.graph.trace import trace_at
from tests.fused import CASES, IDS, MAPS, TOKENS, build_fused, case, labelled_samples
from tests.support import attribute, kept, operand, prune, run, uniform, widths


@pytest.mark.parametrize("name", CASES)
def test_half_goes(name):
    assert widths(prune(case(name))).items() >= CASES[name][2].items()


@pytest.mark.parametrize("name", CASES)
def test_shapes_are_known_without_a_run(name):
    traced = trace_at(load(case(name)).graph, None)
    assert not traced.observed
    assert all(traced.size(output) for node in traced.graph.nodes for output in node.outputs)


@pytest.mark.parametrize("name", CASES)
def test_zeroing_gives_what_removal_gives(name):
    model = case(name)
    np.testing.assert_allclose(run(prune(model, mode="zero")), run(prune(model)), atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_every_criterion_and_recovery_works_and_replays(name):
    model = case(name)
    data = labelled_samples(model)
    for criterion in ("weight", "l1", "random", "bn_scale", "reconstruction", "senpis"):
        recover = "refit" if criterion == "reconstruction" else "bias"
        result = planc.apply(uniform(0.5, criterion=criterion, recover=recover, max_drop=1), model, data=data)
        assert widths(result).items() >= CASES[name][2].items()
    assert planc.apply(result.lock, model, data=data, verify=False).model == result.model


@pytest.mark.parametrize("name", CASES)
def test_budgets_are_met_with_and_without_data(name):
    model = case(name)
    plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.8, "max_params": 0.8}, "max_drop": 1}
    for data in (None, labelled_samples(model)):
        result = planc.apply(plan, model, data=data)
        assert result.after.flops <= 0.8 * result.before.flops
        assert result.after.params <= 0.8 * result.before.params


@pytest.mark.parametrize("criterion", ["magnitude", "weight"])
def test_the_hidden_units_with_the_weakest_gates_go(criterion):
    gates = np.ones((2, 4, 16, 16))
    gates[:, :, 1::2] = 0.01
    model = case("LSTM", lw=gates.reshape(2, 64, 16), wy=1.0)
    assert kept(prune(model, criterion=criterion), "l") == list(range(0, 16, 2))


def test_a_recurrence_that_names_only_its_last_state_is_pruned():
    model = case("RNN")
    next(node for node in model.graph.node if node.op_type == "RNN").output[0] = ""
    assert attribute(prune(model).model, "l", "hidden_size") == 16


@pytest.mark.parametrize(
    ("signature", "state", "why"),
    [
        ("(float[6,1,8] x, float[1,1,16] start) => (float[6,1,1,4] y)", ', "", "", start', "an input of the model"),
        ("(float[6,1,8] x) => (float[6,1,1,4] y, float[1,1,16] h)", "", "an output of the model"),
    ],
)
def test_a_state_that_the_caller_holds_keeps_its_size(signature, state, why):
    body = f"""
        a = MatMul(x, $wa[8,16])
        l, h = LSTM<hidden_size=16>(a, $lw[1,64,16], $lr[1,64,16]{state})
        y = MatMul(l, $wy[16,4])"""
    model = build_fused(signature, body)
    assert widths(prune(model)) == {"a": 8, "l": 16, "y": 4}
    assert why in planc.explain(model).fixed["l"][0].text


def test_query_heads_go_from_each_group_where_the_cache_holds_the_keys():
    body = """
        q = MatMul(x, $wq[8,32])
        o = Attention<q_num_heads=4, kv_num_heads=2>(q, keys, keys)
        y = MatMul(o, $wy[32,4])"""
    result = prune(build_fused("(float[1,6,8] x, float[1,9,16] keys) => (float[1,6,4] y)", body))
    assert [attribute(result.model, "o", key) for key in ("q_num_heads", "kv_num_heads")] == [2, 2]


def test_a_fused_bert_keeps_its_width_unless_prune_normalized():
    body = """
        e, mask = ms.EmbedLayerNormalization(x, "", $words[50,32], $places[6,32], "", $g[32], $b[32])
        a = ms.Attention<num_heads=4>(e, $wa[32,96], $ba[96])
        d = MatMul(a, $wd[32,32])
        o = ms.SkipLayerNormalization(d, e, $g2[32], $b2[32], $bd[32])
        p = ReduceMean<keepdims=0>(o, #[1])
        y = MatMul(p, $wy[32,4])"""
    model = build_fused(IDS, body)
    assert widths(prune(model)) == {"e": 32, "a": 16, "d": 32, "y": 4}
    narrowed = prune(model, prune_normalized=True)
    assert widths(narrowed) == {"e": 16, "a": 16, "d": 16, "y": 4}
    assert operand(narrowed.model, "e", 3).shape == (6, 16)


def test_a_normalised_sum_that_is_used_keeps_its_width():
    body = """
        a = MatMul(x, $wa[8,16])
        n, mean, spread, sum = ms.SkipSimplifiedLayerNormalization(a, a, $g[16])
        s = Add(n, sum)
        o = MatMul(s, $wo[16,32])
        p = ReduceMean<keepdims=0>(o, #[1])
        y = MatMul(p, $wy[32,4])"""
    assert widths(prune(build_fused(TOKENS, body), prune_normalized=True)) == {"a": 16, "o": 16, "y": 4}


def test_a_dead_fused_channel_leaves_its_activated_bias_to_a_fused_reader():
    body = """
        a = ms.FusedConv<activation="LeakyRelu", activation_params=[0.25]>(x, $wa[4,3,1,1], $ba[4])
        o = ms.FusedConv<activation="Relu">(a, $wo[4,4,1,1])
        y = ReduceMean<keepdims=0>(o, #[2,3])"""
    model = build_fused(MAPS, body, wa=np.array([1, 0, 1, 0]).reshape(4, 1, 1, 1), ba=np.array([0, 2, 0, -3]))
    result = prune(model, criterion="weight", recover="bias")
    assert kept(result, "a") == [0, 2]
    np.testing.assert_allclose(run(result), run(model), atol=1e-5)


def test_a_fused_decoder_step_loses_query_heads_and_keeps_its_cache():
    signature = "(float[1,1,8] x, float[1,2,5,8] keys, float[1,2,5,8] values) => (float[1,1,4] y, float[1,2,6,8] ks)"
    body = """
        q = MatMul(x, $wq[8,64])
        lengths = Cast<to=6>(#[5])
        total = Cast<to=6>(#6)
        o, ks, vs = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, "", "", keys, values, lengths, total)
        y = MatMul(o, $wy[32,4])"""
    result = prune(build_fused(signature, body))
    assert [attribute(result.model, "o", key) for key in ("num_heads", "kv_num_heads")] == [2, 2]
    assert result.after.macs == 8 * 48 + 2 * 6 * 16 + 16 * 4


@pytest.mark.parametrize(
    "line",
    [
        "o = ms.Attention<num_heads=5>(x, $w[8,96], $b[96])",
        "o = ms.Attention<num_heads=4, qkv_hidden_sizes=7>(x, $w[8], $b[96])",
        "o = ms.MultiHeadAttention(x, x, x)",
        "o = ms.GroupQueryAttention<num_heads=3, kv_num_heads=2>(x)",
        "o = ms.SkipLayerNormalization(x)",
        "o = ms.FusedConv<group=0>(x, $w[4,6,1])",
        "o = ms.QuantizeLinear<axis=7>(x, $scales[8])",
    ],
)
def test_a_fused_node_with_bad_operands_holds_its_channels_and_the_rest_is_pruned(line):
    body = f"a = MatMul(x, $wa[8,16])\ny = MatMul(a, $wy[16,4])\n{line}"
    model = build_fused("(float[1,6,8] x) => (float[1,6,4] y, float[1,6,8] o)", body)
    assert planc.explain(model).groups[0].layers == ["a"]
