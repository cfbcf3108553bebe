"""A kernel becomes a column and then a row, with few channels between them (Jaderberg et al., 2014).

Those channels are the ones that carry most of what the kernel makes of the samples.
"""

from dataclasses import replace

from planc.base.errors import InputError
from planc.passes.context import CompilationState, Context, Section


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # Only a search can tell what a rank costs.


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not (ranks := state.choices.ranks):
        return state
    from planc.passes.factors.spectra import find_kernels, full_rank, spectra
    from planc.passes.factors.splitting import split_kernels

    layers = {layer.name: layer for layer in find_kernels(state.model)}
    for name, rank in ranks.items():
        if name not in layers or rank > full_rank(layers[name]):
            cause = f"{name!r} is no kernel that has {rank} factors"
            raise InputError(f"{context.request.place}: ranks", cause, "Apply the plan again to get a new lock.")
    found = {} if context.preview else spectra(state.model, context.require_splits("use", "channels").calibration)
    return replace(state, model=split_kernels(state.model, {layers[name]: rank for name, rank in ranks.items()}, found))
