"""planc prunes ONNX models. Every command of the CLI is a thin call of a function exported here.

Names load on first use, so that importing planc costs nothing.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime and Ray read these once, when they start. Child processes inherit them. A value set by the user stays.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

if TYPE_CHECKING:
    from planc.api.apply import Result as Result
    from planc.api.apply import apply as apply
    from planc.api.bench import bench as bench
    from planc.api.cache import clear_cache as clear_cache
    from planc.api.cache import get_cache_info as get_cache_info
    from planc.api.check import Check as Check
    from planc.api.check import check as check
    from planc.api.evaluate import Evaluation as Evaluation
    from planc.api.evaluate import evaluate as evaluate
    from planc.api.explain import explain as explain
    from planc.api.frontier import Frontier as Frontier
    from planc.api.frontier import frontier as frontier
    from planc.api.init import init as init
    from planc.api.profile import profile as profile
    from planc.api.report import report as report
    from planc.api.validate import schema as schema
    from planc.api.validate import validate as validate
    from planc.base.errors import CheckError as CheckError
    from planc.base.errors import InputError as InputError
    from planc.base.errors import PlancError as PlancError
    from planc.formats.data import DataSpec as DataSpec
    from planc.formats.data import Preprocess as Preprocess
    from planc.formats.lock import Lock as Lock
    from planc.formats.lock import Totals as Totals
    from planc.formats.plan import Plan as Plan
    from planc.formats.profile import Profile as Profile
    from planc.formats.recipe import Recipe as Recipe
    from planc.measure.detection.detector import Detector as Detector
    from planc.measure.detection.detector import evaluate_detection as evaluate_detection
    from planc.measure.timing import Timing as Timing
    from planc.reporting.document import Report as Report
    from planc.reporting.explanation import Explanation as Explanation
    from planc.slimming.results import Slimmed as Slimmed
    from planc.slimming.run import slim as slim
    from planc.sweep.run import run_sweep as run_sweep
    from planc.torch.training import finetune as finetune
    from planc.torch.training import train as train

_EXPORTS = {
    "api.apply": ("Result", "apply"),
    "api.bench": ("bench",),
    "api.cache": ("clear_cache", "get_cache_info"),
    "api.check": ("Check", "check"),
    "api.evaluate": ("Evaluation", "evaluate"),
    "api.explain": ("explain",),
    "api.frontier": ("Frontier", "frontier"),
    "api.init": ("init",),
    "api.profile": ("profile",),
    "api.report": ("report",),
    "api.validate": ("schema", "validate"),
    "base.errors": ("CheckError", "InputError", "PlancError"),
    "formats.data": ("DataSpec", "Preprocess"),
    "formats.lock": ("Lock", "Totals"),
    "formats.plan": ("Plan",),
    "formats.profile": ("Profile",),
    "formats.recipe": ("Recipe",),
    "measure.detection.detector": ("Detector", "evaluate_detection"),
    "measure.timing": ("Timing",),
    "reporting.document": ("Report",),
    "reporting.explanation": ("Explanation",),
    "slimming.results": ("Slimmed",),
    "slimming.run": ("slim",),
    "sweep.run": ("run_sweep",),
    "torch.training": ("finetune", "train"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(name for name, module in _HOMES.items() if not module.startswith("torch"))


def __getattr__(name: str) -> Any:
    if name == "torch":
        return importlib.import_module("planc.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'planc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"planc.{_HOMES[name]}"), name)
