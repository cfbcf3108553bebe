"""`python -m planc`, with --time-limit counted in this process's CPU time. For one thread on a shared machine."""

import sys
import time

from planc.cli import start

if __name__ == "__main__":
    time.monotonic = time.process_time
    sys.exit(start())
