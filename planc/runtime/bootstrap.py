"""The line of Python that turns an interpreter on a device into a worker.

The interpreter is started with -i and reads the line from standard input. An argument of -c would need quoting for
`ssh` and none for `docker exec`, and planc cannot tell which kind of command it has been given.
"""

import base64
import json
import zlib
from pathlib import Path

INTERPRETER_OPTIONS = ("-B", "-q", "-i")
READY_MARKER = b"planc-worker-ready\n"
"""Output before it, such as a login script's, is discarded."""
MIN_PYTHON_VERSION = (3, 8)
MODULES = (
    "planc.base.errors",
    "planc.runtime.imports",
    "planc.runtime.device.model",
    "planc.runtime.device.onnxruntime_model",
    "planc.runtime.device.openvino_model",
    "planc.runtime.device.rounds",
    "planc.runtime.device.engine",
    "planc.runtime.device.messages",
    "planc.runtime.device.worker",
)
"""Each follows the modules that it imports."""

_PROGRAM = """
import __future__, json, os, sys, types
try:
    if sys.version_info < {min_version!r}:
        raise RuntimeError("Python %d.%d is too old: the worker needs %d.%d" % (sys.version_info[:2] + {min_version!r}))
    sys.path = [entry for entry in sys.path if entry]
    output_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for name in ("planc", "planc.base", "planc.runtime", "planc.runtime.device"):
        sys.modules[name] = types.ModuleType(name)
    for name, source in json.loads({sources!r}):
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, name, "exec", __future__.annotations.compiler_flag), module.__dict__)
    output_stream.write({marker!r})
    output_stream.flush()
    module.Worker(sys.stdin.buffer, output_stream, {heartbeat_seconds!r}).serve()
except BaseException as error:
    sys.stderr.write("%s: %s\\n" % (type(error).__name__, error))
    sys.stderr.flush()
    os._exit(1)
"""


def create_bootstrap_line(heartbeat_seconds: float) -> bytes:
    paths = [(name, Path(__file__).parents[2].joinpath(*name.split(".")).with_suffix(".py")) for name in MODULES]
    program = _PROGRAM.format(
        min_version=MIN_PYTHON_VERSION,
        sources=json.dumps([(name, path.read_text("utf-8")) for name, path in paths]),
        marker=READY_MARKER,
        heartbeat_seconds=heartbeat_seconds,
    )
    encoded = base64.b64encode(zlib.compress(program.encode()))
    return f"import base64, zlib; exec(zlib.decompress(base64.b64decode({encoded!r})))\n".encode()
