"""Is the default recovery without data ever worse than none? Scored against the original on photos."""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import planc
from benchmarks.jobs import markdown, run_once
from planc.data.dataset import Dataset, open_dataset
from planc.runtime.session import Session

MODELS = ("resnet18", "resnet50", "mobilenetv2", "mobilenetv3")
FORMS = {"dynamo": "folded", "bn": "kept"}
# Without data, only small ratios leave enough accuracy to compare. Alignment would round them to nothing.
RATIOS = (0.02, 0.05)


def logits(model: Path, photos: Dataset, threads: int) -> np.ndarray:
    session = Session(model, threads=threads)
    return np.concatenate([session.run_samples(batch)[0] for batch in photos.batches(8, model.name)])


def compare(model: Path, arguments: argparse.Namespace) -> dict:
    spec = planc.DataSpec(samples=arguments.samples, preprocess="imagenet")
    photos = open_dataset(spec, Session(model).inputs, arguments.data / "test").cached()
    original = logits(model, photos, arguments.threads)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for ratio in RATIOS:
            plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": ratio}, "align": 1}
            top1, errors = [], []
            for variant in (plan | {"recover": "none"}, plan):
                planc.apply(variant, model, pruned := Path(folder, "pruned.onnx"), verify=False)
                found = logits(pruned, photos, arguments.threads)
                top1.append(f"{(found.argmax(1) == photos.labels).mean():.1%}")
                errors.append(f"{np.linalg.norm(found - original) / np.linalg.norm(original):.3f}")
            rows.append([ratio, *top1, *errors])
    return {"rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with test/")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="written by benchmarks.pretrained")
    parser.add_argument("--run", type=Path, default=Path("runs/recovery"), help="results; default: %(default)s")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--threads", type=int, default=0, help="0 uses every core")
    arguments = parser.parse_args()
    rows = []
    for name, form in product(MODELS, FORMS):
        job = partial(compare, arguments.models / f"{name}.{form}.onnx", arguments)
        if "error" in (result := run_once(arguments.run / f"{name}.{form}.json", job, 900)):
            raise SystemExit(f"{name}: {result['error']}")
        rows += [[name, FORMS[form], *row] for row in result["rows"]]
    header = ["Model", "BatchNorm", "Ratio", "Top-1, none", "Top-1, default", "Error, none", "Error, default"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
