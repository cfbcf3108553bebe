"""Workers on this machine. Each is a pool of its own, since a pool that loses a process fails all of its jobs."""

import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from pathlib import Path

from planc.base.parallel import available_cores
from planc.sweep.jobs import Job, JobError, Record, execute

DEFAULT_WORKERS = 4


def _start_worker(threads: int, lifeline: Connection) -> None:
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Several workers' progress bars would overwrite each other and the sweep's own.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def end_with_the_sweep() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=end_with_the_sweep, daemon=True).start()


class LocalRunner:
    def __init__(self, workers: int, threads: int) -> None:
        cores = available_cores()
        self.slots = workers or max(1, min(DEFAULT_WORKERS, cores // (threads or 1)))
        self._threads = threads or max(1, cores // self.slots)
        # The workers end when this pipe closes, which it also does if the sweep is killed.
        self._lifeline, self._held_end = multiprocessing.Pipe(duplex=False)
        self._idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
        for _ in range(self.slots):
            self._idle.put(self._new_worker())

    def _new_worker(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, _start_worker, (self._threads, self._lifeline))

    def run(self, job: Job, folder: Path) -> Record:
        if self._held_end.closed:
            raise JobError("the sweep has stopped")
        worker = self._idle.get()
        try:
            return worker.submit(execute, job.function, folder, self._threads, job.arguments).result()
        except BrokenProcessPool:
            worker.shutdown()
            worker = self._new_worker()
            raise JobError("its worker process died. If memory ran out, use fewer --workers.") from None
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().shutdown()
        self._held_end.close()
