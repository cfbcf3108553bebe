"""The standard's attention operators. Attention that is written out needs no rule of its own."""

from planc.coupling.rules.operands import divided, ranked, recount
from planc.coupling.site import Site, rule
from planc.coupling.slots import Axis
from planc.graph.operators import Trait, operators

WHOLE_HEADS = "is pruned by whole heads"


@rule("Attention")
def attention(site: Site) -> None:
    """Removes each key and value head with its query heads; if those stay, as many query heads from each."""
    query_heads, _ = heads_of(site, 0, site.get("q_num_heads"))
    key_heads, _ = heads_of(site, 1, site.get("kv_num_heads"))
    value_heads, value_width = heads_of(site, 2, site.get("kv_num_heads"))
    shared = site.same(key_heads, value_heads, *(heads_of(site, port)[0] for port in filter(site.has, (4, 5))))
    share_heads(site, query_heads, shared)
    follow_scores(site, 3, query_heads)
    if len(site.input()) == 4:
        site.output([None, query_heads, None, None])
    else:
        site.output([None, None, site.merge([query_heads, value_width])])
    for index, heads in ((1, shared), (2, shared), (3, query_heads)):
        site.output([None, heads, None, None], index)
    recount(site, q_num_heads=query_heads, kv_num_heads=shared)


@rule(*operators(Trait.ROTATES))
def rotary_embedding(site: Site) -> None:
    """Passes whole heads through."""
    count = site.get("num_heads")
    if not count and site.node.op != "RotaryEmbedding":  # ONNX Runtime's own takes a head's width from the cosines.
        count = ranked(site, 0, 3, 4)[-1].size // max(2 * ranked(site, 2, 2)[1].size, 1)
    heads, _ = heads_of(site, 0, count)
    site.output(site.input())
    recount(site, num_heads=heads)


def heads_of(site: Site, port: int, count: int | None = None) -> tuple[Axis, Axis]:
    """Heads and head width of [batch, heads, tokens, width], or of [batch, tokens, `count` × width]."""
    axes = ranked(site, port, 3, 4)
    if len(axes) == 4:
        batch, heads, tokens, width = axes
    else:
        batch, tokens, hidden = axes
        heads, width = divided(site, hidden, count)
    site.pin(batch)
    site.pin(tokens)
    return heads, site.pin(width, WHOLE_HEADS)


def share_heads(site: Site, query_heads: Axis, shared: Axis) -> None:
    """Each key and value head serves an equal run of query heads."""
    site.same(shared, divided(site, query_heads, shared.size, carrier=0)[0])


def follow_scores(site: Site, port: int, heads: Axis) -> None:
    """A mask or a bias of the scores may have an entry for each head."""
    for back, axis in enumerate(reversed(site.input(port) if site.has(port) else [])):
        if back == 2 and axis.size > 1:
            site.same(heads, axis)
        else:
            site.pin(axis)
