"""Prune a model by a plan, verify it, and write it with its lock."""

import argparse

from planc.cli.options import add_compilation, add_search, compilation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_compilation(parser)
    add_search(parser)
    parser.add_argument(
        "--from-lock", metavar="LOCK", help="take the cuts of this lock, for a retrained model of the same structure"
    )
    parser.add_argument("-o", "--output", help="default: MODEL with .pruned.onnx")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.apply import apply
    from planc.base.outputs import default_output

    output = arguments.output or default_output(arguments.model, ".pruned.onnx")
    result = apply(
        arguments.plan,
        arguments.model,
        output,
        time_limit=arguments.time_limit,
        cache=not arguments.no_cache,
        from_lock=arguments.from_lock,
        **compilation(arguments),
    )
    print(result.text())
    return 0
