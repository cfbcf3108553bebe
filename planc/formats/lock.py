"""The lock: every decision that a plan led to, so that it can be reviewed and replayed."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.formats.agreement import Agreement
from planc.formats.cuts import Resampling, StoredInt8
from planc.formats.data import DataSpec, Preprocess, Preset
from planc.formats.documents import Document, parse_document, read_json
from planc.formats.plan import Plan, Recovery, TargetName
from planc.formats.search import Search
from planc.formats.tokens import Tokens

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Ranges = Annotated[str, Field(pattern=r"^[0-9]{1,9}(-[0-9]{1,9})?(,[0-9]{1,9}(-[0-9]{1,9})?)*$")]
WEIGHTS_SUFFIX = ".weights.safetensors"
MAX_STAGES = 64
_MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".ort")


class Totals(Document):
    params: int
    macs: int
    flops: int


class Cuts(Document):
    """What the passes up to distillation decided. Each has its own fields."""

    recover: Recovery
    branches: dict[str, Annotated[str, Field(pattern=r"^b[1-9]\d{0,3}$")]]
    dead: list[str] = Field(default=[])
    """The tensors that were constant. They became that constant, and what only fed them went."""
    depth: list[str] = Field(default=[])
    """The blocks that were removed, each by the name of its last layer."""
    narrowed: list[str] = Field(default=[])
    """The query layers of the attention whose heads got a new basis from the samples. `kept` counts in that basis."""
    threshold: float | None = None
    """The |γ| below which a `global` allocation removed channels."""
    shared: list[str] = Field(default=[])
    """The kernels that several layers read, and the inputs with a default. Each has one shape for all its uses."""
    kept: dict[str, Ranges]
    """The output channels that stay, as in "0-3,7". Layers that stay whole, or follow a listed one, are left out."""
    activations: list[str] = Field(default=[])
    """The layers whose smooth activation became a ReLU."""
    ranks: dict[str, Annotated[int, Field(ge=1)]] = Field(default={})
    """The kernels that became a column and a row, each with the number of channels between the two."""
    positions: list[Resampling] = Field(default=[])
    tokens: Tokens | None = None
    distillation_steps: Annotated[int, Field(ge=0)] = 0
    """The gradient steps that followed these cuts."""

    def sections(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in Choices.model_fields if key in self.model_fields_set}


class Choices(Cuts):
    """What all passes decided."""

    stages: Annotated[list[Cuts], Field(max_length=MAX_STAGES)] = Field(default=[])
    """Further cuts. Each applies to the trained model before it, and counts channels as that model has them."""
    int8: StoredInt8 | None = None
    rounding_steps: Annotated[int, Field(ge=0)] = 0
    """The gradient steps through the rounding of the int8 model."""

    @property
    def is_distilled(self) -> bool:
        return bool(self.distillation_steps or self.stages or self.rounding_steps)

    @property
    def fitted(self) -> bool:
        """Whether some weights were computed from the samples."""
        is_refitted = self.recover == "refit" and (self.kept or self.depth)
        return bool(self.narrowed or self.ranks or self.int8 or is_refitted or self.is_distilled)

    @property
    def lossy(self) -> bool:
        """Whether the result may compute something else than the model that came in."""
        cuts = self.branches, self.depth, self.kept, self.activations, self.ranks, self.positions, self.tokens
        return any((*cuts, self.int8, self.is_distilled))

    def cuts(self) -> list[str]:
        """A few words for each means that was used."""
        stages = [self, *self.stages]
        counts = {
            "dead tensors": len(self.dead),
            "blocks removed": sum(len(stage.depth) for stage in stages),
            "groups narrowed": len({name for stage in stages for name in stage.kept}),
            "activations made ReLU": sum(len(stage.activations) for stage in stages),
            "kernels split": sum(len(stage.ranks) for stage in stages),
            "distillation steps": sum(stage.distillation_steps for stage in stages) + self.rounding_steps,
        }
        sections = [*(each for stage in stages for each in (*stage.positions, stage.tokens)), self.int8]
        return [f"{what}: {n}" for what, n in counts.items() if n] + [each.text() for each in sections if each]


class _Record(Document):
    model_config = ConfigDict(protected_namespaces=())

    format: Literal["planc-lock"]
    version: Literal[1]
    planc_version: str | None = None
    """The version that wrote the lock."""
    plan: Plan
    target: TargetName | None = None
    model_sha256: Sha256
    """Of the model file, followed by its external data files."""
    data_sha256: Sha256 | None = None
    """Of the samples, if any were used."""
    output_sha256: Sha256 | None = None
    """Of the result as one file. A replay that gives other bytes measures the drop again."""
    weights_sha256: Sha256 | None = None
    """Of the .weights.safetensors file beside a distilled lock. Without that file, a replay trains again."""
    decisions_sha256: Sha256 | None = None
    """Of the choices and the drop, so that an edit shows without samples."""
    shapes: dict[str, list[Annotated[int, Field(ge=0)]]]
    """The input sizes that the totals are counted at."""
    before: Totals
    after: Totals
    agreement: Agreement | None = None
    """What the result lost against the model that came in. Null where nothing was measured."""
    upper_bound: float | None = None
    """The true drop is below this, with the plan's confidence."""
    search: Search | None = None
    """What `fastest` measured."""


