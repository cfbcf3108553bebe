"""The seeded random graphs again, with blocks in branches, in loops, shared, or dead."""

import numpy as np
import pytest

import planc
from planc.measure.widths import CostModel
from planc.passes.channels.listing import replayed_mask
from planc.runtime.session import Session
from tests.compiler.test_random_graphs import Composer, random_plan
from tests.support import build, prune

SEEDS = 12
MAP = "float[N,?,4,4]"


class NestingComposer(Composer):
    """A subgraph's lines are blanked once it holds them, so that names stay unique."""

    def body(self, x, c, out):
        start = len(self.lines)
        y = self.emit(f"Tanh({self.conv(*self.block(x, c), out)[0]})")
        text = " ".join(self.lines[start:])
        self.lines[start:] = [""] * (len(self.lines) - start)
        return text, y

    def control(self, text):
        """Without `emit`, which would rename the weights inside."""
        self.lines.append(f"{(name := f't{len(self.lines)}_0')} = {text}")
        return name

    def branches(self, x, c):
        flag = self.random.choice(["flag", self.emit("Not(flag)")])
        (first, p), (second, q) = self.body(x, c, 16), self.body(x, c, 16)
        if self.random.random() < 0.3:
            second, q = first, p
        then, otherwise = f"t () => ({MAP} {p}) {{ {first} }}", f"e () => ({MAP} {q}) {{ {second} }}"
        return self.control(f"If({flag}) <then_branch = {then}, else_branch = {otherwise}>"), 16

    def loop(self, x, c):
        self.lines.append("")
        v = f"v{len(self.lines)}"
        text, y = self.body(v, c, c)
        ports = f"(int64 i{v}, bool go{v}, {MAP} {v}) => (bool on{v}, {MAP} {y})"
        return self.control(f"Loop(#2, , {x}) <body = l {ports} {{ on{v} = Identity(go{v}) {text} }}>"), c

    def twice(self, x, c):
        kernel = f"$w{len(self.lines)}[{c},{c},1,1]"
        first = self.control(f"Conv({x}, {kernel})")
        return self.control(f"Conv({self.emit(f'Tanh({first})')}, {kernel})"), c

    def dead(self, x, c):
        y, d = self.block(x, c)
        constant = self.control(f"Conv({y}, $dead{len(self.lines)}[8,{d},1,1], $b[8])")
        return self.emit(f"Concat<axis=1>({x}, {self.emit(f'Relu({constant})')})"), c + 8

    def block(self, x, c):
        own = [self.branches, self.loop, self.twice, self.dead] if len(self.lines) < 40 else []
        return self.random.choice(own + [super().block] * 4)(x, c)


def random_model(seed):
    composer = NestingComposer(seed)
    x, c = composer.conv(*composer.conv("x", 3, 32))
    for block in (composer.branches, composer.block, composer.block):
        x, c = block(x, c)
    composer.lines += [f"f = Flatten({x})", f"y = Gemm(f, $wy[{c * 16},5])"]
    zeros = {f"dead{line}": 0 for line in range(len(composer.lines))}
    signature = "(float[N,3,4,4] x, bool[1] flag) => (float[N,5] y)"
    return build(signature, "\n".join(composer.lines), opset=21, seed=seed, **zeros)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_plan_on_any_nested_graph(seed):
    model, plan = random_model(seed), random_plan(seed)
    result = prune(model, plan)
    assert result.after.macs < result.before.macs
    assert planc.apply(result.lock, model, verify=False).model == result.model
    coupling = planc.report(model, plan=plan).compiled.channels.coupling
    assert CostModel(coupling).totals(replayed_mask(coupling, result.lock.kept, "the lock")).macs == result.after.macs


@pytest.mark.parametrize("seed", range(SEEDS))
def test_dead_layers_leave_any_nested_graph_as_it_answers(seed):
    model = random_model(seed)
    result = planc.apply({"version": 1, "use": ["depth"]}, model)
    assert not any(tensor.name.startswith("dead") for tensor in result.model.graph.initializer)
    x = np.random.default_rng(seed).normal(size=(3, 3, 4, 4)).astype(np.float32)
    for feeds in ({"x": x, "flag": np.array([flag])} for flag in (False, True)):
        np.testing.assert_allclose(Session(result.model).run(feeds)[0], Session(model).run(feeds)[0], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_any_nested_graph_is_refitted_without_harm(seed):
    model, generator = random_model(seed), np.random.default_rng(seed)
    data = {"x": generator.normal(size=(32, 3, 4, 4)).astype(np.float32), "flag": np.arange(32) % 2 == 0}
    plan = random_plan(seed) | {"criterion": "reconstruction", "recover": "refit"}
    result = planc.apply(plan, model, data=data)
    assert result.after == planc.report(model, plan=result.lock).totals
    assert result.agreement.change <= planc.apply(plan | {"recover": "bias"}, model, data=data).agreement.change
