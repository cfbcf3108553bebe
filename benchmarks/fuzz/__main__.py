"""Run planc on seeded random inputs.

compiler, readers: valid inputs are mutated. Every run must end in a result or a clear error, and lose nothing.
deployment: random graphs go through int8, positions or fastest. Every run must end in a correct model.
"""

import argparse
import logging
import resource
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.fuzz import compiler, deployment, readers

CPU_SECONDS, MEMORY_BYTES = 20, 6 << 30
MAX_REPORTS = 10
"""For each kind of fault."""
TRIALS = {"compiler": compiler.trial, "readers": readers.trial, "deployment": deployment.run_trial}


class OutOfTimeError(Exception):
    """Not TimeoutError, which is an OSError, and would be reported as an unreadable file."""


def out_of_time(*_: object) -> None:
    raise OutOfTimeError


def outcome(kind: str, seed: int) -> tuple[str, str]:
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return TRIALS[kind](seed, Path(folder)), ""
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "planc" in Path(frame.filename).parts]
        where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
        return f"FAULT {type(error).__name__} at {where}", repr(str(error)[:300])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--runs", type=int, default=10_000, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, out_of_time)
    logging.getLogger().addHandler(logging.NullHandler())
    faults = 0
    for kind in arguments.kinds:
        outcomes = Counter[str]()
        for seed in range(arguments.first, arguments.first + arguments.runs):
            result, message = outcome(kind, seed)
            outcomes[result] += 1
            faults += bool(message)
            if message and outcomes[result] <= MAX_REPORTS:
                print(f"{kind}, seed {seed}: {result}: {message}", flush=True)
        print(kind, dict(outcomes), flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
