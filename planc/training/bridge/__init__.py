"""An ONNX graph as a trainable PyTorch module."""
