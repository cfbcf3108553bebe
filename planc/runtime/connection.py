"""The host's end of the connection to a worker."""

import itertools
import logging
import math
import os
import queue
import shlex
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from typing import Any, cast

from planc.base.errors import InputError, RunnerError
from planc.runtime.bootstrap import INTERPRETER_OPTIONS, READY_MARKER, create_bootstrap_line
from planc.runtime.device.messages import encode_message, read_message
from planc.runtime.device.model import RunError

TIMEOUT_VARIABLE = "PLANC_RUNNER_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 60.0
"""How long a worker may neither transfer data nor use its CPU."""
BUSY_TIMEOUT_FACTOR = 30
"""A request may take this many timeouts while the worker is busy."""
HEARTBEATS_PER_TIMEOUT = 6
EXIT_TIMEOUT_SECONDS = 2.0
POLL_SECONDS = 0.1
CHUNK_BYTES = 1 << 16
MAX_PREAMBLE_BYTES = 1 << 20
STDERR_LINE_COUNT = 5
START_FIX = 'Pass a command that starts Python and forwards its arguments and streams, such as "ssh pi python3".'
RETRY_FIX = "Check the device and the connection, then run the command again. A search resumes from its cache."

logger = logging.getLogger(__name__)


class MissingModuleError(RunnerError):
    """The worker cannot import a module. `cause` holds Python's message."""


class _Channel:
    """The worker's process. Threads serve its pipes, so that no caller blocks on one or cuts a message short."""

    def __init__(self, arguments: list[str]) -> None:
        pipe = subprocess.PIPE
        # The terminal sends Ctrl-C to the whole process group, and planc still needs the worker to confirm its result.
        # A new session would also prevent that, but then ssh could not prompt for a password.
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP
        else:
            arguments, flags = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *arguments], 0
        self.process = subprocess.Popen(arguments, 0, stdin=pipe, stdout=pipe, stderr=pipe, creationflags=flags)
        self.last_activity = time.monotonic()
        self.outgoing: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.incoming: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """The ready marker, responses, and finally the exception that ended the stream."""
        self.stderr_lines: deque[str] = deque(maxlen=STDERR_LINE_COUNT)
        self._stderr_thread = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_thread.start()
        threading.Thread(target=self._write_requests, daemon=True).start()
        threading.Thread(target=self._read_responses, daemon=True).start()

    def close(self) -> None:
        self.outgoing.put(None)
        for stop in (self.process.terminate, self.process.kill, self.process.kill):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT_SECONDS)
                break
            stop()
        self._stderr_thread.join(POLL_SECONDS * 5)

    def _write_requests(self) -> None:
        with suppress(OSError), cast(FileIO, self.process.stdin) as stream:  # The reader reports a closed pipe.
            for buffers in iter(self.outgoing.get, None):
                for buffer in buffers:
                    view = memoryview(buffer)
                    while view:
                        view = view[stream.write(view[:CHUNK_BYTES]) :]
                        self.last_activity = time.monotonic()

    def _read_responses(self) -> None:
        with cast(FileIO, self.process.stdout):
            try:
                preamble = bytearray()
                while not preamble.endswith(READY_MARKER):
                    preamble += self._read(1, is_activity=False)
                    if len(preamble) > MAX_PREAMBLE_BYTES:
                        raise ValueError(f"received {MAX_PREAMBLE_BYTES} bytes that are no message")
                self.incoming.put(READY_MARKER)
                while True:
                    if (message := read_message(self._read)) is not None:  # None is a heartbeat.
                        self.incoming.put(message)
            except Exception as error:  # The waiting caller raises it as a RunnerError.
                self.incoming.put(error)

    def _read(self, size: int, *, is_activity: bool = True) -> bytes:
        chunks = []
        while size:
            if not (chunk := cast(FileIO, self.process.stdout).read(min(size, CHUNK_BYTES))):
                raise EOFError
            chunks.append(chunk)
            size -= len(chunk)
            if is_activity:
                self.last_activity = time.monotonic()
        return b"".join(chunks)

    def _read_stderr(self) -> None:
        with cast(FileIO, self.process.stderr) as stream:
            while line := stream.readline(1000):
                if text := line.decode(errors="replace").replace(">>> ", "").strip():
                    logger.debug("worker: %s", text)
                    self.stderr_lines.append(text)


