"""The options that select a runtime and a device."""

import argparse
from typing import Any

from planc.cli.options import add_runner_command, count


def add_runner_options(parser: argparse.ArgumentParser, *, threads: int) -> None:
    """For commands that have no plan to name the target."""
    parser.add_argument(
        "--target", help="onnxruntime-x86, onnxruntime-arm64, openvino or tensorrt (default: ONNX Runtime)"
    )
    parser.add_argument("--threads", type=count, default=threads, help="0 uses every core (default: %(default)s)")
    parser.add_argument("--provider", help="an ONNX Runtime execution provider (default: the target's)")
    parser.add_argument(
        "--provider-option",
        action="append",
        default=[],
        type=_parse_option,
        metavar="NAME=VALUE",
        help="an option of that provider; repeat for several",
    )
    add_runner_command(parser)


def get_runner_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return what `add_runner_options` adds, as the keywords of `bench` and `evaluate`."""
    return {
        "target": arguments.target,
        "threads": arguments.threads,
        "providers": [arguments.provider] if arguments.provider else None,
        "provider_options": dict(arguments.provider_option),
        "runner": arguments.runner,
    }


def _parse_option(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value
