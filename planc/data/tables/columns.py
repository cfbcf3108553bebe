"""Which columns of a table hold the model's input, the group and the label."""

import re
from collections.abc import Iterable, Sequence

from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.label_table import LABEL_HEADER
from planc.data.tables.cells import format_cell, parse_number
from planc.data.tables.records import Record
from planc.formats.data import Columns

GROUP_NAME = re.compile(r"group(s|id)?|qid|queryid")
ID_NAME = re.compile(r"|u?u?id|idx|index|unnamed0|indexlevel0")
MAX_LISTED_NAMES = 30


def list_stated_names(columns: Columns | None) -> list[str]:
    if columns is None:
        return []
    return [
        name
        for name in (*(columns.text_columns or ()), *(columns.features or ()), columns.group, columns.label)
        if name
    ]


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def resolve_columns(stated: Columns | None, head: Sequence[Record], *, is_text: bool) -> Columns:
    """Return `stated` with `text` or `features` filled in. Without it, `group` and `label` are found by name too."""
    path, names = head[0].path, list(dict.fromkeys(name for record in head for name in record.cells))
    listed = f"Its columns are {format_names(names)}."
    for name in list_stated_names(stated):
        if name not in names:
            raise InputError(path, f"has no column {name!r}. {listed}", 'Correct "data": {"columns": ...} in the plan.')
    columns = stated or Columns(
        group=_find_column(GROUP_NAME, "group", names, path), label=_find_column(LABEL_HEADER, "label", names, path)
    )
    if columns.features if is_text else columns.text_columns:
        cause = "takes token ids, not numeric features" if is_text else "takes no token ids"
        key, other_key = ("features", "text") if is_text else ("text", "features")
        raise InputError(f"data.columns.{key}", f"is stated, but the model {cause}", f'State "{other_key}" instead.')
    if not (columns.text_columns or columns.features):
        candidates = [
            name
            for name in names
            if name not in (columns.group, columns.label) and not ID_NAME.fullmatch(normalize_name(name))
            if _is_numeric(name, head) != is_text
        ]
        if is_text and len(candidates) != 1:
            example = ", ".join(f'"{name}"' for name in candidates[:2]) or "NAME"
            fix = f'Name one, or a pair in the model\'s order: "data": {{"columns": {{"text": [{example}]}}}}.'
            raise InputError(path, f"it is ambiguous which columns hold the text. {listed}", fix)
        if not candidates:
            raise InputError(path, f"has no numeric columns for the model's input. {listed}", "Encode them as numbers.")
        columns = columns.model_copy(update={"text_columns" if is_text else "features": candidates})
    if columns != stated:
        roles = columns.model_dump(exclude_none=True)
        parts = (
            f"{role} {format_names([value] if isinstance(value, str) else value)}" for role, value in roles.items()
        )
        note(f"Columns of {path}: {'; '.join(parts)}.")
    return columns


def format_names(names: Sequence[str]) -> str:
    omitted = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(repr(name[:60]) for name in names[:MAX_LISTED_NAMES]) + omitted


def _find_column(pattern: re.Pattern[str], role: str, names: Iterable[str], path: object) -> str | None:
    matches = [name for name in names if pattern.fullmatch(normalize_name(name))]
    matches = [name for name in matches if normalize_name(name) == role] or matches
    if len(matches) > 1:
        fix = f'Name one: "data": {{"columns": {{"{role}": "{matches[0]}"}}}}.'
        raise InputError(path, f"it is ambiguous which column holds the {role}: {format_names(matches)}", fix)
    return next(iter(matches), None)


def _is_numeric(name: str, head: Sequence[Record]) -> bool:
    """A majority decides, so that one bad cell is reported and does not change the column's type."""
    cells = [cell for record in head if format_cell(cell := record.cells.get(name))]
    numeric_count = sum(not isinstance(cell, str) or parse_number(cell.replace(",", "")) is not None for cell in cells)
    return 2 * numeric_count > len(cells)
