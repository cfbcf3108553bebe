"""What `finetune`, `slim` and the `distill` pass share: the ONNX bridge, the losses, the optimizers and the loop.

Every module here imports PyTorch, so the compiler imports them only when a plan asks for distillation.
"""
