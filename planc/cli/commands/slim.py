"""Train, prune and speed up a detector on your own boxes, in one resumable run."""

import argparse

from planc.cli.options import add_runtime
from planc.cli.training_options import add_training, training_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a JSON recipe that trains the dense YOLOv7")
    parser.add_argument(
        "-o", "--output", required=True, metavar="FOLDER", help="a new folder, or that of a run to resume"
    )
    help_text = "the mAP@0.5 that may be lost against the dense model (default: %(default)s, one point)"
    parser.add_argument("--max-drop", type=float, default=0.01, metavar="SHARE", help=help_text)
    add_training(parser)
    add_runtime(parser, threads=1)


def run(arguments: argparse.Namespace) -> int:
    from planc.slimming.run import slim

    options = {name: getattr(arguments, name) for name in ("max_drop", "threads", "provider")}
    print(slim(arguments.recipe, arguments.output, **options, **training_options(arguments)).text())
    return 0
