"""Models with control flow, local functions or shared weights. Hidden layers are 32 wide, and outputs 4."""

from tests.support import build, norm

BLOCKS = """<domain: "custom", opset_import: ["" : 18]> Block (v, k) => (o) { m = MatMul(v, k) o = Relu(m) }"""


def branching(other="2"):
    """Both branches use the same names. Without `other`, they use the same weights too."""
    body = f"""y = If(flag) <
        then_branch = t () => (float[N,4] o) {{ h = MatMul(x, $up[8,32]) r = Relu(h) o = MatMul(r, $down[32,4]) }},
        else_branch = e () => (float[N,4] o) {{
            h = MatMul(x, $up{other}[8,32]) r = Tanh(h) o = MatMul(r, $down{other}[32,4]) }}>"""
    return build("(float[N,8] x, bool flag) => (float[N,4] y)", body)


def skipping():
    """One branch hands on an outer tensor."""
    body = """a = MatMul(x, $up[8,32])
    b = If(flag) <then_branch = t () => (float[2,32] p) { p = MatMul(a, $mix[32,32]) },
                  else_branch = e () => (float[2,32] q) { q = Identity(a) }>
    y = MatMul(b, $down[32,4])"""
    return build("(float[2,8] x, bool flag) => (float[2,4] y)", body)


def looping(trips="#3", go_on="Identity(go)"):
    body = f"""a = MatMul(x, $up[8,32])
    last, all = Loop({trips}, , a) <body = b (int64 i, bool go, float[2,32] v) =>
            (bool on, float[2,32] w, float[2,32] z) {{
        m = MatMul(v, $mix[32,32])
        w = Tanh(m)
        z = MatMul(w, $side[32,32])
        on = {go_on} }}>
    s = ReduceMean<keepdims=0>(all, #[0])
    t = Add(s, last)
    y = MatMul(t, $down[32,4])"""
    return build("(float[2,8] x) => (float[2,4] y)", body)


def scanning():
    body = """a = MatMul(x, $up[8,32])
    first = ReduceMean<keepdims=0>(a, #[1])
    last, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[2,32] v, float[2,32] step) => (float[2,32] w, float[2,32] z) {
            m = MatMul(v, $mix[32,32])
            s = Add(m, step)
            w = Tanh(s)
            z = MatMul(w, $side[32,32]) }>(first, a)
    y = MatMul(all, $down[32,4])"""
    return build("(float[2,5,8] x) => (float[2,5,4] y)", body)


def nesting():
    """A branch in a loop in a loop."""
    body = """a = MatMul(x, $up[8,32])
    last = Loop(#2, , a) <body = outer (int64 i, bool go, float[N,32] v) => (bool on, float[N,32] w) {
        on = Identity(go)
        w = Loop(#3, , v) <body = inner (int64 j, bool go2, float[N,32] u) => (bool on2, float[N,32] n) {
            on2 = Identity(go2)
            n = If(flag) <
                then_branch = t () => (float[N,32] p) {
                    h = MatMul(u, $mix[32,32]) r = Relu(h) p = MatMul(r, $back[32,32]) },
                else_branch = e () => (float[N,32] q) { k = MatMul(u, $side[32,32]) q = Tanh(k) }> }> }>
    y = MatMul(last, $down[32,4])"""
    return build("(float[N,8] x, bool flag) => (float[N,4] y)", body)


def calling():
    body = "a = custom.Block(x, $up[8,32])\nb = custom.Block(a, $mix[32,32])\ny = MatMul(b, $down[32,4])"
    return build("(float[2,8] x) => (float[2,4] y)", body, functions=BLOCKS)


def by_rate():
    """Each branch takes another length, as a voice detector's do."""
    body = """fast = Equal(rate, #16)
    y = If(fast) <
        then_branch = t () => (float[1,4] p) {
            a = Conv(x, $wa[32,8,1]) b = Conv(a, $wb[32,32,2]) f = Reshape(b, #[1,32]) p = MatMul(f, $wp[32,4]) },
        else_branch = e () => (float[1,4] q) {
            c = Conv(x, $wc[32,8,1]) d = Conv(c, $wd[32,32,1]) g = Reshape(d, #[1,32]) q = MatMul(g, $wq[32,4]) }>"""
    return build("(float[1,8,T] x, int64 rate) => (float[1,4] y)", body)


def pyramid(norms="nn"):
    """One head on two levels. `norms` names the BatchNorm of each."""
    levels = (
        f"""f{at} = Conv(x{at}, $w{at}[32,3,1,1])
        h{at} = Conv<pads=[1,1,1,1]>(f{at}, $head[32,32,3,3])
        n{at} = BatchNormalization(h{at}, {norm(name, 32)})
        r{at} = Relu(n{at})
        y{at} = Conv(r{at}, $out[4,32,1,1], $bias[4])"""
        for at, name in enumerate(norms)
    )
    signature = "(float[N,3,8,8] x0, float[N,3,4,4] x1) => (float[N,4,8,8] y0, float[N,4,4,4] y1)"
    return build(signature, "\n".join(levels))


def kernels(result):
    return sorted(tuple(tensor.dims) for tensor in result.model.graph.initializer if len(tensor.dims) > 1)


FORMS = {form.__name__: form for form in (branching, skipping, looping, scanning, nesting, calling)}
