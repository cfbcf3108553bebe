"""Seeded random convolutional networks, with random operator attributes, at every opset from 7 on."""

import random
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper

from planc.runtime.session import RunError, Session
from tests.support import build, norm, pictures

MIN_OPSET, MAX_OPSET = 7, 24
MIN_SIDE, MAX_SIDE = 3, 28
MAX_ATTEMPTS = 20


def format_attributes(attributes):
    """Format them as ONNX text, without those that are None."""
    items = [f'{key}="{value}"' if isinstance(value, str) else f"{key}={value}" for key, value in attributes.items()]
    stated = [item for item in items if not item.endswith("=None")]
    return f"<{', '.join(stated)}>" if stated else ""


class NetworkBuilder:
    """Each `add_*_block` method takes a tensor's name and NCHW shape, adds nodes, and returns the name of the last.

    A block need not be valid: it is kept only if ONNX Runtime runs it, with equal results fused and unfused.
    """

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.opset = self.random.choice([*range(MIN_OPSET, MAX_OPSET + 1), *range(MIN_OPSET, 13)])
        self.size = (self.choose(12, 15, 16), self.choose(12, 16, 17))
        self.batch, self.has_dynamic_sides = self.choose("N", "N", 1, 2), self.random.random() < 0.4
        self.lines, self.values = [], {}

    def choose(self, *options):
        return self.random.choice(options)

    def choose_since(self, opset, *options):
        """Return a value for an attribute that exists from `opset` on, or None."""
        return self.choose(None, *options) if self.opset >= opset else None

    def add_node(self, op, *inputs, output_count=1, **attributes):
        names = [f"t{len(self.lines)}_{index}" for index in range(output_count)]
        operands = ", ".join(inputs).replace("$_", f"$w{len(self.lines)}_")
        self.lines.append(f"{', '.join(names)} = {op}{format_attributes(attributes)}({operands})")
        return names[0] if output_count == 1 else names

    def add_node_with_lists(self, op, data, first_opset, lists, **attributes):
        """The integer `lists` are attributes before `first_opset`, and inputs from it on."""
        if self.opset < first_opset:
            return self.add_node(op, data, **lists, **attributes)
        return self.add_node(op, data, *(f"#{values}" for values in lists.values()), **attributes)

    def create_constant(self, values):
        self.values[name := f"constant{len(self.values)}"] = np.float32(values)
        return f"${name}{list(np.shape(values))}"

    def choose_window(self):
        kernel = [self.choose(1, 2, 3, 3), self.choose(1, 2, 3, 3)]
        auto_pad = self.choose(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
        pads = None if auto_pad else [self.random.randrange(size) for size in kernel * 2]
        strides = self.choose(None, None, [2, 2], [1, 2])
        return {"kernel_shape": kernel, "auto_pad": auto_pad, "pads": pads, "strides": strides}

    def add_same_conv(self, data, input_width, width):
        size = self.choose(1, 3)
        return self.add_node("Conv", data, f"$_k[{width},{input_width},{size},{size}]", pads=[size // 2] * 4)

    def add_conv_block(self, data, shape):
        window, group = self.choose_window(), self.choose(1, 1, 1, 2, shape[1])
        width = self.choose(8, 12, 16) if group < 3 else group * self.choose(1, 1, 2)
        operands = [f"$_k{[width, shape[1] // group, *window['kernel_shape']]}", *self.choose([], [f"$_b[{width}]"])]
        return self.add_node("Conv", data, *operands, group=group, dilations=self.choose(None, None, [2, 1]), **window)

    def add_transposed_conv_block(self, data, shape):
        window, group = self.choose_window(), self.choose(1, 1, 2)
        weight = f"$_k{[shape[1], 8 // group, *window['kernel_shape']]}"
        output_padding = self.choose(None, [0, 1]) if window["strides"] else None
        return self.add_node("ConvTranspose", data, weight, group=group, output_padding=output_padding, **window)

    def add_activation_block(self, data, shape):
        kind = self.choose("unary", "unary", "alpha", "clip", "prelu", "swish")
        if kind == "alpha":
            return self.add_node(self.choose("LeakyRelu", "Elu", "HardSigmoid"), data, alpha=self.choose(None, 0.3))
        if kind == "clip":
            low, high = self.choose((0.0, 6.0), (-0.5, 0.5), (0.25, 2.0), (-2.0, -0.1))
            if self.opset < 11:
                return self.add_node("Clip", data, min=low, max=self.choose(None, high))
            return self.add_node("Clip", data, self.choose('""', self.create_constant(low)), self.create_constant(high))
        if kind == "prelu":
            return self.add_node("PRelu", data, self.choose(f"$_s[{shape[1]},1,1]", "$_s[1]"))
        if kind == "swish":
            return self.add_node("Mul", data, self.add_node(self.choose("Sigmoid", "HardSigmoid"), data))
        unary = ["Relu", "Relu", "Sigmoid", "Tanh", "Softplus", "Abs", "HardSwish", "Gelu", "Identity", "Dropout"]
        return self.add_node(self.choose(*unary), data)

    def add_pooling_block(self, data, shape):
        op, attributes = self.choose("MaxPool", "AveragePool", "AveragePool", "LpPool"), self.choose_window()
        first_opset = {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op]
        attributes["dilations"] = self.choose_since(first_opset, [1, 1], [2, 1])
        if attributes["auto_pad"]:  # ONNX Runtime ignores dilations when it computes the padding.
            attributes["dilations"] = None
        attributes["ceil_mode"] = self.choose_since(18 if op == "LpPool" else 10, 0, 1, 1)
        attributes["count_include_pad"] = self.choose(None, 0, 1) if op == "AveragePool" else None
        return self.add_node(op, data, **attributes)

    def add_resize_block(self, data, shape):
        factors = [self.choose(2.0, 2.0, 1.5, 0.5, 0.6), self.choose(2.0, 1.0, 1.3, 0.5)]
        scales, mode = [1.0, 1.0, *factors], self.choose("nearest", "nearest", "linear", "cubic")
        if self.opset < 9:
            return self.add_node("Upsample", data, scales=scales, mode=mode)
        if self.opset < 11:
            return self.add_node(
                "Upsample" if self.opset == 9 else "Resize", data, self.create_constant(scales), mode=mode
            )
        omitted = self.create_constant([]) if self.opset < 13 else '""'
        operands, axes = [self.create_constant(scales)], self.choose_since(18, [2, 3], [3, 2])
        sizes = [int(size * factor) for size, factor in zip(shape[2:], factors, strict=True)]
        if axes:
            operands = self.choose([self.create_constant(factors)], [omitted, f"#{sizes}"])
        elif self.batch != "N":
            operands = self.choose(operands, [omitted, f"#{[*shape[:2], *sizes]}"])
        coordinates = self.choose(None, "asymmetric", "align_corners", "pytorch_half_pixel")
        return self.add_node(
            "Resize",
            *(data, omitted, *operands),
            mode=mode,
            axes=axes,
            coordinate_transformation_mode=coordinates,
            nearest_mode=self.choose(None, "floor", "ceil", "round_prefer_ceil"),
            antialias=self.choose_since(18, 0, 1),
        )

    def add_padding_block(self, data, shape):
        pads = [0, 0, self.choose(0, 1), self.choose(1, 2), 0, 0, self.choose(0, 1, -1), 1]
        mode, value = self.choose(None, None, "reflect", "edge"), self.choose(None, 0.5)
        if self.opset < 11:
            return self.add_node("Pad", data, pads=pads, mode=mode, value=value)
        return self.add_node("Pad", data, f"#{pads}", *([self.create_constant(value)] if value else []), mode=mode)

    def add_normalization_block(self, data, shape):
        width, kind = shape[1], self.choose("batch", "batch", "instance", "affine", "softmax", "lrn")
        if kind == "instance":
            return self.add_node("InstanceNormalization", data, f"$_var[{width}]", f"$_b[{width}]", epsilon=0.1)
        if kind == "affine":
            operands = [data, self.choose(f"$_var[{width},1,1]", "$_var[]", f"$_var[1,{width},1,1]")]
            return self.add_node(self.choose("Add", "Sub", "Mul"), *self.choose(operands, operands[::-1]))
        if kind == "softmax":
            return self.add_node(self.choose("Softmax", "LogSoftmax"), data, axis=self.choose(None, 1, 2, 3))
        if kind == "lrn":
            return self.add_node("LRN", data, size=3, alpha=0.1)
        if self.opset < 9 and not self.has_dynamic_sides and self.choose(True, False):
            return self.add_node("BatchNormalization", data, norm("_n", str(list(shape[1:]))[1:-1]), spatial=0)
        return self.add_node("BatchNormalization", data, norm("_n", width), epsilon=self.choose(None, 0.1))

    def add_branching_block(self, data, shape):
        branch = self.add_same_conv(data, shape[1], shape[1])
        branch = self.choose(lambda name, _: name, self.add_activation_block)(branch, shape)
        op = self.choose("Add", "Add", "Sum", "Mul", "Sub", "Max", "Concat", "Concat")
        return self.add_node(op, data, branch, axis=self.choose(1, 1, -3, 2) if op == "Concat" else None)

    def add_split_block(self, data, shape):
        sizes = {"split": [shape[1] // 2, shape[1] - shape[1] // 2]}
        first, second = self.add_node_with_lists("Split", data, 13, sizes, axis=1, output_count=2)
        return self.add_node("Concat", self.add_same_conv(first, shape[1] // 2, 8), second, axis=1)

    def add_slice_block(self, data, shape):
        return self.add_node_with_lists(
            "Slice", data, 10, {"starts": [1], "ends": [-1], "axes": [self.choose(1, 2, 3)]}
        )

    def add_gate_block(self, data, shape):
        gate = self.add_node("Conv", self.add_global_pool(data), f"$_k[{shape[1]},{shape[1]},1,1]")
        return self.add_node("Mul", data, self.add_node("Sigmoid", gate))

    def add_shuffle_block(self, data, shape):
        if self.has_dynamic_sides or self.choose(True, False):
            op = self.choose("DepthToSpace", "SpaceToDepth")
            return self.add_node(op, data, blocksize=2, mode=self.choose_since(11, "CRD") if op[0] == "D" else None)
        _, width, height, length = shape
        blocks = self.add_node("Reshape", data, f"#{[-1, width // 4, 2, 2, height, length]}")
        interleaved = self.add_node("Transpose", blocks, perm=[0, 1, 4, 2, 5, 3])
        return self.add_node("Reshape", interleaved, f"#{[-1, width // 4, 2 * height, 2 * length]}")

    def add_channels_last_block(self, data, shape):
        hidden = self.add_node("MatMul", self.add_node("Transpose", data, perm=[0, 2, 3, 1]), f"$_m[{shape[1]},16]")
        hidden = self.choose(lambda: hidden, lambda: self.add_node("Add", hidden, "$_b[16]"))()
        return self.add_node("Transpose", self.add_node(self.choose("Relu", "Tanh"), hidden), perm=[0, 3, 1, 2])

    def add_unused_block(self, data, shape):
        self.add_same_conv(data, shape[1], 4)
        return self.add_node("Identity", data)

    def add_global_pool(self, data):
        op = self.choose("GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
        return self.add_node_with_lists(op, data, 18, {"axes": [2, 3]}) if op[0] == "R" else self.add_node(op, data)

    def add_head(self, data, shape):
        """Return the output's name. It is a map, or a vector for each sample."""
        if self.choose(True, False):
            return self.choose(lambda: data, lambda: self.add_same_conv(data, shape[1], 4))()
        features = self.add_node("Flatten", self.add_global_pool(data))
        if self.choose(True, False):
            return self.add_node("Add", self.add_node("MatMul", features, f"$_m[{shape[1]},6]"), "$_b[6]")
        transposed = self.choose(0, 1)
        weight = f"$_m{[6, shape[1]] if transposed else [shape[1], 6]}"
        scales = {"alpha": self.choose(None, 0.5), "beta": self.choose(None, 2.0)}
        return self.add_node(
            "Gemm", features, weight, self.choose("$_b[6]", "$_b[1,6]", "$_b[1]"), transB=transposed, **scales
        )

    def add_non_float_output(self, data):
        if self.choose(True, False):
            return self.add_node("ArgMax", data, axis=1, keepdims=self.choose(0, 1))
        mask = self.add_node("Greater", data, self.create_constant(0.1))
        return self.choose(lambda: mask, lambda: self.add_node("Cast", mask, to=self.choose(2, 7)))()

    def build_model(self, outputs):
        """Return the model with untyped `outputs`."""
        sides = "H,W" if self.has_dynamic_sides else f"{self.size[0]},{self.size[1]}"
        signature = f"(float[{self.batch},3,{sides}] x) => (float y)"
        model = build(signature, "\n".join(self.lines), self.opset, self.seed, **self.values)
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def run_model(self, outputs, optimize=False):
        feeds = pictures(2 if self.batch == "N" else self.batch, self.size)
        return Session(self.build_model(outputs), optimize=optimize, threads=1).run(feeds)

    def try_block(self, add_block, data, shape):
        """Return the name and shape of the block's output, or remove an invalid block and return the input's."""
        line_count = len(self.lines)
        with suppress(RunError):
            name = add_block(data, shape)
            [unfused], [fused] = (self.run_model([name], optimize) for optimize in (False, True))
            has_valid_size = all(MIN_SIDE <= side <= MAX_SIDE for side in unfused.shape[2:]) and unfused.shape[1] <= 48
            if has_valid_size and fused.shape == unfused.shape and np.allclose(fused, unfused, 1e-3, 1e-4):
                return name, unfused.shape
        del self.lines[line_count:]
        return data, shape


def create_random_network(seed):
    """Return a model with the input "x", and its height and width. A second output, if any, is not a float."""
    builder = NetworkBuilder(seed)
    blocks = [getattr(builder, name) for name in vars(NetworkBuilder) if name.endswith("_block") and name[:3] == "add"]
    blocks += [builder.add_activation_block, builder.add_pooling_block, builder.add_resize_block] * 2
    data = builder.add_same_conv("x", 3, 8)
    shape = builder.run_model([data])[0].shape
    for add_block in (None, None, builder.add_conv_block, None, None, builder.add_conv_block):
        for _ in range(MAX_ATTEMPTS):
            previous, (data, shape) = data, builder.try_block(add_block or builder.choose(*blocks), data, shape)
            if data != previous:
                break
    outputs = [builder.add_head(data, shape)]
    if builder.random.random() < 0.2:
        outputs.append(builder.add_non_float_output(outputs[0]))
    model = builder.build_model([])
    for name, array in zip(outputs, builder.run_model(outputs), strict=True):
        sides = [None if builder.has_dynamic_sides else size for size in array.shape[1:]]
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.output.append(helper.make_tensor_value_info(name, element_type, [builder.batch, *sides]))
    if builder.opset < 9:  # Exporters of that time wrote IR version 3, which lists the initializers as inputs.
        model.ir_version = 3
        model.graph.input.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        )
    return model, builder.size
