"""Print the JSON Schema of a plan, or of another of planc's files."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", default="plan", choices=("plan", "lock", "profile", "recipe", "sweep"))


def run(arguments: argparse.Namespace) -> int:
    from planc.api.validate import schema

    print(json.dumps(schema(arguments.kind), indent=2))
    return 0
