"""Matrix products."""

from collections import defaultdict

from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.einsum import einsum_terms
from planc.graph.inference import product_order


@rule("MatMul", "com.microsoft.FusedMatMul")
def matmul(site: Site) -> None:
    """Ties the summed axes, and the batch axes, which hold the heads in attention."""
    orders = [product_order(site.node, port, len(site.input(port))) for port in (0, 1)]
    left, right = ([site.input(port)[at] for at in order] for port, order in enumerate(orders))
    inner = -2 if len(right) > 1 else -1
    site.same(left[-1], right[inner])
    if site.node.output in site.options.narrowed:
        for axis in (*left[:-2], *right[:-2]):
            site.pin(axis, "keeps its heads, and narrows them")
    site.summed(0, orders[0][-1] - len(left))
    site.summed(1, orders[1][inner] - len(right))
    site.output([*site.broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else [])])


@rule("Gemm", "com.microsoft.FusedGemm")
def gemm(site: Site) -> None:
    """As MatMul, with either operand transposed, and the bias."""
    flip_left, flip_right = bool(site.get("transA")), bool(site.get("transB"))
    left, right = site.input(0), site.input(1)
    site.same(left[not flip_left], right[flip_right])
    site.summed(0, int(not flip_left))
    site.summed(1, int(flip_right))
    site.output(site.broadcast([left[flip_left], right[not flip_right]], site.input(2) if site.has(2) else []))


@rule("Einsum")
def einsum(site: Site) -> None:
    """Ties the axes that share a letter."""
    operands = [site.input(port) for port in range(len(site.node.inputs))]
    terms, result = einsum_terms(site.get("equation", ""), [len(axes) for axes in operands])
    met: dict[str, list[list[Axis]]] = defaultdict(list)
    for port, (term, axes) in enumerate(zip(terms, operands, strict=True)):
        if len(set(term)) < len(term):
            raise RefusalError("takes a diagonal")
        for at, (letter, axis) in enumerate(zip(term, axes, strict=True)):
            met[letter].append([axis])
            if letter not in result:
                site.summed(port, at)
    tied = {letter: site.broadcast(*axes)[0] for letter, axes in met.items()}
    site.output([tied.get(letter) for letter in result])
