"""The PyTorch side of planc. It needs the extra `torch`; the compiler never imports it."""

import importlib
from typing import TYPE_CHECKING, Any

from planc.base.extras import require_extra

require_extra("torch", "torch", "planc.torch")

if TYPE_CHECKING:
    import planc.torch.models as models
    from planc.torch.exporting import export
    from planc.torch.files import load, save
    from planc.torch.prices import channel_prices
    from planc.torch.sparsity import Sparsity

__all__ = ["Sparsity", "channel_prices", "export", "load", "models", "save"]

_HOMES = {"Sparsity": "sparsity", "channel_prices": "prices", "export": "exporting", "load": "files", "save": "files"}


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module(f"{__name__}.models")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
