"""The training loop of `train`, `finetune`, `slim` and the `distill` pass."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from planc.training.optimizers import Optimizers


class DivergenceError(ArithmeticError):
    """The loss or a weight is not finite."""


def run_steps[Batch](
    batches: Iterable[tuple[int, Batch]],
    compute_loss: Callable[[int, Batch], Tensor],
    optimizers: Optimizers,
    *,
    compute_penalty: Callable[[], Tensor] | None = None,
    reduce_loss: Callable[[Tensor], float] = float,
) -> Iterator[float]:
    """Take one gradient step for each (schedule step, batch), and yield its loss without the penalty."""
    for step, batch in batches:
        loss = compute_loss(step, batch)
        torch.autograd.backward(loss + compute_penalty() if compute_penalty else loss)
        optimizers.step(step)
        if not math.isfinite(value := reduce_loss(loss.detach())):
            raise DivergenceError(f"the loss is {value} at step {step + 1}")
        yield value


def prefetch_batches[Batch](
    load_batch: Callable[[int], Batch], steps: Iterable[int], worker_count: int
) -> Iterator[tuple[int, Batch]]:
    """Yield (step, batch) in order. Workers are threads, since decoding and resizing release the GIL."""
    if not worker_count:
        yield from ((step, load_batch(step)) for step in steps)
        return
    pending: deque[tuple[int, Future[Batch]]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for step in steps:
            pending.append((step, pool.submit(load_batch, step)))
            if len(pending) > worker_count:
                oldest_step, future = pending.popleft()
                yield oldest_step, future.result()
        yield from ((step, future.result()) for step, future in pending)
