"""Later stages of a distillation chain. Each cuts the trained model of the stage before it."""

from dataclasses import replace
from math import prod

from planc.base.cache import Cache
from planc.formats.lock import Choices, Cuts, Request
from planc.formats.plan import Fastest
from planc.graph.layers import find_layers
from planc.graph.names import matching
from planc.graph.trace import Traced
from planc.passes import activations, channels, depth, factors, heads, positions, refit, tokens
from planc.passes.context import CompilationState, Context
from planc.passes.distill.config import CONFIG
from planc.passes.heads import fusable

STAGE_PASSES = (heads, channels, activations, depth, refit, fusable, factors, positions, tokens)
"""Those whose structure follows from the lock alone. A preview has no trained weights for the others to read."""


def create_stage_context(context: Context, model: Traced) -> Context:
    """Return a context whose original is `model`. The layers that the plan names have their widths, and keep them."""
    names = [layer.name for layer in find_layers(model)]
    spared = {name: 0.0 for pattern in context.plan.layers for name in matching(pattern, names)}
    plan = context.plan.model_copy(update={"allocation": Fastest(kind="fastest"), "branches": {}, "layers": spared})
    stage = limit_calibration(context)
    stage.request, stage.original = Request(plan, None, context.request.path), model
    stage.options = replace(context.options, metric=None)
    return stage


def limit_calibration(context: Context) -> Context:
    """Return a context that ranks and refits on few large samples. Training makes up for the rest, in less time."""
    splits = context.splits
    if splits:
        sample_size = sum(prod(shape[1:]) for shape in context.original.sizes.values())
        count = max(CONFIG.calibration_elements // max(sample_size, 1), CONFIG.min_calibration_samples)
        calibration = splits.calibration.subset(range(min(count, len(splits.calibration))))
        splits = replace(splits, calibration=calibration)
    limited = replace(context, splits=splits, cache=Cache())
    limited.runner = context.runner
    return limited


def apply_stage(stage_context: Context, cuts: Cuts) -> CompilationState:
    state = replace(stage_context.create_initial_state(), choices=Choices(**cuts.sections()))
    for each in STAGE_PASSES:
        state = each.apply(stage_context, state)
    return state
