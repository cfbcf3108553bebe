"""The command line. Each module of `planc.cli.commands` is one command."""

import argparse
import gc
import importlib
import logging
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Sequence

from planc.base.errors import LESS_MEMORY, InputError, PlancError, is_out_of_memory
from planc.base.logs import log_to_stderr
from planc.base.text import printable
from planc.cli import commands
from planc.cli.streams import guard_streams

INTERRUPTED = 130
VERBOSE_HELP = "write the debug log to standard error"

logger = logging.getLogger(__name__)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"planc {version('planc')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="planc", description="Prune ONNX models from a short JSON plan.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("--verbose", action="store_true", help=VERBOSE_HELP)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command_name")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help=VERBOSE_HELP)
        subparser.set_defaults(run=command.run)
    return parser


def start() -> int:
    """`main` for a process that does nothing else, and so may change the interpreter's settings."""
    # Imports and graphs are very many objects that stay, so a short command gains nothing by collecting them.
    gc.disable()
    gc.set_threshold(10_000)
    collecting = threading.Timer(2, gc.enable)
    collecting.daemon = True
    collecting.start()
    # pydantic would search all installed packages for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # After each product, numpy's idle threads would spin for a tenth of a second, on cores that have other work.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # Unwind as Ctrl-C does, so that a cancelled job leaves no scratch files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Libraries add a handler to the root logger, which would repeat every record.
    logging.getLogger("planc").propagate = False
    guard_streams()
    status = main()
    if "torch" not in sys.modules:  # Its extension modules would report each frozen object as a leak.
        gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    try:
        arguments = parser.parse_args(argv)
        with log_to_stderr(logging.DEBUG if arguments.verbose else logging.INFO):
            return _run_command(arguments)
    except PlancError as error:
        print(f"error: {printable(str(error), keep_newlines=True)}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED


def _run_command(arguments: argparse.Namespace) -> int:
    """Return the command's exit status. A failure of the operating system is reported as an InputError."""
    logger.debug("planc %s on Python %s (%s)", arguments.command_name, sys.version.split()[0], sys.executable)
    try:
        status: int = arguments.run(arguments)
    except PlancError:
        logger.debug("The command failed.", exc_info=True)
        raise
    except (MemoryError, OSError, RuntimeError, ImportError) as error:
        logger.debug("The command failed.", exc_info=True)
        if is_out_of_memory(error):
            raise InputError("planc", "memory ran out", LESS_MEMORY) from error
        if isinstance(error, OSError):
            cause = f"cannot be used: {error.strerror or error}"
            raise InputError(
                error.filename or "a file", cause, "Check the path, its permissions and free space."
            ) from error
        raise
    return status
