"""The `data` field of a plan."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from planc.formats.documents import Document

Positive = Annotated[float, Field(gt=0)]
ColumnName = Annotated[str, Field(min_length=1)]
MAX_SAMPLE_RATE = 384_000
SampleRate = Annotated[int, Field(ge=1, le=MAX_SAMPLE_RATE)]
Preset = Literal["imagenet", "inception", "clip", "cifar10", "yolo", "unit", "raw"]


class Preprocess(Document):
    """How an image becomes a model input: (pixel × scale − mean) / std. Size and layout follow from the model."""

    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    """Stretch to the input size, crop the centre, or fit and pad. An image that has the size is left as it is."""
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] = 1.0
    """For "crop": the share of the shorter side that is kept. Resize 256 and crop 224 is 0.875."""
    pad: Annotated[int, Field(ge=0, le=255)] = 114
    """For "letterbox": the grey level of the border."""
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    antialias: bool = True
    """Average over all the pixels that shrink into one, as Pillow does. OpenCV does not."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The order that the model takes, and that `mean` and `std` are given in."""
    scale: Positive = 1 / 255
    """Multiplies pixels of 0 to 255."""
    mean: Annotated[list[float], Field(min_length=1, max_length=3)] = Field(default=[0.0])
    """One value, or one for each channel."""
    std: Annotated[list[Positive], Field(min_length=1, max_length=3)] = Field(default=[1.0])
    """One value, or one for each channel."""


class Columns(Document):
    """The columns of a CSV, TSV, JSON Lines or Parquet table. Without a header, they are "1", "2" and so on."""

    model_config = ConfigDict(serialize_by_alias=True)

    text_columns: Annotated[list[ColumnName], Field(min_length=1, max_length=2)] | None = Field(
        default=None, alias="text"
    )
    """One column of text, or a pair in the order that the model takes."""
    features: Annotated[list[ColumnName], Field(min_length=1)] | None = None
    """For a tabular model, in its order. Default: the numeric columns that have no other role."""
    group: ColumnName | None = None
    """Equal for related rows, such as those of one query or patient. They stay in one split."""
    label: ColumnName | None = None
    """A class index or name, or for ranking a relevance grade."""


class DataSpec(Document):
    """Samples of what the model sees in use. Labels are needed only to score accuracy."""

    path: Annotated[str, Field(min_length=1)] | None = None
    """A file or directory of arrays, images, video, audio, tables or text. `--data` replaces it."""
    samples: Annotated[int, Field(ge=1)] | None = None
    """Use at most this many, spread over the classes."""
    preprocess: Preset | Preprocess | None = None
    """For images and video. Default: what the model's Hugging Face files or Ultralytics metadata state."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """For text. Default: the tokenizer.json beside the model."""
    columns: Columns | None = None
    """For tables. Default: found by name and type, where that is unambiguous."""
    sample_rate: SampleRate | None = None
    """For audio: the rate in Hz of the waveform that the model takes. Default: its preprocessor_config.json."""


def preset(name: Preset) -> Preprocess:
    match name:
        case "imagenet":
            return Preprocess(resize="crop", crop_fraction=0.875, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        case "inception":
            return Preprocess(mean=[0.5], std=[0.5])
        case "clip":
            mean, std = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
            return Preprocess(resize="crop", interpolation="bicubic", mean=mean, std=std)
        case "cifar10":
            return Preprocess(mean=[0.4914, 0.4822, 0.4465], std=[0.2470, 0.2435, 0.2616])
        case "yolo":
            return Preprocess(resize="letterbox", antialias=False)
        case "unit":
            return Preprocess()
        case "raw":
            return Preprocess(scale=1.0)
