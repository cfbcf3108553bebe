"""`planc check`: the pruned graph as canonical text, held against a file in git."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from planc.api.options import Function, create_options
from planc.base.errors import InputError
from planc.base.files import StrPath, path_exists, read_error, write_text
from planc.base.logs import log_verbosely
from planc.base.notes import note
from planc.base.outputs import GOLDEN, claim
from planc.compiler.driver import compile_plan
from planc.compiler.inputs import DataLike, DataMismatchError
from planc.compiler.scoring import find_replay_data
from planc.formats.data import Preprocess, Preset
from planc.formats.lock import Lock, PlanLike, read_request
from planc.graph.load import ModelLike, load
from planc.reporting.golden import canonical_text


@dataclass(frozen=True)
class Check:
    text: str
    diff: str
    """A unified diff from the golden file to the graph. Empty if they agree."""
    lock: Lock
    is_drop_recorded: bool
    """Whether the drop was copied from the lock, and not measured in this run."""

    @property
    def passed(self) -> bool:
        return not self.diff


def check(
    plan: PlanLike,
    model: ModelLike,
    golden: StrPath,
    *,
    update: bool = False,
    data: DataLike | None = None,
    preprocess: Preset | Preprocess | None = None,
    tokenizer: StrPath | None = None,
    metric: Function | None = None,
    decode: Function | None = None,
    runner: str | None = None,
    device: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    verify: bool = True,
    verbose: bool = False,
) -> Check:
    """With `update`, the golden file is written, and the check passes.

    Only the structure is built, unless there is a drop to measure: by a `metric`, for a plan that states a limit,
    or for a lock with a limit whose samples are at hand.
    """
    path, request, loaded = Path(golden), read_request(plan).reading(preprocess, tokenizer), load(model)
    if update:
        claim(path, GOLDEN, *loaded.files, request.path, data)
    expected = _read(path, update)
    if request.lock:
        has_limit = request.lock.agreement is not None and request.plan.drop_limit is not None
        is_measured = metric is not None or (has_limit and (data is not None or find_replay_data(request) is not None))
    else:
        is_measured = (metric is not None or request.plan.demands_drop) and not request.plan.fastest
    compile_ = partial(
        compile_plan, request, loaded, data, shapes, create_options(metric, decode, runner, device), prove=verify
    )
    with log_verbosely(verbose):
        try:
            compiled = compile_(preview=not is_measured)
        except DataMismatchError as error:
            note(f"{error.place} {error.cause}, so only the structure is checked.")
            compiled = compile_(preview=True)
    text = canonical_text(compiled.pruned)
    if update:
        write_text(path, text)
        return Check(text, "", compiled.lock, compiled.is_drop_recorded)
    diff = difflib.unified_diff(expected, text.splitlines(), str(path), "pruned graph", lineterm="")
    return Check(text, "\n".join(diff), compiled.lock, compiled.is_drop_recorded)


def _read(path: Path, update: bool) -> list[str]:
    if not path_exists(path):
        if update:
            return []
        raise InputError(path, "there is no such golden file", "Create it with --update, and commit it.")
    try:
        lines = [line.rstrip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]
    except OSError as error:
        raise read_error(path, error) from error
    return lines
