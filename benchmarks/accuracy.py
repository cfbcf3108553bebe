"""Accuracy without training: planc against Torch-Pruning at equal FLOPs. Finished rows are kept."""

import argparse
import copy
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import planc
from benchmarks import pretrained, torchpruning
from benchmarks.exporters import export
from benchmarks.jobs import markdown, run_once, store, stored
from benchmarks.macs import measured_macs
from planc.api.bench import bench
from planc.api.evaluate import evaluate
from planc.data.dataset import Dataset, open_dataset
from planc.formats.data import DataSpec
from planc.runtime.session import InputSpec

ROWS = ["resnet50:0.7", "resnet50:0.5", "mobilenetv2:0.8", "mobilenetv3:0.8", "vgg16:0.7", "vit:0.7"]
SIDES = ["original", "torch-pruning", "planc", "latency"]
PHOTO = InputSpec("x", np.dtype(np.float32), (1, 3, 224, 224))
EXAMPLE = (torch.zeros(1, 3, 224, 224),)
CPU_SECONDS = 3600
# Torch-Pruning's set-up is chosen on test photos, which favours it.
CHOICE_PHOTOS, STATISTICS_PHOTOS = 64, 32
SETUPS = {
    "uniform": {},
    "global": {"global_pruning": True},
    "uniform, inside blocks": {"inside": True},
    "global, inside blocks": {"inside": True, "global_pruning": True},
    "uniform, inside blocks, multiples of 8": {"inside": True, "round_to": 8},
}


def photos(data: Path, part: str, name: str) -> DataSpec:
    return DataSpec(path=str(data / part), preprocess="inception" if name == "vit" else "imagenet")


def original_file(name: str, arguments: argparse.Namespace) -> Path:
    return arguments.models / f"{name}.dynamo.onnx"


def score(model: Path, name: str, arguments: argparse.Namespace) -> dict:
    result = evaluate(model, photos(arguments.data, "test", name), threads=arguments.threads)
    return {"top1": result.accuracy.top1, "macs": measured_macs(model)}


def planc_side(name: str, share: float, output: Path, arguments: argparse.Namespace) -> dict:
    data = photos(arguments.data, "calib", name).model_dump(exclude_none=True)
    plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": share}, "data": data}
    start = time.perf_counter()
    planc.apply(plan, original_file(name, arguments), output)
    cost = {
        "seconds": time.perf_counter() - start,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }
    return cost | score(output, name, arguments)


def peer_side(name: str, share: float, output: Path, arguments: argparse.Namespace) -> dict:
    """The best of several set-ups, each searched down to the budget and with its BatchNorm recalibrated."""
    original = pretrained.load(name)
    calibration, test = (open_dataset(photos(arguments.data, part, name), [PHOTO]) for part in ("calib", "test"))
    modules, tried = {}, {}
    for title, options in SETUPS.items():
        try:
            module = prune_to_budget(original, share, options)
        except Exception as error:  # The peer fails in many ways.
            tried[title] = f"fails: {error}"[:200]
            continue
        recalibrate(module, calibration.spread(STATISTICS_PHOTOS))
        tried[title] = torch_top1(module, test.spread(CHOICE_PHOTOS))
        if tried[title] > max((tried[other] for other in modules), default=-1):
            modules = {title: module}
    if not modules:
        raise RuntimeError(str(tried))
    [(title, module)] = modules.items()
    recalibrate(module, calibration)
    export(module, {"x": EXAMPLE[0]}, output, "legacy")
    return {"setup": title, "tried": tried} | score(output, name, arguments)


def prune_to_budget(original: torch.nn.Module, share: float, options: dict) -> torch.nn.Module:
    """Bisect the ratio. The result is the smallest model found that still has the budget's MACs or more."""
    total = torchpruning.torch_macs(original, EXAMPLE)
    low, high, best = 0.0, 0.8, None
    for _ in range(7):
        ratio, module = (low + high) / 2, copy.deepcopy(original)
        torchpruning.prune(module, EXAMPLE, ratio, **options)
        if (macs := torchpruning.torch_macs(module, EXAMPLE)) >= share * total:
            low, best = ratio, module if macs <= (share + 0.03) * total else None
        else:
            high = ratio
    if best is None:
        raise RuntimeError("no ratio meets the budget")
    return best


