"""Units of work that are known by their content, so that they can be stored, shared and sent to other machines."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from planc.base.errors import PlancError
from planc.base.files import file_sha256

STORE_VERSION = 1
Record = dict[str, Any]


class JobError(Exception):
    """A job failed, or its worker died. The message is for the user."""


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Asset:
    """A model or a data split: `path`, and the files that make it up, named from the folder above `path`."""

    path: Path
    members: tuple[str, ...]
    digest: str

    @classmethod
    def of(cls, path: Path, files: Iterable[Path]) -> "Asset":
        depth = len(path.parent.parts)
        hashes = {"/".join(file.parts[depth:]): "folder" if file.is_dir() else file_sha256(file) for file in files}
        # Names inside a split hold its labels. The asset's own name means nothing.
        named = sorted((name.removeprefix(path.name), content) for name, content in hashes.items())
        return cls(path, tuple(hashes), digest(named))


@dataclass(frozen=True)
class Job:
    """The call `function(folder, threads, **paths of assets, **options)`, which may write files into `folder`."""

    function: Callable[..., Record]
    assets: Mapping[str, Asset]
    options: Mapping[str, Any]
    trains: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """On the machine that has the assets."""
        return {name: asset.path for name, asset in self.assets.items()} | dict(self.options)

    @property
    def key(self) -> str:
        contents = {name: asset.digest for name, asset in self.assets.items()}
        identity = digest([STORE_VERSION, code_digest(), contents, self.options])
        return f"{self.function.__name__}-{identity}"


@cache
def code_digest() -> str:
    """Of planc's source, which can change while its version does not."""
    package = Path(__file__).parents[1]
    return digest(
        sorted((file.relative_to(package).as_posix(), file.read_text("utf-8")) for file in package.rglob("*.py"))
    )


class Runner(Protocol):
    slots: int
    """How many jobs can run at once."""

    def run(self, job: Job, folder: Path) -> Record:
        """Blocks until the job's files are in `folder`. Several threads call it at once."""

    def close(self) -> None:
        """Stops whatever still runs."""


def execute(function: Callable[..., Record], folder: Path, threads: int, arguments: Mapping[str, Any]) -> Record:
    """What a worker runs, on this machine or another."""
    try:
        return function(folder, threads, **arguments)
    except PlancError as error:
        raise JobError(f"{error.place}: {error.cause.rstrip('.')}. {error.fix}") from None
    except Exception as error:  # Whatever it is, it costs this trial and no other.
        raise JobError(f"{type(error).__name__}: {error}") from None
