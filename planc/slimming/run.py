"""Running the stages in order. Each leaves its files in the run's folder, and a second run goes on from them."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from planc.api.apply import apply
from planc.api.bench import bench
from planc.base.errors import CheckError, InputError
from planc.base.files import StrPath, file_sha256, write_text
from planc.base.output_folder import replacing_outputs
from planc.base.outputs import MODEL, claim, require_writable
from planc.compiler.publish import publish_without_lock
from planc.data.detection.dataset import Sample
from planc.data.detection.letterbox import Letterbox
from planc.formats.data import Preprocess, Preset
from planc.formats.documents import parse_document, read_document
from planc.formats.lock import Lock, lock_path
from planc.formats.plan import Plan
from planc.formats.recipe import Recipe, RecipeSource, with_data
from planc.measure.detection.detector import Detector
from planc.measure.detection.metrics import Judged, map50
from planc.slimming.results import Candidate, Slimmed
from planc.slimming.stages import stages_of

MARKER = ".planc-slim"
FUSE = {"version": 1, "fuse": True}
SEARCH_IMAGES, THRESHOLD_IMAGES = 512, 64
"""The search must tell a drop of about a point on a part of its images. A wrong threshold does far more harm."""
LEAST_SCORE = 0.05
"""Below this mAP@0.5 a baseline has learnt nothing that pruning could keep."""

log = logging.getLogger("planc")


def slim(
    recipe: RecipeSource,
    output: StrPath,
    *,
    data: StrPath | None = None,
    preprocess: Preset | Preprocess | None = None,
    max_drop: float = 0.01,
    threads: int = 1,
    provider: str = "CPUExecutionProvider",
    device: str = "auto",
    workers: int = 0,
    restart: bool = False,
) -> Slimmed:
    """Train a detector, make it sparse, prune it, fine-tune it against the dense one, and search for its fastest form.

    `output` is a folder. Its detector.onnx is the fastest model that is within `max_drop` of the dense one's mAP@0.5
    on the validation images. `threads` and `provider` say where it will run.
    """
    from planc.slimming.emptied import remove_emptied  # They need PyTorch, and say so if it is missing.
    from planc.torch.training import finetune, train

    settings = with_data(recipe, path=data, preprocess=preprocess)
    stages_of(settings)  # Its faults show before the data is read.
    allocation = {"kind": "fastest", "threads": threads, "provider": provider}
    search = {
        "version": 1,
        "allocation": allocation,
        "task": "detection",
        "data": {"path": "samples", "preprocess": "yolo"},
    }
    parse_document(Plan, search | {"max_drop": max_drop}, "slim")
    settings, training, validation = _divided(settings)
    stages, folder = stages_of(settings), _claimed(Path(output))
    options: dict[str, Any] = {"device": device, "workers": workers, "restart": restart}

    def stage(name: str) -> Path:
        log.info("== %s", name)
        return folder / f"{name}.onnx"

    @cache
    def judged(model: Path) -> list[Judged]:
        return Detector(model, threads=threads, providers=[provider]).judged(validation)

    latest = baseline = train(stages.baseline, stage("baseline"), **options).model
    dense = judged(fused_baseline := _fused(baseline))
    if map50(dense) < LEAST_SCORE:
        fix = "Check the labels, or train for longer, with --restart."
        raise CheckError(baseline, f"has an mAP@0.5 of only {map50(dense):.1%} on the validation images", fix)
    if stages.multi_branch:
        latest = train(stages.multi_branch, stage("multi-branch"), weights=latest, **options).model
    sparse = train(stages.sparse, stage("sparse"), weights=latest, **options).model
    some = _spread(training, THRESHOLD_IMAGES)
    remove_emptied(
        sparse, pruned := stage("pruned"), bool(stages.multi_branch), lambda path: map50(Detector(path).judged(some))
    )
    tuned = finetune(stages.tuned, pruned, stage("tuned"), teacher=baseline, **options).model

    source, spent = tuned, max(map50(dense) - map50(judged(fused_tuned := _fused(tuned))), 0)
    if spent > max_drop:
        log.info("%s is %.1f points below the baseline, so the search starts from the baseline", tuned, 100 * spent)
        source, spent = baseline, 0
    _write_samples(_spread(training, SEARCH_IMAGES), Detector(baseline).canvas, folder / "samples")
    fastest = _searched(search | {"max_drop": round(max_drop - spent, 6)}, source, stage("fastest"), restart)

    models = fused_baseline, fused_tuned, fastest
    timings = bench(*models, threads=threads, providers=[provider])
    candidates = [
        Candidate.of(model, timing, dense, judged(model)) for model, timing in zip(models, timings, strict=True)
    ]
    chosen = max((each for each in candidates if (each.agreement.drop or 0) <= max_drop), key=lambda each: each.speedup)
    claim(deployed := folder / "detector.onnx", MODEL)
    publish_without_lock(chosen.model.read_bytes(), deployed)
    return Slimmed(deployed, chosen, candidates)


def _divided(recipe: Recipe) -> tuple[Recipe, list[Sample], list[Sample]]:
    """Without a validation split, every stage must hold out the same images."""
    from planc.torch.training.detection import box_samples
    from planc.torch.training.task import HELD_OUT_SHARE, Needs

    if recipe.data.validation is False:
        raise InputError("data.validation", "is false, but the result is chosen on validation images", "Remove it.")
    _, training, validation = box_samples(recipe.data, Path(str(recipe.data.path)), Needs([]))
    return (recipe, training, validation) if validation else _divided(with_data(recipe, hold_out=HELD_OUT_SHARE))


def _claimed(folder: Path) -> Path:
    """The user did not name the files in it, so none of theirs may be there."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("slim", "runs in one process", "Under torchrun, use planc train and planc finetune.")
    require_writable(folder, folder)
    if folder.exists() and not (folder / MARKER).exists() and any(folder.iterdir()):
        raise InputError(folder, "is neither empty nor the folder of an earlier planc slim", "Choose a new folder.")
    write_text(folder / MARKER, "")
    return folder


def _fused(model: Path) -> Path:
    apply(FUSE, model, fused := model.with_suffix(".fused.onnx"))
    return fused


def _spread(samples: Sequence[Sample], most: int) -> list[Sample]:
    count = min(len(samples), most)
    return [samples[number * len(samples) // count] for number in range(count)]


def _write_samples(samples: Sequence[Sample], canvas: tuple[int, int], folder: Path) -> None:
    """As a plain folder of images, so that the search's lock can be replayed."""
    with replacing_outputs(folder) as scratch:
        for number, sample in enumerate(samples):
            image = sample.read()[0]
            Letterbox(image.size, canvas).draw(image).save(scratch / f"{number:03}.png")


def _searched(plan: dict[str, Any], model: Path, output: Path, restart: bool) -> Path:
    """A search by measured time does not repeat, so an earlier one stands."""
    if not restart and output.exists() and lock_path(output).exists():
        lock = read_document(Lock, lock_path(output))
        if lock.model_sha256 == file_sha256(model) and lock.plan == parse_document(Plan, plan, "slim"):
            return output
    log.info("%s", apply(plan, model, output, data=output.with_name("samples")).text())
    return output
