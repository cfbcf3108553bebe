"""ONNX operators in PyTorch. Importing a family registers it."""

import importlib
import pkgutil

from planc.training.bridge.operators.table import OPERATORS

__all__ = ["OPERATORS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
