"""Workers on a Ray cluster. No disk is shared: inputs and results travel through Ray's object store."""

import logging
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from planc.base.errors import InputError
from planc.base.extras import require_extra
from planc.sweep.jobs import Asset, Job, JobError, Record, code_digest, execute

MAX_ASSET_BYTES = 8 * 2**30
Files = Mapping[str, bytes | None]
"""None stands for a folder."""
Shipment = tuple[str, str, Any]
"""An asset's digest, its name, and the reference to its files."""


class RayRunner:
    def __init__(self, address: str, workers: int, threads: int) -> None:
        require_extra("ray", "ray", "--ray")
        import ray

        self._ray, self._threads = ray, threads or 1
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                cause = f"no Ray cluster can be used there: {str(error)[:300]}"
                raise InputError(address, cause, "Start one with `ray start --head`, and pass its address.") from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(int(node.get("CPU", 0)) // self._threads for node in nodes)
        if not room:
            self.close()
            raise InputError(address, f"no node has {self._threads} CPUs", "Add a node, or lower --threads.")
        self.slots = workers or room
        self._has_gpus = any(node.get("GPU", 0) >= 1 and node.get("CPU", 0) >= self._threads for node in nodes)
        # A process holds its GPU memory until it ends, so one that has trained is not used again.
        self._task, self._last_task = ray.remote(_work), ray.remote(max_calls=1)(_work_and_leave)
        self._shipped: dict[str, Shipment] = {}
        self._lock = threading.Lock()

    def run(self, job: Job, folder: Path) -> Record:
        shipments = {name: self._ship(asset) for name, asset in job.assets.items()}
        task = self._last_task if job.trains else self._task
        task = task.options(num_cpus=self._threads, num_gpus=int(job.trains and self._has_gpus), max_retries=0)
        try:
            record, files = self._ray.get(
                task.remote(code_digest(), job.function, self._threads, shipments, job.options)
            )
        except self._ray.exceptions.RayTaskError as error:
            raise JobError(str(error.cause)) from None
        except self._ray.exceptions.RayError as error:
            raise JobError(f"its Ray worker was lost: {type(error).__name__}") from None
        _unpack(files, folder)
        return dict(record)

    def _ship(self, asset: Asset) -> Shipment:
        with self._lock:
            if asset.digest not in self._shipped:
                files = {name: asset.path.parent / name for name in asset.members}
                if sum(file.stat().st_size for file in files.values()) > MAX_ASSET_BYTES:
                    raise JobError(f"{asset.path} is larger than the limit of {MAX_ASSET_BYTES >> 30} GiB for Ray")
                reference = self._ray.put(
                    {name: None if file.is_dir() else file.read_bytes() for name, file in files.items()}
                )
                self._shipped[asset.digest] = (asset.digest, asset.path.name, reference)
            return self._shipped[asset.digest]

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()


def _unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(content)


@cache
def _worker_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="planc-sweep-")


def _fetch(shipment: Shipment) -> Path:
    """An asset on this worker's own disk, unpacked when it is first needed."""
    import ray

    digest, name, reference = shipment
    home = Path(_worker_folder().name, digest)
    if not home.exists():
        _unpack(ray.get(reference), scratch := home.with_suffix(".partial"))
        scratch.rename(home)
    return home / name


def _work(
    code: str,
    function: Callable[..., Record],
    threads: int,
    shipments: Mapping[str, Shipment],
    options: Mapping[str, Any],
) -> tuple[Record, Files]:
    if code != code_digest():
        raise JobError("its Ray worker has another planc than this machine. Install the same one on every node.")
    paths = {name: _fetch(shipment) for name, shipment in shipments.items()}
    with tempfile.TemporaryDirectory(dir=_worker_folder().name) as folder:
        record = execute(function, Path(folder), threads, paths | dict(options))
        return record, {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def _work_and_leave(*arguments: Any) -> tuple[Record, Files]:
    with _worker_folder():
        return _work(*arguments)
