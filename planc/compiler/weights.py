"""The weights file of a distilled lock. Gradient steps do not repeat, so their result is stored beside the lock.

It holds each constant that differs from the lock's preview, so that a replay needs neither samples nor PyTorch.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from planc.base.errors import InputError
from planc.base.files import file_sha256, path_exists
from planc.base.memo import memoize
from planc.base.notes import gathering, note
from planc.formats.lock import WEIGHTS_SUFFIX, Choices, Request
from planc.graph.trace import Traced
from planc.passes.context import CompilationState, Context
from planc.passes.distill.operands import find_operands, read_changed_operands, write_operands
from planc.passes.pipeline import run

METADATA = {"format": "planc-weights"}


def find_weights(request: Request) -> Path | None:
    """Return the file beside the lock that has the recorded hash, under any name. None means to train again."""
    return memoize(request, "weights", lambda: _search_weights(request))


def _search_weights(request: Request) -> Path | None:
    lock, path = request.lock, request.path
    if not (lock and lock.weights_sha256 and path) or request.is_transfer or lock.is_edited:
        return None
    expected = path.with_name(path.stem.removesuffix(".lock") + WEIGHTS_SUFFIX)
    for candidate in sorted(path.parent.glob(f"*{WEIGHTS_SUFFIX}"), key=lambda each: each != expected):
        if candidate.is_file() and file_sha256(candidate) == lock.weights_sha256:
            return candidate
    if path_exists(expected):
        fix = "Restore the file that was written with the lock (is it a Git LFS pointer?), or remove it to train again."
        raise InputError(expected, f"does not have the weights_sha256 that {path.name} records", fix)
    return None


def is_retrained(context: Context) -> bool:
    lock = context.request.lock
    return bool(lock and lock.is_distilled and not (context.preview or find_weights(context.request)))


def load_weights(context: Context, choices: Choices, path: Path) -> CompilationState:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    state = _build_preview(context, choices)
    try:
        return replace(state, model=write_operands(state.model, load_file(path)))
    except (KeyError, ValueError, TypeError, SafetensorError) as error:
        fix = "Replay it with the version of planc that the lock names, or remove this file to train again."
        raise InputError(path, f"does not fit the model that {context.request.place} describes", fix) from error


def extract_weights(context: Context, state: CompilationState) -> tuple[CompilationState, bytes | None]:
    """Return the state as a replay will build it, and the content of its weights file."""
    from safetensors.numpy import save

    if path := find_weights(context.request):
        return state, path.read_bytes()
    preview = _build_preview(context, state.choices)
    if _describe_structure(preview.model) != _describe_structure(state.model):
        note("No weights file is written, since this model's structure depends on its weights. A replay trains again.")
        return state, None
    operands = read_changed_operands(state.model, preview.model)
    content = save({key: np.ascontiguousarray(values) for key, values in operands.items()}, METADATA)
    return replace(preview, model=write_operands(preview.model, operands)), content


def _build_preview(context: Context, choices: Choices) -> CompilationState:
    preview = replace(context, preview=True, splits=None)
    preview.runner = context.runner
    with gathering():
        return run(preview, preview.create_initial_state(), choices)


def _describe_structure(model: Traced) -> object:
    """Return everything about the graph but the values of its constants."""
    nodes = [
        (
            node.op,
            node.outputs,
            [name for name in node.inputs if not model.is_constant(name)],
            list(node.proto.attribute),
        )
        for node in model.graph.nodes
        if not model.is_constant(node.output)
    ]
    return nodes, {key: model[node.inputs[port]] for key, (node, port) in find_operands(model).items()}
