"""The recipe: how `planc train` and `planc finetune` train. Importing it needs no PyTorch."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.formats.agreement import Task
from planc.formats.data import Columns, Positive, Preprocess, Preset, SampleRate
from planc.formats.documents import Document, parse_document, read_document

PAPER_STEPS = 38_000
"""400 epochs of 1,497 images in batches of 16: the run for which a = b = 1e-4 was chosen."""


def _ordered(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] > span[1]:
        raise ValueError("the range is reversed. Write the lower end first.")
    return span


Count = Annotated[int, Field(ge=1, le=10**9)]
Side = Annotated[int, Field(ge=1, le=4096)]
Name = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Gain = Annotated[float, Field(ge=0.1, le=10)]
Span = Annotated[tuple[Gain, Gain], AfterValidator(_ordered)]


class Yolov7(Document):
    name: Literal["yolov7"]
    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    """Multiplies every layer's channels."""
    multi_branch: bool = False
    """Four gated branches in place of each downsampling module."""
    gates: Literal["softmax", "sigmoid"] = "softmax"


class Vgg16(Document):
    name: Literal["vgg16"]
    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    batch_norm: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5


class Data(Document):
    path: Name | None = None
    """The data set, relative to the recipe. `--data` replaces it."""
    train: Name | None = None
    """The split to train on. Default: "train" if there is one, else all of `path`."""
    validation: Name | Literal[False] | None = None
    """The split to score. Default: "val", "valid" or "validation" if there is one. False scores nothing, and the
    last step is written."""
    hold_out: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Score this share of the training samples, and do not train on it, in place of any validation split.
    `finetune` holds out a fifth, and at most 1,000 samples, where there is no such split."""
    size: Side | tuple[Side, Side] | None = None
    """Image size, or [height, width]. `finetune` takes it from the model unless that is dynamic."""
    samples: Count | None = None
    """Train on at most this many."""
    preprocess: Preset | Preprocess | None = None
    """For images. `--preprocess` replaces it. Images with boxes are always letterboxed RGB in 0..1."""
    tokenizer: Name | None = None
    """A tokenizer.json, relative to the recipe. The data is then text, one sample a line."""
    columns: Columns | None = None
    """For tables, as in a plan."""
    sample_rate: SampleRate | None = None
    """For audio, as in a plan."""
    classes: Annotated[list[Name], Field(min_length=1)] | None = None
    """For detection: the names in order. Default: those in the model, else those of the data set."""
    unlabelled: Literal["error", "background"] = "error"
    """For detection: what an image without a label file is."""

    @property
    def image_size(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size


class Augment(Document):
    flip: Share = 0.0
    """The chance of a left-right flip."""
    flip_vertical: Share = 0.0
    shift: Annotated[int, Field(ge=0, le=4096)] = 0
    """Without boxes: move the image by up to this many pixels."""
    mosaic: Share = 0.0
    """For detection, as are the keys below: the chance of joining four images into one."""
    scale: Span = (1.0, 1.0)
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The largest turn, as a share of the colour wheel."""
    saturation: Span = (1.0, 1.0)
    brightness: Span = (1.0, 1.0)


class Optimizer(Document):
    name: Literal["sgd", "adamw", "muon"] = "adamw"
    """SGD uses Nesterov momentum. Muon moves filters by orthogonalized momentum, and vectors as AdamW does."""
    learning_rate: Positive | None = None
    """The peak. Default: `finetune` tries rates on the model; `train` takes 0.01 for SGD, else 0.001."""
    vector_gain: Positive | None = None
    """Multiplies the rate of scales, biases and gates. Default: 1, or with `sparsity` what lets a scale reach 0."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegative = 0.0
    """On filters and matrices only."""
    warmup: Share = 0.05
    """The share of the run over which the rate rises from zero."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate then falls to zero."""


class ByProfile(Document):
    profile: Name
    """A file from `planc profile` for a model of the same layers and input size, relative to the recipe."""


class SparsitySpec(Document):
    """Loss = L + a * (penalty on the gates) + b * (sum of the BatchNorm scales' sizes, each times its price)."""

    a: NonNegative = 1e-4
    b: NonNegative = 1e-4
    reference_steps: Count | None = PAPER_STEPS
    """`a` and `b` hold for a run of this many steps, and grow as the run shortens. Null takes them as they are."""
    exclude: list[Name] | None = None
    """Globs of modules to leave out. Default: YOLOv7's head with its RepConvs, if the price is "equal"."""
    price: Literal["equal", "flops"] | ByProfile = "equal"
    """What a channel costs: the same everywhere, its FLOPs, or its time on a device. The mean price is 1."""


