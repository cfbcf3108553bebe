"""The steps of a trial. They run in workers, on this machine or another, and see only what they are handed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from planc.api.apply import apply
from planc.api.bench import bench
from planc.api.evaluate import evaluate
from planc.data.dataset import Dataset, open_dataset
from planc.formats.data import DataSpec
from planc.formats.documents import parse_document
from planc.graph.load import load
from planc.sweep.jobs import Record

MODEL = "model.onnx"
TIMING_SECONDS = 0.5
CACHE_BYTES = 2**32

_datasets: dict[object, Dataset] = {}


def _dataset(split: Path, digest: str, spec: Mapping[str, Any], model: Path, *, decode: bool) -> Dataset:
    """A worker lists a split once, and decodes it once if it fits a temporary file."""
    settings, inputs = parse_document(DataSpec, spec, "data"), load(model).graph.inputs
    key = (split, digest, settings.model_dump_json(), tuple(inputs), decode)
    if key not in _datasets:
        dataset = open_dataset(settings, inputs, split)
        size = len(dataset) * sum(array.nbytes for array in dataset.batch([0]).values())
        _datasets[key] = dataset.cached() if decode and size <= CACHE_BYTES else dataset
    return _datasets[key]


def prune(
    folder: Path,
    threads: int,
    model: Path,
    plan: dict[str, Any],
    digest: str = "",
    train: Path | None = None,
    profile: Path | None = None,
) -> Record:
    if profile:
        plan = {**plan, "allocation": {**plan["allocation"], "profile": str(profile)}}
    data = _dataset(train, digest, plan["data"], model, decode=False) if train else None
    result = apply(plan, model, folder / MODEL, data=data)
    return {"params": result.after.params, "flops": result.after.flops}


def score(folder: Path, threads: int, model: Path, split: Path, digest: str, data: dict[str, Any]) -> Record:
    accuracy = evaluate(model, _dataset(split, digest, data, model, decode=True), threads=threads).accuracy
    assert accuracy is not None
    return {"accuracy": accuracy.top1, "macro_f1": accuracy.macro_f1}


def tune(
    folder: Path,
    threads: int,
    model: Path,
    train: Path,
    validation: Path,
    recipe: dict[str, Any],
    teacher: Path | None = None,
) -> Record:
    """The validation split chooses the step: the model has learnt the training split, so there its start looks best."""
    import torch

    from planc.torch.training import finetune

    torch.set_num_threads(threads)
    data = {**recipe["data"], "train": train.name}
    if data.get("validation") is not False and "hold_out" not in data:
        data["validation"] = validation.name
    with _side_by_side(train, validation) as splits:
        trained = finetune({**recipe, "data": data}, model, folder / MODEL, data=splits, teacher=teacher)
    for checkpoint in folder.glob("*.safetensors"):
        checkpoint.unlink()
    return {"history": trained.history}


@contextmanager
def _side_by_side(train: Path, validation: Path) -> Iterator[Path]:
    """A folder that holds both splits. On a cluster, each arrives in a folder of its own."""
    if train.parent == validation.parent:
        yield train.parent
        return
    with TemporaryDirectory() as folder:
        for split in (train, validation):
            Path(folder, split.name).symlink_to(split)
        yield Path(folder)


def time(folder: Path, threads: int, model: Path, unpruned: Path, machine: str) -> Record:
    """`machine` only keeps the times of one machine from being reused on another."""
    _, timing = bench(unpruned, model, seconds=TIMING_SECONDS, threads=threads)
    return {"ms": timing.median_ms, "share": timing.share}
