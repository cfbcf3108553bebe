"""Loading and calling the user's Python functions: those that --metric and --decode name."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import RLock
from typing import Any

from planc.base.errors import InputError, nearest

_LOCK = RLock()
"""The redirection of stdout is global, and the user's code need not be thread-safe."""


def load_function(value: str | Callable[..., Any], option_name: str) -> Callable[..., Any]:
    """Return the function that "FILE.py:FUNCTION" names, or `value` if it is callable."""
    if callable(value):
        return value
    file, _, name = str(value).rpartition(":")
    usage = f"Write {option_name} FILE.py:FUNCTION."
    if not file or not name.isidentifier():
        raise InputError(option_name, f"{value!r} names no function", usage)
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"planc_{option_name.lstrip('-')}_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(path, "is not a Python file that exists", usage)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, the modules beside it can be imported.
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)
    with guard_user_code(path, "cannot be imported", "Correct the file."):
        spec.loader.exec_module(module)
    functions: dict[str, Callable[..., Any]] = {key: item for key, item in vars(module).items() if callable(item)}
    if name not in functions:
        raise InputError(path, f"has no function {name!r}", nearest(name, functions))
    return functions[name]


def get_function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@contextlib.contextmanager
def guard_user_code(place: object, cause: str, fix: str) -> Iterator[None]:
    """Send the block's stdout to stderr, since stdout may be JSON, and raise its exceptions as `InputError`."""
    try:
        with _LOCK, contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((str(Path(__file__).parents[1]), "<frozen"))
        ]
        location = f" at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
        message = " ".join(str(error).split())[:600]
        raise InputError(place, f"{cause}{location}: {type(error).__name__}: {message}", fix) from error
