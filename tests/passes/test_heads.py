"""With samples and a budget, heads get a new basis and lose its last channels."""

import numpy as np
import pytest

import planc
from tests.support import build, prune, run, uniform, widths

TOKENS = "(float[N,T,32] x) => (float[N,T,8] y)"
SIZES = {"x": (3, 12, 32)}
SEPARATE = "\n".join(
    f"{p} = MatMul(x, $w{p}[32,64])\n{p}b = Add($b{p}[64], {p})\n{p}r = Reshape({p}b, #[0,0,-1,32])\n"
    f"{p}h = Transpose<perm=[0,2,1,3]>({p}r)"
    for p in "qkv"
)
INTERLEAVED = """
    q = MatMul(x, $wq[32,192])
    r = Reshape(q, #[0,0,2,96])
    t = Transpose<perm=[0,2,1,3]>(r)
    qh, kh, vh = Split<axis=3, num_outputs=3>(t)"""
REST = """
    scaled = Mul($scale[], qh)
    kt = Transpose<perm=[0,1,3,2]>(kh)
    scores = MatMul(scaled, kt)
    p = Softmax(scores)
    o = MatMul(p, vh)
    ot = Transpose<perm=[0,2,1,3]>(o)
    m = Reshape(ot, #[0,0,64])
    read = MatMul(m, $wy[64,8])
    y = Add(read, $by[8])"""
PLAN = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.55}, "max_drop": 1}
DATA = {"x": np.random.default_rng(0).normal(size=(96, 12, 32)).astype(np.float32)}


def low_rank(seed, heads):
    """Each head of 32 channels spans 8 directions, which no choice of its channels would keep."""
    draw = np.random.default_rng(seed).normal
    return np.hstack([draw(size=(32, 8)) @ draw(size=(8, 32)) / 16 for _ in range(heads)])


def model(projection=SEPARATE, rest=REST, **values):
    weights = {"wq": low_rank(0, 2 if "$wk" in projection else 6), "wk": low_rank(1, 2), "wv": low_rank(2, 2)}
    return build(TOKENS, f"{projection}\n{rest}", scale=0.2, **weights | values)


@pytest.mark.parametrize("projection", [SEPARATE, INTERLEAVED], ids=["separate", "interleaved"])
def test_heads_of_low_rank_lose_nothing(projection):
    original = model(projection)
    result = planc.apply(PLAN, original, data=DATA)
    assert result.lock.narrowed == ["q"]
    assert result.after.flops <= 0.55 * result.before.flops
    expected = run(original, SIZES)
    assert np.linalg.norm(run(result, SIZES) - expected) < 0.03 * np.linalg.norm(expected)
    assert planc.apply(result.lock, original, data=DATA).model == result.model
    assert planc.report(original, plan=result.lock).totals == result.after


def test_learned_queries_keep_their_basis():
    original = model(SEPARATE.replace("q = MatMul(x,", "q = MatMul($learned[1,5,32],"))
    result = planc.apply(PLAN | {"max_drop": 1}, original, data=DATA)
    assert result.lock.narrowed == []
    assert result.after.flops <= 0.55 * result.before.flops
    assert planc.apply(result.lock, original, data=DATA).model == result.model


def test_an_idle_head_goes_whole():
    values = low_rank(2, 2) * np.repeat([1, 0], 32)
    result = planc.apply(PLAN, model(wv=values, bv=0.0), data=DATA)
    assert (result.lock.narrowed, result.lock.kept) == ([], {"q": "0-31"})


@pytest.mark.parametrize(
    "rest",
    [
        REST.replace("Mul($scale[], qh)", "Relu(qh)"),
        REST.replace("$scale[]", "$scale[32]"),
        REST.replace("o = MatMul(p, vh)", "mixed = MatMul(p, vh)\no = Add(mixed, vh)"),
        REST.replace("p = Softmax(scores)", "own = ReduceMax(qh, #[3])\nsum = Add(scores, own)\np = Softmax(sum)"),
    ],
    ids=["activation", "scale for each channel", "values read twice", "queries read twice"],
)
def test_a_path_that_is_not_plain_keeps_its_basis(rest):
    assert planc.apply(PLAN, model(rest=rest), data=DATA).lock.narrowed == []


@pytest.mark.parametrize("plan", [uniform(0.5, recover="refit"), PLAN | {"layers": {"k": 0.5}}])
def test_a_ratio_still_means_whole_heads(plan):
    assert planc.apply(plan, model(), data=DATA).lock.kept["q"] in ("0-31", "32-63")


def test_without_samples_whole_heads_go():
    assert widths(prune(model(), PLAN, SIZES), SIZES)["q"] == 32


def test_a_lock_that_names_other_attention_is_refused():
    lock = planc.apply(PLAN, model(), data=DATA).lock
    with pytest.raises(planc.InputError, match="'read' is no attention"):
        planc.apply(lock.model_copy(update={"narrowed": ["read"]}), model(), data=DATA)
