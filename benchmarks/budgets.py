"""Three checks of budgets and data: latency that lands, text embeddings that stay close, and estimated BN scales."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import planc
from planc.calibration.statistics import output_spreads
from planc.coupling.site import Options
from planc.coupling.solver import couple
from planc.data.dataset import open_dataset
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.channels.criteria.bn_scale import mean_over_units, unit_scales


def budget(**limits: object) -> dict:
    return {"version": 1, "allocation": {"kind": "budget", **limits}}


def latency(arguments: argparse.Namespace) -> None:
    """`max_latency` 0.6, held against a separate measurement."""
    for name in arguments.only or ("resnet50", "mobilenetv2", "mobilenetv3"):
        model = arguments.models / f"{name}.dynamo.onnx"
        with tempfile.TemporaryDirectory() as folder:
            plans = {"no data": budget(max_latency=0.6)}
            if "data" in arguments.ways:
                data = {"path": str(arguments.data / "calib"), "preprocess": "imagenet", "samples": arguments.samples}
                plans["data"] = plans["no data"] | {"data": data, "recover": "none"}  # A refit changes no width.
            if "profile" in arguments.ways:
                planc.profile(model, table := Path(folder) / "profile.json")
                plans["profile"] = budget(max_latency=0.6, profile=str(table))
            pruned = [planc.apply(plan, model, verify=False).model for plan in plans.values()]
        shares = [timing.share for timing in planc.bench(model, *pruned, seconds=3)[1:]]
        print(name, *(f"{way}: {share:.3f}" for way, share in zip(plans, shares, strict=True)), sep="   ")


def text(arguments: argparse.Namespace) -> None:
    """MiniLM at 0.7 of its FLOPs: the cosine of its sentence embeddings to the original's."""
    from benchmarks.pretrained import minilm  # It imports torch, which the other checks do without.

    model = minilm()
    calibration, test = (arguments.models / f"minilm-{part}.npz" for part in ("calib", "test"))
    for title, options in (("magnitude", {"shapes": {"input_ids": (1, 32)}}), ("with data", {"data": calibration})):
        pruned = planc.apply(budget(max_flops=0.7), model, **options).model
        print(f"{title}: {planc.evaluate(pruned, test, against=model).agreement[0].pooled_cosine:.3f}")


def scales(arguments: argparse.Namespace) -> None:
    """Rank correlation over all channels between |γ| and its estimate from the folded export."""
    for name in arguments.only or ("resnet18", "mobilenetv2"):
        kept, folded = (
            couple(trace_at(load(arguments.models / f"{name}.{form}.onnx").graph, None), Options())
            for form in ("bn", "legacy")
        )
        spec = planc.DataSpec(path=str(arguments.data / "calib"), preprocess="imagenet")
        estimate = mean_over_units(folded, output_spreads(folded, open_dataset(spec, folded.traced.graph.inputs)))
        true = unit_scales(kept)
        scaled = ~np.isnan(true)
        print(f"{name}: {spearmanr(true[scaled], estimate[scaled]).statistic:.3f}")


def main() -> None:
    checks = {"latency": latency, "text": text, "scales": scales}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("data", type=Path, help="the folder with calib/")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="written by benchmarks.pretrained")
    parser.add_argument("--only", nargs="+", metavar="MODEL")
    parser.add_argument("--ways", nargs="*", choices=("data", "profile"), default=("data", "profile"))
    parser.add_argument("--samples", type=int, default=32, help="photos for a latency budget")
    arguments = parser.parse_args()
    checks[arguments.check](arguments)


if __name__ == "__main__":
    main()
