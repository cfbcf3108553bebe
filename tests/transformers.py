"""A small text encoder, written in the ways that exporters write one."""

import numpy as np

from tests.support import build

WIDTH, HEADS, VOCABULARY, POSITIONS = 64, 2, 40, 48
ADDED = """
    m1 = Unsqueeze(attention_mask, #[1])
    m2 = Unsqueeze(m1, #[2])
    m3 = Cast<to=1>(m2)
    m4 = Sub($one[], m3)
    mask = Mul(m4, $lowest[])"""
MASKS = {
    "padding": ADDED,
    "causal": ADDED.replace("mask = Mul", "m5 = Mul")
    + "\nall = Expand($lowest[], square)\nlater = Trilu(all, #1)\nmask = Add(m5, later)",
}
SPLIT = "\n".join(f"@{p}r = Reshape(@{p}b, TARGET)" for p in "qkv")
HEADS_FIRST = "\n".join(f"@{p}h = Transpose<perm=[0,2,1,3]>(@{p}r)" for p in "qkv")
JOINED = "@ot = Transpose<perm=[0,2,1,3]>(@o)\n@joined = Reshape(@ot, JOIN)"
SCORES = f"""{SPLIT}\n{HEADS_FIRST}
    @kt = Transpose<perm=[0,2,3,1]>(@kr)
    @raw = MatMul(@qh, @kt)
    @scaled = Div(@raw, $root[])"""
MIXED = f"@p = Softmax<axis=3>(@scores)\n@o = MatMul(@p, @vh)\n{JOINED}"
ATTENTION = {
    "added mask": f"{SCORES}\n@scores = Add(@scaled, mask)\n{MIXED}",
    "chosen mask": f"{SCORES}\n@hide = Less(mask, $half[])\n@scores = Where(@hide, $lowest[], @scaled)\n{MIXED}",
    "no mask": f"{SCORES}\n{MIXED.replace('@scores', '@scaled')}",
    "fused": f"{SPLIT}\n{HEADS_FIRST}\n@m = Expand(mask, square)\n@o = Attention(@qh, @kh, @vh, @m)\n{JOINED}",
    "heads beside samples": f"""{SCORES}
        @scores = Add(@scaled, mask)
        @flat_shape = Concat<axis=0>(#[-1], square)
        @flat = Reshape(@scores, @flat_shape)
        @weights = Softmax<axis=2>(@flat)
        @shape = Shape(@scores)
        @p = Reshape(@weights, @shape)
        @o = MatMul(@p, @vh)\n{JOINED}""",
}
ENDS = {
    "class token": ("float[N,8] y", "first = Gather<axis=1>(LAST, #0)\ny = MatMul(first, $head[64,8])"),
    "last token": ("float[N,8] y", "last = Gather<axis=1>(LAST, #-1)\ny = MatMul(last, $head[64,8])"),
    "sequence": ("float[N,T,64] y", "y = Identity(LAST)"),
}


def _linear(name, source, inputs, outputs):
    return f"@{name} = MatMul({source}, $@w{name}[{inputs},{outputs}])\n@{name}b = Add($@b{name}[{outputs}], @{name})"


def _norm(name, total):
    return f"@{name} = LayerNormalization<axis=-1>({total}, $@{name}_var[64], $@{name}_shift[64])"


def transformer(attention="added mask", end="class token", mask="padding", length="T", blocks=3, **values):
    """Block `b0_` has the layers b0_q, b0_k, b0_v, b0_read, b0_up and b0_down."""
    is_fixed = length != "T"
    lines = [
        "sizes = Shape(input_ids)\nlength = Slice(sizes, #[1], #[2])\nsquare = Concat<axis=0>(length, length)",
        "target = Concat<axis=0>(sizes, #[-1], #[32])\njoin = Concat<axis=0>(sizes, #[-1])",
        f"words = Gather($words_table[{VOCABULARY},64], input_ids)",
        f"where = Slice($position_table[{POSITIONS},64], #[0], length)\nembedded = Add(words, where)",
        _norm("start", "embedded").replace("@", ""),
        MASKS[mask],
    ]
    stream = "start"
    for block in range(blocks):
        parts = [
            *(_linear(name, stream, 64, 64) for name in "qkv"),
            ATTENTION[attention],
            _linear("read", "@joined", 64, 64),
            f"@attended = Add(@readb, {stream})",
            _norm("middle", "@attended"),
            _linear("up", "@middle", 64, 96),
            "@hidden = Relu(@upb)",
            _linear("down", "@hidden", 96, 64),
            "@total = Add(@downb, @middle)",
            _norm("end", "@total"),
        ]
        lines.append("\n".join(parts).replace("@", f"b{block}_"))
        stream = f"b{block}_end"
    output, ending = ENDS[end]
    text = "\n".join([*lines, ending]).replace("LAST", stream)
    text = text.replace("TARGET", f"#[-1,{length},2,32]" if is_fixed else "target")
    text = text.replace("JOIN", f"#[-1,{length},64]" if is_fixed else "join")
    signature = f"(int64[N,T] input_ids, int64[N,T] attention_mask) => ({output})".replace(",T", f",{length}")
    constants = {"one": 1.0, "half": -0.5, "lowest": -1e4, "root": np.sqrt(WIDTH / HEADS)}
    return build(signature, text, opset=23 if attention == "fused" else 17, **constants | values)


def texts(lengths, width=None, words=VOCABULARY, seed=0):
    """Each starts with the token 1. The same seed gives the same texts at any `width`."""
    real = np.arange(width or max(lengths)) < np.array(lengths)[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = np.random.default_rng(seed).integers(2, words, real.sum())
    ids[:, 0] = 1
    return {"input_ids": ids, "attention_mask": real.astype(np.int64)}
