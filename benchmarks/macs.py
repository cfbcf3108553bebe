"""MACs from the shapes that ONNX Runtime sees in a run: one count for every tool, independent of planc's own."""

import json
import tempfile
from math import prod
from pathlib import Path

import onnxruntime

from planc.runtime.feeds import InputSizes, random_feeds
from planc.runtime.session import Feeds, Session


def measured_macs(model: Path, shapes: InputSizes | None = None) -> int:
    """Of a model with a switch, as a merged decoder has: those of the costlier setting."""
    feeds = random_feeds(Session(model, threads=1, optimize=False).inputs, shapes or {})
    switches = {name: value for name, value in feeds.items() if value.dtype == bool and value.size == 1}
    flipped = feeds | {name: ~value for name, value in switches.items()}
    return max(_run_macs(model, each) for each in ([feeds, flipped] if switches else [feeds]))


def _run_macs(model: Path, feeds: Feeds) -> int:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        # The profile leaves out the shapes of weights that were packed.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model, options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return sum(_node_macs(event["args"]) for event in events if event["name"].endswith("_kernel_time"))


def _node_macs(node: dict) -> int:
    inputs, outputs = (
        [shape for typed in node.get(key, []) for shape in typed.values()]
        for key in ("input_type_shape", "output_type_shape")
    )
    match node["op_name"]:
        case "Conv":
            return prod(outputs[0]) * prod(inputs[1][1:])
        case "ConvTranspose":
            return prod(inputs[0]) * prod(inputs[1][1:])
        case "MatMul":
            return prod(outputs[0]) * inputs[0][-1]
        case "Gemm":
            return prod(inputs[0]) * outputs[0][1]
        case "LSTM" | "GRU" | "RNN":
            return prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2]))
        case "Attention" if len(inputs[1]) == 2:  # ONNX Runtime's own, which also makes its queries, keys and values.
            return prod(inputs[0]) * inputs[1][1] + 2 * prod(outputs[0]) * inputs[0][1]
        case "Attention":
            keys = inputs[1][-2]
            return (prod(inputs[0]) + prod(outputs[0])) * keys
    return 0
