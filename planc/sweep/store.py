"""Finished jobs on disk. A job's folder appears whole or not at all, so a sweep may be killed at any moment."""

import json
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from planc.base.errors import InputError
from planc.base.files import write_error, write_text
from planc.formats.documents import read_json
from planc.sweep.jobs import STORE_VERSION, Job, Record

RECORD = "result.json"
PARTIAL = ".partial-"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.executed = 0
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._guard = threading.Lock()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep other sweeps out, and clear away what a killed one left."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            claim = (self.folder / ".lock").open("w")
        except OSError as error:
            raise write_error(self.folder, error) from error
        with claim:
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    fix = "Wait for it, or choose another output folder."
                    raise InputError(self.folder.parent, "another sweep is running there", fix) from error
            for leftover in self.folder.glob(f"{PARTIAL}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield

    def home(self, job: Job) -> Path:
        return self.folder / job.key

    def find(self, job: Job) -> Record | None:
        try:
            stored = read_json(self.home(job) / RECORD)
            intact = all((self.home(job) / name).stat().st_size == size for name, size in stored["files"].items())
            return dict(stored["result"]) if intact else None
        except (InputError, OSError, KeyError, TypeError):
            return None

    def result(self, job: Job, run: Callable[[Job, Path], Record]) -> Record:
        """The stored result, or a new one. Of several trials that need the same job, one runs it and the rest wait."""
        with self._guard:
            lock = self._locks[job.key]
        with lock:
            if (found := self.find(job)) is not None:
                return found
            scratch = self.folder / f"{PARTIAL}{job.key}"
            try:
                scratch.mkdir(parents=True)
                result = run(job, scratch)
                files = {file.name: file.stat().st_size for file in scratch.iterdir()}
                stored = {"version": STORE_VERSION, "options": job.options, "files": files, "result": result}
                write_text(scratch / RECORD, json.dumps(stored, indent=1) + "\n")
                shutil.rmtree(self.home(job), ignore_errors=True)
                scratch.rename(self.home(job))
            except OSError as error:
                raise write_error(self.folder, error) from error
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            with self._guard:
                self.executed += 1
            return result
