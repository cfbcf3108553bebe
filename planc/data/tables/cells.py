"""The value of a table cell, whatever format stored it."""

import re
from decimal import Decimal

NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
BOOLEANS = {"true": 1.0, "false": 0.0}


def parse_number(cell: object, *, decimal_comma: bool = False) -> float | None:
    """Return None unless the cell is a number or a boolean."""
    if not isinstance(cell, str | int | float | Decimal):
        return None
    text = str(cell).strip().replace("−", "-")
    text = text.replace(",", ".") if decimal_comma else text
    return float(text) if NUMBER.fullmatch(text) else BOOLEANS.get(text.lower())


def format_cell(cell: object) -> str:
    """Return the cell as stripped text, which is empty for a missing value."""
    return "" if cell is None or cell != cell else str(cell).strip()
