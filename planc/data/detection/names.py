"""Class names: in a model's metadata, as Ultralytics stores them, and in the lists that labelling tools write."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from planc.base.errors import InputError
from planc.data.detection.labels import read_lines
from planc.graph.model import Graph
from planc.runtime.loaded_model import LoadedModel

KEY = "names"
LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def names_metadata(classes: Sequence[str]) -> dict[str, str]:
    return {KEY: repr(dict(enumerate(classes)))}


def model_classes(model: LoadedModel | Graph) -> tuple[str, ...]:
    """Empty if the model does not say."""
    if isinstance(model, Graph):
        metadata = {entry.key: entry.value for entry in model.proto.metadata_props}
    else:
        metadata = model.native.get_modelmeta().custom_metadata_map
    if KEY not in metadata:
        return ()
    try:
        return in_order(ast.literal_eval(metadata[KEY]), model.place)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(model.place, f"its metadata {KEY!r} is no list of classes", "Remove it.") from error


def listed_classes(path: Path) -> tuple[str, ...]:
    """One name a line."""
    lines = read_lines(path)
    while lines and not lines[-1].strip():
        lines.pop()
    if "" in (names := [line.strip() for line in lines]):
        raise InputError(f"{path}:{names.index('') + 1}", "is empty", "Remove it: a line's number is its class.")
    return in_order(names, path)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        # The base loader keeps names such as "no" and "007" as text.
        content = yaml.load("\n".join(read_lines(path)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(path, f"is not valid YAML: {' '.join(str(error).split())}", "Correct it.") from error
    if not isinstance(content, dict) or KEY not in content:
        raise InputError(path, "holds no list of class names", f"List them in order, under `{KEY}:`.")
    return content


def in_order(names: object, place: object) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_number = {str(key): name for key, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) and name for name in names):
        raise InputError(place, "holds no list of class names", "List them in order, or number them from 0.")
    return tuple(names)
