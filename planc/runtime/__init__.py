"""ONNX Runtime: the one place that opens sessions, and inputs to run them on."""
