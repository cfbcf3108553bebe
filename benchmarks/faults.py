"""Kill `apply`, fill its disk, and run two at once. The output must be whole, and a lock beside it must be its own."""

import argparse
import hashlib
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnx

from tests.support import chain, uniform

RATIOS = {"old": 0.25, "new": 0.5, "other": 0.75}
# A small limit on embedded weights gives the model a data file without needing gigabytes.
START = "import planc.graph.save as s, planc.cli as c; s.MAX_EMBEDDED_BYTES = {}; raise SystemExit(c.start())"


class Bench:
    def __init__(self, inputs: Path, disk: Path, *, external: bool) -> None:
        self.inputs, self.output = inputs, disk / "output" / "pruned.onnx"
        self.start = START.format(1000 if external else 2**30)
        self.known = {}
        for name in ("other", "new", "old"):
            assert self.apply(name).wait() == 0
            self.known |= dict.fromkeys(self.hashes(), name)
        self.saved = shutil.copytree(self.output.parent, inputs / f"saved-{external}")

    def apply(self, plan: str, file_bytes: int = resource.RLIM_INFINITY) -> subprocess.Popen:
        arguments = ["apply", self.inputs / f"{plan}.json", self.inputs / "model.onnx", "-o", self.output]

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A job in a shell's background ignores it.
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

        return subprocess.Popen(
            [sys.executable, "-c", self.start, *map(str, arguments), "--no-verify"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=prepare,
        )

    def hashes(self) -> list[str]:
        """Of the model with its weights, and of the lock if there is one."""
        graph, locks = onnx.load(self.output).graph, self.output.parent.glob("*.lock.json")
        contents = [graph.SerializeToString(), *(lock.read_bytes() for lock in locks)]
        return [hashlib.sha256(content).hexdigest() for content in contents]

    def reset(self) -> None:
        shutil.rmtree(self.output.parent)
        shutil.copytree(self.saved, self.output.parent)

    def outcome(self, *runs: subprocess.Popen) -> str:
        assert not any(b"Traceback" in run.communicate()[1] for run in runs), "a traceback"
        model, *lock = (self.known[digest] for digest in self.hashes())
        assert lock in ([], [model]), "a mixed set"
        if all(run.returncode != -signal.SIGKILL for run in runs):
            assert lock and not any(self.output.parent.glob(".planc-*")), "a lost lock, or scratch files"
        assert model != "old" or all(run.returncode for run in runs), "success without a result"
        return f"{model}{'' if lock else ' without a lock'}"

    def signalled(self, number: int, draw: random.Random) -> str:
        """The signal comes while the files are written or moved. Before that, nothing has been touched."""
        run = self.apply("new")
        while run.poll() is None and not any(self.output.parent.glob(".planc-*")):
            time.sleep(0.0002)
        time.sleep(draw.expovariate(1 / 0.01))
        run.send_signal(number)
        return self.outcome(run)

    def without_room(self, draw: random.Random, *, fill: bool) -> str:
        room = draw.randrange(sum(file.stat().st_size for file in self.saved.iterdir()) // 2)
        if fill:
            (self.output.parent / "filler").write_bytes(bytes(shutil.disk_usage(self.output).free - room))
        run = self.apply("new", resource.RLIM_INFINITY if fill else room)
        result = self.outcome(run)
        assert run.returncode in (0, 2)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of each fault")
    parser.add_argument("--disk", type=Path, help="a file system of about 32 MB to fill; else file sizes are limited")
    arguments = parser.parse_args()
    if arguments.disk and shutil.disk_usage(arguments.disk).total > 2**28:
        parser.error("--disk will be filled, so it must be a small file system of its own")
    draw = random.Random(0)
    faults = {
        "SIGKILL": lambda bench: bench.signalled(signal.SIGKILL, draw),
        "SIGTERM": lambda bench: bench.signalled(signal.SIGTERM, draw),
        "Ctrl-C": lambda bench: bench.signalled(signal.SIGINT, draw),
        "no room": lambda bench: bench.without_room(draw, fill=bool(arguments.disk)),
        "two at once": lambda bench: bench.outcome(bench.apply("new"), bench.apply("other")),
    }
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory(dir=arguments.disk) as disk:
        onnx.save(chain(512, 512, 4), Path(inputs, "model.onnx"))
        for name, ratio in RATIOS.items():
            Path(inputs, f"{name}.json").write_text(json.dumps(uniform(ratio)))
        for external in (False, True):
            bench = Bench(Path(inputs), Path(disk), external=external)
            for name, fault in faults.items():
                outcomes = Counter[str]()
                for _ in range(arguments.runs):
                    outcomes[fault(bench)] += 1
                    bench.reset()
                print(f"{name}, {'with a data file' if external else 'one file'}: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
