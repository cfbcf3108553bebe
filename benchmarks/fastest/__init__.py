"""`fastest` beside ONNX Runtime's own int8, at their true loss on samples that neither has seen."""
