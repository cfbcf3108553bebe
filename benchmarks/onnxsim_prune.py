"""onnxsim's pruner as a command, for the peers' own environment: MODEL OUTPUT RATIO [--heads] [--simplify]."""

import sys

import onnx
import onnxsim

if __name__ == "__main__":
    source, output, ratio, *flags = sys.argv[1:]
    model = onnxsim.simplify(source)[0] if "--simplify" in flags else onnx.load(source)
    model = onnxsim.apply_structured_pruning(model, float(ratio))
    onnx.save(onnxsim.apply_attention_head_pruning(model, float(ratio)) if "--heads" in flags else model, output)
