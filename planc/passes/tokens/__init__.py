"""Fewer tokens: as a transformer gets deeper, those that matter least are merged into others that are like them."""

from dataclasses import replace
from typing import Any

from planc.formats.tokens import Tokens
from planc.graph.trace import Traced
from planc.passes.context import CompilationState, Context, Section
from planc.passes.positions.resampling import has_dynamic_sides
from planc.passes.tokens.merging import MIN_KEPT
from planc.passes.tokens.nodes import MIN_OPSET
from planc.passes.tokens.rewrite import with_merges
from planc.passes.tokens.schedules import schedules
from planc.passes.tokens.stream import find_stream


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # The search chooses among the `options`.


def apply(context: Context, state: CompilationState) -> CompilationState:
    section = state.choices.tokens
    return replace(state, model=with_fewer_tokens(state.model, section)) if section else state


def with_fewer_tokens(model: Traced, section: Tokens) -> Traced:
    """Places that other cuts have removed are skipped."""
    if (stream := find_stream(model)) is None or model.graph.opset < MIN_OPSET:
        return model
    places = {layer.name: at for at, span in enumerate(stream.spans) for layer in span.layers}
    shares = {places[name]: share for name, share in section.kept.items() if name in places}
    return with_merges(model, stream, shares, section.confirmed_length) if shares else model


def options(model: Traced, smallest: Traced | None = None) -> list[Section]:
    """From mild to deep. Empty if the graph allows none. `smallest` is the model traced at the smallest sample."""
    stream = find_stream(model)
    if stream is None or model.graph.opset < MIN_OPSET or stream.length <= MIN_KEPT:
        return []
    shortest = find_stream(smallest) if smallest and has_dynamic_sides(model.graph) else None
    fields: dict[str, Any] = {"confirmed_length": shortest.length} if shortest else {}
    return [{"tokens": Tokens(kept=kept, **fields)} for kept in schedules(model, stream)]


def why_not(model: Traced) -> str:
    """Why there are no `options`. Empty if there are some."""
    if options(model):
        return ""
    if (stream := find_stream(model)) is None:
        return "it has no attention over a sequence of float32 tokens"
    if stream.obstacle and stream.depth < 2:
        return f"the {stream.obstacle.op} {stream.obstacle.label!r} needs every token in its place"
    if model.graph.opset < MIN_OPSET:
        return f"merging tokens needs opset {MIN_OPSET}, and it has {model.graph.opset}"
    if stream.length <= MIN_KEPT:
        return f"its {stream.length} tokens are too few to merge"
    return "too little of its work follows its first attention"


def describe(model: Traced) -> str:
    """A line for `explain`. Empty for a model without attention."""
    if (stream := find_stream(model)) is None:
        return ""
    if reason := why_not(model):
        return f"Tokens cannot merge: {reason}."
    ending = f"are spread back at {stream.end}" if stream.end else "only the class token is read"
    return f"Tokens can merge: {stream.length} pass through {stream.depth} attention layers, and {ending}."
