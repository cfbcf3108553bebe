"""Options that `train`, `finetune` and `slim` share."""

import argparse
from typing import Any

from planc.cli.options import add_preprocess, count


def add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="the data set, in place of the recipe's")
    add_preprocess(parser)
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    parser.add_argument("--workers", type=count, default=0, help="threads that prepare batches (default: none)")
    parser.add_argument("--restart", action="store_true", help="ignore the checkpoints of an earlier run")


def training_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("data", "preprocess", "device", "workers", "restart")}
