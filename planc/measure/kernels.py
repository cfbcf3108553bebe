"""Each layer's time, from the runtime's profiler.

The runtime fuses nodes and changes layouts before it runs, and names the new kernels after the nodes or tensors that
they replace. So every node and tensor first gets a tag, which is then found again in the optimized graph.
"""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import onnx

from planc.base.files import write_error
from planc.graph.model import Graph
from planc.graph.save import write_model
from planc.graph.steering import runnable_feeds
from planc.graph.trace import Traced
from planc.measure.counts import Row, count
from planc.measure.latency import LatencyBenchmark
from planc.measure.predicted import predict_cost, predict_layer_costs
from planc.runtime.base_runner import Kernel, KernelProfile
from planc.runtime.runner import Runner, create_runner
from planc.runtime.session import RunError

MAX_RUNS = 20
MAX_EVENTS = 50_000
"""The profiler logs each kernel of each run, and the log is read whole."""
MIN_UTILIZATION = 0.8
"""A run that had a smaller fraction of its core was disturbed."""
_TAG = re.compile(r"@planc(\d+)@")
_MULTIPLIES = re.compile("Conv|Deconvolution|Gemm|MatMul|Attention|FullyConnected")
_MULTIPLIES_INTEGERS = re.compile("QLinearConv|QLinearMatMul|QGemm|QAttention|Integer")
_PREPARES_INTEGERS = ("QuantizeLinear", "DynamicQuantizeLinear", "Transpose")


@dataclass(frozen=True)
class LayerTimes:
    """Milliseconds on one thread: the sum of each kernel's fastest run."""

    layers: dict[str, float]
    """A layer's time includes the operators that follow it, up to the next layer, and quantizing its input."""
    kernels: dict[str, float]
    """By the type of kernel that the runtime ran, the slowest first."""
    runs: int
    disturbed: bool
    """Other work shared the core in every run, so the times may be too long."""

    @property
    def total(self) -> float:
        return sum(self.kernels.values())


def time_layers(traced: Traced, runner: Runner | None = None) -> LayerTimes:
    """Measure on `runner`, by default ONNX Runtime on this CPU. Raises InputError if the model cannot run."""
    runner = runner or create_runner()
    if (profile := profile_kernels(traced, runner)) is None:
        return _apportion_latency(traced, runner)
    layers: dict[str, float] = defaultdict(float)
    by_type: Counter[str] = Counter()
    for kernel, row in zip(profile.kernels, rows_of_kernels(traced, profile.kernels), strict=True):
        by_type[kernel.op_type] += kernel.microseconds
        if row:
            layers[row.name] += kernel.microseconds / 1000
    types = {op: duration / 1000 for op, duration in by_type.most_common()}
    return LayerTimes(dict(layers), types, len(profile.utilizations), max(profile.utilizations) < MIN_UTILIZATION)


