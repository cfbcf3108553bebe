"""Moving tensors into and out of a module."""

import torch
from torch import Tensor, nn

from planc.base.arrays import Array
from planc.training.bridge.steps import widened


def channels_last(tensor: Tensor) -> Tensor:
    """The memory format in which convolutions train fastest."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def predict(model: nn.Module, inputs: list[Tensor], device: torch.device) -> list[Tensor]:
    outputs = model(*(channels_last(x.to(device)) for x in inputs))
    return [widened(output) for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]


def as_arrays(tensors: list[Tensor]) -> list[Array]:
    return [tensor.detach().cpu().numpy() for tensor in tensors]
