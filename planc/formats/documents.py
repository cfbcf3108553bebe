"""Reading the JSON documents that people write or keep: plans, locks, recipes, sweeps and profiles."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from planc.base.errors import InputError, nearest
from planc.base.files import StrPath, read_error

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32


class Document(BaseModel):
    """Base of every JSON model: unknown keys are errors, and values are not coerced."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def text(self) -> str:
        """As JSON, without the fields that were left at their defaults."""
        return json.dumps(self.model_dump(mode="json", by_alias=True, exclude_unset=True), indent=2)


Model = TypeVar("Model", bound=Document)


def read_document(model: type[Model], path: StrPath) -> Model:
    return parse_document(model, read_json(path), path)


def read_json(path: StrPath) -> Any:
    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, uses in Counter(key for key, _ in pairs).items():
            if uses > 1:
                raise InputError(path, f"the key {key!r} stands twice in one object", "Keep one of them.")
        return dict(pairs)

    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise read_error(path, error) from error
    if len(content) > MAX_BYTES:
        raise InputError(path, f"is larger than the limit of {MAX_BYTES >> 20} MiB", "Pass a JSON file here.")
    try:
        return json.loads(content, object_pairs_hook=unique_keys, parse_float=_number)
    except json.JSONDecodeError as error:
        fix = "JSON takes double quotes and a decimal point, and has no comments or trailing commas."
        raise InputError(f"{path}:{error.lineno}:{error.colno}", f"not valid JSON: {error.msg}", fix) from error
    except RecursionError as error:
        raise _too_deep(path) from error
    except ValueError as error:
        raise InputError(path, f"is not JSON text: {error}", "Pass a JSON file saved as UTF-8.") from error


def _number(text: str) -> float:
    """As in JSON Schema, 96.0 is an integer."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value


def parse_document(model: type[Model], content: Any, place: object) -> Model:
    """Validate decoded JSON, and word the first fault for the person who wrote it."""
    _check_depth(content, place)
    try:
        return model.model_validate_json(json.dumps(content, default=_path_text))
    except TypeError as error:
        raise InputError(place, str(error), "Use values that JSON can hold.") from error
    except ValidationError as error:
        raise _diagnostic(model, content, error.errors(), place) from error


def _path_text(value: object) -> str:
    """Let documents that are built in Python hold `Path` objects."""
    if not isinstance(value, Path):
        raise TypeError(f"a value of type {type(value).__name__} has no JSON form")
    return str(value)


def _check_depth(content: Any, place: object) -> None:
    level = [content]
    for _ in range(MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for children in containers for child in children]
    if level:
        raise _too_deep(place)


def _too_deep(place: object) -> InputError:
    return InputError(place, f"is nested deeper than the limit of {MAX_DEPTH} levels", "Flatten it.")


def _diagnostic(model: type[Document], content: Any, faults: list[ErrorDetails], place: object) -> InputError:
    def distance(fault: ErrorDetails) -> tuple[bool, bool, bool]:
        """A union reports one fault for each member. The member with the right type came closest to what was meant."""
        kind = fault["type"]
        is_container = isinstance(fault["input"], list | dict)
        return kind != "extra_forbidden", kind == "literal_error" and is_container, kind.endswith("_type")

    fault = min(faults, key=distance)
    keys = _keys_in(content, fault["loc"])
    where = f"{place}: {'.'.join(keys)}" if keys else place
    if fault["type"] == "extra_forbidden":
        return InputError(where, "unknown key", nearest(keys[-1], _property_names(model.model_json_schema())))
    if fault["type"] == "missing" and isinstance(fault["loc"][-1], int):
        return InputError(where, "has too few values", "Give a pair, as in [1, 2].")
    if fault["type"] == "missing":
        return InputError(where, f"the key {fault['loc'][-1]!r} is missing", "Add it.")
    if fault["type"] == "value_error":
        cause, _, fix = fault["msg"].removeprefix("Value error, ").partition(". ")
        return InputError(where, cause, fix or "Correct this value.")
    wanted = dict.fromkeys(other["msg"] for other in faults if _keys_in(content, other["loc"]) == keys)
    found = json.dumps(fault["input"], ensure_ascii=False)
    return InputError(where, f"{found[:60]} is not allowed here", "; or: ".join(wanted) + ".")


def _keys_in(content: Any, location: tuple[int | str, ...]) -> list[str]:
    """The steps of a pydantic location that are the user's own keys, without the names of union members."""
    keys = []
    for step in location:
        if step in (content if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else ()):
            content = content[step]
            keys.append(str(step))
    return keys


def _property_names(schema: dict[str, Any]) -> Iterator[str]:
    for definition in (schema, *schema.get("$defs", {}).values()):
        yield from definition.get("properties", {})
