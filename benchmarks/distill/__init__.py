"""`"recover": "distill"` beside ONNX Runtime's int8, with true losses on samples that planc never saw."""
