"""ONNX models as a weightless skeleton, with weights that stay in their files."""
