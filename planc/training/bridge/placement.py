"""Keeping shape arithmetic on the host, so that no step waits for an accelerator to learn a shape."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from planc.graph.operators import Trait, has
from planc.training.bridge.operators.table import Operator
from planc.training.bridge.steps import Step, remove_dead_steps

DEVICE = "@device"
"""The name under which steps read the `torch.device` of the module."""
HOST_SUFFIX = "@host"
MAX_HOST_CONSTANT_SIZE = 1024
"""Arithmetic on larger constants runs on the device, unless they are vectors such as per-channel scales."""


def place_steps(steps: Sequence[Step], outputs: Sequence[str], constants: Mapping[str, Tensor]) -> list[Step]:
    """Move the steps that read only shapes and `constants` to the host, and copy their results where they are needed.

    The host's copy of a tensor has the tensor's name followed by `HOST_SUFFIX`.
    """
    host_names = set(constants)
    placed = [
        Step("Constant", name, [], [name + HOST_SUFFIX], Operator(partial(_get_value, value)), is_shape_dependent=True)
        for name, value in constants.items()
    ]
    for step in steps:
        if not (has(step.op_type, Trait.MEASURES) or _reads_only(step, host_names)):
            placed.append(replace(step, inputs=_rename_inputs(step, step.operator.host_inputs, host_names)))
            continue
        inputs = _rename_inputs(step, range(len(step.inputs)), host_names)
        host_outputs = [name and name + HOST_SUFFIX for name in step.outputs]
        placed.append(replace(step, inputs=inputs, outputs=host_outputs, needs_float32=True, is_shape_dependent=True))
        for name in filter(None, step.outputs):
            host_names.add(name)
            copy = Operator(_copy_to_device)
            placed.append(Step("Copy", name, [name + HOST_SUFFIX, DEVICE], [name], copy, is_shape_dependent=True))
    return remove_dead_steps(placed, outputs)


def has_static_shapes(steps: Sequence[Step]) -> bool:
    """Return whether the shapes of all tensors follow from the shapes of the inputs, whatever their values."""
    return not any(
        step.operator.decides
        or any(
            name and index in step.operator.host_inputs and not name.endswith(HOST_SUFFIX)
            for index, name in enumerate(step.inputs)
        )
        for step in steps
        if not step.is_shape_dependent
    )


def _reads_only(step: Step, host_names: set[str]) -> bool:
    # Dropout is random, and a BatchNorm module and a subgraph's captures are on the device.
    is_movable = step.op_type not in ("Dropout", "BatchNormalization", "If", "Loop", "Scan")
    return is_movable and host_names.issuperset(filter(None, step.inputs))


def _rename_inputs(step: Step, indices: Container[int], host_names: set[str]) -> list[str]:
    return [
        name + HOST_SUFFIX if index in indices and name in host_names else name
        for index, name in enumerate(step.inputs)
    ]


def _get_value(value: Tensor) -> Tensor:
    return value


def _copy_to_device(value: Tensor | list[Tensor], device: torch.device) -> Tensor | list[Tensor]:
    if isinstance(value, list):
        return [item.to(device, non_blocking=True) for item in value]
    return value.to(device, non_blocking=True)
