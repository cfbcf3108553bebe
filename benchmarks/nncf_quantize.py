"""NNCF's post-training quantization as a command, for an environment that has `nncf`. It writes OpenVINO IR."""

import argparse
import sys
from pathlib import Path

import numpy as np


def compute_top1_agreement(compiled_model, samples):
    """NNCF's validation function. Each sample is its feeds and the float model's class."""
    return float(np.mean([compiled_model(feeds)[0].argmax() == label for feeds, label in samples]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path, help="an .npz file with one array for each input")
    parser.add_argument("output", type=Path, help="the .xml file to write")
    parser.add_argument("--detection-head", help="ignore the box decoding under this module, as Ultralytics does")
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--max-drop", type=float, help="use accuracy control, on top-1 agreement with the float model")
    arguments = parser.parse_args()

    sys.modules["openvino_telemetry"] = None  # Both packages then use a stub that sends nothing.
    import nncf
    import openvino

    model, arrays = openvino.convert_model(arguments.model), dict(np.load(arguments.samples))
    batches = [
        dict(zip(arrays, (row[None] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)
    ]
    options = {"subset_size": len(batches), "model_type": nncf.ModelType.TRANSFORMER if arguments.transformer else None}
    if head := arguments.detection_head:
        # Ultralytics ignores every Sigmoid. It converts SiLU to Swish, so that leaves only those of the head.
        options["ignored_scope"] = nncf.Scope(patterns=[f".*{head}/(Add|Sub|Mul|Div|Sigmoid|dfl).*"])
        options["preset"] = nncf.QuantizationPreset.MIXED
    if arguments.max_drop is None:
        quantized = nncf.quantize(model, nncf.Dataset(batches), **options)
    else:
        reference = openvino.compile_model(model, "CPU")
        labelled = nncf.Dataset([(feeds, reference(feeds)[0].argmax()) for feeds in batches], lambda sample: sample[0])
        quantized = nncf.quantize_with_accuracy_control(
            model, labelled, labelled, compute_top1_agreement, max_drop=arguments.max_drop, **options
        )
    openvino.save_model(quantized, arguments.output, compress_to_fp16=False)


if __name__ == "__main__":
    main()
