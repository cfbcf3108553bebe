"""Exports from TensorFlow and Paddle, for an environment that has them: NAME OUTPUT."""

import sys
import tempfile

import numpy as np

RANDOM = np.random.default_rng(0)


def _random_like(values: np.ndarray, is_scale: bool, is_depthwise: bool, fan_in: int) -> np.ndarray:
    """Weights that keep the signal's size through every layer, and vectors that differ between channels."""
    if values.ndim > 1:
        return RANDOM.normal(0, ((1 if is_depthwise else 1.5) / fan_in) ** 0.5, values.shape).astype(values.dtype)
    drawn = RANDOM.uniform(0.8, 1.3, values.shape) if is_scale else RANDOM.normal(0, 0.1, values.shape)
    return drawn.astype(values.dtype)


def export_keras(name: str, output: str) -> None:
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    family = {"keras_mobilenet_v2": "MobileNetV2", "keras_efficientnet_b0": "EfficientNetB0"}[name]
    model = getattr(keras.applications, family)(weights=None, classifier_activation=None)
    for weight in model.weights:
        values = weight.numpy()
        if values.ndim:
            is_depthwise = values.ndim == 4 and values.shape[-1] == 1
            fan_in = int(np.prod(values.shape[: 2 if is_depthwise else -1]))
            weight.assign(_random_like(values, values.min() == 1, is_depthwise, fan_in))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(RANDOM.normal(size=(2, 224, 224, 3)).astype(np.float32), training=True)  # Sets the running statistics.
    signature = [tf.TensorSpec((None, 224, 224, 3), tf.float32, name="x")]
    tf2onnx.convert.from_function(tf.function(lambda x: model(x, training=False)), signature, output_path=output)


def export_paddle(output: str) -> None:
    import paddle
    import paddle2onnx

    model = paddle.vision.models.mobilenet_v3_small()
    model.eval()
    for weight in model.parameters():
        values = weight.numpy()
        fan_in = values.shape[0] if values.ndim == 2 else int(np.prod(values.shape[1:]))
        weight.set_value(_random_like(values, values.min() == 1, values.shape[1:2] == (1,), fan_in))
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(model, f"{folder}/model", [paddle.static.InputSpec([None, 3, None, None], "float32", "x")])
        paddle2onnx.export(f"{folder}/model.json", f"{folder}/model.pdiparams", output, 11, optimize_tool=None)


if __name__ == "__main__":
    if sys.argv[1].startswith("keras"):
        export_keras(*sys.argv[1:])
    else:
        export_paddle(sys.argv[2])
