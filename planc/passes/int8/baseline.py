"""The baseline: ONNX Runtime's own quantizer, configured as its guide recommends."""

import io
import logging
import tempfile
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx

from planc.base.progress import progress
from planc.data.dataset import Dataset
from planc.formats.cuts import BaselineMethod
from planc.graph.layers import find_all_layers
from planc.graph.load import load
from planc.graph.model import Graph
from planc.graph.names import unique
from planc.graph.operators import Trait, has
from planc.graph.save import to_proto
from planc.graph.steering import runnable_feeds
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.passes.int8.layers import find_post_processing
from planc.runtime.imports import import_onnxruntime
from planc.runtime.session import Feeds, fixed_batch
from planc.targets.quantization import QuantizationSpec

SAMPLE_COUNT = 32
BATCHES_IN_MEMORY = 2
"""The histogram methods hold every activation of this many runs."""
MAX_PARAMETERS = 100_000_000
"""The quantizer holds about eight copies of the weights."""
_CALIBRATORS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}


class _CalibrationReader:
    """The quantizer's CalibrationDataReader protocol."""

    def __init__(self, batches: Sequence[Feeds]) -> None:
        self._batches, self._pending = batches, iter(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._pending = iter(progress(self._batches[start_index:end_index], "calibrating the baseline"))

    def get_next(self) -> Feeds | None:
        return next(self._pending, None)


def list_baseline_methods(model: Traced) -> list[BaselineMethod]:
    """The guide recommends static quantization for convolutional networks, and dynamic for the others."""
    account = count(model)
    convolution_macs = sum(row.macs for row in account.rows if has(row.node.op, Trait.CONVOLVES))
    return ["minmax", "percentile", "entropy"] if 2 * convolution_macs > account.totals.macs else ["dynamic"]


def quantize_with_onnxruntime(
    model: Traced, method: BaselineMethod, spec: QuantizationSpec, dataset: Dataset | None, floats: Collection[str] = ()
) -> Graph:
    """Without a `dataset`, the result has its final structure, but arbitrary ranges."""
    import_onnxruntime()
    from onnxruntime import quantization

    proto = to_proto(model.graph.written, model.graph.store)
    for node, name in zip(
        proto.graph.node, unique(node.name or node.output[0] for node in proto.graph.node), strict=True
    ):
        node.name = name
    excluded = {node.output for node in find_post_processing(model)}
    excluded.update(model.known)  # Arithmetic on shapes, such as the scales of a Resize.
    excluded.update(layer.node.output for layer in find_all_layers(model) if layer.name in floats)
    options: dict[str, Any] = {
        "nodes_to_exclude": [node.name for node in proto.graph.node if node.output[0] in excluded],
        "per_channel": not any(has(node.op, Trait.RECURS) for node in model.graph.nodes),  # It slows an LSTM down.
        "reduce_range": spec.weight_limit < 127,
    }
    # The quantizer warns through the root logger, which installs a handler if it has none.
    disabled_level, null_handler = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(null_handler)
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory(prefix="planc-", ignore_cleanup_errors=True) as directory:
            source, output = Path(directory) / "float.onnx", Path(directory) / "int8.onnx"
            onnx.save(proto, source)
            if method == "dynamic":
                # It cannot infer types after the runtime's own operators.
                options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(source, output, **options)
            else:
                options["activation_type"] = quantization.QuantType[
                    "QInt8" if spec.activation_type == "int8" else "QUInt8"
                ]
                options["calibrate_method"] = quantization.CalibrationMethod[_CALIBRATORS[method]]
                options["extra_options"] = {"CalibStridedMinMax": BATCHES_IN_MEMORY}
                with redirect_stdout(io.StringIO()):  # The histogram methods print their progress.
                    quantization.quantize_static(
                        source, output, _CalibrationReader(_get_batches(model, dataset)), **options
                    )
            quantized = onnx.load(output)
    finally:
        logging.disable(disabled_level)
        logging.root.removeHandler(null_handler)
    for value, original in zip(quantized.graph.output, proto.graph.output, strict=True):
        value.CopyFrom(original)  # The quantizer restates their shapes.
    return load(quantized).graph


def _get_batches(model: Traced, dataset: Dataset | None) -> list[Feeds]:
    """The quantizer requires a multiple of BATCHES_IN_MEMORY."""
    if not dataset:
        return [runnable_feeds(model)] * BATCHES_IN_MEMORY
    size = fixed_batch(model.graph.inputs) or 1
    batch_count = -(-min(SAMPLE_COUNT, len(dataset)) // (size * BATCHES_IN_MEMORY)) * BATCHES_IN_MEMORY
    return [dataset.batch([(batch * size + row) % len(dataset) for row in range(size)]) for batch in range(batch_count)]
