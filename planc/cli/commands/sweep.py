"""Try a grid of pruning policies on a classifier, and write the best as plans."""

import argparse

from planc.cli.options import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP", help="the sweep file")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", help="for results, resumed if it has any (default: SWEEP with .results)"
    )
    parser.add_argument("--model", help="replaces the model that the sweep names")
    parser.add_argument("--data", metavar="FOLDER", help="replaces the folder of splits that the sweep names")
    parser.add_argument(
        "--workers", type=count, default=0, help="trials at once (default: up to 4, or the whole cluster)"
    )
    parser.add_argument(
        "--threads", type=count, default=0, help="for each worker (default: its share of the cores; 1 on Ray)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run the trials on this Ray cluster, such as 127.0.0.1:6379")
    parser.add_argument("--no-timing", action="store_true", help="leave latency for a later run")


def run(arguments: argparse.Namespace) -> int:
    from planc.sweep.run import run_sweep

    findings = run_sweep(
        arguments.sweep,
        arguments.output,
        model=arguments.model,
        data=arguments.data,
        workers=arguments.workers,
        threads=arguments.threads,
        ray=arguments.ray,
        timing=not arguments.no_timing,
    )
    print(findings.text(), end="")
    return 1 if findings.failed else 0
