"""The process that --runner starts. It executes requests one at a time, and exits when its standard input closes."""

import os
import queue
import shutil
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

from planc.base.errors import InputError
from planc.runtime.device import engine
from planc.runtime.device.messages import encode_message, read_message
from planc.runtime.device.model import RunError, TimeableModel
from planc.runtime.device.rounds import measure_rounds

MIN_BUSY_UTILIZATION = 0.01
"""Of one core. Below it, the worker counts as blocked and sends no heartbeat."""


class Operations:
    """Each public method is a request. `files` maps relative paths to contents, and its first entry is the model."""

    def __init__(self) -> None:
        self.models: dict[int, TimeableModel] = {}
        self.temporary_directory: str | None = None

    def describe_device(self, runtime: str) -> dict[str, Any]:
        return engine.describe_device(runtime)

    def load_model(
        self, model_id: int, runtime: str, files: Mapping[str, bytes], place: str, options: Mapping[str, Any]
    ) -> None:
        if len(files) == 1:
            self.models[model_id] = engine.load_model(runtime, next(iter(files.values())), place, options)
            return
        with self._write_files(files) as path:
            self.models[model_id] = engine.load_model(runtime, path, place, options)

    def run_model(self, model_id: int, feeds: Mapping[str, Any], outputs: Sequence[str] | None) -> list[Any]:
        return self.models[model_id].run(feeds, outputs)

    def measure_rounds(self, model_ids: Sequence[int], **arguments: Any) -> tuple[list[list[float]], bool]:
        return measure_rounds([self.models[model_id] for model_id in model_ids], **arguments)

    def profile_kernels(self, files: Mapping[str, bytes], **arguments: Any) -> dict[str, Any]:
        with self._write_files(files) as path:
            return engine.profile_kernels(path=path, **arguments)

    @contextmanager
    def _write_files(self, files: Mapping[str, bytes]) -> Iterator[Path]:
        self.temporary_directory = tempfile.mkdtemp(prefix="planc-")
        try:
            paths = [Path(self.temporary_directory, name) for name in files]
            for path, content in zip(paths, files.values()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            yield paths[0]
        finally:
            shutil.rmtree(self.temporary_directory, ignore_errors=True)
            self.temporary_directory = None


class Worker:
    def __init__(self, input_stream: IO[bytes], output_stream: IO[bytes], heartbeat_seconds: float) -> None:
        self._input, self._output, self._heartbeat_seconds = input_stream, output_stream, heartbeat_seconds
        self._operations, self._output_lock = Operations(), threading.Lock()
        self._requests: queue.Queue[Any] = queue.Queue()

    def serve(self) -> NoReturn:
        """The main thread only reads, so that a closed connection or a signal ends even a model that hangs."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._exit())
        for function in (self._execute_requests, self._send_heartbeats):
            threading.Thread(target=function, daemon=True).start()
        try:
            while True:
                self._requests.put(read_message(self._read))
        except EOFError:
            pass
        except Exception:
            traceback.print_exc()
        self._exit()

    def _exit(self) -> NoReturn:
        if directory := self._operations.temporary_directory:
            shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)  # A normal exit would write the interactive interpreter's history file.

    def _execute_requests(self) -> None:
        while True:
            self._send(self._execute(self._requests.get()))

    def _execute(self, request: Mapping[str, Any]) -> dict[str, Any]:
        for model_id in request["released_ids"]:
            self._operations.models.pop(model_id, None)
        response = {"id": request["id"]}
        try:
            response["result"] = getattr(self._operations, request["operation"])(**request["arguments"])
        except InputError as error:
            response["run_error" if isinstance(error, RunError) else "input_error"] = error.args
        except Exception as error:
            traceback.print_exc()
            response["exception"] = [isinstance(error, ImportError), f"{type(error).__name__}: {error}"]
        return response

    def _send_heartbeats(self) -> None:
        while True:
            start = time.process_time()
            time.sleep(self._heartbeat_seconds)
            if time.process_time() - start > MIN_BUSY_UTILIZATION * self._heartbeat_seconds:
                self._send(None)

    def _read(self, size: int) -> bytes:
        content = self._input.read(size)
        if len(content) < size:
            raise EOFError
        return content

    def _send(self, message: Any) -> None:
        try:
            with self._output_lock:
                self._output.writelines(encode_message(message))
                self._output.flush()
        except Exception:  # The host would otherwise wait for its timeout.
            traceback.print_exc()
            self._exit()
