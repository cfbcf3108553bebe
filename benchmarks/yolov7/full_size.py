"""The paper's size and speed claim, on untrained exports at full width and 640 px.

python -m benchmarks.yolov7.full_size --run runs/full-size
"""

import argparse
from pathlib import Path

import planc
from benchmarks.jobs import markdown
from benchmarks.yolov7 import FUSE, PLANS
from planc.api.bench import bench


def exported(path: Path, multi_branch: bool) -> Path:
    if not path.exists():
        import torch

        from planc.torch import export, models

        torch.manual_seed(0)
        export(models.yolov7(5, multi_branch), torch.rand(1, 3, 640, 640), path, input_names=["images"])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path, required=True, help="a folder for the models")
    run = parser.parse_args().run
    plain, branched = exported(run / "plain.onnx", False), exported(run / "multi-branch.onnx", True)
    rows = {"YOLOv7": (FUSE, plain), "YOLOv7 (MB)": (FUSE, branched), "custom.json": (PLANS / "custom.json", branched)}
    files = [run / f"fused-{number}.onnx" for number in range(len(rows))]
    totals = [planc.apply(plan, model, file).after for (plan, model), file in zip(rows.values(), files, strict=True)]
    cells = [
        [name, f"{total.params:,}", f"{total.macs / 1e9:.1f}", f"{timing.median_ms:.0f}", f"{1 / timing.share:.2f}"]
        for name, total, timing in zip(rows, totals, bench(*files, seconds=0), strict=True)
    ]
    print(markdown(["Model", "Parameters", "GMACs", "ms", "Times faster"], cells))


if __name__ == "__main__":
    main()
