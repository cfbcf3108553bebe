"""The preprocessing that a model states itself: in Hugging Face files beside it, or in Ultralytics metadata."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from planc.base.errors import InputError
from planc.base.files import path_exists
from planc.base.notes import note
from planc.formats.data import DataSpec, Preprocess, Preset, preset
from planc.formats.documents import read_json
from planc.graph.model import Graph
from planc.runtime.loaded_model import InputSpec, LoadedModel

ModelOrInputs = Graph | LoadedModel | Sequence[InputSpec]
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PILLOW_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}
MIN_UNCROPPED_SIZE = 384
"""Image processors with a `crop_pct` do not crop at this size or above."""
UNSUPPORTED_IMAGE_KEYS = ("rescale_offset", "include_top", "do_image_splitting", "do_color_quantize")
STATE_PREPROCESSING = (
    'State it as the model was trained: "data": {"preprocess": "imagenet"} in a plan, or --preprocess.'
    f" Presets: {', '.join(get_args(Preset))}."
)


class ImageSettings(NamedTuple):
    preprocess: Preprocess
    size: tuple[int, int] | None
    """(height, width), for an input with dynamic axes."""


class ModelFiles:
    """A model's inputs, and its metadata and directory unless only the inputs are known."""

    def __init__(self, model: ModelOrInputs) -> None:
        self.graph = model if isinstance(model, Graph) else None
        self.inputs = model.inputs if isinstance(model, Graph | LoadedModel) else model
        self.model = model if isinstance(model, Graph | LoadedModel) else None

    @property
    def metadata(self) -> Mapping[str, str]:
        if isinstance(self.model, LoadedModel):
            return dict(self.model.native.get_modelmeta().custom_metadata_map)
        return {entry.key: entry.value for entry in self.graph.proto.metadata_props} if self.graph else {}

    def find_file(self, name: str) -> Path | None:
        """Search the model's directory, and its parent if that directory is a Hugging Face repository's `onnx`."""
        if self.model is None or not (path := Path(self.model.place)).is_file():
            return None
        directories = [path.parent, *([path.absolute().parents[1]] if path.absolute().parent.name == "onnx" else [])]
        return next(filter(path_exists, (directory / name for directory in directories)), None)

    def find_tokenizer(self, spec: DataSpec, data_path: Path) -> Path:
        if spec.tokenizer:
            return Path(spec.tokenizer)
        if path := self.find_file("tokenizer.json"):
            note(f"Tokenizer: {path}.")
            return path
        fix = 'Put its tokenizer.json beside the model, or name it: "data": {"tokenizer": FILE}, or --tokenizer.'
        raise InputError(data_path, "is not an .npz file, and as text it needs a tokenizer", fix)

    def find_image_settings(self, spec: DataSpec, data_path: Path) -> ImageSettings:
        """What `spec` states comes before what the model does."""
        if spec.preprocess is not None:
            return ImageSettings(preset(spec.preprocess) if isinstance(spec.preprocess, str) else spec.preprocess, None)
        settings, origin = _read_ultralytics_metadata(self.metadata), "the model's Ultralytics metadata"
        for name, convert in ((PREPROCESSOR_CONFIG, _convert_processor_config), ("config.json", _convert_timm_config)):
            if settings is None and (path := self.find_file(name)):
                try:
                    settings, origin = convert(read_json(path)), str(path)
                except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
                    cause = f"has image settings that are missing or unsupported: {' '.join(str(error).split())[:200]}"
                    raise InputError(path, cause, STATE_PREPROCESSING) from error
        if settings is None:
            raise InputError(data_path, "holds images, but their preprocessing is not stated", STATE_PREPROCESSING)
        note(f"Preprocessing from {origin}: {_describe_preprocessing(settings.preprocess)}.")
        return settings


def _read_ultralytics_metadata(metadata: Mapping[str, str]) -> ImageSettings | None:
    if "ultralytics" not in f"{metadata.get('author')} {metadata.get('description')}".lower():
        return None
    size = None
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        height, width = json.loads(metadata["imgsz"])
        size = int(height), int(width)
    if metadata.get("task") == "classify":
        return ImageSettings(Preprocess(resize="crop"), size)
    is_stretched = "rtdetr" in metadata.get("description", "").lower().replace("-", "")
    return ImageSettings(Preprocess(antialias=False) if is_stretched else preset("yolo"), size)


def _convert_processor_config(config: Any) -> ImageSettings:
    """Follow the image processors of `transformers`."""
    if unsupported := [key for key in UNSUPPORTED_IMAGE_KEYS if config.get(key)]:
        raise ValueError(unsupported[0])
    size = resized_size = _parse_size(config["size"])
    fields: dict[str, Any] = {"interpolation": PILLOW_RESAMPLING[config.get("resample", 2)]}
    if config.get("do_center_crop"):
        size = _parse_size(config["crop_size"])
        fields |= {"resize": "crop", "crop_fraction": min(min(size) / min(resized_size), 1)}
    elif config.get("crop_pct") and min(size) < MIN_UNCROPPED_SIZE:
        fields |= {"resize": "crop", "crop_fraction": config["crop_pct"]}
    fields["scale"] = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if config.get("do_normalize", "image_mean" in config):
        mean, std = config["image_mean"], config["image_std"]
        fields |= {"mean": mean if isinstance(mean, list) else [mean], "std": std if isinstance(std, list) else [std]}
    if config.get("do_flip_channel_order", config.get("do_flip_channels")):
        fields["channels"] = "bgr"
    return ImageSettings(Preprocess(**fields), size)


def _parse_size(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size["shortest_edge"] if size.get("shortest_edge") else (size["height"], size["width"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)


def _convert_timm_config(config: Any) -> ImageSettings | None:
    if (settings := config.get("pretrained_cfg")) is None:
        return None
    fields = {key: settings[key] for key in ("interpolation", "mean", "std")}
    if settings.get("crop_mode", "center") != "squash":
        fields |= {"resize": "crop", "crop_fraction": min(settings["crop_pct"], 1)}
    return ImageSettings(Preprocess(**fields), _parse_size(settings["input_size"][1:]))


def _describe_preprocessing(preprocess: Preprocess) -> str:
    resize = f"centre crop of {preprocess.crop_fraction:.3g}" if preprocess.resize == "crop" else preprocess.resize
    mean, std = ([round(value, 4) for value in values] for values in (preprocess.mean, preprocess.std))
    scaling = f"scale {preprocess.scale:.4g}, mean {mean}, std {std}"
    return f"{resize}, {preprocess.interpolation}, {preprocess.channels.upper()}, {scaling}"
