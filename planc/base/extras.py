"""Optional dependencies, and the command that installs them.

planc is not on a package index, where its name may belong to another project. So a command always names a path or URL.
"""

import json
import shlex
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from planc.base.errors import InputError


def require_extra(module: str, extra: str, place: object) -> None:
    """Raise InputError at `place` unless the top-level `module`, which `extra` provides, is installed."""
    if find_spec(module) is None:
        fix = f"Install the extra `{extra}`: {format_install_command(extra)}"
        raise InputError(place, f"needs the library `{module}`, which is not installed", fix)


def format_install_command(extra: str) -> str:
    """Return the shell command that adds `extra` to this environment, from the source of the installed planc."""
    has_pip = find_spec("pip") is not None
    installer = [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", sys.executable]
    return shlex.join([*installer, *_get_requirement_arguments(extra)])


def _get_requirement_arguments(extra: str) -> list[str]:
    from urllib.request import url2pathname

    checkout = Path(__file__).parents[2]
    if (checkout / "pyproject.toml").is_file():
        return ["-e", f"{checkout}[{extra}]"]
    # Installers record the path or URL in this file (PEP 610).
    records = (distribution.read_text("direct_url.json") for distribution in distributions(name="planc"))
    origin = json.loads(next(records, None) or "{}")
    url = origin.get("url")
    if url is None:
        return [f"./PATH_TO_PLANC[{extra}]"]
    if vcs := origin.get("vcs_info"):
        return [f"planc[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if url.startswith("file:"):
        return [f"{url2pathname(url.removeprefix('file:'))}[{extra}]"]
    return [f"planc[{extra}] @ {url}"]
