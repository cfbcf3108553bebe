"""`planc sweep`."""

import logging
from concurrent.futures import ThreadPoolExecutor

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.base.progress import progress
from planc.sweep.cluster import RayRunner
from planc.sweep.findings import Findings
from planc.sweep.grid import Point, expand
from planc.sweep.inputs import Inputs, SweepLike
from planc.sweep.jobs import JobError
from planc.sweep.local import LocalRunner
from planc.sweep.results import Trial
from planc.sweep.store import Store
from planc.sweep.trials import Trials

log = logging.getLogger("planc")


def run_sweep(
    sweep: SweepLike,
    output: StrPath | None = None,
    *,
    model: StrPath | None = None,
    data: StrPath | None = None,
    workers: int = 0,
    threads: int = 0,
    ray: str | None = None,
    timing: bool = True,
) -> Findings:
    """Run the trials that `output` does not hold yet, and write the tables, the plots and the winning plans there.

    Local workers are spawned, so a script must call this under `if __name__ == "__main__"`.
    """
    inputs = Inputs.open(sweep, model, data)
    points = expand(inputs.sweep, inputs.place)
    inputs.check(points)
    folder = inputs.output_folder(output)
    store = Store(folder.absolute() / "steps")
    with store.opened():
        work = Trials(inputs, store, RayRunner(ray, workers, threads) if ray else LocalRunner(workers, threads))
        unpruned, *trials = finished = _run_trials(work, points)
        for trial in progress(finished, "timing"):
            work.time(trial, measure=timing)
        findings = Findings(inputs, folder, unpruned, trials, store.executed)
        findings.write()
    return findings


def _run_trials(work: Trials, points: list[Point]) -> list[Trial]:
    """The unpruned model, then every trial. The workers have ended when this returns."""
    pool = ThreadPoolExecutor(work.runner.slots)
    try:
        trials = [pool.submit(work.unpruned).result()]
        for trial in progress(pool.map(work.run, points), "trials", len(points)):
            trials.append(trial)
            if trial.error:
                log.info("%s, seed %d failed: %s", trial.point.label, trial.point.seed, trial.error)
        return trials
    except JobError as error:
        fix = "Check the model and the data with planc eval."
        raise InputError(work.inputs.model_path, f"cannot be scored: {error}", fix) from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        work.runner.close()
        pool.shutdown()
