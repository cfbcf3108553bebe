"""Show what is pruned together with what, and what holds the rest."""

import argparse

from planc.cli.options import add_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("layer", nargs="?", help="a layer's name, or a glob")
    add_shape(parser)
    parser.add_argument("--prune-normalized", action="store_true", help="as under a plan with prune_normalized")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.explain import explain

    print(
        explain(
            arguments.model, arguments.layer, shapes=dict(arguments.shape), prune_normalized=arguments.prune_normalized
        ).text()
    )
    return 0
