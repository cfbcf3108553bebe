"""What every page shares: one file that holds its data, its scripts and its chart library.

Names reach a page only as JSON, and its scripts show them only as text.
"""

import base64
import hashlib
import html
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from planc.base.text import printable

_SHARED_SCRIPTS = ("vendor/chart.umd.min.js", "widgets.js", "plot.js", "frontier.js")


def html_page(title: str, body: str, scripts: Sequence[str], data: dict[str, Any]) -> str:
    """`body` and `scripts` name files in assets/."""
    script = "\n".join([f"/*\n{_asset('vendor/LICENSE.txt')}*/", *map(_asset, (*_SHARED_SCRIPTS, *scripts))])
    return Template(_asset("page.html").rstrip().replace("$body", _asset(body).rstrip())).substitute(
        title=html.escape(printable(title)),
        style=_asset("page.css"),
        data=json.dumps(_displayable(data), separators=(",", ":")).replace("<", r"\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _displayable(value: Any) -> Any:
    """Control characters spelt out, and numbers that are short and that JSON can hold."""
    if isinstance(value, dict):
        return {printable(key): _displayable(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_displayable(entry) for entry in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return printable(value) if isinstance(value, str) else value


def _asset(name: str) -> str:
    return (files("planc.reporting") / "assets" / name).read_text("utf-8")
