"""Compare models that `planc.torch.load` opens with ONNX Runtime for their outputs, and with PyTorch for speed."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import planc
import planc.torch
from benchmarks.exporters import export
from planc.base.errors import PlancError
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session
from planc.training.tensors import channels_last

PLAN = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.3}, "criterion": "l1"}
MODELS = """
    bert.dynamo convnextv2_atto.legacy edgenext_xx_small.dynamo efficientnet_b0.legacy ghostnet_100.dynamo
    gpt2.dynamo keras_mobilenet_v2.tf2onnx lraspp_mobilenet_v3_large.dynamo minilm.optimum mobilenet_v3_small.bn
    mobilevit_xxs.dynamo paddle_mobilenet_v3.paddle2onnx regnet_y_400mf.dynamo resnet18.fp16
    shufflenet_v2_x1_0.dynamo shufflenet_v2_x1_0.legacy squeezenet1_1.dynamo unet.bn vit_tiny_patch16_224.dynamo
    yolo11n.ultralytics
"""


def check(model: Path, shapes: dict[str, list[int]], folder: Path) -> str:
    pruned, again = folder / "pruned.onnx", folder / "again.onnx"
    planc.apply(PLAN, model, pruned, shapes=shapes, verify=False)
    session, module = Session(pruned), planc.torch.load(pruned)
    draws = [random_feeds(session.inputs, shapes, seed) for seed in range(3)]
    feeds = {name: np.concatenate([draw[name] for draw in draws]) for name in draws[0]}
    outputs = module(**{name: torch.from_numpy(array) for name, array in feeds.items()})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    pairs = zip(outputs, session.run_samples(feeds), strict=True)
    error = max(np.abs(ours.detach().numpy() - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
    sum(output.sum() for output in outputs).backward()
    learning = [weight.grad is not None for weight in module.parameters()]
    unchanged = onnx.load(planc.torch.save(module, again)) == onnx.load(pruned)
    batch = module.fixed_batch or "any"
    return f"batch {batch}, error {error:.0e}, {sum(learning)}/{len(learning)} weights learn, unchanged: {unchanged}"


def compare_outputs(arguments: argparse.Namespace) -> None:
    index = json.loads((arguments.zoo / "index.json").read_text())
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as directory:
            shapes = next(iter(index[name]["shapes"]), {})
            try:
                outcome = check(arguments.zoo / f"{name}.onnx", shapes, Path(directory))
            except PlancError as error:
                outcome = error.cause
        print(f"{name}: {outcome}", flush=True)


Workload = tuple[nn.Module, dict[str, Tensor], nn.Module]
"""A network written in PyTorch, a batch of inputs, and the module that `planc.torch.load` makes of its export."""


class Selection(nn.Module):
    """Returns one item of a network's output."""

    def __init__(self, network: nn.Module, select: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.select = network, select

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.select(self.network(x) if mask is None else self.network(x, mask))


def create_cnn(name: str, batch_size: int, image_size: int, path: Path) -> Workload:
    import timm

    network, images = timm.create_model(name, num_classes=10), torch.randn(batch_size, 3, image_size, image_size)
    return network, {"x": images}, planc.torch.load(planc.torch.export(network, images[:1], path))


def create_yolov7(path: Path) -> Workload:
    network, images = planc.torch.models.yolov7(3, width=0.25), torch.rand(4, 3, 256, 320)
    return network, {"x": images}, planc.torch.load(planc.torch.export(network, images[:1], path))


def create_yolov8(path: Path) -> Workload:
    """The file is fixed at a batch of one, as Ultralytics exports it. Both sides decode their boxes."""
    from benchmarks.zoo.networks import yolo

    detector, images = yolo("yolov8n.yaml").model, torch.rand(4, 3, 320, 320)
    network = Selection(detector, lambda outputs: outputs[0])
    export(copy.deepcopy(network), {"x": images[:1]}, path, "bn")
    network.train()
    detector.model[-1].training = False
    return network, {"x": images}, planc.torch.load(path)


def create_bert(path: Path) -> Workload:
    """MiniLM-L6's shape. PyTorch runs its fused attention, and the file has the opset 14 that spells out each layer."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    config = BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    network = Selection(BertModel(config, add_pooling_layer=False), lambda outputs: outputs.last_hidden_state).eval()
    mask = (torch.arange(24) < torch.arange(32)[:, None] % 8 + 17).long()
    inputs = {"x": torch.randint(config.vocab_size, mask.shape), "mask": mask}
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    example = tuple(x[:2] for x in inputs.values())
    torch.onnx.export(network, example, path, input_names=[*inputs], dynamic_axes=axes, opset_version=14, dynamo=False)
    return network.train(), inputs, planc.torch.load(path)


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "resnet18": lambda path: create_cnn("resnet18", 32, 64, path),
    "efficientnet_b0": lambda path: create_cnn("efficientnet_b0", 8, 128, path),
    "yolov7": create_yolov7,
    "yolov8n": create_yolov8,
    "bert": create_bert,
}


def time_step(module: nn.Module, inputs: list[Tensor]) -> float:
    """Return the seconds of one forward and backward pass: CPU time on the CPU, and wall time on a GPU."""
    is_cuda = inputs[0].is_cuda
    clock = time.perf_counter if is_cuda else time.process_time
    start = clock()
    module.zero_grad()
    module(*inputs).square().mean().backward()
    if is_cuda:
        torch.cuda.synchronize()
    return clock() - start


def compare_speed(arguments: argparse.Namespace) -> None:
    """Both modules train in the channels-last memory format, and take turns."""
    torch.set_num_threads(arguments.threads)
    print("| Network | PyTorch, ms | Loaded, ms | Throughput |\n|---|---|---|---|")
    for name in arguments.names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as directory:
            network, batch, loaded = WORKLOADS[name](Path(directory, "model.onnx"))
        modules = [module.to(arguments.device) for module in (network, loaded.train())]
        for weight in (*network.parameters(), *loaded.parameters()):
            weight.data = channels_last(weight.data)
        inputs = [channels_last(x.to(arguments.device)) for x in batch.values()]
        rounds = [[time_step(module, inputs) for module in modules] for _ in range(arguments.rounds + 1)][1:]
        network_ms, loaded_ms = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {network_ms:.1f} | {loaded_ms:.1f} | {network_ms / loaded_ms:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    outputs = commands.add_parser("outputs", help="prune zoo models, and compare their outputs on three samples")
    outputs.add_argument("zoo", type=Path, help="the directory of models that benchmarks.zoo exported")
    outputs.add_argument("names", nargs="*", default=MODELS.split())
    outputs.set_defaults(run=compare_outputs)
    speed = commands.add_parser("speed", help="time forward and backward passes beside the source networks")
    speed.add_argument("names", nargs="*", default=list(WORKLOADS))
    speed.add_argument("--device", default="cpu")
    speed.add_argument("--threads", type=int, default=1)
    speed.add_argument("--rounds", type=int, default=7)
    speed.set_defaults(run=compare_speed)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
