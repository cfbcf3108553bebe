"""Show the location and the size of the cache of trials, or clear it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["info", "clear"], default="info")


def run(arguments: argparse.Namespace) -> int:
    from planc.api.cache import clear_cache, get_cache_info
    from planc.base.text import printable

    print(printable(f"Cleared {clear_cache().text()}" if arguments.action == "clear" else get_cache_info().text()))
    return 0
