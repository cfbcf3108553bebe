"""Checkpoints and starting weights. Both are plain tensors: nothing is unpickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from planc.base.errors import InputError
from planc.base.files import read_error, replacing
from planc.base.notes import note
from planc.torch.storing import read_model
from planc.training.bridge.operators.table import to_torch

FORMAT = "planc-checkpoint"
FIRST_VERSION, VERSION = "1", "2"
SECTIONS = ("model", "optimizer", "best")
RESTART = "Pass --restart to train from the beginning, or choose another output."

Record = dict[str, float]


@dataclass(frozen=True)
class Checkpoint:
    """Data order, augmentation and dropout follow from the seed and the step, so no generator is stored."""

    version: str
    """That of the rules which the run began under, and ends under."""
    identity: str
    step: int
    history: list[Record]
    losses: list[float]
    """Those since the last record."""
    rate: float | None
    """The peak rate. The first version did not store it."""
    best_step: int
    model: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    best: Mapping[str, Tensor]
    """The weights of `best_step`. Empty while that is the start."""

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in (*self.model.values(), *self.optimizer.values()))

    def write(self, path: Path) -> None:
        tensors = {
            f"{section}/{name}": tensor.detach().cpu().contiguous()
            for section in SECTIONS
            for name, tensor in getattr(self, section).items()
        }
        notes = {
            "format": FORMAT,
            "version": self.version,
            "identity": self.identity,
            "progress": json.dumps([self.step, self.history, self.losses]),
            "choices": json.dumps([self.rate, self.best_step]),
        }
        with replacing(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, notes))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors, notes = _read_safetensors(path, RESTART)
        if notes.get("format") != FORMAT or notes.get("version") not in (FIRST_VERSION, VERSION):
            raise InputError(path, f"is not a planc checkpoint of a version up to {VERSION}", RESTART)
        try:
            step, history, losses = json.loads(notes["progress"])
            rate, best_step = json.loads(notes.get("choices", "[null, 0]"))
            model, optimizer, best = (_section(tensors, section) for section in SECTIONS)
            return cls(
                notes["version"], notes["identity"], step, history, losses, rate, best_step, model, optimizer, best
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(path, "is a damaged checkpoint", RESTART) from error


def _section(tensors: Mapping[str, Tensor], section: str) -> dict[str, Tensor]:
    prefix = f"{section}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _read_safetensors(path: Path, fix: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except OSError as error:
        raise read_error(path, error) from error
    except safetensors.SafetensorError as error:
        raise InputError(path, f"is not a whole safetensors file: {error}", fix) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """Tensors by their PyTorch names, from an export, a checkpoint or a saved state_dict."""
    if path.suffix.lower() == ".onnx":
        return {tensor.name: to_torch(tensor) for tensor in read_model(path).graph.initializer}
    fix = "Pass an .onnx or .safetensors file. Pickled files (.pt, .pth) can run code, and are never loaded."
    tensors, _ = _read_safetensors(path, fix)
    return _section(tensors, "model") or tensors


def transfer(model: nn.Module, path: Path) -> None:
    """Copy every tensor whose name and shape fit. The others, such as a head for other classes, stay as they are."""
    offered = read_weights(path)
    if callable(adapt := getattr(model, "adapt_weights", None)):
        offered = adapt(offered) | offered
    own = model.state_dict()
    fitting = {name: tensor for name, tensor in offered.items() if name in own and own[name].shape == tensor.shape}
    weights = dict(model.named_parameters())
    filters = [name for name, weight in weights.items() if weight.ndim > 1]
    if 2 * len(fitting.keys() & filters) < len(filters):
        cause = f"only {len(fitting.keys() & filters)} of the model's {len(filters)} layers fit it by name and shape"
        raise InputError(path, cause, "Use weights of the same architecture and width, with BatchNorm unfolded.")
    with torch.no_grad():
        model.load_state_dict(fitting, strict=False)
    fresh = list(dict.fromkeys(name.rpartition(".")[0] for name in weights if name not in fitting))
    listed = f"; new: {', '.join(fresh[:8])}{', ...' * (len(fresh) > 8)}" if fresh else ""
    note(f"{path}: took {len(fitting.keys() & weights)} of {len(weights)} weights{listed}")
