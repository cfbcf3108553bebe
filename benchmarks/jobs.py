"""Steps that may crash or hang, run apart and remembered, so that a benchmark resumes where it stopped."""

import json
import multiprocessing
import os
import resource
import signal
import traceback
from collections.abc import Callable
from pathlib import Path

from planc.base.files import write_text


def stored(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def store(path: Path, result: dict) -> dict:
    write_text(path, json.dumps(result, indent=1) + "\n")
    return result


def run_once(path: Path, job: Callable[[], dict], cpu_seconds: int, *, redo: bool = False, retry: bool = True) -> dict:
    """The result kept at `path`, or else that of `job` in a forked process.

    A failure is `{"error": text}`. With `retry`, one from an earlier run is tried again.
    """
    if redo or (retry and "error" in stored(path)):
        path.unlink(missing_ok=True)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        process = multiprocessing.get_context("fork").Process(target=_work, args=(path, job, cpu_seconds))
        process.start()
        process.join()
        if not path.exists():
            late = process.exitcode == -signal.SIGXCPU
            store(path, {"error": f"over {cpu_seconds} s" if late else f"crashed with status {process.exitcode}"})
        print(path.stem, str(stored(path))[:300], flush=True)
    return stored(path)


def _work(path: Path, job: Callable[[], dict], cpu_seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 5))
    with path.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            result = job()
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    store(path, result | {"cpu_seconds": round(sum(os.times()[:4]), 1)})


def markdown(header: list[str], rows: list[list[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
