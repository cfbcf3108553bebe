"""What a command may replace: an earlier output of its own kind that is none of its inputs, and nothing else."""

import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from planc.base.errors import InputError
from planc.base.files import StrPath, path_exists, read_error, write_error

SIGNATURE_BYTES = 2**20
ELSEWHERE = "Choose another output path, or remove that file if you no longer need it."


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that planc writes, and a pattern for how such a file starts."""

    name: str
    signature: str

    def describes(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                head = file.read(SIGNATURE_BYTES)
        except OSError as error:
            raise read_error(path, error) from error
        # PowerShell redirects output as UTF-16.
        text = head.decode("utf-16" if head.startswith(b"\xff\xfe") else "utf-8-sig", "replace")
        return re.match(self.signature, text, re.DOTALL) is not None


def _json_with(*members: str) -> str:
    """In any order and spacing, since formatters rewrite committed files."""
    return r"\s*\{" + "".join("(?=.*" + member.replace(":", r"\s*:\s*") + ")" for member in members)


# The IR version, and then the tag of another of ModelProto's first fields.
MODEL = OutputKind("an ONNX model", r"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
LOCK = OutputKind("a lock", _json_with('"format":"planc-lock"'))
PROFILE = OutputKind("a profile", _json_with('"format":"planc-profile"'))
GOLDEN = OutputKind("a golden file", r"\s*# planc golden graph")
HISTORY = OutputKind("a training history", _json_with('"version":1', r'"history":\['))
CHECKPOINT = OutputKind("a checkpoint", r'.{1,8}\{.*"format":"planc-checkpoint"')
WEIGHTS = OutputKind("a lock's weights", r'.{1,8}\{.*"format":"planc-weights"')
REPORT = OutputKind(
    "a report",
    "|".join(
        [
            r"layer +op +width +params",
            r"name,op,width,params,",
            r"### planc: ",
            r'<!doctype html>(?!.*<p class="brand">planc frontier<).*<title>[^<]* · planc</title>',
            _json_with('"shapes":', '"totals":', r'"layers":\['),
        ]
    ),
)


def claim(output: Path, kind: OutputKind, *inputs: object) -> None:
    """Raise InputError unless a file of this kind may be written there. Call it before the work.

    Inputs that are no paths, such as None or a model in memory, are passed over.
    """
    try:
        found = output.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise write_error(output, error) from error
    else:
        if stat.S_ISDIR(found.st_mode):
            raise InputError(output, "the output is a folder", "Name a file inside it.")
        if not stat.S_ISREG(found.st_mode):
            raise InputError(output, "the output is a device or a pipe", "Name a file.")
        refuse_input(output, *inputs)
        # An empty file, as from mktemp, holds nothing to lose.
        if found.st_size and not kind.describes(output):
            raise InputError(output, f"is not {kind.name}, so it will not be overwritten", ELSEWHERE)
    require_writable(output.parent, output)


def refuse_input(output: Path, *inputs: object) -> None:
    """Whatever link or spelling leads to it."""
    for source in inputs:
        if isinstance(source, str | os.PathLike) and os.path.exists(source) and output.samefile(source):  # noqa: PTH110
            raise InputError(output, f"the output would overwrite the input {source}", "Choose another output path.")


def require_writable(folder: Path, place: Path) -> None:
    """A folder that is missing is made later, so the nearest one that exists is tried."""
    try:
        nearest = next(one for one in (folder, *folder.absolute().parents) if path_exists(one))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise write_error(place, error) from error


def default_output(model: StrPath, suffix: str) -> Path:
    """Beside the model. The Hugging Face cache is no place for it, so a model there has it in the current folder."""
    path = Path(model)
    name = f"{path.stem if path.suffix.lower() == '.onnx' else path.name}{suffix}"
    is_cached = re.search(
        r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/", (path.parent.resolve() / name).as_posix()
    )
    return Path(name) if is_cached else path.parent / name
