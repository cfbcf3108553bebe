"""The device, and this process's place among those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from planc.base.errors import InputError


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """The first process alone validates, logs and writes."""
        return self.rank == 0

    def synchronized(self, model: nn.Module) -> nn.Module:
        """Labels train one output, so the weights of a second head get no gradient."""
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if self.count > 1 else model

    def mean(self, value: Tensor | float) -> float:
        total = torch.as_tensor(value).detach().to(self.device, torch.float64, copy=True)
        if self.count > 1:
            distributed.all_reduce(total)
        return float(total) / self.count


@contextmanager
def joined(device_name: str) -> Iterator[Processes]:
    device = select_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    # A caller that trains several times keeps one group of its own.
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Processes(device, distributed.get_rank(), distributed.get_world_size())
        distributed.barrier()
    finally:
        if ours:
            distributed.destroy_process_group()


def select_device(name: str) -> torch.device:
    usable = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    if name == "auto":
        return torch.device("cuda" if "cuda" in usable else "cpu")
    if name not in usable:
        raise InputError("--device", f"PyTorch finds no device {name!r}", f"Choose from: auto, {', '.join(usable)}.")
    return torch.device(name)
