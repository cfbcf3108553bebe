"""Made-up inputs that a model with branches can run on."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from planc.base.arrays import Array
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.model import Node
from planc.graph.scopes import IF, runnable
from planc.graph.trace import Traced
from planc.runtime.feeds import random_feeds


def runnable_feeds(traced: Traced) -> dict[str, Array]:
    """Noise. A switch, such as a sample rate, is set so that it avoids a branch that cannot run at this size."""
    feeds = random_feeds(traced.graph.inputs, traced.sizes)
    for node in traced.graph.nodes:
        if node.op == IF and len(branches := runnable(node, traced.control.idle)) == 1:
            feeds |= next(_settings(traced, node.input(0), feeds, wanted=not branches[0]), {})
    return feeds


def _settings(traced: Traced, condition: str, feeds: dict[str, Array], *, wanted: bool) -> Iterator[dict[str, Array]]:
    """Values for one input that give the condition. Those that it is compared with are the ones to try."""
    nodes: list[Node] = []
    needed = {condition}
    for node in reversed(traced.graph.nodes):
        if not needed.isdisjoint(node.outputs) and node.output not in traced.known:
            nodes.insert(0, node)
            needed.update(node.reads)
    known = {name: value for name in sorted(needed) if (value := traced.value(name)) is not None}
    candidates = [0, 1, *(value.item() for value in known.values() if value.size == 1)]
    for name, candidate in ((name, each) for name in feeds if name in needed for each in candidates):
        with suppress(NotEvaluableError, OverflowError):
            setting = {name: np.full_like(feeds[name], candidate)}
            values = known | feeds | setting
            for node in nodes:
                results = evaluate(node, [values.get(read) for read in node.inputs], traced.graph.opsets)
                values.update(zip(node.outputs, results, strict=False))
            if bool(values[condition].all()) == wanted:
                yield setting
