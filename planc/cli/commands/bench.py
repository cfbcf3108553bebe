"""Time models side by side on this machine or on a device."""

import argparse
import json
from dataclasses import asdict

from planc.base.text import table
from planc.cli.options import add_shape
from planc.cli.runner_options import add_runner_options, get_runner_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="ONNX files; times are relative to the first")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to measure (default: %(default)s)")
    parser.add_argument("--format", choices=["table", "json"], default="table")
    add_shape(parser)
    add_runner_options(parser, threads=1)


def run(arguments: argparse.Namespace) -> int:
    from planc.api.bench import bench
    from planc.runtime.settings import create_settings

    keywords = get_runner_keywords(arguments)
    timings = bench(*arguments.models, shapes=dict(arguments.shape), seconds=arguments.seconds, **keywords)
    provider = create_settings(arguments.target, keywords["providers"], arguments.threads, "--target").providers[0]
    if arguments.format == "json":
        models = [asdict(timing) for timing in timings]
        print(json.dumps({"provider": provider, "threads": arguments.threads, "models": models}, indent=2))
        return 0
    rows = [
        (one.model, f"{one.median_ms:.3f}", f"{one.low_ms:.3f} to {one.high_ms:.3f}", f"{one.share:.2f}")
        for one in timings
    ]
    print(table(["model", "median ms", "middle half", "share"], rows))
    print(f"{provider}, threads: {arguments.threads or 'all'}, rounds: {timings[0].rounds}")
    if not all(one.steady for one in timings):
        print("These times did not repeat from round to round. Measure for more --seconds, or on a calmer machine.")
    return 0
