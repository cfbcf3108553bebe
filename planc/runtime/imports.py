"""Importing the runtimes with their telemetry and their log output disabled. Both are slow to import.

This module is also sent to devices: see `planc.runtime.device`.
"""

import os
import sys
from functools import lru_cache
from typing import Any

ONNXRUNTIME_FATAL_SEVERITY = 4


@lru_cache(maxsize=1)
def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        onnxruntime.disable_telemetry_events()  # The caller may have imported it before the variable was set.
    # The default logger also serves sessions that ONNX Runtime's own tools create. Errors still arrive as exceptions.
    onnxruntime.set_default_logger_severity(ONNXRUNTIME_FATAL_SEVERITY)
    return onnxruntime


@lru_cache(maxsize=1)
def import_openvino() -> Any:
    """`import openvino` reports a usage event, unless `openvino_telemetry` fails to import: then it uses a stub."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    try:
        import openvino
    finally:
        if modules["openvino_telemetry"] is None:
            del modules["openvino_telemetry"]
    return openvino
