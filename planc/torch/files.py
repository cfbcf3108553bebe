"""Training an ONNX file without its source: `load` it as a module, train that, and `save` it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from planc.base.errors import CheckError, InputError
from planc.base.files import StrPath
from planc.base.outputs import MODEL, claim
from planc.torch.storing import read_model, write_model
from planc.training.bridge.module import OnnxModule
from planc.training.bridge.weights import FLOATS, stored_tensors


def load(path: StrPath, outputs: Sequence[str] | None = None) -> OnnxModule:
    """The model as a trainable module, in evaluation mode. It takes any batch size, whatever the file fixes.

    `outputs` names the tensors to return in place of the graph's outputs, such as the scores before decoding.
    """
    return OnnxModule(read_model(Path(path)), str(path), outputs)


def save(module: nn.Module, path: StrPath) -> Path:
    """Write the graph that `module` was loaded from, with the module's present weights and statistics."""
    path = Path(path)
    claim(path, MODEL)
    loaded = next((part for part in module.modules() if isinstance(part, OnnxModule)), None)
    if loaded is None:
        fix = "Use planc.torch.export for a module written in PyTorch."
        raise InputError(type(module).__name__, "did not come from planc.torch.load", fix)
    model = loaded.trainable_model()
    stored = stored_tensors(model.graph)
    changed = False
    for name, value in loaded.graph_tensors():
        if name not in stored or stored[name].data_type not in FLOATS:
            continue
        old = onnx.numpy_helper.to_array(stored[name])
        with np.errstate(over="ignore"):
            new = value.detach().cpu().to(torch.promote_types(value.dtype, torch.float32)).numpy().astype(old.dtype)
        if new.tobytes() == old.tobytes():
            continue
        if new.shape != old.shape or np.isfinite(new).sum() < np.isfinite(old).sum():
            cause = f"the weight {name!r} changed its shape, or is no longer finite as {old.dtype}"
            raise CheckError(path, cause, "Keep the shapes, and train again with a lower learning rate.")
        for field in ("float_data", "int32_data", "double_data"):
            stored[name].ClearField(field)
        stored[name].raw_data = onnx.numpy_helper.from_array(new).raw_data
        changed = True
    write_model(model if changed else loaded.source, path)
    return path
