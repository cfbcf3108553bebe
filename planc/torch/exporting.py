"""PyTorch to ONNX, keeping what plans refer to: BatchNorm, gates and module names."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from planc.base.arrays import Array
from planc.base.errors import CheckError, InputError
from planc.base.files import StrPath
from planc.base.notes import note
from planc.base.outputs import MODEL, claim
from planc.runtime.session import Session
from planc.torch.storing import write_model

OPSET = 18
TOLERANCE = 1e-2
"""Of an output's largest value. A wrong trace is off by far more, and half precision by less."""


def export(
    module: nn.Module,
    example: torch.Tensor | Sequence[torch.Tensor],
    path: StrPath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Path:
    """Write `module`, as it runs in evaluation mode, to an ONNX file that has been checked against it.

    Axis 0 of the inputs is dynamic, unless the module works at the example's batch size only.
    """
    path = Path(path)
    claim(path, MODEL)
    inputs = (example,) if isinstance(example, torch.Tensor) else tuple(example)
    input_names = list(input_names or _numbered("input", len(inputs)))
    with _evaluating(module), tempfile.TemporaryDirectory() as folder:
        outputs = _run(module, inputs)
        output_names = list(output_names or _numbered("output", len(outputs)))
        traced = Path(folder, "model.onnx")
        for dynamic in (True, False):
            _trace(module, inputs, traced, input_names, output_names, dynamic)
            if _agrees(traced, module, _one_more_sample(inputs) if dynamic else inputs, input_names):
                break
        else:
            fix = "Look for randomness in its forward method, and for operators that ONNX Runtime lacks."
            raise CheckError(type(module).__name__, "ONNX Runtime does not reproduce the module's outputs", fix)
        if not dynamic:
            note(f"{path}: the batch size is fixed, because the traced graph is wrong at any other")
        model = onnx.load(traced)
    weights = {tensor.name for tensor in model.graph.initializer}
    for position in reversed(range(len(model.graph.input))):
        if model.graph.input[position].name in weights:
            del model.graph.input[position]
    onnx.helper.set_model_props(model, dict(metadata or {}))
    write_model(model, path)
    return path


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{number}" for number in range(count)]


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _run(module: nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    try:
        with torch.no_grad():
            return [leaf for leaf in tree_leaves(module(*inputs)) if isinstance(leaf, torch.Tensor)]
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(type(module).__name__, f"fails on the example: {error}", "Pass inputs it takes.") from error


def _one_more_sample(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.cat([tensor, tensor[:1]]) if tensor.ndim else tensor for tensor in inputs]


def _trace(
    module: nn.Module,
    inputs: tuple[torch.Tensor, ...],
    path: Path,
    input_names: list[str],
    output_names: list[str],
    dynamic: bool,
) -> None:
    batched = [name for name, tensor in zip(input_names, inputs, strict=True) if tensor.ndim and dynamic]
    with warnings.catch_warnings():
        # The tracer warns of everything that it might get wrong. `_agrees` finds out whether it did.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                module,
                inputs,
                path,
                dynamo=False,
                opset_version=OPSET,
                input_names=input_names,
                output_names=output_names,
                dynamic_axes={name: {0: "batch"} for name in batched},
                do_constant_folding=False,  # Folding would take BatchNorm away.
                keep_initializers_as_inputs=True,  # Otherwise weights with equal values are merged.
            )
        except RuntimeError as error:
            fix = "Export it with torch.onnx.export(..., optimize=False), which keeps BatchNorm too."
            raise InputError(type(module).__name__, f"cannot be traced: {str(error)[:400]}", fix) from error


def _agrees(path: Path, module: nn.Module, inputs: Sequence[torch.Tensor], names: Sequence[str]) -> bool:
    try:
        expected = [tensor.cpu().double().numpy() for tensor in _run(module, inputs)]
        session = Session(path, threads=torch.get_num_threads())
        feeds = {name: tensor.detach().cpu().numpy() for name, tensor in zip(names, inputs, strict=True)}
        found = session.run({spec.name: feeds[spec.name] for spec in session.inputs})
    except InputError:
        return False
    return len(found) == len(expected) and all(
        ours.shape == theirs.shape
        and np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * _largest(theirs) + 1e-6, equal_nan=True)
        for ours, theirs in zip(found, expected, strict=True)
    )


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
