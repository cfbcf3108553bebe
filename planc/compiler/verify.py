"""Proof by running: a rewritten graph against the original with the removed parts masked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper

from planc.base.arrays import Array
from planc.base.errors import CheckError
from planc.compiler.comparison import (
    bypassed_rounding,
    compare,
    difference_of,
    is_rounded,
    tolerance,
    unproven,
)
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.save import open_session
from planc.graph.scopes import detours, steer
from planc.graph.trace import Shape, Traced, with_outputs
from planc.graph.weights import Held, attach, is_float
from planc.passes.reference import Reference, around_choices, branch_ends
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Feeds, RunError, Session

MAX_WATCHED_ELEMENTS = 2**26
CLOSER = 10
"""How much closer than the tolerance the input of an activation must agree, to stand for its output."""

Values = dict[str, Array]


def verify(reference: Reference, rewritten: Graph, feeds: Feeds | None = None) -> float:
    """Return the largest relative difference, or raise.

    `feeds` are a batch of the user's samples. Noise is tried as well, and dynamic axes at a second size.
    """
    try:
        return _verify(reference, rewritten, feeds)
    except RunError as error:
        raise unverifiable(error) from error


def unverifiable(error: RunError) -> RunError:
    return RunError(error.place, error.cause, "So the result cannot be verified. To prune it anyway, pass --no-verify.")


def _verify(reference: Reference, rewritten: Graph, feeds: Feeds | None) -> float:
    traced, watched = reference.traced, _watched(reference, rewritten)
    activations = _last_activations(traced, rewritten)
    names = [*traced.graph.outputs, *watched]
    probes = [*watched, *(name for node in activations for name in (node.input(0), node.output))]
    trials = _trials(reference, probes, feeds)
    _check_view(traced, trials[0][0])

    def run(inputs: list[Feeds], given: Values) -> list[Values]:
        try:
            session = _session(traced, rewritten.proto, rewritten, probes, given)
            return [_run(session, each) for each in inputs]
        except RunError as error:
            raise unproven(rewritten.place, f"the pruned graph does not run. {error.cause}") from error

    def evaluator(trial: Feeds, expected: Values, found: Values) -> float:
        try:
            return compare(reference, {name: (expected[name], found[name]) for name in names})
        except CheckError:
            if not (settled := _settled(traced, activations, expected, found)):
                raise
        found = run([trial], settled)[0]
        return compare(reference, {name: (expected[name], found[name]) for name in names})

    results = run([trial for trial, _ in trials], {})
    return max(evaluator(*trial, found) for trial, found in zip(trials, results, strict=True))


def _trials(reference: Reference, probes: list[str], feeds: Feeds | None) -> list[tuple[Feeds, Values]]:
    """Inputs, each with what the reference makes of them. A detector may find no box in noise, and then fail."""
    traced, graph = reference.traced, reference.traced.graph
    session = _session(traced, reference.proto(), graph, probes)
    sampled = []
    with suppress(RunError):  # Masks over an axis such as batch × heads fit the traced size only.
        sampled = [(feeds, _run(session, feeds))] if feeds else []
    noisy = []
    with suppress(*[RunError] if sampled else []):
        noisy.append((noise := random_feeds(graph.inputs, traced.sizes), _run(session, noise)))
    for sizes in _other_sizes(traced):
        with suppress(RunError):  # Exports often declare axes as dynamic that are not.
            noisy.append((noise := random_feeds(graph.inputs, sizes, seed=1), _run(session, noise)))
            break
    return sampled + [trial for trial in noisy if not (sampled and any(map(_overflows, trial[1].values())))]


def _overflows(values: object) -> bool:
    return isinstance(values, np.ndarray) and is_float(values.dtype) and not np.isfinite(values).all()


def _check_view(traced: Traced, feeds: Feeds) -> None:
    """The reference is built on the flat view too, so that is held against the model as it came."""
    graph = traced.graph
    if graph.written is graph.proto:
        return
    with suppress(RunError):  # These feeds may lead into a branch that is for another size.
        protos = (graph.written, graph.proto)
        expected, found = (_run(open_session(proto, graph.store, optimize=False), feeds) for proto in protos)
        compare(Reference(traced), {name: (expected[name], found[name]) for name in graph.outputs})


def _watched(reference: Reference, rewritten: Graph) -> list[str]:
    traced = reference.traced
    inner = [name for name in reference.kept if traced.size(name)]
    step = 1 + sum(traced.size(name) or 0 for name in inner) // MAX_WATCHED_ELEMENTS
    names = (*inner[::step], *around_choices(traced), *branch_ends(traced))
    return [name for name in names if name in rewritten.producer and name not in traced.control.idle]


def _last_activations(traced: Traced, rewritten: Graph) -> list[Node]:
    """The functions of one tensor that no layer follows, and that the rewritten graph applies too."""
    feeding: set[str] = set()
    found = []
    for node in reversed(traced.graph.nodes):
        if has(node.op, Trait.LAYER | Trait.WEIGHS) or not feeding.isdisjoint(node.outputs):
            feeding.update(node.reads)
        elif has(node.op, Trait.POINTWISE) and len(node.inputs) == 1 and not has(node.op, Trait.MOVES):
            twin = rewritten.producer.get(node.output)
            if (
                twin
                and twin.proto == node.proto
                and node.output not in traced.known
                and not traced.control.scopes.get(node)
            ):
                found.append(node)
    return found


def _settled(traced: Traced, activations: list[Node], expected: Values, found: Values) -> Values:
    """The reference's outputs of the activations whose inputs agree.

    A saturated Sigmoid is computed in coarse steps, and a steep one magnifies rounding. So it is judged by what feeds
    it, and what follows is judged from the same values on both sides.
    """
    rounded = is_rounded(traced)
    return {
        node.output: expected[node.output]
        for node in activations
        if CLOSER * difference_of(expected[node.input(0)], found[node.input(0)], rounded=rounded) <= tolerance(rounded)
    }


def _session(
    traced: Traced, proto: onnx.ModelProto, graph: Graph, probes: list[str], given: Values | None = None
) -> Session:
    """Activations are not rounded to integers: one flipped rounding would grow until it hid a real fault."""
    probed, bypassed, store = with_outputs(proto, probes), bypassed_rounding(graph), dict(graph.store)
    steer(probed, detours(traced.graph.nodes, traced.control.idle))
    for node in probed.graph.node:
        name = next(iter(node.output), "")
        if name in bypassed:
            node.CopyFrom(helper.make_node("Identity", [bypassed[name].input(0)], node.output))
        elif given and name in given:
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=onnx.TensorProto()))
            attach(node.attribute[0].t, Held(given[name]), store)
    return open_session(probed, store, optimize=False, arena=False, place=graph.place)


def _run(session: Session, feeds: Feeds) -> Values:
    return dict(zip(session.outputs, session.run(feeds), strict=True))


def _other_sizes(traced: Traced) -> Sequence[Mapping[str, Shape]]:
    """Every dynamic axis doubled; else only the batch."""

    def doubled(axes: slice) -> dict[str, Shape]:
        return {
            spec.name: tuple(
                size * 2 if at in range(len(spec.shape))[axes] and isinstance(spec.shape[at], str) else size
                for at, size in enumerate(traced.sizes[spec.name])
            )
            for spec in traced.graph.inputs
        }

    small = sum(traced.size(name) or 0 for name in traced.graph.producer) < MAX_WATCHED_ELEMENTS // 4
    options = [doubled(axes) for axes in (slice(None), slice(1), slice(1, None))[0 if small else 1 :]]
    return [sizes for sizes in options if sizes != traced.sizes]
