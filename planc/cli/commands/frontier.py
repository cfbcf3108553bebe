"""Write every model that no other beats in both speed and drop, with a table and a plot."""

import argparse

from planc.cli.options import add_compilation, add_search, compilation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_compilation(parser)
    add_search(parser)
    parser.add_argument("-o", "--output", metavar="FOLDER", help="default: MODEL with .frontier")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.frontier import frontier
    from planc.base.outputs import default_output

    output = arguments.output or default_output(arguments.model, ".frontier")
    print(
        frontier(
            arguments.plan,
            arguments.model,
            output,
            time_limit=arguments.time_limit,
            cache=not arguments.no_cache,
            **compilation(arguments),
        ).text()
    )
    return 0