def profile_kernels(traced: Traced, runner: Runner) -> KernelProfile | None:
    """Return the kernels that `runner` executes, named by tags, or None if its provider does not report them."""
    graph = traced.graph
    max_runs = min(MAX_RUNS, MAX_EVENTS // max(len(graph.nodes), 1))
    try:
        with tempfile.TemporaryDirectory(prefix="planc-", ignore_cleanup_errors=True) as directory:
            write_model(_tagged(graph), graph.store, path := Path(directory) / "model.onnx", external=True)
            return runner.profile_layers(path, runnable_feeds(traced), max_runs=max_runs)
    except OSError as error:
        raise write_error(Path(tempfile.gettempdir()), error) from error
    except RunError as error:
        cause = _TAG.sub(lambda tag: graph.nodes[int(tag[1])].label, error.cause.replace(str(path), graph.place))
        raise RunError(graph.place, cause, error.fix) from error


def _apportion_latency(traced: Traced, runner: Runner) -> LayerTimes:
    """Divide the whole model's time among its layers by their operation counts."""
    milliseconds = LatencyBenchmark(traced, runner).milliseconds
    rate = milliseconds / predict_cost(traced)
    layers = {name: cost * rate for name, cost in predict_layer_costs(traced).items()}
    return LayerTimes(layers, {runner.provider: milliseconds}, 1, False)


def rows_of_kernels(traced: Traced, kernels: list[Kernel]) -> list[Row | None]:
    """The layer that each kernel of the optimized graph works for. A model without layers has none."""
    rows = count(traced).rows
    nearest, multiplying = _upstream(traced, rows), _upstream(traced, [row for row in rows if row.macs])
    found: list[Row | None] = []
    made_by: dict[str, Row] = {}
    claimed: set[str] = set()
    for kernel in kernels:
        index = _find_node_index(kernel, multiplying, claimed)
        row = None if index is None else nearest[index]
        product = None if index is None else multiplying[index]
        if product and product.name not in claimed and _MULTIPLIES.search(kernel.op_type):
            # A fused kernel may bear the name of its last node. A second claim is a lone BatchNorm, run as a Conv.
            claimed.add(product.name)
            row = product
        elif row is None or (row.node.index != index and not row.macs and row.name not in claimed):
            # No kernel stands for that row: it was fused away, so its followers go where its work went.
            row = _latest(made_by.get(name) for name in kernel.inputs) or row
        if row:
            if not row.macs:
                claimed.add(row.name)
            made_by |= dict.fromkeys(kernel.outputs, row)
        found.append(row)
    return _with_preparations(kernels, found)


def _with_preparations(kernels: list[Kernel], rows: list[Row | None]) -> list[Row | None]:
    """Quantizing an input works for the int8 layer that reads it, and so does all that comes before the first layer."""
    found: list[Row | None] = []
    read_by: dict[str, Row] = {}
    read_as_integers: set[str] = set()
    for kernel, upstream in reversed(list(zip(kernels, rows, strict=True))):
        prepares = kernel.op_type in _PREPARES_INTEGERS and kernel.outputs[0] in read_as_integers
        reader = _latest(read_by.get(name) for name in kernel.outputs)
        found.append(row := reader if prepares else upstream or reader)
        if row and (prepares or _MULTIPLIES_INTEGERS.search(kernel.op_type)):
            read_as_integers.update(kernel.inputs)
            read_by |= dict.fromkeys(kernel.inputs, row)
        elif row:
            read_by |= {name: row for name in kernel.inputs if name not in read_as_integers}
    return found[::-1]


def _upstream(traced: Traced, rows: list[Row]) -> list[Row | None]:
    """For each node: its own row, or else the last of the rows that its values come from."""
    graph, own = traced.graph, {row.node: row for row in rows}
    found: list[Row | None] = []
    for node in graph.nodes:
        sources = (graph.producer.get(name) for name in node.reads if name not in traced.known)
        found.append(own.get(node) or _latest(found[source.index] for source in sources if source))
    return found


def _latest(rows: Iterable[Row | None]) -> Row | None:
    return max(filter(None, rows), key=lambda row: row.node.index, default=None)


def _find_node_index(kernel: Kernel, multiplying: list[Row | None], claimed: set[str]) -> int | None:
    """Return the index of the node that `kernel` stands for.

    Among the nodes that a product has absorbed, that is the first one at or behind a layer that has no kernel yet.
    """
    fused_indices = sorted(_parse_tags(kernel.fused_names))
    if _MULTIPLIES.search(kernel.op_type):
        for index in fused_indices:
            if (product := multiplying[index]) and product.name not in claimed:
                return index
    return next(iter([*_parse_tags([kernel.name, *kernel.outputs]), *reversed(fused_indices)]), None)


def _parse_tags(names: Iterable[str]) -> list[int]:
    return [int(match[1]) for name in names if (match := _TAG.search(name))]


def _tagged(graph: Graph) -> onnx.ModelProto:
    """The skeleton, with each node and the tensors that it makes named after its index."""
    untouched = {"", *(name for node in graph.nodes for name in node.captures)}
    tags = {
        name: f"@planc{node.index}@{port}"
        for node in graph.nodes
        for port, name in enumerate(node.outputs)
        if name not in untouched
    }
    proto = deepcopy(graph.proto)
    del proto.graph.node[:]
    for node in graph.nodes:
        (copy := proto.graph.node.add()).CopyFrom(node.proto)
        copy.name = f"@planc{node.index}@"
        copy.input[:] = [tags.get(name, name) for name in node.inputs]
        copy.output[:] = [tags.get(name, name) for name in node.outputs]
    for value in (*proto.graph.value_info, *proto.graph.output):
        value.name = tags.get(value.name, value.name)
    return proto
