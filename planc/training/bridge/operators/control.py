"""Branches and loops. A subgraph arrives as a function from its inputs to its outputs, which are on `device`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import TypeVar

import torch
from torch import Tensor

from planc.training.bridge.operators.table import operator

Body = Callable[..., list[Tensor]]
Item = TypeVar("Item")


@operator("If", decides=True)
def branch(condition: Tensor, *, device: torch.device, then_branch: Body, else_branch: Body) -> tuple[Tensor, ...]:
    return tuple(then_branch() if condition else else_branch())


@operator("Loop", decides=True, host_inputs=(0,))
def loop(
    max_iterations: Tensor | None, condition: Tensor | None, *states: Tensor, device: torch.device, body: Body
) -> tuple[Tensor, ...]:
    if condition is None:
        condition = torch.full((), True, device=device)
    scan_outputs = []
    for iteration in count() if max_iterations is None else range(int(max_iterations)):
        if not condition:
            break
        condition, *results = body(torch.full((), iteration, device=device), condition, *states)
        states = tuple(results[: len(states)])
        scan_outputs.append(results[len(states) :])
    return *states, *map(torch.stack, zip(*scan_outputs, strict=True))


@operator("Scan", decides=True)
def scan(
    *inputs: Tensor,
    device: torch.device,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    states, trips = inputs[:-num_scan_inputs], []
    read = _ways(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    for slices in zip(*(x.unbind(axis)[::step] for x, axis, step in read), strict=True):
        results = body(*states, *slices)
        states = tuple(results[: len(states)])
        trips.append(results[len(states) :])
    written = _ways(zip(*trips, strict=True), scan_output_axes, scan_output_directions)
    return *states, *(torch.stack(parts[::step], axis) for parts, axis, step in written)


def _ways(items: Iterable[Item], axes: Sequence[int], backwards: Sequence[int]) -> Iterator[tuple[Item, int, int]]:
    """Each item with its axis, and a step of 1 or -1."""
    return zip(items, chain(axes, repeat(0)), (1 - 2 * flag for flag in chain(backwards, repeat(0))), strict=False)