class Distillation(Document):
    """Needs `--teacher`."""

    weight: Share = 1.0
    """The teacher's share of the loss. Below 1 the rest comes from labels."""
    temperature: Positive = 2.0
    """Softens scores over classes."""


class DetectionLoss(Document):
    box: NonNegative = 0.05
    objectness: NonNegative = 0.7
    classes: NonNegative = 0.3
    assignment: Literal["simota", "anchors"] = "simota"
    """Which rows learn an object: the best of those with a fitting anchor, or all of them."""


class Recipe(Document):
    schema_: Annotated[str | None, Field(alias="$schema")] = None
    version: Literal[1]
    description: str = ""
    task: Task | None = None
    """What the outputs mean. Labels train "classification" and "detection". With a teacher it may be left out."""
    model: Annotated[Yolov7 | Vgg16, Field(discriminator="name")] | None = None
    """What `train` builds. `finetune` takes an ONNX file instead."""
    weights: Name | None = None
    """For `train`: an .onnx or .safetensors file to start from, relative to the recipe. `--weights` replaces it."""
    data: Data = Data()
    augment: Augment = Augment()
    epochs: Count | None = None
    steps: Count | None = None
    """The length of the run, in place of `epochs`."""
    batch_size: Count = 16
    """Over all processes together."""
    optimizer: Optimizer = Optimizer()
    label_smoothing: Share = 0.0
    """For classification."""
    detection_loss: DetectionLoss = DetectionLoss()
    sparsity: SparsitySpec | None = None
    distillation: Distillation = Distillation()
    precision: Literal["float32", "bfloat16"] = "float32"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    checkpoint_every: Count | None = None
    """In steps. Default: each epoch."""
    validate_every: Count | None = None
    """In steps. Default: each epoch."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError('the length of the run is unclear. Give either "epochs" or "steps".')
        if self.model and self.task != ("detection" if isinstance(self.model, Yolov7) else "classification"):
            raise ValueError(
                f"{self.model.name} is no model for {self.task or 'no task'}. Change the task or the model."
            )
        if self.data.hold_out and self.data.validation is not None:
            raise ValueError('"hold_out" takes the place of "validation". Remove one of the two.')
        foreign = _NOT_FOR_BOXES if self.task == "detection" else (*NEEDS_BOXES, "detection_loss")
        for key in self.changed(foreign):
            raise ValueError(f"{key} has no effect on {self.task or 'samples without boxes'}. Remove it.")
        return self

    def stated(self) -> dict[str, Any]:
        """As its author wrote it."""
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of some dotted keys that differ from their defaults."""
        stated = self.model_dump(exclude_defaults=True)
        paths = ((key, *key.rpartition(".")) for key in keys)
        return [key for key, section, _, name in paths if name in (stated.get(section, {}) if section else stated)]


_NOT_FOR_BOXES = ("data.tokenizer", "augment.shift", "label_smoothing")
NEEDS_BOXES = (
    *("data.classes", "data.unlabelled"),
    *("augment.mosaic", "augment.scale", "augment.hue", "augment.saturation", "augment.brightness"),
)

RecipeSource = Recipe | Mapping[str, Any] | StrPath


def load_recipe(source: RecipeSource) -> Recipe:
    """A recipe from a file, whose paths are relative to that file, or from a dictionary."""
    if isinstance(source, Recipe):
        return source
    if isinstance(source, Mapping):
        return parse_document(Recipe, dict(source), "recipe")
    recipe, folder = read_document(Recipe, source), Path(source).parent
    content = recipe.stated()
    data, price = content.get("data"), (content.get("sparsity") or {}).get("price")
    for owner, key in ((content, "weights"), (data, "path"), (data, "tokenizer"), (price, "profile")):
        if isinstance(owner, dict) and owner.get(key):
            owner[key] = str(folder / owner[key])
    return parse_document(Recipe, content, source)


def with_data(source: RecipeSource, **replaced: object) -> Recipe:
    """A recipe with the keys of its `data` that a command replaces. None replaces nothing."""
    content = load_recipe(source).stated()
    given = {key: each.model_dump() if isinstance(each, Document) else each for key, each in replaced.items() if each}
    recipe = parse_document(Recipe, content | {"data": content.get("data", {}) | given}, "recipe")
    if not recipe.data.path:
        raise InputError("recipe", "names no data", 'Pass --data, or add "path" to its "data".')
    return recipe
