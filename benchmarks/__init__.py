"""Benchmarks, each run as `python -m benchmarks.NAME` from the repository root."""

import planc  # noqa: F401  Disables telemetry before a benchmark imports onnxruntime.
