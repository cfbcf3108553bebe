"""The attention operators that ONNX Runtime's optimizer writes. Heads keep their width, so the scale holds."""

from collections.abc import Sequence

from planc.coupling.rules.attention import WHOLE_HEADS, follow_scores, heads_of, share_heads
from planc.coupling.rules.operands import ranked, recount
from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.inference import projected_widths

# The ports of the optional operands.
PROJECTION_BIAS, PROJECTION_CACHE = 2, 4
PACKED_BIAS, CACHES, SCORE_BIAS = 3, (6, 7), 5
GROUP_CACHES, GROUP_SCORE_BIAS, HEAD_SINK, CACHE_SCALES = (3, 4), 10, 11, (12, 13)


@rule("com.microsoft.Attention")
def projecting_attention(site: Site) -> None:
    """Cuts its inputs, and whole heads of its packed weight and bias; `num_heads` and `qkv_hidden_sizes` follow."""
    batch, tokens, inputs = ranked(site, 0, 3)
    rows, columns = ranked(site, 1, 2)
    site.same(inputs, rows)
    site.summed(0, -1)
    heads = site.fresh(site.get("num_heads"))
    parts = [_spanning(site, heads, size // heads.size) for size in projected_widths(site.node, columns.size)]
    _pack(site, parts, columns, *(ranked(site, PROJECTION_BIAS, 1) if site.has(PROJECTION_BIAS) else []))
    for port in (PROJECTION_CACHE, SCORE_BIAS):  # Both have their heads third from last.
        follow_scores(site, port, heads)
    site.output([site.pin(batch), site.pin(tokens), parts[-1]])
    site.output([None, None, heads, None, None], 1)
    recount(site, num_heads=heads)
    if site.get("qkv_hidden_sizes"):
        site.on_cut(lambda cut: cut.set_attribute("qkv_hidden_sizes", [cut.count(part) for part in parts]))


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(site: Site) -> None:
    """Removes whole heads, also from its packed bias; `num_heads` follows."""
    if not site.has(2):
        raise RefusalError("takes its keys and values packed")
    found = [heads_of(site, port, site.get("num_heads")) for port in filter(site.has, (0, 1, 2, *CACHES))]
    heads = site.same(*(each for each, _ in found))
    parts = [site.merge([heads, width]) for _, width in found[:3]]
    if site.has(PACKED_BIAS):
        _pack(site, parts, *ranked(site, PACKED_BIAS, 1))
    follow_scores(site, SCORE_BIAS, heads)
    site.output([None, None, parts[-1]])
    for index in (1, 2, 3):
        site.output([None, heads, None, None], index)
    recount(site, num_heads=heads)


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(site: Site) -> None:
    """As Attention, with queries, keys and values apart or packed; `num_heads` and `kv_num_heads` follow."""
    batch, tokens, hidden = ranked(site, 0, 3)
    heads, shared = site.fresh(site.get("num_heads")), site.fresh(site.get("kv_num_heads"))
    width = site.shape(site.node.output)[-1] // heads.size
    parts = [_spanning(site, each, width) for each in (heads, shared, shared)]
    _pack(site, parts[:1] if site.has(1) else parts, hidden)
    for port in filter(site.has, (1, 2, *GROUP_CACHES)):
        site.same(shared, heads_of(site, port, shared.size)[0])
    share_heads(site, heads, shared)
    follow_scores(site, GROUP_SCORE_BIAS, heads)
    if site.has(HEAD_SINK):
        site.same(heads, *ranked(site, HEAD_SINK, 1))
    if any(map(site.has, CACHE_SCALES)):
        site.pin(shared, "has scales for its quantized cache")
    site.output([site.pin(batch), site.pin(tokens), parts[0]])
    for index, each in ((1, shared), (2, shared), (3, heads)):
        site.output([None, each, None, None], index)
    recount(site, num_heads=heads, kv_num_heads=shared)


def _spanning(site: Site, heads: Axis, width: int) -> Axis:
    return site.merge([heads, site.fixed(width, WHOLE_HEADS)])


def _pack(site: Site, parts: Sequence[Axis], *packed: Axis) -> None:
    """Each of the `packed` axes is the parts, end to end."""
    site.same(site.join(parts), *packed)
