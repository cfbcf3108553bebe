"""Putting a model, its data file, its lock and the lock's weights in place as one set."""

import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from planc.base.files import replacing, write_error
from planc.base.notes import note
from planc.base.outputs import LOCK, MODEL, WEIGHTS, claim
from planc.formats.lock import Lock, get_weights_path, lock_path
from planc.graph.model import Graph
from planc.graph.save import write_model


def claim_model(output: Path, *inputs: object) -> None:
    """Before the work, which may take minutes. A lock that is replayed may be written again."""
    claim(output, MODEL, *inputs)
    claim(lock_path(output), LOCK)
    claim(get_weights_path(output), WEIGHTS)


def publish(
    graph: Graph, lock: Lock, output: Path, check: Callable[[Path], None], weights: bytes | None = None
) -> None:
    """Everything is written to a scratch folder, and passes `check` there, before anything old is touched."""
    target = lock_path(output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".planc-", dir=output.parent, ignore_cleanup_errors=True) as folder:
            model, staged_lock = Path(folder) / output.name, Path(folder) / target.name
            data = write_model(graph.written, graph.store, model)
            staged_lock.write_text(lock.text(), encoding="utf-8", newline="\n")
            if weights:
                get_weights_path(model).write_bytes(weights)
            check(model)
            with _undisturbed(output.parent):
                # A kill between these steps leaves a whole model without a lock, never with the lock of another.
                if data:
                    data.replace(output.parent / data.name)
                if target.exists() and target.read_bytes() != staged_lock.read_bytes():
                    target.unlink()
                model.replace(output)
                if weights:
                    get_weights_path(model).replace(get_weights_path(output))
                else:
                    get_weights_path(output).unlink(missing_ok=True)
                staged_lock.replace(target)
                _remove_old_data(output, data)
    except OSError as error:
        raise write_error(output, error) from error


def publish_without_lock(content: bytes, output: Path) -> None:
    """For a model that no plan made. A lock of its name would pass for its own, so that goes."""
    with replacing(output) as scratch:
        scratch.write_bytes(content)
        if (stale := lock_path(output)).is_file() and LOCK.describes(stale):
            stale.unlink()
            note(f"Removed {stale}: it was the lock of the earlier {output.name}.")
    try:
        _remove_old_data(output, None)
    except OSError as error:
        raise write_error(output, error) from error


def _remove_old_data(output: Path, current: Path | None) -> None:
    ours = re.compile(rf"{re.escape(output.name)}\.[0-9a-f]{{12}}\.data")
    for path in output.parent.iterdir():
        if ours.fullmatch(path.name) and not (current and path.name == current.name):
            path.unlink()


@contextmanager
def _undisturbed(folder: Path) -> Iterator[None]:
    """Hold off Ctrl-C, and other runs that write to this folder."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
