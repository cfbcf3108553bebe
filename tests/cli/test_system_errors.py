"""What the system refuses ends in a message, and a reader that leaves changes no exit status."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import planc
from planc.api import report
from planc.cli import main

ROOT = Path(__file__).parents[2]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and file names")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/files", tmp_path / "project"))


def started(command, **streams):
    return subprocess.run([sys.executable, "-m", "planc", *command.split()], text=True, check=False, **streams)


@on_linux
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("check zero.json classifier.onnx --golden ratio.golden", 1),
        ("validate zero.json absent.json", 2),
        ("schema", 0),
    ],
)
def test_a_reader_that_has_left_does_not_change_the_exit_status(command, status):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert started(command, stdout=pipe, stderr=pipe).returncode == status


@on_linux
@pytest.mark.parametrize("command", ["schema", "--help", "validate zero.json"])
def test_a_full_disk_behind_standard_output(command):
    with Path("/dev/full").open("w") as full:
        result = started(command, stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert result.stderr.startswith("error: standard output: cannot be written: No space left")
    assert len(result.stderr.splitlines()) == 2


COMMANDS = [
    "apply {} classifier.onnx",
    "apply ratio.json {}",
    "apply ratio.json classifier.onnx -o {}",
    "apply refit.json classifier.onnx --data {}",
    "check ratio.json classifier.onnx --golden {}",
    "check ratio.json classifier.onnx --golden {} --update",
    "report classifier.onnx -o {}",
    "profile classifier.onnx -o {}",
    "eval classifier.onnx --data {}",
    "sweep study.json -o {}",
    "sweep study.json --data {}",
    "validate {}",
    "bench {}",
]


@on_linux
@pytest.mark.parametrize("command", COMMANDS)
def test_a_name_that_is_too_long(command, capsys):
    assert main(command.format("n" * 300).split()) == 2
    assert re.search(r"n{300}: .*File name too long", capsys.readouterr().err)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_cannot_be_entered(command, capsys, monkeypatch):
    """The refusal is simulated, since no permission stops a test that runs as root."""

    def refusing(call):
        def refuse(path, *arguments, **options):
            if "closed" in Path(str(path)).parent.parts:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return refuse

    for name in ("stat", "open"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    assert main(command.format("closed/file").split()) == 2
    assert re.search(r"closed/file.*Permission denied", capsys.readouterr().err)


def test_running_out_of_memory(monkeypatch, capsys):
    monkeypatch.setattr(report, "count", lambda _: np.empty(2**57))
    assert main(["report", "classifier.onnx"]) == 2
    assert "memory ran out" in capsys.readouterr().err


def test_a_bug_still_shows(monkeypatch):
    def fail(_):
        raise RuntimeError("a bug")

    monkeypatch.setattr(report, "count", fail)
    with pytest.raises(RuntimeError, match="a bug"):
        main(["report", "classifier.onnx"])


@on_linux
@pytest.mark.parametrize(
    "command",
    [
        "apply ratio.json {}",
        "bench {} --seconds 0",
        "eval {} --data data/val.npz",
        "report {} -o out.html",
        "report {} -o out.md",
    ],
)
def test_a_path_need_not_be_utf8(command):
    Path(name := os.fsdecode(b"caf\xe9")).mkdir()
    assert main(command.format(shutil.copy("classifier.onnx", f"{name}/{name}.onnx")).split()) == 0


def test_the_hook_passes_the_schema_that_lies_among_the_plans():
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    Path("plans").mkdir()
    Path("plans/plan.schema.json").write_text(json.dumps(planc.schema()))
    assert re.search(hook["files"], "plans/plan.schema.json")
    assert main([*hook["entry"].split()[1:], "plans/plan.schema.json"]) == 0
    assert planc.validate("plans/plan.schema.json") == "schema"


@pytest.mark.parametrize(
    ("content", "kind"),
    [({"task": "detection", "max_drop": 0.1}, "plan"), ({"task": "detection", "epochs": 1}, "recipe")],
)
def test_a_task_does_not_make_a_recipe(content, kind):
    Path("some.json").write_text(json.dumps({"version": 1, **content}))
    assert planc.validate("some.json") == kind
