"""The JSON Schemas of planc's documents, and checking files against them without a model."""

import importlib
from typing import Any, Literal

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.formats.documents import Document, parse_document, read_json
from planc.formats.lock import read_request
from planc.formats.plan import Plan
from planc.runtime.settings import resolve_plan_settings

DocumentKind = Literal["plan", "lock", "profile", "recipe", "sweep"]
DIALECT = "https://json-schema.org/draft/2020-12/schema"
_MODELS: dict[DocumentKind, tuple[str, str]] = {
    "plan": ("planc.formats.plan", "Plan"),
    "lock": ("planc.formats.lock", "Lock"),
    "profile": ("planc.formats.profile", "Profile"),
    "recipe": ("planc.formats.recipe", "Recipe"),
    "sweep": ("planc.formats.sweep", "Sweep"),
}


def schema(kind: DocumentKind = "plan") -> dict[str, Any]:
    return {"$schema": DIALECT, **_model(kind).model_json_schema()}


def validate(path: StrPath) -> DocumentKind | Literal["schema"]:
    """Raise InputError unless the file is a valid document. Return what kind it is."""
    import jsonschema

    kind = _kind_of(path)
    content = read_json(path)
    if kind == "schema":  # It lies among the plans, for editors, and so hooks and globs pass it here.
        try:
            jsonschema.Draft202012Validator.check_schema(content)
        except jsonschema.SchemaError as error:
            raise InputError(f"{path}: {error.json_path}", error.message, "Save `planc schema` again.") from error
        return kind
    document = parse_document(_model(kind), content, path)
    if isinstance(document, Plan):
        resolve_plan_settings(document, None, str(path))
    if fault := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema(kind)).iter_errors(content)):
        raise InputError(f"{path}: {fault.json_path}", fault.message, f"`planc schema {kind}` prints what is allowed.")
    return kind


def _kind_of(path: StrPath) -> DocumentKind | Literal["schema"]:
    content = read_json(path) if str(path).lower().endswith(".json") else None
    if isinstance(content, dict) and content.get("format") != "planc-lock":
        if content.get("$schema") == DIALECT and "properties" in content:
            return "schema"
        if content.get("format") == "planc-profile":
            return "profile"
        if "grid" in content:
            return "sweep"
        # Plans and recipes share some keys, such as "task". A file with a slip is taken for the one that it is nearer.
        plan, recipe = (len(content.keys() & _model(kind).model_fields.keys()) for kind in ("plan", "recipe"))
        if recipe > plan:
            return "recipe"
    return "lock" if read_request(path).lock else "plan"


def _model(kind: DocumentKind) -> type[Document]:
    module, name = _MODELS[kind]
    model: type[Document] = getattr(importlib.import_module(module), name)
    return model
