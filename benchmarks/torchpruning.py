"""Torch-Pruning, set up as its documentation shows and with no code for any one model."""

from collections.abc import Container, Iterator

import torch
import torch_pruning
from torch import nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

Example = tuple[torch.Tensor, ...]


def torch_macs(module: nn.Module, example: Example) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*example)
    return counter.get_total_flops() // 2


def prune(module: nn.Module, example: Example, ratio: float, *, inside: bool = False, **options: object) -> None:
    """Prune in place by magnitude. `inside` also spares the first layer, residual sums and attention."""
    module.requires_grad_(True)
    heads = {part: part.num_heads for part in module.modules() if isinstance(part, nn.MultiheadAttention)}
    heads |= {part.qkv: part.num_heads for part in module.modules() if {"qkv", "num_heads"} <= set(dir(part))}
    # Its YOLO example spares the whole head.
    whole = ("Detect", "Segment", "Attention") if inside else ("Detect", "Segment")
    spared = [part for part in module.modules() if type(part).__name__.endswith(whole)]
    makers, outputs = _trace(module, example)
    sums = [step for step in _earlier(outputs, ()) if inside and step.name() == "AddBackward0"]
    spared += [makers[step] for step in _earlier([*outputs, *sums], makers) if step in makers]
    spared += list(makers.values())[:1] if inside else []
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        module, example, importance, pruning_ratio=ratio, ignored_layers=spared, num_heads=heads, **options
    ).step()


def _trace(module: nn.Module, example: Example) -> tuple[dict[Node, nn.Module], list[Node]]:
    """The autograd nodes that weighted layers end in, and those of the outputs."""
    makers = {}
    layers = [part for part in module.modules() if isinstance(part, nn.Linear | nn.modules.conv._ConvNd)]
    hooks = [part.register_forward_hook(lambda part, _, out: makers.update({out.grad_fn: part})) for part in layers]
    outputs = [leaf.grad_fn for leaf in tree_leaves(module(*example)) if isinstance(leaf, torch.Tensor)]
    for hook in hooks:
        hook.remove()
    return makers, outputs


def _earlier(starts: list[Node], stops: Container[Node]) -> Iterator[Node]:
    """Walk back from `starts`, as far as the first of `stops` on each path."""
    pending, seen = list(starts), {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            yield step
            pending += [] if step in stops else [earlier for earlier, _ in step.next_functions]
