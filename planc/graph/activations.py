"""What follows a tensor element by element, found by evaluating it, however it is spelled."""

from planc.base.arrays import Array
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced


def response_curves(traced: Traced, name: str, grid: Array) -> dict[str, Array]:
    """Every tensor that is a function of `name` and of scalars alone, where `name` takes the values of `grid`."""
    graph, curves, pending = traced.graph, {name: grid}, list(traced.graph.users[name])
    while pending:
        node = pending.pop(0)
        scalars = {
            read: traced.floats(read).reshape(())
            for read in node.reads
            if traced.is_constant(read) and traced.size(read) == 1
        }
        known = curves | scalars
        if has(node.op, Trait.POINTWISE) and node.output not in curves and all(read in known for read in node.reads):
            try:
                curves[node.output] = evaluate(node, [known.get(read) for read in node.inputs], graph.opsets)[0]
            except NotEvaluableError:
                continue
            pending += graph.users[node.output]
    return curves


def activation(traced: Traced, name: str, grid: Array) -> Array:
    """All that the rest of the graph sees of a tensor: one curve of it, or else the tensor itself."""
    graph, curves = traced.graph, response_curves(traced, name, grid)
    seen = [
        curve
        for tensor, curve in curves.items()
        if tensor in graph.outputs
        or any(user.output not in curves and user.output not in traced.known for user in graph.users[tensor])
    ]
    return seen[0].astype(float) if len(seen) == 1 else grid
