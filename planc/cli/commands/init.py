"""Print a starter plan: the fastest model within a loss, or ratios for the model's layers."""

import argparse

from planc.cli.options import add_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("--ratio", type=float, help="name the layers, each with this share to remove")
    parser.add_argument(
        "--from-scales", action="store_true", help="propose each layer's ratio from its BatchNorm scales"
    )
    add_shape(parser)


def run(arguments: argparse.Namespace) -> int:
    from planc.api.init import init

    plan = init(arguments.model, ratio=arguments.ratio, from_scales=arguments.from_scales, shapes=dict(arguments.shape))
    print(plan.text())
    return 0
