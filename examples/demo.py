"""Speed up the Fashion-MNIST example, and print its size, measured time and accuracy before and after."""

import argparse
from pathlib import Path

import planc
from planc.base.text import quantity, table

EXAMPLE = Path(__file__).parent / "fashion"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=EXAMPLE / "model.pruned.onnx")
    models = original, pruned = EXAMPLE / "model.onnx", parser.parse_args().output
    print(planc.apply(EXAMPLE / "fastest.json", original, pruned).text(), end="\n\n")
    timings = planc.bench(*models, seconds=1)
    scores = [planc.evaluate(model, EXAMPLE / "test.npz") for model in models]
    rows = [
        ("file size, KiB", [model.stat().st_size / 1024 for model in models], "{:.0f}".format),
        ("FLOPs", [planc.report(model).totals.flops for model in models], quantity),
        ("time on one thread, ms", [timing.median_ms for timing in timings], "{:.3f}".format),
        (f"top-1 on {scores[0].samples} test images", [score.accuracy.top1 for score in scores], "{:.1%}".format),
    ]
    cells = [(title, show(before), show(after), f"{after / before:.1%}") for title, (before, after), show in rows]
    print(table(["Fashion-MNIST", "before", "after", "share"], cells))


if __name__ == "__main__":
    main()
