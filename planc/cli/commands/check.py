"""Compare the pruned graph with a golden file, and print a diff if it has drifted."""

import argparse

from planc.base.text import printable
from planc.cli.options import add_compilation, compilation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_compilation(parser)
    parser.add_argument("--golden", required=True, metavar="FILE", help="the expected graph, as text")
    parser.add_argument("--update", action="store_true", help="write the golden file")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.check import check
    from planc.reporting.verdict import verdict

    result = check(arguments.plan, arguments.model, arguments.golden, update=arguments.update, **compilation(arguments))
    if result.lock.agreement:
        print(*map(printable, verdict(result.lock, result.is_drop_recorded)), sep="\n")
    if result.passed:
        print(printable(f"Wrote {arguments.golden}." if arguments.update else f"The graph matches {arguments.golden}."))
        return 0
    print(printable(result.diff, keep_newlines=True))
    print("The graph has drifted. If that is intended, run again with --update.")
    return 1
