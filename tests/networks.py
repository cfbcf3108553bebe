"""Small classifiers, and the skeletons of large ones, built without PyTorch."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """With `holes`, weights are zeros in a sparse file of that name, so that a large model costs no time or space."""

    def __init__(self, holes=None):
        self.nodes, self.tensors, self.holes, self.offset = [], [], holes, 0
        self.random = np.random.default_rng(0)

    def weight(self, name, *shape):
        if self.holes:
            tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
            length = 4 * int(np.prod(shape))
            for key, value in (("location", self.holes), ("offset", self.offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
            self.offset += length
        else:
            spread = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.3
            tensor = numpy_helper.from_array(self.random.normal(0, spread, shape).astype(np.float32), name)
        self.tensors.append(tensor)
        return name

    def op(self, op_type, *inputs, name=None, **attributes):
        output = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name=name or output, **attributes))
        return output

    def conv(self, name, x, inputs, outputs, kernel=3, stride=1, group=1):
        weights = (
            self.weight(f"{name}.weight", outputs, inputs // group, kernel, kernel),
            self.weight(f"{name}.bias", outputs),
        )
        return self.op("Conv", x, *weights, name=name, pads=[kernel // 2] * 4, strides=[stride] * 2, group=group)

    def dense(self, name, x, inputs, outputs):
        weights = self.weight(f"{name}.weight", outputs, inputs), self.weight(f"{name}.bias", outputs)
        return self.op("Gemm", x, *weights, name=name, transB=1)

    def relu(self, x):
        return self.op("Relu", x)

    def pool(self, x):
        return self.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])

    def save(self, path, shape, output, classes):
        ends = [helper.make_tensor_value_info(*end) for end in (("x", 1, shape), (output, 1, [shape[0], classes]))]
        graph = helper.make_graph(self.nodes, "net", ends[:1], ends[1:], self.tensors)
        path.write_bytes(
            helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
        )
        if self.holes:
            with (path.parent / self.holes).open("wb") as file:
                file.truncate(self.offset)
        return path


def vgg16(path):
    net, x, width, index = Builder("vgg16.data"), "x", 3, 0
    for filters, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x, width, index = net.relu(net.conv(f"features.{index}", x, width, filters)), filters, index + 2
        x, index = net.pool(x), index + 1
    x = net.relu(net.dense("classifier.0", net.op("Flatten", x), 25088, 4096))
    x = net.dense("classifier.6", net.relu(net.dense("classifier.3", x, 4096, 4096)), 4096, 10)
    return net.save(path, [1, 3, 224, 224], x, 10)


def resnet50(path):
    net, width = Builder("resnet50.data"), 64
    x = net.pool(net.relu(net.conv("conv1", "x", 3, 64, 7, 2)))
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, inner, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            y = net.relu(net.conv(f"{name}.conv1", x, width, inner, 1))
            y = net.conv(
                f"{name}.conv3", net.relu(net.conv(f"{name}.conv2", y, inner, inner, 3, stride)), inner, 4 * inner, 1
            )
            shortcut = x if block else net.conv(f"{name}.downsample", x, width, 4 * inner, 1, stride)
            x, width = net.relu(net.op("Add", y, shortcut)), 4 * inner
    x = net.dense("fc", net.op("Flatten", net.op("GlobalAveragePool", x)), width, 1000)
    return net.save(path, [1, 3, 224, 224], x, 1000)


def chain(path, batch="N"):
    net = Builder()
    x = net.pool(net.relu(net.conv("b", net.relu(net.conv("a", "x", 3, 8)), 8, 10)))
    x = net.dense("out", net.relu(net.dense("hidden", net.op("Flatten", x), 90, 12)), 12, 3)
    return net.save(path, [batch, 3, 6, 6], x, 3)


def tangle(path, batch="N"):
    """A residual sum, a depthwise layer, a Concat, a computed Reshape and a closing Softmax."""
    net = Builder()
    trunk = net.relu(net.conv("stem", "x", 3, 8))
    inner = net.relu(net.conv("depthwise", net.relu(net.conv("expand", trunk, 8, 10, 1)), 10, 10, group=10))
    trunk = net.op("Add", trunk, net.conv("project", inner, 10, 8, 1))
    joined = net.op("Concat", trunk, net.relu(net.conv("side", "x", 3, 6)), axis=1)
    x = net.op("GlobalAveragePool", net.relu(net.conv("last", joined, 14, 8, 1)))
    target = net.op("Concat", net.op("Shape", "x", end=1), net.op("Constant", value_ints=[-1]), axis=0)
    return net.save(path, [batch, 3, 6, 6], net.op("Softmax", net.dense("out", net.op("Reshape", x, target), 8, 3)), 3)


def kept_widths(result):
    """The number of channels that stay in each layer of the lock, in order."""
    spans = ([span.split("-") for span in ranges.split(",")] for ranges in result.lock.kept.values())
    return [sum(int(span[-1]) - int(span[0]) + 1 for span in layer) for layer in spans]


def samples(count, seed=0):
    return {
        "x": np.random.default_rng(seed).standard_normal((count, 3, 6, 6), np.float32),
        "labels": np.arange(count) % 3,
    }
