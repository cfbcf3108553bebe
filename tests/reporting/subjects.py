"""Models to report on."""

from planc.formats.agreement import Agreement
from planc.formats.search import Point, Search
from tests.support import build, chain, norm

AWKWARD_NAMES = [
    "</script><script>window.hit=1</script>",
    "<img src=x onerror=window.hit=1><!--",
    'say "hi", it\'s',
    "=SUM(A1:A9)",
    "@octocat #1 :tada: $x$ $data",
    "\x1b[31mred\x1b]0;title\x07",
    "two\nlines\tand\u202eback",
    "block[0]*?",
    "a|b\\|c",
    "`tick` **bold** [link](x) &amp;",
    "卷积层.第一",
    "سَلام.e\u0301",
    "__proto__",
    "constructor",
]


def named(names):
    """A chain of convolutions with these names, 8 channels wide, and a last one named "out"."""
    model = chain(*[8] * len(names), 4)
    for node, name in zip((node for node in model.graph.node if node.op_type == "Conv"), [*names, "out"], strict=True):
        node.name = name
    return model


def gated(**values):
    """Two layers with BatchNorm, a residual sum, a module of two gated branches and a classifier."""
    scales = [index / 10 for index in range(1, 17)]
    return build(
        "(float[1,3,16,16] x) => (float[1,10] fc)",
        f"""
        stem = Conv<pads=[1,1,1,1]>(x, $w0[16,3,3,3])
        bn0 = BatchNormalization(stem, {norm("n0", 16)})
        r0 = Relu(bn0)
        body = Conv<pads=[1,1,1,1]>(r0, $w1[16,16,3,3])
        bn1 = BatchNormalization(body, {norm("n1", 16)})
        joined = Add(bn1, r0)
        r1 = Relu(joined)
        left = Conv(r1, $w2[32,16,1,1])
        right = Conv<pads=[1,1,1,1]>(r1, $w3[32,16,3,3])
        g1 = Mul(left, $gate1[])
        g2 = Mul(right, $gate2[])
        mix = Add(g1, g2)
        pool = GlobalAveragePool(mix)
        flat = Flatten(pool)
        fc = Gemm(flat, $w4[32,10])
        """,
        gate1=0.25,
        gate2=0.75,
        **{"n0_scale": scales, "n1_scale": [-scale for scale in scales], **values},
    )


GLOBAL_PLAN = {
    "version": 1,
    "branches": {"*": "auto"},
    "criterion": "bn_scale",
    "allocation": {"kind": "global", "ratio": 0.5},
    "align": 1,
}


def unrunnable():
    return build("(float[1,3,8,8] x) => (float[1,4,8,8] y)", "c = Conv(x, $w[4,3,1,1])\n y = custom.Mystery(c)")


def point(name, speedup, drop, cuts="static int8"):
    interval = None if drop is None else (drop - 0.005, drop + 0.01)
    return Point(name=name, cuts=cuts, speedup=speedup, milliseconds=24 / speedup, drop=drop, interval=interval)


AGREEMENT = Agreement(task="classification", drop=0.021, interval=[0.012, 0.03], samples=256, score="top-1 accuracy")
SEARCH = Search(
    threads=1,
    provider="CPUExecutionProvider",
    original_milliseconds=24,
    chosen="middle",
    points=[
        point("fast", 6, 0.12, "blocks removed: 3, groups narrowed: 21, 71% of the resolution at input, static int8"),
        point("middle", 4, 0.02),
        point("poor", 3.5, 0.06),
        point("slow", 0.8, 0.001),
        point("mild", 3, 0.004),
    ],
    plain_int8=point("plain int8", 3.2, 0.003),
)