@torch.no_grad()
def recalibrate(module: torch.nn.Module, data: Dataset) -> None:
    norms = [part for part in module.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for batch in data.batches(32, "recalibrating") if norms else ():
        module(torch.from_numpy(batch["x"]).contiguous(memory_format=torch.channels_last))
    module.eval()


@torch.no_grad()
def torch_top1(module: torch.nn.Module, data: Dataset) -> float:
    batches = (torch.from_numpy(batch["x"]) for batch in data.batches(4, "scoring"))
    predicted = torch.cat([module(batch.contiguous(memory_format=torch.channels_last)).argmax(1) for batch in batches])
    return float((predicted.numpy() == data.labels).mean())


def run_row(row: str, arguments: argparse.Namespace) -> None:
    name, share = row.split(":")
    original = original_file(name, arguments)
    if "original" in arguments.sides:
        run_once(arguments.run / "original" / f"{name}.json", partial(score, original, name, arguments), CPU_SECONDS)
    files = {side: arguments.run / side / f"{name}-{share}.onnx" for side in ("torch-pruning", "planc")}
    for side, work in (("torch-pruning", peer_side), ("planc", planc_side)):
        if side in arguments.sides:
            job = partial(work, name, float(share), files[side], arguments)
            run_once(files[side].with_suffix(".json"), job, CPU_SECONDS, redo=arguments.redo)
    if "latency" in arguments.sides:
        present = {"original": original} | {side: file for side, file in files.items() if file.exists()}
        timings = dict(zip(present, bench(*present.values(), seconds=2), strict=True))
        measured = {side: timing.share * timings["original"].median_ms for side, timing in timings.items()}
        store(arguments.run / "latency" / f"{name}-{share}.json", measured)


def results(row: str, run: Path) -> dict[str, dict]:
    name, share = row.split(":")
    latency = stored(run / "latency" / f"{name}-{share}.json")
    files = {"original": name, "planc": f"{name}-{share}", "torch-pruning": f"{name}-{share}"}
    return {side: stored(run / side / f"{file}.json") | {"ms": latency.get(side)} for side, file in files.items()}


def table(rows: list[str], run: Path) -> str:
    lines = []
    for row in rows:
        found = results(row, run)
        base = found["original"]
        for side, result in found.items():
            cells = ["fails" if "error" in result else "-", "-", "-", "-"]
            if "top1" in result and "top1" in base:
                shares = (result["top1"] / base["top1"], result["macs"] / base["macs"])
                time_text = f"{result['ms']:.1f}" if result["ms"] else "-"
                cells = [f"{result['top1']:.1%}", f"{shares[0]:.1%}", f"{shares[1]:.2f}", time_text]
            lines.append([*row.split(":"), side, *cells])
    return markdown(["Model", "`max_flops`", "Pruned by", "Top-1", "Kept", "MACs", "ms, one thread"], lines)


def plot(rows: list[str], run: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row.split(":")[0] for row in rows))
    figure = Figure(figsize=(2.3 * len(names) + 0.5, 3), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        found = [results(row, run) for row in sorted(rows, reverse=True) if row.startswith(f"{name}:")]
        for side, label, colour in (("torch-pruning", "Torch-Pruning", "#d55e00"), ("planc", "planc", "#0072b2")):
            points = [
                one for one in (found[0]["original"], *(row[side] for row in found)) if one["ms"] and "top1" in one
            ]
            times, scores = [one["ms"] for one in points], [100 * one["top1"] for one in points]
            panel.plot(times, scores, "o-", color=colour, label=label)
        panel.plot(times[:1], scores[:1], "o", color="black", label="unpruned")
        panel.set(title=name, xlabel="ms, one thread", ylim=(-3, 103), xlim=(0, 1.1 * panel.get_xlim()[1]))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("top-1, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with calib/ and test/")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="written by benchmarks.pretrained")
    parser.add_argument("--run", type=Path, default=Path("runs/accuracy"), help="results; default: %(default)s")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="MODEL:SHARE")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES)
    parser.add_argument("--redo", action="store_true", help="prune again where a result exists")
    parser.add_argument("--threads", type=int, default=0, help="for scoring; 0 uses every core")
    parser.add_argument("--plot", type=Path, help="write accuracy against latency to this image")
    arguments = parser.parse_args()
    for row in arguments.rows:
        run_row(row, arguments)
    print(table(arguments.rows, arguments.run))
    if arguments.plot:
        plot(arguments.rows, arguments.run, arguments.plot)


if __name__ == "__main__":
    main()