class Connection:
    """Starts a worker with `command`, and calls its operations. Thread-safe. After a failure, every call raises it."""

    def __init__(self, command: str) -> None:
        self.place = f"--runner {command!r}"
        self.released_ids: deque[int] = deque()
        """Models that the worker frees before the next request."""
        self._timeout_seconds = _read_timeout()
        self._request_ids, self._lock = itertools.count(), threading.Lock()
        self._failure: RunnerError | None = None
        self._has_started = False
        self._channel = _Channel([*self._parse_command(command), *INTERPRETER_OPTIONS])
        self._close_channel = weakref.finalize(self, self._channel.close)
        self._channel.outgoing.put([create_bootstrap_line(self._timeout_seconds / HEARTBEATS_PER_TIMEOUT)])
        self._receive(self._timeout_seconds, 0)
        self._has_started = True

    def call(
        self, operation: str, arguments: dict[str, Any], *, expected_seconds: float = 0, blocks: bool = False
    ) -> Any:
        """With `blocks`, the operation may hold the worker's interpreter lock, and so send no heartbeat."""
        with self._lock:
            if self._failure:
                raise self._failure
            request_id = next(self._request_ids)
            released_ids = [self.released_ids.popleft() for _ in range(len(self.released_ids))]
            request = {"id": request_id, "operation": operation, "arguments": arguments, "released_ids": released_ids}
            self._channel.last_activity = time.monotonic()
            self._channel.outgoing.put(encode_message(request))
            timeout_seconds = self._timeout_seconds * (BUSY_TIMEOUT_FACTOR if blocks else 1)
            # Earlier responses belong to calls that Ctrl-C interrupted.
            while (response := self._receive(timeout_seconds, expected_seconds))["id"] != request_id:
                pass
        if "run_error" in response:
            raise RunError(*response["run_error"])
        if "input_error" in response:
            place, cause, fix = response["input_error"]
            raise RunnerError(self.place, f"{place}: {cause}", fix)
        if "exception" in response:
            is_import_error, message = response["exception"]
            if is_import_error:
                raise MissingModuleError(self.place, message, "Install that module on the device.")
            raise RunnerError(self.place, f"the worker failed: {message}", "Run with --verbose for its traceback.")
        return response["result"]

    def close(self) -> None:
        self._failure = self._failure or RunnerError(self.place, "the runner is closed", "Create a new one.")
        self._close_channel()

    def _parse_command(self, command: str) -> list[str]:
        try:
            arguments = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
        except ValueError as error:
            raise RunnerError(self.place, f"cannot be split into arguments: {error}", START_FIX) from error
        if not arguments:
            raise RunnerError(self.place, "is empty", START_FIX)
        executable = shutil.which(os.path.expanduser(arguments[0]))  # noqa: PTH111  Path would drop a leading "./".
        if executable is None:
            raise RunnerError(self.place, f"there is no executable {arguments[0]!r}", START_FIX)
        return [executable, *arguments[1:]]

    def _receive(self, timeout_seconds: float, expected_seconds: float) -> Any:
        busy_seconds = expected_seconds + BUSY_TIMEOUT_FACTOR * self._timeout_seconds
        start = time.monotonic()
        timeout_fix = f"{RETRY_FIX if self._has_started else START_FIX} For a slow device, raise {TIMEOUT_VARIABLE}."
        while True:
            try:
                message = self._channel.incoming.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() - self._channel.last_activity > timeout_seconds:
                    event = "no response" if self._has_started else "did not start a Python worker"
                    raise self._fail(f"{event} within the timeout of {timeout_seconds:g} s", timeout_fix) from None
                if time.monotonic() - start > busy_seconds:
                    raise self._fail(f"a request did not finish within {busy_seconds:g} s", timeout_fix) from None
                continue
            if not isinstance(message, Exception):
                return message
            self._close_channel()
            detail = f"exit status {self._channel.process.returncode}" if isinstance(message, EOFError) else message
            if self._has_started:
                raise self._fail(f"the connection was lost ({detail})", RETRY_FIX)
            if any("No module named 'numpy'" in line for line in self._channel.stderr_lines):
                raise self._fail("its Python has no numpy", "Install numpy and the runtime on the device.")
            raise self._fail(f"did not start a Python worker ({detail})", START_FIX)

    def _fail(self, cause: str, fix: str) -> RunnerError:
        self._close_channel()
        if lines := list(self._channel.stderr_lines):
            cause += f". Its standard error: {' | '.join(lines)}"
        self._failure = RunnerError(self.place, cause, fix)
        return self._failure


def _read_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT_SECONDS)
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise InputError(TIMEOUT_VARIABLE, f"{text!r} is not a positive number", "Give the timeout in seconds.")
