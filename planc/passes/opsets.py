"""Raising a model's opset for a pass that needs newer operators."""

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.base.notes import note
from planc.graph.opsets import raise_opset
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState


def require_opset(state: CompilationState, version: int, purpose: str) -> CompilationState:
    """Return the state with its model at opset `version` or later. The driver proves the conversion."""
    if (opset := state.model.graph.opset) < version:
        note(f"The opset was raised from {opset} to {version}, which {purpose} needs.")
    return state.exactly(at_opset(state.model, version))


def at_opset(traced: Traced, version: int) -> Traced:
    """Return the model at opset `version` or later, unproven. A pass's `apply` calls `require_opset` instead."""
    if traced.graph.opset >= version:
        return traced

    def get_constant(name: str) -> Array | None:
        return traced.value(name) if traced.is_constant(name) else None

    return memoize(traced, version, lambda: trace(raise_opset(traced.graph, version, get_constant), traced.sizes))
