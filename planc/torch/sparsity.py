"""Sparse training (Liu et al., 2017, with gated branches): a term to add to any training loss."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from planc.base.errors import InputError, nearest
from planc.formats.recipe import PAPER_STEPS
from planc.torch.gates import GatedSum

NEAR_ZERO = 0.01

log = logging.getLogger("planc")


class Sparsity:
    """`loss = task_loss + sparsity()` drives unneeded BatchNorm scales and branch gates towards zero.

    `a` weighs the gates and `b` the scales. Pass the length of the run as `steps`, and both grow so that it is
    pulled as far as a run of `reference_steps`. `exclude` holds globs of module names. Being a part of the loss,
    the term is scaled with it under mixed precision.

    With `prices`, from `channel_prices`, each scale is pulled in proportion to what its channel costs, as in MorphNet
    (Gordon et al., 2018). They are scaled to a mean of 1, and the model's head is then not spared.
    """

    def __init__(
        self,
        model: nn.Module,
        a: float = 1e-4,
        b: float = 1e-4,
        *,
        steps: int | None = None,
        reference_steps: int = PAPER_STEPS,
        exclude: Sequence[str] | None = None,
        prices: Mapping[str, Tensor] | None = None,
        log_every: int | None = 500,
    ) -> None:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        modules = dict(model.named_modules())
        if exclude is None:
            exclude = getattr(model, "spared_by_sparsity", ()) if prices is None else ()
        for pattern in exclude:
            matches = [name for name, _ in model.named_modules() if fnmatchcase(name, pattern)]
            if not matches:
                raise InputError("sparsity.exclude", f"{pattern!r} matches no module", nearest(pattern, modules))
            inside = tuple(f"{name}." for name in matches)
            modules = {name: module for name, module in modules.items() if not f"{name}.".startswith(inside)}
        norms = {n: m for n, m in modules.items() if isinstance(m, _BatchNorm) and m.affine and m.weight.requires_grad}
        self.norms = list(norms.values())
        self.sums = {name: module for name, module in modules.items() if isinstance(module, GatedSum)}
        if not self.norms:
            fix = "Unfreeze its BatchNorm layers, or export with planc.torch.export, which does not fold them."
            raise InputError("sparsity", "the model has no trainable BatchNorm scale to act on", fix)
        self.prices = None if prices is None else _relative(prices, norms)
        stretch = reference_steps / steps if steps else 1.0
        self.a, self.b = a * stretch, b * stretch
        self.log_every, self._calls = log_every, 0

    def __call__(self) -> Tensor:
        self._calls += 1
        if self.log_every and self._calls % self.log_every == 0:
            log.info("%s", self.summary())
        scales = self.scales()
        priced = scales if self.prices is None else scales * self.prices.to(scales.device)
        return self.b * priced.sum() + self.a * sum(module.penalty() for module in self.sums.values())

    def scales(self) -> Tensor:
        """The size of every penalized scale."""
        return torch.cat([norm.weight for norm in self.norms]).float().abs()

    def distribution(self) -> dict[str, float]:
        scales = self.scales().detach().cpu()
        percentiles = {f"scale_p{rank}": float(scales.quantile(rank / 100)) for rank in (10, 50, 90)}
        return {"scales_near_zero": float((scales < NEAR_ZERO).float().mean()), **percentiles}

    def summary(self) -> str:
        near_zero, *percentiles = self.distribution().values()
        line = (
            f"BN scales: {near_zero:.0%} below {NEAR_ZERO}; p10, p50, p90 {', '.join(f'{p:.3f}' for p in percentiles)}"
        )
        leaders = [module.gates().detach().max(0) for module in self.sums.values()]
        gates = ", ".join(f"b{int(index) + 1} {float(value):.2f}" for value, index in leaders)
        return f"{line}; top gates {gates}" if gates else line


def _relative(prices: Mapping[str, Tensor], norms: Mapping[str, _BatchNorm]) -> Tensor:
    """One price for each scale, with a mean of 1."""
    for name, norm in norms.items():
        if name not in prices or prices[name].shape != norm.weight.shape:
            raise InputError("sparsity.price", f"none is known for the channels of {name!r}", "Price this very model.")
    joined = torch.cat([prices[name] for name in norms]).double()
    if not joined.any():
        fix = "`planc explain` says why. Use equal prices for a model that other tools will prune."
        raise InputError("sparsity.price", "no penalized channel can be pruned, so none has a cost to save", fix)
    return (joined / joined.mean()).float()
