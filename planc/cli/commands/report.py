"""Count parameters, MACs and FLOPs by layer; preview a plan, or compare two models."""

import argparse
import io
import logging
import sys

from planc.cli.options import add_data, add_shape

FORMATS = ("table", "json", "csv", "markdown", "html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file")
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--plan", help="show what this plan or lock would make of the model; writes no model")
    baseline.add_argument("--against", metavar="OTHER", help="the model to compare with, such as the original")
    add_data(parser)
    add_shape(parser)
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix of -o, else table")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the report here instead of printing it")
    parser.add_argument("--no-measure", action="store_true", help="for html: do not run the model to time its layers")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.report import report
    from planc.reporting.document import Format

    result = report(
        arguments.model,
        plan=arguments.plan,
        against=arguments.against,
        data=arguments.data,
        preprocess=arguments.preprocess,
        tokenizer=arguments.tokenizer,
        shapes=dict(arguments.shape),
    )
    if arguments.output:
        result.save(arguments.output, arguments.format, measure=not arguments.no_measure)
        logging.getLogger("planc").info(f"Wrote {arguments.output}.")
        return 0
    format: Format = arguments.format or "table"
    if format != "table" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Files are UTF-8, whatever the console's code page.
    print(result.render(format, measure=not arguments.no_measure))
    return 0
