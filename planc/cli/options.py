"""Options that several commands share."""

import argparse
import re
from typing import Any, get_args

from planc.base.errors import InputError


def add_shape(parser: argparse.ArgumentParser) -> None:
    """`dict(arguments.shape)` then maps input names to sizes. The name is empty where the user left it out."""
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=1,3,640,640",
        help="the size of an input with dynamic axes; repeat for several inputs",
    )


def add_compilation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", help="a plan, or a lock to replay")
    parser.add_argument("model", help="an ONNX file")
    add_data(parser)
    add_metric(parser)
    parser.add_argument(
        "--decode", metavar="FILE.py:FUNCTION", help="turns a detector's raw outputs into boxes, scores and classes"
    )
    add_runner_command(parser)
    parser.add_argument("--device", help="where to distil, such as cpu or cuda (default: a GPU if there is one)")
    add_shape(parser)
    parser.add_argument("--no-verify", action="store_true", help="do not run the result against the masked original")


def add_runner_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runner", metavar="COMMAND", help='a command that starts Python on the device, such as "ssh pi python3"'
    )


def add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-limit", metavar="TIME", help="such as 90s, 20m or 2h; the best confirmed model by then is written"
    )
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache of trials")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="calibration samples; replaces the path in the plan")
    add_preprocess(parser)
    add_tokenizer(parser)


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="FILE", help="for text: the model's tokenizer.json")


def add_preprocess(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preprocess", type=_preprocess, metavar="PRESET", help="for images: a preset such as imagenet, or a JSON file"
    )


def add_metric(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="FILE.py:FUNCTION", help="your own score of a session; higher is better")


def compilation(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `add_compilation` adds, as the keywords of the Python API."""
    named = {
        key: getattr(arguments, key)
        for key in ("data", "preprocess", "tokenizer", "metric", "decode", "runner", "device")
    }
    return named | {"shapes": dict(arguments.shape), "verify": not arguments.no_verify}


def add_runtime(parser: argparse.ArgumentParser, *, threads: int) -> None:
    parser.add_argument("--threads", type=count, default=threads, help="0 uses every core (default: %(default)s)")
    parser.add_argument("--provider", default="CPUExecutionProvider", help="an ONNX Runtime execution provider")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, listed = text.rpartition("=")
    sizes = re.split(r"\s*[,xX×]\s*", listed.strip("[]() "))
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape: write it as x=1,3,640,640")
    return name, tuple(map(int, sizes))


def _preprocess(text: str) -> object:
    from planc.formats.data import Preprocess, Preset
    from planc.formats.documents import read_document

    if text.lower().endswith(".json"):
        return read_document(Preprocess, text)
    if text.lower() not in get_args(Preset):
        fix = f"Use one of {', '.join(get_args(Preset))}, or a JSON file."
        raise InputError("--preprocess", f"there is no preset {text!r}", fix)
    return text.lower()
