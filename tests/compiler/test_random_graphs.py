"""Seeded random graphs, composed from the hard patterns, under random plans."""

import random

import numpy as np
import pytest

import planc
from planc.measure.widths import CostModel
from planc.passes.channels.listing import replayed_mask
from tests.fused import build_fused
from tests.support import build, norm, prune

FIRST_FUSED_SEED = 60


class Composer:
    """Each block takes a tensor and its width, and returns the next."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []

    def emit(self, text, outputs=1):
        names = [f"t{len(self.lines)}_{at}" for at in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {text.replace('$', f'$w{len(self.lines)}')}")
        return names[0] if outputs == 1 else names

    def conv(self, x, c, out=None, groups=1):
        out, k = out or self.random.choice([8, 16, 24, 32]), self.random.choice([1, 3])
        bias = self.random.choice(["", f", $b[{out}]"])
        return self.emit(f"Conv<group={groups}, pads={[k // 2] * 4}>({x}, $[{out},{c // groups},{k},{k}]{bias})"), out

    def activation(self, x, c):
        options = [f"Relu({x})", f"Tanh({x})", f"PRelu({x}, $[{c},1,1])", f"BatchNormalization({x}, {norm('n', c)})"]
        return self.emit(self.random.choice(options)), c

    def grouped(self, x, c):
        groups = self.random.choice([2, 4, c])
        return self.conv(x, c, c * self.random.choice([1, 1, 2]), groups)

    def residual(self, x, c):
        return self.emit(f"Add({x}, {self.conv(*self.block(x, c), c)[0]})"), c

    def concat(self, x, c):
        y, d = self.block(x, c)
        return self.emit(f"Concat<axis=1>({y}, {x})"), c + d

    def split(self, x, c):
        first = self.random.choice(range(4, c, 4) or [0])
        if not first:
            return x, c
        p, q = self.emit(f"Split<axis=1>({x}, #[{first},{c - first}])", 2)
        y, d = self.block(q, c - first)
        return self.emit(f"Concat<axis=1>({p}, {y})"), first + d

    def gated(self, x, c):
        p, q = self.emit(f"Split<axis=1, num_outputs=2>({self.conv(x, c, 2 * c)[0]})", 2)
        return self.emit(f"Mul({self.emit(f'Sigmoid({p})')}, {q})"), c

    def shuffle(self, x, c):
        turned = self.emit(f"Transpose<perm=[0,2,1,3,4]>({self.emit(f'Reshape({x}, #[0,2,{c // 2},4,4])')})")
        return self.emit(f"Reshape({turned}, {self.emit(f'Shape({x})')})"), c

    def excite(self, x, c):
        gate = self.conv(*self.conv(self.emit(f"GlobalAveragePool({x})"), c), c)[0]
        return self.emit(f"Mul({x}, {self.emit(f'Sigmoid({gate})')})"), c

    def space(self, x, c):
        deep = self.conv(self.emit(f"SpaceToDepth<blocksize=2>({x})"), 4 * c, 32)[0]
        return self.emit(f'DepthToSpace<blocksize=2, mode="{self.random.choice(["CRD", "DCR"])}">({deep})'), 8

    def group_norm(self, x, c):
        return self.emit(f"GroupNormalization<num_groups={self.random.choice([1, 2, 4])}>({x}, $s[{c}], $b[{c}])"), c

    def attention(self, x, c):
        heads = self.emit(f"Reshape({self.conv(x, c, 48)[0]}, #[0,4,12,16])")
        q, k, v = self.emit(f"Split<axis=2, num_outputs=3>({heads})", 3)
        turned = self.emit(f"Transpose<perm=[0,1,3,2]>({self.emit(f'Tanh({q})')})")
        weights = self.emit(f"Softmax<axis=2>({self.emit(f'MatMul({turned}, {k})')})")
        return self.emit(f"Reshape({self.emit(f'MatMul({v}, {weights})')}, #[-1,16,4,4])"), 16

    def block(self, x, c):
        simple = [
            self.conv,
            self.conv,
            self.activation,
            self.grouped,
            self.gated,
            self.shuffle,
            self.excite,
            self.space,
            self.group_norm,
            self.attention,
        ]
        nested = [self.residual, self.concat, self.split] * 2 if len(self.lines) < 40 else []
        return self.random.choice(simple + nested)(x, c)


class FusingComposer(Composer):
    """Also the layers that are not plain."""

    def fused_conv(self, x, c):
        addend = self.random.choice(["", f", {x}"])
        return self.emit(f'ms.FusedConv<activation="Relu">({x}, $[{c},{c},1,1], $b[{c}]{addend})'), c

    def deformable(self, x, c):
        offsets = self.emit(f"Tanh({self.conv(x, c, 4)[0]})")
        return self.emit(f"DeformConv<offset_group=2>({x}, $[16,{c},1,1], {offsets}, $b[16])"), 16

    def einsum(self, x, c):
        return self.emit(f'Einsum<equation="nchw,cd->ndhw">({x}, $[{c},24])'), 24

    def on_tokens(self, x, c):
        tokens = self.emit(f"Transpose<perm=[0,2,1]>({self.emit(f'Reshape({x}, #[0,0,16])')})")
        y = self.random.choice([self.recurrence, self.fused_attention, self.split_attention, self.fused_mlp])(tokens, c)
        return self.emit(f"Reshape({self.emit(f'Transpose<perm=[0,2,1]>({y})')}, #[0,16,4,4])"), 16

    def recurrence(self, x, c):
        op, rows = self.random.choice([("LSTM", 32), ("GRU", 24), ("RNN", 8)])
        steps = self.emit(f"Transpose<perm=[1,0,2]>({x})")
        weights = f"$w[2,{rows},{c}], $r[2,{rows},8], $b[2,{2 * rows}]"
        states = self.emit(f'{op}<hidden_size=8, direction="bidirectional">({steps}, {weights})')
        return self.emit(f"Reshape({self.emit(f'Transpose<perm=[2,0,1,3]>({states})')}, #[0,0,16])")

    def fused_attention(self, x, c):
        return self.emit(f"ms.Attention<num_heads=4>({self.emit(f'Tanh({x})')}, $[{c},48], $b[48])")

    def split_attention(self, x, c):
        op, keys = self.random.choice(
            [("ms.MultiHeadAttention<num_heads=4>", 16), ("Attention<q_num_heads=4, kv_num_heads=1>", 4)]
        )
        bounded = self.emit(f"Tanh({x})")
        q, k, v = (self.emit(f"MatMul({bounded}, $[{c},{width}])") for width in (16, keys, keys))
        return self.emit(f"{op}({q}, {k}, {v})")

    def fused_mlp(self, x, c):
        hidden = self.emit(f"ms.BiasGelu({self.emit(f'ms.FusedMatMul<transB=1>({x}, $[32,{c}])')}, $b[32])")
        first, second = self.emit(f"MatMul({hidden}, $[32,16])"), self.emit(f"MatMul({x}, $[{c},16])")
        return self.emit(f"ms.SkipLayerNormalization({first}, {second}, $g[16], $b[16])")

    def block(self, x, c):
        own = [self.fused_conv, self.deformable, self.einsum, *[self.on_tokens] * 4]
        return self.random.choice(own + [super().block] * 5)(x, c)


def random_model(seed):
    fused = seed >= FIRST_FUSED_SEED
    composer = (FusingComposer if fused else Composer)(seed)
    x, c = composer.conv(*composer.conv("x", 3, 32))
    for _ in range(5):
        x, c = composer.block(x, c)
    composer.lines += [f"f = Flatten({x})", f"y = Gemm(f, $wy[{c * 16},5])"]
    signature, body = "(float[N,3,4,4] x) => (float[N,5] y)", "\n".join(composer.lines)
    return build_fused(signature, body, seed=seed) if fused else build(signature, body, opset=21, seed=seed)


def random_plan(seed):
    draw = random.Random(seed)
    allocations = [{"kind": kind, "ratio": draw.choice([0.3, 0.5, 0.9])} for kind in ("uniform", "global")]
    return {
        "version": 1,
        "allocation": draw.choice(allocations),
        "layers": {"t0_0": 0.5},
        "criterion": draw.choice(["magnitude", "weight", "l1", "random"]),
        "align": draw.choice(["auto", 1, 4]),
        "recover": draw.choice(["none", "bias"]),
        "prune_normalized": draw.random() < 0.3,
        "fuse": draw.random() < 0.3,
    }


@pytest.mark.parametrize("seed", range(FIRST_FUSED_SEED + 30))
def test_any_plan_on_any_graph(seed):
    model, plan = random_model(seed), random_plan(seed)
    result = prune(model, plan)
    assert result.after.macs < result.before.macs
    assert planc.apply(result.lock, model, verify=False).model == result.model
    coupling = planc.report(model, plan=plan).compiled.channels.coupling
    priced = CostModel(coupling).totals(replayed_mask(coupling, result.lock.kept, "the lock"))
    assert (priced.macs, priced.flops) == (result.after.macs, result.after.flops)


@pytest.mark.parametrize("seed", [*range(16), *range(FIRST_FUSED_SEED, FIRST_FUSED_SEED + 8)])
def test_any_graph_with_data_follows_the_original_at_least_as_well_as_without_a_refit(seed):
    model, data = random_model(seed), {"x": np.random.default_rng(seed).normal(size=(48, 3, 4, 4)).astype(np.float32)}
    plan = random_plan(seed) | {"criterion": "reconstruction", "recover": "refit"}
    result = planc.apply(plan, model, data=data)
    assert result.after == planc.report(model, plan=result.lock).totals
    assert result.agreement.change <= planc.apply(plan | {"recover": "bias"}, model, data=data).agreement.change
