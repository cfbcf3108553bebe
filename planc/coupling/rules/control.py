"""Branches and loops, as the flat view marks them."""

from planc.coupling.site import Site, rule
from planc.coupling.slots import Axis
from planc.graph.scopes import ENTER, EXIT, IF, Iteration


@rule(IF)
def branches(site: Site) -> None:
    """Ties what the branches return. A subgraph with no layer in it is not followed."""
    count = len(site.node.outputs)
    for index in range(count):
        _either(site, index, [_axes(site, port) for port in (1 + index, 1 + count + index)])


@rule(ENTER, EXIT)
def loop(site: Site) -> None:
    """Ties each state before and after a trip. The axis of the trips stays whole."""
    if site.node.op == ENTER:
        _enter(site, Iteration(site.node))
    else:
        _exit(site, Iteration(site.graph.producer[site.node.input(0)]))


def _enter(site: Site, loop: Iteration) -> None:
    for index in range(1 + loop.carried.start):
        site.fixed_output(index, "counts the trips")
    for port in (*loop.carried, *loop.scanned):
        axes = _axes(site, port)
        if axes and port in loop.scanned:
            site.pin(axes.pop(loop.scanned[port]), "takes one slice of this axis on each trip")
        _either(site, port + 1, [axes])


def _exit(site: Site, loop: Iteration) -> None:
    states = [loop.enter.outputs[port + 1] for port in loop.carried]
    before = [None if site.traced[name] is None else site.read(name) for name in states]
    for index in range(len(site.node.outputs)):
        axes = _axes(site, loop.result_port(index))
        if index < len(before):
            _either(site, index, [axes, before[index]])
            continue
        if axes is not None and (shape := site.traced[site.node.outputs[index]]):
            at = loop.stacked_axis(index, len(shape))
            axes.insert(at, site.fixed(shape[at], "stacks its trips along this axis"))
        _either(site, index, [axes])


def _axes(site: Site, port: int) -> list[Axis] | None:
    return None if site.traced[site.node.input(port)] is None else site.input(port)


def _either(site: Site, index: int, options: list[list[Axis] | None]) -> None:
    """An output is one of these tensors. Axes on which they differ stay whole."""
    why, shape = "hands on tensors of different shapes", site.traced[site.node.outputs[index]]
    known = [axes for axes in options if axes is not None]
    if shape is None or len(known) < len(options) or any(len(axes) != len(shape) for axes in known):
        for axis in (axis for axes in known for axis in axes):
            site.pin(axis, why)
        site.fixed_output(index, why)
        return
    tied = []
    for size, *axes in zip(shape, *known, strict=True):
        fits = all(axis.size == size for axis in axes)
        tied.append(site.same(*axes) if fits else site.fixed(size, why))
        for axis in () if fits else axes:
            site.pin(axis, why)
    site.output(tied, index)
