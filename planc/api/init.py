"""`planc init`: a plan to start from, which names what the user must add."""

from collections.abc import Mapping, Sequence
from math import floor
from typing import Any

import numpy as np

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.coupling.analysis import Analysis, analyse
from planc.coupling.groups import Group
from planc.formats.documents import parse_document
from planc.formats.lock import Request
from planc.formats.plan import FASTEST_DROP, Plan
from planc.graph.layers import Layer
from planc.graph.load import ModelLike, load
from planc.graph.model import Graph, Node
from planc.graph.save import open_session
from planc.graph.trace import Traced, trace_at
from planc.passes.branches import find_modules
from planc.passes.channels.allocation import ranked_counts
from planc.passes.channels.allocation.ratios import Counts, uniform_counts
from planc.passes.channels.criteria import rank
from planc.passes.context import Context
from planc.runtime.feeds import InputSizes, random_feeds
from planc.runtime.loaded_model import InputSpec
from planc.runtime.sequences import Role, input_with

SCALES_RATIO = 0.3
DEFAULT_LENGTH = 1024


def init(
    model: ModelLike,
    *,
    ratio: float | None = None,
    from_scales: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Plan:
    """A `fastest` plan with the task; or with `ratio` or `from_scales`, one that names each coupled group once.

    `from_scales` sets each ratio by one threshold on |γ|.
    """
    graph = load(model).graph
    if ratio is None and not from_scales:
        return _create_fastest_plan(graph, shapes or {})
    return _ratios(trace_at(graph, shapes), SCALES_RATIO if ratio is None else ratio, from_scales)


def _create_fastest_plan(graph: Graph, shapes: InputSizes) -> Plan:
    if input_with(Role.TOKENS, graph.inputs):
        samples = "--data with a file of a few hundred lines of text, and --tokenizer"
    elif len(graph.inputs) == 1 and len(graph.inputs[0].shape) == 4:
        samples = "--data with a folder of a few hundred images, and --preprocess"
    else:
        samples = "--data with an .npz of a few hundred samples"
    description = f"The fastest model that loses at most max_drop (0.01 is one point). Pass {samples}."
    content: dict[str, Any] = {
        "version": 1,
        "description": description,
        "allocation": {"kind": "fastest"},
        "max_drop": FASTEST_DROP,
    }
    with gathering():  # The notes come when the plan is applied.
        tasks, unresolved = _infer_tasks(graph, shapes)
    stated = {}
    for name, possible in tasks.items():
        # Between these two the plan names the more common one, where the user can see and change it.
        if possible[0] and (len(possible) == 1 or set(possible) == {"classification", "multilabel"}):
            stated[name] = possible[0]
            if len(possible) > 1:
                description += f" Check the task of {name!r}: it may also be {possible[1]}."
        elif len(possible) > 1:
            verb = "State" if name in unresolved else "It may buy speed to state"
            description += f" {verb} the task of {name!r}: {' or '.join(filter(None, possible))}."
    if stated:
        content["task"] = next(iter(stated.values())) if len(tasks) == 1 else stated
    return parse_document(Plan, content | {"description": description}, "init")


def _infer_tasks(graph: Graph, shapes: InputSizes) -> tuple[dict[str, list[str | None]], tuple[str, ...]]:
    """Return the possible tasks of each output, and the outputs that need a stated one, from a run on random inputs."""
    from planc.measure.agreement.ambiguity import get_output_tasks
    from planc.measure.agreement.reference import Reference

    if not shapes and not input_with(Role.TOKENS, graph.inputs):
        shapes = {spec.name: _choose_shape(spec) for spec in graph.inputs}
    try:
        feeds = random_feeds(graph.inputs, shapes)
        outputs = open_session(graph.proto, graph.store, place=graph.place).run(feeds, graph.outputs)
        reference = Reference.of(graph, [(feeds, outputs)])
    except InputError:  # `apply` infers the task from real samples.
        return {}, ()
    tasks = get_output_tasks(reference)
    if len(tasks) == 1 and np.size(outputs[0]) == 1 and input_with(Role.TOKENS, graph.inputs):
        next(iter(tasks.values())).append("ranking")  # `apply` sees whether the samples have groups.
    return tasks, reference.unresolved_outputs


def _choose_shape(spec: InputSpec) -> list[int]:
    defaults = (1, 3, 224, 224) if len(spec.shape) == 4 else (1, *[DEFAULT_LENGTH] * len(spec.shape))
    return [size if isinstance(size, int) else default for size, default in zip(spec.shape, defaults, strict=False)]


def _ratios(traced: Traced, ratio: float, from_scales: bool) -> Plan:
    analysis = analyse(traced)
    content: dict[str, Any] = {"version": 1, "description": "Ratios are the share of the channels that is removed."}
    if modules := find_modules(traced):
        listed = "; ".join(
            f"{module.name} (b1 to b{len(module.branches)}, largest gate b{module.strongest + 1})" for module in modules
        )
        content["description"] += (
            f" To keep one branch of a module, name it in `branches`, with `auto` or the branch. Modules: {listed}."
        )
    content |= {"criterion": "bn_scale"} if from_scales else {}
    in_branches = {node for module in modules for node in module.nodes}
    for align in ("auto", 1):
        allocation = {"kind": "global" if from_scales else "uniform", "ratio": ratio}
        context = Context(
            Request(parse_document(Plan, content | {"allocation": allocation, "align": align}, "init")), traced
        )
        with gathering():  # The notes come when the plan is applied.
            counts = (
                ranked_counts(context, analysis, rank(context, analysis, None, {}))[0]
                if from_scales
                else uniform_counts(context, analysis, ratio, {})
            )
        if any(count < group.size for group, count in counts.items()):
            content |= {
                "layers": _named_ratios(analysis, counts, None if from_scales else ratio, in_branches),
                "align": align,
            }
            break
    else:
        content["description"] += " No layer of this model can lose that share: see `planc explain`."
    return parse_document(Plan, content, "init")


def _named_ratios(analysis: Analysis, counts: Counts, ratio: float | None, in_branches: set[Node]) -> dict[str, float]:
    """Layers that share no group, so that no two entries can disagree; and those of every branch, as any may stay."""
    ratios: dict[Layer, float] = {}
    covered: set[Group] = set()
    for layer in sorted(analysis.coupling.layers, key=lambda layer: (layer.depthwise, len(analysis.groups_of[layer]))):
        groups = analysis.groups_of[layer]
        new = not covered.issuperset(groups) and (ratio is not None or covered.isdisjoint(groups))
        if new or (len(groups) == 1 and layer.node in in_branches):
            covered.update(groups)
            kept = sum(counts.get(group, group.size) for group in groups) / sum(group.size for group in groups)
            ratios[layer] = floor((1 - kept) * 1000) / 1000 if ratio is None else ratio
    return {layer.name: ratios[layer] for layer in analysis.coupling.layers if layer in ratios}