class Lock(Choices, _Record):
    """What `planc apply` decided. Pass it in place of the plan to get the same model again."""

    model_config = ConfigDict(title="planc lock")

    def compute_decisions_sha256(self) -> str:
        fields = {*Choices.model_fields, "agreement", "upper_bound"}
        content = self.model_dump(mode="json", by_alias=True, include=fields, exclude_unset=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @property
    def is_edited(self) -> bool:
        return self.decisions_sha256 not in (None, self.compute_decisions_sha256())

    def text(self) -> str:
        """One line for each layer and for each other field."""
        content = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        lines = [
            f"  {json.dumps(key)}: {json.dumps(value, indent=2 if key in ('plan', 'kept', 'search') else None)}"
            for key, value in content.items()
        ]
        return "{\n" + ",\n".join(line.replace("\n", "\n  ") for line in lines) + "\n}\n"


PlanLike = StrPath | Plan | Lock | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """A plan to decide or a lock to replay, and the file that it came from."""

    plan: Plan
    lock: Lock | None = None
    path: Path | None = None
    is_transfer: bool = False
    """Whether `lock` only lends its choices to another model of the same structure, as under --from-lock."""

    def transfer_choices(self, source: PlanLike) -> "Request":
        if (lock := read_request(source).lock) is None:
            place = source if isinstance(source, str | os.PathLike) else "from_lock"
            raise InputError(
                place, "is a plan, not a lock", "Pass --from-lock the .lock.json that `planc apply` wrote."
            )
        request = replace(self, lock=lock, is_transfer=True)
        if self.plan.target not in (None, request.locked_target):
            cause = f"is {self.plan.target!r}, but the lock was made for {request.locked_target!r}"
            raise InputError(f"{self.place}: target", cause, "Apply the plan without --from-lock.")
        return request

    @property
    def replays_unversioned_lock(self) -> bool:
        """Whether this replays a lock without `planc_version`, which has other splits and limits one score."""
        return self.lock is not None and not (self.lock.planc_version or self.is_transfer)

    @property
    def locked_target(self) -> TargetName | None:
        """Locks without a target were all made for ONNX Runtime on x86."""
        return (self.lock.target or "onnxruntime-x86") if self.lock else None

    @property
    def place(self) -> str:
        return str(self.path or "the plan")

    def beside(self, relative: str) -> Path:
        """A path that the plan states, with either separator."""
        return (self.path.parent if self.path else Path()) / relative.replace("\\", "/")

    def reading(self, preprocess: Preset | Preprocess | None, tokenizer: StrPath | None) -> "Request":
        """With what the command line says about the samples. It goes into the plan, so that the lock records it."""
        stated: dict[str, object] = {}
        if preprocess is not None:
            stated["preprocess"] = preprocess.model_dump() if isinstance(preprocess, Preprocess) else preprocess
        if tokenizer is not None:
            stated["tokenizer"] = Path(os.path.relpath(tokenizer, self.beside("."))).as_posix()
        if not stated:
            return self
        known = self.plan.data.model_dump(exclude_unset=True) if self.plan.data else {}
        data = parse_document(DataSpec, known | stated, "data")
        return replace(self, plan=self.plan.model_copy(update={"data": data}))


def read_request(source: PlanLike) -> Request:
    path = None
    document: Plan | Lock
    if isinstance(source, Plan | Lock):
        document = source
    else:
        if not isinstance(source, Mapping):
            path = Path(source)
            if path.suffix.lower() in _MODEL_SUFFIXES:
                raise InputError(path, "is a model, not a plan", "Check the order of the arguments: PLAN, then MODEL.")
        content = dict(source) if isinstance(source, Mapping) else read_json(source)
        is_lock = isinstance(content, dict) and content.get("format") == "planc-lock"
        place = path or "the plan"
        document = parse_document(Lock, content, place) if is_lock else parse_document(Plan, content, place)
    return Request(document.plan, document, path) if isinstance(document, Lock) else Request(document, None, path)


def get_weights_path(model: Path) -> Path:
    return model.with_name(model.name.removesuffix(".onnx") + WEIGHTS_SUFFIX)


def lock_path(model: Path) -> Path:
    return model.with_name(f"{model.name.removesuffix('.onnx')}.lock.json")
