"""Time SeNPIS-Faster against its plain definition in one run, and compare their rankings."""

import argparse
import time
from pathlib import Path

import numpy as np

from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from tests.passes.channels.plain_senpis import fast_scores, open_job, plain_scores

RATIO = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("train", type=Path, help="CIFAR-10's training images, in class folders")
    arguments = parser.parse_args()
    dataset = open_dataset(DataSpec(preprocess="cifar10"), load(arguments.model).graph.inputs, arguments.train)
    plan = {"version": 1, "criterion": "senpis_faster", "allocation": {"kind": "uniform", "ratio": RATIO}, "align": 1}
    job = open_job(plan, arguments.model, dataset)

    start = time.process_time()
    fast = fast_scores(job)
    middle = time.process_time()
    plain = plain_scores(job, arguments.model, RATIO)
    fast_seconds, plain_seconds = middle - start, time.process_time() - middle

    print(
        f"processor time: plain {plain_seconds:.1f} s, planc {fast_seconds:.1f} s, {plain_seconds / fast_seconds:.1f}x"
    )
    for group, ours, theirs in zip(job.analysis.groups, fast, plain, strict=True):
        orders = [np.argsort(-scores, kind="stable") for scores in (ours, theirs)]
        removed = [set(order[int(group.size * (1 - RATIO)) :].tolist()) for order in orders]
        print(
            f"{group.name}: {np.sum(orders[0] == orders[1])} of {group.size} ranks equal, "
            f"{len(removed[0] - removed[1])} other units removed, scores within {np.abs(ours - theirs).max():.0e}"
        )


if __name__ == "__main__":
    main()
