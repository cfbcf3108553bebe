"""One round of merging, as nodes.

A token is cheap to lose if it matters little, and one that matters more is much like it. The cheapest are averaged
into the likest that stay. Each token carries its size, the number of original tokens in it, and attention weighs it by
that (Bolya et al., 2023). Padding has the size 0, so a sample's result depends neither on it nor on the other samples.
"""

from dataclasses import dataclass

from planc.passes.tokens.nodes import Nodes, Operand

MIN_KEPT = 8
"""Fewer tokens than this save no time. It is more than the leading ones, so there is always one to merge into."""
HUGE = 1e12
"""Beyond any similarity or cost, even when it multiplies a tiny difference."""
TIE = 1e-6
"""From one place to the next. float32 just tells that apart."""
HIDDEN = 1e4
"""What padding loses of its attention score."""


@dataclass(frozen=True)
class Sequences:
    values: str
    """[samples, tokens, width]"""
    width: int
    sizes: str
    """[samples, tokens]"""
    length: Operand
    homes: str | None = None
    """[samples, original tokens]: which token each of those is in now."""


def merge(
    op: Nodes, old: Sequences, share: float, min_count: int, leading: int, attention: str | None, *, tracked: bool
) -> Sequences:
    """`attention` is what the class token pays to each token, if known. Only if `tracked` has the result `homes`."""
    real, places = op("Sign", old.sizes), op("Range", 0.0, old.length, 1.0)
    is_leading = op.floats(op("Less", places, float(leading)))
    norms = op("Max", op("Sqrt", op.sum(op("Mul", old.values, old.values), 2, keep=True)), 1 / HUGE)
    # Where attention is equal or unknown, earlier tokens count as mattering more. Without it, large ones are dearer.
    matters = op("Mul", op("Sub", 1.0, op("Mul", places, TIE)), op("Mul", real, op("Sub", 1.0, is_leading)))
    matters = op("Mul", matters, attention) if attention else matters
    costs = op("Mul", _novelty(op, op("Div", old.values, norms), matters), op("Sqrt", attention or old.sizes))
    priority = op("Add", op("Mul", op("Add", costs, op("Mul", is_leading, HUGE)), real), op("Sub", real, 1.0))
    order = op.ranked(priority, op.listed(old.length))

    # There is room for a sample without padding. One with some fills only its first `counts` slots.
    length, counts = _kept(op, old.length, share, min_count), _kept(op, op.sum(real, 1, keep=True), share, min_count)
    slots, spare = op("Range", 0.0, length, 1.0), op("Sub", old.length, length)
    staying = op("Slice", order, [0], op.listed(length), [1])
    own_sizes = op("Mul", op("GatherElements", old.sizes, staying, axis=1), op.floats(op("Less", slots, counts)))
    # Those that leave begin with the last that stays, at the size 0, so that no tensor is ever empty.
    steps, last = op("Range", 0.0, op("Add", spare, 1.0), 1.0), op("Sub", counts, 1.0)
    leaving = op("GatherElements", order, op.integers(op("Add", last, steps)), axis=1)
    given_sizes = op("Mul", op("GatherElements", old.sizes, leaving, axis=1), op("Sign", steps))

    stay, leave = op.rows(old.values, old.width, staying, leaving)
    stay_norms = op.as_column(op("GatherElements", op("Flatten", norms), staying, axis=1))
    is_open = op("Mul", op("Sign", own_sizes), op.floats(op("Greater", slots, leading - 0.5)))
    closed = op.as_column(op("Mul", op("Sub", is_open, 1.0), HUGE))
    targets = op("ArgMax", op("Add", op("Div", op.products(stay, leave), stay_norms), closed), axis=1)
    takes = op.floats(op("Equal", op("Reshape", op.integers(slots), [-1, 1]), targets))
    taken = op("Mul", takes, op.as_row(given_sizes))
    sizes = op("Add", own_sizes, op.sum(taken, 2))
    divisors = op.as_column(op("Max", sizes, 1.0))
    own_part = op("Mul", stay, op("Div", op.as_column(own_sizes), divisors))
    values = op("Add", own_part, op("MatMul", op("Div", taken, divisors), leave))
    if not tracked:
        return Sequences(values, old.width, sizes, length)

    step = op.integers(op("Min", op("Max", op("Sub", places, last), 0.0), spare))
    moved = op("GatherElements", op("Flatten", targets), step, axis=1)
    by_rank = op("Where", op("Less", places, counts), op.integers(places), moved)
    homes = op("ScatterElements", order, order, by_rank, axis=1)
    homes = op("GatherElements", homes, old.homes, axis=1) if old.homes else homes
    return Sequences(values, old.width, sizes, length, homes)


def attention_bias(op: Nodes, sizes: str) -> str:
    """[samples, 1, 1, tokens], under which a token counts as often as its size says."""
    bias = op("Add", op("Log", op("Max", sizes, 1.0)), op("Mul", op("Sub", op("Sign", sizes), 1.0), HIDDEN))
    return op("Reshape", bias, [0, 1, 1, -1])


def _kept(op: Nodes, count: Operand, share: float, min_count: int) -> str:
    return op("Min", count, op("Max", op("Ceil", op("Mul", count, share)), float(min_count)))


def _novelty(op: Nodes, directions: str, matters: str) -> str:
    """How unlike each token is to the likest of those that matter more, from 0 to 1."""
    scaled = op("Mul", matters, HUGE)
    # A Min with a huge difference does the work of a Where, in a fraction of its time.
    likeness = op("Min", op.products(directions, directions), op("Sub", op.as_row(scaled), op.as_column(scaled)))
    return op("Max", op("Sub", 1.0, op("Flatten", op("GlobalMaxPool", likeness))), 0.0)
