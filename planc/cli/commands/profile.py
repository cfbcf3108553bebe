"""Measure a model's latency table on a device, for latency budgets compiled anywhere."""

import argparse

from planc.base.text import printable
from planc.cli.options import add_shape, count
from planc.cli.runner_options import add_runner_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("-o", "--output", help="default: MODEL with .profile.json")
    parser.add_argument("--prunings", type=count, default=40, help="how many prunings to time (default: %(default)s)")
    add_shape(parser)
    add_runner_options(parser, threads=1)


def run(arguments: argparse.Namespace) -> int:
    from planc.api.profile import profile
    from planc.base.outputs import default_output

    output = arguments.output or default_output(arguments.model, ".profile.json")
    result = profile(
        arguments.model,
        output,
        shapes=dict(arguments.shape),
        threads=arguments.threads,
        provider=arguments.provider,
        provider_options=dict(arguments.provider_option),
        target=arguments.target,
        runner=arguments.runner,
        prunings=arguments.prunings,
    )
    print(printable(f"The whole model takes {result.milliseconds:g} ms on {result.target}. Wrote {output}."))
    return 0
