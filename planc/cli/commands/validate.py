"""Check plans, locks, profiles, recipes and sweeps, without a model."""

import argparse
import logging

from planc.base.errors import InputError
from planc.base.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="PLAN")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.validate import validate

    status = 0
    for path in arguments.files:
        try:
            print(printable(f"{path}: a valid {validate(path)}"))
        except InputError as error:
            logging.getLogger("planc").error(f"error: {error}")
            status = error.exit_code
    return status
