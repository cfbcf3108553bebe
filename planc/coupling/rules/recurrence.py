"""LSTM, GRU and RNN."""

from planc.coupling.rules.operands import ranked, recount
from planc.coupling.site import Site, rule
from planc.graph.operators import GATES, Trait, operators

BIAS, STATES, PEEPHOLES = 3, (5, 6), 7
PEEPHOLE_GATES = 3


@rule(*operators(Trait.RECURS))
def recurrence(site: Site) -> None:
    """Cuts its inputs, and a hidden unit from every gate and both directions; `hidden_size` follows."""
    *sequence, inputs = ranked(site, 0, 3)
    *weight_rows, columns = ranked(site, 1, 3)
    *recurrent_rows, hidden = ranked(site, 2, 3)
    site.same(inputs, columns)
    site.summed(0, -1)
    site.summed(2, -1)
    gates = GATES[site.node.op]
    stacked = [(weight_rows, gates), (recurrent_rows, gates)] + [
        (ranked(site, port, 2), copies)
        for port, copies in ((BIAS, 2 * gates), (PEEPHOLES, PEEPHOLE_GATES))
        if site.has(port)
    ]
    for (directions, rows), copies in stacked:
        site.pin(directions)
        site.same(rows, site.join([hidden] * copies))
    for port in filter(site.has, STATES):
        *outer, state = ranked(site, port, 3)
        hidden = site.same(hidden, state)
        sequence += outer
    for axis in sequence:
        site.pin(axis)
    site.output([None, None, None, hidden])
    for index in (1, 2):
        site.output([None, None, hidden], index)
    recount(site, hidden_size=hidden)
