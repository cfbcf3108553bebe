"""The recipe of each stage, derived from the one that trains the dense model."""

from dataclasses import dataclass
from typing import Any

from planc.base.errors import InputError
from planc.formats.recipe import Recipe, Yolov7
from planc.measure.detection.anchors import COARSEST

LENGTHS = {"multi-branch": 0.2, "sparse": 0.5, "tuned": 1.2}
"""As shares of the baseline's. Each starts from trained weights, and a step of the pruned model is cheap."""
TEACHER_SHARE = 0.5
"""The labels alone are few, and the teacher alone would hand on its mistakes."""

Stated = dict[str, Any]


@dataclass(frozen=True)
class Stages:
    baseline: Stated
    multi_branch: Stated | None
    sparse: Stated
    tuned: Stated


def stages_of(recipe: Recipe) -> Stages:
    """Its `sparsity` is for sparse training alone, and its `distillation` for fine-tuning."""
    if not isinstance(recipe.model, Yolov7) or (size := recipe.data.image_size) is None:
        fix = 'Start from recipes/slim.json, which has "model": {"name": "yolov7"} and "data": {"size": ...}.'
        raise InputError("recipe", "does not train a YOLOv7 of a stated size", fix)
    # Found only by the second stage, this would waste the first.
    step = COARSEST * (2 if recipe.model.multi_branch else 1)
    if size[0] % step or size[1] % step:
        raise InputError("data.size", f"is {size[0]}x{size[1]}", f"Use multiples of {step}.")
    shared = recipe.stated()
    model, weights = shared.pop("model"), shared.pop("weights", None)
    sparsity = {"price": "flops"} | (shared.pop("sparsity", None) or {})
    distillation = {"weight": TEACHER_SHARE} | shared.pop("distillation", {})
    unit = "steps" if recipe.steps else "epochs"

    def shorter(stage: str) -> Stated:
        return shared | {unit: max(1, round(LENGTHS[stage] * shared[unit]))}

    return Stages(
        baseline=shared | {"model": model | {"multi_branch": False}, "weights": weights},
        multi_branch=shorter("multi-branch") | {"model": model} if recipe.model.multi_branch else None,
        sparse=shorter("sparse") | {"model": model, "sparsity": sparsity},
        tuned=shorter("tuned") | {"distillation": distillation},
    )
